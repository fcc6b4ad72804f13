//! `cache:///dir`: a bounded cache in a folder, which the processes of a machine share with no daemon.

mod attachment;
mod claims;
mod creation;
mod direct_io;
mod file;
mod folder;
mod format;
mod index;
mod index_blocks;
mod index_file;
mod key_lock;
mod migration;
mod privacy;
mod put;
mod ram;
mod read;
mod reader;
mod removals;
mod text;
mod upload;
mod waiter;

use std::num::NonZeroUsize;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use futures_util::TryStreamExt;
use lru::LruCache;
use parking_lot::Mutex;

use self::attachment::Attachment;
use self::claims::OwnClaims;
use self::direct_io::{DEPTH, DirectIo, DiskChunk, Extent, SEGMENT};
use self::file::{CacheFile, Lane};
pub(super) use self::folder::ARENA_NAME;
use self::folder::Folder;
#[cfg(test)]
pub use self::format::region_starts;
use self::format::{GETS, PAGE, Region};
use self::index::{Entry, KeyHash, Reservation, Run, Stamps};
pub use self::index::{Event, Pin};
pub use self::reader::{Reader, SmallHit};
pub use self::removals::Watchlist;
pub use self::upload::KeyHold;
use self::waiter::Waiter;
use super::{Batch, Checks, ChunkStore, Claim, Content, Destination, Lookup, Medium, PutMode, Record, Results};
use crate::disk::Disk;
use crate::memory::{Buffer, DataPath, FRAME, PartSums, Sink, Source, Spans, pieces, pipe_parts};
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
    own_claims: Arc<OwnClaims>,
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

/// Keeps a cache's file mapped, and a put's or an upload's pages its own.
type Keeper = Arc<dyn Send + Sync>;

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
        let (ttl, checks) = (options.time_limit("ttl", None)?, Checks::new(scope, options)?);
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
            own_claims: runtime.attachment(OwnClaims::default),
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

    pub fn waiter(&self) -> Waiter {
        Waiter::new(&self.attachment)
    }

    /// All the pages of a cache in RAM.
    pub fn memory(&self) -> Option<Buffer> {
        self.arena_of(&self.attachment.current()?)
    }

    fn arena_of(&self, file: &Arc<CacheFile>) -> Option<Buffer> {
        let size = file.layout.arena_bytes();
        self.in_ram(file, file.clone(), &[Run { first: 0, len: (size / PAGE) as u32 }], size).map(Arc::unwrap_or_clone)
    }

    async fn stamps(&self, file: &Arc<CacheFile>, request: u64, job: &Job) -> Result<Stamps> {
        if let Some(known) = self.stamps.lock().get(&(file.owner, request)) {
            return Ok(*known);
        }
        let items = job.item_count();
        let new = file.read_index(move |file| file.stamps(items)).await?;
        Ok(*self.stamps.lock().get_or_insert((file.owner, request), || new))
    }

    /// Copying RAM takes every I/O thread, and some more tasks to keep a GPU busy.
    fn tasks(&self, file: &CacheFile) -> usize {
        if file.is_ram { 2 * self.scope.runtime().tokio().metrics().num_workers() } else { DISK_QUEUE as usize }
    }

    fn named<T>(&self, operation: &str, key: &str, result: Result<T>) -> Result<T> {
        result.map_err(|error| match error.status {
            // Nobody reads a tier's misses.
            Status::NotFound if self.attachment.is_tier => error,
            _ => error.context(format_args!("{operation} {}/{key}", self.attachment.url)),
        })
    }

    fn miss(&self, key: &str) -> Result<Record> {
        self.named("stat", key, Err(missing()))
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

    /// The first `size` bytes of `runs`, if they are in RAM.
    fn in_ram(&self, file: &CacheFile, keeper: Keeper, runs: &[Run], size: u64) -> Option<Arc<Buffer>> {
        let (mut spans, arena) = (Spans::default(), file.mapping.as_ref()?.address + file.header.arena_start);
        for run in runs {
            let len = (u64::from(run.len) * PAGE).min(size - spans.size());
            // SAFETY: the pages are in the arena, which stays mapped while the buffer has `keeper`.
            unsafe { spans.push(arena + u64::from(run.first) * PAGE, len, FERRY_MEMORY_HOST) }
                .expect("the arena is in range");
        }
        // Even a pinned chunk can be damaged between its checksum and a socket, so frames are copies.
        Some(Arc::new(Buffer::kept_by(keeper, spans, self.path, true)))
    }

    fn on_disk(&self, file: &Arc<CacheFile>, runs: &[Run], size: u64) -> DiskChunk {
        let (io, extents) = (self.io.clone(), Extent::all(file, runs));
        DiskChunk { io, file: file.clone(), extents, size, _reservation: None, backlog: None }
    }

    fn source(&self, file: &Arc<CacheFile>, keeper: Keeper, runs: &[Run], size: u64) -> Arc<dyn Source> {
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
    ) -> Result<PartSums> {
        // In RAM, small parts are not worth a task each.
        let step = if file.is_ram { (FRAME / part_size).max(1) * part_size } else { part_size };
        if file.is_ram && source.size() <= step {
            return pipe_parts(&**source, &**sink, 0..source.size(), part_size, is_summed).await;
        }
        let (steps, priority) = (pieces(0..source.size(), step), job.priority());
        let mut crcs = vec![PartSums::new(); steps.len()];
        let work = steps.enumerate().map(|(index, step)| {
            let (source, sink, queue) = (source.clone(), sink.clone(), (!file.is_ram).then(|| self.disk_queue.clone()));
            async move {
                let segments = (step.end - step.start).div_ceil(SEGMENT).min(DEPTH as u64);
                let _turn = match &queue {
                    Some(queue) => Some(queue.acquire(priority, segments).await),
                    None => None,
                };
                Ok((index, pipe_parts(&*source, &*sink, step, part_size, is_summed).await?))
            }
        });
        Box::pin(in_parallel(self.tasks(file), work, |(index, own)| crcs[index] = own)).await?;
        Ok(crcs.into_iter().flatten().collect())
    }

    /// Frees the entries that `unlink` gives, or leaves that to the next put if the lock is not free.
    async fn remove<T: Send + 'static>(
        &self,
        file: &Arc<CacheFile>,
        unlink: impl FnOnce(&CacheFile) -> (Vec<Entry>, T) + Send + 'static,
    ) -> Result<T> {
        let attachment = self.attachment.clone();
        let remove = move |file: &Arc<CacheFile>| {
            let (mut entries, result) = unlink(file);
            entries.retain(Entry::is_ready);
            if !entries.is_empty() {
                let freed = attachment.try_change(file, &entries, |writer, entry| writer.release(entry));
                entries[freed.map_or(0, |freed| freed.len())..].iter().for_each(|entry| file.free_later(entry));
            }
            result
        };
        file.read_index(remove).await
    }
}

