//! ZeroMQ sockets. Each has one owner at a time, which never blocks on it.

mod endpoint;
pub mod inproc;
mod signal;
mod socket;
mod sys;

pub use self::endpoint::Endpoint;
pub use self::signal::{Signal, Waiter};
pub use self::socket::{Frame, Monitor, Sent, Socket, new_context};
