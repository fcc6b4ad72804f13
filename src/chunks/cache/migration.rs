//! Turns a cache of format version 1 into version 2, in place. No chunk moves.
//!
//! The old index is copied to a file of its own, and then one write of the header makes the change. Before that write
//! it is a whole cache of version 1, and after it a whole one of version 2.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::os::unix::fs::FileExt;

use rustix::fs::{FallocateFlags, fallocate};

use super::format::{CACHE_ID, HAS_ABANDONED, Header, Layout, PAGE, Region, STATE};
use super::index::{Pages, Run, Words};
use super::index_file::IndexFile;
use crate::disk::synced;
use crate::memory::pieces;
use crate::runtime::Result;

/// How many links are read at once.
const BLOCK: u64 = 1 << 16;

/// Fills `index`, which is new and allocated. It is left marked for repair, which rebuilds the lists and the heaps.
pub fn copy_index(mut old: &File, mut index: &File, layout: &Layout, id: u64) -> Result<()> {
    for region in [Region::Header, Region::Table, Region::Entries, Region::CellLinks, Region::Cells] {
        let (from, to) = (layout.version_1_words(region), layout.words(region));
        old.seek(SeekFrom::Start(8 * from.start as u64))?;
        index.seek(SeekFrom::Start(8 * to.start as u64))?;
        io::copy(&mut old.take(8 * from.len() as u64), &mut index)?;
    }
    let new = IndexFile::new(index.try_clone()?, layout.index_bytes(), false)?;
    let words = |region| Words::new(&new, layout.words(region));
    let pages = Pages { links: words(Region::PageLinks), tags: words(Region::RunTags) };
    // Version 1 links every page to the next. A run goes on while that is the page after it.
    let (mut first, links_start) = (0, layout.version_1_words(Region::PageLinks).start as u64);
    for block in pieces(0..layout.pages, BLOCK) {
        let mut links = vec![[0; 8]; (block.end - block.start) as usize];
        old.read_exact_at(links.as_flattened_mut(), 8 * (links_start + block.start))?;
        for (page, link) in (block.start as u32..).zip(links.into_iter().map(u64::from_le_bytes)) {
            let (owner, next) = ((link >> 32) as u32, link as u32);
            if owner == 0 || next != page + 2 {
                let run = Run { len: page + 1 - first, first: std::mem::replace(&mut first, page + 1) };
                if owner != 0 {
                    pages.set(run, false, [owner, next]);
                }
            }
        }
    }
    let header = words(Region::Header);
    let entries_in_use = header.get(STATE + 3);
    header.write(CACHE_ID, [id, 0, 0, 0]);
    header.write(HAS_ABANDONED, [0; 48]);
    header.set(STATE + 3, entries_in_use);
    new.check()
}

/// Frees the old index's space, if the header has been changed and this has not been done since. The file grows by a
/// hole, because a process of version 1 that was just opening it looks again only if its length changes.
pub fn clean_up(file: &File, header: &Header) -> Result<()> {
    if header.arena_start > PAGE && file.metadata()?.len() == header.arena().end {
        synced(file.sync_all())?;
        let _ =
            fallocate(file, FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE, PAGE, header.arena_start - PAGE);
        file.set_len(header.arena().end + PAGE)?;
    }
    Ok(())
}
