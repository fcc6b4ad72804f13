//! The KV-cache connector: batches of chunks to and from a store.

mod backlog;
mod claim;
mod copy;
mod destinations;
mod fill;
mod get;
mod key_list;
mod meter;
pub mod paged;
mod read;
mod recency;
mod stack;
mod stale;
mod tier;
pub mod tokens;
mod upload;
mod watch;
mod write;

use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use parking_lot::Mutex;

use self::backlog::Backlog;
use self::destinations::Allocated;
pub use self::key_list::KeyList;
use self::paged::ToRewrite;
use self::read::Read;
use self::stack::Stack;
use self::watch::Watch;
use self::write::{Change, Write};
use crate::chunks::{Address, Content, Medium, PutMode};
use crate::memory::{FRAME, PendingBuffers, Spans};
use crate::runtime::codes::*;
use crate::runtime::units::{GIB, TIB};
use crate::runtime::{
    Entry, Error, Job, Launch, Operation, Options, Output, Result, Runtime, Scope, Status, Submit, TtlCache,
};
use crate::store::List;

const READ_FLAGS: u32 = FERRY_FLAG_PREFIX | FERRY_FLAG_LOCAL;
const GET: Operation = Operation {
    name: "get",
    flags: FERRY_FLAG_CUDA_STREAM | FERRY_FLAG_ALLOW_SHORT | READ_FLAGS,
    priority: FERRY_PRIORITY_GET,
};
const FETCH: Operation = Operation { name: "fetch", flags: READ_FLAGS, ..GET };
const PUT: Operation = Operation {
    name: "put",
    flags: FERRY_FLAG_CUDA_STREAM | FERRY_FLAG_SINGLE_PUT | FERRY_FLAG_CREATE_ONLY,
    priority: FERRY_PRIORITY_PUT,
};
const EXISTS: Operation =
    Operation { name: "exists", flags: READ_FLAGS | FERRY_FLAG_PREFETCH, priority: FERRY_PRIORITY_LOOKUP };
const DELETE: Operation = Operation { name: "delete", flags: 0, priority: FERRY_PRIORITY_PUT };
const LIST: Operation = Operation { name: "list", flags: 0, ..EXISTS };
const PING: Operation = Operation { name: "ping", flags: FERRY_FLAG_CUDA_STREAM, ..LIST };
const FLUSH: Operation = Operation { name: "flush", ..DELETE };

const MAX_KEYS_TO_REWRITE: usize = 4096;
/// About half a millisecond of lookups.
const MOST_QUICK_KEYS: usize = 2048;

pub struct Items {
    pub keys: Arc<KeyList>,
    /// For each key, in a get or a put.
    pub spans: Vec<Spans>,
}

pub struct Kv {
    scope: Arc<Scope>,
    stack: Arc<Stack>,
    max_fetch_bytes: u64,
    to_rewrite: Arc<ToRewrite>,
    watch: Arc<tokio::sync::Mutex<Watch>>,
}

impl Kv {
    pub fn open(runtime: &Runtime, url: &str, mut options: Options) -> Result<Self> {
        let address = Address::parse(url)?;
        let timeout = options.time_limit("timeout", Some(Duration::from_secs(60)))?;
        let scope = runtime.scope().labelled(&mut options)?.child("kv", address.to_string(), timeout)?;
        let max_fetch_bytes = options.size("max_fetch_bytes", GIB, 0..=TIB)?;
        // A store that opened before the failure may have started work.
        let stack = Stack::open(&scope, &address, options).inspect_err(|_| scope.begin_close())?;
        let to_rewrite = Mutex::new(TtlCache::new(MAX_KEYS_TO_REWRITE, 0)).into();
        Ok(Self { watch: Arc::new(Watch::new(&stack).into()), scope, stack, max_fetch_bytes, to_rewrite })
    }

    pub fn close(&self) -> Status {
        self.stack.backlog.iter().for_each(|backlog| backlog.drain());
        let status = self.scope.close();
        self.stack.backlog.iter().filter(|_| status == Status::Ok).for_each(|backlog| backlog.leave());
        status
    }

    pub fn get(&self, items: Items, submit: Submit) -> Result<Launch> {
        let (pending, stack) = (PendingBuffers::new(&self.scope, &submit, &items.spans)?, self.stack.clone());
        let is_small = pending.is_host_only() && items.spans.iter().map(Spans::size).sum::<u64>() <= FRAME;
        let launch = self.scope.submit(GET, submit, items.keys.len(), move |job| async move {
            let buffers = pending.ready(&job).await?;
            get::into_spans(stack, job, items, buffers).await
        });
        launch.map(|launch| if is_small { self.ram_first(launch) } else { launch })
    }

    /// Lets the caller's thread serve what is in RAM.
    fn ram_first(&self, launch: Launch) -> Launch {
        let is_quick = self.stack.tiers[0].medium == Medium::RamCache && launch.request.item_count() <= MOST_QUICK_KEYS;
        if is_quick { launch.here_first(&self.scope) } else { launch }
    }

