//! A get holds no lock: it copies, and then checks that the entry is still the one that it found, and that the bytes fit
//! their checksum.

use std::ops::Range;
use std::sync::Arc;

use futures_util::FutureExt;
use futures_util::future::join_all;
use parking_lot::Mutex;

use super::file::CacheFile;
use super::format::GETS;
use super::index::{Entry, KeyHash, Stamps, Use};
use super::{Cache, PART, missing};
use crate::chunks::{Answer, Batch, Destination, IsIntact, Item, Record, Reporter, codec, in_groups};
use crate::memory::{Crc, FRAME, LayerSums, Layering, Sink, Source, pieces, pipe_parts};
use crate::runtime::units::MIB;
use crate::runtime::{Job, Result, Status};

/// How often a get starts again because a put has replaced its chunk.
pub const ATTEMPTS: usize = 3;
/// What each of two or more tasks keeps on its way to a GPU, whose bus would be idle during each wait.
const DEVICE_STEP: u64 = 4 * MIB;

type Wanted = Item<Arc<dyn Destination>>;

/// What the items of a group share. Each group has its own, so that no two threads count on one cache line.
struct Get {
    cache: Arc<Cache>,
    file: Arc<CacheFile>,
    stamps: Stamps,
    job: Job,
    /// In RAM, what is yet to be added to the shared counts.
    counts: Mutex<Counts>,
}

#[derive(Clone, Copy, Default)]
struct Counts {
    hits: usize,
    all: usize,
    reused_pages: u64,
}

impl Counts {
    fn share(self, file: &CacheFile) {
        file.count_reads(GETS, self.hits, self.all);
        file.count_reuses(self.reused_pages);
    }
}

impl Drop for Get {
    fn drop(&mut self) {
        self.counts.get_mut().share(&self.file);
    }
}

/// A chunk that is ready to be copied.
struct Found {
    entry: Entry,
    source: Arc<dyn Source>,
    sink: Arc<dyn Sink>,
    /// What the bytes of `source` should sum to.
    crc: u32,
    /// The bytes in the cache and their checksum, if it is compressed.
    encoded: Option<(Arc<dyn Source>, u32)>,
}

/// A chunk that is copied a layer at a time.
struct Layered {
    item: Wanted,
    found: Found,
    /// Its record, the checksums of its slices, and how many layers are left. `None` once it has its result.
    progress: Mutex<Option<(Record, Vec<Crc>, usize)>>,
}

impl Cache {
    pub(super) async fn read(self: Arc<Self>, batch: Batch<Arc<dyn Destination>>, reporter: Reporter) -> Result<()> {
        let file = self.file().await?;
        let (tasks, stamps, Batch { mut items, job, .. }) =
            (self.tasks(&file), self.stamps(&file, batch.request, &batch.job).await?, batch);
        let (is_ram, is_tier, mut hashes) = (file.is_ram, self.attachment.is_tier, Vec::new());
        let new = move || {
            let (cache, file, job) = (self.clone(), file.clone(), job.clone());
            Arc::new(Get { cache, file, stamps, job, counts: Mutex::default() })
        };
        // Layer 0 of every chunk, then layer 1, and so on, so that an engine can start at once.
        if let Some(layering) = items.first().and_then(|item| item.data.layering()).filter(|_| is_ram) {
            let (get, layer_bytes) = (new(), (items[0].data.room() / layering.layers as u64).max(1));
            let (step, widest) = match items[0].data.is_on_device() {
                true => (DEVICE_STEP * layering.planes as u64, 1),
                false => (FRAME, (FRAME / layer_bytes).max(1) as usize),
            };
            let chunks = get.find_all(items, layering, &reporter).await;
            let steps = bands(layering.layers, widest).flat_map(|band| {
                let some = pieces(0..chunks.len() as u64, step.div_ceil(layer_bytes * band.len() as u64));
                some.map(move |some| (band.clone(), some.start as usize..some.end as usize))
            });
            let (steps, shared) = (steps.collect::<Vec<_>>().into_iter(), Arc::new((get, chunks)));
            let copy = move |(band, some): (Range<usize>, Range<usize>)| {
                let shared = shared.clone();
                async move {
                    let (get, chunks) = &*shared;
                    let copy = |chunk| {
                        let copied = get.copy_layers(chunk, layering, band.clone());
                        copied.map(|result| Some(get.answer(&chunk.item, result?)))
                    };
                    join_all(chunks[some].iter().map(copy)).await.into_iter().flatten().collect()
                }
            };
            return reporter.share_out(tasks, steps, copy).await;
        }
        if is_tier && items.len() > 1 {
            (items, hashes) = new().report_misses(items, &reporter).await?;
        }
        let items = items.into_iter().zip(hashes.into_iter().map(Some).chain(std::iter::repeat(None))).collect();
        let groups = in_groups(items, if is_ram { FRAME } else { 0 }, |(item, _)| item.data.likely_size());
        let copy = move |group: Vec<(Wanted, Option<KeyHash>)>| {
            let get = new();
            async move {
                let wanted = group.iter().filter(|(item, _)| !get.job.is_past_cutoff(item.index));
                join_all(wanted.map(|(item, hash)| get.copy_whole(item, *hash).map(|result| get.answer(item, result))))
                    .await
            }
        };
        reporter.share_out(tasks, groups.into_iter(), copy).await
    }
}

