//! ferry.h, as build.rs translates it.
//!
//! The library is loaded rather than linked, so that the two are compiled side by side.

use std::ffi::{CStr, c_char, c_void};
use std::sync::OnceLock;

use crate::codes::*;
use crate::error::{Error, Result};
use crate::output;

pub type Handle = *mut c_void;
pub type Text = *const c_char;

/// A struct of a shared library's functions, and `load`, which fills it in.
macro_rules! functions {
    ($api:ident, $prefix:literal, $($name:ident($($argument:ty),*) $(-> $result:ty)?;)*) => {
        #[allow(non_snake_case)]
        pub struct $api {
            $(pub $name: unsafe extern "C" fn($($argument),*) $(-> $result)?,)*
        }

        impl $api {
            pub fn load(name: &str) -> std::result::Result<Self, String> {
                let cause = |error: libloading::Error| std::error::Error::source(&error).unwrap_or(&error).to_string();
                // SAFETY: the library is never unloaded, and each type is that of its header.
                unsafe {
                    let library = std::mem::ManuallyDrop::new(libloading::Library::new(name).map_err(cause)?);
                    Ok(Self { $($name: *library.get(concat!($prefix, stringify!($name))).map_err(cause)?,)* })
                }
            }
        }
    };
}
pub(crate) use functions;

#[expect(dead_code, non_camel_case_types, reason = "it is all of ferry.h")]
mod header {
    use std::ffi::{c_char, c_double, c_void};

    include!(concat!(env!("OUT_DIR"), "/ferry.rs"));
}
pub use self::header::*;

static API: OnceLock<Api> = OnceLock::new();

/// A command that `is_server` takes failures for misses, and any other reports a denial as its error.
pub fn load(is_server: bool) -> Result<()> {
    let advice = |why| Error::new(FERRY_IO, format!("{why}; put the library's folder in LD_LIBRARY_PATH"));
    let api = Api::load("libferry.so.1").map_err(advice)?;
    extern "C" fn warn(_: Handle, _: u32, message: Text) {
        // SAFETY: the library passes a string.
        output::warn(&unsafe { text(message) });
    }
    extern "C" fn warn_unless_denied(user: Handle, level: u32, message: Text) {
        // SAFETY: as above.
        if !unsafe { text(message) }.contains(" denies access: ") {
            warn(user, level, message);
        }
    }
    let warn = if is_server { warn } else { warn_unless_denied };
    if std::env::var_os("FERRY_LOG").is_none() {
        // SAFETY: the callback needs no state.
        unsafe { (api.set_log)(FERRY_LOG_WARN, Some(warn), Handle::default(), None) };
    }
    let _ = API.set(api);
    Ok(())
}

pub fn api() -> &'static Api {
    API.get().expect("it is loaded before any command runs")
}

pub fn version() -> String {
    // SAFETY: it gives a static string.
    unsafe { text((api().version)()) }
}

pub fn status_name(status: i32) -> Option<String> {
    // SAFETY: it gives a static string.
    API.get().map(|api| unsafe { text((api.status_name)(status)) })
}

/// `text` must end with a NUL.
pub unsafe fn text(text: Text) -> String {
    // SAFETY: the caller's promise.
    unsafe { CStr::from_ptr(text) }.to_string_lossy().into_owned()
}
