//! What stands between a C call and the library: the fork check, the panic guard and the thread's last error.

use std::cell::RefCell;
use std::ffi::{CString, c_char};
use std::panic::{AssertUnwindSafe, catch_unwind};

use super::types::ferry_status;
use crate::runtime::options_file::Setting;
use crate::runtime::{Error, Result, Status, c_line, fork, locate, panic_error};

thread_local! {
    static LAST_ERROR: RefCell<CString> = RefCell::default();
    /// Those of the call under way, if it has an options file.
    static SETTINGS: RefCell<Vec<Setting>> = const { RefCell::new(Vec::new()) };
}

/// Runs an export that succeeds or fails.
pub fn call(f: impl FnOnce() -> Result<()>) -> ferry_status {
    status(|| f().map(|()| Status::Ok))
}

/// Runs an export that has more than one good answer.
pub fn status(f: impl FnOnce() -> Result<Status>) -> ferry_status {
    run(f).unwrap_or_else(|failure| failure) as ferry_status
}

/// Runs an export that returns no status, giving `fallback` on failure.
pub fn value<T>(fallback: T, f: impl FnOnce() -> Result<T>) -> T {
    run(f).unwrap_or(fallback)
}

fn run<T>(f: impl FnOnce() -> Result<T>) -> Result<T, Status> {
    let result = if fork::generation() >= fork::GENERATIONS {
        Err(Status::Forked.error("too many of this process's ancestors made a runtime before they forked: exec"))
    } else {
        catch_unwind(AssertUnwindSafe(f)).unwrap_or_else(|panic| Err(panic_error(&*panic)))
    };
    let settings = SETTINGS.try_with(RefCell::take).unwrap_or_default();
    result.map_err(|error: Error| {
        let error = locate(&settings, error);
        set_last_error(c_line(&error.message));
        error.status
    })
}

/// Lets this call's error name the line of an options file, whichever layer finds the mistake.
pub fn note_settings(settings: Vec<Setting>) {
    let _ = SETTINGS.try_with(|current| current.replace(settings));
}

pub fn set_last_error(text: CString) {
    // A host may call in from a thread-exit destructor, after ours has run.
    let _ = LAST_ERROR.try_with(|last| last.replace(text));
}

pub fn last_error() -> *const c_char {
    LAST_ERROR.try_with(|last| last.borrow().as_ptr()).unwrap_or(c"".as_ptr())
}
