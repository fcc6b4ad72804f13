use std::sync::Arc;

use super::types::{ferry_queue, ferry_request, ferry_status};
use super::{convert, guard, handle};
use crate::runtime::{Queue, Status};

/// Makes a completion queue. Requests of any handle and runtime may share it. Each counts as in flight until popped.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferry_queue_new(out: *mut *mut ferry_queue) -> ferry_status {
    // SAFETY: the header's rules.
    unsafe { handle::open(out, || Queue::new().map(Arc::new)) }
}

/// An eventfd that is readable exactly while a pop would not wait. Poll it, but do not read or close it. -1 on failure.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferry_queue_fd(queue: *const ferry_queue) -> i32 {
    // SAFETY: the header's rules.
    guard::value(-1, || Ok(unsafe { handle::get(queue) }?.fd()))
}

/// Takes the oldest completed request, which the caller must release. PENDING if there is none within `timeout_ms`
/// (0: just look; -1: wait for ever), and CLOSED if there is none and the queue is closed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferry_queue_pop(
    queue: *mut ferry_queue,
    timeout_ms: i64,
    out: *mut *mut ferry_request,
) -> ferry_status {
    // SAFETY: the header's rules.
    unsafe {
        convert::write_optional(out, std::ptr::null_mut());
        guard::status(|| {
            let out = convert::required(out.as_mut(), "out")?;
            let Some(request) = handle::get(queue)?.pop(convert::wait_limit(timeout_ms)?)? else {
                return Ok(Status::Pending);
            };
            *out = handle::into_raw(request);
            Ok(Status::Ok)
        })
    }
}

/// Wakes every waiting pop and refuses new requests. It cancels nothing: those under way can still be popped.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferry_queue_close(queue: *mut ferry_queue) -> ferry_status {
    // SAFETY: the header's rules.
    unsafe { handle::close(queue) }
}

/// Closes the queue, and drops the requests in it. It cancels nothing, so close their handles first.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferry_queue_release(queue: *mut ferry_queue) {
    // SAFETY: the header's rules.
    unsafe { handle::release(queue) }
}
