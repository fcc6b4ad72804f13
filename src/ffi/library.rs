//! Calls that need no handle.

use std::ffi::{c_char, c_void};

use super::host::{self, UserData};
use super::types::{ferry_destroy_fn, ferry_status};
use super::{convert, guard};
use crate::runtime::codes::{FERRY_LOG_DEBUG, FERRY_LOG_ERROR};
use crate::runtime::{Error, Options, Status, logger};

/// The ABI that this header describes. A library with the same major and at least this minor can serve it.
pub const FERRY_ABI_MAJOR: u32 = 1;
/// Goes up when functions are added.
pub const FERRY_ABI_MINOR: u32 = 2;

/// Receives one line of the log, on whichever thread wrote it, perhaps on several at once. Keep it quick, and do not
/// call Ferry from it.
pub type ferry_log_fn = Option<unsafe extern "C-unwind" fn(user: *mut c_void, level: u32, message: *const c_char)>;

/// The loaded library's ABI version: major << 16 | minor.
#[unsafe(no_mangle)]
pub extern "C" fn ferry_abi_version() -> u32 {
    FERRY_ABI_MAJOR << 16 | FERRY_ABI_MINOR
}

/// The loaded library's release, such as "1.2.0", for logs and bug reports. The string is static.
#[unsafe(no_mangle)]
pub extern "C" fn ferry_version() -> *const c_char {
    concat!(env!("CARGO_PKG_VERSION"), "\0").as_ptr().cast()
}

/// Why this thread's last call failed. Never NULL; valid until this thread's next call that fails.
#[unsafe(no_mangle)]
pub extern "C" fn ferry_last_error() -> *const c_char {
    guard::last_error()
}

/// A status's name without its prefix, such as "NOT_FOUND". The string is static.
#[unsafe(no_mangle)]
pub extern "C" fn ferry_status_name(status: ferry_status) -> *const c_char {
    Status::from_code(status).map_or(c"UNKNOWN", Status::c_name).as_ptr()
}

/// For language bindings: reads a duration in any form that an option takes, such as "1.5s". "none" gives UINT64_MAX.
/// `microseconds` may be NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferry_duration_parse(text: *const c_char, microseconds: *mut u64) -> ferry_status {
    // SAFETY: the header's rules.
    guard::call(|| unsafe {
        let option = format!("duration={}", convert::text(text, "text")?);
        let limit = Options::parse("duration", [&*option])?.limit("duration", None)?;
        convert::write_optional(microseconds, limit.map_or(u64::MAX, |limit| limit.as_micros() as u64));
        Ok(())
    })
}

/// Sends the process's log records, up to `max_level`, to `on_log`; NULL stops that. It returns after the last call of
/// the previous callback, so a plugin calls it with NULL before it is unloaded.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferry_set_log(
    max_level: u32,
    on_log: ferry_log_fn,
    user: *mut c_void,
    destroy: ferry_destroy_fn,
) -> ferry_status {
    // SAFETY: the header's rules.
    let user = unsafe { UserData::new(user, destroy) };
    guard::call(move || {
        let Some(on_log) = on_log else { return logger::set_sink(None) };
        let level = log::LevelFilter::iter()
            .nth(max_level as usize)
            .filter(|_| (FERRY_LOG_ERROR..=FERRY_LOG_DEBUG).contains(&max_level));
        let level =
            level.ok_or_else(|| Error::invalid(format!("max_level is {max_level}, which is no FERRY_LOG_ value")))?;
        let sink: logger::Sink = Box::new(move |level, line| {
            // SAFETY: the host gave this function for this pointer.
            host::call(|| unsafe { on_log(user.get(), level as u32, line.as_ptr()) })
        });
        logger::set_sink(Some((level, sink)))
    })
}
