//! `cache:///dir`: a bounded cache in a folder, which the processes of a machine share with no daemon.
//!
//! A put reserves pages, copies, and then publishes, and holds the lock only for the first step and the last.

mod attachment;
mod claims;
mod creation;
mod direct_io;
mod file;
mod folder;
mod format;
mod index;
mod index_file;
mod key_lock;
mod migration;
mod ram;
mod read;
mod upload;

use std::num::NonZeroUsize;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use futures_util::TryStreamExt;
use lru::LruCache;
use parking_lot::Mutex;

use self::attachment::Attachment;
use self::claims::Waiting;
use self::direct_io::{DEPTH, DirectIo, DiskChunk, Extent, SEGMENT};
use self::file::{CacheFile, Lane};
use self::folder::Folder;
#[cfg(test)]
pub use self::format::region_starts;
use self::format::{GETS, LOOKUPS, PAGE, Region};
pub use self::index::Pin;
use self::index::{Entry, IndexWriter, KeyHash, Publication, Published, Reservation, Run, STAMPS_PER_REQUEST};
pub use self::upload::KeyHold;
use super::{Batch, Checks, ChunkStore, Claim, Destination, Item, Lookup, Medium, PutMode, Record, Results};
use crate::disk::Disk;
use crate::memory::{self, Buffer, Crc, DataPath, LayerSums, Sink, Source, Spans, pieces};
use crate::runtime::codes::FERRY_MEMORY_HOST;
use crate::runtime::units::{MIB, format_size};
use crate::runtime::{Error, Job, Options, PrioritySemaphore, Result, Scope, Status, in_parallel};
use crate::store::{Facts, List, Meta, Page};

/// A larger chunk is copied by several tasks.
const PART: u64 = 8 * MIB;
/// Segments that a disk is given at once.
const DISK_QUEUE: u64 = 32;
const REMEMBERED_REQUESTS: NonZeroUsize = NonZeroUsize::new(1024).unwrap();

pub struct Cache {
    scope: Arc<Scope>,
    attachment: Arc<Attachment>,
    medium: Medium,
    waiting: Waiting,
    io: Arc<DirectIo>,
    disk_queue: Arc<PrioritySemaphore>,
    path: DataPath,
    ttl: Option<Duration>,
    checks: Checks,
    /// Whether reads count as uses, and in the hit rate.
    touches: bool,
    /// What `facts` gives, as of the last ping.
    facts: Mutex<Facts>,
    /// By file and request, since a request that passes through tiers comes here in several batches.
    stamps: Mutex<LruCache<(u64, u64), Stamps>>,
}

/// When a request's items count as used: the first one last, so that a prompt's tail is evicted before its head.
#[derive(Clone, Copy)]
struct Stamps(u64);

impl Stamps {
    fn of(self, index: usize) -> u64 {
        self.0.saturating_sub((index as u64).min(STAMPS_PER_REQUEST - 1))
    }
}

impl Cache {
    /// `path` is all that follows `cache://`.
    pub fn open(scope: &Arc<Scope>, path: &str, tier: Option<&str>, options: &mut Options) -> Result<Self> {
        let path = path.trim_end_matches('/');
        if !path.starts_with('/') {
            return Err(Error::invalid(
                "a cache URL has three slashes and a folder's path, as in cache:///dev/shm/ferry",
            ));
        }
        let (runtime, disk) = (scope.runtime(), Disk::of(scope.runtime(), path)?);
        let lane = Lane { disk: disk.clone(), tokio: runtime.tokio().clone() };
        let folder = Folder::new(path, scope.default_timeout(), lane, options)?;
        let (ttl, checks) = (options.limit("ttl", None)?, Checks::new(scope, options)?);
        let touches = options.flag("touch", true)?;
        // A mistyped option must not leave gigabytes behind.
        options.finish()?;
        let attachment = Attachment::open(scope, format!("cache://{path}"), folder, tier)?;
        Ok(Self {
            scope: scope.clone(),
            medium: if attachment.current().is_some_and(|file| file.is_ram) {
                Medium::RamCache
            } else {
                Medium::DiskCache
            },
            attachment,
            waiting: Waiting::new(runtime),
            io: DirectIo::new(disk),
            disk_queue: PrioritySemaphore::new(DISK_QUEUE, &runtime.metrics, "disk"),
            path: DataPath::of(runtime),
            ttl,
            checks,
            touches,
            facts: Mutex::default(),
            stamps: Mutex::new(LruCache::new(REMEMBERED_REQUESTS)),
        })
    }

    async fn stamps(&self, file: &Arc<CacheFile>, request: u64) -> Result<Stamps> {
        if let Some(known) = self.stamps.lock().get(&(file.owner, request)) {
            return Ok(*known);
        }
        let new = file.read_index(|file| file.next_stamp()).await?;
        Ok(*self.stamps.lock().get_or_insert((file.owner, request), || Stamps(new)))
    }

