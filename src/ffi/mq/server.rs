use std::ffi::{CStr, c_char, c_void};
use std::sync::Arc;

use super::client::ferry_mq_frame;
use crate::ffi::handle::handle;
use crate::ffi::host::{self, UserData};
use crate::ffi::types::{ferry_destroy_fn, ferry_runtime, ferry_status};
use crate::ffi::{convert, guard, handle};
use crate::mq::{MqCall, Server};
use crate::runtime::{Error, Status};

/// A pool whose threads share one queue.
pub const FERRY_MQ_POOL_NORMAL: u32 = 0;
/// A pool that runs all of a client's calls on one thread, in order. A new client gets the thread that has the fewest.
pub const FERRY_MQ_POOL_AFFINITY: u32 = 1;

/// A message queue server. Open it, add pools and handlers, then start it.
pub struct ferry_mq_server;
handle!(ferry_mq_server => Server, close);

/// The right to answer one call. If the last reference goes without an answer, the call fails with INTERNAL.
pub struct ferry_mq_reply;
handle!(ferry_mq_reply => MqCall);

/// Handles one call. It borrows `reply`, and either answers before it returns or defers: it retains `reply`, to answer
/// later from any thread. The payloads' bytes live as long as `reply` does, but the array only until it returns.
///
/// An inline handler runs on the server's thread, one at a time, and may not wait for a request. A pool's handler runs
/// on the pool's threads, and may. In either, a close gives PENDING, and a release does not wait.
pub type ferry_mq_handler_fn = Option<
    unsafe extern "C-unwind" fn(
        user: *mut c_void,
        reply: *mut ferry_mq_reply,
        payloads: *const ferry_mq_frame,
        count: usize,
    ),
>;

/// Binds a tcp://, ipc:// or inproc:// URL, on the calling thread. CONFLICT if it is in use. The option `dialect` is
/// required: 0.4.4, 0.5.7 or plain. There is no encryption or authentication, so a TCP address other than loopback
/// gives INVALID without the option `allow_unauthenticated`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferry_mq_server_open(
    runtime: *mut ferry_runtime,
    url: *const c_char,
    options: *const *const c_char,
    out: *mut *mut ferry_mq_server,
) -> ferry_status {
    // SAFETY: the header's rules.
    unsafe {
        handle::open(out, || {
            let (url, options) = (convert::text(url, "url")?, convert::options("mq_server", options)?);
            Server::open(handle::get(runtime)?.scope(), url, options).map(Arc::new)
        })
    }
}

/// The URL that was bound, with the real port in place of 0.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferry_mq_server_url(
    server: *const ferry_mq_server,
    buffer: *mut c_char,
    capacity: usize,
    len: *mut usize,
) -> ferry_status {
    // SAFETY: the header's rules.
    guard::call(|| unsafe { convert::write_out(handle::get(server)?.url().as_bytes(), buffer, capacity, len) })
}

/// Adds a pool of 1 to 1024 threads for handlers that block. `kind` is a FERRY_MQ_POOL_ value.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferry_mq_server_add_pool(
    server: *mut ferry_mq_server,
    name: *const c_char,
    kind: u32,
    threads: u32,
) -> ferry_status {
    guard::call(|| {
        if !matches!(kind, FERRY_MQ_POOL_NORMAL | FERRY_MQ_POOL_AFFINITY) {
            return Err(Error::invalid(format!("kind is {kind}, but must be a FERRY_MQ_POOL_ value")));
        }
        // SAFETY: the header's rules.
        let (server, name) = unsafe { (handle::get(server)?, convert::text(name, "name")?) };
        server.add_pool(name, threads as usize, kind == FERRY_MQ_POOL_AFFINITY)
    })
}

/// Adds the handler of a request type, named as for ferry_mq_client_call. It runs on `pool`, or inline if that is NULL.
/// It sees only calls with `payload_count` payloads, which for one of LMCache's operations also have the right types.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferry_mq_server_add_handler(
    server: *mut ferry_mq_server,
    request_type: *const c_char,
    payload_count: usize,
    pool: *const c_char,
    handler: ferry_mq_handler_fn,
    user: *mut c_void,
    destroy: ferry_destroy_fn,
) -> ferry_status {
    // SAFETY: the header's rules, and the host gave these functions for this pointer.
    unsafe {
        let user = UserData::new(user, destroy);
        guard::call(move || {
            let handler = convert::required(handler, "handler")?;
            let run = move |call: &Arc<MqCall>| {
                let frame = |bytes: &[u8]| ferry_mq_frame { data: bytes.as_ptr().cast(), len: bytes.len() };
                let frames: Vec<_> = call.payloads().map(frame).collect();
                host::call(|| handler(user.get(), handle::lend(call), frames.as_ptr(), frames.len()));
            };
            let (name, pool) = (convert::text(request_type, "request_type")?, convert::optional_text(pool, "pool")?);
            handle::get(server)?.add_handler(name, payload_count, pool, Box::new(run))
        })
    }
}

/// Checks the set-up and starts serving. Until then clients have no connection. After INVALID the set-up can be amended;
/// after OK it is fixed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferry_mq_server_start(server: *mut ferry_mq_server) -> ferry_status {
    // SAFETY: the header's rules.
    guard::call(|| unsafe { handle::get(server) }?.start())
}

/// Waits for the handlers that are running, fails every other call with UNAVAILABLE, deferred ones included, and
/// frees the address. Replies get `linger` to leave.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferry_mq_server_close(server: *mut ferry_mq_server) -> ferry_status {
    // SAFETY: the header's rules.
    unsafe { handle::close(server) }
}

/// Closes the server and frees it. Replies that were retained stay valid, and answering them gives CLOSED.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferry_mq_server_release(server: *mut ferry_mq_server) {
    // SAFETY: the header's rules.
    unsafe { handle::release(server) }
}

/// Answers with a value, which is copied, or with none if `len` is 0. It does not wait for the client. A value that is
/// too large or not of the operation's type gives INVALID, and one that the client has no room for gives BUSY; both
/// fail the call. A second answer gives INVALID.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferry_mq_reply_send(
    reply: *mut ferry_mq_reply,
    data: *const c_void,
    len: usize,
) -> ferry_status {
    // SAFETY: the header's rules.
    guard::call(|| unsafe { handle::get(reply)?.reply(convert::bytes(data.cast(), len, usize::MAX, "data")?) })
}

/// Fails the call. A Ferry client gets `status`, which cannot be OK, PENDING, PARTIAL, WOULD_DEADLOCK or FORKED, and
/// the first 800 bytes of `message`. docs/message-queue.md says what LMCache's clients get.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferry_mq_reply_fail(
    reply: *mut ferry_mq_reply,
    status: ferry_status,
    message: *const c_char,
) -> ferry_status {
    // SAFETY: the header's rules.
    guard::call(|| unsafe {
        // It is often an exception's text, and the call must fail whatever that holds.
        let message = if message.is_null() { c"the handler failed" } else { CStr::from_ptr(message) };
        handle::get(reply)?.fail(Status::from_code(status), &message.to_string_lossy())
    })
}

/// Returns `reply` with one more reference. Until the last one goes, the call counts against its queue's limits.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferry_mq_reply_retain(reply: *mut ferry_mq_reply) -> *mut ferry_mq_reply {
    // SAFETY: the header's rules.
    guard::value(reply, || unsafe { handle::get(reply) }.map(handle::into_raw))
}

/// Drops a reference that ferry_mq_reply_retain made.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferry_mq_reply_release(reply: *mut ferry_mq_reply) {
    // SAFETY: the header's rules.
    unsafe { handle::release(reply) }
}
