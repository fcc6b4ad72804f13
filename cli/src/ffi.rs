//! The part of ferry.h that the command uses. Released structs and functions never change, so this cannot go stale.
//!
//! The library is loaded rather than linked, so that the two are compiled side by side.

use std::ffi::{CStr, c_char, c_void};
use std::sync::OnceLock;

use crate::codes::*;
use crate::error::{Error, Result};
use crate::output;

pub type Handle = *mut c_void;
pub type Text = *const c_char;
type Texts = *const Text;
type Out = *mut Handle;

#[repr(C)]
#[derive(Clone, Copy)]
pub struct Span {
    pub address: u64,
    pub len: u64,
    pub memory: u32,
    pub reserved: u32,
}

#[repr(C)]
pub struct Item {
    pub key: *const u8,
    pub key_len: usize,
    pub spans: *const Span,
    pub span_count: usize,
}

#[repr(C)]
#[derive(Default)]
pub struct Submit {
    pub struct_size: u32,
    pub flags: u32,
    pub unused: [u64; 5],
}

#[repr(C)]
pub struct Entry {
    pub name: *const u8,
    pub name_len: usize,
    pub data: *const u8,
    pub data_len: usize,
    pub size: u64,
    pub modified_ms: i64,
    pub kind: u32,
    pub reserved: u32,
}

#[repr(C)]
#[derive(Default)]
pub struct Progress {
    pub struct_size: u32,
    pub reserved: u32,
    pub bytes_done: u64,
    pub bytes_total: u64,
    pub files_done: u64,
    pub files_total: u64,
}

#[repr(C)]
pub struct ExtraFiles {
    pub fs: Handle,
    pub folder: Text,
    pub directory: Text,
}

#[repr(C)]
#[derive(Default)]
pub struct TensorInfo {
    pub struct_size: u32,
    pub dtype_bits: u32,
    pub name: Text,
    pub unused: [u64; 3],
    pub size: u64,
}

#[repr(C)]
pub struct Tensor {
    pub name: Text,
    pub slice: [u64; 3],
    pub spans: *const Span,
    pub span_count: usize,
    pub unused: [u64; 3],
}

pub type BatchFn = unsafe extern "C" fn(Handle, *const Item, usize, *const Submit, Out) -> i32;
pub type TreeFn = unsafe extern "C" fn(Handle, Text, Text, Texts, *const Submit, Out) -> i32;

/// A struct of a shared library's functions, and `load`, which fills it in.
macro_rules! functions {
    ($api:ident, $prefix:literal, $($name:ident($($argument:ty),*) $(-> $result:ty)?;)*) => {
        #[allow(non_snake_case)]
        pub struct $api {
            $(pub $name: unsafe extern "C" fn($($argument),*) $(-> $result)?,)*
        }

        impl $api {
            fn load(name: &str) -> std::result::Result<Self, String> {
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

functions! { Api, "ferry_",
    version() -> Text;
    last_error() -> Text;
    status_name(i32) -> Text;
    set_log(u32, extern "C" fn(Handle, u32, Text), Handle, Handle) -> i32;
    runtime_new(Texts, Out) -> i32;
    runtime_release(Handle);
    request_wait(Handle, i64) -> i32;
    request_stop(Handle) -> i32;
    request_item_count(Handle) -> usize;
    request_item_status(Handle, usize) -> i32;
    request_item_bytes(Handle, usize) -> u64;
    request_item_error(Handle, usize) -> Text;
    request_data(Handle, *mut usize) -> Text;
    request_entries(Handle, *mut usize) -> *const Entry;
    request_progress(Handle, *mut Progress) -> i32;
    request_release(Handle);
    kv_open(Handle, Text, Texts, Out) -> i32;
    kv_get(Handle, *const Item, usize, *const Submit, Out) -> i32;
    kv_put(Handle, *const Item, usize, *const Submit, Out) -> i32;
    kv_exists(Handle, *const Item, usize, *const Submit, Out) -> i32;
    kv_delete(Handle, *const Item, usize, *const Submit, Out) -> i32;
    kv_flush(Handle, *const Submit, Out) -> i32;
    kv_list(Handle, Text, Text, *const Submit, Out) -> i32;
    kv_ping(Handle, *const Submit, Out) -> i32;
    kv_release(Handle);
    fs_open(Handle, Text, Texts, Out) -> i32;
    fs_stat(Handle, Text, *const Submit, Out) -> i32;
    fs_copy(Handle, Text, Handle, Text, *const Submit, Out) -> i32;
    fs_remove(Handle, Text, *const Submit, Out) -> i32;
    fs_list(Handle, Text, Text, *const Submit, Out) -> i32;
    fs_download(Handle, Text, Text, Texts, *const Submit, Out) -> i32;
    fs_upload(Handle, Text, Text, Texts, *const Submit, Out) -> i32;
    fs_pull_model(Handle, Text, Text, *const ExtraFiles, usize, Texts, *const Submit, Out) -> i32;
    fs_pull_lora(Handle, Text, Texts, *const Submit, Out) -> i32;
    fs_push_model(Handle, Text, Text, Texts, *const Submit, Out) -> i32;
    fs_model_identity(Handle, Text, Texts, *const Submit, Out) -> i32;
    fs_release(Handle);
    model_folder(Text, Texts, *mut u8, usize, *mut usize) -> i32;
    writer_open(Handle, Text, Texts, Out) -> i32;
    writer_write(Handle, *const Span, usize, *const Submit, Out) -> i32;
    writer_finish(Handle, *const Submit, Out) -> i32;
    writer_release(Handle);
    reader_open(Handle, Text, Texts, *const Submit, Out) -> i32;
    reader_take(Handle, Out) -> i32;
    reader_read(Handle, *const Span, usize, *const Submit, Out) -> i32;
    reader_release(Handle);
    tensors_open(Handle, Text, Texts, *const Submit, Out) -> i32;
    tensors_take(Handle, Out) -> i32;
    tensors_count(Handle) -> usize;
    tensors_info(Handle, usize, *mut TensorInfo) -> i32;
    tensors_load(Handle, *const Tensor, usize, Handle, Handle, Handle, *const Submit, Out) -> i32;
    tensors_release(Handle);
    checkpoint_prune(Handle, Text, Texts, *const Submit, Out) -> i32;
}

static API: OnceLock<Api> = OnceLock::new();

pub fn load() -> Result<()> {
    let advice = |why| Error::new(FERRY_IO, format!("{why}; put the library's folder in LD_LIBRARY_PATH"));
    let api = Api::load("libferry.so.1").map_err(advice)?;
    extern "C" fn warn(_: Handle, _: u32, message: Text) {
        // SAFETY: the library passes a string.
        output::warn(&unsafe { text(message) });
    }
    if std::env::var_os("FERRY_LOG").is_none() {
        // SAFETY: the callback needs no state.
        unsafe { (api.set_log)(FERRY_LOG_WARN, warn, Handle::default(), Handle::default()) };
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