    /// Copying RAM takes every I/O thread, and some more tasks to keep a GPU busy.
    fn tasks(&self, file: &CacheFile) -> usize {
        if file.is_ram { 2 * self.scope.runtime().tokio().metrics().num_workers() } else { DISK_QUEUE as usize }
    }

    fn named<T>(&self, operation: &str, key: &str, result: Result<T>) -> Result<T> {
        result.map_err(|error| error.context(format_args!("{operation} {}/{key}", self.attachment.url)))
    }

    async fn file(&self) -> Result<Arc<CacheFile>> {
        self.attachment.file().await.map_err(|error| error.context(&self.attachment.url))
    }

    fn check_size(file: &CacheFile, size: u64) -> Result<()> {
        let room = file.layout.arena_bytes();
        if size <= room {
            return Ok(());
        }
        Err(Error::invalid(format!(
            "it has {size} bytes, more than the whole cache (option max_bytes is {})",
            format_size(room)
        )))
    }

    /// The first `size` bytes of `runs`, if they are in RAM. `keeper` must hold the file.
    fn in_ram(&self, file: &CacheFile, keeper: Arc<dyn Send + Sync>, runs: &[Run], size: u64) -> Option<Arc<Buffer>> {
        let (mut spans, arena) = (Spans::default(), file.mapping.as_ref()?.address + file.header.arena_start);
        for run in runs {
            let len = (u64::from(run.len) * PAGE).min(size - spans.size());
            // SAFETY: the pages are in the arena, which stays mapped while the buffer has `keeper`.
            unsafe { spans.push(arena + u64::from(run.first) * PAGE, len, FERRY_MEMORY_HOST) }
                .expect("the arena is in range");
        }
        Some(Arc::new(Buffer::kept_by(keeper, spans, self.path)))
    }

    fn on_disk(&self, file: &Arc<CacheFile>, runs: &[Run], size: u64) -> DiskChunk {
        let (io, extents) = (self.io.clone(), Extent::all(file, runs));
        DiskChunk { io, file: file.clone(), extents, size, _reservation: None, backlog: None }
    }

    fn source(&self, file: &Arc<CacheFile>, keeper: Arc<dyn Send + Sync>, runs: &[Run], size: u64) -> Arc<dyn Source> {
        match self.in_ram(file, keeper, runs, size) {
            Some(buffer) => buffer,
            None => Arc::new(self.on_disk(file, runs, size)),
        }
    }

    fn sink(&self, reservation: &Arc<Reservation>, runs: &[Run], size: u64, must_not_wait: bool) -> Arc<dyn Sink> {
        let (file, backlog) = (&reservation.file, must_not_wait.then(|| self.scope.runtime().memory.clone()));
        match self.in_ram(file, reservation.clone(), runs, size) {
            Some(buffer) => buffer,
            None => Arc::new(DiskChunk {
                _reservation: Some(reservation.clone()),
                backlog,
                ..self.on_disk(file, runs, size)
            }),
        }
    }

    /// Gives the checksum of each part, if `is_summed`.
    async fn copy(
        &self,
        file: &CacheFile,
        source: &Arc<dyn Source>,
        sink: &Arc<dyn Sink>,
        part_size: u64,
        is_summed: bool,
        job: &Job,
    ) -> Result<Vec<Crc>> {
        let (parts, priority) = (pieces(0..source.size(), part_size), job.priority());
        let mut crcs = vec![Crc::default(); parts.len()];
        let work = parts.enumerate().map(|(index, part)| {
            let (source, sink, queue) = (source.clone(), sink.clone(), (!file.is_ram).then(|| self.disk_queue.clone()));
            async move {
                let segments = (part.end - part.start).div_ceil(SEGMENT).min(DEPTH as u64);
                let _turn = match &queue {
                    Some(queue) => Some(queue.acquire(priority, segments).await),
                    None => None,
                };
                Ok((index, memory::pipe(&*source, &*sink, part, is_summed).await?))
            }
        });
        in_parallel(self.tasks(file), work, |(index, crc)| crcs[index] = crc).await?;
        Ok(crcs)
    }

