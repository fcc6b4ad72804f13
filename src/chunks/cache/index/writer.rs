//! Changes to the index that need the writers' lock: reserving, publishing and freeing. None of them copies a chunk.
//!
//! The state's checksum is cleared while the lock is held. So if the holder dies, or finds damage, the next one sees
//! that a repair is due.

use std::sync::Arc;
use std::sync::atomic::Ordering::Release;
use std::sync::atomic::fence;
use std::time::Duration;

use parking_lot::{Mutex, MutexGuard};
use tokio::time::Instant;

use super::heap::Heap;
use super::pool::{IN_USE, Pool, PoolState};
use super::reuse::HORIZON;
use super::space::{CLASSES, Space};
use super::{
    Entry, Event, Fault, KeyHash, LATEST_STAMP, PENDING, Pin, Record, Reservation, Run, SEAL, Stamp, Step, UNSIZED,
    Use, cells_for, now, pages_for,
};
use crate::chunks::cache::file::CacheFile;
use crate::chunks::cache::format::{BUCKET_WORDS, CELL_WORDS, CLOCK, Region, STATE, WRITERS_LOCK};

/// Places in the state, which follows its checksum.
const ENTRY_POOL: usize = 0;
const CELL_POOL: usize = 3;
const LRU: usize = 6;
const PENDING_TOTALS: usize = 7;
const PINNED_TOTALS: usize = 9;
const FREE_TOTALS: usize = 12;
const LATEST_CLOCK: usize = 14;
const FRESH_TOTALS: usize = 15;
const FREE_LISTS: usize = 17;
const STATE_WORDS: usize = FREE_LISTS + CLASSES;
/// The lock is held for microseconds, so it is worth this many tries before a sleep.
const LOCK_ATTEMPTS: usize = 16;
/// How long a thread waits for another of its handle. A disk's threads have nothing else to do.
const THREAD_WAIT_IN_RAM: Duration = Duration::from_micros(500);
const THREAD_WAIT_ON_DISK: Duration = Duration::from_millis(20);

pub struct IndexWriter<'a> {
    pub(super) file: &'a Arc<CacheFile>,
    pub(super) last_sweep: MutexGuard<'a, Option<Instant>>,
    pub(super) entries: Pool<'a>,
    pub(super) cells: Pool<'a>,
    pub(super) space: Space<'a>,
    /// The entries that may be evicted, by when they were last used as far as it knows.
    pub(super) lru: Heap<'a>,
    /// The latest puts, which go after all of those.
    pub(super) fresh: Heap<'a>,
    pub(super) fresh_pages: u64,
    pub(super) pending: Heap<'a>,
    pub(super) pending_pages: u64,
    pub(super) pinned: Heap<'a>,
    pub(super) pinned_pages: u64,
    pub(super) pinned_bytes: u64,
    pub(super) clock: u64,
    /// What it has published, and how much of that had been evicted before.
    pub(super) put_pages: u64,
    pub(super) lost_pages: u64,
    pub(super) has_tidied: bool,
    pub(super) is_sound: bool,
    /// The sizes of the chunks that it has evicted.
    pub evicted: Vec<u64>,
}

/// What a reservation whose pages have been written is to become.
#[derive(Default)]
pub struct Publication {
    pub crc: u32,
    pub layers: String,
    pub is_compressed: bool,
    pub stamp: Stamp,
    pub create_only: bool,
    pub ttl: Option<Duration>,
    /// Pin it, if the pinned chunks then have at most this many bytes.
    pub pin_within: Option<u64>,
    /// The caller holds the key's lock, and so may replace a chunk that awaits upload with one that does not.
    pub is_held: bool,
}

pub enum Published {
    Yes(Option<Pin>),
    /// The key has a chunk that is to stay, or a put or a delete overtook a claim.
    Overtaken,
    TooManyPins,
    /// A repair has dropped the reservation.
    Lost,
}

fn checksum(state: &[u64; STATE_WORDS]) -> u64 {
    u64::from(crc_fast::crc32_iscsi(state.map(u64::to_le_bytes).as_flattened())) | 1 << 32
}

impl CacheFile {
    pub(super) fn entries_in_use(&self) -> u32 {
        let never_used = self.words(Region::Header).get(STATE + 1 + ENTRY_POOL + 2);
        never_used.min(self.words(Region::EntryLinks).len() as u64) as u32
    }

    pub(super) fn evictable(&self) -> u64 {
        self.words(Region::Header).get(STATE + 1 + LRU)
    }

    /// The pinned chunks, their pages and their bytes, as the last writer left them.
    pub fn pinned_totals(&self) -> [u64; 3] {
        self.words(Region::Header).read(STATE + 1 + PINNED_TOTALS)
    }

