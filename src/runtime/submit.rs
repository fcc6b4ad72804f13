//! Admits a request and supervises its work until it ends, is cancelled or runs out of time.

use std::future::Future;
use std::panic::AssertUnwindSafe;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;
use tokio::time::Instant;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use tokio::sync::OwnedSemaphorePermit;

use super::codes::*;
use super::job::{Job, Lease};
use super::metrics::Gauge;
use super::units::format_duration;
use super::{Error, Queue, Request, Result, Scope, Status};

const FLAG_NAMES: [(u32, &str); 11] = [
    (FERRY_FLAG_CUDA_STREAM, "FERRY_FLAG_CUDA_STREAM"),
    (FERRY_FLAG_ALLOW_SHORT, "FERRY_FLAG_ALLOW_SHORT"),
    (FERRY_FLAG_SINGLE_PUT, "FERRY_FLAG_SINGLE_PUT"),
    (FERRY_FLAG_CREATE_ONLY, "FERRY_FLAG_CREATE_ONLY"),
    (FERRY_FLAG_KEYS_ONLY, "FERRY_FLAG_KEYS_ONLY"),
    (FERRY_FLAG_RECURSIVE, "FERRY_FLAG_RECURSIVE"),
    (FERRY_FLAG_FOLDERS_ONLY, "FERRY_FLAG_FOLDERS_ONLY"),
    (FERRY_FLAG_TEXT, "FERRY_FLAG_TEXT"),
    (FERRY_FLAG_PREFIX, "FERRY_FLAG_PREFIX"),
    (FERRY_FLAG_PREFETCH, "FERRY_FLAG_PREFETCH"),
    (FERRY_FLAG_LOCAL, "FERRY_FLAG_LOCAL"),
];

