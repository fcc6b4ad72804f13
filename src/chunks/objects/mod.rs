//! Chunks as objects in a store, moved by the transfer engine.

mod link;
mod size_cache;

use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use async_trait::async_trait;
use futures_util::FutureExt;
use tokio::sync::Notify;
use tokio::time::Instant;

use self::link::{Link, Run};
use self::size_cache::SizeCache;
use super::breaker::{Access, Breaker, BreakerOptions, PROBE_KEY};
use super::{Batch, Checks, ChunkStore, Destination, Item, PutMode, StoredLayers};
use crate::memory::{LayerSums, Source};
use crate::runtime::codes::{FERRY_FLAG_PREFIX, FERRY_PRIORITY_LOOKUP};
use crate::runtime::{Error, Job, Options, Result, Scope, Status};
use crate::store::{Condition, Facts, List, Location, Meta, Page};
use crate::transfer::{Engine, Object, Read, Write};

pub struct Objects {
    engine: Arc<Engine>,
    sizes: SizeCache,
    breaker: Arc<Breaker>,
    link: Arc<Link>,
    checks: Checks,
    identity: String,
}

impl Objects {
    pub fn open(scope: &Arc<Scope>, location: &Location, options: &mut Options) -> Result<Self> {
        let engine = Engine::open(scope, location, options)?;
        let object = engine.object(PROBE_KEY, FERRY_PRIORITY_LOOKUP)?;
        let probe = move || {
            let object = object.clone();
            async move { object.probe().await }.boxed()
        };
        Ok(Self {
            sizes: SizeCache::new(options, &scope.runtime().metrics)?,
            breaker: Breaker::new(scope, scope.name().to_owned(), BreakerOptions::new(options)?, Box::new(probe)),
            link: Arc::default(),
            checks: Checks::new(scope, options)?,
            identity: format!("{location}\0{}", engine.capabilities().endpoint),
            engine,
        })
    }

    fn object(&self, key: &str, job: &Job) -> Result<Object> {
        self.engine.object(key, job.priority()).map_err(|error| with_advice(key, error))
    }

    async fn get_one(
        self: Arc<Self>,
        Item { key, data, .. }: Item<Arc<dyn Destination>>,
        job: Job,
        on_reply: impl FnOnce(),
    ) -> Result<u64> {
        let (asked, object) = (Instant::now(), self.object(&key, &job)?.pausing_bulk());
        let whole = Read { range: 0..data.room(), pinned: None, verify: self.checks.verify };
        let accept = |meta: &Meta| {
            if let Some(sums) = meta.layers.as_deref().and_then(LayerSums::parse_stored) {
                data.expect_layers(StoredLayers { sums, is_intact: None });
            }
            data.accept(meta.size).inspect(|_| on_reply())
        };
        let read = pin!(object.read(whole, accept));
        let result = self.breaker.watch(Access::Read, &job, read).await.and_then(|fetched| {
            self.checks.count(fetched.verified).map_err(|error| error.context(format_args!("get {}", object.url())))?;
            Ok(fetched.bytes)
        });
        let result = result.map_err(|error| with_advice(&key, error));
        self.sizes.learn(key, asked, &result);
        result
    }

    async fn put_one(self: Arc<Self>, item: Item<Arc<dyn Source>>, mode: PutMode, job: Job) -> Result<u64> {
        let object = self.object(&item.key, &job)?;
        let (size, change) = (item.data.size(), self.sizes.changing(&item.key));
        let write = Write {
            checksum: true,
            layering: mode.layering,
            single: mode.single,
            condition: if mode.create_only { Condition::Absent } else { Condition::Always },
            // A chunk can be computed again, and the checksum catches one that a power cut tore.
            durable: false,
            original: None,
        };
        self.breaker
            .watch(Access::Write, &job, object.write(item.data, write, &job))
            .await
            .map_err(|error| with_advice(&item.key, error))?;
        change.succeeded(Some(size));
        Ok(size)
    }

