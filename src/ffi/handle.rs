//! Opaque handles. Each is an `Arc` of a Rust type, seen from C as a pointer to an incomplete struct.

use std::sync::Arc;

use super::convert::required;
use super::guard;
use super::types::ferry_status;
use crate::runtime::{Error, Result, Status};

pub trait Handle {
    type Target: Send + Sync;
    /// Its name in C, for error text.
    const NAME: &str;

    /// What release does first, and the matching close function does alone.
    fn close(_target: &Self::Target) -> Status {
        Status::Ok
    }
}

/// `handle!(ferry_thing => Thing)`, with `, close` if `Thing` has a `close(&self) -> Status`.
macro_rules! handle {
    ($name:ident => $target:ty $(, $close:ident)?) => {
        impl $crate::ffi::handle::Handle for $name {
            type Target = $target;
            const NAME: &str = stringify!($name);
            $(fn close(target: &$target) -> $crate::runtime::Status { target.$close() })?
        }
    };
}
pub(super) use handle;

pub fn into_raw<H: Handle>(target: Arc<H::Target>) -> *mut H {
    Arc::into_raw(target).cast_mut().cast()
}

/// A handle that C may use only while `target` is borrowed, unless it retains it.
pub fn lend<H: Handle>(target: &Arc<H::Target>) -> *mut H {
    Arc::as_ptr(target).cast_mut().cast()
}

/// A new reference to the handle's target, which stays alive even if a callback releases the handle meanwhile.
pub unsafe fn get<H: Handle>(handle: *const H) -> Result<Arc<H::Target>> {
    if handle.is_null() {
        return Err(Error::invalid(format!("the {} is NULL", H::NAME)));
    }
    // SAFETY: a live handle came from `into_raw` or `lend`.
    unsafe {
        Arc::increment_strong_count(handle.cast::<H::Target>());
        Ok(Arc::from_raw(handle.cast()))
    }
}

/// The body of a function that makes a handle. `*out` is NULL unless it succeeds.
pub unsafe fn open<H: Handle>(out: *mut *mut H, new: impl FnOnce() -> Result<Arc<H::Target>>) -> ferry_status {
    // SAFETY: `out` is NULL or writable.
    let mut out = unsafe { out.as_mut() };
    if let Some(out) = &mut out {
        **out = std::ptr::null_mut();
    }
    guard::call(|| {
        let out = required(out, "out")?;
        *out = into_raw(new()?);
        Ok(())
    })
}

/// The body of a close function.
pub unsafe fn close<H: Handle>(handle: *mut H) -> ferry_status {
    // SAFETY: the handle is NULL or live.
    guard::status(|| Ok(H::close(&*unsafe { get(handle) }?)))
}

/// The body of a release function. In a forked child it leaks, since the destructors would wait for absent threads.
pub unsafe fn release<H: Handle>(handle: *mut H) {
    if !handle.is_null() {
        guard::value((), || {
            // SAFETY: the caller gives up the reference that `into_raw` made.
            H::close(&*unsafe { Arc::from_raw(handle.cast::<H::Target>()) });
            Ok(())
        });
    }
}