    async fn put_one(
        &self,
        file: &Arc<CacheFile>,
        item: &Item<Arc<dyn Source>>,
        PutMode { create_only, layering, pin_within, .. }: PutMode,
        stamp: u64,
        job: &Job,
    ) -> Result<Record> {
        let (key, hash, size, ttl) = (item.key.clone(), KeyHash::of(item.key.as_bytes()), item.data.size(), self.ttl);
        Self::check_size(file, size)?;
        let exists =
            move |file: &Arc<CacheFile>| file.find(hash, ttl).inspect(|entry| file.touch(entry, stamp)).is_some();
        if create_only && file.read_index(exists).await? {
            return Err(overtaken());
        }
        let reserve = move |writer: &mut IndexWriter| match pin_within {
            Some(limit) if !writer.can_pin(size, limit) => Ok(None),
            _ => writer.reserve(&key, hash, size).map(Some),
        };
        let (reservation, pages) = self.attachment.change_index(file, reserve).await?.ok_or_else(too_many_pins)?;
        let reservation = Arc::new(reservation);
        let (sink, slice_len) =
            (self.sink(&reservation, &pages, size, false), layering.and_then(|layering| layering.slice_len(size)));
        let crcs = self.copy(file, &item.data, &sink, slice_len.unwrap_or(PART), true, job).await?;
        let (crc, layers) = match layering.filter(|_| slice_len.is_some()).map(|layering| layering.sum_up(&crcs)) {
            Some((whole, layers)) => (whole, Some(layers)),
            None => (crcs.into_iter().fold(Crc::default(), Crc::then), None),
        };
        let (layers, is_held) = (layers_text(layers.as_ref()), file.is_held(hash));
        // A holder may be past the last store already, and would still replace this pin. So the put writes through.
        let pin_within = pin_within.map(|limit| if file.is_held_by_any_handle(hash) { 0 } else { limit });
        let how = Publication { crc: crc.value, layers, stamp, create_only, ttl, pin_within, is_held };
        let pin = self.publish(reservation, how).await?;
        Ok(Record { pin: pin.map(Arc::new), ..Record::of_size(size) })
    }

    async fn publish(&self, reservation: Arc<Reservation>, how: Publication) -> Result<Option<Pin>> {
        let file = reservation.file.clone();
        match self.attachment.change_index(&file, move |writer| writer.publish(&reservation, &how)).await? {
            Published::Yes(pin) => Ok(pin),
            Published::TooManyPins => Err(too_many_pins()),
            Published::Overtaken => Err(overtaken()),
            Published::Lost => Err(Status::Corrupt.error("the index was damaged while it was being written")),
        }
    }

    /// Frees the entries that `unlink` gives, or leaves that to the next put if the lock is not free.
    async fn remove<T: Send + 'static>(
        &self,
        file: &Arc<CacheFile>,
        unlink: impl FnOnce(&CacheFile) -> (Vec<Entry>, T) + Send + 'static,
    ) -> Result<T> {
        let attachment = self.attachment.clone();
        let remove = move |file: &Arc<CacheFile>| {
            let ((entries, result), mut is_locked) = (unlink(file), false);
            for entry in entries.iter().filter(|entry| entry.is_ready()) {
                is_locked = is_locked || attachment.try_change(file, |writer| writer.release(entry)).is_err();
                if is_locked {
                    file.free_later(entry);
                }
            }
            result
        };
        file.read_index(remove).await
    }
}

fn layers_text(layers: Option<&LayerSums>) -> String {
    layers.and_then(LayerSums::stored).unwrap_or_default()
}

fn too_many_pins() -> Error {
    Status::Conflict.error("too many of its chunks await upload (option max_backlog)")
}

fn missing() -> Error {
    Status::NotFound.error("no such chunk")
}

fn overtaken() -> Error {
    Status::Conflict.error("it exists already")
}

#[async_trait]
impl ChunkStore for Cache {
    fn get(self: Arc<Self>, batch: Batch<Arc<dyn Destination>>) -> Results {
        batch.reporting(|batch, reporter| self.read(batch, reporter))
    }

    fn put(self: Arc<Self>, batch: Batch<Arc<dyn Source>>, mode: PutMode) -> Results {
        batch.reporting(move |batch, reporter| async move {
            let file = self.file().await?;
            let (tasks, stamps, shared) =
                (self.tasks(&file), self.stamps(&file, batch.request).await?, Arc::new((self, file, batch.job)));
            let put = move |item: Item<_>| {
                let shared = shared.clone();
                async move {
                    let (cache, file, job) = &*shared;
                    let result = cache.put_one(file, &item, mode, stamps.of(item.index), job).await;
                    Some((item.index, cache.named("put", &item.key, result)))
                }
            };
            reporter.share_out(tasks, (batch.items.into_iter(), 0), put).await
        })
    }

