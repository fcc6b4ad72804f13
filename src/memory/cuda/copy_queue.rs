//! The copies of one context: a queue, and threads that take batches from it.
//!
//! Any driver call may block, so none is made on an I/O thread. Each copy thread has a stream of its own, and so one
//! can queue a batch while another waits for its event.

use std::collections::VecDeque;
use std::sync::{Arc, Once, OnceLock};

use parking_lot::Mutex;
use tokio::sync::oneshot;

use super::context::{Context, Entered};
use super::pinned::Pinned;
use super::pool::{Pool, SLOT, Slot};
use super::stream::{Direction, Segment, Stream};
use super::witness::ContextWitness;
use crate::memory::buffer::Lease;
use crate::runtime::metrics::{Counter, Metrics};
use crate::runtime::units::format_size;
use crate::runtime::{Condvar, Error, PrioritySemaphore, Result, Status, threads};

/// One for each direction's copy engine, and one to have the next batch ready.
pub const THREADS: usize = 3;
/// A batch's slots come back together, so a longer one would leave the network idle.
const BATCH_BYTES: u64 = 16 * SLOT;

#[derive(Clone, Copy)]
pub struct Settings {
    pub pool_size: u64,
    /// Copies in one driver call, or 0 to use the older calls. `None` leaves it to the device's kind.
    pub max_batch: Option<usize>,
    pub has_kernel: bool,
}

/// The pinned memory that a transfer reads or writes.
pub enum HostSide {
    Slot(Arc<Slot>),
    Arena { address: u64, _held: Box<dyn Send> },
}

/// The copies of one piece. The lease is dropped last.
struct Transfer {
    segments: Vec<Segment>,
    bytes: u64,
    host: HostSide,
    done: oneshot::Sender<Result<()>>,
    lease: Lease,
}

/// The outcome of a transfer. Dropping it withdraws the transfer, unless that has begun.
pub struct PendingCopy(oneshot::Receiver<Result<()>>);

impl PendingCopy {
    pub fn is_ready(&self) -> bool {
        !self.0.is_empty()
    }

    pub async fn outcome(self) -> Result<()> {
        self.0.await.unwrap_or_else(|_| Err(Status::Internal.error("a copy thread has ended")))
    }
}

#[derive(Default)]
struct Queue {
    /// By direction.
    waiting: [VecDeque<Transfer>; 2],
    /// The direction that goes first next time, so that neither starves.
    turn: usize,
    closed: bool,
}

pub struct CopyQueue {
    pub context: Context,
    settings: Settings,
    queue: Mutex<Queue>,
    wake: Condvar,
    /// One for each thread.
    streams: [Mutex<Option<Stream>>; THREADS],
    /// Spent by a preparation, or else by the warning that there has been none.
    kernel_advice: Once,
    /// Held while memory is pinned or unpinned, so that a context takes one helper thread at most.
    pinning: Arc<tokio::sync::Mutex<()>>,
    witness: OnceLock<Arc<ContextWitness>>,
    slots: Arc<PrioritySemaphore>,
    pool: OnceLock<Arc<Pool>>,
    /// What killed the context.
    failure: OnceLock<Error>,
    bytes: [Counter; 2],
    direct_bytes: [Counter; 2],
    kernel_bytes: [Counter; 2],
}

impl CopyQueue {
    pub fn new(context: Context, settings: Settings, metrics: &Metrics) -> Self {
        let counters = |name, help| {
            ["to_device", "to_host"].map(|direction| metrics.counter(name, help, &[("direction", direction)]))
        };
        Self {
            context,
            settings,
            queue: Mutex::default(),
            wake: Condvar::new(),
            streams: Default::default(),
            kernel_advice: Once::new(),
            pinning: Arc::default(),
            witness: OnceLock::new(),
            slots: PrioritySemaphore::new(settings.pool_size / SLOT * SLOT, metrics, "pinned"),
            pool: OnceLock::new(),
            failure: OnceLock::new(),
            bytes: counters("ferry_cuda_bytes_total", "Bytes copied to or from a GPU."),
            direct_bytes: counters("ferry_cuda_direct_bytes_total", "Bytes copied between a GPU and a RAM cache."),
            kernel_bytes: counters("ferry_cuda_kernel_bytes_total", "Bytes given to the copy kernel."),
        }
    }

    /// Runs `pin` inside the context, on a helper thread. It runs to its end even after a cancel, under the lease.
    pub(super) async fn pin(
        self: &Arc<Self>,
        lease: &Lease,
        pin: impl FnOnce(&Entered, &Arc<ContextWitness>) -> Result<()> + Send + 'static,
    ) -> Result<()> {
        let (held, this) = ((self.pinning.clone().lock_owned().await, lease.clone()), self.clone());
        threads::blocking(move || {
            let (_held, this) = (held, this);
            let entered = this.context.enter()?;
            if this.witness.get().is_none() {
                let _ = this.witness.set(Arc::new(ContextWitness::new(&entered)?));
            }
            pin(&entered, this.witness())
        })
        .await
    }

    pub async fn unpin(&self, pinned: Pinned) {
        let _turn = self.pinning.lock().await;
        let _ = tokio::task::spawn_blocking(move || drop(pinned)).await;
    }

