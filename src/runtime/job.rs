//! The worker's side of a request. A `Job` is a lease: dropping the last clone completes the request.

use std::future::Future;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;
use tokio::time::Instant;

use tokio::task::JoinSet;

use super::request::{Failure, ItemResult, Progress, Request};
use super::scope::Guard;
use super::submit::{Delivery, Slot};
use super::{Error, Output, Result, Status};

#[derive(Clone)]
pub struct Job(Arc<Lease>);

pub(super) struct Lease {
    pub request: Arc<Request>,
    pub operation: &'static str,
    pub flags: u32,
    pub priority: u32,
    pub submitted: Instant,
    pub timeout: Option<Duration>,
    pub guard: Guard,
    pub delivery: Option<(Delivery, Slot)>,
}

impl Job {
    pub(super) fn new(lease: Lease) -> Self {
        Self(Arc::new(lease))
    }

    /// For work that no caller waits for.
    pub fn background(guard: Guard, priority: u32) -> Self {
        let request = Arc::new(Request::new(0, 0, guard.scope().child_token()));
        Self::new(Lease {
            request,
            operation: "",
            flags: 0,
            priority,
            submitted: Instant::now(),
            timeout: None,
            guard,
            delivery: None,
        })
    }

    /// For one step of this job's work, which counts as a request and uses none of the caller's memory.
    pub fn part(&self, operation: &'static str, flags: u32, items: usize) -> Self {
        let request = Arc::new(Request::new(items, 0, self.0.request.cancel.child_token()));
        let (guard, submitted) = (self.0.guard.clone(), Instant::now());
        Self::new(Lease { request, operation, flags, submitted, guard, delivery: None, ..*self.0 })
    }

    /// Gives the reason for which a part's work is about to be dropped.
    pub fn stop(&self, reason: Error) {
        let _ = self.0.request.stopped.set(reason.into());
    }

    pub fn has_flag(&self, flag: u32) -> bool {
        self.0.flags & flag != 0
    }

    pub fn item_count(&self) -> usize {
        self.0.request.item_count()
    }

    pub fn priority(&self) -> u32 {
        self.0.priority
    }

    pub fn progress(&self) -> &Progress {
        &self.0.request.progress
    }

    /// A clone makes the handle's close wait for some clean-up, without delaying this request.
    pub fn guard(&self) -> &Guard {
        &self.0.guard
    }

    /// Why the work was stopped, for destructors that run because it was.
    pub fn stopped(&self) -> Option<Status> {
        self.0.request.stopped.get().map(|outcome| outcome.status)
    }

    pub fn timeout(&self) -> Option<Duration> {
        self.0.timeout
    }

    /// Records an item's byte count or error. The first result for an item stands, and a later one gives false.
    pub fn finish(&self, item: usize, result: Result<u64>) -> bool {
        self.0.request.items[item].set(result)
    }

    /// Says that the items after this one are no longer wanted.
    pub fn cut_off_after(&self, item: usize) {
        self.0.request.cutoff.fetch_min(item, SeqCst);
    }

    pub fn is_past_cutoff(&self, item: usize) -> bool {
        item > self.0.request.cutoff.load(SeqCst)
    }

    /// Has a callback thread make `call`, which must own a clone of the job.
    pub fn call_host(&self, call: impl FnOnce() + Send + 'static) {
        self.0.request.call_host(self.0.guard.scope(), call);
    }

    pub fn set_output(&self, output: Output) {
        let _ = self.0.request.output.set(output);
    }
}

/// Runs futures as tasks, at most `window` at a time. The first error, or dropping this future, stops them all.
pub async fn in_parallel<T, F>(
    window: usize,
    mut work: impl Iterator<Item = F>,
    mut on_result: impl FnMut(T),
) -> Result<()>
where
    T: Send + 'static,
    F: Future<Output = Result<T>> + Send + 'static,
{
    if work.size_hint().1 == Some(1) {
        let Some(only) = work.next() else { return Ok(()) };
        return only.await.map(on_result);
    }
    let mut running = JoinSet::new();
    loop {
        for next in work.by_ref().take(window.max(1) - running.len()) {
            running.spawn(next);
        }
        let Some(finished) = running.join_next().await else { return Ok(()) };
        on_result(finished??);
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        if self.operation.is_empty() {
            return;
        }
        let request = self.request.clone();
        let status = request.conclude();
        let scope = self.guard.scope();
        scope.runtime().usage.record((scope.service(), self.operation, status), &request, self.submitted.elapsed());
        if matches!(status, Status::Denied | Status::Partial) {
            let denied = request.items.iter().filter_map(ItemResult::get).find(|item| item.status == Status::Denied);
            denied
                .or(request.stopped.get().map(Failure::outcome))
                .and_then(|item| item.error)
                .inspect(|why| scope.warn_denied(why));
        }
        let Some((delivery, slot)) = self.delivery.take() else { return };
        // In each case the slot is free by the time the caller learns of the completion and can submit again.
        let callback = match delivery {
            Delivery::Queue(queue) => return queue.push(request, status, slot),
            Delivery::Callback(callback) => callback,
            Delivery::Wait => {
                let mut callbacks = request.callbacks.lock();
                let Some(added) = callbacks.added.take() else {
                    drop(slot);
                    request.mark_done(status);
                    drop(callbacks);
                    return request.mark_delivered();
                };
                added
            }
        };
        request.mark_done(status);
        let guard = self.guard.clone();
        self.request.call_host(scope, move || {
            drop(slot);
            callback(&request);
            request.mark_delivered();
            drop(guard);
        });
    }
}
