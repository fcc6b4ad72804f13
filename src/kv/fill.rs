//! Copies a chunk into the tiers beside the caller's spans, and commits it once the get has been verified.
//!
//! A get claims a key only when a store is about to read it, so nobody waits for a fetch that is still in a queue. It
//! never waits while it holds a claim, so no two can wait for each other.

use std::ops::Range;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;
use futures_util::future::BoxFuture;
use futures_util::{FutureExt, StreamExt};
use parking_lot::Mutex;
use tokio::sync::{OnceCell, oneshot};
use tokio::time::{Instant, sleep, timeout};

use super::meter::Access;
use super::stack::Stack;
use super::tier::Tier;
use super::write::{Change, Write};
use crate::chunks::{
    Batch, Claim, Content, Destination, Fill, IsIntact, Item, Lookup, Medium, PutMode, Record, Verdict, codec,
};
use crate::memory::{Crc, Frame, Landing, Sink, VecSink, Writer, pipe};
use crate::runtime::codes::FERRY_PRIORITY_BULK;
use crate::runtime::{Error, Job, Permit, Result, Status};

/// How long a close waits for fills, so that a program which gets and then exits still leaves its caches warm.
const CLOSE_GRACE: Duration = Duration::from_secs(1);

/// The level at which another has claimed the key, and how that ends.
pub type Wait = (usize, BoxFuture<'static, Verdict>);

/// The caller's destination for one attempt at one chunk, with the tiers in front of `level` beside it.
pub struct Tee {
    pub stack: Arc<Stack>,
    pub level: usize,
    pub item: Item<Arc<dyn Destination>>,
    pub request: u64,
    pub job: Job,
    pub may_wait: bool,
    /// Told when the store has been found to have the chunk.
    pub on_found: Mutex<Option<oneshot::Sender<()>>>,
    pub claims: Mutex<Claims>,
}

#[derive(Default)]
pub enum Claims {
    #[default]
    NotYet,
    Mine(Vec<Arc<Filling>>),
    Theirs(Wait),
}

impl Tee {
    async fn claim_all(&self) -> Result<()> {
        // A straggler of an attempt that failed would otherwise write over the good bytes.
        self.item.data.settled().await;
        self.stack.hits.hurry();
        let (Item { index, key, .. }, mut fillings) = (&self.item, Vec::new());
        for (level, tier) in self.stack.tiers[..self.level].iter().enumerate() {
            if tier.stale.contains(key) {
                let change = Change { request: self.request, job: self.job.clone(), put: None };
                tier.write(&change, vec![Write::new(*index, key.clone(), None)], |_, _| {}).await;
            }
            let items = vec![Item { index: *index, key: tier.name_of(key), data: () }];
            let claim = tier.claim(Batch { items, request: self.request, job: self.job.clone() }).await.pop();
            // What is behind the first tier is older than a put in the backlog, whose upload must not take it for its
            // own.
            let is_newer_here = level == 0 && self.stack.backlog.as_ref().is_some_and(|backlog| backlog.has(key));
            match claim.filter(|_| !tier.stale.contains(key)) {
                Some(Claim::Mine(fill)) if is_newer_here => fill.stop_sharing(),
                Some(Claim::Mine(fill)) => fillings.push(Filling::new(tier, fill)),
                Some(Claim::Theirs(verdict)) if self.may_wait => {
                    *self.claims.lock() = Claims::Theirs((level, verdict));
                    return Err(Status::Cancelled.error("another get is fetching it"));
                }
                _ => {}
            }
        }
        *self.claims.lock() = Claims::Mine(fillings);
        Ok(())
    }

    /// Lets those who wait for this fetch go, unless it has moved since the last call.
    pub fn check_progress(&self) {
        if let Claims::Mine(fillings) = &*self.claims.lock() {
            let stalled = fillings.iter().filter(|filling| !filling.has_moved.swap(false, Relaxed));
            stalled.for_each(|filling| filling.fill.stop_sharing());
        }
    }

    /// Acts on the store's result, without waiting. Gives what to wait for, if the store was not asked after all.
    pub fn end(&self, result: &Result<Record>) -> Option<Wait> {
        let fillings = match std::mem::take(&mut *self.claims.lock()) {
            Claims::NotYet => return None,
            Claims::Theirs(wait) => return Some(wait),
            Claims::Mine(fillings) => fillings,
        };
        for filling in fillings {
            match result {
                Ok(_) => filling.commit_later(self),
                // Another takes over, or this get claims the key again for the next store.
                Err(error) if error.status == Status::Cancelled || self.level < self.stack.last_level() => {}
                Err(_) => filling.fill.stop_sharing(),
            }
        }
        None
    }
}

#[async_trait]
impl Destination for Tee {
    fn room(&self) -> u64 {
        self.item.data.room()
    }

    fn likely_size(&self) -> u64 {
        self.item.data.likely_size()
    }

    fn before_read(&self) -> Option<BoxFuture<'_, Result<()>>> {
        (self.level > 0 && matches!(*self.claims.lock(), Claims::NotYet)).then(|| self.claim_all().boxed())
    }

    fn takes_encoded(&self) -> bool {
        true
    }

    /// The tiers that compress take a compressed chunk before it is decoded, and the others after.
    fn accept(&self, record: &Record, is_intact: Option<IsIntact>) -> Result<Arc<dyn Sink>> {
        let claims = self.claims.lock();
        let fillings = if let Claims::Mine(fillings) = &*claims { &fillings[..] } else { &[] };
        let (before, after): (Vec<_>, Vec<_>) =
            fillings.iter().partition(|filling| record.encoding.is_none() || filling.tier.compresses());
        let is_decoded = record.encoding.is_some() && !(after.is_empty() && self.item.data.takes_encoded());
        let inner = if is_decoded { &record.decoded() } else { record };
        let sink = self.item.data.accept(inner, is_intact)?;
        self.on_found.lock().take().map(|on_found| on_found.send(()));
        let sink = after.into_iter().fold(sink, |sink, filling| filling.beside(sink, inner));
        let sink = if is_decoded { codec::decoding(sink, record) } else { sink };
        Ok(before.into_iter().fold(sink, |sink, filling| filling.beside(sink, record)))
    }

    async fn settled(&self) {
        self.item.data.settled().await;
    }
}

