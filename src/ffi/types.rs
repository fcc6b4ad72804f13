//! The C types that all services share.

use std::ffi::{c_char, c_void};

use super::handle::handle;
use super::sized::growable;
use crate::runtime::{Queue, Request, Runtime};

/// FERRY_OK, or one of the values after it.
pub type ferry_status = i32;

/// The threads and budgets that other handles share. One is enough for a process.
pub struct ferry_runtime;
handle!(ferry_runtime => Runtime);

/// Work under way, and then its results. A batch has one item for each that was submitted. Any other request has one
/// item, unless its function says otherwise.
pub struct ferry_request;
handle!(ferry_request => Request);

/// Completed requests, waiting for an event loop to collect them.
pub struct ferry_queue;
handle!(ferry_queue => Queue, close);

/// A run of the caller's memory.
#[repr(C)]
pub struct ferry_span {
    pub ptr: *mut c_void,
    pub len: u64,
    /// FERRY_MEMORY_HOST or FERRY_MEMORY_CUDA.
    pub memory: u32,
    /// Must be 0.
    pub reserved: u32,
}

/// One object: its key, which needs no NUL, and the spans that hold its bytes, in order.
#[repr(C)]
pub struct ferry_item {
    pub key: *const c_char,
    pub key_len: usize,
    pub spans: *const ferry_span,
    pub span_count: usize,
}

/// Called once, on a callback thread, when a request completes. It borrows `request`.
pub type ferry_done_fn = Option<unsafe extern "C-unwind" fn(user: *mut c_void, request: *mut ferry_request)>;

/// Frees a callback's `user` pointer. Called once, on any thread, after the callback's last use, and also when the
/// call that was given it fails. May be NULL.
pub type ferry_destroy_fn = Option<unsafe extern "C-unwind" fn(user: *mut c_void)>;

/// How to run one request. Zero it and set `struct_size`. Zero means the default, and NULL means all defaults.
#[repr(C)]
pub struct ferry_submit {
    pub struct_size: u32,
    /// FERRY_FLAG_ values. Each function names those that it takes.
    pub flags: u32,
    /// 1 to 100, and lower runs first. The FERRY_PRIORITY_ values are the defaults.
    pub priority: u32,
    /// Counted from submit. 0: the handle's `timeout` option. UINT32_MAX: none.
    pub timeout_ms: u32,
    /// Passed to `on_done`, and returned by ferry_request_user.
    pub user: *mut c_void,
    /// Set at most one of `on_done` and `queue`.
    pub on_done: ferry_done_fn,
    pub queue: *mut ferry_queue,
    /// A CUstream or cudaStream_t. Read only with FERRY_FLAG_CUDA_STREAM, since 0 is a real stream.
    pub cuda_stream: *mut c_void,
}
growable!(ferry_submit, 48);
