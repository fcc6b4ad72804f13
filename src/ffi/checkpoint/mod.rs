//! Streams, planned reads, tensors and checkpoints. The header follows the order of the modules here.

mod paths;

mod writer;

mod reader;

mod ranges;

mod tensors;

mod atomic;

use std::ffi::c_char;

use super::handle::{self, Handle};
use super::types::{ferry_request, ferry_status};
use crate::checkpoint::Opened;
use crate::runtime::Result;

/// The body of a function that takes a handle out of the request that opened it.
unsafe fn take<H: Handle<Target: 'static>>(request: *mut ferry_request, out: *mut *mut H) -> ferry_status {
    // SAFETY: passed on from the caller.
    unsafe { handle::open(out, || Opened::take(handle::get(request)?.output())) }
}

/// Converts an array from C. An error names the element.
unsafe fn each<T, U>(start: *const T, count: usize, what: &str, convert: impl Fn(&T) -> Result<U>) -> Result<Vec<U>> {
    let numbered = |(index, each)| convert(each).map_err(|error| error.context(format_args!("{what}[{index}]")));
    // SAFETY: passed on from the caller.
    unsafe { super::convert::array(start, count, what) }?.iter().enumerate().map(numbered).collect()
}

/// NULL means the filesystem's root.
unsafe fn folder<'a>(path: *const c_char) -> Result<&'a str> {
    // SAFETY: passed on from the caller.
    Ok(unsafe { super::convert::optional_text(path, "path") }?.unwrap_or_default())
}
