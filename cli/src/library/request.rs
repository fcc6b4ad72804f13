//! A request that has completed. None is handed out earlier, so none outlives the memory that it borrows.

use indicatif::ProgressBar;

use super::Owned;
use crate::codes::*;
use crate::error::{Error, Result};
use crate::ffi::{self, Handle, api, ferry_progress, ferry_submit};
use crate::signals;

const POLL_MS: i64 = 50;

pub struct Request(pub(super) Owned);

#[derive(Clone, Default)]
pub struct Entry {
    pub name: String,
    pub data: String,
    pub size: u64,
    pub modified_ms: i64,
    pub is_folder: bool,
    pub is_deleted: bool,
}

impl Request {
    /// Submits and waits. A signal cancels it.
    pub(super) fn run(
        flags: u32,
        bar: Option<&ProgressBar>,
        call: impl FnOnce(*const ferry_submit, *mut Handle) -> i32,
    ) -> Result<Self> {
        signals::check()?;
        let request = Self::start(flags, call)?;
        while !request.wait(POLL_MS) {
            if let Err(interrupted) = signals::check() {
                // SAFETY: the request is live.
                unsafe { (api().request_stop)(request.0.0) };
                return Err(interrupted);
            }
            if let Some((bar, progress)) = bar.map(|bar| (bar, request.progress())) {
                bar.set_length(progress.bytes_total);
                bar.set_position(progress.bytes_done);
            }
        }
        Ok(request)
    }

    /// For cleaning up, which must go on after a signal.
    pub(super) fn run_to_end(call: impl FnOnce(*const ferry_submit, *mut Handle) -> i32) -> Result<Self> {
        Self::start(0, call).inspect(|request| _ = request.wait(-1))
    }

    fn start(flags: u32, call: impl FnOnce(*const ferry_submit, *mut Handle) -> i32) -> Result<Self> {
        let submit = ferry_submit { struct_size: size_of::<ferry_submit>() as u32, flags, ..ferry_submit::default() };
        Owned::new(api().request_release, |out| call(&raw const submit, out)).map(Self)
    }

    fn wait(&self, timeout_ms: i64) -> bool {
        // SAFETY: the request is live.
        unsafe { (api().request_wait)(self.0.0, timeout_ms) != FERRY_PENDING }
    }

    /// Fails as its first item that failed.
    pub fn ok(self) -> Result<Self> {
        self.items().into_iter().try_for_each(|item| item.map(drop)).map(|()| self)
    }

    /// The bytes of each item.
    pub fn items(&self) -> Vec<Result<u64>> {
        let (api, request) = (api(), self.0.0);
        // SAFETY: the request is live, and has these items.
        unsafe {
            let item = |index| match (api.request_item_status)(request, index) {
                FERRY_OK => Ok((api.request_item_bytes)(request, index)),
                status => Err(Error::new(status, ffi::text((api.request_item_error)(request, index)))),
            };
            (0..(api.request_item_count)(request)).map(item).collect()
        }
    }

    pub fn bytes(&self) -> u64 {
        self.items().into_iter().flatten().sum()
    }

    pub fn data(&self) -> Option<String> {
        // SAFETY: the request is live, and a NUL follows its data.
        unsafe {
            (api().request_data)(self.0.0, std::ptr::null_mut())
                .cast::<std::ffi::c_char>()
                .as_ref()
                .map(|data| ffi::text(data))
        }
    }

    pub fn entries(&self) -> Vec<Entry> {
        let mut count = 0;
        // SAFETY: the request is live, and so are its entries and what they point at.
        unsafe {
            let first = (api().request_entries)(self.0.0, &raw mut count);
            let text = |start, len| String::from_utf8_lossy(std::slice::from_raw_parts(start, len)).into_owned();
            let entry = |entry: &ffi::ferry_entry| Entry {
                name: text(entry.name.cast(), entry.name_len),
                data: text(entry.data.cast(), entry.data_len),
                size: entry.size,
                modified_ms: entry.modified_ms,
                is_folder: entry.kind == FERRY_ENTRY_FOLDER,
                is_deleted: entry.kind == FERRY_ENTRY_DELETED,
            };
            (0..count).map(|index| entry(&*first.add(index))).collect()
        }
    }

    pub fn progress(&self) -> ferry_progress {
        let mut progress =
            ferry_progress { struct_size: size_of::<ferry_progress>() as u32, ..ferry_progress::default() };
        // SAFETY: the request is live, and the struct is as large as it says.
        unsafe { (api().request_progress)(self.0.0, &raw mut progress) };
        progress
    }
}

/// Gives `each` one page at a time, so that a listing of any length takes little memory.
pub(super) fn pages(
    list: impl Fn(ffi::Text) -> Result<Request>,
    mut each: impl FnMut(Vec<Entry>) -> Result<()>,
) -> Result<()> {
    let mut token = None::<std::ffi::CString>;
    loop {
        let page = list(token.as_ref().map_or(ffi::Text::default(), |token| token.as_ptr()))?.ok()?;
        each(page.entries())?;
        let Some(next) = page.data() else { return Ok(()) };
        token = Some(super::c(&next)?);
    }
}