pub type Callback = Box<dyn FnOnce(&Arc<Request>) + Send + Sync>;
type Executor = Box<dyn FnOnce(BoxFuture<'static, ()>)>;

#[derive(Default)]
pub enum Delivery {
    #[default]
    Wait,
    Callback(Callback),
    Queue(Arc<Queue>),
}

/// The caller's `ferry_submit`, checked.
#[derive(Default)]
pub struct Submit {
    pub flags: u32,
    pub priority: Option<u32>,
    /// The outer `None` means the operation's default, the inner one no limit.
    pub timeout: Option<Option<Duration>>,
    pub user: usize,
    pub delivery: Delivery,
    pub cuda_stream: Option<usize>,
}

/// What is fixed about one kind of request.
#[derive(Clone, Copy)]
pub struct Operation {
    /// Appears in metrics and error text.
    pub name: &'static str,
    /// The flags that it accepts.
    pub flags: u32,
    /// Its default priority.
    pub priority: u32,
}

/// One of the runtime's `max_requests`.
pub(super) struct Slot {
    _permit: OwnedSemaphorePermit,
    in_flight: Gauge,
}

impl Drop for Slot {
    fn drop(&mut self) {
        self.in_flight.dec();
    }
}

/// An admitted request that has not started, so that the caller can have its handle before any callback runs.
#[must_use]
pub struct Launch {
    pub request: Arc<Request>,
    work: BoxFuture<'static, ()>,
    executor: Executor,
}

impl Launch {
    /// Runs the work somewhere other than on Tokio. The executor must poll it to its end, inside Tokio's context.
    pub fn on(self, executor: impl FnOnce(BoxFuture<'static, ()>) + 'static) -> Self {
        Self { executor: Box::new(executor), ..self }
    }

    /// Begins on the caller's thread, which saves two wake-ups if the work need not wait. It must do little until it does.
    pub fn here_first(self, scope: &Scope) -> Self {
        let tokio = scope.runtime().tokio().clone();
        self.on(move |mut work| {
            let _context = tokio.enter();
            if (&mut work).now_or_never().is_none() {
                tokio.spawn(work);
            }
        })
    }

    pub fn start(self) {
        (self.executor)(self.work);
    }
}

impl Scope {
    /// Admits a request of `items` items. `work` reports each through the job; its error goes to those it did not.
    ///
    /// Cancelling drops the future, so anything that outlives it and touches the caller's memory must hold the job.
    /// The result must be started: a request that was admitted completes.
    pub fn submit<F>(
        self: &Arc<Self>,
        operation: Operation,
        submit: Submit,
        items: usize,
        work: impl FnOnce(Job) -> F + Send + 'static,
    ) -> Result<Launch>
    where
        F: Future<Output = Result<()>> + Send + 'static,
    {
        self.admit(operation, submit, items, Box::new(|job| work(job).boxed()))
    }

    /// Admits a request of one item, whose byte count or error `work` returns.
    pub fn submit_one<F>(
        self: &Arc<Self>,
        operation: Operation,
        submit: Submit,
        work: impl FnOnce(Job) -> F + Send + 'static,
    ) -> Result<Launch>
    where
        F: Future<Output = Result<u64>> + Send + 'static,
    {
        self.submit(operation, submit, 1, |job| async move {
            job.finish(0, work(job.clone()).await);
            Ok(())
        })
    }

    fn admit(self: &Arc<Self>, operation: Operation, submit: Submit, items: usize, work: Work) -> Result<Launch> {
        check_flags(operation, submit.flags)?;
        let guard = self.enter()?;
        if matches!(&submit.delivery, Delivery::Queue(queue) if queue.is_closed()) {
            return Err(Status::Closed.error("the completion queue is closed"));
        }
        let runtime = self.runtime();
        let permit = runtime.slots.clone().try_acquire_owned().map_err(|_| {
            Status::Busy.error(format!("{} requests are in flight (runtime option max_requests)", runtime.max_requests))
        })?;
        runtime.usage.in_flight.inc();
        let slot = Slot { _permit: permit, in_flight: runtime.usage.in_flight.clone() };

        let request = Arc::new(Request::new(items, submit.user, self.child_token()));
        request.callbacks.lock().accepts_one = matches!(submit.delivery, Delivery::Wait);
        let submitted = Instant::now();
        let timeout = submit.timeout.unwrap_or(self.default_timeout());
        let job = Job::new(Lease {
            request: request.clone(),
            operation: operation.name,
            flags: submit.flags,
            priority: submit.priority.unwrap_or(operation.priority),
            submitted,
            timeout,
            guard,
            delivery: Some((submit.delivery, slot)),
        });
        let timeout = timeout.map(|timeout| (submitted, timeout));
        let work = supervise(request.clone(), job, operation.name, timeout, work).boxed();
        let tokio = runtime.tokio().clone();
        Ok(Launch { request, work, executor: Box::new(move |work| drop(tokio.spawn(work))) })
    }
}

type Work = Box<dyn FnOnce(Job) -> BoxFuture<'static, Result<()>> + Send>;

async fn supervise(request: Arc<Request>, job: Job, name: &str, timeout: Option<(Instant, Duration)>, work: Work) {
    let scope = job.guard().scope();
    let expired = async {
        let Some((submitted, timeout)) = timeout else { return std::future::pending().await };
        tokio::time::sleep_until(submitted + timeout).await;
        let trouble = scope.trouble_since(submitted).map(|trouble| format!("; the latest failure there: {trouble}"));
        Status::Timeout.error(format!(
            "not finished within {}{}",
            format_duration(timeout),
            trouble.unwrap_or_default()
        ))
    };
    // Pinned out here, so that the reason is on record before the work is dropped.
    let mut work = pin!(AssertUnwindSafe(work(job.clone())).catch_unwind());
    let reason = tokio::select! {
        biased;
        () = request.cancel.cancelled() => {
            Status::Cancelled.error(if scope.is_closed() { "cancelled, because its handle was closed" } else { "cancelled" })
        }
        result = &mut work => match result {
            Ok(Ok(())) => return,
            Ok(Err(error)) => error,
            Err(panic) => panic_error(&*panic),
        },
        error = expired => error,
    };
    let _ = request.stopped.set(reason.context(format_args!("{name} on {}", scope.name())).into());
}

pub fn panic_error(panic: &(dyn std::any::Any + Send)) -> Error {
    let text = panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref::<&str>().copied());
    Status::Internal.error(format!("internal fault: {}", text.unwrap_or("panic")))
}

fn check_flags(operation: Operation, flags: u32) -> Result<()> {
    let refused = flags & !operation.flags;
    if refused == 0 {
        return Ok(());
    }
    let bit = 1 << refused.trailing_zeros();
    let name =
        FLAG_NAMES.iter().find(|(flag, _)| *flag == bit).map_or(format!("{bit:#x}"), |(_, name)| name.to_string());
    let valid: Vec<_> =
        FLAG_NAMES.iter().filter(|(flag, _)| operation.flags & flag != 0).map(|(_, name)| *name).collect();
    let valid = if valid.is_empty() { "no flags".to_owned() } else { valid.join(", ") };
    Err(Error::invalid(format!("flag {name} is not valid for {}, which takes {valid}", operation.name)))
}
