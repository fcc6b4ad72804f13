//! The node cache's index, on stand-ins for its files and their locks. The fuzz targets use it too.
//!
//! Each access to a word, a page or a lock first calls `crate::switch`, which may let another thread run.

#[path = "../../src/chunks/cache/format.rs"]
pub mod format;
#[path = "../../src/chunks/cache/index/mod.rs"]
pub mod index;

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use self::file::{CacheFile, Locks};
use self::format::{Layout, PAGE};
use self::index::{Fault, IndexWriter, KeyHash, Pin, Publication, Published, Run, Step, Use};
use self::index_file::IndexFile;

/// Numbers by their place, which are 0 until they are written.
#[derive(Clone, Default)]
pub struct Shared(Arc<Mutex<BTreeMap<u64, u64>>>);

impl Shared {
    fn update(&self, at: u64, change: impl Fn(u64) -> Option<u64>) -> u64 {
        crate::switch();
        let mut all = self.0.lock().unwrap();
        let old = all.get(&at).copied().unwrap_or(0);
        all.extend(change(old).map(|new| (at, new)));
        old
    }
}

pub mod index_file {
    #[derive(Clone, Default)]
    pub struct IndexFile(super::Shared);

    impl IndexFile {
        pub fn update(&self, at: usize, change: impl Fn(u64) -> Option<u64>) -> u64 {
            self.0.update(at as u64, change)
        }

        pub fn read<const N: usize>(&self, at: usize) -> [u64; N] {
            std::array::from_fn(|word| self.update(at + word, |_| None))
        }

        pub fn write<const N: usize>(&self, at: usize, values: [u64; N]) {
            (at..).zip(values).for_each(|(at, value)| _ = self.update(at, |_| Some(value)));
        }

        pub fn wake_sleepers(&self, _: usize) {}

        pub fn begin_writing(&self, _: std::ops::Range<usize>) {}

        pub fn flush(&self) {}

        pub fn end_writing(&self) {}

        /// The places of the words that have been written.
        pub fn written(&self) -> Vec<usize> {
            self.0.0.lock().unwrap().keys().map(|at| *at as usize).collect()
        }
    }
}

pub mod file {
    use std::collections::{BTreeMap, BTreeSet};

    use parking_lot::Mutex;

    /// Who holds each byte, and this handle's owner number.
    pub struct Locks(pub super::Shared, pub u64);

    impl Locks {
        pub fn lock_briefly(&self, byte: u64, _: usize) -> bool {
            self.0.update(byte, |holder| (holder == 0).then_some(self.1)) == 0
        }

        pub fn unlock(&self, byte: u64) {
            self.0.update(byte, |_| Some(0));
        }

        pub fn is_locked_by_another(&self, byte: u64) -> bool {
            ![0, self.1].contains(&self.0.update(byte, |_| None))
        }
    }

    pub struct CacheFile {
        pub layout: super::Layout,
        pub is_ram: bool,
        pub index: super::IndexFile,
        /// A page holds one number.
        pub arena: super::Shared,
        pub locks: Locks,
        pub owner: u64,
        pub writer: Mutex<Option<tokio::time::Instant>>,
        pub claims: Mutex<BTreeMap<u64, u32>>,
        pub pins: Mutex<BTreeSet<u64>>,
    }

    impl CacheFile {
        pub fn soon(&self, chore: impl FnOnce(&Self)) {
            chore(self);
        }
    }
}

fn pages(runs: &[Run]) -> impl Iterator<Item = u64> {
    runs.iter().flat_map(|run| run.first..run.end()).map(u64::from)
}

/// What `Cache` does with the index. Each page of a chunk holds the number that stands for its checksum.
pub struct Handle(pub Arc<CacheFile>);

impl Handle {
    /// All on one new cache.
    pub fn open<const N: usize>(pages: u64) -> [Self; N] {
        let (index, arena, locks): (IndexFile, Shared, Shared) = Default::default();
        std::array::from_fn(|number| {
            let (owner, (writer, claims, pins)) = (number as u64 + 1, Default::default());
            let (layout, index, arena, locks) =
                (Layout::new(pages), index.clone(), arena.clone(), Locks(locks.clone(), owner));
            locks.lock_briefly(owner, 1);
            Self(CacheFile { layout, is_ram: true, index, arena, locks, owner, writer, claims, pins }.into())
        })
    }

    fn writer(&self) -> IndexWriter<'_> {
        loop {
            match IndexWriter::lock(&self.0) {
                Ok(writer) => return writer,
                Err(_) => crate::let_others_run(),
            }
        }
    }

    pub fn change<T>(&self, change: impl FnOnce(&mut IndexWriter) -> Step<T>) -> Step<T> {
        self.writer().apply(change)
    }

    pub fn repair(&self) {
        self.writer().repair().expect("a repair finds no damage in what it has made");
    }

    pub fn put(&self, key: &str, count: u64, content: u32, pins: bool) -> Step<Option<Pin>> {
        let stamp = self.0.stamps(1).of(0);
        let (reservation, runs) =
            self.change(|writer| writer.reserve(key, KeyHash::of(key.as_bytes()), count * PAGE))?;
        pages(&runs).for_each(|page| _ = self.0.arena.update(page, |_| Some(content.into())));
        let how = Publication { crc: content, stamp, pin_within: pins.then_some(u64::MAX), ..Publication::default() };
        match self.change(|writer| writer.publish(&reservation, &how))? {
            Published::Yes(pin) => Ok(pin),
            Published::Lost => Err(Fault::Damaged),
            Published::Overtaken | Published::TooManyPins => Ok(None),
        }
    }

    /// The content, or `None` for a miss or a chunk that has changed meanwhile. `Damaged` if it does not fit its checksum.
    pub fn get(&self, key: &str) -> Step<Option<u32>> {
        let Some(entry) = self.0.find(KeyHash::of(key.as_bytes()), None) else { return Ok(None) };
        self.0.touch(&entry, self.0.stamps(1).of(0), Use::Get);
        let fits = |page| self.0.arena.update(page, |_| None) == u64::from(entry.record.crc);
        match (self.0.runs_of(&entry).is_ok_and(|runs| pages(&runs).all(fits)), self.0.is_unchanged(&entry)) {
            (false, true) => Err(Fault::Damaged),
            (_, is_unchanged) => Ok(is_unchanged.then_some(entry.record.crc)),
        }
    }

    /// As when the writers' lock is busy.
    pub fn delete(&self, key: &str) {
        let unlinked = self.0.unlink_key(KeyHash::of(key.as_bytes()), false);
        unlinked.iter().flatten().for_each(|entry| self.0.free_later(entry));
    }
}
