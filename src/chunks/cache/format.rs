//! Where things are in a cache's file. docs/cache-format.md describes it.

use std::ops::Range;

use crate::memory::Crc;
use crate::runtime::units::KIB;
use crate::runtime::{Result, Status};

pub const VERSION: u64 = 1;
const MAGIC: u64 = u64::from_le_bytes(*b"FERRYKV\n");
/// The bytes at the start of the file that never change, and that every later format keeps in place.
pub const HEADER_BYTES: usize = 32;

pub const PAGE: u64 = 16 * KIB;
/// Pages and cells are numbered in 32 bits.
pub const MAX_PAGES: u64 = 1 << 30;
pub const BUCKET_WORDS: usize = 8;
pub const ENTRY_WORDS: usize = 8;
pub const CELL_WORDS: usize = 10;

/// Words of `Region::Header`. Those that many processes write have a cache line each.
pub const BOOT_ID: usize = 4;
pub const CLOCK: usize = 8;
/// Hits, and in the next word misses.
pub const GETS: usize = 9;
pub const LOOKUPS: usize = 11;
pub const HAS_ABANDONED: usize = 16;
/// Rises whenever a claim ends. Its low half is a futex.
pub const ENDED_CLAIMS: usize = 17;
pub const STATE: usize = 24;

/// The arrays of 64-bit words that make up the index, in the order of the file.
#[derive(Clone, Copy)]
pub enum Region {
    Header,
    Verdicts,
    Table,
    Entries,
    EntryLinks,
    HeapPositions,
    LruHeap,
    PendingHeap,
    PageLinks,
    CellLinks,
    Cells,
}

#[derive(Clone)]
pub struct Layout {
    pub pages: u64,
    /// In words, where each region ends.
    ends: [usize; 11],
}

impl Layout {
    pub fn new(pages: u64) -> Self {
        // Claims have entries and cells of their own, so that they evict nothing. A small cache has room for long keys.
        let entries = (pages as usize + 1024).max(4096);
        let cells = (2 * entries).max(65536);
        let table = (2 * entries).next_multiple_of(BUCKET_WORDS);
        let (records, heap) = (entries * ENTRY_WORDS, 2 * entries);
        let mut ends =
            [512, 1024, table, records, entries, entries, heap, heap, pages as usize, cells, cells * CELL_WORDS];
        (1..ends.len()).for_each(|region| ends[region] += ends[region - 1]);
        Self { pages, ends }
    }

    /// `None` if the header is damaged.
    pub fn from_header(bytes: &[u8; HEADER_BYTES]) -> Result<Option<Self>> {
        let [magic, version, pages, crc] = std::array::from_fn(|word| u64::from_le_bytes(bytes.as_chunks().0[word]));
        if magic != MAGIC || crc != u64::from(Crc::of_bytes(&bytes[..24]).value) {
            return Ok(None);
        }
        if version != VERSION {
            return Err(Status::Unsupported.error(format!(
                "it has format version {version}, and this Ferry knows only {VERSION}: upgrade, or use another folder"
            )));
        }
        Ok((1..=MAX_PAGES).contains(&pages).then(|| Self::new(pages)))
    }

    pub fn header(&self) -> Vec<u8> {
        let start = [MAGIC, VERSION, self.pages].map(u64::to_le_bytes).concat();
        [&start[..], &u64::from(Crc::of_bytes(&start).value).to_le_bytes()].concat()
    }

    pub fn words(&self, region: Region) -> Range<usize> {
        (region as usize).checked_sub(1).map_or(0, |before| self.ends[before])..self.ends[region as usize]
    }

    /// The arena starts there.
    pub fn index_bytes(&self) -> u64 {
        (self.ends[self.ends.len() - 1] as u64 * 8).next_multiple_of(PAGE)
    }

    pub fn arena_bytes(&self) -> u64 {
        self.pages * PAGE
    }

    pub fn file_bytes(&self) -> u64 {
        self.index_bytes() + self.arena_bytes()
    }
}

/// The offsets of the index's regions and of the arena, for those who damage a cache on purpose.
#[cfg(test)]
pub fn region_starts(pages: u64) -> Vec<u64> {
    let layout = Layout::new(pages);
    let ends = layout.ends.split_last().unwrap().1.iter().map(|end| *end as u64 * 8);
    ends.chain([0, layout.index_bytes()]).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::runtime::units::MIB;

    #[test]
    fn the_index_is_within_its_bound_at_every_size() {
        let sizes = std::iter::successors(Some(1), |pages| Some(pages + 1 + pages / 100));
        for layout in sizes.take_while(|pages| *pages <= MAX_PAGES).map(Layout::new) {
            assert!(layout.index_bytes() <= (layout.arena_bytes() / 50).max(16 * MIB), "{} pages", layout.pages);
        }
    }
}
