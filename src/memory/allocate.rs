//! Memory whose size comes from outside. Rust aborts when an ordinary allocation fails, and these give an error.
//!
//! Each has room for the NUL that follows a request's data.

use std::alloc::{Layout, alloc_zeroed};

use crate::runtime::units::MIB;
use crate::runtime::{Error, Result, Status};

/// What a large allocation must leave of the address space, for the small ones that cannot fail.
const HEADROOM: usize = 40 * MIB as usize;
const LARGE: usize = MIB as usize;
const HUGE_PAGE: usize = 2 * MIB as usize;
/// glibc maps so large a block by itself, so advice about it does not outlive it in the host's heap.
const OWN_MAPPING: usize = 32 * MIB as usize;

pub fn zeroed(len: usize) -> Result<Vec<u8>> {
    let layout = Layout::array::<u8>(len.saturating_add(1)).map_err(|_| refused(len))?;
    // SAFETY: the layout is not empty, and is that of a vector of its size, whose bytes are all set.
    let bytes = unsafe {
        let start = alloc_zeroed(layout);
        (!start.is_null()).then(|| Vec::from_raw_parts(start, len, layout.size()))
    };
    bytes.filter(|_| leaves_headroom(len)).inspect(|bytes| ask_for_huge_pages(bytes)).ok_or_else(|| refused(len))
}

/// The faults on small pages cost several times the copy that fills them.
fn ask_for_huge_pages(bytes: &[u8]) {
    if bytes.len() >= OWN_MAPPING {
        let skipped = bytes.as_ptr().align_offset(HUGE_PAGE);
        let (start, len) = (bytes[skipped..].as_ptr(), (bytes.len() - skipped) / HUGE_PAGE * HUGE_PAGE);
        // SAFETY: the range lies within `bytes`, and the advice changes none of them.
        unsafe { libc::madvise(start.cast_mut().cast(), len, libc::MADV_HUGEPAGE) };
    }
}

pub fn with_capacity(len: usize) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    let has_room = bytes.try_reserve_exact(len.saturating_add(1)).is_ok() && leaves_headroom(len);
    if has_room { Ok(bytes) } else { Err(refused(len)) }
}

pub fn copy_of(bytes: &[u8]) -> Result<Vec<u8>> {
    let mut copy = with_capacity(bytes.len())?;
    copy.extend_from_slice(bytes);
    Ok(copy)
}

fn leaves_headroom(len: usize) -> bool {
    len < LARGE || std::hint::black_box(&mut Vec::<u8>::new()).try_reserve_exact(HEADROOM).is_ok()
}

fn refused(len: usize) -> Error {
    Status::Busy.error(format!("the process is out of memory, and has no room for {len} bytes"))
}