    /// As the last writer left them.
    pub fn free_pages(&self) -> u64 {
        // The first writer lists them.
        if self.entries_in_use() == 0 {
            self.layout.pages
        } else {
            self.words(Region::Header).get(STATE + 1 + FREE_TOTALS)
        }
    }

    /// The writers' state, and whether it fits its checksum. It does not while one is at work, or if a repair is due.
    pub fn state(&self) -> ([u64; STATE_WORDS], bool) {
        let state = self.words(Region::Header).read(STATE + 1);
        (state, self.words(Region::Header).get(STATE) == checksum(&state))
    }
}

impl<'a> IndexWriter<'a> {
    pub fn lock(file: &'a Arc<CacheFile>) -> Step<Self> {
        let wait = if file.is_ram { THREAD_WAIT_IN_RAM } else { THREAD_WAIT_ON_DISK };
        let last_sweep = file.writer.try_lock_for(wait).ok_or(Fault::Locked)?;
        if !file.locks.lock_briefly(WRITERS_LOCK, LOCK_ATTEMPTS) {
            return Err(Fault::Locked);
        }
        let (header, (state, is_sound)) = (file.words(Region::Header), file.state());
        header.set(STATE, 0);
        file.index.begin_writing(file.layout.writers_words());
        let pool = |region, at: usize| Pool {
            links: file.words(region),
            state: PoolState { head: state[at], listed: state[at + 1], unused_from: state[at + 2] },
        };
        // On a disk, a process that was stalled as it advanced the clock may set it back.
        let (latest, mut clock) = (if is_sound { state[LATEST_CLOCK] } else { 0 }, header.get(CLOCK));
        if clock < latest {
            clock = header.update(CLOCK, |now| Some(now.max(latest))).max(latest);
        }
        let (positions, is_sound) = (file.words(Region::HeapPositions), is_sound && clock < LATEST_STAMP);
        let latest = clock.saturating_add(HORIZON);
        let heap = |region, at: usize| Heap { nodes: file.words(region), positions, len: state[at] as usize, latest };
        Ok(Self {
            file,
            last_sweep,
            entries: pool(Region::EntryLinks, ENTRY_POOL),
            cells: pool(Region::CellLinks, CELL_POOL),
            space: Space {
                pages: file.pages(),
                free: state[FREE_TOTALS],
                free_in_long_runs: state[FREE_TOTALS + 1],
                heads: std::array::from_fn(|class| state[FREE_LISTS + class]),
            },
            lru: heap(Region::LruHeap, LRU),
            fresh: heap(Region::FreshHeap, FRESH_TOTALS),
            fresh_pages: state[FRESH_TOTALS + 1],
            pending: heap(Region::PendingHeap, PENDING_TOTALS),
            pending_pages: state[PENDING_TOTALS + 1],
            pinned: heap(Region::PinnedHeap, PINNED_TOTALS),
            pinned_pages: state[PINNED_TOTALS + 1],
            pinned_bytes: state[PINNED_TOTALS + 2],
            clock,
            put_pages: 0,
            lost_pages: 0,
            has_tidied: false,
            is_sound,
            evicted: Vec::new(),
        })
    }

    /// Empties the heaps and the lists of free runs.
    pub(super) fn forget_lists(&mut self, clock: u64) {
        for heap in [&mut self.lru, &mut self.fresh, &mut self.pending, &mut self.pinned] {
            (heap.len, heap.latest) = (0, clock.saturating_add(HORIZON));
        }
        self.clock = clock;
        (self.fresh_pages, self.pending_pages, self.pinned_pages, self.pinned_bytes) = (0, 0, 0, 0);
        self.space = Space { pages: self.space.pages, free: 0, free_in_long_runs: 0, heads: [0; CLASSES] };
    }

    /// Runs `change`, and leaves the index marked for repair if that finds damage or panics.
    pub fn apply<T>(&mut self, change: impl FnOnce(&mut Self) -> Step<T>) -> Step<T> {
        if !std::mem::take(&mut self.is_sound) {
            return Err(Fault::Damaged);
        }
        let result = change(self);
        self.is_sound = !matches!(result, Err(Fault::Damaged));
        result
    }

    /// An entry for a put, with pages for `size` bytes.
    pub fn reserve(&mut self, key: &str, hash: KeyHash, size: u64) -> Step<(Reservation, Vec<Run>)> {
        self.make_room(1, cells_for(key.len()), pages_for(size))?;
        let reservation = self.begin(key, hash, false)?;
        self.take_pages(&reservation, size).map(|runs| (reservation, runs))
    }