/// Its offset, its checksum if it was summed, and its writer.
type WrittenPart = (u64, Crc, Box<dyn Writer>);

/// One tier's side of one get. It holds nothing of the caller's.
pub struct Filling {
    tier: Arc<Tier>,
    fill: Box<dyn Fill>,
    /// As the tier gets it. One with no checksum is summed on its way.
    chunk: OnceLock<Record>,
    /// A chunk that a cache is to compress, which needs all of it to know its size.
    staged: OnceLock<(VecSink, Permit)>,
    /// Asked for with the first byte, so that a miss takes no room.
    sink: OnceCell<Result<Arc<dyn Sink>>>,
    /// They are finished after the caller has its result.
    parts: Mutex<Vec<WrittenPart>>,
    failure: OnceLock<Error>,
    has_moved: AtomicBool,
}

impl Filling {
    fn new(tier: &Arc<Tier>, fill: Box<dyn Fill>) -> Arc<Self> {
        let (chunk, staged, sink, parts, failure) = Default::default();
        Arc::new(Self { tier: tier.clone(), fill, chunk, staged, sink, parts, failure, has_moved: true.into() })
    }

    fn beside(self: &Arc<Self>, caller: Arc<dyn Sink>, record: &Record) -> Arc<dyn Sink> {
        if self.chunk.set(record.clone()).is_ok() {
            return Arc::new(TeeSink { caller, filling: self.clone() });
        }
        // The first attempt's writes may still be on their way to the tier. The next get fills it.
        let _ = self.failure.set(Status::Conflict.error("the get began again"));
        caller
    }

    fn record(&self) -> &Record {
        self.chunk.get().expect("a store has a chunk accepted before it writes it or succeeds")
    }

    /// `sample` is the first of the bytes to arrive, at an even offset.
    async fn sink(&self, sample: &[u8]) -> Result<&Arc<dyn Sink>> {
        let make = async || match self.stage(sample) {
            Some(staged) => Ok(Arc::new(staged) as Arc<dyn Sink>),
            None => self.fill.sink(self.record().stored_size(), false).await,
        };
        self.sink.get_or_init(make).await.as_ref().map_err(Error::clone)
    }

    /// Leaves a quarter of the budget to the fills that then go to a disk as they are.
    fn stage(&self, sample: &[u8]) -> Option<VecSink> {
        let (Record { size, encoding, .. }, memory) = (self.record(), &self.tier.scope.runtime().memory);
        let is_wanted = self.tier.compresses() && self.tier.medium.is_cache() && encoding.is_none();
        (is_wanted && *size <= memory.capacity() && codec::may_compress(sample)).then_some(())?;
        let _spare = memory.try_acquire(FERRY_PRIORITY_BULK, memory.capacity() / 4)?;
        let (permit, staged) = (memory.try_acquire(FERRY_PRIORITY_BULK, *size)?, VecSink::zeroed(*size).ok()?);
        Some(self.staged.get_or_init(|| (staged, permit)).0.clone())
    }

