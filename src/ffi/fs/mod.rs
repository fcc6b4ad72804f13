mod files;

mod trees;

mod models;

mod objects;

mod url;

use std::ffi::c_char;
use std::sync::Arc;

use super::convert;
use super::handle::{self, handle};
use super::types::{ferry_runtime, ferry_status};
use crate::fs::Fs;
use crate::runtime::Result;

/// The files under one URL, such as s3://bucket/prefix or file:///dir. Paths are relative to it, and taken exactly.
pub struct ferry_fs;
handle!(ferry_fs => Fs, close);

unsafe fn folder<'a>(folder: *const c_char) -> Result<&'a str> {
    // SAFETY: passed on from the caller.
    Ok(unsafe { convert::optional_text(folder, "folder") }?.unwrap_or_default())
}

/// Opens a filesystem. It makes no request.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferry_fs_open(
    runtime: *mut ferry_runtime,
    url: *const c_char,
    options: *const *const c_char,
    out: *mut *mut ferry_fs,
) -> ferry_status {
    // SAFETY: the header's rules.
    unsafe {
        handle::open(out, || {
            Fs::open(&*handle::get(runtime)?, convert::text(url, "url")?, convert::options("fs", options)?)
                .map(Arc::new)
        })
    }
}

/// Unfinished requests complete as CANCELLED.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferry_fs_close(fs: *mut ferry_fs) -> ferry_status {
    // SAFETY: the header's rules.
    unsafe { handle::close(fs) }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferry_fs_release(fs: *mut ferry_fs) {
    // SAFETY: the header's rules.
    unsafe { handle::release(fs) }
}