    /// It has no pages yet, so that a key which turns out to exist nowhere evicts nothing.
    pub fn claim(&mut self, key: &str, hash: KeyHash) -> Step<Reservation> {
        self.make_room(1, cells_for(key.len()), 0)?;
        let claim = self.begin(key, hash, true)?;
        let entry = claim.entry();
        self.store(&entry)?;
        self.file.claims.lock().insert(entry.record.created, entry.id);
        self.link(&entry).map(|()| claim)
    }

    /// The caller stores the entry.
    fn begin(&mut self, key: &str, hash: KeyHash, is_claim: bool) -> Step<Reservation> {
        let id = self.entries.take(1, 0)?[0];
        let (first_cell, key_len, created) = (self.write_cells(id, key)?, key.len() as u16, fastrand::u64(..));
        let record = Record {
            hash,
            size: UNSIZED,
            created,
            first_page: 0,
            first_cell,
            key_len,
            layers_len: 0,
            is_compressed: false,
            crc: 0,
        };
        let entry = Entry { id, seal: PENDING | self.file.owner, record };
        self.pending.push(0, id)?;
        Ok(Reservation { file: self.file.clone(), entry: Mutex::new(entry), is_claim })
    }

    /// Gives the first cell.
    fn write_cells(&mut self, id: u32, text: &str) -> Step<u32> {
        let cells = self.cells.take(cells_for(text.len()), id)?;
        for (cell, bytes) in cells.iter().zip(text.as_bytes().chunks(CELL_WORDS * 8)) {
            let mut words = [[0; 8]; CELL_WORDS];
            words.as_flattened_mut()[..bytes.len()].copy_from_slice(bytes);
            self.file.words(Region::Cells).row(*cell, CELL_WORDS)?.write(0, words.map(u64::from_le_bytes));
        }
        Ok(cells[0])
    }

    /// For a claim. Empty if a repair has dropped it.
    pub fn add_pages(&mut self, reservation: &Reservation, size: u64) -> Step<Vec<Run>> {
        if !self.file.is_reserved(&reservation.entry()) {
            return Ok(Vec::new());
        }
        self.make_room(0, 0, pages_for(size))?;
        self.take_pages(reservation, size)
    }

    fn take_pages(&mut self, reservation: &Reservation, size: u64) -> Step<Vec<Run>> {
        let mut entry = reservation.entry();
        let runs = self.space.take(pages_for(size), entry.id)?;
        self.pending_pages += pages_for(size);
        (entry.record.size, entry.record.first_page) = (size, runs[0].first);
        *reservation.entry.lock() = entry;
        self.store(&entry).map(|()| runs)
    }

    /// Makes a reservation whose pages have been written visible.
    pub fn publish(&mut self, reservation: &Reservation, how: &Publication) -> Step<Published> {
        let (file, mut entry, layers) = (self.file, reservation.entry(), &how.layers);
        if !file.is_reserved(&entry) {
            return Ok(Published::Lost);
        }
        // Undoes any damage, so that a repair on the way counts the right pages.
        if file.entry(entry.id).is_none_or(|stored| stored.record.words() != entry.record.words()) {
            self.store(&entry)?;
        }
        let may_replace_pinned = how.is_held || how.pin_within.is_some();
        let is_kept = |old: &Entry| how.create_only || (!may_replace_pinned && file.mark_of(old).is_some());
        let old = file.find(entry.record.hash, how.ttl);
        let kept = old.filter(is_kept).inspect(|kept| _ = file.touch(kept, how.stamp, Use::Uncounted));
        if kept.is_some() || (reservation.is_claim && !file.is_linked(&entry)) {
            return self.release(&entry).map(|()| Published::Overtaken);
        }
        if how.pin_within.is_some_and(|limit| !self.can_pin(entry.record.size, limit)) {
            return self.release(&entry).map(|()| Published::TooManyPins);
        }
        if let Some(key) = (!layers.is_empty()).then(|| file.key_of(&entry)).flatten() {
            self.make_room(0, cells_for(key.len() + layers.len()), 0)?;
            self.cells.give_back(file.cells_of(&entry)?.into_iter());
            (entry.record.first_cell, entry.record.layers_len) =
                (self.write_cells(entry.id, &(key + layers))?, layers.len() as u16);
            file.index.flush();
        }
        self.leave_pending(&entry)?;
        (entry.record.crc, entry.record.is_compressed, entry.record.created) = (how.crc, how.is_compressed, now());
        entry.seal = entry.record.seal();
        let ([a, b, c, d, e, f], stamp) = (entry.record.words(), self.admit(&entry, old, how.stamp));
        file.entry_words(entry.id)?.write(0, [a, b, c, d, e, f, entry.seal, stamp]);
        let pin = how.pin_within.map(|_| self.pin(&entry));
        if pin.is_some() {
            self.enter_pinned(&entry)?
        } else {
            self.enter_fresh(&entry, how.stamp)?
        }
        // A claim has its slot already. Linking it again would undo a delete that has just come.
        if !reservation.is_claim {
            self.link(&entry)?;
        }
        Ok(Published::Yes(pin))
    }

