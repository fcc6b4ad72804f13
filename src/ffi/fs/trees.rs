use std::ffi::c_char;

use super::ferry_fs;
use crate::ffi::types::{ferry_request, ferry_status, ferry_submit};
use crate::ffi::{convert, handle, submit};

/// Downloads the files under `folder` (NULL: the top), or the one file of that name, into the local `directory`. Each
/// appears only when it is whole, and one that is up to date is passed over. If any fails the request does, and if
/// there are none it gives NOT_FOUND. It reports progress, and the item's bytes are those that were fetched. Options:
/// `include`, `exclude`, `prune`, `dry_run` and `durable`. The request's entries name the files that were pruned and,
/// in a dry run, those that would be copied.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferry_fs_download(
    fs: *mut ferry_fs,
    folder: *const c_char,
    directory: *const c_char,
    options: *const *const c_char,
    submit: *const ferry_submit,
    out: *mut *mut ferry_request,
) -> ferry_status {
    // SAFETY: the header's rules.
    unsafe {
        submit::submit(submit, out, |settings| {
            let (folder, directory) = (super::folder(folder)?, convert::text(directory, "directory")?);
            handle::get(fs)?.download(folder, directory, convert::options("tree", options)?, settings)
        })
    }
}

/// Uploads the files under the local `directory` into `folder` (NULL: the top), following links. If `directory` is a
/// file, `folder` is its new name. Options, progress and failures are as for ferry_fs_download.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferry_fs_upload(
    fs: *mut ferry_fs,
    directory: *const c_char,
    folder: *const c_char,
    options: *const *const c_char,
    submit: *const ferry_submit,
    out: *mut *mut ferry_request,
) -> ferry_status {
    // SAFETY: the header's rules.
    unsafe {
        submit::submit(submit, out, |settings| {
            let (directory, folder) = (convert::text(directory, "directory")?, super::folder(folder)?);
            handle::get(fs)?.upload(directory, folder, convert::options("tree", options)?, settings)
        })
    }
}
