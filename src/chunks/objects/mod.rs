//! Chunks as objects in a store, moved by the transfer engine.

mod link;
mod size_cache;

use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use async_trait::async_trait;
use futures_util::FutureExt;
use tokio::time::Instant;

use self::link::{Link, Run};
use self::size_cache::{SizeCache, Summary};
use super::breaker::{Access, Breaker, BreakerOptions, PROBE_KEY};
use super::{Batch, Checks, ChunkStore, Content, Destination, Item, Lookup, Medium, PutMode, Record, Results, codec};
use crate::memory::{Crc, LayerSums};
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
    ) -> Result<Record> {
        let (asked, object, mut record) = (Instant::now(), self.object(&key, &job)?.pausing_bulk(), Record::default());
        let whole = Read { range: 0..data.room(), pinned: None, verify: self.checks.verify };
        let accept = |meta: &Meta| {
            let checksum = meta.checksum.as_deref().filter(|_| self.checks.verify);
            let crc = checksum.map(Crc::parse_stored).transpose()?.flatten();
            record = record_of(meta, crc)?;
            codec::accept(&*data, &record, None).inspect(|_| on_reply())
        };
        let read =
            self.breaker.watch(Access::Read, &job, pin!(object.read_after(whole, data.before_read(), accept))).await;
        let result = read.and_then(|fetched| {
            self.checks.count(fetched.verified).map_err(|error| error.context(format_args!("get {}", object.url())))
        });
        let result = result.map_err(|error| with_advice(&key, error));
        match result.as_ref().map_err(|error| error.status) {
            Ok(()) | Err(Status::SizeMismatch) => self.sizes.learn(key, asked, Ok(summary(&record))),
            Err(Status::Cancelled) => {}
            Err(status) => self.sizes.learn(key, asked, Err(status)),
        }
        result.map(|()| record)
    }

    async fn put_one(self: Arc<Self>, item: Item<Arc<Content>>, mode: PutMode, job: Job) -> Result<Record> {
        let object = self.object(&item.key, &job)?;
        let ((record, source), change) = (item.data.to_store(mode).await?, self.sizes.changing(&item.key));
        let described = |text| Box::new(Meta { checksum: Some(text), layers: record.layers_text(), ..Meta::default() });
        let write = Write {
            checksum: record.encoding.is_none(),
            layering: mode.layering,
            single: mode.single,
            condition: if mode.create_only { Condition::Absent } else { Condition::Always },
            // A chunk can be computed again, and the checksum catches one that a power cut tore.
            durable: false,
            original: record.encoding_text().map(described),
        };
        self.breaker
            .watch(Access::Write, &job, object.write(source, write, &job))
            .await
            .map_err(|error| with_advice(&item.key, error))?;
        change.succeeded(Some((record.size, mode.layering)));
        Ok(record)
    }

    async fn exists_one(self: Arc<Self>, key: String, lookup: Lookup, job: Job) -> Result<Record> {
        let object = self.object(&key, &job)?;
        // A hit from the cache would send the caller to a get that is sure to fail.
        self.breaker.check(Access::Read)?;
        if let Some(known) = (lookup != Lookup::Fresh).then(|| self.sizes.get(&key)).flatten() {
            let missing = || Status::NotFound.error(format!("stat {}: it was missing a moment ago", object.url()));
            let (size, layering) = known.ok_or_else(missing)?;
            let layers = layering.map(|layering| LayerSums { layering, crcs: vec![] }.into());
            return Ok(Record { layers, ..Record::of_size(size) });
        }
        let asked = Instant::now();
        let result = self.breaker.watch(Access::Read, &job, object.stat()).await;
        let result = result.and_then(|meta| record_of(&meta, None).map_err(|error| error.context(object.url())));
        let result = result.map_err(|error| with_advice(&key, error));
        self.sizes.learn(key, asked, result.as_ref().map(summary).map_err(|error| error.status));
        result
    }

    async fn delete_one(self: Arc<Self>, key: String, job: Job) -> Result<Record> {
        let (object, change) = (self.object(&key, &job)?, self.sizes.changing(&key));
        self.breaker.watch(Access::Write, &job, object.delete()).await?;
        change.succeeded(None);
        Ok(Record::default())
    }

    fn for_each<T: Send + 'static, F: Future<Output = Result<Record>> + Send + 'static>(
        self: Arc<Self>,
        batch: Batch<T>,
        work: impl Fn(Arc<Self>, Item<T>, Job) -> F + Send + 'static,
    ) -> Results {
        let window = self.engine.window();
        batch.for_each(move |_| window, move |item, job| work(self.clone(), item, job))
    }
}

fn record_of(meta: &Meta, crc: Option<u32>) -> Result<Record> {
    Record::from_stored(meta.size, crc, meta.checksum.as_deref(), meta.layers.as_deref())
}

fn summary(record: &Record) -> Summary {
    (record.size, record.layering())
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
    fn get(self: Arc<Self>, batch: Batch<Arc<dyn Destination>>) -> Results {
        let (connections, is_ordered) = (self.engine.window(), batch.job.has_flag(FERRY_FLAG_PREFIX));
        let [first, _, ..] = &batch.items[..] else {
            return self.for_each(batch, |objects, item, job| objects.get_one(item, job, || {}));
        };
        // With more, a leading chunk's later parts would queue behind the first parts of the others.
        let (size, first_index) = (first.data.likely_size(), first.index);
        let most = connections.div_ceil(size.div_ceil(self.engine.part_size()).max(1) as usize).max(2);
        let measures_alone = is_ordered && self.link.is_worth_measuring(size, batch.items.len(), batch.job.timeout());
        let run = Arc::new(Run::new(self.link.clone(), size, most, is_ordered));
        let own = run.clone();
        let window = move |finished| match finished {
            0 if measures_alone => 1,
            _ if is_ordered => own.window(),
            _ => connections,
        };
        batch.for_each(window, move |item, job| {
            let (objects, run, is_timed) = (self.clone(), run.clone(), measures_alone && item.index == first_index);
            async move {
                let (began, engine) = (Instant::now(), objects.engine.clone());
                let _sample = run.sample(&engine);
                let result = objects.get_one(item, job, || _ = run.answered.fetch_add(1, Relaxed)).await;
                if is_timed && result.is_ok() {
                    run.ran_alone(began.elapsed());
                }
                result
            }
        })
    }

    fn put(self: Arc<Self>, batch: Batch<Arc<Content>>, mode: PutMode) -> Results {
        self.for_each(batch, move |objects, item, job| objects.put_one(item, mode, job))
    }

    fn exists(self: Arc<Self>, batch: Batch<()>, lookup: Lookup) -> Results {
        self.for_each(batch, move |objects, item, job| objects.exists_one(item.key, lookup, job))
    }

    fn delete(self: Arc<Self>, batch: Batch<()>) -> Results {
        self.for_each(batch, |objects, item, job| objects.delete_one(item.key, job))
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

    fn medium(&self) -> Medium {
        match self.engine.capabilities() {
            capabilities if capabilities.is_remote => Medium::Bucket,
            capabilities if capabilities.local_root.is_some() => Medium::Files,
            _ => Medium::Process,
        }
    }

    fn can_name(&self, key: &str) -> bool {
        self.engine.object(key, FERRY_PRIORITY_LOOKUP).is_ok()
    }

    /// A get that measures the link starts with one chunk anyway.
    fn needs_probe(&self, key: &str, size: u64, count: usize, job: &Job) -> bool {
        !self.sizes.has(key) && !self.link.is_worth_measuring(size, count, job.timeout())
    }
}
