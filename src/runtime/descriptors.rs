//! One budget for the sockets and files that a runtime's transfers hold open, so that the host has some left.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use tokio::sync::Notify;

use super::codes::{FERRY_PRIORITY_BULK, FERRY_PRIORITY_GET};
use super::metrics::Metrics;
use super::units::parse_count;
use super::{Options, Permit, PrioritySemaphore, Result, Status};

const LEAST: u64 = 16;
/// Streams and watches keep theirs for as long as their caller likes, so a wait may have no end.
const LONGEST_WAIT: Duration = Duration::from_secs(60);

#[derive(Clone, Copy)]
#[repr(u32)]
pub enum DescriptorUse {
    /// Its holder needs no other to finish.
    Transfer = FERRY_PRIORITY_GET,
    /// Its holder waits for a transfer, or for a peer. These leave an eighth of the budget to transfers.
    Held = FERRY_PRIORITY_BULK,
}

pub struct Descriptors {
    budget: Arc<PrioritySemaphore>,
    pub waiters: Waiters,
    /// Asks for the idle connections to be closed.
    pub wanted: Notify,
}

#[derive(Default)]
pub struct Waiters(AtomicUsize);

impl Waiters {
    pub fn count(&self) -> usize {
        self.0.load(SeqCst)
    }

    /// Counts one until the result is dropped.
    pub fn enter(&self) -> impl Drop + '_ {
        struct Entered<'a>(&'a AtomicUsize);
        impl Drop for Entered<'_> {
            fn drop(&mut self) {
                self.0.fetch_sub(1, SeqCst);
            }
        }
        self.0.fetch_add(1, SeqCst);
        Entered(&self.0)
    }
}

/// The process's soft limit on open files.
pub fn descriptor_limit() -> u64 {
    let mut limit = libc::rlimit { rlim_cur: 1024, rlim_max: 0 };
    // SAFETY: the call only fills in the struct.
    unsafe { libc::getrlimit(libc::RLIMIT_NOFILE, &mut limit) };
    limit.rlim_cur.min(1 << 30)
}

impl Descriptors {
    pub(super) fn new(options: &mut Options, metrics: &Metrics) -> Result<Arc<Self>> {
        let (default, expected) = ((descriptor_limit() * 3 / 4).max(LEAST), format!("a whole number from {LEAST}"));
        let parse = |text: &str| parse_count(text).filter(|count| (LEAST..=u32::MAX.into()).contains(count));
        let limit = options.typed("max_descriptors", default, &"none", &expected, parse)?;
        let budget = PrioritySemaphore::new(limit, metrics, "descriptors");
        Ok(Arc::new(Self { budget, waiters: Waiters::default(), wanted: Notify::new() }))
    }

    pub fn try_take(&self, purpose: DescriptorUse) -> Option<Permit> {
        self.budget.try_acquire(purpose as u32, 1)
    }

    pub async fn take(&self, purpose: DescriptorUse) -> Result<Permit> {
        if let Some(permit) = self.try_take(purpose) {
            return Ok(permit);
        }
        let _waiting = self.waiters.enter();
        self.wanted.notify_waiters();
        tokio::time::timeout(LONGEST_WAIT, self.budget.acquire(purpose as u32, 1)).await.map_err(|_| {
            let limit = self.budget.capacity();
            Status::Busy.error(format!("{limit} sockets and files are open (ulimit -n, or option max_descriptors)"))
        })
    }
}
