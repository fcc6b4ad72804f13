//! Puts and deletes: through, from the last store to the first tier, or behind, by way of the backlog.
//!
//! The stores behind go first. A fill that read the old chunk there has its claim by then, and the change to the tier
//! revokes that.

use std::sync::Arc;

use futures_util::StreamExt;
use futures_util::future::{join, join_all};
use tokio::sync::mpsc::unbounded_channel;
use tokio::time::timeout;

use super::backlog::{Backlog, Room};
use super::meter::Access;
use super::stack::Stack;
use super::tier::Tier;
use crate::chunks::{Batch, ChunkStore, Content, Event, Fill, Item, KeyHold, Pin, PutMode};
use crate::memory::HostCopy;
use crate::runtime::{Job, Result, Status};

/// As `Write::levels`.
pub const EVERY_LEVEL: u32 = u32::MAX;

/// What the items of one put or delete share.
pub struct Change {
    pub request: u64,
    pub job: Job,
    /// `None` for a delete.
    pub put: Option<PutMode>,
}

/// One item, on its way from store to store.
pub struct Write {
    pub index: usize,
    pub key: String,
    pub source: Option<Arc<Content>>,
    /// A bit for each level that it is for.
    pub levels: u32,
    /// The last store's, which a delete that fails in a tier spoils.
    pub result: Result<u64>,
    /// An offload's, which others wait for.
    pub claim: Option<Box<dyn Fill>>,
    /// So that all the stores share one read of the device.
    _host_copy: Option<Arc<HostCopy>>,
    room: Option<Room>,
    /// From the first tier, for a put that is written behind.
    pin: Option<Arc<Pin>>,
    /// In the first tier, for a change that is not.
    hold: Option<KeyHold>,
}

impl Write {
    pub fn new(index: usize, key: String, source: Option<Arc<Content>>) -> Self {
        let (claim, _host_copy, room, pin, hold) = Default::default();
        Self { index, key, source, levels: EVERY_LEVEL, result: Ok(0), claim, _host_copy, room, pin, hold }
    }

    fn conflicting(self) -> Self {
        Self { result: Err(Status::Conflict.error(format!("put {}: it exists already", self.key))), ..self }
    }

    fn awaits_upload(&self) -> bool {
        self.hold.as_ref().is_some_and(|hold| hold.awaits_upload)
    }
}

impl Change {
    fn is_create(&self) -> bool {
        self.put.is_some_and(|mode| mode.create_only)
    }
}

impl Stack {
    /// `writes` are by rising index. Each goes to `done` when the caller may be told its result.
    pub async fn write(&self, change: &Change, writes: Vec<Write>, done: &(impl Fn(Write) + Sync)) {
        self.hits.hurry();
        let is_create = change.is_create();
        let Some(backlog) = &self.backlog else { return self.write_through(change, writes, !is_create, done).await };
        let (mut behind, mut through, mut refused) = (Vec::new(), Vec::new(), Vec::new());
        for mut write in writes {
            // Only the last store can say that a key is new. A full backlog slows puts down to the speed of that store.
            let source = write.source.as_ref().filter(|_| !is_create && write.levels == EVERY_LEVEL);
            // A key that the last store cannot hold goes there now, to be refused while the caller can still be told.
            let source = source.filter(|_| self.tiers[self.last_level()].store.can_name(&write.key));
            write.room = source.and_then(|source| backlog.room_for(source.size()));
            if is_create && backlog.has(&write.key) {
                done(write.conflicting());
            } else {
                if write.room.is_some() { &mut behind } else { &mut through }.push(write);
            }
        }
        let to_front = async {
            let placed = |mut write: Write, result: Result<u64>| match (write.room.take(), result) {
                (Some(room), Ok(size)) => {
                    let item = Item { index: write.index, key: write.key.clone(), data: size };
                    room.fill(item, change.request, write.pin.take());
                    done(Write { result: Ok(size), ..write });
                }
                _ => refused.push(write),
            };
            let put = change.put.map(|PutMode { layering, .. }| PutMode {
                layering,
                pin_within: Some(backlog.limit),
                ..PutMode::default()
            });
            self.tiers[0].apply(change, put, behind, placed).await;
            self.write_past(backlog, change, refused, done).await;
        };
        join(to_front, self.write_past(backlog, change, through, done)).await;
    }

