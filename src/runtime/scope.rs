//! The life of a handle: everything that runs on its behalf is counted, so that close can stop it and wait.

use std::ffi::CStr;
use std::future::Future;
use std::sync::Arc;
use std::time::Duration;
use tokio::time::Instant;

use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;

use super::{Condvar, Error, Result, Shared, Status, threads};

const WARNING_INTERVAL: Duration = Duration::from_secs(60);

pub struct Scope {
    runtime: Arc<Shared>,
    parent: Option<Arc<Scope>>,
    service: &'static str,
    name: String,
    default_timeout: Option<Duration>,
    closing: CancellationToken,
    active: Mutex<usize>,
    idle: Condvar,
    /// The latest failure that was retried.
    trouble: Mutex<Option<(Instant, String)>>,
    warned_of_denial: Mutex<Option<Instant>>,
}

impl Scope {
    pub(super) fn root(runtime: Arc<Shared>) -> Arc<Self> {
        Self::new(runtime, None, "runtime", "the runtime".to_owned(), None)
    }

    /// A scope that closes when this one does. `name`, usually a URL, appears in error text and must hold no secret.
    pub fn child(
        self: &Arc<Self>,
        service: &'static str,
        name: String,
        default_timeout: Option<Duration>,
    ) -> Result<Arc<Self>> {
        let _open = self.enter()?;
        Ok(Self::new(self.runtime.clone(), Some(self.clone()), service, name, default_timeout))
    }

    /// A child that differs from this scope only in its `Shared`.
    pub(super) fn with_runtime(self: &Arc<Self>, runtime: Shared) -> Arc<Self> {
        Self::new(runtime.into(), Some(self.clone()), self.service, self.name.clone(), None)
    }

    fn new(
        runtime: Arc<Shared>,
        parent: Option<Arc<Self>>,
        service: &'static str,
        name: String,
        default_timeout: Option<Duration>,
    ) -> Arc<Self> {
        let closing = parent.as_ref().map(|parent| parent.child_token()).unwrap_or_default();
        Arc::new(Self {
            runtime,
            parent,
            service,
            name,
            default_timeout,
            closing,
            active: Mutex::new(0),
            idle: Condvar::new(),
            trouble: Mutex::default(),
            warned_of_denial: Mutex::default(),
        })
    }

    pub fn runtime(&self) -> &Arc<Shared> {
        &self.runtime
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    pub fn service(&self) -> &'static str {
        self.service
    }

    /// For work that another handle's request does with this one.
    pub async fn unless_closed<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        tokio::select! {
            biased;
            () = self.closing() => Err(Status::Cancelled.error(format!("{} was closed", self.name))),
            result = work => result,
        }
    }

    pub fn default_timeout(&self) -> Option<Duration> {
        self.default_timeout
    }

    pub(super) fn child_token(&self) -> CancellationToken {
        self.closing.child_token()
    }

    /// Keeps a failure that is being retried, so that a request which runs out of time meanwhile can say why.
    pub fn note_trouble(&self, error: &Error) {
        *self.trouble.lock() = Some((Instant::now(), error.message.clone()));
    }

    /// A caller that takes every failure for a miss would never learn of a wrong secret otherwise.
    pub(super) fn warn_denied(&self, why: &CStr) {
        let mut warned = self.warned_of_denial.lock();
        if warned.is_none_or(|when| when.elapsed() >= WARNING_INTERVAL) {
            *warned = Some(Instant::now());
            drop(warned);
            log::warn!("{} denies access: {}", self.name, why.to_string_lossy());
        }
    }

    pub(super) fn trouble_since(&self, since: Instant) -> Option<String> {
        self.lineage().find_map(|scope| Some(scope.trouble.lock().clone().filter(|(when, _)| *when >= since)?.1))
    }

    pub fn is_closed(&self) -> bool {
        self.closing.is_cancelled()
    }

    /// Resolves once close has been called.
    pub async fn closing(&self) {
        self.closing.cancelled().await;
    }

    /// Close waits until the guard is dropped.
    pub fn enter(self: &Arc<Self>) -> Result<Guard> {
        // Counted before the check, so a close either sees this guard or is seen by it.
        let guard = Guard::new(self);
        if self.is_closed() { Err(Status::Closed.error(format!("{} is closed", self.name))) } else { Ok(guard) }
    }

    /// Runs background work that is dropped when the scope closes.
    pub fn spawn(self: &Arc<Self>, work: impl Future<Output = ()> + Send + 'static) -> Result<()> {
        let scope = self.clone();
        self.enter()?.spawn(async move { _ = scope.closing.run_until_cancelled(work).await });
        Ok(())
    }

    /// Refuses new work and cancels the rest, without waiting.
    pub fn begin_close(&self) {
        self.closing.cancel();
    }

    /// `Ok` once everything has ended, or `Pending` on a thread that must not wait for that.
    pub fn close(&self) -> Status {
        self.begin_close();
        if threads::must_not_wait_for_close() {
            return Status::Pending;
        }
        self.idle.wait_while(&mut self.active.lock(), |active| *active > 0);
        Status::Ok
    }

    #[cfg(test)]
    pub fn is_idle(&self) -> bool {
        *self.active.lock() == 0
    }

    fn lineage(&self) -> impl Iterator<Item = &Self> {
        std::iter::successors(Some(self), |scope| scope.parent.as_deref())
    }
}

/// Keeps a scope's close, and so the runtime's threads, waiting.
pub struct Guard(Arc<Scope>);

impl Guard {
    fn new(scope: &Arc<Scope>) -> Self {
        scope.lineage().for_each(|scope| *scope.active.lock() += 1);
        Self(scope.clone())
    }

    pub fn scope(&self) -> &Arc<Scope> {
        &self.0
    }

    /// Runs work that close waits for and does not stop. It must end by itself, soon after the scope closes.
    pub fn spawn(self, work: impl Future<Output = ()> + Send + 'static) {
        self.0.runtime.tokio().clone().spawn(async move {
            work.await;
            drop(self);
        });
    }
}

impl Clone for Guard {
    fn clone(&self) -> Self {
        Self::new(&self.0)
    }
}

impl Drop for Guard {
    fn drop(&mut self) {
        for scope in self.0.lineage() {
            let mut active = scope.active.lock();
            *active -= 1;
            if *active == 0 {
                scope.idle.notify_all();
            }
        }
    }
}
