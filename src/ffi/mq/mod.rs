//! The message queue.

mod client;

mod server;

mod msgpack;

mod key;