    /// Writes through, in such a way that no older upload undoes it.
    async fn write_past(
        &self,
        backlog: &Arc<Backlog>,
        change: &Change,
        mut writes: Vec<Write>,
        done: &(impl Fn(Write) + Sync),
    ) {
        if writes.is_empty() {
            return;
        }
        let hold = backlog.hold(writes.iter().map(|write| write.key.clone()).collect()).await;
        self.tiers[0].hold(change, writes.iter_mut().filter(|write| write.levels == EVERY_LEVEL).collect()).await;
        let exists = |write: &mut Write| change.is_create() && write.awaits_upload();
        writes.extract_if(.., exists).map(Write::conflicting).for_each(done);
        let superseding = |write: Write| {
            if write.result.is_ok() && write.levels == EVERY_LEVEL {
                hold.supersede(&write.key);
            }
            done(write);
        };
        // While the last store is down, this node can still have its hits. But with a backlog, what the first tier
        // has is on its way there, so a put that the backlog has turned away is not kept.
        self.write_through(change, writes, !backlog.is_behind && !change.is_create(), superseding).await;
    }

    /// Each store has one call at a time, of the items that the store behind it has finished with meanwhile.
    pub async fn write_through(
        &self,
        change: &Change,
        writes: Vec<Write>,
        keeps_in_outage: bool,
        mut done: impl FnMut(Write) + Send,
    ) {
        if let [only] = &self.tiers[..] {
            return only.write(change, writes, |write, result| done(Write { result, ..write })).await;
        }
        let (sender, mut ended) = unbounded_channel();
        for write in writes {
            let _ = sender.send(Write {
                _host_copy: write.source.as_ref().and_then(|source| HostCopy::of(&*source.original)),
                ..write
            });
        }
        drop(sender);
        let stage = |level: usize| {
            let (tier, (sender, next)) = (&self.tiers[level], unbounded_channel());
            let (mut arrived, mut some) = (std::mem::replace(&mut ended, next), Vec::new());
            let is_due = move |write: &Write| {
                let is_down = |status| matches!(status, Status::Unavailable | Status::Timeout);
                let is_kept = write.result.as_ref().err().is_none_or(|error| keeps_in_outage && is_down(error.status));
                write.levels >> level & 1 != 0 && (is_kept || change.put.is_none())
            };
            async move {
                while arrived.recv_many(&mut some, usize::MAX).await > 0 {
                    some.extract_if(.., |write| !is_due(write)).for_each(|write| _ = sender.send(write));
                    let pass_on = |mut write: Write, result: Result<u64>| {
                        if tier.is_last() || (change.put.is_none() && write.result.is_ok()) {
                            write.result = result;
                        }
                        // A change that has failed must not take away an acknowledged put that is yet to be uploaded.
                        if tier.is_last() && write.result.is_err() {
                            write.levels &= !u32::from(write.awaits_upload());
                            write.hold = None;
                        }
                        let _ = sender.send(write);
                    };
                    tier.write(change, std::mem::take(&mut some), pass_on).await;
                }
            }
        };
        let stages = join_all((0..self.tiers.len()).rev().map(stage).collect::<Vec<_>>());
        let finish = async {
            while let Some(write) = ended.recv().await {
                done(write);
            }
        };
        join(stages, finish).await;
    }
}