    /// A get into memory of our own, which the request hands out as an entry for each item.
    pub fn fetch(&self, Items { keys, .. }: Items, submit: Submit) -> Result<Launch> {
        /// A request that runs out of time has its entries too.
        struct Entries(Job, Vec<Entry>);
        impl Drop for Entries {
            fn drop(&mut self) {
                self.0.set_output(Output::default().with_entries(std::mem::take(&mut self.1)));
            }
        }
        let (stack, limit) = (self.stack.clone(), self.max_fetch_bytes);
        self.scope.submit(FETCH, submit, keys.len(), move |job| {
            let entry = |key: &str| Entry { name: key.into(), ..Entry::default() };
            let mut entries = Entries(job.clone(), keys.iter().map(entry).collect());
            let memory: Vec<_> = keys.iter().map(|_| Allocated::new(limit)).collect();
            let read = Read::get(stack, job, keys, memory.iter().map(|own| own.clone() as _).enumerate());
            let read = read.run(move |index, result| {
                let Entries(job, entries) = &mut entries;
                let result = result.map(|record| record.size);
                if let Ok(size) = result {
                    (entries[index].size, entries[index].data) = (size, memory[index].take());
                }
                let named = |error: Error| match error.status {
                    Status::SizeMismatch => error.context("option max_fetch_bytes"),
                    _ => error,
                };
                job.finish(index, result.map_err(named));
            });
            read.map(Ok)
        })
    }

    pub fn exists(&self, Items { keys, .. }: Items, submit: Submit) -> Result<Launch> {
        let stack = self.stack.clone();
        let launch = self.scope.submit(EXISTS, submit, keys.len(), move |job| async move {
            let read = Read::lookup(stack, job.clone(), keys);
            read.run(|index, result| _ = job.finish(index, result.map(|record| record.size))).await;
            Ok(())
        });
        launch.map(|launch| self.ram_first(launch))
    }

    pub fn put(&self, items: Items, submit: Submit) -> Result<Launch> {
        let [create_only, single] =
            [FERRY_FLAG_CREATE_ONLY, FERRY_FLAG_SINGLE_PUT].map(|flag| submit.flags & flag != 0);
        self.write(PUT, items, submit, Some(PutMode { create_only, single, ..PutMode::default() }))
    }

    pub fn delete(&self, items: Items, submit: Submit) -> Result<Launch> {
        // The flag for a stream is refused as any other, so the driver is not asked about it first.
        self.write(DELETE, items, Submit { cuda_stream: None, ..submit }, None)
    }

    pub fn flush(&self, submit: Submit) -> Result<Launch> {
        let flush = self.stack.backlog.as_ref().filter(|backlog| backlog.is_behind).map(Backlog::flush);
        self.scope.submit_one(FLUSH, submit, |job| async move {
            let Some(flush) = flush else { return Ok(0) };
            flush.wait(&job).await.map(|()| 0)
        })
    }

    pub fn list(&self, prefix: &str, token: Option<&str>, submit: Submit) -> Result<Launch> {
        let (store, list) = (self.stack.last_store(), List::new(prefix.to_owned(), true, token));
        self.scope.submit_one(LIST, submit, |job| async move {
            job.set_output(store.list(&list, &job).await?.into_output());
            Ok(0)
        })
    }

    pub fn ping(&self, submit: Submit) -> Result<Launch> {
        let (pending, stack) = (PendingBuffers::new(&self.scope, &submit, [])?, self.stack.clone());
        self.scope.submit_one(PING, submit, |job| async move {
            let caches: Vec<_> =
                stack.tiers.iter().filter_map(|tier| tier.store.clone().as_cache()?.memory()).collect();
            pending.prepare_device(&job, caches).await?;
            let store = stack.last_store();
            let result = store.ping().await;
            let entry =
                |(name, value): (&str, String)| Entry { name: name.into(), data: value.into(), ..Entry::default() };
            job.set_output(Output::default().with_entries(store.facts().into_iter().map(entry).collect()));
            result.map(|()| 0)
        })
    }

    fn write(&self, operation: Operation, items: Items, submit: Submit, put: Option<PutMode>) -> Result<Launch> {
        let (pending, stack) = (PendingBuffers::new(&self.scope, &submit, &items.spans)?, self.stack.clone());
        self.scope.submit(operation, submit, items.keys.len(), move |job| async move {
            let (buffers, mut spans) = (pending.ready(&job).await?, items.spans.into_iter());
            let mut content = || put.and(spans.next()).map(|spans| Content::new(buffers.buffer(spans)));
            let writes = items.keys.iter().enumerate().map(|(index, key)| Write::new(index, key.to_owned(), content()));
            let (writes, change) = (writes.collect(), Change { request: stack.next_request(), job, put });
            stack.write(&change, writes, &|write| _ = change.job.finish(write.index, write.result)).await;
            Ok(())
        })
    }
}
