//! What a request hands out besides statuses: one value, a list of entries, or an object for its service.

use std::any::Any;
use std::ffi::{c_char, c_void};
use std::sync::Arc;

use super::codes::*;

/// One row of a result: an object in a listing, a key with its value, or an event.
/// `name` and `data` are never NULL, and each is followed by a NUL that its length leaves out.
#[repr(C)]
#[allow(non_camel_case_types)]
pub struct ferry_entry {
    pub name: *const c_char,
    pub name_len: usize,
    /// A key's value, or an object's version.
    pub data: *const c_void,
    pub data_len: usize,
    /// An object's size in bytes.
    pub size: u64,
    /// When an object was last written, in milliseconds since 1970; 0 if unknown.
    pub modified_ms: i64,
    /// A FERRY_ENTRY_ value.
    pub kind: u32,
    pub reserved: u32,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(u32)]
pub enum EntryKind {
    #[default]
    Present = FERRY_ENTRY_PRESENT,
    Folder = FERRY_ENTRY_FOLDER,
    Deleted = FERRY_ENTRY_DELETED,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Entry {
    pub name: Vec<u8>,
    pub data: Vec<u8>,
    pub size: u64,
    pub modified_ms: i64,
    pub kind: EntryKind,
}

#[derive(Default)]
pub struct Output {
    data: Option<Vec<u8>>,
    rows: Vec<ferry_entry>,
    /// Owns the bytes that `rows` point at.
    entries: Vec<Entry>,
    object: Option<Arc<dyn Any + Send + Sync>>,
}

// SAFETY: the pointers in `rows` lead into `entries`, which is owned and never changed once they exist.
unsafe impl Send for Output {}
// SAFETY: as above.
unsafe impl Sync for Output {}

impl Output {
    pub fn with_data(mut self, data: impl Into<Vec<u8>>) -> Self {
        let mut data = data.into();
        terminate(&mut data);
        self.data = Some(data);
        self
    }

    pub fn with_entries(mut self, entries: Vec<Entry>) -> Self {
        self.entries = entries;
        let row = |entry: &mut Entry| ferry_entry {
            name_len: terminate(&mut entry.name),
            name: entry.name.as_ptr().cast(),
            data_len: terminate(&mut entry.data),
            data: entry.data.as_ptr().cast(),
            size: entry.size,
            modified_ms: entry.modified_ms,
            kind: entry.kind as u32,
            reserved: 0,
        };
        self.rows = self.entries.iter_mut().map(row).collect();
        self
    }

    pub fn with_object(mut self, object: Arc<dyn Any + Send + Sync>) -> Self {
        self.object = Some(object);
        self
    }

    /// A NUL follows the slice.
    pub fn data(&self) -> Option<&[u8]> {
        self.data.as_ref().map(|data| &data[..data.len() - 1])
    }

    pub fn rows(&self) -> &[ferry_entry] {
        &self.rows
    }

    pub fn object<T: Any + Send + Sync>(&self) -> Option<Arc<T>> {
        self.object.clone()?.downcast().ok()
    }
}

/// Appends a NUL and returns the length without it.
fn terminate(bytes: &mut Vec<u8>) -> usize {
    bytes.reserve_exact(1);
    bytes.push(0);
    bytes.len() - 1
}
