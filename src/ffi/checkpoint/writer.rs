use std::ffi::c_char;
use std::sync::Arc;

use crate::checkpoint::stream::Writer;
use crate::ffi::fs::ferry_fs;
use crate::ffi::handle::{self, handle};
use crate::ffi::types::{ferry_request, ferry_span, ferry_status, ferry_submit};
use crate::ffi::{convert, spans, submit};

/// A file of unknown length that is being written. Nothing appears under its name until ferry_writer_finish.
/// It has its filesystem's timeout, and closes with it.
pub struct ferry_writer;
handle!(ferry_writer => Writer, close);

/// Opens a write stream. It makes no request.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferry_writer_open(
    fs: *mut ferry_fs,
    path: *const c_char,
    options: *const *const c_char,
    out: *mut *mut ferry_writer,
) -> ferry_status {
    // SAFETY: the header's rules.
    unsafe {
        handle::open(out, || {
            Writer::open(&*handle::get(fs)?, convert::text(path, "path")?, convert::options("writer", options)?)
                .map(Arc::new)
        })
    }
}

/// Appends the spans. Writes take effect in the order of their submits, and each completes once its bytes have been
/// copied, so a failed upload shows in a later write or in the finish. A write that fails, times out or is cancelled
/// aborts the stream. Flags: FERRY_FLAG_CUDA_STREAM.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferry_writer_write(
    writer: *mut ferry_writer,
    spans: *const ferry_span,
    span_count: usize,
    submit: *const ferry_submit,
    out: *mut *mut ferry_request,
) -> ferry_status {
    // SAFETY: the header's rules.
    unsafe {
        submit::submit(submit, out, |settings| handle::get(writer)?.write(spans::spans(spans, span_count)?, settings))
    }
}

/// Publishes the file, after the writes before it. The item's bytes are its size, and the request's data its version.
/// Later writes give CLOSED.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferry_writer_finish(
    writer: *mut ferry_writer,
    submit: *const ferry_submit,
    out: *mut *mut ferry_request,
) -> ferry_status {
    // SAFETY: the header's rules.
    unsafe { submit::submit(submit, out, |settings| handle::get(writer)?.finish(settings)) }
}

/// Aborts the stream unless its finish has completed, and removes the parts that were sent.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferry_writer_close(writer: *mut ferry_writer) -> ferry_status {
    // SAFETY: the header's rules.
    unsafe { handle::close(writer) }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferry_writer_release(writer: *mut ferry_writer) {
    // SAFETY: the header's rules.
    unsafe { handle::release(writer) }
}
