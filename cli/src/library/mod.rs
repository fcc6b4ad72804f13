//! Safe, blocking calls into the library.

mod fs;
mod kv;
mod request;

use std::ffi::CString;

pub use self::fs::{Fs, model_folder};
pub use self::kv::Kv;
pub use self::request::{Entry, Request};
use crate::codes::*;
use crate::error::{Error, Result};
use crate::ffi::{self, Handle, Text, api};

/// A handle, and the function that releases it.
struct Owned(Handle, unsafe extern "C" fn(Handle));

// SAFETY: the library's handles are thread-safe.
unsafe impl Sync for Owned {}
// SAFETY: likewise.
unsafe impl Send for Owned {}

impl Owned {
    fn new(release: unsafe extern "C" fn(Handle), open: impl FnOnce(*mut Handle) -> i32) -> Result<Self> {
        let mut handle = Handle::default();
        check(open(&raw mut handle)).map(|()| Self(handle, release))
    }

    fn runtime(options: &[String]) -> Result<Self> {
        let options = Texts::new(options)?;
        // SAFETY: the options outlive the call.
        Self::new(api().runtime_release, |out| unsafe { (api().runtime_new)(options.get(), out) })
    }
}

impl Drop for Owned {
    fn drop(&mut self) {
        // SAFETY: it is the last call on the handle.
        unsafe { self.1(self.0) };
    }
}

fn check(status: i32) -> Result<()> {
    // SAFETY: the last error is always a string.
    if status == FERRY_OK { Ok(()) } else { Err(Error::new(status, unsafe { ffi::text((api().last_error)()) })) }
}

fn c(text: &str) -> Result<CString> {
    CString::new(text).map_err(|_| Error::invalid("a name holds a NUL character"))
}

/// A NULL-terminated array of strings.
struct Texts(Vec<Text>, #[expect(dead_code, reason = "it is only kept")] Vec<CString>);

impl Texts {
    fn new(texts: &[String]) -> Result<Self> {
        let owned: Vec<_> = texts.iter().map(|text| c(text)).collect::<Result<_>>()?;
        Ok(Self(owned.iter().map(|text| text.as_ptr()).chain([Text::default()]).collect(), owned))
    }

    fn get(&self) -> *const Text {
        self.0.as_ptr()
    }
}

/// Host or device memory that stays valid for `'a`.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Memory<'a>(ffi::ferry_span, std::marker::PhantomData<&'a mut [u8]>);

// SAFETY: it is only an address and a length.
unsafe impl Sync for Memory<'_> {}

impl AsRef<[Self]> for Memory<'_> {
    fn as_ref(&self) -> &[Self] {
        std::slice::from_ref(self)
    }
}

impl<'a> Memory<'a> {
    pub fn host(bytes: &'a mut [u8]) -> Self {
        Self::new(bytes.as_mut_ptr() as u64, bytes.len(), FERRY_MEMORY_HOST)
    }

    /// Last page first, so that the library can merge none.
    pub fn device_pages(buffer: &'a mut crate::cuda::DeviceBuffer, size: usize) -> Vec<Self> {
        let page = |at: usize| Self::new(buffer.address + at as u64, size.min(buffer.len - at), FERRY_MEMORY_CUDA);
        (0..buffer.len).step_by(size).rev().map(page).collect()
    }

    fn new(address: u64, len: usize, memory: u32) -> Self {
        Self(ffi::ferry_span { ptr: address as _, len: len as u64, memory, reserved: 0 }, Default::default())
    }
}

/// A store gives the size, so there may not be that much memory.
pub fn allocate(size: u64) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    let refusal = |_| Error::new(FERRY_IO, format!("there is no memory for a buffer of {size} bytes"));
    bytes.try_reserve_exact(size as usize).map_err(refusal)?;
    bytes.resize(size as usize, 0);
    Ok(bytes)
}

/// Runs of these sizes that fit in memory together. One that is larger than the limit comes alone.
pub fn batches<T>(items: &[T], size: impl Fn(&T) -> u64) -> impl Iterator<Item = &[T]> {
    const LIMIT: u64 = 256 << 20;
    let mut total = 0u64;
    items.chunk_by(move |last, next| {
        total = total.saturating_add(size(last));
        let fits = total.saturating_add(size(next)) <= LIMIT;
        total *= u64::from(fits);
        fits
    })
}
