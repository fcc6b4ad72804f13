use std::ffi::c_char;

use crate::checkpoint::stream::{Reader, Whence};
use crate::ffi::fs::ferry_fs;
use crate::ffi::handle::{self, handle};
use crate::ffi::types::{ferry_request, ferry_span, ferry_status, ferry_submit};
use crate::ffi::{convert, guard, spans, submit};
use crate::runtime::Error;

/// ferry_reader_seek: from the start of the file.
pub const FERRY_SEEK_SET: u32 = 0;
/// ferry_reader_seek: from the current position.
pub const FERRY_SEEK_CUR: u32 = 1;
/// ferry_reader_seek: from the end of the file.
pub const FERRY_SEEK_END: u32 = 2;

/// A position in one version of a file, with read-ahead. It has its filesystem's timeout, and closes with it.
pub struct ferry_reader;
handle!(ferry_reader => Reader, close);

/// Opens a read stream, which ferry_reader_take then gives. The item's bytes are the file's size.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferry_reader_open(
    fs: *mut ferry_fs,
    path: *const c_char,
    options: *const *const c_char,
    submit: *const ferry_submit,
    out: *mut *mut ferry_request,
) -> ferry_status {
    // SAFETY: the header's rules.
    unsafe {
        submit::submit(submit, out, |settings| {
            Reader::open(handle::get(fs)?, convert::text(path, "path")?, convert::options("reader", options)?, settings)
        })
    }
}

/// Takes the stream out of a ferry_reader_open that succeeded. It works once, and the stream outlives the request.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferry_reader_take(request: *mut ferry_request, out: *mut *mut ferry_reader) -> ferry_status {
    // SAFETY: the header's rules.
    unsafe { super::take(request, out) }
}

/// Fills the spans from the current position. The item's bytes are fewer only at the end of the file. The position
/// moves at submit, whatever the outcome, so reads can be queued. If the file has been replaced, a read gives the old
/// bytes or CONFLICT. Reads in order from the start to the end check the file's checksum, if it has one: the last of
/// them to finish gives CORRUPT. Flags: FERRY_FLAG_CUDA_STREAM.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferry_reader_read(
    reader: *mut ferry_reader,
    spans: *const ferry_span,
    span_count: usize,
    submit: *const ferry_submit,
    out: *mut *mut ferry_request,
) -> ferry_status {
    // SAFETY: the header's rules.
    unsafe {
        submit::submit(submit, out, |settings| handle::get(reader)?.read(spans::spans(spans, span_count)?, settings))
    }
}

/// Moves the position, but not past the end of the file, and writes it to `*position` unless that is NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferry_reader_seek(
    reader: *mut ferry_reader,
    offset: i64,
    whence: u32,
    position: *mut u64,
) -> ferry_status {
    guard::call(|| {
        let whence = match whence {
            FERRY_SEEK_SET => Whence::Start,
            FERRY_SEEK_CUR => Whence::Current,
            FERRY_SEEK_END => Whence::End,
            other => return Err(Error::invalid(format!("whence is {other}, not a FERRY_SEEK_ value"))),
        };
        // SAFETY: the header's rules.
        unsafe { convert::write_optional(position, handle::get(reader)?.seek(offset, whence)?) };
        Ok(())
    })
}

/// Unfinished reads complete as CANCELLED.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferry_reader_close(reader: *mut ferry_reader) -> ferry_status {
    // SAFETY: the header's rules.
    unsafe { handle::close(reader) }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferry_reader_release(reader: *mut ferry_reader) {
    // SAFETY: the header's rules.
    unsafe { handle::release(reader) }
}
