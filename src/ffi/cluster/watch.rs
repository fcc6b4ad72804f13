use std::ffi::c_char;
use std::sync::Arc;

use super::store::{counted_text, ferry_cluster};
use crate::cluster::Watch;
use crate::ffi::handle::handle;
use crate::ffi::submit::submit as submit_with;
use crate::ffi::types::{ferry_request, ferry_status, ferry_submit};
use crate::ffi::{convert, handle};

/// One reader's view of the keys under a prefix. It outlasts any outage of its store.
pub struct ferry_cluster_watch;
handle!(ferry_cluster_watch => Watch, close);

/// Starts watching the keys that start with `prefix`, which may be empty.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferry_cluster_watch_open(
    cluster: *mut ferry_cluster,
    prefix: *const c_char,
    prefix_len: usize,
    options: *const *const c_char,
    out: *mut *mut ferry_cluster_watch,
) -> ferry_status {
    // SAFETY: the header's rules.
    unsafe {
        handle::open(out, || {
            let (prefix, options) =
                (counted_text(prefix, prefix_len, "prefix")?, convert::options("cluster_watch", options)?);
            Watch::open(&*handle::get(cluster)?, prefix, options).map(Arc::new)
        })
    }
}

/// Waits for the next batch of events, which ferry_request_entries gives. The first is a snapshot, and may be empty.
/// After it, FERRY_ENTRY_PRESENT is a key's new value, and FERRY_ENTRY_DELETED a removal with the last value.
///
/// One request may wait at a time; a second gives BUSY. One that is cancelled or times out loses no event. An outage
/// that outlasts the option `report_after`, or a refusal, fails one request. The watch keeps trying, and the batch
/// after that, even if empty, says that the store is back.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferry_cluster_watch_next(
    watch: *mut ferry_cluster_watch,
    submit: *const ferry_submit,
    out: *mut *mut ferry_request,
) -> ferry_status {
    // SAFETY: the header's rules.
    unsafe { submit_with(submit, out, |submit| handle::get(watch)?.next(submit)) }
}

/// Stops watching. A request that is waiting completes with CANCELLED.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferry_cluster_watch_close(watch: *mut ferry_cluster_watch) -> ferry_status {
    // SAFETY: the header's rules.
    unsafe { handle::close(watch) }
}

/// Closes it, and frees the handle.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferry_cluster_watch_release(watch: *mut ferry_cluster_watch) {
    // SAFETY: the header's rules.
    unsafe { handle::release(watch) }
}