    async fn exists_one(self: Arc<Self>, key: String, job: Job) -> Result<u64> {
        let object = self.object(&key, &job)?;
        // A hit from the cache would send the caller to a get that is sure to fail.
        self.breaker.check(Access::Read)?;
        if let Some(size) = self.sizes.get(&key) {
            return size
                .ok_or_else(|| Status::NotFound.error(format!("stat {}: it was missing a moment ago", object.url())));
        }
        let asked = Instant::now();
        let result = self.breaker.watch(Access::Read, &job, object.stat()).await.map(|meta| meta.size);
        let result = result.map_err(|error| with_advice(&key, error));
        self.sizes.learn(key, asked, &result);
        result
    }

    async fn delete_one(self: Arc<Self>, key: String, job: Job) -> Result<u64> {
        let (object, change) = (self.object(&key, &job)?, self.sizes.changing(&key));
        self.breaker.watch(Access::Write, &job, object.delete()).await?;
        change.succeeded(None);
        Ok(0)
    }
}

/// Many stores refuse the key of a model that is named by its local path, such as `/models/llama@…`.
fn with_advice(key: &str, mut error: Error) -> Error {
    let is_path = |(model, _): (&str, _)| model.split('/').any(|part| matches!(part, "" | "." | ".."));
    if error.status == Status::Invalid && key.split_once('@').is_some_and(is_path) {
        error.message += "; for a model that is named by a path, give ferry_keys_new the option escape_model=true";
    }
    error
}

#[async_trait]
impl ChunkStore for Objects {
    async fn get(self: Arc<Self>, batch: Batch<Arc<dyn Destination>>) -> Result<()> {
        let (connections, is_ordered) = (self.engine.window(), batch.job.has_flag(FERRY_FLAG_PREFIX));
        let [first, _, ..] = &batch.items[..] else {
            return batch.for_each(connections, |item, job| self.clone().get_one(item, job, || {})).await;
        };
        // With more, a leading chunk's later parts would queue behind the first parts of the others.
        let (size, first_index) = (first.data.room(), first.index);
        let must_probe = batch.probes_first && !self.sizes.has(&first.key);
        let most = connections.div_ceil(size.div_ceil(self.engine.part_size()).max(1) as usize).max(2);
        let run = Run::new(self.link.clone(), size, batch.items.len(), most, is_ordered, batch.job.timeout());
        let shared = Arc::new((run, Notify::new()));
        let get = |item: Item<_>, job| {
            let (objects, shared, is_first) = (self.clone(), shared.clone(), item.index == first_index);
            async move {
                let ((run, replied), began, engine) = (&*shared, Instant::now(), objects.engine.clone());
                let _sample = run.sample(&engine);
                let on_reply = || {
                    if run.answered.fetch_add(1, Relaxed) == 0 {
                        replied.notify_one();
                    }
                };
                let result = objects.get_one(item, job, on_reply).await;
                if is_first && run.measures_alone && result.is_ok() {
                    run.ran_alone(began.elapsed());
                }
                result
            }
        };
        if !is_ordered {
            return batch.for_each(connections, get).await;
        }
        // The others wait until the first is known to be there, so that a prompt which is not costs one request.
        let (run, replied) = &*shared;
        let may_start =
            |finished| finished > 0 || (!run.measures_alone && (!must_probe || run.answered.load(Relaxed) > 0));
        batch.in_order(|finished| if may_start(finished) { run.window() } else { 1 }, replied, get).await
    }

    async fn put(self: Arc<Self>, batch: Batch<Arc<dyn Source>>, mode: PutMode) -> Result<()> {
        batch.for_each(self.engine.window(), |item, job| self.clone().put_one(item, mode, job)).await
    }

    async fn exists(self: Arc<Self>, batch: Batch<()>) -> Result<()> {
        batch.for_each(self.engine.window(), |item, job| self.clone().exists_one(item.key, job)).await
    }

    async fn delete(self: Arc<Self>, batch: Batch<()>) -> Result<()> {
        batch.for_each(self.engine.window(), |item, job| self.clone().delete_one(item.key, job)).await
    }

    async fn list(&self, list: &List, job: &Job) -> Result<Page> {
        self.breaker.watch(Access::Read, job, self.engine.list(list, job.priority())).await
    }

    async fn ping(&self) -> Result<()> {
        self.breaker.ping().await
    }

    fn facts(&self) -> Facts {
        self.engine.facts()
    }

    fn identity(&self) -> String {
        self.identity.clone()
    }
}
