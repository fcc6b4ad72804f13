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
use crate::chunks::{Batch, Claim, Destination, Fill, IsIntact, Item, Lookup, Medium, Record, Verdict};
use crate::memory::{Crc, Frame, Landing, Sink, Writer};
use crate::runtime::codes::FERRY_PRIORITY_BULK;
use crate::runtime::{Error, Job, Result, Status};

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
                Ok(record) => filling.commit_later(record.clone(), self),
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

    fn accept(&self, record: &Record, is_intact: Option<IsIntact>) -> Result<Arc<dyn Sink>> {
        let mut sink = self.item.data.accept(record, is_intact)?;
        self.on_found.lock().take().map(|on_found| on_found.send(()));
        if let Claims::Mine(fillings) = &*self.claims.lock() {
            for filling in fillings {
                if filling.chunk.set((record.size, record.crc.is_some())).is_ok() {
                    sink = Arc::new(TeeSink { caller: sink, filling: filling.clone() });
                } else {
                    // The first attempt's writes may still be on their way to the tier. The next get fills it.
                    let _ = filling.failure.set(Status::Conflict.error("the get began again"));
                }
            }
        }
        Ok(sink)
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
    /// Its size, and whether it comes with a checksum. Otherwise it is summed on its way.
    chunk: OnceLock<(u64, bool)>,
    /// Asked for with the first byte, so that a miss takes no room.
    sink: OnceCell<Result<Arc<dyn Sink>>>,
    /// They are finished after the caller has its result.
    parts: Mutex<Vec<WrittenPart>>,
    failure: OnceLock<Error>,
    has_moved: AtomicBool,
}

impl Filling {
    fn new(tier: &Arc<Tier>, fill: Box<dyn Fill>) -> Arc<Self> {
        let (chunk, sink, parts, failure) = Default::default();
        Arc::new(Self { tier: tier.clone(), fill, chunk, sink, parts, failure, has_moved: true.into() })
    }

    async fn sink(&self, size: u64) -> Result<&Arc<dyn Sink>> {
        self.sink.get_or_init(|| self.fill.sink(size)).await.as_ref().map_err(Error::clone)
    }

    fn commit_later(self: Arc<Self>, record: Record, tee: &Tee) {
        let Ok(guard) = self.tier.scope.enter() else { return };
        // A cache revokes a claim in any process, and Valkey remembers a delete.
        let is_blind = matches!(self.tier.medium, Medium::Files | Medium::Bucket);
        let origin = is_blind.then(|| (tee.stack.tiers[tee.level].clone(), tee.item.key.clone()));
        guard.spawn(async move {
            let (tier, began, size) = (&self.tier, Instant::now(), record.size);
            let closed = tier.scope.closing().then(|()| sleep(CLOSE_GRACE));
            let result = tokio::select! {
                biased;
                result = timeout(tier.timeout, self.commit(record, origin)) => result,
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

    async fn commit(&self, mut record: Record, origin: Option<(Arc<Tier>, String)>) -> Result<()> {
        self.failure.get().cloned().map_or(Ok(()), Err)?;
        self.sink(record.size).await?;
        let (mut parts, mut whole) = (std::mem::take(&mut *self.parts.lock()), Crc::default());
        parts.sort_unstable_by_key(|(offset, ..)| *offset);
        for (_, crc, writer) in parts {
            writer.finish().await?;
            whole = whole.then(crc);
        }
        record.crc.get_or_insert(whole.value);
        self.fill.commit(&record).await?;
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
        let (size, has_crc) = *filling.chunk.get().expect("it is set before the sink is made");
        Box::new(TeeWriter { caller, filling, range, size, own: None, crc: (!has_crc).then(Crc::default) })
    }
}

struct TeeWriter {
    caller: Box<dyn Writer>,
    filling: Arc<Filling>,
    range: Range<u64>,
    size: u64,
    own: Option<Box<dyn Writer>>,
    crc: Option<Crc>,
}

impl TeeWriter {
    /// Before the caller's writer has the frame, since a restore may then hand that memory to the engine.
    async fn copy(&mut self, frame: Frame) {
        let Self { filling, range, size, own, crc, .. } = self;
        let write = async {
            let own = match own {
                Some(own) => own,
                none => none.insert(filling.sink(*size).await?.writer(range.clone())),
            };
            own.write_frame(frame, crc.as_mut()).await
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
        let frame = Frame::from(frame.into_bytes());
        self.copy(frame.clone()).await;
        self.caller.write_frame(frame, crc).await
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
