//! Ferry does the I/O of a C++ LLM inference server. Its API is `include/ferry.h`.
//!
//! Imports point down this list only, and the services do not import one another, except that `checkpoint` builds on `fs`.

mod ffi;

mod checkpoint;
mod cluster;
mod fs;
mod kv;
mod mq;

mod transfer;

mod store;

mod memory;

mod runtime;