/// The layers that are copied together. Each visit to a chunk has a price, so after the first layers, which an engine is
/// waiting for, the bands of small ones double.
fn bands(layers: usize, widest: usize) -> impl Iterator<Item = Range<usize>> {
    let next = move |last: &Range<usize>| Some(last.end..layers.min(last.end + last.end.min(widest)));
    std::iter::successors(Some(0..1), next).take_while(|band| !band.is_empty())
}

impl Get {
    fn answer(&self, item: &Wanted, result: Result<Record>) -> Answer {
        (item.index, self.cache.named("get", &item.key, result))
    }

    /// Together, and before any copy, so that the stores behind a tier are asked meanwhile. Gives the hits.
    async fn report_misses(&self, items: Vec<Wanted>, reporter: &Reporter) -> Result<(Vec<Wanted>, Vec<KeyHash>)> {
        let (ttl, touches, stamps) = (self.cache.ttl, self.cache.touches, self.stamps);
        let wanted: Vec<_> =
            items.iter().map(|item| (KeyHash::of(item.key.as_bytes()), stamps.of(item.index))).collect();
        let look_up = move |file: &Arc<CacheFile>| {
            // The hits are touched now, or the fills of the misses might evict them.
            let hit = |(hash, stamp)| {
                file.find(hash, ttl)
                    .map(|entry| touches.then(|| file.touch(&entry, stamp, Use::Uncounted)))
                    .and(Some(hash))
            };
            let found: Vec<_> = wanted.into_iter().map(hit).collect();
            file.count_reads(GETS, 0, found.iter().filter(|hit| touches && hit.is_none()).count());
            found
        };
        let found = self.file.read_index(look_up).await?;
        let mut are_hits = found.iter().map(Option::is_some);
        let (hits, misses): (Vec<_>, Vec<_>) = items.into_iter().partition(|_| are_hits.next() == Some(true));
        reporter.report(misses.iter().map(|item| self.answer(item, Err(missing()))));
        Ok((hits, found.into_iter().flatten().collect()))
    }

    async fn find_all(self: &Arc<Self>, items: Vec<Wanted>, layering: Layering, reporter: &Reporter) -> Vec<Layered> {
        let (mut chunks, mut failures) = (Vec::new(), Vec::new());
        for item in items {
            match self.find(&item, None).await {
                Ok((found, record)) => {
                    let slices = vec![Crc::default(); layering.planes * layering.layers];
                    chunks.push(Layered { item, found, progress: Mutex::new(Some((record, slices, layering.layers))) });
                }
                Err(error) => failures.push(self.answer(&item, Err(error))),
            }
            // A restore ends at the first chunk that the last store lacks.
            if !failures.is_empty() && !self.cache.attachment.is_tier {
                break;
            }
        }
        reporter.report(failures);
        chunks
    }

    async fn find(self: &Arc<Self>, item: &Wanted, hash: Option<KeyHash>) -> Result<(Found, Record)> {
        let Self { cache, file, stamps, counts, .. } = &**self;
        let (hash, stamp, ttl, touches) =
            (hash.unwrap_or_else(|| KeyHash::of(item.key.as_bytes())), stamps.of(item.index), cache.ttl, cache.touches);
        let find = move |file: &Arc<CacheFile>| {
            let attempts = std::iter::repeat_with(|| file.find(hash, ttl)).take(ATTEMPTS).map_while(|entry| entry);
            let mut read = attempts.map(|entry| (entry, file.runs_of(&entry), file.record_of(&entry, true)));
            let found = read.find(|(entry, ..)| file.is_unchanged(entry));
            let mut new = Counts::default();
            if touches {
                let reused_pages = found.as_ref().map_or(0, |(entry, ..)| file.touch(entry, stamp, Use::Get));
                new = Counts { hits: found.is_some().into(), all: 1, reused_pages };
            }
            if !file.is_ram {
                std::mem::take(&mut new).share(file);
            }
            (found, new)
        };
        let (found, new) = file.read_index(find).await?;
        {
            let Counts { hits, all, reused_pages } = &mut *counts.lock();
            (*hits, *all, *reused_pages) = (*hits + new.hits, *all + new.all, *reused_pages + new.reused_pages);
        }
        let (entry, pages, record) = found.ok_or_else(missing)?;
        let pages = pages.map_err(|_| Status::Corrupt.error("the list of its pages is damaged"));
        let (pages, mut record) = match pages.and_then(|pages| Ok((pages, record?))) {
            Ok(found) => found,
            Err(error) => return self.discard(entry).await.and(Err(error)),
        };
        let (stored, crc) =
            (cache.source(file, self.clone(), &pages, entry.record.size), record.crc.unwrap_or_default());
        let encoded = record.encoding.map(|encoding| (stored.clone(), encoding.stored.value));
        record.crc.take_if(|_| !cache.checks.verify);
        // From a disk, the bytes that are summed are a copy.
        let is_intact = record.layers.as_ref().filter(|_| file.is_ram).map(|_| {
            let file = file.clone();
            Box::new(move || file.is_unchanged(&entry)) as IsIntact
        });
        // RAM is decoded in any order, with no sum of its stored bytes. A disk is best read from front to back.
        let (source, sink, crc): (Arc<dyn Source>, _, _) = match &encoded {
            Some(_) if file.is_ram && !item.data.takes_encoded() => {
                (Arc::new(codec::Decoded::new(stored, &record)), item.data.accept(&record.decoded(), is_intact)?, crc)
            }
            _ => (stored, codec::accept(&*item.data, &record, is_intact)?, encoded.as_ref().map_or(crc, |it| it.1)),
        };
        Ok((Found { entry, source, sink, crc, encoded }, record))
    }

