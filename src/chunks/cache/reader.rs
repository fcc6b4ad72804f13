//! One request's lookups, and its small hits in RAM. They are ordinary functions, and allocate nothing for each key.

use std::ops::Range;
use std::sync::Arc;

use futures_util::FutureExt;

use super::Cache;
use super::file::CacheFile;
use super::format::{GETS, LOOKUPS, PAGE};
use super::index::{Entry, KeyHash, LANES, Stamps, Use};
use crate::chunks::{Lookup, Record};
use crate::memory::{Crc, ReadyBuffers, Spans};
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

    /// Gives what `keep` takes of each record. It may leave out the keys after a miss.
    pub fn look_up<'a, T>(
        &self,
        prefix: &str,
        count: usize,
        item: &impl Fn(usize) -> (usize, &'a str),
        lookup: Lookup,
        keep: impl Fn(Record) -> T,
    ) -> Vec<Option<T>> {
        let (Self { file, stamps, .. }, &Cache { ttl, touches, .. }) = (self, &*self.cache);
        let (mut found, mut reused, mut last_hit) = (Vec::with_capacity(count), 0, Some(None));
        let kind = if lookup == Lookup::Layering { Use::Uncounted } else { Use::Lookup };
        self.hashes(prefix, 0..count, item).enumerate().all(|(place, hash)| {
            let (entry, index) = (file.find(hash, ttl), item(place).0);
            found.push(
                entry.as_ref().and_then(|entry| file.read_record(entry, ttl, lookup == Lookup::Layering)).map(&keep),
            );
            if let Some(entry) = entry.as_ref().filter(|_| touches) {
                reused += file.touch(entry, stamps.of(index), kind);
                last_hit = last_hit.and(Some(Some(entry.id)));
            } else if let Some(last) = last_hit.take().filter(|_| touches && lookup != Lookup::Touch) {
                file.foresee(*stamps, index, last, self.hashes(prefix, place..count, item));
            }
            entry.is_some() || !self.ends_at_a_miss
        });
        file.count_reuses(reused);
        if touches && matches!(lookup, Lookup::Size | Lookup::Layering) {
            file.count_reads(LOOKUPS, found.iter().flatten().count(), found.len());
        }
        found
    }

    /// The error for a key that `look_up` has not found.
    pub fn miss(&self, key: &str) -> Result<Record> {
        self.cache.miss(key)
    }

    /// Finds the chunks whose size `fits` their index. Each counts as used now, or the fills of the request's misses might
    /// evict it.
    pub fn find_small<'a>(
        &self,
        prefix: &str,
        count: usize,
        item: &impl Fn(usize) -> (usize, &'a str),
        fits: impl Fn(usize, u64) -> bool,
    ) -> Vec<SmallHit> {
        let (file, mut hits) = (&self.file, Vec::with_capacity(count));
        let hashes = Vec::from_iter(self.hashes(prefix, 0..count, item));
        file.prefetch_entries(&hashes);
        for (place, hash) in hashes.into_iter().enumerate() {
            match (file.find(hash, self.cache.ttl), item(place).0) {
                (Some(entry), index) if !entry.record.is_compressed && fits(index, entry.record.size) => {
                    hits.push(SmallHit { index, entry })
                }
                (None, _) if self.ends_at_a_miss => break,
                _ => {}
            }
        }
        let touch = |hit: &SmallHit| file.touch(&hit.entry, self.stamps.of(hit.index), Use::Get);
        file.count_reuses(hits.iter().filter(|_| self.cache.touches).map(touch).sum());
        hits
    }

    /// True for each that it has copied and checked, and false for one that has changed or is damaged.
    pub fn copy_small(&self, hits: &[(SmallHit, Spans)], buffers: &ReadyBuffers) -> Vec<bool> {
        let (Self { cache, file, .. }, mut ranges) = (self, Vec::with_capacity(hits.len()));
        hits.iter().for_each(|(hit, _)| file.prefetch_run(&hit.entry));
        let mut locate = |hit: &SmallHit| {
            let mut left = hit.size();
            for run in file.runs_of(&hit.entry).ok()? {
                let (start, len) = (u64::from(run.first) * PAGE, left.min(u64::from(run.len) * PAGE));
                left -= len;
                ranges.push(start..start + len);
            }
            Some(hit.size())
        };
        let lens: Vec<_> = hits.iter().map(|(hit, _)| locate(hit)).collect();
        let targets = hits.iter().zip(&lens).map(|((_, spans), len)| (spans, len.unwrap_or(0)));
        let (arena, verify) = (cache.arena_of(file).expect("it is in RAM"), cache.checks.verify);
        let copies = hits.iter().zip(&lens).zip(buffers.copy_now(&arena, &ranges, targets, verify));
        let is_whole = |(((SmallHit { entry, .. }, _), len), crc): ((&(_, _), &Option<_>), Crc)| {
            len.is_some() && file.is_unchanged(entry) && (!verify || crc.value == entry.record.crc)
        };
        let are_whole: Vec<_> = copies.map(is_whole).collect();
        let count = are_whole.iter().filter(|is_whole| **is_whole).count();
        if cache.touches {
            file.count_reads(GETS, count, count);
        }
        cache.checks.reads(verify).inc_by(count as u64);
        are_whole
    }
}
