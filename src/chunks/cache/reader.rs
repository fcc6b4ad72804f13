//! One request's lookups, and its small hits in RAM. They are ordinary functions, and allocate nothing for each key.

use std::ops::Range;
use std::sync::Arc;

use futures_util::FutureExt;

use super::Cache;
use super::file::CacheFile;
use super::format::{GETS, LOOKUPS, PAGE};
use super::index::{Entry, KeyHash, LANES, Run, Stamps, Use};
use crate::chunks::{Lookup, Record};
use crate::memory::{Buffer, Crc, ReadyBuffers, Spans};
use crate::runtime::codes::FERRY_FLAG_PREFIX;
use crate::runtime::{Job, Result};

/// Unless the cache is in RAM, it may be used only on the disk's threads.
pub struct Reader {
    cache: Arc<Cache>,
    file: Arc<CacheFile>,
    stamps: Stamps,
    ends_at_a_miss: bool,
}

/// A chunk that is stored as it was given.
#[derive(Clone, Copy)]
pub struct SmallHit {
    pub index: usize,
    entry: Entry,
}

impl SmallHit {
    pub fn size(&self) -> u64 {
        self.entry.record.size
    }
}

impl Cache {
    pub(super) async fn reader(self: Arc<Self>, file: Arc<CacheFile>, request: u64, job: &Job) -> Result<Reader> {
        let ends_at_a_miss = job.has_flag(FERRY_FLAG_PREFIX) && !self.attachment.is_tier;
        Ok(Reader { stamps: self.stamps(&file, request, job).await?, cache: self, file, ends_at_a_miss })
    }

    /// `None` unless its file is in RAM, and need not be made anew.
    pub fn ram_reader(self: Arc<Self>, request: u64, job: &Job) -> Option<Reader> {
        let file = self.attachment.current().filter(|file| file.is_ram && file.is_usable())?;
        self.reader(file, request, job).now_or_never()?.ok()
    }
}

/// These methods take `count` items. Each has its index in the request, and a key that the cache knows after `prefix`.
impl Reader {
    pub fn tasks(&self) -> usize {
        self.cache.tasks(&self.file)
    }

    fn hashes<'a>(
        &self,
        prefix: &str,
        places: Range<usize>,
        item: &impl Fn(usize) -> (usize, &'a str),
    ) -> impl Iterator<Item = KeyHash> {
        places.clone().step_by(LANES).flat_map(move |first| {
            let hashes = KeyHash::of_each(prefix, (first..places.end.min(first + LANES)).map(|place| item(place).1));
            self.file.prefetch(if self.file.is_ram { &hashes } else { &[] });
            hashes
        })
    }

    /// It may leave out the keys after a miss.
    pub fn look_up<'a>(
        &self,
        prefix: &str,
        count: usize,
        item: &impl Fn(usize) -> (usize, &'a str),
        lookup: Lookup,
    ) -> Vec<Option<Record>> {
        let (Self { file, stamps, .. }, &Cache { ttl, touches, .. }) = (self, &*self.cache);
        let (mut found, mut reused, mut last_hit) = (Vec::with_capacity(count), 0, Some(None));
        let kind = if lookup == Lookup::Layering { Use::Uncounted } else { Use::Lookup };
        for (place, hash) in self.hashes(prefix, 0..count, item).enumerate() {
            let (entry, index) = (file.find(hash, ttl), item(place).0);
            found.push(file.read_record(entry, ttl, lookup == Lookup::Layering));
            if let Some(entry) = entry.filter(|_| touches) {
                reused += file.touch(&entry, stamps.of(index), kind);
                last_hit = last_hit.and(Some(Some(entry.id)));
            } else if let Some(last) = last_hit.take().filter(|_| touches && lookup != Lookup::Touch) {
                file.foresee(*stamps, index, last, self.hashes(prefix, place..count, item));
            }
            if entry.is_none() && self.ends_at_a_miss {
                break;
            }
        }
        file.count_reuses(reused);
        if touches && matches!(lookup, Lookup::Size | Lookup::Layering) {
            file.count_reads(LOOKUPS, found.iter().flatten().count(), found.len());
        }
        found
    }

    /// Makes a result of what `look_up` has found.
    pub fn hit_or_miss(&self, key: &str, found: Option<Record>) -> Result<Record> {
        self.cache.hit_or_miss(key, found)
    }

    /// Each becomes recent now, or the fills of the request's misses might evict it.
    pub fn find_small<'a>(
        &self,
        prefix: &str,
        count: usize,
        item: &impl Fn(usize) -> (usize, &'a str),
    ) -> Vec<SmallHit> {
        let (file, mut hits) = (&self.file, Vec::with_capacity(count));
        for (place, hash) in self.hashes(prefix, 0..count, item).enumerate() {
            match file.find(hash, self.cache.ttl) {
                Some(entry) if !entry.record.is_compressed => hits.push(SmallHit { index: item(place).0, entry }),
                None if self.ends_at_a_miss => break,
                _ => {}
            }
        }
        for hit in hits.iter().filter(|_| self.cache.touches) {
            file.touch(&hit.entry, self.stamps.of(hit.index), Use::Uncounted);
        }
        hits
    }

    /// Parts `items` into those that it has copied and checked, and those that have changed or are damaged.
    pub fn copy_small<'a>(
        &self,
        mut items: Vec<usize>,
        hit: impl Fn(usize) -> (&'a SmallHit, &'a Spans),
        buffers: &ReadyBuffers,
    ) -> (Vec<usize>, Vec<usize>) {
        let (Self { cache, file, stamps, .. }, mut reused) = (self, 0);
        let arena = cache.arena_of(file);
        let mut copy = |(SmallHit { index, entry }, spans): (&SmallHit, _)| {
            let is_whole = arena.as_ref().is_some_and(|arena| self.copy(arena, entry, spans, buffers));
            if is_whole && cache.touches {
                reused += file.touch(entry, stamps.of(*index), Use::Get);
            }
            is_whole
        };
        let failed = items.extract_if(.., |item| !copy(hit(*item))).collect();
        if cache.touches {
            file.count_reuses(reused);
            file.count_reads(GETS, items.len(), items.len());
        }
        cache.checks.reads(cache.checks.verify).inc_by(items.len() as u64);
        (items, failed)
    }

    fn copy(&self, arena: &Buffer, entry: &Entry, spans: &Spans, buffers: &ReadyBuffers) -> bool {
        let Ok(runs) = self.file.runs_of(entry) else { return false };
        let bytes = |run: &Run| -> Range<u64> { u64::from(run.first) * PAGE..u64::from(run.end()) * PAGE };
        let mut crc = self.cache.checks.verify.then(Crc::default);
        buffers.copy_now(arena, runs.iter().map(bytes), spans, entry.record.size, crc.as_mut());
        self.file.is_unchanged(entry) && crc.is_none_or(|crc| crc.value == entry.record.crc)
    }
}
