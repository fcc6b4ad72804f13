//! One store of a stack. Nothing that goes wrong in one before the last fails a get or a put, or holds one up for long.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use futures_util::{FutureExt, Stream, StreamExt};
use parking_lot::Mutex;
use tokio::time::{Instant, Sleep, sleep, timeout};

use super::claim::LocalClaims;
use super::meter::{Access, Meter, Tally};
use super::stale::StaleKeys;
use crate::chunks::{
    self, Address, Answer, Batch, Breaker, BreakerOptions, ChunkStore, LAST_STORE, Lookup, Medium, Reader, Results,
};
use crate::runtime::metrics::Counter;
use crate::runtime::units::format_duration;
use crate::runtime::{Error, Job, Options, Result, Scope, Status};

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(5);
const WARNING_INTERVAL: Duration = Duration::from_secs(10);

pub struct Tier {
    pub scope: Arc<Scope>,
    pub name: String,
    pub store: Arc<dyn ChunkStore>,
    pub medium: Medium,
    /// Its keys start with this, which ends in a slash, so that handles with different last stores can share it. The last store has none.
    pub namespace: String,
    /// How long it may go without giving a result.
    pub timeout: Duration,
    /// `None` for a handle's only store.
    pub meter: Option<Meter>,
    /// Opens when it has timed out. A cache in RAM has nothing to wait for, and the last store is waited for.
    breaker: Option<Arc<Breaker>>,
    /// If it compresses: the bytes that it has been given, and those that it has stored.
    compression: Option<[Counter; 2]>,
    pub stale: StaleKeys,
    pub local_claims: LocalClaims,
    warned: Mutex<Option<Instant>>,
}

impl Tier {
    pub fn last(scope: &Arc<Scope>, address: &Address, mut options: Options, is_alone: bool) -> Result<Self> {
        let (compress, store) = (options.flag_or_auto("compress")?, address.open(scope, None, options)?);
        // LMCache could share any but a cache, and a GPU reads RAM directly.
        let compress = compress.unwrap_or(store.medium() == Medium::DiskCache);
        Ok(Self::new(scope, LAST_STORE, store, !is_alone, compress))
    }

    pub fn open(scope: &Arc<Scope>, name: &str, url: &str, mut options: Options) -> Result<Self> {
        if url.starts_with('/') {
            return Err(Error::invalid(
                "the URL has no scheme: write cache:// for a bounded cache, or file:// for plain files",
            ));
        }
        let (address, limit) = (Address::parse(url)?, options.period("timeout", DEFAULT_TIMEOUT)?);
        let scope = scope.child("kv", address.to_string(), scope.default_timeout())?;
        let (compress, store) = (options.flag_or_auto("compress")?, address.open(&scope, Some(name), options)?);
        let compress = compress.unwrap_or(store.medium() >= Medium::DiskCache);
        let (probed, silence) = (store.clone(), silence(name, limit));
        let probe = Box::new(move || {
            let (store, silence) = (probed.clone(), silence.clone());
            async move { timeout(limit, store.ping()).await.unwrap_or(Err(silence)) }.boxed()
        });
        let breaker = (store.medium() != Medium::RamCache)
            .then(|| Breaker::new(&scope, format!("tier {name}"), BreakerOptions::OF_TIER, probe));
        Ok(Self { timeout: limit, breaker, ..Self::new(&scope, name, store, true, compress) })
    }

    fn new(scope: &Arc<Scope>, name: &str, store: Arc<dyn ChunkStore>, is_metered: bool, compress: bool) -> Self {
        let help = "Sizes of the chunks written to a store that compresses.";
        let bytes = |form| {
            scope.runtime().metrics.counter("ferry_kv_compression_bytes_total", help, &[("tier", name), ("form", form)])
        };
        Self {
            scope: scope.clone(),
            name: name.to_owned(),
            medium: store.medium(),
            namespace: String::new(),
            timeout: DEFAULT_TIMEOUT,
            meter: is_metered.then(|| Meter::new(scope, name)),
            breaker: None,
            compression: compress.then(|| ["original", "stored"].map(bytes)),
            stale: StaleKeys::default(),
            local_claims: LocalClaims::of(scope, &*store),
            warned: Mutex::default(),
            store,
        }
    }

    pub fn is_last(&self) -> bool {
        self.namespace.is_empty()
    }

    pub fn compresses(&self) -> bool {
        self.compression.is_some()
    }

    pub fn count_stored(&self, original: u64, stored: u64) {
        self.compression.iter().flatten().zip([original, stored]).for_each(|(counter, bytes)| counter.inc_by(bytes));
    }

