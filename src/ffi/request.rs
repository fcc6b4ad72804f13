use std::ffi::{c_char, c_void};
use std::ptr::{null, null_mut};
use std::sync::atomic::Ordering::Relaxed;

use super::sized::{self, growable};
use super::types::{ferry_done_fn, ferry_request, ferry_status};
use super::{convert, guard, handle, submit};
use crate::runtime::{Entry, Outcome, Request, Result, Status};

/// One row of a result: an object in a listing, a key with its value, or an event.
/// `name` and `data` are never NULL, and each is followed by a NUL that its length leaves out.
#[repr(C)]
pub struct ferry_entry {
    pub name: *const c_char,
    pub name_len: usize,
    /// A key's value, a fetched chunk, or an object's version.
    pub data: *const c_void,
    pub data_len: usize,
    /// An object's size in bytes.
    pub size: u64,
    /// When an object was last written, in milliseconds since 1970; 0 if unknown.
    pub modified_ms: i64,
    /// A FERRY_ENTRY_ value.
    pub kind: u32,
    pub reserved: u32,
}

struct Rows(Vec<ferry_entry>);

// SAFETY: the pointers lead into the output that holds the rows, which never changes.
unsafe impl Send for Rows {}
// SAFETY: as above.
unsafe impl Sync for Rows {}

fn rows(entries: &[Entry]) -> Rows {
    let row = |entry: &Entry| ferry_entry {
        name: entry.name.as_ptr().cast(),
        name_len: entry.name.len() - 1,
        data: entry.data.as_ptr().cast(),
        data_len: entry.data.len() - 1,
        size: entry.size,
        modified_ms: entry.modified_ms,
        kind: entry.kind as u32,
        reserved: 0,
    };
    Rows(entries.iter().map(row).collect())
}

/// How far a long request has come. Zero it and set `struct_size`. The totals can grow while the work is planned.
#[repr(C)]
pub struct ferry_progress {
    pub struct_size: u32,
    /// Must be 0.
    pub reserved: u32,
    pub bytes_done: u64,
    pub bytes_total: u64,
    pub files_done: u64,
    pub files_total: u64,
}
growable!(ferry_progress, 40);

unsafe fn read<T>(request: *const ferry_request, fallback: T, f: impl FnOnce(&Request) -> Result<T>) -> T {
    // SAFETY: the header's rules.
    guard::value(fallback, || f(&*unsafe { handle::get(request) }?))
}

/// The request's outcome, or PENDING if it has none within `timeout_ms` (0: just look; -1: wait for ever). After a
/// failed outcome, ferry_last_error gives the error of the first item that failed. Inside a callback it never waits: it
/// gives the outcome as soon as there is one, even if the request's own callback is still running. Use
/// ferry_request_stop to wait for that too.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferry_request_wait(request: *mut ferry_request, timeout_ms: i64) -> ferry_status {
    guard::status(|| {
        // SAFETY: the header's rules.
        let request = unsafe { handle::get(request) }?;
        request.wait(convert::wait_limit(timeout_ms)?).inspect(|_| report_failure(&request))
    })
}

fn report_failure(request: &Request) {
    if let Some(Outcome { error: Some(error), .. }) = request.first_failure() {
        guard::set_last_error(error.to_owned());
    }
}

/// Cancels the request, and gives its outcome once its spans are free and its callbacks have returned: what a
/// destructor needs. Unlike a wait, it also works inside a callback, where it may run the request's callbacks itself,
/// so hold no lock that they take. It does not wait for the callback that it is called from, nor for a callback that is
/// itself waiting for that one. If the spans stay in use until one of those returns, it gives WOULD_DEADLOCK.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferry_request_stop(request: *mut ferry_request) -> ferry_status {
    guard::status(|| {
        // SAFETY: the header's rules.
        let request = unsafe { handle::get(request) }?;
        request.stop().inspect(|_| report_failure(&request))
    })
}

/// Adds a callback to a request, as a future or a coroutine needs. PENDING: `on_done` will be called. OK: the request
/// is complete already, and it will not be. INVALID: it has a callback or a queue.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferry_request_on_done(
    request: *mut ferry_request,
    on_done: ferry_done_fn,
    user: *mut c_void,
) -> ferry_status {
    // SAFETY: the header's rules.
    guard::status(|| unsafe {
        handle::get(request)?.add_callback(submit::callback(convert::required(on_done, "on_done")?, user))
    })
}

/// Nonzero once the spans are free, which can be before the callback has run.
/// Those of a request that was inherited across a fork always are.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferry_request_done(request: *const ferry_request) -> i32 {
    // SAFETY: the header's rules.
    (unsafe { read(request, false, |request| Ok(request.is_done())) } || handle::is_inherited(request)).into()
}

