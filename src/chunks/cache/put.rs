//! A put reserves pages, copies, and then publishes. It holds the lock only for the first step and the last, and small
//! chunks share those.

use std::sync::Arc;

use futures_util::future::join_all;

use super::file::CacheFile;
use super::index::{IndexWriter, KeyHash, LANES, Pin, Publication, Published, Reservation, Run, Stamps, Use};
use super::{Cache, PART};
use crate::chunks::{Answer, Batch, Content, Item, PutMode, Record, Reporter, Stored, in_groups};
use crate::memory::Crc;
use crate::runtime::units::MIB;
use crate::runtime::{Error, Job, Result, Status};

/// A group has at most one byte in so many of the cache, or a long prompt's tail would evict much of its head.
const GROUP_SHARE: u64 = 128;

type Chunk = Item<Stored>;

struct Put {
    cache: Arc<Cache>,
    file: Arc<CacheFile>,
    mode: PutMode,
    stamps: Stamps,
    job: Job,
}

impl Cache {
    pub(super) async fn write(
        self: Arc<Self>,
        Batch { items, request, job }: Batch<Arc<Content>>,
        mode: PutMode,
        reporter: Reporter,
    ) -> Result<()> {
        let file = self.file().await?;
        let most = MIB.min(file.layout.arena_bytes() / GROUP_SHARE);
        let (tasks, stamps) = (self.tasks(&file), self.stamps(&file, request, &job).await?);
        let put = Arc::new(Put { cache: self, file, mode, stamps, job });
        let (count, groups) = (items.len().max(1), in_groups(items, most, |item| item.data.size()));
        // A group's chunks are written together, and more tasks would only queue for the lock.
        let tasks = (tasks * groups.len() / count).max(tasks.min(4));
        reporter.share_out(tasks, groups.into_iter(), move |group| put.clone().put_all(group)).await
    }
}

impl Put {
    async fn put_all(self: Arc<Self>, items: Vec<Item<Arc<Content>>>) -> Vec<Answer> {
        let (mut answers, mut wanted) = (Vec::with_capacity(items.len()), Vec::with_capacity(items.len()));
        let hashes = items.chunks(LANES).flat_map(|some| KeyHash::of_each("", some.iter().map(|item| &*item.key)));
        let hashes: Vec<_> = hashes.collect();
        self.file.prefetch_for_put(if self.file.is_ram { &hashes } else { &[] });
        for (Item { index, key, data }, hash) in items.into_iter().zip(hashes) {
            match self.prepare(index, &data, hash).await {
                Ok(data) => wanted.push((Item { index, key, data }, hash)),
                Err(error) => answers.push((index, self.cache.named("put", &key, Err(error)))),
            }
        }
        let mut answer = |item: &Chunk, result| answers.push((item.index, self.cache.named("put", &item.key, result)));
        let mut left = &wanted[..];
        while !left.is_empty() {
            let done = self.put_some(left, &mut answer).await.unwrap_or_else(|error| {
                left.iter().for_each(|(item, _)| answer(item, Err(error.clone())));
                left.len()
            });
            left = &left[done..];
        }
        answers
    }

    async fn prepare(&self, index: usize, content: &Content, hash: KeyHash) -> Result<Stored> {
        let (ttl, stamp) = (self.cache.ttl, self.stamps.of(index));
        let exists = move |file: &Arc<CacheFile>| {
            file.find(hash, ttl).map(|entry| file.touch(&entry, stamp, Use::Uncounted)).is_some()
        };
        if self.mode.create_only && self.file.read_index(exists).await? {
            return Err(overtaken());
        }
        let stored = content.to_store(self.mode).await?;
        Cache::check_size(&self.file, stored.1.size()).map(|()| stored)
    }