    fn exists(self: Arc<Self>, batch: Batch<()>, lookup: Lookup) -> Results {
        batch.reporting(move |batch, reporter| async move {
            let file = self.file().await?;
            let (stamps, ttl, touches, items) =
                (self.stamps(&file, batch.request).await?, self.ttl, self.touches, batch.items);
            let look_up = move |file: &Arc<CacheFile>| {
                let find = |item: Item<()>| {
                    let entry = file.find(KeyHash::of(item.key.as_bytes()), ttl);
                    entry.iter().filter(|_| touches).for_each(|entry| file.touch(entry, stamps.of(item.index)));
                    let layers = entry.filter(|_| lookup == Lookup::Layering).and_then(|entry| file.layers_of(&entry));
                    (entry.map(|entry| (entry.record.size, layers)), item)
                };
                let found: Vec<_> = items.into_iter().map(find).collect();
                if touches && lookup != Lookup::Touch {
                    file.count_reads(LOOKUPS, found.iter().filter(|(hit, _)| hit.is_some()).count(), found.len());
                }
                found
            };
            let found = file.read_index(look_up).await?;
            reporter.report(found.into_iter().map(|(hit, item)| {
                let record = hit.map(|(size, layers)| Record::from_stored(size, None, layers.as_deref()));
                (item.index, self.named("stat", &item.key, record.ok_or_else(missing)))
            }));
            Ok(())
        })
    }

    fn delete(self: Arc<Self>, batch: Batch<()>) -> Results {
        batch.reporting(|batch, reporter| async move {
            let hashes: Vec<_> = batch.items.iter().map(|item| KeyHash::of(item.key.as_bytes())).collect();
            let unlink = |file: &CacheFile| {
                let unlinked: Vec<_> =
                    hashes.into_iter().map(|hash| file.unlink_key(hash, file.is_held(hash))).collect();
                let are_gone: Vec<_> = unlinked.iter().map(Option::is_some).collect();
                (unlinked.into_iter().flatten().flatten().collect(), are_gone)
            };
            let are_gone = self.remove(&self.file().await?, unlink).await?;
            reporter.report(batch.items.iter().zip(are_gone).map(|(item, is_gone)| {
                let kept =
                    || Status::Busy.error("it awaits upload to the store behind this cache, and stays until then");
                (item.index, self.named("delete", &item.key, is_gone.then(Record::default).ok_or_else(kept)))
            }));
            Ok(())
        })
    }

    /// In the order of the entries' numbers. The token is the number to go on from.
    async fn list(&self, list: &List, _: &Job) -> Result<Page> {
        let first = list
            .token
            .as_deref()
            .map_or(Ok(0), str::parse)
            .map_err(|_| Error::invalid("the token is not from this cache"))?;
        let (file, list, ttl) = (self.file().await?, list.clone(), self.ttl);
        let scan = move || {
            let mut page = Page::default();
            for (key, entry @ Entry { id, record, .. }) in file.entries_from(first) {
                if page.entries.len() == list.limit {
                    page.next = Some(id.to_string());
                    break;
                }
                if key.starts_with(&list.prefix) && !file.has_expired(&entry, ttl) {
                    let (version, modified_ms) =
                        (format!("{:x}-{:08x}", record.created, record.crc), (record.created / 1_000_000) as i64);
                    page.entries.push((key, Some(Meta { size: record.size, version, modified_ms, ..Meta::default() })));
                }
            }
            file.index.check().map(|()| page)
        };
        self.io.disk.run(scan).await
    }

    /// Reads a byte, so that a disk which hangs gives no answer.
    async fn ping(&self) -> Result<()> {
        let file = self.file().await?;
        let read = |file: &Arc<CacheFile>| (file.words(Region::Header).read::<4>(GETS), file.pinned_totals());
        let (reads, [chunks, _, bytes]) = file.read_index(read).await?;
        let names =
            ["max_bytes", "get_hits", "get_misses", "lookup_hits", "lookup_misses", "backlog_chunks", "backlog_bytes"];
        let figures = [file.layout.arena_bytes()]
            .into_iter()
            .chain(reads)
            .chain([chunks, bytes])
            .map(|figure| figure.to_string());
        let medium = ("medium", if file.is_ram { "ram" } else { "disk" }.to_owned());
        *self.facts.lock() = [medium].into_iter().chain(names.into_iter().zip(figures)).collect();
        self.source(&file, file.clone(), &[Run { first: 0, len: 1 }], 1).read(0..1).try_next().await.map(drop)
    }

    fn facts(&self) -> Facts {
        self.facts.lock().clone()
    }

    fn identity(&self) -> String {
        self.attachment.url.clone()
    }

    fn medium(&self) -> Medium {
        self.medium
    }

    fn capacity(&self) -> Option<u64> {
        self.attachment.current().map(|file| file.layout.arena_bytes())
    }

    fn as_cache(self: Arc<Self>) -> Option<Arc<Cache>> {
        Some(self)
    }

    async fn claim(self: Arc<Self>, batch: &Batch<()>) -> Option<Result<Vec<Claim>>> {
        Some(self.claim_all(batch).await)
    }
}