/// Asks the request to stop. It still completes, and its spans are in use until then. A write may have taken effect.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferry_request_cancel(request: *mut ferry_request) {
    // SAFETY: the header's rules.
    unsafe {
        read(request, (), |request| {
            request.cancel();
            Ok(())
        })
    }
}

/// The `user` pointer that it was submitted with.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferry_request_user(request: *const ferry_request) -> *mut c_void {
    // SAFETY: the header's rules.
    unsafe { read(request, null_mut(), |request| Ok(request.user as *mut c_void)) }
}

/// How many items it has.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferry_request_item_count(request: *const ferry_request) -> usize {
    // SAFETY: the header's rules.
    unsafe { read(request, 0, |request| Ok(request.item_count())) }
}

/// Item `i`'s status: PENDING until the whole request is complete, and INVALID if there is no such item.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferry_request_item_status(request: *const ferry_request, i: usize) -> ferry_status {
    // SAFETY: the header's rules.
    guard::status(|| Ok(unsafe { handle::get(request) }?.item(i)?.map_or(Status::Pending, |item| item.status)))
}

/// The bytes that item `i` moved or found; after SIZE_MISMATCH, the true size; otherwise 0.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferry_request_item_bytes(request: *const ferry_request, i: usize) -> u64 {
    // SAFETY: the header's rules.
    unsafe { read(request, 0, |request| Ok(request.item(i)?.map_or(0, |item| item.bytes))) }
}

/// Why item `i` failed, or "". Never NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferry_request_item_error(request: *const ferry_request, i: usize) -> *const c_char {
    let error = |request: &Request| Ok(request.item(i)?.and_then(|item| item.error).unwrap_or_default().as_ptr());
    // SAFETY: the header's rules.
    unsafe { read(request, c"".as_ptr(), error) }
}

/// How many leading items succeeded. After ferry_kv_exists or ferry_kv_get, that is the length of the cached prefix.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferry_request_ok_prefix(request: *const ferry_request) -> usize {
    // SAFETY: the header's rules.
    unsafe { read(request, 0, |request| Ok(request.ok_prefix())) }
}

/// The value that a completed request brought back, or NULL if it has none. A NUL follows it, which `*len` leaves out.
/// `len` may be NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferry_request_data(request: *const ferry_request, len: *mut usize) -> *const c_void {
    let data = |request: &Request| {
        Ok(request.output().and_then(|output| output.data()).map(|data| (data.as_ptr(), data.len())))
    };
    // SAFETY: the header's rules.
    unsafe {
        let (start, size) = read(request, None, data).unwrap_or((null(), 0));
        convert::write_optional(len, size);
        start.cast()
    }
}

/// The `*count` entries that a completed request brought back, or NULL if it has none.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferry_request_entries(request: *const ferry_request, count: *mut usize) -> *const ferry_entry {
    let rows = |request: &Request| {
        Ok(request.output().and_then(|output| output.entries_as(rows)).map(|rows| (rows.0.as_ptr(), rows.0.len())))
    };
    // SAFETY: the header's rules.
    unsafe {
        let (start, size) = read(request, None, rows).filter(|(_, size)| *size > 0).unwrap_or((null(), 0));
        convert::write_optional(count, size);
        start
    }
}

/// Fills in `progress`, at any time. A request that copies a file or moves a tree, a model or a checkpoint reports it.
/// Others give zeros.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferry_request_progress(
    request: *const ferry_request,
    progress: *mut ferry_progress,
) -> ferry_status {
    // SAFETY: the header's rules.
    guard::call(|| unsafe {
        let request = handle::get(request)?;
        sized::update(progress, "progress", |out| {
            let now = &request.progress;
            (out.bytes_done, out.bytes_total) = (now.bytes_done.load(Relaxed), now.bytes_total.load(Relaxed));
            (out.files_done, out.files_total) = (now.files_done.load(Relaxed), now.files_total.load(Relaxed));
            convert::zero(out.reserved)
        })
    })
}

/// Returns `request` with one more reference, so that a callback can keep it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferry_request_retain(request: *mut ferry_request) -> *mut ferry_request {
    // SAFETY: the header's rules.
    guard::value(request, || unsafe { handle::get(request) }.map(handle::into_raw))
}

/// Drops a reference. It neither cancels nor waits: an unfinished request goes on, and still uses its spans.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferry_request_release(request: *mut ferry_request) {
    // SAFETY: the header's rules.
    unsafe { handle::release(request) }
}