    async fn copy_whole(self: &Arc<Self>, item: &Wanted, hash: Option<KeyHash>) -> Result<Record> {
        let Self { cache, file, job, .. } = &**self;
        if let Some(turn) = item.data.before_read() {
            turn.await?;
        }
        for _ in 0..ATTEMPTS {
            let (found, record) = self.find(item, hash).await?;
            let crcs = cache.copy(file, &found.source, &found.sink, PART, cache.checks.verify, job).await;
            if self.conclude(&found, crcs.map(|crcs| crcs.into_iter().fold(Crc::default(), Crc::then))).await? {
                return Ok(record);
            }
            // A copy that the decoder has cut short may have left writes under way.
            if found.encoded.is_some() {
                drop(found);
                item.data.settled().await;
            }
        }
        Err(Status::Conflict.error("it kept changing while it was being read"))
    }

    /// Gives the chunk's result, if these layers decide it.
    async fn copy_layers(&self, chunk: &Layered, layering: Layering, band: Range<usize>) -> Option<Result<Record>> {
        let Layered { found, progress, .. } = chunk;
        let slice_len = layering.slice_len(progress.lock().as_ref()?.0.size).expect("its destination has accepted it");
        let mut failure = None;
        for plane in 0..layering.planes {
            let first = plane * layering.layers + band.start;
            let range = first as u64 * slice_len..(first + band.len()) as u64 * slice_len;
            match pipe_parts(&*found.source, &*found.sink, range, slice_len, true).await {
                Ok(crcs) => progress.lock().as_mut()?.1[first..][..band.len()].copy_from_slice(&crcs),
                Err(error) => {
                    failure = Some(error);
                    break;
                }
            }
        }
        let (record, slices, _) = progress.lock().take_if(|(.., left)| {
            *left -= band.len();
            *left == 0 || failure.is_some()
        })?;
        let changed = || Status::Conflict.error("it was evicted or replaced while it was being read");
        let is_whole = self.conclude(found, failure.map_or_else(|| Ok(layering.sum_up(&slices).0), Err)).await;
        Some(is_whole.and_then(|is_whole| is_whole.then_some(record).ok_or_else(changed)))
    }

    /// Checks a copy whose bytes had this checksum. False if the chunk was evicted or replaced meanwhile.
    async fn conclude(&self, found: &Found, copied: Result<Crc>) -> Result<bool> {
        let (checks, entry) = (&self.cache.checks, found.entry);
        let (sum, expected, verdict) = match (copied, &found.encoded) {
            (Ok(crc), _) => (Some(crc).filter(|_| checks.verify), found.crc, Ok(())),
            // The decoder may have met damage, or another chunk's bytes. The destination has its own reasons too.
            (Err(error), Some((stored, crc))) if error.status == Status::Corrupt => {
                (Some(LayerSums::of(&**stored, None).await?.0), *crc, Err(error))
            }
            (Err(error), _) => return Err(error),
        };
        if !self.file.read_index(move |file| file.is_unchanged(&entry)).await? {
            return Ok(false);
        }
        if let Some(Err(error)) = sum.map(|sum| sum.check(expected)) {
            return self.discard(entry).await.and(Err(error));
        }
        verdict.and_then(|()| checks.count(checks.verify)).map(|()| true)
    }

    async fn discard(&self, entry: Entry) -> Result<()> {
        let unlink = move |file: &CacheFile| {
            file.unlink(&entry);
            (vec![entry], ())
        };
        self.cache.remove(&self.file, unlink).await
    }
}
