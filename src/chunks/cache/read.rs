//! A get holds no lock: it copies, and then checks that the entry is still the one that it found, and that the bytes fit
//! their checksum.

use std::sync::Arc;

use parking_lot::Mutex;

use super::file::CacheFile;
use super::format::GETS;
use super::index::{Entry, KeyHash};
use super::{Cache, PART, Stamps, missing};
use crate::chunks::{Answer, Batch, Destination, IsIntact, Item, Record, Reporter};
use crate::memory::{Crc, Layering, Sink, Source, pipe};
use crate::runtime::{Job, Result, Status};

/// How often a get starts again because a put has replaced its chunk.
const ATTEMPTS: usize = 3;

type Wanted = Item<Arc<dyn Destination>>;

/// What the items of one batch share.
struct Get {
    cache: Arc<Cache>,
    file: Arc<CacheFile>,
    stamps: Stamps,
    job: Job,
}

/// A chunk that is ready to be copied.
struct Found {
    entry: Entry,
    source: Arc<dyn Source>,
    sink: Arc<dyn Sink>,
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
            (self.tasks(&file), self.stamps(&file, batch.request).await?, batch);
        let get = Arc::new(Get { cache: self, file, stamps, job });
        // Layer 0 of every chunk, then layer 1, and so on, so that an engine can start at once.
        if let Some(layering) = items.first().and_then(|item| item.data.layering()).filter(|_| get.file.is_ram) {
            let bytes = items[0].data.room() as usize / layering.layers;
            let chunks = get.find_all(items, layering, &reporter).await;
            let (steps, shared) = (0..chunks.len() * layering.layers, Arc::new((get, chunks)));
            let copy = move |step: usize| {
                let shared = shared.clone();
                async move {
                    let (get, chunks) = &*shared;
                    let chunk = &chunks[step % chunks.len()];
                    Some(get.answer(&chunk.item, get.copy_layer(chunk, layering, step / chunks.len()).await?))
                }
            };
            return reporter.share_out(tasks, (steps, bytes), copy).await;
        }
        if get.cache.attachment.is_tier && items.len() > 1 {
            items = get.report_misses(items, &reporter).await?;
        }
        let copy = move |item: Wanted| {
            let get = get.clone();
            async move {
                (!get.job.is_past_cutoff(item.index)).then_some(())?;
                Some(get.answer(&item, get.copy_whole(&item).await))
            }
        };
        reporter.share_out(tasks, (items.into_iter(), 0), copy).await
    }
}

impl Get {
    fn answer(&self, item: &Wanted, result: Result<Record>) -> Answer {
        (item.index, self.cache.named("get", &item.key, result))
    }

    /// Together, and before any copy, so that the stores behind a tier are asked meanwhile. Gives the hits.
    async fn report_misses(&self, items: Vec<Wanted>, reporter: &Reporter) -> Result<Vec<Wanted>> {
        let (ttl, touches, stamps) = (self.cache.ttl, self.cache.touches, self.stamps);
        let wanted: Vec<_> =
            items.iter().map(|item| (KeyHash::of(item.key.as_bytes()), stamps.of(item.index))).collect();
        let look_up = move |file: &Arc<CacheFile>| {
            // The hits are touched now, or the fills of the misses might evict them.
            let is_hit =
                |(hash, stamp)| file.find(hash, ttl).map(|entry| touches.then(|| file.touch(&entry, stamp))).is_some();
            let found: Vec<_> = wanted.into_iter().map(is_hit).collect();
            file.count_reads(GETS, 0, found.iter().filter(|is_hit| touches && !**is_hit).count());
            found
        };
        let mut found = self.file.read_index(look_up).await?.into_iter();
        let (hits, misses): (Vec<_>, Vec<_>) = items.into_iter().partition(|_| found.next() == Some(true));
        reporter.report(misses.iter().map(|item| self.answer(item, Err(missing()))));
        Ok(hits)
    }

