//! The eviction policy: LRU, with a bonus for chunks that have been reused while the cache is too small.
//!
//! The clock counts the pages that are put. A use stamps its chunk with the clock, and the lowest stamp is evicted. The
//! bonus grows with the chunk's uses, and with the share of reuses that come after an eviction, which ghosts reveal.

use super::{Entry, IndexWriter, KeyHash, LAST_USED};
use crate::chunks::cache::file::CacheFile;
use crate::chunks::cache::format::{BUCKET_WORDS, CLOCK, LOST_PAGES, REUSED_PAGES, Region};

/// The low bits of a stamp: how often its chunk has been reused, and whether the last use was a lookup.
const USES: u64 = 7;
const LOOKED_UP: u64 = 8;
const TICK: u64 = 16;
/// Each request has a tick for each item, so that its first item is the last to be evicted.
const MOST_ITEMS: u64 = 1 << 16;
/// How far the clock moves while the cache's size is put.
const TURNOVER: u64 = 1 << 44;
/// In turnovers.
const MOST_BONUS: f64 = 16.0;
const MOST_PENALTY: u64 = 2 * TURNOVER;
/// A stamp that is farther ahead of the clock is damaged.
pub const HORIZON: u64 = 32 * TURNOVER;
/// The counts of reused and lost pages are halved at this many times the cache's size.
const MEMORY: u64 = 28;

/// A ghost has 16 bits of its key's hash, 12 of its time, this bit unless it is only a hint, and its uses.
const WAS_EVICTED: u32 = 8;
const GHOST_TICK: u64 = TURNOVER / 16;
const GHOST_LIFE: u32 = 8 * 16;

#[derive(Clone, Copy, PartialEq)]
pub enum Use {
    Lookup,
    /// It is one use with the lookup before it.
    Get,
    /// It only makes the chunk recent.
    Uncounted,
}

/// What the items of one request share.
#[derive(Clone, Copy, Default)]
pub struct Stamps {
    clock: u64,
    /// For a chunk with the most uses.
    bonus: f64,
    items: u64,
    mean_pages: u64,
}

/// One item's use of a chunk.
#[derive(Clone, Copy, Default)]
pub struct Stamp(Stamps, u64);

impl Stamps {
    pub fn of(self, index: usize) -> Stamp {
        Stamp(self, index as u64)
    }
}

impl Stamp {
    /// With no bonus or penalty.
    pub(super) fn recency(self) -> u64 {
        self.0.clock.saturating_add(TICK * (MOST_ITEMS - self.1.min(MOST_ITEMS - 1)))
    }
}

/// A word of the Ghosts region, and the shift of one of its halves.
type GhostPlace = (usize, u32);

fn ghost_time(clock: u64) -> u32 {
    (clock / GHOST_TICK) as u32 & 0xfff
}

impl CacheFile {
    /// For a new request of so many items.
    pub fn stamps(&self, items: usize) -> Stamps {
        let (header, pages) = (self.words(Region::Header), self.layout.pages);
        let clock = header.add(CLOCK, TICK * MOST_ITEMS).wrapping_add(TICK * MOST_ITEMS);
        let [reused, lost] = header.read(REUSED_PAGES);
        // Only damage makes it larger.
        let lost = if lost > 2 * MEMORY * pages { 0 } else { lost };
        let share = (lost as f64 / reused.max(pages) as f64).min(1.0);
        let (bonus, mean_pages) = (MOST_BONUS * TURNOVER as f64 * share * share, pages / self.evictable().max(1));
        Stamps { clock, bonus, items: items as u64, mean_pages }
    }

    fn in_ticks(&self, pages: u64) -> u64 {
        pages.saturating_mul(TURNOVER / self.layout.pages / TICK * TICK)
    }

    #[inline]
    fn stamp_word(&self, entry: &Entry, stamp @ Stamp(stamps, index): Stamp, uses: u64) -> u64 {
        // A prompt that is larger than the cache is as old as if it had been put backwards, up to now. So it evicts its
        // own tail before any chunk that is in steady use.
        let pages = entry.pages().min(stamps.mean_pages);
        let is_oversize = stamps.items.saturating_mul(pages) > self.layout.pages;
        let penalty = if is_oversize { self.in_ticks(index.saturating_mul(pages)).min(MOST_PENALTY) } else { 0 };
        // log2(1 + uses) / 3
        let weight = [0.0, 0.333, 0.528, 0.667, 0.774, 0.862, 0.936, 1.0][uses as usize];
        stamp.recency().saturating_add((stamps.bonus * weight) as u64 + MOST_PENALTY - penalty) / TICK * TICK + uses
    }

    /// Gives the chunk's pages, if this counts as a reuse. The heap catches up when the entry comes up for eviction.
    #[inline]
    pub fn touch(&self, entry: &Entry, stamp: Stamp, kind: Use) -> u64 {
        let Ok(words) = self.entry_words(entry.id) else { return 0 };
        let old = Some(words.get(LAST_USED)).filter(|old| *old <= stamp.0.clock.saturating_add(HORIZON)).unwrap_or(0);
        let (counts, flag) = match kind {
            Use::Lookup => (true, LOOKED_UP),
            Use::Get => (old & LOOKED_UP == 0, 0),
            Use::Uncounted => (false, old & LOOKED_UP),
        };
        let uses = USES.min((old & USES) + u64::from(counts));
        words.set(LAST_USED, self.stamp_word(entry, stamp, uses).max(old) / TICK * TICK + flag + uses);
        if counts { entry.pages() } else { 0 }
    }

