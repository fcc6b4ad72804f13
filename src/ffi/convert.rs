//! Checked conversions of C arguments. Every function trusts only that a non-NULL pointer leads to what it claims.

use std::ffi::{CStr, c_char};
use std::time::Duration;

use super::guard;
use crate::runtime::{Error, Options, Result};

/// Far above real use. It turns a wild count into an error before anything is read or allocated.
const MAX_ELEMENTS: usize = 1 << 24;
const MAX_OPTIONS: usize = 4096;

pub fn required<T>(value: Option<T>, what: &str) -> Result<T> {
    value.ok_or_else(|| Error::invalid(format!("{what} is NULL")))
}

pub unsafe fn array<'a, T>(start: *const T, count: usize, what: &str) -> Result<&'a [T]> {
    if count > MAX_ELEMENTS {
        return Err(Error::invalid(format!("{what} has {count} elements, above the limit of {MAX_ELEMENTS}")));
    }
    // SAFETY: passed on from the caller.
    unsafe { slice(start, count, what) }
}

/// `limit` is checked before any byte is read.
pub unsafe fn bytes<'a>(start: *const u8, len: usize, limit: usize, what: &str) -> Result<&'a [u8]> {
    if len > limit.min(isize::MAX as usize) {
        return Err(Error::invalid(format!("{what} has {len} bytes, above the limit of {limit}")));
    }
    // SAFETY: passed on from the caller.
    unsafe { slice(start, len, what) }
}

unsafe fn slice<'a, T>(start: *const T, count: usize, what: &str) -> Result<&'a [T]> {
    match count {
        0 => Ok(&[]),
        _ if start.is_null() => Err(Error::invalid(format!("{what} is NULL, but its length is {count}"))),
        _ if !start.is_aligned() => Err(Error::invalid(format!("{what} is not aligned"))),
        // SAFETY: it is neither NULL nor misaligned, and the caller vouches for `count` elements.
        _ => Ok(unsafe { std::slice::from_raw_parts(start, count) }),
    }
}

pub fn utf8<'a>(bytes: &'a [u8], what: &str) -> Result<&'a str> {
    str::from_utf8(bytes)
        .map_err(|error| Error::invalid(format!("{what} is not UTF-8 at byte {}", error.valid_up_to())))
}

pub unsafe fn text<'a>(text: *const c_char, what: &str) -> Result<&'a str> {
    // SAFETY: passed on from the caller.
    required(unsafe { optional_text(text, what) }?, what)
}

pub unsafe fn optional_text<'a>(text: *const c_char, what: &str) -> Result<Option<&'a str>> {
    // SAFETY: a non-NULL string ends with a NUL.
    (!text.is_null()).then(|| utf8(unsafe { CStr::from_ptr(text) }.to_bytes(), what)).transpose()
}

/// NULL, or a NULL-terminated array of `name=value`.
pub unsafe fn options(owner: &'static str, list: *const *const c_char) -> Result<Options> {
    let mut pairs = Vec::new();
    // SAFETY: the loop stops at the array's terminator.
    let at = |index| if list.is_null() { Ok(None) } else { unsafe { optional_text(*list.add(index), "an option") } };
    while let Some(pair) = at(pairs.len())? {
        if pairs.len() == MAX_OPTIONS {
            return Err(Error::invalid(format!("more than {MAX_OPTIONS} options; the array must end with NULL")));
        }
        pairs.push(pair);
    }
    Options::parse(owner, pairs).inspect(|options| guard::note_settings(options.placed()))
}

/// A wait's limit, where -1 means none.
pub fn wait_limit(timeout_ms: i64) -> Result<Option<Duration>> {
    match u64::try_from(timeout_ms) {
        Ok(ms) => Ok(Some(Duration::from_millis(ms))),
        Err(_) if timeout_ms == -1 => Ok(None),
        Err(_) => Err(Error::invalid(format!("timeout_ms is {timeout_ms}, but must be -1 or more"))),
    }
}

/// Hands `data` and a NUL to a caller's buffer. `*len` gets the length without the NUL, also when it does not fit.
pub unsafe fn write_out(data: &[u8], buffer: *mut c_char, capacity: usize, len: *mut usize) -> Result<()> {
    // SAFETY: `len` is NULL or writable.
    unsafe { write_optional(len, data.len()) };
    if data.len() >= capacity {
        return Err(Error::size_mismatch(data.len() as u64 + 1, capacity as u64).context("the result and its NUL"));
    }
    required((!buffer.is_null()).then_some(()), "buffer")?;
    // SAFETY: the buffer holds `capacity` bytes, which is more than `data`.
    unsafe {
        buffer.cast::<u8>().copy_from(data.as_ptr(), data.len());
        buffer.add(data.len()).write(0);
    }
    Ok(())
}

pub unsafe fn write_optional<T>(out: *mut T, value: T) {
    if !out.is_null() {
        // SAFETY: a non-NULL output is writable.
        unsafe { out.write(value) };
    }
}

pub fn zero(reserved: u32) -> Result<()> {
    if reserved == 0 { Ok(()) } else { Err(Error::invalid(format!("reserved is {reserved}, but must be 0"))) }
}
