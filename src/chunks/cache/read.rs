//! A get holds no lock: it copies, and then checks that the entry is still the one that it found, and that the bytes fit
//! their checksum.

use std::ops::Range;
use std::sync::Arc;

use futures_util::FutureExt;
use futures_util::future::join_all;
use parking_lot::Mutex;

use super::file::CacheFile;
use super::format::GETS;
use super::index::{Entry, KeyHash, Runs, Stamps, Step, Use};
use super::{Cache, PART, missing};
use crate::chunks::{Answer, Batch, Destination, IsIntact, Item, Record, Reporter, before_reads, codec, in_groups};
use crate::memory::{Crc, FRAME, LayerSums, Layering, Sink, Source, pipe_parts};
use crate::runtime::units::MIB;
use crate::runtime::{Error, Job, Result, Status};

/// How often a get starts again because a put has replaced its chunk.
pub const ATTEMPTS: usize = 3;
/// What each of two or more tasks keeps on its way to a GPU, whose bus would be idle during each wait.
const DEVICE_STEP: u64 = 4 * MIB;

type Wanted = Item<Arc<dyn Destination>>;
/// Items that are copied together, each with its key's hash if that has been worked out.
type Group = Vec<(Wanted, Option<KeyHash>)>;

/// What the items of a group share. Each group has its own, so that no two threads count on one cache line.
struct Get {
    cache: Arc<Cache>,
    file: Arc<CacheFile>,
    stamps: Stamps,
    job: Job,
}

/// What the index has of a chunk.
type Located = (Entry, Step<Runs>, Result<Record>);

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

/// What a copy has shown, if its chunk turns out to be unchanged.
enum Finding {
    Sound,
    Damaged(Error),
    /// The destination's own reason.
    Refused(Error),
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
            Arc::new(Get { cache, file, stamps, job })
        };
        // Layer 0 of every chunk, then layer 1, and so on, so that an engine can start at once.
        if let Some(layering) = items.first().and_then(|item| item.data.layering()).filter(|_| is_ram) {
            let (get, layer_bytes) = (new(), (items[0].data.room() / layering.layers as u64).max(1));
            let (step, widest) = match items[0].data.is_on_device() {
                true => (DEVICE_STEP * layering.planes as u64, 1),
                false => (FRAME, (FRAME / layer_bytes).max(1) as usize),
            };
            let chunks = get.find_all(items, layering, &reporter).await?;
            // A visit is one band of one chunk, and a step is enough visits in a row.
            let (bands, mut steps, mut next) = (bands(layering.layers, widest), Vec::new(), 0);
            while next < bands.len() * chunks.len() {
                let visits = step.div_ceil(layer_bytes * bands[next / chunks.len()].len() as u64) as usize;
                next = steps.push_mut(next..(next + visits).min(bands.len() * chunks.len())).end;
            }
            let shared = Arc::new((get, chunks, bands));
            let copy = move |visits: Range<usize>| {
                let shared = shared.clone();
                async move {
                    let (get, chunks, bands) = &*shared;
                    let copy = |visit| {
                        let (chunk, band): (&Layered, _) =
                            (&chunks[visit % chunks.len()], &bands[visit / chunks.len()]);
                        let copied = get.copy_layers(chunk, layering, Range::clone(band));
                        copied.map(|result| Some(get.answer(&chunk.item, result?)))
                    };
                    join_all(visits.map(copy)).await.into_iter().flatten().collect()
                }
            };
            return reporter.share_out(tasks, steps.into_iter(), copy).await;
        }
        if is_tier && items.len() > 1 {
            (items, hashes) = new().report_misses(items, &reporter).await?;
        }
        let items: Group = items.into_iter().zip(hashes.into_iter().map(Some).chain(std::iter::repeat(None))).collect();
        // A group's chunks share their trips to a disk's index, which cost as much as reading a small one.
        let (count, groups) = (items.len().max(1), in_groups(items, FRAME, |(item, _)| item.data.likely_size()));
        let tasks = if is_ram { tasks } else { (tasks * groups.len() / count).max(4) };
        reporter.share_out(tasks, groups.into_iter(), move |group| new().copy_group(group)).await
    }
}

