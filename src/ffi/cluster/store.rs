use std::ffi::c_char;
use std::sync::Arc;

use crate::cluster::Cluster;
use crate::ffi::handle::handle;
use crate::ffi::submit::submit as submit_with;
use crate::ffi::types::{ferry_request, ferry_runtime, ferry_status, ferry_submit};
use crate::ffi::{convert, guard, handle};
use crate::runtime::Result;

/// A key-value store with TTLs and watches, for service discovery. See docs/cluster.md.
///
/// Keys, prefixes and values are UTF-8 with a length, and may hold NUL. A key has 1 to 16,384 bytes. A missing key
/// gives NOT_FOUND, and an unreachable store UNAVAILABLE or TIMEOUT; an empty value or listing is OK.
pub struct ferry_cluster;
handle!(ferry_cluster => Cluster, close);

pub(super) unsafe fn counted_text<'a>(start: *const c_char, len: usize, what: &str) -> Result<&'a str> {
    // SAFETY: passed on from the caller.
    convert::utf8(unsafe { convert::bytes(start.cast(), len, 1 << 30, what) }?, what)
}

/// Opens a client of `http://host:port`, `https://host:port` or `etcd://a:2379,b:2379`. The store need not be up yet.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferry_cluster_open(
    runtime: *mut ferry_runtime,
    url: *const c_char,
    options: *const *const c_char,
    out: *mut *mut ferry_cluster,
) -> ferry_status {
    // SAFETY: the header's rules.
    unsafe {
        handle::open(out, || {
            let (url, options) = (convert::text(url, "url")?, convert::options("cluster", options)?);
            Cluster::open(handle::get(runtime)?.scope(), url, options).map(Arc::new)
        })
    }
}

/// Makes a store in this process, and serves it on `url`: `http://IP:port` or `https://IP:port`, where port 0 picks a
/// free one. With a NULL `url` it does not listen; see ferry_cluster_answer. An address other than loopback gives
/// INVALID without the option `token` or `allow_unauthenticated`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferry_cluster_serve(
    runtime: *mut ferry_runtime,
    url: *const c_char,
    options: *const *const c_char,
    out: *mut *mut ferry_cluster,
) -> ferry_status {
    // SAFETY: the header's rules.
    unsafe {
        handle::open(out, || {
            let (url, options) = (convert::optional_text(url, "url")?, convert::options("cluster_server", options)?);
            Cluster::serve(handle::get(runtime)?.scope(), url, options).map(Arc::new)
        })
    }
}

/// The store's URL. A server's has the port that it bound, and is empty if it does not listen.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferry_cluster_url(
    cluster: *const ferry_cluster,
    buffer: *mut c_char,
    capacity: usize,
    len: *mut usize,
) -> ferry_status {
    // SAFETY: the header's rules.
    guard::call(|| unsafe { convert::write_out(handle::get(cluster)?.url().as_bytes(), buffer, capacity, len) })
}

/// Writes a key, which expires after `ttl_ms`, or never if that is 0 or less. The value is copied. With
/// FERRY_FLAG_CREATE_ONLY, a key that exists gives CONFLICT and keeps its value and TTL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferry_cluster_set(
    cluster: *mut ferry_cluster,
    key: *const c_char,
    key_len: usize,
    value: *const c_char,
    value_len: usize,
    ttl_ms: i64,
    submit: *const ferry_submit,
    out: *mut *mut ferry_request,
) -> ferry_status {
    // SAFETY: the header's rules.
    unsafe {
        submit_with(submit, out, |submit| {
            let (key, value) = (counted_text(key, key_len, "key")?, counted_text(value, value_len, "value")?);
            handle::get(cluster)?.set(key, value, ttl_ms, submit)
        })
    }
}

/// Reads a key's value, which ferry_request_data then gives.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferry_cluster_get(
    cluster: *mut ferry_cluster,
    key: *const c_char,
    key_len: usize,
    submit: *const ferry_submit,
    out: *mut *mut ferry_request,
) -> ferry_status {
    // SAFETY: the header's rules.
    unsafe { submit_with(submit, out, |submit| handle::get(cluster)?.get(counted_text(key, key_len, "key")?, submit)) }
}

/// Removes a key, or gives NOT_FOUND.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferry_cluster_delete(
    cluster: *mut ferry_cluster,
    key: *const c_char,
    key_len: usize,
    submit: *const ferry_submit,
    out: *mut *mut ferry_request,
) -> ferry_status {
    // SAFETY: the header's rules.
    unsafe {
        submit_with(submit, out, |submit| handle::get(cluster)?.delete(counted_text(key, key_len, "key")?, submit))
    }
}

/// Makes a key expire `ttl_ms` from now, whatever its TTL was, or gives NOT_FOUND. With 0 or less it is deleted.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferry_cluster_expire(
    cluster: *mut ferry_cluster,
    key: *const c_char,
    key_len: usize,
    ttl_ms: i64,
    submit: *const ferry_submit,
    out: *mut *mut ferry_request,
) -> ferry_status {
    // SAFETY: the header's rules.
    unsafe {
        submit_with(submit, out, |submit| {
            handle::get(cluster)?.expire(counted_text(key, key_len, "key")?, ttl_ms, submit)
        })
    }
}

/// Reads, at one moment, the keys that start with `prefix`, which may be empty. ferry_request_entries gives them in
/// byte order, each with its value as `data`. Flags: FERRY_FLAG_KEYS_ONLY.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferry_cluster_get_prefix(
    cluster: *mut ferry_cluster,
    prefix: *const c_char,
    prefix_len: usize,
    submit: *const ferry_submit,
    out: *mut *mut ferry_request,
) -> ferry_status {
    // SAFETY: the header's rules.
    unsafe {
        submit_with(submit, out, |submit| {
            handle::get(cluster)?.get_prefix(counted_text(prefix, prefix_len, "prefix")?, submit)
        })
    }
}

/// Also closes its watches, routers and workers, and a server's connections. Other keys stay until their TTLs end.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferry_cluster_close(cluster: *mut ferry_cluster) -> ferry_status {
    // SAFETY: the header's rules.
    unsafe { handle::close(cluster) }
}

/// Closes it, and frees the handle.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferry_cluster_release(cluster: *mut ferry_cluster) {
    // SAFETY: the header's rules.
    unsafe { handle::release(cluster) }
}