    fn commit_later(self: Arc<Self>, tee: &Tee) {
        let Ok(guard) = self.tier.scope.enter() else { return };
        // A cache revokes a claim in any process, and Valkey remembers a delete.
        let is_blind = matches!(self.tier.medium, Medium::Files | Medium::Bucket);
        let origin = is_blind.then(|| (tee.stack.tiers[tee.level].clone(), tee.item.key.clone()));
        guard.spawn(async move {
            let (tier, began, size) = (&self.tier, Instant::now(), self.record().size);
            let closed = tier.scope.closing().then(|()| sleep(CLOSE_GRACE));
            let result = tokio::select! {
                biased;
                result = timeout(tier.timeout, self.commit(origin)) => result,
                () = closed => return,
            };
            let result = result.unwrap_or_else(|_| Err(Status::Timeout.error("it took too long")));
            // Only a cache can still commit after close, and that is no fault of the other tiers.
            if let Some(meter) =
                tier.meter.as_ref().filter(|_| !result.as_ref().is_err_and(|error| error.status == Status::Closed))
                && let Some(error) = meter.tally(Access::Fill).record(began.elapsed(), result.as_ref().map(|()| size))
            {
                self.fill.stop_sharing();
                tier.warn(&error.clone().context("filling it"));
            }
        });
    }

    async fn commit(&self, origin: Option<(Arc<Tier>, String)>) -> Result<()> {
        self.failure.get().cloned().map_or(Ok(()), Err)?;
        let mut record = self.record().clone();
        self.sink(&[]).await?;
        let (mut parts, mut whole) = (std::mem::take(&mut *self.parts.lock()), Crc::default());
        parts.sort_unstable_by_key(|(offset, ..)| *offset);
        for (_, crc, writer) in parts {
            writer.finish().await?;
            whole = whole.then(crc);
        }
        record.crc.get_or_insert(record.encoding.map_or(whole.value, |encoding| encoding.original_crc));
        if let Some((staged, _)) = self.staged.get() {
            let mode = PutMode { layering: record.layering(), compress: true, ..PutMode::default() };
            let (stored, source) = Content::in_memory(&record, staged.take()).to_store(mode).await?;
            pipe(&*source, &*self.fill.sink(source.size(), true).await?, 0..source.size(), false).await?;
            record.encoding = stored.encoding;
        }
        self.tier.count_stored(record.size, self.fill.commit(&record).await?);
        let Some((origin, key)) = origin else { return Ok(()) };
        // Another process's delete goes to the origin first. So it has yet to come to this tier, or shows there by now.
        let job = Job::background(self.tier.scope.enter()?, FERRY_PRIORITY_BULK);
        let batch = |tier: &Tier| Batch::of(vec![tier.name_of(&key)], 0, job.clone());
        let found = origin.store.clone().exists(batch(&origin), Lookup::Fresh).next().await;
        if !matches!(found, Some((_, Err(Error { status: Status::NotFound, .. })))) {
            return Ok(());
        }
        self.tier
            .store
            .clone()
            .delete(batch(&self.tier))
            .next()
            .await
            .map_or(Ok(()), |(_, result)| result.map(drop))?;
        Err(Status::Conflict.error("it has been deleted meanwhile"))
    }
}

struct TeeSink {
    caller: Arc<dyn Sink>,
    filling: Arc<Filling>,
}

impl Sink for TeeSink {
    fn writer(&self, range: Range<u64>) -> Box<dyn Writer> {
        let (caller, filling) = (self.caller.writer(range.clone()), self.filling.clone());
        let crc = filling.record().crc.is_none().then(Crc::default);
        Box::new(TeeWriter { caller, filling, range, own: None, crc })
    }
}

struct TeeWriter {
    caller: Box<dyn Writer>,
    filling: Arc<Filling>,
    range: Range<u64>,
    own: Option<Box<dyn Writer>>,
    crc: Option<Crc>,
}

impl TeeWriter {
    /// Before the caller's writer has the frame, since a restore may then hand that memory to the engine.
    async fn copy(&mut self, frame: Bytes) {
        let Self { filling, range, own, crc, .. } = self;
        let write = async {
            let own = match own {
                Some(own) => own,
                none => {
                    let sample = frame.get(range.start as usize % 2..).unwrap_or_default();
                    none.insert(filling.sink(sample).await?.writer(range.clone()))
                }
            };
            own.write_frame(frame.into(), crc.as_mut()).await
        };
        if filling.failure.get().is_none() {
            filling.has_moved.store(true, Relaxed);
            let _ = write.await.map_err(|error| filling.failure.set(error));
        }
    }
}

#[async_trait]
impl Writer for TeeWriter {
    async fn write(&mut self, frame: Bytes) -> Result<()> {
        self.write_frame(frame.into(), None).await
    }

    async fn write_frame(&mut self, frame: Frame, crc: Option<&mut Crc>) -> Result<()> {
        // Both must get the same bytes, since only the caller's are checked.
        let frame = frame.into_bytes();
        self.copy(frame.clone()).await;
        self.caller.write_frame(frame.into(), crc).await
    }

    /// The tier is then filled from the caller's memory, which only a stored checksum can vouch for.
    fn landing(&self) -> Option<Landing> {
        self.crc.is_none().then(|| self.caller.landing())?
    }

    async fn finish(self: Box<Self>) -> Result<()> {
        self.filling.parts.lock().extend(self.own.map(|own| (self.range.start, self.crc.unwrap_or_default(), own)));
        self.caller.finish().await
    }
}