impl Tier {
    /// In a cache, waits for any handle's uploads of these keys, and keeps further ones away. One that is in trouble will
    /// refuse the change too.
    async fn hold(&self, change: &Change, writes: Vec<&mut Write>) {
        let Some(cache) = self.store.clone().as_cache() else { return };
        let names: Vec<_> = writes.iter().map(|write| self.name_of(&write.key)).collect();
        let mut waiter = cache.waiter();
        while self.check_health().is_ok() {
            let holds = timeout(self.timeout, cache.try_hold(&names, change.put.is_none())).await;
            match holds.unwrap_or_else(|_| Err(self.time_out())) {
                Ok(Some(holds)) => return writes.into_iter().zip(holds).for_each(|(write, hold)| write.hold = hold),
                Ok(None) => self.scope.note_trouble(&Status::Busy.error("another handle is uploading one of its keys")),
                Err(_) => return,
            }
            let _ = timeout(self.timeout, waiter.until(Event::UploadEnded)).await;
        }
    }

    /// Gives each write back with this store's result. Where a put fails in a tier, the old chunk is not left to be
    /// read.
    pub async fn write(
        self: &Arc<Self>,
        change: &Change,
        writes: Vec<Write>,
        mut pass_on: impl FnMut(Write, Result<u64>) + Send,
    ) {
        if self.is_last() {
            return self.apply(change, change.put, writes, pass_on).await;
        }
        let (mut to_delete, mut failure) = (writes, None);
        if let Some(PutMode { layering, .. }) = change.put {
            let (writes, mode) = (std::mem::take(&mut to_delete), PutMode { layering, ..PutMode::default() });
            let sort = |write, result| match result {
                Ok(size) => pass_on(write, Ok(size)),
                Err(error) => {
                    failure = Some(error);
                    to_delete.push(write);
                }
            };
            self.apply(change, Some(mode), writes, sort).await;
        }
        let deleted = |write, result: Result<u64>| {
            let result = result.map_err(|error| error.context(format_args!("tier {}", self.name)));
            pass_on(write, failure.clone().map_or(result, Err));
        };
        self.apply(change, None, to_delete, deleted).await;
    }

    async fn apply(
        self: &Arc<Self>,
        Change { request, job, .. }: &Change,
        put: Option<PutMode>,
        mut writes: Vec<Write>,
        mut pass_on: impl FnMut(Write, Result<u64>) + Send,
    ) {
        if writes.is_empty() {
            return;
        }
        writes.sort_unstable_by_key(|write| write.index);
        let names: Vec<_> = writes.iter_mut().map(|write| (write.index, self.take_name(&mut write.key))).collect();
        // A cache revokes its own claims.
        if !self.is_last() && !self.medium.is_cache() {
            self.local_claims.revoke(&names).await;
        }
        let (began, request, job, names) = (self.stale.now(), *request, job.clone(), names.into_iter());
        let mut results = match put {
            Some(mode) => {
                let mode = PutMode { compress: self.compresses(), ..mode };
                let sources = writes.iter().map(|write| write.source.clone().expect("each item of a put has one"));
                let items = names.zip(sources).map(|((index, key), data)| Item { index, key, data }).collect();
                self.call(Access::Put, Batch { items, request, job }, |store, batch| store.put(batch, mode))
            }
            None => {
                let items = names.map(|(index, key)| Item { index, key, data: () }).collect();
                self.call(Access::Delete, Batch { items, request, job }, ChunkStore::delete)
            }
        };
        let mut writes: Vec<_> = writes.into_iter().map(|write| (write.index, Some(write))).collect();
        while let Some((index, result)) = results.next().await {
            let place = writes.binary_search_by_key(&index, |(index, _)| *index);
            let mut write = place.ok().and_then(|place| writes[place].1.take()).expect("each item is answered once");
            let result = match result {
                // A tier holds no chunk under a name that it refuses.
                Err(error) if error.status == Status::Invalid && put.is_none() && !self.is_last() => Ok(0),
                result => result.map(|record| {
                    self.count_stored(record.size, record.stored_size());
                    write.pin = record.pin;
                    record.size
                }),
            };
            match result {
                Ok(_) => self.stale.clear(&write.key, began),
                // A put that cannot be written behind is written through next.
                Err(_) if self.is_last() || write.room.is_some() => {}
                Err(_) => self.stale.mark(&write.key),
            }
            pass_on(write, result);
        }
    }
}
