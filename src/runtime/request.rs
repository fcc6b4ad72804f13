//! The caller's side of a request: its results, and waiting for them.

use std::any::Any;
use std::ffi::{CStr, CString};
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::sync::{Arc, LazyLock, OnceLock};
use std::time::Duration;

use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;

use super::callbacks::Callbacks;
use super::{Condvar, Error, Output, Result, Status, c_line, threads};

#[derive(Clone, Copy)]
pub struct Outcome<'a> {
    pub status: Status,
    pub bytes: u64,
    pub error: Option<&'a CStr>,
}

pub(super) struct Failure {
    pub status: Status,
    bytes: u64,
    message: CString,
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self { status: error.status, bytes: error.size, message: c_line(&error.message) }
    }
}

impl Failure {
    pub fn outcome(&self) -> Outcome<'_> {
        Outcome { status: self.status, bytes: self.bytes, error: Some(&self.message) }
    }
}

/// An item's result, which is read only after all work has ended. A `OnceLock` for a success would be a tenth of a lookup.
#[derive(Default)]
pub(super) struct ItemResult {
    is_set: AtomicBool,
    bytes: AtomicU64,
    failure: OnceLock<Box<Failure>>,
}

impl ItemResult {
    /// False if it has been set before.
    pub fn set(&self, result: Result<u64>) -> bool {
        let is_first = !self.is_set.swap(true, Relaxed);
        match result {
            Ok(bytes) if is_first => self.bytes.store(bytes, Relaxed),
            Err(error) if is_first => _ = self.failure.set(Box::new(error.into())),
            _ => {}
        }
        is_first
    }

    pub fn get(&self) -> Option<Outcome<'_>> {
        let success = || Outcome { status: Status::Ok, bytes: self.bytes.load(Relaxed), error: None };
        self.is_set.load(Relaxed).then(|| self.failure.get().map_or_else(success, |failure| failure.outcome()))
    }
}

/// The result of an item that is not run, or not to its end, because an earlier one has failed.
pub fn past_cutoff() -> Error {
    Status::Cancelled.error("an earlier item failed")
}

static PAST_CUTOFF: LazyLock<Failure> = LazyLock::new(|| past_cutoff().into());

#[derive(Default)]
pub struct Progress {
    pub bytes_done: AtomicU64,
    pub bytes_total: AtomicU64,
    pub files_done: AtomicU64,
    pub files_total: AtomicU64,
}

pub struct Request {
    pub user: usize,
    pub progress: Progress,
    pub(super) items: Box<[ItemResult]>,
    pub(super) output: OnceLock<Output>,
    /// Why the work ended early. Items that have no outcome of their own take this one.
    pub(super) stopped: OnceLock<Failure>,
    /// The last item that is wanted.
    pub(super) cutoff: AtomicUsize,
    attachment: OnceLock<Arc<dyn Any + Send + Sync>>,
    pub(super) cancel: CancellationToken,
    /// Set when the last lease has gone.
    status: OnceLock<Status>,
    pub(super) callbacks: Mutex<Callbacks>,
    pub(super) wake: Condvar,
}

impl Request {
    pub(super) fn new(items: usize, user: usize, cancel: CancellationToken) -> Self {
        Self {
            user,
            progress: Progress::default(),
            items: (0..items).map(|_| ItemResult::default()).collect(),
            output: OnceLock::new(),
            stopped: OnceLock::new(),
            cutoff: usize::MAX.into(),
            attachment: OnceLock::new(),
            cancel,
            status: OnceLock::new(),
            callbacks: Mutex::default(),
            wake: Condvar::new(),
        }
    }

    pub fn cancel(&self) {
        self.cancel.cancel();
    }

    /// Gives it something for its service to find again, which unlike its output is there from the start.
    pub fn attach(&self, attachment: Arc<dyn Any + Send + Sync>) {
        let _ = self.attachment.set(attachment);
    }

    pub fn attachment<T: Any + Send + Sync>(&self) -> Option<Arc<T>> {
        self.attachment.get()?.clone().downcast().ok()
    }

    pub fn is_done(&self) -> bool {
        self.status.get().is_some()
    }

    /// The outcome, or `Pending` if there is none within `timeout`.
    pub fn wait(&self, timeout: Option<Duration>) -> Result<Status> {
        if threads::must_not_block() {
            return match self.status.get() {
                Some(status) => Ok(*status),
                None if timeout == Some(Duration::ZERO) => Ok(Status::Pending),
                None => Err(Status::WouldDeadlock.error("cannot wait for an unfinished request inside a callback")),
            };
        }
        let mut callbacks = self.callbacks.lock();
        wait_while(&self.wake, &mut callbacks, timeout, |callbacks| !callbacks.is_delivered);
        Ok(self.status.get().copied().filter(|_| callbacks.is_delivered).unwrap_or(Status::Pending))
    }

    pub fn item_count(&self) -> usize {
        self.items.len()
    }

    /// `None` before completion.
    pub fn item(&self, index: usize) -> Result<Option<Outcome<'_>>> {
        let count = self.items.len();
        if index >= count {
            return Err(Error::invalid(format!("no item {index}: the request has {count}")));
        }
        Ok(self.status.get().and_then(|_| self.outcome(index).or(self.stopped.get().map(Failure::outcome))))
    }

    /// `None` if the work has not come to it.
    pub(super) fn outcome(&self, index: usize) -> Option<Outcome<'_>> {
        self.items[index].get().or_else(|| (index > self.cutoff.load(SeqCst)).then(|| PAST_CUTOFF.outcome()))
    }

    pub fn ok_prefix(&self) -> usize {
        let is_ok = |item: &&ItemResult| item.get().is_some_and(|outcome| outcome.status == Status::Ok);
        if self.is_done() { self.items.iter().take_while(is_ok).count() } else { 0 }
    }

    /// The first item that did not succeed, once the request is complete.
    pub fn first_failure(&self) -> Option<Outcome<'_>> {
        self.item(self.ok_prefix()).ok().flatten()
    }

    pub fn output(&self) -> Option<&Output> {
        self.status.get().and_then(|_| self.output.get())
    }

    /// Works out the request's status from its items'.
    pub(super) fn conclude(&self) -> Status {
        let mut statuses = (0..self.items.len()).map(|index| Some(self.outcome(index)?.status));
        let first = statuses.next().unwrap_or(Some(Status::Ok));
        let join = |all, own| Some(if all == own? { all } else { Status::Partial });
        first.and_then(|first| statuses.try_fold(first, join)).unwrap_or_else(|| {
            self.stopped.get_or_init(|| Status::Internal.error("the work ended without a result").into()).status
        })
    }

    pub(super) fn mark_done(&self, status: Status) {
        let _ = self.status.set(status);
    }

    pub(super) fn mark_delivered(&self) {
        self.callbacks.lock().is_delivered = true;
        self.wake.notify_all();
    }
}

/// Waits while `blocked`, for at most `timeout` if there is one.
pub(super) fn wait_while<T>(
    wake: &Condvar,
    state: &mut parking_lot::MutexGuard<'_, T>,
    timeout: Option<Duration>,
    blocked: impl FnMut(&mut T) -> bool,
) {
    match timeout {
        None => wake.wait_while(state, blocked),
        Some(Duration::ZERO) => {}
        Some(timeout) => wake.wait_while_for(state, blocked, timeout),
    }
}
