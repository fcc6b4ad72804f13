//! The index that all processes share, and what they can do with it without a lock: find, touch and unlink.
//!
//! It is our own because LMDB and SQLite both grow without bound behind a frozen reader (by 196 and 41 MiB in 10,000
//! puts), and a damaged LMDB file can raise SIGBUS.
//!
//! An entry counts only while a slot of the hash table names it and its seal fits its fields. All the rest, the heaps
//! and the free lists, can be rebuilt from those two.

mod awaited;
mod heap;
mod key_hash;
mod pins;
mod pool;
mod removals;
mod repair;
mod reservation;
mod reuse;
mod room;
mod space;
mod words;
mod writer;

use std::sync::atomic::Ordering::Acquire;
use std::sync::atomic::fence;
use std::time::{Duration, SystemTime};

use crc::{CRC_64_NVME, Crc, Table};

pub use self::awaited::Event;
pub use self::key_hash::{KeyHash, LANES};
pub use self::pins::Pin;
pub use self::reservation::{Holder, Reservation};
pub use self::reuse::{Stamp, Stamps, Use};
pub use self::space::{Pages, Run, Runs};
pub use self::words::Words;
pub use self::writer::{IndexWriter, Publication, Published};
use super::file::CacheFile;
use super::format::{BUCKET_WORDS, CELL_WORDS, ENTRY_WORDS, HAS_DELETED, KEY_LOCKS, PAGE, Region};

/// Why a change could not be made now.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fault {
    Locked,
    /// Puts that are under way, and chunks that await upload, hold the room.
    Full,
    Damaged,
}

pub type Step<T> = Result<T, Fault>;

/// An entry's words, after the six of its `Record`. A seal of 0 means that the entry is free.
const SEAL: usize = 6;
const LAST_USED: usize = 7;
/// In a seal: the entry is being written, by the owner in the other bits, or was abandoned if those are 0.
const PENDING: u64 = 1 << 63;
/// The size of a claim that has no pages yet.
const UNSIZED: u64 = u64::MAX;
/// A clock above this is damaged, and would soon overflow.
const LATEST_STAMP: u64 = 1 << 63;
/// A slot that changes this often in one lookup is taken for a miss.
const LOOKUP_ATTEMPTS: usize = 8;

impl KeyHash {
    /// The byte whose lock keeps an upload of this key apart from other changes to it.
    pub fn lock(self) -> u64 {
        KEY_LOCKS.start + self.0[0] % (KEY_LOCKS.end - KEY_LOCKS.start)
    }

    /// What a slot of the table holds for this key.
    fn slot(self, entry: u32) -> u64 {
        self.0[0] << 32 | (u64::from(entry) + 1)
    }

    fn may_have(self, slot: u64) -> bool {
        slot >> 32 == self.slot(0) >> 32
    }
}

#[derive(Clone, Copy)]
pub struct Record {
    pub hash: KeyHash,
    pub size: u64,
    /// Nanoseconds since 1970. While the entry is pending, a random number that tells it from any other use.
    pub created: u64,
    first_page: u32,
    first_cell: u32,
    /// Its cells hold the key, and then the checksums of the layers as text.
    key_len: u16,
    layers_len: u16,
    /// Then its text says what it stands for, and `crc` is of that text.
    pub is_compressed: bool,
    pub crc: u32,
}

impl Record {
    fn words(&self) -> [u64; SEAL] {
        let pair = |low: u32, high: u32| u64::from(high) << 32 | u64::from(low);
        let [low, high] = self.hash.0;
        [
            low,
            high,
            self.size,
            self.created,
            pair(self.first_page, self.first_cell),
            pair(
                u32::from(self.is_compressed) << 31 | u32::from(self.layers_len) << 16 | u32::from(self.key_len),
                self.crc,
            ),
        ]
    }

    /// Binds the data's checksum and place to the key. Never 0, and never `PENDING`.
    fn seal(&self) -> u64 {
        // For so few bytes, tables take half the time of `crc_fast`.
        static CRC: Crc<u64, Table<16>> = Crc::<u64, Table<16>>::new(&CRC_64_NVME);
        CRC.checksum(self.words().map(u64::to_le_bytes).as_flattened()) & !PENDING | 1
    }

    fn has_expired(&self, ttl: Option<Duration>) -> bool {
        ttl.is_some_and(|ttl| u128::from(now().abs_diff(self.created)) >= ttl.as_nanos())
    }
}

fn now() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos() as u64
}

fn pages_for(size: u64) -> u64 {
    if size == UNSIZED { 0 } else { size.div_ceil(PAGE).max(1) }
}

fn cells_for(len: usize) -> u64 {
    len.div_ceil(CELL_WORDS * 8) as u64
}

/// An entry as it was at one moment.
#[derive(Clone, Copy)]
pub struct Entry {
    pub id: u32,
    seal: u64,
    pub record: Record,
}

