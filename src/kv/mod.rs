//! The KV-cache connector: batches of chunks to and from a store.

mod breaker;
mod sizes;
pub mod tokens;

use std::pin::pin;
use std::sync::Arc;
use std::time::{Duration, Instant};

use self::breaker::{Access, Breaker};
use self::sizes::Sizes;
use crate::memory::{Borrow, Buffer, Source, Spans};
use crate::runtime::codes::*;
use crate::runtime::metrics::Counter;
use crate::runtime::{Error, Job, Launch, Operation, Options, Result, Runtime, Scope, Status, Submit};
use crate::store::{Condition, List, Location, Meta};
use crate::transfer::{Engine, Object, Read, Write};

const GET: Operation =
    Operation { name: "get", flags: FERRY_FLAG_CUDA_STREAM | FERRY_FLAG_ALLOW_SHORT, priority: FERRY_PRIORITY_GET };
const PUT: Operation = Operation {
    name: "put",
    flags: FERRY_FLAG_CUDA_STREAM | FERRY_FLAG_SINGLE_PUT | FERRY_FLAG_CREATE_ONLY,
    priority: FERRY_PRIORITY_PUT,
};
const EXISTS: Operation = Operation { name: "exists", flags: 0, priority: FERRY_PRIORITY_LOOKUP };
const DELETE: Operation = Operation { name: "delete", flags: 0, priority: FERRY_PRIORITY_PUT };
const LIST: Operation = Operation { name: "list", ..EXISTS };
const PING: Operation = Operation { name: "ping", ..EXISTS };

const PAGE_SIZE: usize = 1000;

pub struct Item {
    pub key: String,
    pub spans: Spans,
}

pub struct Kv {
    scope: Arc<Scope>,
    engine: Arc<Engine>,
    sizes: Sizes,
    breaker: Arc<Breaker>,
    verify: bool,
    require_checksum: bool,
    verified: Counter,
    unverified: Counter,
}

impl Kv {
    pub fn open(runtime: &Runtime, url: &str, mut options: Options) -> Result<Self> {
        let location = Location::parse(url)?;
        let timeout = options.limit("timeout", Some(Duration::from_secs(60)))?;
        let scope = runtime.scope().child("kv", location.to_string(), timeout)?;
        let engine = Engine::open(&scope, &location, &mut options)?;
        let metrics = &scope.runtime().metrics;
        let reads = |checksum| metrics.counter("ferry_kv_reads_total", "Chunks read.", &[("checksum", checksum)]);
        let kv = Self {
            sizes: Sizes::new(&mut options, metrics)?,
            breaker: Breaker::new(&scope, &engine, &mut options)?,
            verify: options.flag("verify", true)?,
            require_checksum: options.flag("require_checksum", false)?,
            verified: reads("verified"),
            unverified: reads("unverified"),
            engine,
            scope: scope.clone(),
        };
        options.finish()?;
        if kv.require_checksum && !kv.verify {
            return Err(Error::invalid("option require_checksum needs verify=true"));
        }
        Ok(kv)
    }

    pub fn close(&self) -> Status {
        self.scope.close()
    }

    pub fn get(self: Arc<Self>, items: Vec<Item>, submit: Submit) -> Result<Launch> {
        self.batch(GET, items, submit, |kv, task| async move { kv.get_one(task).await })
    }

    pub fn put(self: Arc<Self>, items: Vec<Item>, submit: Submit) -> Result<Launch> {
        self.batch(PUT, items, submit, |kv, task| async move { kv.put_one(task).await })
    }

    pub fn exists(self: Arc<Self>, items: Vec<Item>, submit: Submit) -> Result<Launch> {
        self.batch(EXISTS, items, submit, |kv, task| async move { kv.exists_one(task).await })
    }

    pub fn delete(self: Arc<Self>, items: Vec<Item>, submit: Submit) -> Result<Launch> {
        self.batch(DELETE, items, submit, |kv, Task { key, object, job, .. }| async move {
            let change = kv.sizes.changing(&key);
            kv.breaker.watch(Access::Write, &job, object.delete()).await?;
            change.succeeded(None);
            Ok(0)
        })
    }

