//! Threads, requests, options, errors, logs and metrics: what every service is built on.

#[expect(dead_code, reason = "some are for callers alone")]
pub mod codes;
mod dispatch;
mod env;
mod error;
mod eventfd;
pub mod fork;
mod gate;
mod job;
pub mod logger;
pub mod metrics;
mod options;
mod output;
mod queue;
mod request;
mod scope;
mod submit;
pub mod threads;
pub mod units;
mod usage;

use std::any::{Any, TypeId};
use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::Semaphore;

pub use self::env::Env;
pub use self::error::{Error, Result, Retry, Status, c_line, causes};
pub use self::eventfd::EventFd;
pub use self::gate::{Gate, Permit};
pub use self::job::{Job, in_parallel};
pub use self::options::{Options, nearest};
pub use self::output::{Entry, EntryKind, Output, ferry_entry};
pub use self::queue::Queue;
pub use self::request::{Outcome, Request};
pub use self::scope::{Guard, Scope};
pub use self::submit::{Delivery, Launch, Operation, Submit, panic_error};
use self::units::{KIB, MIB, TIB};

/// How long release waits for a thread that holds nothing of the caller's, such as one stuck in a DNS lookup.
const SHUTDOWN_GRACE: Duration = Duration::from_secs(1);

/// The parts of a runtime that its handles use.
pub struct Shared {
    pub tokio: tokio::runtime::Handle,
    pub dispatcher: Arc<dispatch::Dispatcher>,
    pub metrics: metrics::Metrics,
    /// Bytes that Ferry may hold on the way to or from the caller.
    pub memory: Arc<Gate>,
    /// Bytes of pinned memory for staging device transfers.
    pub pinned_pool: u64,
    /// Bytes a second that bulk transfers may move while they give way.
    pub bulk_rate: u64,
    max_requests: usize,
    slots: Arc<Semaphore>,
    usage: usage::Usage,
    attachments: Mutex<HashMap<TypeId, Arc<dyn Any + Send + Sync>>>,
}

impl Shared {
    /// This runtime's one `T`, for a higher layer's state. It is dropped when the runtime is released.
    pub fn attachment<T: Any + Send + Sync>(&self, new: impl FnOnce() -> T) -> Arc<T> {
        let attachment = self.attachments.lock().entry(TypeId::of::<T>()).or_insert_with(|| Arc::new(new())).clone();
        attachment.downcast().expect("attachments are filed by type")
    }
}

pub struct Runtime {
    scope: Arc<Scope>,
    tokio: Option<tokio::runtime::Runtime>,
}

impl Runtime {
    pub fn new(mut options: Options) -> Result<Self> {
        logger::install();
        let io_threads = options.count("io_threads", 4, 1..=1024)?;
        let callback_threads = options.count("callback_threads", 2, 1..=1024)?;
        let file_threads = options.count("file_threads", 16, 1..=1024)?;
        let max_requests = options.count("max_requests", 65536, 1..=1 << 24)?;
        let memory_budget = options.size("memory_budget", 256 * MIB, MIB..=TIB)?;
        let pinned_pool = options.size("pinned_pool", 64 * MIB, 256 * KIB..=TIB)?;
        let bulk_rate = options.size("bulk_rate", 256 * MIB, MIB..=TIB)?;
        options.finish()?;

        fork::claim();
        let mut builder = tokio::runtime::Builder::new_multi_thread();
        builder.worker_threads(io_threads).max_blocking_threads(file_threads).enable_all();
        builder.thread_name("ferry-io").on_thread_start(threads::on_io_thread_start);
        let tokio = threads::with_signals_blocked(|| builder.build())
            .map_err(|error| Error::from(error).context("starting I/O threads"))?;
        let metrics = metrics::Metrics::default();
        let shared = Shared {
            tokio: tokio.handle().clone(),
            dispatcher: dispatch::Dispatcher::start(callback_threads)?,
            memory: Gate::new(memory_budget, &metrics, "memory"),
            pinned_pool,
            bulk_rate,
            max_requests,
            slots: Arc::new(Semaphore::new(max_requests)),
            usage: usage::Usage::new(&metrics),
            metrics,
            attachments: Mutex::default(),
        };
        Ok(Self { scope: Scope::root(Arc::new(shared)), tokio: Some(tokio) })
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
