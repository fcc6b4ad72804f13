//! The object cache: the most recently used small objects, and the knowledge that others are missing.

use std::sync::{Arc, Weak};
use std::time::Duration;

use bytes::Bytes;
use futures_util::FutureExt;
use futures_util::future::{BoxFuture, Either, ready};
use parking_lot::Mutex;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, oneshot};
use tokio::time::Instant;

use super::files::check_text;
use super::{Extent, Fs};
use crate::memory::allocate;
use crate::runtime::codes::{FERRY_FLAG_TEXT, FERRY_PRIORITY_GET};
use crate::runtime::metrics::Counter;
use crate::runtime::units::{MIB, TIB, format_duration};
use crate::runtime::{
    Error, Launch, Leader, Operation, Options, Output, Result, Runtime, Scope, SingleFlight, Status, Submit, TtlCache,
    threads,
};

const GET: Operation = Operation { name: "cache_get", flags: FERRY_FLAG_TEXT, priority: FERRY_PRIORITY_GET };

/// An object's bytes, `NotFound`, or an error that is not kept.
type Answer = Result<Bytes>;
pub type Function = Arc<dyn Fn(&str, Fetch) + Send + Sync>;

/// One call of the caller's function, until it is answered.
pub struct Fetch {
    answer: Mutex<Option<oneshot::Sender<Answer>>>,
}

impl Fetch {
    pub fn finish(&self, answer: Answer) {
        if let Some(sender) = self.answer.lock().take() {
            let _ = sender.send(answer);
        }
    }
}

enum Origin {
    Fs(Arc<Fs>),
    Function(Function),
}

struct Limits {
    max_entries: usize,
    max_bytes: u64,
    present_ttl: Option<Duration>,
    missing_ttl: Option<Duration>,
    max_fetches: usize,
    fetch_timeout: Option<Duration>,
}

impl Limits {
    fn new(options: &mut Options) -> Result<Self> {
        Ok(Self {
            max_entries: options.count("max_entries", 4096, 0..=1 << 30)?,
            max_bytes: options.size("cache_bytes", 256 * MIB, 0..=TIB)?,
            present_ttl: options.limit("present_ttl", Some(Duration::from_secs(300)))?,
            missing_ttl: options.limit("missing_ttl", Some(Duration::from_secs(30)))?,
            max_fetches: options.count("max_fetches", 1024, 1..=1 << 20)?,
            fetch_timeout: options.time_limit("fetch_timeout", Some(Duration::from_secs(60)))?,
        })
    }
}

pub struct ObjectCache {
    scope: Arc<Scope>,
    origin: Origin,
    limits: Limits,
    /// Its lock also orders the changes to `fetching`.
    kept: Mutex<TtlCache<Answer>>,
    /// Invalidation forgets a fetch, so its answer is given but not kept.
    fetching: SingleFlight<String, Answer>,
    fetches: Arc<Semaphore>,
    hits: Counter,
    joined: Counter,
    fetched: Counter,
}

impl ObjectCache {
    pub fn on_url(runtime: &Runtime, url: &str, mut options: Options) -> Result<Self> {
        let limits = Limits::new(&mut options)?;
        let fs = Fs::open(runtime, url, options)?;
        Ok(Self::new(fs.scope.clone(), Origin::Fs(Arc::new(fs)), limits))
    }

    pub fn on_function(runtime: &Runtime, function: Function, mut options: Options) -> Result<Self> {
        let limits = Limits::new(&mut options)?;
        let scope = runtime.scope().labelled(&mut options)?.child(
            "fs",
            "the object cache".to_owned(),
            options.time_limit("timeout", None)?,
        )?;
        options.finish()?;
        Ok(Self::new(scope, Origin::Function(function), limits))
    }

    fn new(scope: Arc<Scope>, origin: Origin, limits: Limits) -> Self {
        let gets = |result| {
            let help = "Gets from object caches: hits, and misses that fetched or joined a fetch.";
            scope.runtime().metrics.counter("ferry_object_cache_gets_total", help, &[("result", result)])
        };
        Self {
            kept: Mutex::new(TtlCache::new(limits.max_entries, limits.max_bytes)),
            fetching: SingleFlight::default(),
            fetches: Arc::new(Semaphore::new(limits.max_fetches)),
            hits: gets("hit"),
            joined: gets("joined"),
            fetched: gets("fetched"),
            scope,
            origin,
            limits,
        }
    }

    pub fn close(&self) -> Status {
        self.scope.close()
    }