    async fn find_all(&self, items: Vec<Wanted>, layering: Layering, reporter: &Reporter) -> Vec<Layered> {
        let (mut chunks, mut failures) = (Vec::new(), Vec::new());
        for item in items {
            match self.find(&item).await {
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

    async fn find(&self, item: &Wanted) -> Result<(Found, Record)> {
        let Self { cache, file, stamps, .. } = self;
        let (hash, stamp, ttl, touches) =
            (KeyHash::of(item.key.as_bytes()), stamps.of(item.index), cache.ttl, cache.touches);
        let find = move |file: &Arc<CacheFile>| {
            let attempts = std::iter::repeat_with(|| file.find(hash, ttl)).take(ATTEMPTS).map_while(|entry| entry);
            let mut read = attempts.map(|entry| (entry, file.runs_of(&entry), file.layers_of(&entry)));
            let found = read.find(|(entry, ..)| file.is_unchanged(entry));
            if touches {
                found.iter().for_each(|(entry, ..)| file.touch(entry, stamp));
                file.count_reads(GETS, found.is_some().into(), 1);
            }
            found
        };
        let (entry, pages, layers) = file.read_index(find).await?.ok_or_else(missing)?;
        let Ok(pages) = pages else {
            self.discard(entry).await?;
            return Err(Status::Corrupt.error("the list of its pages is damaged"));
        };
        let crc = cache.checks.verify.then_some(entry.record.crc);
        let record = Record::from_stored(entry.record.size, crc, layers.as_deref());
        // From a disk, the bytes that are summed are a copy.
        let is_intact = record.layers.as_ref().filter(|_| file.is_ram).map(|_| {
            let file = file.clone();
            Box::new(move || file.is_unchanged(&entry)) as IsIntact
        });
        let (sink, source) =
            (item.data.accept(&record, is_intact)?, cache.source(file, file.clone(), &pages, record.size));
        Ok((Found { entry, source, sink }, record))
    }

    async fn copy_whole(&self, item: &Wanted) -> Result<Record> {
        let Self { cache, file, job, .. } = self;
        if let Some(turn) = item.data.before_read() {
            turn.await?;
        }
        for _ in 0..ATTEMPTS {
            let (found, record) = self.find(item).await?;
            let crcs = cache.copy(file, &found.source, &found.sink, PART, cache.checks.verify, job).await?;
            if self.conclude(&found, crcs.into_iter().fold(Crc::default(), Crc::then)).await? {
                return Ok(record);
            }
        }
        Err(Status::Conflict.error("it kept changing while it was being read"))
    }

    /// Gives the chunk's result, if this layer decides it.
    async fn copy_layer(&self, chunk: &Layered, layering: Layering, layer: usize) -> Option<Result<Record>> {
        let Layered { found, progress, .. } = chunk;
        let slice_len = layering.slice_len(progress.lock().as_ref()?.0.size).expect("its destination has accepted it");
        for plane in 0..layering.planes {
            match pipe(&*found.source, &*found.sink, layering.slice(slice_len, plane, layer), true).await {
                Ok(crc) => progress.lock().as_mut()?.1[plane * layering.layers + layer] = crc,
                Err(error) => return progress.lock().take().map(|_| Err(error)),
            }
        }
        let (record, slices, _) = progress.lock().take_if(|(.., left)| {
            *left -= 1;
            *left == 0
        })?;
        let changed = || Status::Conflict.error("it was evicted or replaced while it was being read");
        let is_whole = self.conclude(found, layering.sum_up(&slices).0).await;
        Some(is_whole.and_then(|is_whole| is_whole.then_some(record).ok_or_else(changed)))
    }

    /// Checks a copy whose bytes had this checksum. False if the chunk was evicted or replaced meanwhile.
    async fn conclude(&self, Found { entry, .. }: &Found, crc: Crc) -> Result<bool> {
        let (checks, entry) = (&self.cache.checks, *entry);
        if !self.file.read_index(move |file| file.is_unchanged(&entry)).await? {
            return Ok(false);
        }
        if let (true, Err(error)) = (checks.verify, crc.check(entry.record.crc)) {
            return self.discard(entry).await.and(Err(error));
        }
        checks.count(checks.verify).map(|()| true)
    }

    async fn discard(&self, entry: Entry) -> Result<()> {
        let unlink = move |file: &CacheFile| {
            file.unlink(&entry);
            (vec![entry], ())
        };
        self.cache.remove(&self.file, unlink).await
    }
}