    /// Frees an entry, unless it is pinned or has changed since it was read.
    pub fn release(&mut self, entry: &Entry) -> Step<()> {
        if !self.file.is_unchanged(entry) || self.file.mark_of(entry).is_some() {
            return Ok(());
        }
        // Before the seal goes, so that no slot is left naming a free entry.
        self.file.unlink(entry);
        let (runs, cells) = (self.file.runs_of(entry)?, self.file.cells_of(entry)?);
        if self.entries.links.get(entry.id as usize) != IN_USE {
            return Err(Fault::Damaged);
        }
        if entry.is_pending() {
            self.leave_pending(entry)?
        } else if self.fresh.contains(entry.id) {
            self.leave_fresh(entry)?
        } else {
            self.lru.remove(entry.id)?
        }
        self.file.entry_words(entry.id)?.set(SEAL, 0);
        // A reader that sees any later write to these pages must also see that the seal has gone.
        fence(Release);
        self.cells.give_back(cells.into_iter());
        self.entries.give_back([entry.id].into_iter());
        runs.into_iter().try_for_each(|run| self.space.give_back(run))
    }

    fn leave_pending(&mut self, entry: &Entry) -> Step<()> {
        self.pending_pages = self.pending_pages.checked_sub(entry.pages()).ok_or(Fault::Damaged)?;
        self.pending.remove(entry.id)
    }

    fn store(&self, entry: &Entry) -> Step<()> {
        let [a, b, c, d, e, f] = entry.record.words();
        self.file.entry_words(entry.id)?.write(0, [a, b, c, d, e, f, entry.seal]);
        Ok(())
    }

    /// Takes over the key's slot in one step, so that no lookup finds the key missing in between.
    fn link(&mut self, entry: &Entry) -> Step<()> {
        let (file, hash) = (self.file, entry.record.hash);
        let old: Vec<_> = file.slots_of(hash).collect();
        let (bucket, at) = old.first().map(|(slot, _)| *slot).unwrap_or_else(|| {
            let slots: Vec<_> = file.slots(hash).collect();
            let emptier =
                slots.chunks(BUCKET_WORDS).max_by_key(|slots| slots.iter().filter(|slot| slot.1 == 0).count());
            let is_spare = |(_, value): &&(_, u64)| {
                let named = file.entry((*value as u32).wrapping_sub(1));
                named.is_none_or(|named| named.seal == 0 || named.record.hash.slot(named.id) != *value)
            };
            let empty = emptier.into_iter().flatten().find(|(_, value)| *value == 0);
            // The table is at most half full, so only damage fills both buckets. An entry that loses its slot ages out.
            empty.or_else(|| slots.iter().find(is_spare)).unwrap_or(&slots[0]).0
        });
        bucket.update(at, |_| Some(hash.slot(entry.id)));
        for (_, old) in old.iter().filter(|(_, old)| old.id != entry.id) {
            file.unlink(old);
            file.supersede(old);
            if !old.is_pending() {
                self.release(old)?;
            }
        }
        Ok(())
    }
}

impl Drop for IndexWriter<'_> {
    fn drop(&mut self) {
        self.file.index.end_writing();
        if self.is_sound {
            self.advance_clock();
            let pools =
                [&self.entries, &self.cells].map(|Pool { state, .. }| [state.head, state.listed, state.unused_from]);
            let totals = [
                self.lru.len as u64,
                self.pending.len as u64,
                self.pending_pages,
                self.pinned.len as u64,
                self.pinned_pages,
                self.pinned_bytes,
                self.space.free,
                self.space.free_in_long_runs,
                self.clock,
                self.fresh.len as u64,
                self.fresh_pages,
            ];
            let mut values = pools.into_iter().flatten().chain(totals).chain(self.space.heads);
            let (header, state) =
                (self.file.words(Region::Header), std::array::from_fn(|_| values.next().unwrap_or(0)));
            header.write(STATE + 1, state);
            header.set(STATE, checksum(&state));
        }
        self.file.locks.unlock(WRITERS_LOCK);
        self.file.announce(Event::Unlocked);
    }
}
