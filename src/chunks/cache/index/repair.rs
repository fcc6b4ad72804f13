//! Rebuilds the heaps and the free lists from the entries that are whole. It reads no chunk, and hits go on meanwhile.

use std::collections::BTreeMap;

use super::pool::{IN_USE, Pool, PoolState};
use super::{IndexWriter, LAST_USED, LATEST_STAMP, Run, SEAL, Step};
use crate::chunks::cache::format::{CLOCK, Region};

/// The units of one pool that have an owner.
#[derive(Default)]
struct InUse(Vec<u64>);

impl InUse {
    fn add(&mut self, units: &[u32]) {
        for unit in units.iter().map(|unit| *unit as usize) {
            self.0.resize(self.0.len().max(unit / 64 + 1), 0);
            self.0[unit / 64] |= 1 << (unit % 64);
        }
    }

    fn free_the_rest(&self, pool: &mut Pool) {
        let end = self.0.last().map_or(0, |last| self.0.len() as u32 * 64 - last.leading_zeros());
        pool.state = PoolState { unused_from: end.into(), ..PoolState::default() };
        pool.give_back((0..end).filter(|unit| self.0[*unit as usize / 64] >> (unit % 64) & 1 == 0));
    }
}

/// The runs that have an owner: where each ends, by its first page.
#[derive(Default)]
struct Taken(BTreeMap<u32, u32>);

impl Taken {
    /// All or none. After a power cut, two entries may name the same pages.
    fn add(&mut self, runs: &[Run]) -> bool {
        for (place, run) in runs.iter().enumerate() {
            if self.0.range(..run.end()).next_back().is_some_and(|(_, end)| *end > run.first) {
                runs[..place].iter().for_each(|run| _ = self.0.remove(&run.first));
                return false;
            }
            self.0.insert(run.first, run.end());
        }
        true
    }

    fn gaps(self, pages: u32) -> impl Iterator<Item = Run> {
        let mut from = 0;
        self.0.into_iter().chain([(pages, pages)]).filter_map(move |(next, end)| {
            let first = std::mem::replace(&mut from, end);
            (next > first).then(|| Run { first, len: next - first })
        })
    }
}

impl IndexWriter<'_> {
    /// False if there was nothing to repair.
    pub fn repair(&mut self) -> Step<bool> {
        if self.is_sound {
            return Ok(false);
        }
        let (file, header) = (self.file, self.file.words(Region::Header));
        if header.get(CLOCK) >= LATEST_STAMP {
            header.set(CLOCK, 0);
        }
        let (count, [mut entries, mut cells], mut taken) =
            (file.entries_in_use(), <[InUse; 2]>::default(), Taken::default());
        self.forget_lists(header.get(CLOCK));
        for entry in (0..count).filter_map(|id| file.entry(id)).filter(|entry| entry.seal != 0) {
            let (words, is_pinned) =
                (file.entry_words(entry.id)?, file.mark_of(&entry).is_some() && !self.pinned.is_full());
            let is_wanted = if entry.is_pending() {
                file.is_holder_alive(&entry) && !self.pending.is_full()
            } else {
                entry.is_ready() && (is_pinned || file.is_linked(&entry))
            };
            let own_cells = file.cells_of(&entry).ok().filter(|_| is_wanted);
            let Some(own_cells) = own_cells.filter(|_| file.runs_of(&entry).is_ok_and(|runs| taken.add(&runs))) else {
                file.unlink(&entry);
                words.set(SEAL, 0);
                continue;
            };
            entries.add(&[entry.id]);
            cells.add(&own_cells);
            // A stamp from the future would keep its entry for ever.
            if entry.is_ready() && words.get(LAST_USED) > self.lru.latest {
                words.set(LAST_USED, 0);
            }
            if is_pinned {
                self.enter_pinned(&entry)?;
                continue;
            }
            self.entries.links.set(entry.id as usize, IN_USE);
            if entry.is_pending() {
                self.pending_pages += entry.pages();
                self.pending.push(0, entry.id)?;
            } else {
                self.lru.push(words.get(LAST_USED), entry.id)?;
            }
        }
        entries.free_the_rest(&mut self.entries);
        cells.free_the_rest(&mut self.cells);
        taken.gaps(file.layout.pages as u32).try_for_each(|run| self.space.list(run))?;
        self.is_sound = true;
        Ok(count > 0)
    }
}