fn missing() -> Error {
    Status::NotFound.error("no such chunk")
}

#[async_trait]
impl ChunkStore for Cache {
    fn get(self: Arc<Self>, batch: Batch<Arc<dyn Destination>>) -> Results {
        batch.reporting(|batch, reporter| self.read(batch, reporter))
    }

    fn put(self: Arc<Self>, batch: Batch<Arc<Content>>, mode: PutMode) -> Results {
        batch.reporting(move |batch, reporter| self.write(batch, mode, reporter))
    }

    fn exists(self: Arc<Self>, batch: Batch<()>, lookup: Lookup) -> Results {
        batch.answering(move |Batch { items, request, job }| async move {
            let file = self.file().await?;
            let reader = self.clone().reader(file.clone(), request, &job).await?;
            let look_up = move |_: &_| {
                let found =
                    reader.look_up("", items.len(), &|place| (items[place].index, &items[place].key), lookup, |it| it);
                items.into_iter().zip(found)
            };
            Ok(file
                .read_index(look_up)
                .await?
                .map(move |(item, hit)| (item.index, hit.map_or_else(|| self.miss(&item.key), Ok))))
        })
    }

    fn delete(self: Arc<Self>, batch: Batch<()>) -> Results {
        batch.answering(|Batch { items, .. }| async move {
            let hashes: Vec<_> = items.iter().map(|item| KeyHash::of(item.key.as_bytes())).collect();
            let unlink = |file: &CacheFile| {
                let unlinked: Vec<_> =
                    hashes.into_iter().map(|hash| file.unlink_key(hash, file.is_held(hash))).collect();
                let are_gone: Vec<_> = unlinked.iter().map(Option::is_some).collect();
                (unlinked.into_iter().flatten().flatten().collect(), are_gone)
            };
            let are_gone = self.remove(&self.file().await?, unlink).await?;
            Ok(items.into_iter().zip(are_gone).map(move |(item, is_gone)| {
                let kept =
                    || Status::Busy.error("it awaits upload to the store behind this cache, and stays until then");
                (item.index, self.named("delete", &item.key, is_gone.then(Record::default).ok_or_else(kept)))
            }))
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
                    page.entries.push((
                        key,
                        Some(Meta { size: file.size_of(&entry), version, modified_ms, ..Meta::default() }),
                    ));
                }
            }
            file.index.check().map(|()| page)
        };
        self.io.disk.run(scan).await
    }

    /// Reads a byte, so that a disk which hangs gives no answer.
    async fn ping(&self) -> Result<()> {
        let file = self.file().await?;
        let read = |file: &Arc<CacheFile>| {
            (file.words(Region::Header).read::<4>(GETS), file.pinned_totals(), file.free_pages())
        };
        let (reads, [chunks, _, bytes], free) = file.read_index(read).await?;
        let names = [
            "max_bytes",
            "used_bytes",
            "get_hits",
            "get_misses",
            "lookup_hits",
            "lookup_misses",
            "backlog_chunks",
            "backlog_bytes",
        ];
        let room = file.layout.arena_bytes();
        let figures = [room, room.saturating_sub(free.saturating_mul(PAGE))]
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
