//! A copy of device spans in ordinary memory, for a put that needs its bytes more than once.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use futures_util::{StreamExt, TryStreamExt, stream};
use tokio::sync::OnceCell;

use super::buffer::DeviceBuffer;
use super::pinned::Mapping;
use crate::memory::{Buffer, ByteStream, Source, Spans, io};
use crate::runtime::codes::FERRY_MEMORY_HOST;
use crate::runtime::metrics::Metrics;
use crate::runtime::{Permit, PrioritySemaphore, Result};

/// When no copy has got its memory for this long, a stalled server holds it. Reading twice is better than waiting.
const STALL: Duration = Duration::from_secs(1);

/// The memory that a runtime's copies share. Nothing else draws on it, so its holders never wait for one another.
pub struct HostCopyBudget {
    semaphore: Arc<PrioritySemaphore>,
    grants: AtomicU64,
}

impl HostCopyBudget {
    pub fn new(size: u64, metrics: &Metrics) -> Self {
        Self { semaphore: PrioritySemaphore::new(size, metrics, "host_copy"), grants: AtomicU64::new(0) }
    }

    async fn take(&self, priority: u32, size: u64, may_wait: bool) -> Option<Permit> {
        if !(1..=self.semaphore.capacity()).contains(&size) {
            return None;
        }
        let permit =
            if may_wait { self.wait(priority, size).await } else { self.semaphore.try_acquire(priority, size) };
        permit.inspect(|_| _ = self.grants.fetch_add(1, Relaxed))
    }

    async fn wait(&self, priority: u32, size: u64) -> Option<Permit> {
        let mut permit = std::pin::pin!(self.semaphore.acquire(priority, size));
        loop {
            let grants = self.grants.load(Relaxed);
            match tokio::time::timeout(STALL, &mut permit).await {
                Err(_) if self.grants.load(Relaxed) != grants => {}
                permit => return permit.ok(),
            }
        }
    }
}

/// While one lives, its source's first read copies all of it to the host, and every read is served from there.
pub struct HostCopy {
    device: DeviceBuffer,
    /// `None` if there was no room, and so each read goes to the device.
    copy: OnceCell<Option<Buffer>>,
}

impl HostCopy {
    /// `None` unless `source` has device spans. It reads nothing yet.
    pub fn of(source: &dyn Source) -> Option<Arc<Self>> {
        let device = source.as_buffer()?.device()?;
        let mut shared = device.leased.host_copy.lock();
        let copy = shared.upgrade().unwrap_or_else(|| Arc::new(Self { device: device.clone(), copy: OnceCell::new() }));
        *shared = Arc::downgrade(&copy);
        Some(copy)
    }

    /// Like `of`, but waits for room and copies now. The caller must hold nothing that another put needs.
    pub async fn made_of(source: &dyn Source) -> Result<Option<Arc<Self>>> {
        let Some(copy) = Self::of(source) else { return Ok(None) };
        copy.get(true).await?;
        Ok(Some(copy))
    }

    pub(super) fn had_no_room(&self) -> bool {
        matches!(self.copy.get(), Some(None))
    }

    pub(super) fn read(self: Arc<Self>, range: Range<u64>) -> ByteStream {
        // A reader may hold a connection or a place in a disk's queue, so it does not wait for room.
        let frames = async move {
            Result::<ByteStream>::Ok(match self.get(false).await? {
                Some(copy) => copy.read(range),
                None => self.device.clone().read_staged(range),
            })
        };
        stream::once(frames).try_flatten().boxed()
    }

    async fn get(&self, may_wait: bool) -> Result<&Option<Buffer>> {
        self.copy.get_or_try_init(|| self.make(may_wait)).await
    }

    async fn make(&self, may_wait: bool) -> Result<Option<Buffer>> {
        let (device, size) = (&self.device, self.device.leased.spans.size());
        let permit = device.regions.host_copies.take(device.job().priority(), size, may_wait).await;
        let Some(permit) = permit else { return Ok(None) };
        let Ok(mapping) = Mapping::anonymous(size) else { return Ok(None) };
        let mut spans = Spans::default();
        // SAFETY: the buffer keeps the mapping.
        unsafe { spans.push(mapping.start, size, FERRY_MEMORY_HOST) }?;
        let copy = Buffer::kept_by(Arc::new((mapping, permit)), spans, Default::default(), false);
        io::pump(device.clone().read_staged(0..size), &copy, 0..size, None).await?;
        Ok(Some(copy))
    }
}
