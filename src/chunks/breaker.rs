//! Fails fast while the store is down, so that a server prefills instead of waiting, and recovers by itself.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::BoxFuture;
use parking_lot::Mutex;

use crate::runtime::metrics::Gauge;
use crate::runtime::{Error, Job, Options, Result, Retry, Scope, Status};

/// Nothing is ever stored there. Being told so shows that the store is up and the bucket exists.
pub const PROBE_KEY: &str = ".ferry-probe";

/// A store that is full or throttles writes can still serve reads. One that fails reads is given neither.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub enum Access {
    Write,
    Read,
}

#[derive(Default)]
struct State {
    /// Items in a row that the store failed, after their retries, by `Access`.
    failures: [usize; 2],
    /// Items in a row that ran into the caller's deadline. That may just be short, so a probe decides.
    deadlines: usize,
    /// What is refused, and why. While it is set, a task is probing.
    open: Option<(Access, Error)>,
    probing: bool,
}

/// One attempt to reach the store.
pub type Probe = Box<dyn Fn() -> BoxFuture<'static, Result<()>> + Send + Sync>;

#[derive(Clone, Copy)]
pub struct BreakerOptions {
    /// 0 turns the breaker off.
    threshold: usize,
    probe_interval: Duration,
    /// How long the probe may take when it is to decide whether callers' timeouts mean an outage.
    suspicion_timeout: Duration,
}

impl BreakerOptions {
    const DEFAULT: Self =
        Self { threshold: 3, probe_interval: Duration::from_millis(500), suspicion_timeout: Duration::from_secs(3) };
    /// Passing over a tier costs less than waiting for it.
    pub const OF_TIER: Self = Self { suspicion_timeout: Duration::from_millis(500), ..Self::DEFAULT };

    pub fn new(options: &mut Options) -> Result<Self> {
        Ok(Self {
            threshold: options.count("breaker_failures", Self::DEFAULT.threshold, 0..=1_000_000)?,
            probe_interval: options.period("breaker_probe_interval", Self::DEFAULT.probe_interval)?,
            ..Self::DEFAULT
        })
    }
}

pub struct Breaker {
    scope: Arc<Scope>,
    /// What it guards, for errors and the log.
    name: String,
    probe: Probe,
    options: BreakerOptions,
    state: Mutex<State>,
    open: Gauge,
}

impl Breaker {
    pub fn new(scope: &Arc<Scope>, name: String, options: BreakerOptions, probe: Probe) -> Arc<Self> {
        Arc::new(Self {
            scope: scope.clone(),
            name,
            probe,
            options,
            state: Mutex::default(),
            open: scope.runtime().metrics.gauge("ferry_kv_breakers_open", "Connectors that are failing fast.", &[]),
        })
    }

    pub fn check(&self, access: Access) -> Result<()> {
        match &self.state.lock().open {
            Some((refused, cause)) if *refused >= access => {
                Err(Status::Unavailable.error(format!("the circuit breaker of {} is open, after: {cause}", self.name)))
            }
            _ => Ok(()),
        }
    }

    /// Runs `work` unless the breaker is open, and learns from how it ends.
    pub async fn watch<T>(
        self: &Arc<Self>,
        access: Access,
        job: &Job,
        work: impl Future<Output = Result<T>>,
    ) -> Result<T> {
        struct Unfinished<'a>(&'a Arc<Breaker>, &'a Job);
        impl Drop for Unfinished<'_> {
            fn drop(&mut self) {
                if self.1.stopped() == Some(Status::Timeout) {
                    self.0.update(|state| state.deadlines += 1);
                }
            }
        }
        self.check(access)?;
        let unfinished = Unfinished(self, job);
        let result = work.await;
        std::mem::forget(unfinished);
        self.update(|state| match &result {
            Err(error) if is_outage(error) => {
                state.failures[access as usize] += 1;
                let is_worse = state.open.as_ref().is_none_or(|(refused, _)| *refused < access);
                if is_worse && self.is_reached(state.failures[access as usize]) {
                    state.open = Some((access, error.clone()));
                }
            }
            // It was stopped before the store was asked.
            Err(error) if error.status == Status::Cancelled => {}
            _ => (state.failures[access as usize], state.deadlines) = (0, 0),
        });
        result
    }

    /// Asks the store, even while the breaker is open, and closes it if the store answers.
    pub async fn ping(self: &Arc<Self>) -> Result<()> {
        let result = match (self.probe)().await {
            Err(error) if error.retry == Retry::Now => (self.probe)().await,
            result => result,
        };
        if !result.as_ref().is_err_and(is_outage) {
            self.update(|state| *state = State { probing: state.probing, ..State::default() });
        }
        result.or_else(|error| if error.status == Status::NotFound { Ok(()) } else { Err(error) })
    }

    /// Opens it at once.
    pub fn trip(self: &Arc<Self>, cause: Error) {
        self.update(|state| state.open = Some((Access::Read, cause)));
    }

    /// Has a probe decide whether work that is taking long means an outage.
    pub fn suspect(self: &Arc<Self>) {
        self.update(|state| state.deadlines = self.options.threshold);
    }

    fn is_reached(&self, count: usize) -> bool {
        self.options.threshold != 0 && count >= self.options.threshold
    }

    /// Changes the state, then reports what that means and starts the probing if it is needed.
    fn update(self: &Arc<Self>, change: impl FnOnce(&mut State)) {
        let mut state = self.state.lock();
        let was_open = state.open.is_some();
        change(&mut state);
        let is_open = state.open.is_some();
        let must_probe = (is_open || self.is_reached(state.deadlines)) && !std::mem::replace(&mut state.probing, true);
        let opened_by = state.open.as_ref().filter(|_| !was_open).map(|(_, cause)| cause.clone());
        drop(state);
        if let Some(cause) = opened_by {
            self.open.inc();
            log::warn!("{} is down, so its requests fail at once: {cause}", self.name);
        } else if was_open && !is_open {
            self.open.dec();
            log::info!("{} is back", self.name);
        }
        if must_probe {
            // It fails only when the handle is closing.
            let _ = self.scope.spawn(self.clone().probe_once());
        }
    }

    /// If the breaker is open afterwards, `update` starts the next.
    async fn probe_once(self: Arc<Self>) {
        let result = if self.check(Access::Write).is_err() {
            tokio::time::sleep(self.options.probe_interval).await;
            self.ping().await
        } else {
            let silent = |_| Err(Status::Timeout.error("requests timed out, and a probe got no answer"));
            tokio::time::timeout(self.options.suspicion_timeout, self.ping()).await.unwrap_or_else(silent)
        };
        // Its owner has gone, as a server does that leaves a cluster.
        if Arc::strong_count(&self) == 1 {
            return;
        }
        self.update(|state| {
            state.open = result.err().filter(is_outage).map(|cause| (Access::Read, cause)).or(state.open.take());
            state.probing = false;
        });
    }
}

impl Drop for Breaker {
    fn drop(&mut self) {
        self.open.sub(self.state.get_mut().open.is_some().into());
    }
}

fn is_outage(error: &Error) -> bool {
    matches!(error.status, Status::Unavailable | Status::Timeout)
}
