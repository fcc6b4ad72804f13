//! Where things are in a cache's two files. docs/formats.md describes them.

use std::ops::Range;

use crate::memory::Crc;
use crate::runtime::units::{KIB, MIB};
use crate::runtime::{Result, Status};

const VERSION: u64 = 2;
const MAGIC: u64 = u64::from_le_bytes(*b"FERRYKV\n");
pub const HEADER_BYTES: usize = 64;

pub const PAGE: u64 = 16 * KIB;
/// Pages and cells are numbered in 32 bits.
pub const MAX_PAGES: u64 = 1 << 30;
pub const BUCKET_WORDS: usize = 8;
pub const ENTRY_WORDS: usize = 8;
pub const CELL_WORDS: usize = 10;
/// One page in so many is for the latest puts, whatever the others have been worth.
pub const FRESH_SHARE: u64 = 16;
pub const REMOVAL_WORDS: usize = 4096;

/// Words of `Region::Header`. Those that many processes write have a cache line each.
pub const CACHE_ID: usize = 0;
pub const BOOT_ID: usize = 4;
pub const CLOCK: usize = 8;
/// Hits, and in the next word misses.
pub const GETS: usize = 9;
pub const LOOKUPS: usize = 11;
pub const REUSED_PAGES: usize = 13;
/// Those of them that had been evicted first.
pub const LOST_PAGES: usize = 14;
pub const HAS_ABANDONED: usize = 16;
/// The events that somebody waits for, and above them a count of wake-ups. Its low half is a futex.
pub const AWAITED: usize = 17;
pub const HAS_DELETED: usize = 18;
pub const STATE: usize = 24;

/// Bytes of the arena's file that are locked. A handle's owner number is one too.
pub const WRITERS_LOCK: u64 = 0;
pub const OWNERS: Range<u64> = 1..1 << 40;
pub const KEY_LOCKS: Range<u64> = 1 << 62..3 << 61;

/// The arrays of 64-bit words that make up the index, in the order of its file.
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
    PinnedHeap,
    PageLinks,
    CellLinks,
    Cells,
    RunTags,
    FreshHeap,
    Ghosts,
    Deleted,
    Removals,
}

#[derive(Clone)]
pub struct Layout {
    pub pages: u64,
    /// In words, where each region ends.
    ends: [usize; 17],
}

impl Layout {
    pub fn new(pages: u64) -> Self {
        // Claims have entries and cells of their own, so that they evict nothing. A small cache has room for long keys.
        let entries = (pages as usize + 1024).max(4096);
        let cells = (2 * entries).max(65536);
        let table = (2 * entries).next_multiple_of(BUCKET_WORDS);
        let mut ends = [
            512,
            1024,
            table,
            entries * ENTRY_WORDS,
            entries,
            entries,
            2 * entries,
            4096 + (entries - 4096) / 16,
            entries,
            pages as usize,
            cells,
            cells * CELL_WORDS,
            pages as usize,
            2 * (pages / FRESH_SHARE + 1) as usize,
            0,
            entries.div_ceil(64),
            1 + REMOVAL_WORDS,
        ];
        // The ghosts take what is left within the index's bound, up to 16 for each page.
        let spare = ((pages * PAGE / 50).max(16 * MIB) - 2 * PAGE) as usize / 8 - ends.iter().sum::<usize>();
        ends[Region::Ghosts as usize] = (spare / BUCKET_WORDS).min(pages as usize) * BUCKET_WORDS;
        (1..ends.len()).for_each(|region| ends[region] += ends[region - 1]);
        Self { pages, ends }
    }

    pub fn words(&self, region: Region) -> Range<usize> {
        (region as usize).checked_sub(1).map_or(0, |before| self.ends[before])..self.ends[region as usize]
    }

    /// The words that are changed only under the writers' lock.
    pub fn writers_words(&self) -> Range<usize> {
        self.words(Region::HeapPositions).start..self.words(Region::FreshHeap).end
    }

    pub fn index_bytes(&self) -> u64 {
        (self.ends[self.ends.len() - 1] as u64 * 8).next_multiple_of(PAGE)
    }

    pub fn arena_bytes(&self) -> u64 {
        self.pages * PAGE
    }

    /// Version 1 has the regions up to the cells at the start of its one file, and a longer pending heap.
    pub fn version_1_words(&self, region: Region) -> Range<usize> {
        let (Range { start, end }, pending) = (self.words(region), self.words(Region::PendingHeap));
        let shift = if start < pending.end { 0 } else { self.words(Region::EntryLinks).len() - pending.len() };
        start + shift..end + shift
    }

    pub fn version_1_arena_start(&self) -> u64 {
        (self.version_1_words(Region::Cells).end as u64 * 8).next_multiple_of(PAGE)
    }
}

/// The start of the arena's file.
#[derive(Clone, Copy)]
pub struct Header {
    pub pages: u64,
    /// Its index starts with the same random number. `None` in version 1.
    pub id: Option<u64>,
    pub arena_start: u64,
}

fn checksum(words: &[u64]) -> u64 {
    Crc::of_bytes(&words.iter().flat_map(|word| word.to_le_bytes()).collect::<Vec<_>>()).value.into()
}

impl Header {
    /// `None` if it is damaged.
    pub fn parse(bytes: &[u8; HEADER_BYTES]) -> Result<Option<Self>> {
        let [magic, version, pages, first_crc, _, id, arena_start, second_crc] =
            std::array::from_fn(|word| u64::from_le_bytes(bytes.as_chunks().0[word]));
        if magic != MAGIC || first_crc != checksum(&[magic, version, pages]) {
            return Ok(None);
        }
        if !(1..=VERSION).contains(&version) {
            return Err(Status::Unsupported.error(format!(
                "it has format version {version}, and this Ferry knows only up to {VERSION}: upgrade, or use another folder"
            )));
        }
        if !(1..=MAX_PAGES).contains(&pages) {
            return Ok(None);
        }
        let old_start = Layout::new(pages).version_1_arena_start();
        if version == 1 {
            return Ok(Some(Self { pages, id: None, arena_start: old_start }));
        }
        let is_sound = second_crc == checksum(&[id, arena_start]) && [PAGE, old_start].contains(&arena_start);
        Ok(is_sound.then_some(Self { pages, id: Some(id), arena_start }))
    }

    pub fn bytes(&self) -> Vec<u8> {
        let (first, second) = ([MAGIC, VERSION, self.pages], [self.id.unwrap_or_default(), self.arena_start]);
        [&first[..], &[checksum(&first), 0], &second, &[checksum(&second)]]
            .concat()
            .into_iter()
            .flat_map(u64::to_le_bytes)
            .collect()
    }

    pub fn arena(&self) -> Range<u64> {
        self.arena_start..self.arena_start + self.pages * PAGE
    }
}

/// The offsets of the index's regions, for those who damage a cache on purpose.
#[cfg(test)]
pub fn region_starts(pages: u64) -> Vec<u64> {
    Layout::new(pages).ends.split_last().unwrap().1.iter().map(|end| *end as u64 * 8).chain([0]).collect()
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_index_is_within_its_bound_at_every_size() {
        let sizes = std::iter::successors(Some(1), |pages| Some(pages + 1 + pages / 1000));
        for layout in sizes.take_while(|pages| *pages <= super::MAX_PAGES).map(super::Layout::new) {
            let bound = (layout.arena_bytes() / 50).max(16 << 20);
            assert!(layout.index_bytes() + super::PAGE <= bound, "{} pages", layout.pages);
        }
    }
}
