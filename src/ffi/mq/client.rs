use std::ffi::{c_char, c_void};
use std::sync::Arc;

use crate::ffi::handle::handle;
use crate::ffi::submit::submit as submit_request;
use crate::ffi::types::{ferry_request, ferry_runtime, ferry_status, ferry_submit};
use crate::ffi::{convert, handle};
use crate::mq::Client;
use crate::runtime::Result;

/// A connection to a message queue server: Ferry's or LMCache's.
pub struct ferry_mq_client;
handle!(ferry_mq_client => Client, close);

/// One payload. For LMCache's operations it holds one msgpack value; for your own types it may hold anything.
#[repr(C)]
pub struct ferry_mq_frame {
    pub data: *const c_void,
    pub len: usize,
}

/// Opens a client of a tcp://, ipc:// or inproc:// URL. The option `dialect` is required: 0.4.4, 0.5.7 or plain.
/// It connects in the background, and again whenever the connection ends, so the server need not exist yet.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferry_mq_client_open(
    runtime: *mut ferry_runtime,
    url: *const c_char,
    options: *const *const c_char,
    out: *mut *mut ferry_mq_client,
) -> ferry_status {
    // SAFETY: the header's rules.
    unsafe {
        handle::open(out, || {
            let (url, options) = (convert::text(url, "url")?, convert::options("mq_client", options)?);
            Client::open(handle::get(runtime)?.scope(), url, options).map(Arc::new)
        })
    }
}

/// Calls the server. `request_type` is one of the dialect's operations, in any case, or a type of your own: a decimal
/// number, or a name, which has at most 128 bytes and outside the plain dialect must hold a dot. The payloads, at most
/// 256, are copied, and an operation's are checked. BUSY if the client's queue is full. Calls are sent in order, and
/// never twice.
///
/// ferry_request_data gives the reply's value, or NULL if it has none. A call that the server failed has the status
/// that the server gave. UNAVAILABLE means no connection, or that it ended, and CORRUPT a reply that makes no sense.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferry_mq_client_call(
    client: *mut ferry_mq_client,
    request_type: *const c_char,
    payloads: *const ferry_mq_frame,
    count: usize,
    submit: *const ferry_submit,
    out: *mut *mut ferry_request,
) -> ferry_status {
    // SAFETY: the header's rules.
    unsafe {
        submit_request(submit, out, |submit| {
            let bytes =
                |frame: &ferry_mq_frame| convert::bytes(frame.data.cast(), frame.len, u32::MAX as usize, "a payload");
            let payloads =
                convert::array(payloads, count, "payloads")?.iter().map(bytes).collect::<Result<Vec<_>>>()?;
            handle::get(client)?.call(convert::text(request_type, "request_type")?, &payloads, submit)
        })
    }
}

/// Cancels the calls under way and ends the connection.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferry_mq_client_close(client: *mut ferry_mq_client) -> ferry_status {
    // SAFETY: the header's rules.
    unsafe { handle::close(client) }
}

/// Closes the client and frees it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferry_mq_client_release(client: *mut ferry_mq_client) {
    // SAFETY: the header's rules.
    unsafe { handle::release(client) }
}