impl Entry {
    pub fn is_ready(&self) -> bool {
        self.seal == self.record.seal()
    }

    fn is_pending(&self) -> bool {
        self.seal & PENDING != 0
    }

    fn pages(&self) -> u64 {
        pages_for(self.record.size)
    }
}

/// A bucket, and a place in it.
type Slot<'a> = (Words<'a>, usize);

impl CacheFile {
    pub fn words(&self, region: Region) -> Words<'_> {
        Words::new(&self.index, self.layout.words(region))
    }

    pub fn is_alive(&self, owner: u64) -> bool {
        owner == self.owner || (owner != 0 && self.locks.is_locked_by_another(owner))
    }

    fn pages(&self) -> Pages<'_> {
        Pages { links: self.words(Region::PageLinks), tags: self.words(Region::RunTags) }
    }

    fn entry_words(&self, id: u32) -> Step<Words<'_>> {
        self.words(Region::Entries).row(id, ENTRY_WORDS)
    }

    #[inline(always)]
    fn entry(&self, id: u32) -> Option<Entry> {
        let words = self.entry_words(id).ok()?;
        let seal = words.get(SEAL);
        let [low, high, size, created, firsts, more] = words.read(0);
        let (first_page, first_cell, crc) = (firsts as u32, (firsts >> 32) as u32, (more >> 32) as u32);
        let (key_len, layers_len, is_compressed) = (more as u16, (more >> 16) as u16 & 0x7fff, more >> 31 & 1 != 0);
        Some(Entry {
            id,
            seal,
            record: Record {
                hash: KeyHash([low, high]),
                size,
                created,
                first_page,
                first_cell,
                key_len,
                layers_len,
                is_compressed,
                crc,
            },
        })
    }

    /// A key may be in any slot of two buckets, and never moves. So a lookup needs no lock to be sure of a miss.
    #[inline]
    fn buckets(&self, hash: KeyHash) -> [Words<'_>; 2] {
        let table = self.words(Region::Table);
        let number = |word| ((u128::from(word) * (table.len() / BUCKET_WORDS) as u128) >> 64) as u64;
        hash.0.map(|word| table.row(number(word), BUCKET_WORDS).expect("it is less than their count"))
    }

    /// Reads these keys' buckets, so that in RAM the waits for them overlap.
    pub fn prefetch(&self, hashes: &[KeyHash]) {
        hashes.iter().flat_map(|hash| self.buckets(*hash)).for_each(|bucket| _ = bucket.get(0));
    }

    /// The same for the entries that their buckets name.
    pub fn prefetch_entries(&self, hashes: &[KeyHash]) {
        for hash in hashes {
            let slots = self.buckets(*hash).map(|bucket| bucket.read::<BUCKET_WORDS>(0));
            let named = slots.as_flattened().iter().map(|slot| if hash.may_have(*slot) { *slot as u32 } else { 0 });
            let _ = self.entry_words(named.fold(1, u32::max) - 1).map(|words| words.get(SEAL));
        }
    }

    /// The same for the first run of an entry.
    pub fn prefetch_run(&self, entry: &Entry) {
        let Pages { links, tags } = self.pages();
        [links, tags].iter().for_each(|words| _ = words.row(entry.record.first_page, 1).map(|word| word.get(0)));
    }

    /// The slots of the key's buckets, each with what it holds.
    fn slots(&self, hash: KeyHash) -> impl Iterator<Item = (Slot<'_>, u64)> {
        let buckets = self.buckets(hash);
        let values = buckets.map(|bucket| bucket.read::<BUCKET_WORDS>(0));
        let places = (0..2 * BUCKET_WORDS).map(|at| (at / BUCKET_WORDS, at % BUCKET_WORDS));
        places.map(move |(bucket, at)| ((buckets[bucket], at), values[bucket][at]))
    }

    /// The entry with this key, ready or pending, that a slot names. It has just held `value`.
    #[inline(always)]
    fn entry_in(&self, hash: KeyHash, (bucket, at): Slot, mut value: u64) -> Option<Entry> {
        for _ in 0..LOOKUP_ATTEMPTS {
            let entry = self.entry((value as u32).checked_sub(1).filter(|_| hash.may_have(value))?)?;
            if std::mem::replace(&mut value, bucket.get(at)) == value && self.is_unchanged(&entry) {
                return (entry.seal != 0 && entry.record.hash == hash).then_some(entry);
            }
        }
        None
    }

    fn slots_of(&self, hash: KeyHash) -> impl Iterator<Item = (Slot<'_>, Entry)> {
        self.slots(hash).filter_map(move |(slot, value)| Some((slot, self.entry_in(hash, slot, value)?)))
    }

    /// Inlined with its parts, an entry stays in registers.
    #[inline(always)]
    pub fn find(&self, hash: KeyHash, ttl: Option<Duration>) -> Option<Entry> {
        for bucket in self.buckets(hash) {
            let values = bucket.read::<BUCKET_WORDS>(0);
            // As bits, since no branch could guess the slot.
            let mut likely = (0..BUCKET_WORDS).fold(0u32, |bits, at| bits | u32::from(hash.may_have(values[at])) << at);
            while likely != 0 {
                let at = likely.trailing_zeros() as usize;
                likely &= likely - 1;
                if let Some(entry) = self.entry_in(hash, (bucket, at), values[at])
                    && entry.is_ready()
                    && (ttl.is_none() || !self.has_expired(&entry, ttl))
                {
                    return Some(entry);
                }
            }
        }
        None
    }

    /// One that awaits upload never has, since it is newer than what the stores behind hold.
    pub fn has_expired(&self, entry: &Entry, ttl: Option<Duration>) -> bool {
        entry.record.has_expired(ttl) && self.mark_of(entry).is_none()
    }

    fn is_linked(&self, entry: &Entry) -> bool {
        self.slots(entry.record.hash).any(|(_, value)| value == entry.record.hash.slot(entry.id))
    }

    /// True if its pages have been its own since it was read. Call it after copying them.
    pub fn is_unchanged(&self, entry: &Entry) -> bool {
        fence(Acquire);
        self.entry_words(entry.id).is_ok_and(|words| words.get(SEAL) == entry.seal)
    }

    pub fn runs_of(&self, entry: &Entry) -> Step<Runs> {
        self.pages().chain(entry.record.first_page, entry.pages(), entry.id)
    }

    fn cells_of(&self, Entry { id, record, .. }: &Entry) -> Step<Vec<u32>> {
        pool::chain(
            self.words(Region::CellLinks),
            record.first_cell,
            cells_for(usize::from(record.key_len) + usize::from(record.layers_len)),
            *id,
        )
    }

    fn text_of(&self, entry: &Entry, start: u16, len: u16) -> Option<String> {
        let read = |cell| self.words(Region::Cells).row(cell, CELL_WORDS).map(|cell| cell.read::<CELL_WORDS>(0));
        let words = self.cells_of(entry).ok()?.into_iter().flat_map(read).flatten();
        String::from_utf8(words.flat_map(u64::to_le_bytes).skip(start.into()).take(len.into()).collect()).ok()
    }

    pub fn key_of(&self, entry: &Entry) -> Option<String> {
        self.text_of(entry, 0, entry.record.key_len).filter(|key| KeyHash::of(key.as_bytes()) == entry.record.hash)
    }

    pub fn layers_of(&self, entry: &Entry) -> Option<String> {
        self.text_of(entry, entry.record.key_len, Some(entry.record.layers_len).filter(|len| *len > 0)?)
    }

    /// `kind` is `GETS` or `LOOKUPS`.
    pub fn count_reads(&self, kind: usize, hits: usize, all: usize) {
        for (at, count) in (kind..).zip([hits, all - hits]).filter(|(_, count)| *count > 0) {
            self.words(Region::Header).add(at, count as u64);
        }
    }

    /// Makes an entry invisible. Its room comes back by `IndexWriter::release` or `free_later`.
    pub fn unlink(&self, entry: &Entry) {
        let own = entry.record.hash.slot(entry.id);
        for ((bucket, at), _) in self.slots(entry.record.hash).filter(|(_, value)| *value == own) {
            bucket.replace(at, own, 0);
            if entry.is_ready() {
                self.note_removal(entry.record.hash);
            }
        }
    }

    /// Has the next put free an entry that has been unlinked, before it evicts any other.
    pub fn free_later(&self, entry: &Entry) {
        self.words(Region::Deleted).update(entry.id as usize / 64, |bits| Some(bits | 1 << (entry.id % 64)));
        self.words(Region::Header).update(HAS_DELETED, |_| Some(1));
    }

    /// Unlinks whatever the key has, which also stops a claim on it from being committed. `None`, with no change, if that
    /// awaits upload and the caller does not hold the key's lock.
    pub fn unlink_key(&self, hash: KeyHash, is_held: bool) -> Option<Vec<Entry>> {
        let entries: Vec<_> = self.slots_of(hash).map(|(_, entry)| entry).collect();
        if !is_held && entries.iter().any(|entry| self.mark_of(entry).is_some()) {
            return None;
        }
        for entry in &entries {
            self.unlink(entry);
            if is_held {
                self.supersede(entry);
            }
        }
        Some(entries)
    }

    /// The ready entries from number `first` on, with their keys.
    pub fn entries_from(&self, first: u32) -> impl Iterator<Item = (String, Entry)> {
        let all = (first..self.entries_in_use()).map_while(|id| self.entry(id));
        all.filter(|entry| entry.seal != 0 && entry.is_ready() && self.is_linked(entry))
            .filter_map(|entry| Some((self.key_of(&entry)?, entry)))
    }
}