    /// What a key is called here. One that the store would refuse, as too long or no path, goes by its hash.
    pub fn name_of(&self, key: &str) -> String {
        let name = [&self.namespace, key].concat();
        match self.namespace.strip_suffix('/').filter(|_| !self.store.can_name(&name)) {
            Some(namespace) => format!("{namespace}-{}", blake3::hash(key.as_bytes())),
            None => name,
        }
    }

    /// Like `name_of`, but a handle's only store takes the key itself, which nothing needs afterwards.
    pub fn take_name(&self, key: &mut String) -> String {
        if self.meter.is_none() { std::mem::take(key) } else { self.name_of(key) }
    }

    /// For a cache in RAM, which needs no `Call`. It knows each key after the namespace.
    pub fn ram_reader(&self, request: u64, job: &Job) -> Option<Reader> {
        self.store.clone().as_cache()?.ram_reader(request, job)
    }

    pub fn check_health(&self) -> Result<()> {
        self.breaker.as_ref().map_or(Ok(()), |breaker| breaker.check(chunks::Access::Read))
    }

    /// Gives up on it until it answers a ping.
    pub fn time_out(&self) -> Error {
        let error = silence(&self.name, self.timeout);
        self.breaker.iter().for_each(|breaker| breaker.trip(error.clone()));
        error
    }

    /// Makes a call on the store, unless it is down. The keys of `batch` are this tier's names.
    pub fn call<T: Send + 'static>(
        self: &Arc<Self>,
        access: Access,
        batch: Batch<T>,
        call: impl FnOnce(Arc<dyn ChunkStore>, Batch<T>) -> Results,
    ) -> Call {
        let job = self.breaker.as_ref().map(|_| batch.job.clone());
        let results = match self.check_health() {
            Ok(()) => call(self.store.clone(), batch),
            Err(error) => batch.refuse(error),
        };
        let (began, silence) = (Instant::now(), self.breaker.as_ref().map(|_| Box::pin(sleep(self.timeout))));
        let tally = self.meter.as_ref().map(|meter| meter.tally(access));
        Call { tier: self.clone(), tally, results, began, heard: began, is_in_burst: false, silence, job }
    }

    /// Counts as a use of each chunk, the first as the latest, and in no metric.
    pub async fn touch(&self, names: Vec<String>, request: u64, job: &Job) {
        let batch = Batch::of(names, request, job.clone());
        if !batch.items.is_empty() && self.check_health().is_ok() {
            let _ = timeout(self.timeout, self.store.clone().exists(batch, Lookup::Touch).count()).await;
        }
    }

    pub fn warn(&self, error: &Error) {
        let mut warned = self.warned.lock();
        if !self.is_last() && warned.is_none_or(|when| when.elapsed() >= WARNING_INTERVAL) {
            *warned = Some(Instant::now());
            drop(warned);
            log::warn!("tier {} is passed over: {error}", self.name);
        }
    }
}

fn silence(name: &str, limit: Duration) -> Error {
    Status::Unavailable.error(format!("no answer for {} (option tier.{name}.timeout)", format_duration(limit)))
}

/// The results of one call on a tier, which are counted, and fail if it falls silent.
pub struct Call {
    tier: Arc<Tier>,
    tally: Option<Tally>,
    results: Results,
    began: Instant,
    heard: Instant,
    /// Results that are ready together share a look at the clock.
    is_in_burst: bool,
    silence: Option<Pin<Box<Sleep>>>,
    /// If the tier has a breaker.
    job: Option<Job>,
}

/// Requests whose deadlines are shorter than the tier's timeout would never find out that it has hung.
impl Drop for Call {
    fn drop(&mut self) {
        if self.job.as_ref().is_some_and(|job| job.stopped() == Some(Status::Timeout)) {
            self.tier.breaker.iter().for_each(|breaker| breaker.suspect());
        }
    }
}

impl Stream for Call {
    type Item = Answer;

    fn poll_next(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Answer>> {
        let Self { tier, tally, results, began, heard, is_in_burst, silence, .. } = self.get_mut();
        loop {
            if let Poll::Ready(answer) = results.poll_next_unpin(cx) {
                if let Some((tally, (_, result))) = tally.as_mut().zip(answer.as_ref()) {
                    if !std::mem::replace(is_in_burst, true) {
                        *heard = Instant::now();
                    }
                    let result = result.as_ref().map(|record| record.size);
                    tally.record(*heard - *began, result).inspect(|error| tier.warn(error));
                }
                return Poll::Ready(answer);
            }
            if std::mem::take(is_in_burst) {
                *heard = Instant::now();
                tally.iter_mut().for_each(Tally::flush);
            }
            let Some(silence) = silence else { return Poll::Pending };
            ready!(silence.poll_unpin(cx));
            match *heard + tier.timeout {
                due if due > Instant::now() => silence.as_mut().reset(due),
                _ => results.fail(tier.time_out()),
            }
        }
    }
}
