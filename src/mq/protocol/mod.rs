//! What goes into frames. Nothing here touches a socket.

mod dialect;
#[cfg(test)]
mod fuzz;
mod key;
pub mod msgpack;
mod operations;
pub mod reply;
mod shape;

pub use self::dialect::{Dialect, Id, Type};
pub use self::key::Key;