    pub fn get(self: Arc<Self>, key: &str, submit: Submit) -> Result<Launch> {
        let key = key.to_owned();
        self.scope.clone().submit_one(GET, submit, move |job| async move {
            let data = self.look_up(&key, job.priority())?.await?;
            if job.has_flag(FERRY_FLAG_TEXT) {
                check_text(&data).map_err(|error| error.context(&key))?;
            }
            job.set_output(Output::default().with_data(allocate::copy_of(&data)?));
            Ok(data.len() as u64)
        })
    }

    /// `None` forgets every key.
    pub fn invalidate(&self, key: Option<&str>) -> Result<()> {
        let (_open, mut kept) = (self.scope.enter()?, self.kept.lock());
        match key {
            Some(key) => kept.remove(key),
            None => kept.clear(),
        }
        self.fetching.forget(key.map(str::to_owned).as_ref());
        Ok(())
    }

    pub fn fresh_entries(&self) -> usize {
        self.kept.lock().count_fresh()
    }

    /// The fetch is a task of its own, so that it goes on for the others if the request that began it is cancelled.
    fn look_up(self: &Arc<Self>, key: &str, priority: u32) -> Result<impl Future<Output = Answer> + use<>> {
        let mut kept = self.kept.lock();
        if let Some(answer) = kept.get(key) {
            self.hits.inc();
            return Ok(Either::Left(ready(answer.clone())));
        }
        kept.remove(key);
        let (flight, leader) = self.fetching.join(key.to_owned());
        if let Some(leader) = leader {
            let slot = self.fetches.clone().try_acquire_owned().map_err(|_| {
                Status::Busy.error(format!("{} fetches are under way (option max_fetches)", self.limits.max_fetches))
            })?;
            let (fetch, limit) = (self.fetch(key.to_owned(), priority, Arc::new(slot)), self.limits.fetch_timeout);
            self.scope.spawn(Self::settle(Arc::downgrade(self), key.to_owned(), fetch, limit, leader))?;
            self.fetched.inc();
        } else {
            self.joined.inc();
        }
        Ok(Either::Right(
            flight.map(|answer| answer.unwrap_or_else(|_| Err(Status::Cancelled.error("the cache was closed")))),
        ))
    }

    fn fetch(&self, key: String, priority: u32, slot: Arc<OwnedSemaphorePermit>) -> BoxFuture<'static, Answer> {
        match &self.origin {
            Origin::Fs(fs) => {
                let fs = fs.clone();
                async move {
                    let _slot = slot;
                    fs.bytes_of(&fs.engine.object(&key, priority)?, Extent::whole(u64::MAX)).await.map(Bytes::from)
                }
                .boxed()
            }
            Origin::Function(function) => call(function.clone(), self.scope.clone(), key, slot).boxed(),
        }
    }

    async fn settle(
        cache: Weak<Self>,
        key: String,
        fetch: BoxFuture<'static, Answer>,
        limit: Option<Duration>,
        leader: Leader<String, Answer>,
    ) {
        let answer = match limit {
            None => fetch.await,
            Some(limit) => tokio::time::timeout(limit, fetch).await.unwrap_or_else(|_| {
                let limit = format_duration(limit);
                Err(Status::Timeout.error(format!("fetch {key}: no answer within {limit} (option fetch_timeout)")))
            }),
        };
        if let Some(cache) = cache.upgrade() {
            cache.keep(key, &answer, &leader);
        }
        leader.finish(answer);
    }

    fn keep(&self, key: String, answer: &Answer, leader: &Leader<String, Answer>) {
        let mut kept = self.kept.lock();
        if !leader.is_current() {
            return;
        }
        self.fetching.forget(Some(&key));
        let (ttl, len) = match answer {
            Ok(data) => (self.limits.present_ttl, data.len()),
            Err(error) if error.status == Status::NotFound => (self.limits.missing_ttl, error.message.len()),
            Err(_) => return,
        };
        let bytes = (key.len() + len) as u64;
        if ttl != Some(Duration::ZERO) {
            kept.insert(key, answer.clone(), bytes, ttl.map(|ttl| Instant::now() + ttl));
        }
    }
}

/// Each call has a thread of its own, so a function that blocks holds up no other key.
async fn call(function: Function, scope: Arc<Scope>, key: String, slot: Arc<OwnedSemaphorePermit>) -> Answer {
    let (sender, answer) = oneshot::channel();
    let (guard, thread_slot, asked) = (scope.enter()?, slot.clone(), key.clone());
    threads::spawn("ferry-fetch", move || {
        threads::mark_awaited();
        function(&asked, Fetch { answer: Mutex::new(Some(sender)) });
        drop((function, thread_slot, guard));
    })?;
    let answer = answer.await.unwrap_or_else(|_| Err(Status::Internal.error("it was dropped without an answer")));
    answer.map_err(|error: Error| error.context(format_args!("fetch {key}")))
}