    /// Answers as many as there is room for at once, and gives their number.
    async fn put_some(
        &self,
        wanted: &[(Chunk, KeyHash)],
        answer: &mut (impl FnMut(&Chunk, Result<Record>) + Send),
    ) -> Result<usize> {
        let (Self { cache, file, .. }, pin_within) = (self, self.mode.pin_within);
        let asked = wanted.iter().map(|(item, hash)| (item.key.clone(), *hash, item.data.1.size())).collect();
        let reserve = move |writer: &mut IndexWriter, (key, hash, size): &(String, KeyHash, u64)| match pin_within {
            Some(limit) if !writer.can_pin(*size, limit) => Ok(None),
            _ => writer.reserve(key, *hash, *size).map(Some),
        };
        let reserved = cache.attachment.change_some(file, asked, reserve).await?;
        let (count, mut written, mut publications) = (reserved.len(), Vec::new(), Vec::new());
        let copies = wanted.iter().zip(reserved).map(|((item, hash), room)| self.copy(item, *hash, room));
        for ((item, _), copied) in wanted.iter().zip(join_all(copies).await) {
            match copied {
                Ok(publication) => _ = (written.push(item), publications.push(publication)),
                Err(error) => answer(item, Err(error)),
            }
        }
        for (item, pin) in written.into_iter().zip(cache.publish(file, publications).await) {
            answer(item, pin.map(|pin| Record { pin: pin.map(Arc::new), ..item.data.0.clone() }));
        }
        Ok(count)
    }

    async fn copy(
        &self,
        item: &Chunk,
        hash: KeyHash,
        room: Option<(Reservation, Vec<Run>)>,
    ) -> Result<(Arc<Reservation>, Publication)> {
        let Self { cache, file, mode: PutMode { create_only, layering, pin_within, .. }, stamps, job } = self;
        let ((reservation, pages), (record, source)) = (room.ok_or_else(too_many_pins)?, &item.data);
        let (reservation, mut record, is_raw) = (Arc::new(reservation), record.clone(), record.encoding.is_none());
        let slice_len = layering.and_then(|layering| layering.slice_len(record.size)).filter(|_| is_raw);
        let sink = cache.sink(&reservation, &pages, source.size(), false);
        let crcs = cache.copy(file, source, &sink, slice_len.unwrap_or(PART), is_raw, job).await?;
        match layering.filter(|_| slice_len.is_some()).map(|layering| layering.sum_up(&crcs)) {
            Some((whole, layers)) => (record.crc, record.layers) = (Some(whole.value), Some(layers.into())),
            None if is_raw => record.crc = Some(crcs.into_iter().fold(Crc::default(), Crc::then).value),
            None => {}
        }
        let how = Publication {
            stamp: stamps.of(item.index),
            create_only: *create_only,
            ttl: cache.ttl,
            // A holder may be past the last store already, and would still replace this pin. So the put writes through.
            pin_within: pin_within.map(|limit| if file.is_held_by_any_handle(hash) { 0 } else { limit }),
            is_held: file.is_held(hash),
            ..Publication::of(&record)
        };
        Ok((reservation, how))
    }
}

impl Cache {
    /// Gives a result for each.
    pub(super) async fn publish(
        &self,
        file: &Arc<CacheFile>,
        all: Vec<(Arc<Reservation>, Publication)>,
    ) -> Vec<Result<Option<Pin>>> {
        let (all, mut results) = (Arc::new(all), Vec::new());
        while results.len() < all.len() {
            let (left, own) = ((results.len()..all.len()).collect(), all.clone());
            let publish = move |writer: &mut IndexWriter, at: &usize| writer.publish(&own[*at].0, &own[*at].1);
            let outcome = |published| match published {
                Published::Yes(pin) => Ok(pin),
                Published::TooManyPins => Err(too_many_pins()),
                Published::Overtaken => Err(overtaken()),
                Published::Lost => Err(Status::Corrupt.error("the index was damaged while it was being written")),
            };
            match self.attachment.change_some(file, left, publish).await {
                Ok(some) => results.extend(some.into_iter().map(outcome)),
                Err(error) => results.resize_with(all.len(), || Err(error.clone())),
            }
        }
        results
    }
}

fn too_many_pins() -> Error {
    Status::Conflict.error("too many of its chunks await upload (option max_backlog)")
}

fn overtaken() -> Error {
    Status::Conflict.error("it exists already")
}