    pub fn list(self: Arc<Self>, prefix: &str, token: Option<&str>, submit: Submit) -> Result<Launch> {
        let list =
            List { prefix: prefix.to_owned(), recursive: true, token: token.map(str::to_owned), limit: PAGE_SIZE };
        self.scope.clone().submit_one(LIST, submit, |job| async move {
            job.set_output(
                self.breaker.watch(Access::Read, &job, self.engine.list(&list, job.priority())).await?.into_output(),
            );
            Ok(0)
        })
    }

    pub fn ping(self: Arc<Self>, submit: Submit) -> Result<Launch> {
        self.scope.clone().submit_one(PING, submit, |_| async move { self.breaker.ping().await.map(|()| 0) })
    }

    fn batch<F>(
        self: Arc<Self>,
        operation: Operation,
        items: Vec<Item>,
        submit: Submit,
        each: fn(Arc<Self>, Task) -> F,
    ) -> Result<Launch>
    where
        F: Future<Output = Result<u64>> + Send + 'static,
    {
        let borrow = Borrow::new(&self.scope, &submit, items.iter().map(|item| &item.spans))?;
        self.scope.clone().submit(operation, submit, items.len(), move |job| async move {
            let loan = borrow.ready(&job).await?;
            let work = items.into_iter().map(|Item { key, spans }| {
                let (kv, job, buffer) = (self.clone(), job.clone(), loan.buffer(spans));
                async move {
                    let object = kv.engine.object(&key, job.priority())?;
                    each(kv, Task { key, object, buffer, job }).await
                }
            });
            job.for_each_item(self.engine.window(), work).await
        })
    }

    async fn get_one(&self, Task { key, object, buffer, job }: Task) -> Result<u64> {
        let (room, asked, object) = (buffer.size(), Instant::now(), object.with_right_of_way());
        let accept = |meta: &Meta| {
            if meta.size == room || (meta.size < room && job.has_flag(FERRY_FLAG_ALLOW_SHORT)) {
                Ok(Arc::new(buffer) as _)
            } else {
                Err(Error::size_mismatch(meta.size, room))
            }
        };
        let read = pin!(object.read(Read { range: 0..room, pinned: None, verify: self.verify }, accept));
        let result = self.breaker.watch(Access::Read, &job, read).await.and_then(|fetched| {
            if self.require_checksum && !fetched.verified {
                let cause = "it has no checksum that Ferry can check, and require_checksum is set";
                return Err(Status::Corrupt.error(format!("get {}: {cause}", object.url())));
            }
            if fetched.verified { &self.verified } else { &self.unverified }.inc();
            Ok(fetched.bytes)
        });
        self.sizes.learn(key, asked, &result);
        result
    }

    async fn put_one(&self, Task { key, object, buffer, job }: Task) -> Result<u64> {
        let (size, change) = (buffer.size(), self.sizes.changing(&key));
        let write = Write {
            checksum: true,
            single: job.has_flag(FERRY_FLAG_SINGLE_PUT),
            condition: if job.has_flag(FERRY_FLAG_CREATE_ONLY) { Condition::Absent } else { Condition::Always },
            // A chunk can be computed again, and the checksum catches one that a power cut tore.
            durable: false,
        };
        self.breaker.watch(Access::Write, &job, object.write(Arc::new(buffer), write, &job)).await?;
        change.succeeded(Some(size));
        Ok(size)
    }

    async fn exists_one(&self, Task { key, object, job, .. }: Task) -> Result<u64> {
        // A hit from the cache would send the caller to a get that is sure to fail.
        self.breaker.check(Access::Read)?;
        if let Some(size) = self.sizes.get(&key) {
            return size
                .ok_or_else(|| Status::NotFound.error(format!("stat {}: it was missing a moment ago", object.url())));
        }
        let asked = Instant::now();
        let result = self.breaker.watch(Access::Read, &job, object.stat()).await.map(|meta| meta.size);
        self.sizes.learn(key, asked, &result);
        result
    }
}

/// One item of a batch, ready to run.
struct Task {
    key: String,
    object: Object,
    buffer: Buffer,
    job: Job,
}
