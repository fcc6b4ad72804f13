//! Makes room for a put: from what was deleted or abandoned first, and then by eviction.

use std::collections::BTreeMap;
use std::time::Duration;

use tokio::time::Instant;

use super::space::LONG_RUN;
use super::{Entry, Fault, IndexWriter, LAST_USED, Stamp, Step};
use crate::chunks::cache::format::{FRESH_SHARE, HAS_ABANDONED, HAS_DELETED, Region};

/// How often a handle that writes asks the kernel whether the other writers are alive.
const SWEEP_INTERVAL: Duration = Duration::from_millis(100);
/// One page in so many may stay free for the sake of long runs.
const SLACK: u64 = 32;
/// In a smaller cache, that would be too little to make any.
const FEWEST_PAGES_WITH_SLACK: u64 = 4 * SLACK * LONG_RUN;
/// How many short runs are looked at for one that can be widened.
const WIDENING_ATTEMPTS: usize = 16;

impl IndexWriter<'_> {
    pub(super) fn make_room(&mut self, entries: u64, cells: u64, pages: u64) -> Step<()> {
        let header = self.file.words(Region::Header);
        if !std::mem::replace(&mut self.has_tidied, true) {
            if header.take(HAS_ABANDONED) != 0 || self.last_sweep.is_none_or(|last| last.elapsed() >= SWEEP_INTERVAL) {
                self.sweep()?;
            }
            if header.take(HAS_DELETED) != 0 {
                self.free_deleted()?;
            }
        }
        if entries > 0 && self.pending.is_full() {
            return Err(Fault::Full);
        }
        while self.entries.free() < entries || self.cells.free() < cells || self.space.free < pages {
            // Nothing is evicted for a put that would have to wait anyway.
            if self.lru.len + self.fresh.len == 0
                || self.pending_pages + self.pinned_pages + pages > self.file.layout.pages
            {
                return Err(if self.pending.len + self.pinned.len == 0 { Fault::Damaged } else { Fault::Full });
            }
            self.oldest().and_then(|oldest| self.evict(&oldest))?;
        }
        self.make_long_runs(pages)
    }

    /// A full cache has only the room that it has just freed, so a chunk would inherit the pieces of those that it
    /// evicts, and the pieces would only ever get smaller.
    fn make_long_runs(&mut self, pages: u64) -> Step<()> {
        let all = self.file.layout.pages;
        let (wanted, most_free) = (pages - pages % LONG_RUN, pages + all / SLACK);
        while self.space.free_in_long_runs < wanted && self.lru.len > 0 && all >= FEWEST_PAGES_WITH_SLACK {
            let victim = match self.space.free {
                free if free < most_free => Some(self.oldest()?),
                free if free < 2 * most_free => self.in_the_way()?,
                _ => None,
            };
            let Some(victim) = victim else { break };
            self.evict(&victim)?;
        }
        Ok(())
    }

    pub(super) fn is_evictable(&self, id: u32) -> bool {
        self.lru.contains(id) || self.fresh.contains(id)
    }

    /// Otherwise a put could be evicted before anybody has had the time to get it.
    pub(super) fn enter_fresh(&mut self, entry: &Entry, stamp: Stamp) -> Step<()> {
        self.fresh_pages += entry.pages();
        self.fresh.push(stamp.recency(), entry.id)?;
        while self.fresh_pages > self.file.layout.pages / FRESH_SHARE {
            self.ripen()?;
        }
        Ok(())
    }

    pub(super) fn leave_fresh(&mut self, entry: &Entry) -> Step<()> {
        self.fresh_pages = self.fresh_pages.checked_sub(entry.pages()).ok_or(Fault::Damaged)?;
        self.fresh.remove(entry.id)
    }

    /// Lets the least recent of the latest puts be evicted.
    fn ripen(&mut self) -> Step<()> {
        let entry = self.file.entry(self.fresh.node(0)?.1).filter(Entry::is_ready).ok_or(Fault::Damaged)?;
        self.leave_fresh(&entry)?;
        self.lru.push(self.file.entry_words(entry.id)?.get(LAST_USED), entry.id)
    }

    fn oldest(&mut self) -> Step<Entry> {
        if self.lru.len == 0 {
            self.ripen()?;
        }
        loop {
            let (known, id) = self.lru.node(0)?;
            let words = self.file.entry_words(id)?;
            let mut stamp = words.get(LAST_USED);
            // A stamp from the future would keep its entry for ever.
            if stamp > self.lru.latest {
                stamp = self.clock;
                words.set(LAST_USED, stamp);
            }
            if stamp <= known {
                return self.file.entry(id).filter(Entry::is_ready).ok_or(Fault::Damaged);
            }
            self.lru.settle(0, (stamp, id))?;
        }
    }

    /// A chunk in small pieces beside a short free run, and the less recently used if there are two.
    fn in_the_way(&self) -> Step<Option<Entry>> {
        for run in self.space.short_runs().take(WIDENING_ATTEMPTS) {
            let mut candidates = Vec::new();
            let owners = self.space.pages.neighbours(run?)?.into_iter().filter_map(|(_, owner)| owner);
            for id in owners.filter(|id| self.lru.contains(*id)) {
                let entry = self.file.entry(id).filter(Entry::is_ready).ok_or(Fault::Damaged)?;
                if entry.pages() < self.file.runs_of(&entry)?.len() as u64 * LONG_RUN / 2 {
                    candidates.push((self.file.entry_words(id)?.get(LAST_USED), entry));
                }
            }
            if let Some((_, entry)) = candidates.into_iter().min_by_key(|(stamp, _)| *stamp) {
                return Ok(Some(entry));
            }
        }
        Ok(None)
    }

    fn evict(&mut self, entry: &Entry) -> Step<()> {
        let (before, is_linked) = (self.lru.len, self.file.is_linked(entry));
        if is_linked {
            self.leave_ghost(entry, self.file.entry_words(entry.id)?.get(LAST_USED));
        }
        self.release(entry)?;
        self.evicted.extend(is_linked.then_some(entry.record.size));
        if self.lru.len < before { Ok(()) } else { Err(Fault::Damaged) }
    }

    /// Frees the reservations that were abandoned, or whose process has died.
    fn sweep(&mut self) -> Step<()> {
        *self.last_sweep = Some(Instant::now());
        let (mut owners, mut dead) = (BTreeMap::new(), Vec::new());
        for position in 0..self.pending.len {
            let entry =
                self.file.entry(self.pending.node(position)?.1).filter(Entry::is_pending).ok_or(Fault::Damaged)?;
            if !*owners.entry(entry.seal).or_insert_with(|| self.file.is_holder_alive(&entry)) {
                dead.push(entry);
            }
        }
        dead.iter().try_for_each(|entry| self.release(entry))
    }

    /// Frees what `CacheFile::free_later` was given.
    fn free_deleted(&mut self) -> Step<()> {
        let (file, deleted) = (self.file, self.file.words(Region::Deleted));
        for at in 0..file.entries_in_use().div_ceil(64) {
            let bits = deleted.take(at as usize);
            for entry in (0..64).filter(|bit| bits >> bit & 1 != 0).filter_map(|bit| file.entry(64 * at + bit)) {
                if entry.is_ready() && self.is_evictable(entry.id) && !file.is_linked(&entry) {
                    self.release(&entry)?;
                }
            }
        }
        Ok(())
    }
}
