use std::ffi::c_char;

use super::ferry_fs;
use crate::ffi::types::{ferry_request, ferry_span, ferry_status, ferry_submit};
use crate::ffi::{convert, handle, spans, submit};
use crate::fs::Extent;

/// In place of an offset: read the whole file, and give SIZE_MISMATCH if there is no room for it.
pub const FERRY_WHOLE_FILE: u64 = 0xffff_ffff_ffff_ffff;

fn ranged(offset: u64) -> Option<u64> {
    (offset != FERRY_WHOLE_FILE).then_some(offset)
}

/// Gives OK if the file exists, and NOT_FOUND only if the store says that it does not. A folder is not a file.
/// The item's bytes are its size, and the request's one entry also has its version and time.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferry_fs_stat(
    fs: *mut ferry_fs,
    path: *const c_char,
    submit: *const ferry_submit,
    out: *mut *mut ferry_request,
) -> ferry_status {
    // SAFETY: the header's rules.
    unsafe { submit::submit(submit, out, |settings| handle::get(fs)?.stat(convert::text(path, "path")?, settings)) }
}

/// Fills the spans from `offset`, or with FERRY_WHOLE_FILE. If the file has too few bytes, or too many for a whole read,
/// it gives SIZE_MISMATCH and that count. Flags: FERRY_FLAG_ALLOW_SHORT, FERRY_FLAG_CUDA_STREAM.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferry_fs_read(
    fs: *mut ferry_fs,
    path: *const c_char,
    offset: u64,
    spans: *const ferry_span,
    span_count: usize,
    submit: *const ferry_submit,
    out: *mut *mut ferry_request,
) -> ferry_status {
    // SAFETY: the header's rules.
    unsafe {
        submit::submit(submit, out, |settings| {
            let spans = spans::spans(spans, span_count)?;
            handle::get(fs)?.read(convert::text(path, "path")?, ranged(offset), spans, settings)
        })
    }
}

/// Reads up to `max_len` bytes from `offset` as the request's data. With FERRY_WHOLE_FILE, a longer file gives
/// SIZE_MISMATCH and its size. So does a read of more than the option `max_fetch_bytes`. Flags: FERRY_FLAG_TEXT.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferry_fs_fetch(
    fs: *mut ferry_fs,
    path: *const c_char,
    offset: u64,
    max_len: u64,
    submit: *const ferry_submit,
    out: *mut *mut ferry_request,
) -> ferry_status {
    let extent = Extent { offset: ranged(offset), room: max_len };
    // SAFETY: the header's rules.
    unsafe {
        submit::submit(submit, out, |settings| handle::get(fs)?.fetch(convert::text(path, "path")?, extent, settings))
    }
}

/// Stores the spans as one file, which appears only when it is whole. The request's data is its new version.
/// Flags: FERRY_FLAG_CREATE_ONLY, FERRY_FLAG_SINGLE_PUT, FERRY_FLAG_CUDA_STREAM.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferry_fs_write(
    fs: *mut ferry_fs,
    path: *const c_char,
    spans: *const ferry_span,
    span_count: usize,
    submit: *const ferry_submit,
    out: *mut *mut ferry_request,
) -> ferry_status {
    // SAFETY: the header's rules.
    unsafe {
        submit::submit(submit, out, |settings| {
            handle::get(fs)?.write(convert::text(path, "path")?, spans::spans(spans, span_count)?, settings)
        })
    }
}

/// Copies a file to `new_path` in `target`, which may be any filesystem. The copy appears only when it is whole, and
/// keeps the file's checksums. A local copy of a local file gets no wider permissions than the original. It reports
/// progress.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferry_fs_copy(
    fs: *mut ferry_fs,
    path: *const c_char,
    target: *mut ferry_fs,
    new_path: *const c_char,
    submit: *const ferry_submit,
    out: *mut *mut ferry_request,
) -> ferry_status {
    // SAFETY: the header's rules.
    unsafe {
        submit::submit(submit, out, |settings| {
            let (path, new_path) = (convert::text(path, "path")?, convert::text(new_path, "new_path")?);
            handle::get(fs)?.copy(path, handle::get(target)?, new_path, settings)
        })
    }
}

/// Removes a file. One that was missing gives OK too.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferry_fs_remove(
    fs: *mut ferry_fs,
    path: *const c_char,
    submit: *const ferry_submit,
    out: *mut *mut ferry_request,
) -> ferry_status {
    // SAFETY: the header's rules.
    unsafe { submit::submit(submit, out, |settings| handle::get(fs)?.remove(convert::text(path, "path")?, settings)) }
}

/// Lists up to 1,000 files and subfolders of `folder` (NULL: the top) as the request's entries, in no fixed order.
/// Names are relative to `folder`, and none ends in a slash. If more may follow, the request's data is the `token` for
/// the next page; pass NULL for the first. Flags: FERRY_FLAG_FOLDERS_ONLY, or FERRY_FLAG_RECURSIVE, which gives only
/// files.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferry_fs_list(
    fs: *mut ferry_fs,
    folder: *const c_char,
    token: *const c_char,
    submit: *const ferry_submit,
    out: *mut *mut ferry_request,
) -> ferry_status {
    // SAFETY: the header's rules.
    unsafe {
        submit::submit(submit, out, |settings| {
            let token = convert::optional_text(token, "token")?.filter(|token| !token.is_empty());
            handle::get(fs)?.list(super::folder(folder)?, token, settings)
        })
    }
}
