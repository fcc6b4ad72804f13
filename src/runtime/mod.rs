//! Threads, requests, options, errors, logs and metrics: what every service is built on.

mod backoff;
mod callbacks;
#[expect(dead_code, reason = "some are for callers alone")]
pub mod codes;
mod condvar;
mod descriptors;
mod dispatch;
mod env;
mod error;
mod eventfd;
pub mod fork;
mod job;
pub mod logger;
pub mod metrics;
mod option_owners;
mod options;
pub mod options_file;
mod output;
mod queue;
mod request;
mod retry;
mod scope;
mod semaphore;
mod single_flight;
mod submit;
mod text;
pub mod threads;
mod ttl_cache;
pub mod units;
mod usage;

use std::any::{Any, TypeId};
use std::collections::HashMap;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::Semaphore;

pub use self::backoff::Backoff;
pub use self::condvar::Condvar;
pub use self::descriptors::{DescriptorUse, Descriptors, Waiters, descriptor_limit};
pub use self::env::Env;
pub use self::error::{Error, Result, Retry, Status, c_line, causes};
pub use self::eventfd::EventFd;
pub use self::job::{Job, in_parallel};
pub use self::options::{Options, locate, nearest};
pub use self::output::{Entry, EntryKind, Output};
pub use self::queue::Queue;
pub use self::request::{Outcome, Request, past_cutoff};
pub use self::retry::{Attempts, RetryPolicy};
pub use self::scope::{Guard, Scope};
pub use self::semaphore::{Permit, PrioritySemaphore};
pub use self::single_flight::{Follower, Leader, SingleFlight};
pub use self::submit::{Callback, Delivery, Launch, Operation, Submit, panic_error};
pub use self::text::{decode, read_secret, read_settings};
pub use self::ttl_cache::TtlCache;
use self::units::{MIB, TIB};

/// How long release waits for a thread that holds nothing of the caller's, such as one stuck in a DNS lookup.
const SHUTDOWN_GRACE: Duration = Duration::from_secs(1);

/// For DNS lookups and credential files, and to stand in for an I/O thread that has to wait.
const HELPER_THREADS: usize = 64;

/// Lets a higher layer take its options, and attach its state to a new runtime.
pub type Setup = fn(&Shared, &mut Options) -> Result<()>;

/// The parts of a runtime that its handles use.
#[derive(Clone)]
pub struct Shared {
    tokio: OnceLock<tokio::runtime::Handle>,
    dispatcher: Arc<dispatch::Dispatcher>,
    pub metrics: Arc<metrics::Metrics>,
    /// Bytes that Ferry may hold on the way to or from the caller.
    pub memory: Arc<PrioritySemaphore>,
    pub descriptors: Arc<Descriptors>,
    max_requests: usize,
    slots: Arc<Semaphore>,
    usage: Arc<usage::Usage>,
    attachments: Arc<Mutex<HashMap<TypeId, Arc<dyn Any + Send + Sync>>>>,
}

impl Shared {
    pub fn tokio(&self) -> &tokio::runtime::Handle {
        self.tokio.get().expect("it is set before any scope exists")
    }

    /// This runtime's one `T`, for a higher layer's state. It is dropped when the runtime is released.
    pub fn attachment<T: Any + Send + Sync>(&self, new: impl FnOnce() -> T) -> Arc<T> {
        let attachment = self.attachments.lock().entry(TypeId::of::<T>()).or_insert_with(|| Arc::new(new())).clone();
        attachment.downcast().expect("attachments are filed by type")
    }

    /// The `T` that a layer's `Setup` attached. `Closed` once the runtime has been released.
    pub fn attached<T: Any + Send + Sync>(&self) -> Result<Arc<T>> {
        let attachment = self.attachments.lock().get(&TypeId::of::<T>()).cloned();
        attachment.and_then(|found| found.downcast().ok()).ok_or_else(|| Status::Closed.error("the runtime is closed"))
    }
}