/// The layers that are copied together. Each visit to a chunk has a price, so after the first layers, which an engine is
/// waiting for, the bands of small ones double.
fn bands(layers: usize, widest: usize) -> Vec<Range<usize>> {
    let next = move |last: &Range<usize>| Some(last.end..layers.min(last.end + last.end.min(widest)));
    std::iter::successors(Some(0..1), next).take_while(|band| !band.is_empty()).collect()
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

    async fn locate(&self, items: &Group, ends_at_a_miss: bool) -> Result<Vec<Option<Located>>> {
        let hash_of = |item: &Wanted| KeyHash::of(item.key.as_bytes());
        let wanted: Vec<_> =
            items.iter().map(|(item, hash)| (hash.unwrap_or_else(|| hash_of(item)), item.index)).collect();
        let (stamps, ttl, touches) = (self.stamps, self.cache.ttl, self.cache.touches);
        let locate = move |file: &Arc<CacheFile>| {
            let (mut all, mut reused) = (Vec::with_capacity(wanted.len()), 0);
            for (hash, index) in wanted {
                let attempts = std::iter::repeat_with(|| file.find(hash, ttl)).take(ATTEMPTS).map_while(|entry| entry);
                let mut read = attempts.map(|entry| (entry, file.runs_of(&entry), file.record_of(&entry, true)));
                match all.push_mut(read.find(|(entry, ..)| file.is_unchanged(entry))) {
                    Some((entry, ..)) if touches => reused += file.touch(entry, stamps.of(index), Use::Get),
                    None if ends_at_a_miss => break,
                    _ => {}
                }
            }
            if touches {
                file.count_reads(GETS, all.iter().flatten().count(), all.len());
                file.count_reuses(reused);
            }
            all
        };
        self.file.read_index(locate).await
    }

    async fn find_all(
        self: &Arc<Self>,
        items: Vec<Wanted>,
        layering: Layering,
        reporter: &Reporter,
    ) -> Result<Vec<Layered>> {
        // A restore ends at the first chunk that the last store lacks.
        let (mut chunks, mut failures, is_last) = (Vec::new(), Vec::new(), !self.cache.attachment.is_tier);
        let items = items.into_iter().map(|item| (item, None)).collect();
        let located = self.locate(&items, is_last).await?;
        for ((item, _), located) in items.into_iter().zip(located) {
            match self.open(&item, located).await {
                Ok((found, record)) => {
                    let slices = vec![Crc::default(); layering.planes * layering.layers];
                    chunks.push(Layered { item, found, progress: Mutex::new(Some((record, slices, layering.layers))) });
                }
                Err(error) => failures.push(self.answer(&item, Err(error))),
            }
            if !failures.is_empty() && is_last {
                break;
            }
        }
        reporter.report(failures);
        Ok(chunks)
    }

    async fn open(self: &Arc<Self>, item: &Wanted, located: Option<Located>) -> Result<(Found, Record)> {
        let (Self { cache, file, .. }, (entry, pages, record)) = (&**self, located.ok_or_else(missing)?);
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

    async fn copy_group(self: Arc<Self>, mut left: Group) -> Vec<Answer> {
        left.retain(|(item, _)| !self.job.is_past_cutoff(item.index));
        let ended = before_reads(left.iter().map(|(item, _)| (item.index, &*item.data))).await;
        let (mut answers, mut failure) = (Vec::with_capacity(left.len()), None);
        left.retain(|(item, _)| {
            ended.get(&item.index).map(|error| answers.push(self.answer(item, Err(error.clone())))).is_none()
        });
        for _ in 0..ATTEMPTS {
            if !left.is_empty() && failure.is_none() {
                failure = self.attempt(&mut left, &mut answers).await.err();
            }
        }
        let error =
            || failure.clone().unwrap_or_else(|| Status::Conflict.error("it kept changing while it was being read"));
        answers.extend(left.iter().map(|(item, _)| self.answer(item, Err(error()))));
        answers
    }

    /// Answers the items, and leaves those whose chunks were evicted or replaced meanwhile.
    async fn attempt(self: &Arc<Self>, left: &mut Group, answers: &mut Vec<Answer>) -> Result<()> {
        let Self { cache, file, job, .. } = &**self;
        let located = self.locate(left, false).await?;
        let copies = left.iter().zip(located).map(|((item, _), located)| async move {
            let (found, record) = self.open(item, located).await?;
            let crcs = cache.copy(file, &found.source, &found.sink, PART, cache.checks.verify, job).await;
            let finding = self.judge(&found, crcs.map(|crcs| crcs.into_iter().fold(Crc::default(), Crc::then))).await?;
            Ok((found.entry, record, finding))
        });
        let copied: Vec<Result<_>> = join_all(copies).await;
        let entries: Vec<_> = copied.iter().map(|copy| Some(copy.as_ref().ok()?.0)).collect();
        let check = move |file: &Arc<CacheFile>| {
            entries.iter().map(|entry| entry.is_some_and(|entry| !file.is_unchanged(&entry))).collect::<Vec<_>>()
        };
        // Misses need no second trip to a disk's index.
        let have_changed = if copied.iter().any(Result::is_ok) { file.read_index(check).await? } else { check(file) };
        for (((item, hash), copy), has_changed) in std::mem::take(left).into_iter().zip(copied).zip(have_changed) {
            match copy {
                Ok((_, record, _)) if has_changed => {
                    // A copy that the decoder has cut short may have left writes under way.
                    if record.encoding.is_some() {
                        item.data.settled().await;
                    }
                    left.push((item, hash));
                }
                Ok((entry, record, finding)) => {
                    answers.push(self.answer(&item, self.conclude(entry, finding).await.map(|()| record)))
                }
                Err(error) => answers.push(self.answer(&item, Err(error))),
            }
        }
        Ok(())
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
        Some(match self.judge(found, failure.map_or_else(|| Ok(layering.sum_up(&slices).0), Err)).await {
            Ok(finding) if self.file.is_unchanged(&found.entry) => {
                self.conclude(found.entry, finding).await.map(|()| record)
            }
            Ok(_) => Err(Status::Conflict.error("it was evicted or replaced while it was being read")),
            Err(error) => Err(error),
        })
    }

    /// Judges a copy whose bytes had this checksum.
    async fn judge(&self, found: &Found, copied: Result<Crc>) -> Result<Finding> {
        let (checked, otherwise) = match (copied, &found.encoded) {
            (Ok(crc), _) => (if self.cache.checks.verify { crc.check(found.crc) } else { Ok(()) }, Finding::Sound),
            // The decoder may have met damage, or another chunk's bytes. The destination has its own reasons too.
            (Err(error), Some((stored, crc))) if error.status == Status::Corrupt => {
                (Box::pin(LayerSums::of(&**stored, None)).await?.0.check(*crc), Finding::Refused(error))
            }
            (Err(error), _) => return Err(error),
        };
        Ok(checked.map_or_else(Finding::Damaged, |()| otherwise))
    }

    /// For a chunk that has not changed.
    async fn conclude(&self, entry: Entry, finding: Finding) -> Result<()> {
        match finding {
            Finding::Sound => self.cache.checks.count(self.cache.checks.verify),
            Finding::Damaged(error) => self.discard(entry).await.and(Err(error)),
            Finding::Refused(error) => Err(error),
        }
    }

    async fn discard(&self, entry: Entry) -> Result<()> {
        let unlink = move |file: &CacheFile| {
            file.unlink(&entry);
            (vec![entry], ())
        };
        Box::pin(self.cache.remove(&self.file, unlink)).await
    }
}