    /// It is pinned on its first use.
    pub(super) async fn pool(self: &Arc<Self>, lease: &Lease) -> Result<&Arc<Pool>> {
        if self.pool.get().is_none() {
            let (this, size) = (self.clone(), self.slots.capacity());
            let allocate = move |entered: &_, witness: &_| {
                if this.pool.get().is_none() {
                    let _ = this.pool.set(Pool::new(Pinned::allocate(entered, witness, size)?, this.slots.clone()));
                }
                Ok(())
            };
            self.pin(lease, allocate).await.map_err(|error| {
                error.context(format_args!("pinning {} for staging (runtime option pinned_pool)", format_size(size)))
            })?;
        }
        Ok(self.pool.get().expect("it has just been made"))
    }

    /// Makes the pool and the streams. Only this loads the kernel: a load may wait for the device, and so would never
    /// end if a copy had to wait for it while one of the host's streams waited for that copy.
    pub(super) async fn prepare(self: &Arc<Self>, lease: &Lease) -> Result<()> {
        self.check()?;
        self.kernel_advice.call_once(|| ());
        self.pool(lease).await?;
        let this = self.clone();
        self.pin(lease, move |entered, _| {
            for stream in &this.streams {
                this.stream(&mut stream.lock(), entered)?.load_kernel(entered, &this.kernel_bytes);
            }
            Ok(())
        })
        .await
    }

    fn stream<'a>(&self, stream: &'a mut Option<Stream>, entered: &Entered) -> Result<&'a mut Stream> {
        match stream {
            Some(stream) => Ok(stream),
            None => Ok(stream.insert(Stream::new(entered, self.witness().clone(), self.settings)?)),
        }
    }

    fn witness(&self) -> &Arc<ContextWitness> {
        self.witness.get().expect("it is made before anything is pinned, and so before any copy")
    }

    pub fn check(&self) -> Result<()> {
        self.failure.get().map_or(Ok(()), |failure| Err(failure.clone()))
    }

    /// # Safety
    /// Each segment must join a part of `host`, which nothing else writes, to memory that is lent to `lease`.
    pub(super) unsafe fn send(
        &self,
        direction: Direction,
        mut segments: Vec<Segment>,
        host: HostSide,
        lease: Lease,
    ) -> PendingCopy {
        let address = match &host {
            HostSide::Slot(slot) => slot.address,
            HostSide::Arena { address, .. } => *address,
        };
        segments.iter_mut().for_each(|segment| segment.host += address);
        let (bytes, (done, copy)) = (segments.iter().map(|segment| segment.len).sum(), oneshot::channel());
        self.queue.lock().waiting[direction as usize].push_back(Transfer { segments, bytes, host, done, lease });
        self.wake.notify_one();
        PendingCopy(copy)
    }

    pub fn close(&self) {
        self.queue.lock().closed = true;
        self.wake.notify_all();
    }

    /// The life of a copy thread.
    pub fn run(&self, thread: usize) {
        while let Some((direction, mut batch)) = self.next_batch() {
            batch.retain(|transfer| !transfer.done.is_closed());
            let outcomes = self.copy(&mut self.streams[thread].lock(), direction, &batch);
            let outcomes = outcomes.unwrap_or_else(|error| vec![Err(error); batch.len()]);
            for (Transfer { bytes, host, done, lease, .. }, outcome) in batch.into_iter().zip(outcomes) {
                if outcome.is_ok() {
                    self.bytes[direction as usize].inc_by(bytes);
                    if let HostSide::Arena { .. } = host {
                        self.direct_bytes[direction as usize].inc_by(bytes);
                    }
                }
                drop(host);
                let _ = done.send(outcome);
                drop(lease);
            }
        }
    }

    fn next_batch(&self) -> Option<(Direction, Vec<Transfer>)> {
        let mut queue = self.queue.lock();
        self.wake.wait_while(&mut queue, |queue| !queue.closed && queue.waiting.iter().all(VecDeque::is_empty));
        let index = [queue.turn, 1 - queue.turn].into_iter().find(|index| !queue.waiting[*index].is_empty())?;
        queue.turn = 1 - index;
        let mut bytes = 0;
        let fits = |transfer: &&Transfer| {
            bytes += transfer.bytes;
            bytes <= BATCH_BYTES
        };
        let count = queue.waiting[index].iter().take_while(fits).count().max(1);
        Some(([Direction::ToDevice, Direction::ToHost][index], queue.waiting[index].drain(..count).collect()))
    }

    /// Gives each transfer's outcome. However it returns, no copy is still running.
    fn copy(&self, stream: &mut Option<Stream>, direction: Direction, batch: &[Transfer]) -> Result<Vec<Result<()>>> {
        if batch.is_empty() {
            return Ok(Vec::new());
        }
        self.check()?;
        let entered = self.context.enter()?;
        let stream = self.stream(stream, &entered)?;
        if self.settings.has_kernel {
            let advice = "option cuda_kernel has no effect until a ping with a CUDA stream has prepared the GPU";
            self.kernel_advice.call_once(|| log::warn!("{advice}"));
        }
        let segments: Vec<_> = batch.iter().flat_map(|transfer| &transfer.segments).collect();
        // SAFETY: each transfer holds its host side and its lease, and outlives the drain below.
        let outcomes = unsafe {
            if stream.copy_together(direction, segments) {
                vec![Ok(()); batch.len()]
            } else {
                // Also after a refused batch, so that one request's bad span does not fail its neighbours.
                let each =
                    |transfer: &Transfer| transfer.segments.iter().try_for_each(|one| stream.copy(direction, one));
                batch.iter().map(each).collect()
            }
        };
        stream
            .drain()
            .map_err(|error| self.failure.get_or_init(|| error.context("the CUDA context is lost")).clone())?;
        Ok(outcomes)
    }
}