impl Scope {
    /// The runtime's scope as a new handle should see it: with the option `label`, one with metrics of its own.
    pub fn labelled(self: &Arc<Self>, options: &mut Options) -> Result<Arc<Self>> {
        let Some(label) = options.text("label") else { return Ok(self.clone()) };
        let metrics = self.runtime().metrics.labelled(&label)?;
        let usage = usage::Usage::new(&metrics).into();
        Ok(self.with_runtime(Shared { usage, metrics, ..Shared::clone(self.runtime()) }))
    }
}

pub struct Runtime {
    scope: Arc<Scope>,
    tokio: Option<tokio::runtime::Runtime>,
}

impl Runtime {
    pub fn new(mut options: Options, layers: &[Setup]) -> Result<Self> {
        logger::install();
        let io_threads = options.count("io_threads", 4, 1..=1024)?;
        let callback_threads = options.count("callback_threads", 2, 1..=1024)?;
        let shared = Self::configure(options, layers)?;

        fork::claim();
        let mut builder = tokio::runtime::Builder::new_multi_thread();
        builder.worker_threads(io_threads).max_blocking_threads(HELPER_THREADS).enable_all();
        builder.thread_name("ferry-io").on_thread_start(threads::on_io_thread_start);
        // Tokio panics when it needs a helper, has none and can start none. So one starts now, and none ends.
        builder.thread_keep_alive(Duration::from_secs(u32::MAX.into()));
        let mut start = || builder.build().inspect(|tokio| drop(tokio.spawn_blocking(|| ())));
        let tokio = catch_unwind(AssertUnwindSafe(|| threads::with_signals_blocked(&mut start)))
            .unwrap_or_else(|_| Err(std::io::Error::other("the process may start no more threads")))
            .map_err(|error| Error::from(error).context("starting I/O threads"))?;
        shared.dispatcher.start(callback_threads)?;
        let _ = shared.tokio.set(tokio.handle().clone());
        Ok(Self { scope: Scope::root(Arc::new(shared)), tokio: Some(tokio) })
    }

    /// A runtime with no threads. Its work and its callbacks are tasks of `executor`, and follow that one's clock.
    #[cfg(test)]
    pub fn on(executor: tokio::runtime::Handle, options: Options, layers: &[Setup]) -> Result<Self> {
        let shared = Self::configure(options, layers)?;
        let _ = shared.tokio.set(executor);
        Ok(Self { scope: Scope::root(Arc::new(shared)), tokio: None })
    }

    /// It starts nothing, so that a bad option leaves the process as it was.
    fn configure(mut options: Options, layers: &[Setup]) -> Result<Shared> {
        let max_requests = options.count("max_requests", 65536, 1..=1 << 24)?;
        let metrics = Arc::<metrics::Metrics>::default();
        let shared = Shared {
            tokio: OnceLock::new(),
            dispatcher: Arc::default(),
            memory: PrioritySemaphore::new(options.size("memory_budget", 256 * MIB, MIB..=TIB)?, &metrics, "memory"),
            descriptors: Descriptors::new(&mut options, &metrics)?,
            max_requests,
            slots: Arc::new(Semaphore::new(max_requests)),
            usage: usage::Usage::new(&metrics).into(),
            metrics,
            attachments: Arc::default(),
        };
        layers.iter().try_for_each(|setup| setup(&shared, &mut options))?;
        options.finish().map(|()| shared)
    }

    pub fn scope(&self) -> &Arc<Scope> {
        &self.scope
    }
}

impl Drop for Runtime {
    fn drop(&mut self) {
        self.scope.begin_close();
        // If no thread can be started below, the closure is dropped here, where Tokio's destructor must not run.
        let (scope, tokio) = (self.scope.clone(), std::mem::ManuallyDrop::new(self.tokio.take()));
        let stop = move || {
            scope.close();
            if let Some(tokio) = std::mem::ManuallyDrop::into_inner(tokio) {
                tokio.shutdown_timeout(SHUTDOWN_GRACE);
            }
            scope.runtime().dispatcher.stop();
            let attachments = std::mem::take(&mut *scope.runtime().attachments.lock());
            drop(attachments);
        };
        if !threads::must_not_wait_for_close() {
            stop();
        } else if let Err(error) = threads::spawn("ferry-release", stop) {
            log::error!("the runtime's threads are left running: {error}");
        }
    }
}
