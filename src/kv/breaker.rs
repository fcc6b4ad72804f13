//! Fails fast while the store is down, so that a server prefills instead of waiting, and recovers by itself.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;

use crate::runtime::codes::FERRY_PRIORITY_LOOKUP;
use crate::runtime::metrics::Gauge;
use crate::runtime::{Error, Job, Options, Result, Retry, Scope, Status};
use crate::transfer::Engine;

/// Nothing is ever stored there. Being told so shows that the store is up and the bucket exists.
const PROBE_KEY: &str = ".ferry-probe";
const PROBE_TIMEOUT: Duration = Duration::from_secs(3);

#[derive(Default)]
struct State {
    /// Items in a row that the store failed, after their retries.
    failures: usize,
    /// Items in a row that ran into the caller's deadline. That may just be short, so a probe decides.
    deadlines: usize,
    open_because: Option<Error>,
    probing: bool,
}

pub struct Breaker {
    scope: Arc<Scope>,
    engine: Arc<Engine>,
    /// 0 turns the breaker off.
    threshold: usize,
    probe_interval: Duration,
    state: Mutex<State>,
    open: Gauge,
}

impl Breaker {
    pub fn new(scope: &Arc<Scope>, engine: &Arc<Engine>, options: &mut Options) -> Result<Arc<Self>> {
        Ok(Arc::new(Self {
            scope: scope.clone(),
            engine: engine.clone(),
            threshold: options.count("breaker_failures", 3, 0..=1_000_000)?,
            probe_interval: options.period("breaker_probe_interval", Duration::from_millis(500))?,
            state: Mutex::default(),
            open: scope.runtime().metrics.gauge("ferry_kv_breakers_open", "Connectors that are failing fast.", &[]),
        }))
    }

    pub fn check(&self) -> Result<()> {
        self.state.lock().open_because.as_ref().map_or(Ok(()), |cause| {
            Err(Status::Unavailable
                .error(format!("the circuit breaker of {} is open, after: {cause}", self.scope.name())))
        })
    }

    /// Runs `work` unless the breaker is open, and learns from how it ends.
    pub async fn watch<T>(self: &Arc<Self>, job: &Job, work: impl Future<Output = Result<T>>) -> Result<T> {
        struct Unfinished<'a>(&'a Arc<Breaker>, &'a Job);
        impl Drop for Unfinished<'_> {
            fn drop(&mut self) {
                if self.1.stopped() == Some(Status::Timeout) {
                    self.0.count(|state| state.deadlines += 1, None);
                }
            }
        }
        self.check()?;
        let unfinished = Unfinished(self, job);
        let result = work.await;
        std::mem::forget(unfinished);
        match &result {
            Err(error) if is_outage(error) => self.count(|state| state.failures += 1, Some(error)),
            _ => self.count(|state| (state.failures, state.deadlines) = (0, 0), None),
        }
        result
    }

    /// Asks the store, even while the breaker is open, and closes it if the store answers.
    pub async fn ping(&self) -> Result<()> {
        let probe = self.engine.object(PROBE_KEY, FERRY_PRIORITY_LOOKUP)?;
        let result = match probe.probe().await {
            Err(error) if error.retry == Retry::Now => probe.probe().await,
            result => result,
        };
        if !result.as_ref().is_err_and(is_outage) {
            self.set_open(None);
        }
        result.or_else(|error| if error.status == Status::NotFound { Ok(()) } else { Err(error) })
    }

    fn count(self: &Arc<Self>, update: impl FnOnce(&mut State), cause: Option<&Error>) {
        let mut state = self.state.lock();
        update(&mut state);
        if self.threshold == 0 || state.failures.max(state.deadlines) < self.threshold {
            return;
        }
        let (trips, was_probing) = (state.failures >= self.threshold, std::mem::replace(&mut state.probing, true));
        drop(state);
        if trips && cause.is_some() {
            self.set_open(cause.cloned());
        }
        if !was_probing {
            // It fails only when the handle is closing.
            let _ = self.scope.spawn(self.clone().probe_until_up());
        }
    }

    async fn probe_until_up(self: Arc<Self>) {
        loop {
            if self.check().is_err() {
                tokio::time::sleep(self.probe_interval).await;
            }
            let silent = |_| Err(Status::Timeout.error("requests timed out, and a probe got no answer"));
            if let Some(error) =
                tokio::time::timeout(PROBE_TIMEOUT, self.ping()).await.unwrap_or_else(silent).err().filter(is_outage)
            {
                self.set_open(Some(error));
            }
            let mut state = self.state.lock();
            state.probing = state.open_because.is_some();
            if !state.probing {
                return;
            }
        }
    }

    fn set_open(&self, because: Option<Error>) {
        let mut state = self.state.lock();
        // The prober may just have seen the store up and left, and then nobody would close the breaker again.
        let because = because.filter(|_| state.probing);
        let was_open = std::mem::replace(&mut state.open_because, because.clone()).is_some();
        (state.failures, state.deadlines) = (0, 0);
        drop(state);
        self.open.add(i64::from(because.is_some()) - i64::from(was_open));
        match because {
            Some(cause) if !was_open => {
                log::warn!("{} is down, so its requests fail at once: {cause}", self.scope.name())
            }
            None if was_open => log::info!("{} is back", self.scope.name()),
            _ => {}
        }
    }
}

impl Drop for Breaker {
    fn drop(&mut self) {
        self.open.sub(self.state.get_mut().open_because.is_some().into());
    }
}

fn is_outage(error: &Error) -> bool {
    matches!(error.status, Status::Unavailable | Status::Timeout)
}