    pub fn count_reuses(&self, pages: u64) {
        if pages > 0 {
            self.words(Region::Header).add(REUSED_PAGES, pages);
        }
    }

    fn first_ghost(&self, hash: KeyHash) -> usize {
        (hash.0[1] % (self.words(Region::Ghosts).len() / BUCKET_WORDS) as u64) as usize * BUCKET_WORDS
    }

    /// Like `prefetch`, for all that a put of these keys reads, so that it holds the lock for less long.
    pub fn prefetch_for_put(&self, hashes: &[KeyHash]) {
        self.prefetch(hashes);
        hashes.iter().for_each(|hash| _ = self.words(Region::Ghosts).get(self.first_ghost(*hash)));
    }

    /// Where the key's ghost is, or else the oldest in its bucket, and its low bits if it has one that still counts.
    fn ghost(&self, hash: KeyHash, clock: u64) -> (GhostPlace, Option<u32>) {
        let (ghosts, first) = (self.words(Region::Ghosts), self.first_ghost(hash));
        let words = ghosts.read::<BUCKET_WORDS>(first);
        let halves: [u32; 2 * BUCKET_WORDS] = std::array::from_fn(|half| (words[half / 2] >> (half % 2 * 32)) as u32);
        let ages =
            halves.map(|ghost| if ghost == 0 { 0x1000 } else { ghost_time(clock).wrapping_sub(ghost >> 4) & 0xfff });
        let own = halves.iter().position(|ghost| ghost >> 16 == u32::from(hash.0[0] as u16));
        // With its place in the low bits, so that it takes no branch.
        let oldest = || (0..).zip(ages).fold(0, |most, (half, age): (u32, _)| most.max(age << 4 | half)) as usize & 15;
        let half = own.unwrap_or_else(oldest);
        (
            (first + half / 2, half as u32 % 2 * 32),
            own.filter(|own| ages[*own] < GHOST_LIFE).map(|own| halves[own] & 15),
        )
    }

    /// It takes no lock, and at worst loses the ghost in the word's other half.
    fn set_ghost(&self, (at, shift): GhostPlace, hash: KeyHash, clock: u64, low_bits: u32) {
        let (ghosts, ghost) =
            (self.words(Region::Ghosts), (hash.0[0] as u32) << 16 | ghost_time(clock) << 4 | low_bits);
        ghosts.set(at, ghosts.get(at) & !(u64::from(u32::MAX) << shift) | u64::from(ghost) << shift);
    }

    /// After a lookup has found the first `found` keys of its request, the last of them in entry `last`, but not the next. If
    /// it mostly continues a prompt that was seen before, its new chunks will start with that prompt's uses.
    pub fn foresee(&self, stamps: Stamps, mut found: usize, last: Option<u32>, rest: impl Iterator<Item = KeyHash>) {
        let last_used = last.and_then(|id| Some(self.entry_words(id).ok()?.get(LAST_USED)));
        let mut uses = (last_used.unwrap_or(0) & USES) as u32;
        for hash in rest {
            match self.ghost(hash, stamps.clock) {
                (_, Some(ghost)) if ghost & WAS_EVICTED != 0 => (found, uses) = (found + 1, uses_on_return(ghost)),
                _ if 2 * found as u64 <= stamps.items => return,
                (place, _) => self.set_ghost(place, hash, stamps.clock, uses),
            }
        }
    }
}

fn uses_on_return(ghost: u32) -> u32 {
    (USES as u32).min((ghost & USES as u32) + u32::from(ghost & WAS_EVICTED != 0))
}

impl IndexWriter<'_> {
    /// Stamps a chunk that is being published, in the place of `old` if its key has one, and gives the stamp.
    pub(super) fn admit(&mut self, entry: &Entry, old: Option<Entry>, stamp: Stamp) -> u64 {
        let file = self.file;
        let last_used = old.and_then(|old| Some(file.entry_words(old.id).ok()?.get(LAST_USED)));
        let word = match last_used.filter(|word| *word <= self.lru.latest) {
            Some(word) => file.stamp_word(entry, stamp, word & USES).max(word),
            None => {
                let ghost = file.ghost(entry.record.hash, self.clock).1.unwrap_or(0);
                self.lost_pages += if ghost & WAS_EVICTED != 0 { entry.pages() } else { 0 };
                file.stamp_word(entry, stamp, uses_on_return(ghost).into())
            }
        };
        self.put_pages += entry.pages();
        word
    }

    pub(super) fn leave_ghost(&self, entry: &Entry, last_used: u64) {
        let (place, _) = self.file.ghost(entry.record.hash, self.clock);
        self.file.set_ghost(place, entry.record.hash, self.clock, WAS_EVICTED | (last_used & USES) as u32);
    }

    /// Adds what this writer has put to the shared counts.
    pub(super) fn advance_clock(&mut self) {
        let (header, most) = (self.file.words(Region::Header), MEMORY * self.file.layout.pages);
        if self.put_pages == 0 {
            return;
        }
        let ticks = self.file.in_ticks(self.put_pages);
        self.clock = header.add(CLOCK, ticks).wrapping_add(ticks).min(self.clock.saturating_add(HORIZON));
        let [reused, lost] = header.read(REUSED_PAGES);
        let halvings = (reused / most).checked_ilog2().map_or(0, |log| log + 1);
        if halvings > 0 || self.lost_pages > 0 {
            let renew = |count: u64| (count >> halvings).saturating_add(self.lost_pages);
            header.update(REUSED_PAGES, |reused| Some(renew(reused)));
            header.set(LOST_PAGES, renew(lost.min(reused)));
        }
    }
}
