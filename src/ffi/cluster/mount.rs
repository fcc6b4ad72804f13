use std::ffi::{CStr, c_char, c_void};

use super::store::ferry_cluster;
use crate::cluster::{HttpStatus, Mounted};
use crate::ffi::sized::{self, growable};
use crate::ffi::submit::submit as submit_with;
use crate::ffi::types::{ferry_request, ferry_status, ferry_submit};
use crate::ffi::{convert, guard, handle};

/// A request that reached your own HTTP server. Zero it and set `struct_size`. Its strings may hold any bytes.
#[repr(C)]
pub struct ferry_cluster_http_request {
    pub struct_size: u32,
    /// Must be 0.
    pub reserved: u32,
    pub method: *const c_char,
    /// The path and query, not decoded, and without any prefix that you mount them under: "/get?key=a%2Fb".
    pub target: *const c_char,
    /// The value of that header, or NULL.
    pub content_type: *const c_char,
    /// The value of that header, or NULL.
    pub authorization: *const c_char,
    pub body: *const c_void,
    pub body_len: usize,
}
growable!(ferry_cluster_http_request, 56);

/// Answers a request to the routes of a store that ferry_cluster_serve made. The request is copied. Even a malformed
/// one completes with OK: send ferry_cluster_http_status and ferry_request_data as application/json. Ferry's clients
/// watch with a long poll, which takes up to 5 seconds to complete. No poll waits for more than half of the timeout.
/// The call gives INVALID unless the store has the option `token` or `allow_unauthenticated`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferry_cluster_answer(
    cluster: *mut ferry_cluster,
    http: *const ferry_cluster_http_request,
    submit: *const ferry_submit,
    out: *mut *mut ferry_request,
) -> ferry_status {
    // SAFETY: the header's rules.
    unsafe {
        submit_with(submit, out, |submit| {
            let http = convert::required(sized::read(http)?, "http")?;
            convert::zero(http.reserved)?;
            let bytes = |text: *const c_char| (!text.is_null()).then(|| CStr::from_ptr(text).to_bytes());
            let mounted = Mounted {
                method: convert::required(bytes(http.method), "method")?,
                target: convert::required(bytes(http.target), "target")?,
                content_type: bytes(http.content_type),
                authorization: bytes(http.authorization),
                body: convert::bytes(http.body.cast(), http.body_len, usize::MAX, "body")?,
            };
            handle::get(cluster)?.answer(mounted, submit)
        })
    }
}

/// The HTTP status of the reply that ferry_cluster_answer made, or 0 if the request holds none.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferry_cluster_http_status(request: *const ferry_request) -> u32 {
    guard::value(0, || {
        // SAFETY: the header's rules.
        let status = unsafe { handle::get(request) }?.output().and_then(|output| output.object::<HttpStatus>());
        Ok(status.map_or(0, |status| status.0.into()))
    })
}
