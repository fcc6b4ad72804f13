//! Stores in front of one another. A stack is a tier and all that is behind it, which may be a stack again.

mod backlog;
mod fill;
mod get;
mod meter;
mod prefetch;
mod staging;
mod tier;
mod write_behind;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use async_trait::async_trait;
use futures_util::future::{BoxFuture, join};
use parking_lot::Mutex;
use tokio::sync::{Semaphore, mpsc};

pub use self::backlog::Backlog;
use self::meter::{Access, Meter};
use self::prefetch::Prefetch;
use self::tier::{Tier, Unanswered};
use self::write_behind::WriteBehind;
use crate::chunks::{Address, Batch, ChunkStore, Destination, Item, LAST_STORE, PutMode};
use crate::memory::{HostCopy, Source};
use crate::runtime::codes::FERRY_FLAG_PREFETCH;
use crate::runtime::units::{GIB, TIB, format_size, parse_size};
use crate::runtime::{Error, Job, Options, Result, Scope, Status};
use crate::store::{Facts, List, Page};

const MAX_TIERS: usize = 16;

/// All of a handle's stores, as one.
pub struct Stack {
    pub store: Arc<dyn ChunkStore>,
    pub backlog: Option<Arc<Backlog>>,
}

impl Stack {
    pub fn open(scope: &Arc<Scope>, last: &Address, mut options: Options) -> Result<Self> {
        let (mut tiers, is_behind) =
            (options.groups("tier")?, options.choice("write", &[("through", false), ("behind", true)])?);
        let sizes = format!("a size up to {}", format_size(TIB));
        let max_backlog = options.typed("max_backlog", None, &"none", &sizes, |text| {
            parse_size(text).filter(|size| *size <= TIB).map(Some)
        })?;
        if tiers.len() > MAX_TIERS || tiers.iter().any(|(name, ..)| name == LAST_STORE) {
            return Err(Error::invalid(format!("there may be {MAX_TIERS} tiers, with any names but '{LAST_STORE}'")));
        }
        if is_behind && tiers.is_empty() {
            return Err(Error::invalid("option write=behind needs a tier, such as tier.ram=cache:///dev/shm/ferry"));
        }
        let mut checking = Checking::of(&options)?;
        let mut store = last.open(scope, None, options)?;
        let (identity, mut places) = (store.identity(), BTreeSet::new());
        let (mut back_meter, mut backlog) = ((!tiers.is_empty()).then(|| Meter::new(scope, LAST_STORE)), None);
        while let Some((name, url, options)) = tiers.pop() {
            // Keys in a tier start with this, so that handles with different last stores can share it.
            let namespace =
                format!("{:.24}/", blake3::hash(&[identity.as_bytes(), &[checking as u8]].concat()).to_hex());
            let open = || {
                if Checking::of(&options)? == Checking::Off {
                    checking = Checking::Off;
                }
                Tier::open(scope, &name, &url, &namespace, options)
            };
            let front =
                open().map_err(|error| error.context(format_args!("tier {name}")).in_group(&format!("tier.{name}")))?;
            if !places.insert(front.store.identity()) {
                return Err(Error::invalid(format!("tier {name} is the same place as a tier behind it")));
            }
            let prefetches = tiers.is_empty().then(|| Arc::new(Semaphore::new(prefetch::MAX_KEYS)));
            let tiered = Arc::new(Tiered {
                scope: scope.clone(),
                front,
                back: store,
                back_meter: back_meter.take(),
                prefetches,
            });
            store = tiered.clone();
            if is_behind && tiers.is_empty() {
                let limit = max_backlog.or(tiered.front.store.capacity().map(|bytes| bytes / 2)).unwrap_or(GIB);
                let backlog = backlog.insert(Backlog::start(tiered.clone(), limit)?).clone();
                store = Arc::new(WriteBehind { tiered, backlog });
            }
        }
        Ok(Self { store, backlog })
    }
}

/// How the chunks that fill a tier have been checked. A fill gives each a new checksum, so a tier keeps these kinds apart.
#[derive(Clone, Copy, PartialEq)]
enum Checking {
    Off = 0,
    WhereStored = 1,
    Required = 2,
}

impl Checking {
    fn of(options: &Options) -> Result<Self> {
        let mut options = options.clone();
        Ok(match (options.flag("verify", true)?, options.flag("require_checksum", false)?) {
            (false, _) => Self::Off,
            (true, false) => Self::WhereStored,
            (true, true) => Self::Required,
        })
    }
}

struct Tiered {
    scope: Arc<Scope>,
    front: Arc<Tier>,
    back: Arc<dyn ChunkStore>,
    /// Unless `back` is a stack, which counts for itself.
    back_meter: Option<Arc<Meter>>,
    /// Keys that may still be queued. Only the outermost stack prefetches, which fills all the tiers.
    prefetches: Option<Arc<Semaphore>>,
}

/// A call on a store, for each item of which `on_result` is called once, also if the call fails as a whole.
async fn for_each_result<T: Clone + Send + 'static>(
    mut batch: Batch<T>,
    call: impl FnOnce(Batch<T>) -> BoxFuture<'static, Result<()>>,
    on_result: impl Fn(Item<T>, Result<u64>) + Send + Sync + 'static,
) {
    if batch.items.is_empty() {
        return;
    }
    let unreported: BTreeMap<_, _> = batch.items.iter().map(|item| (item.index, item.clone())).collect();
    // Under the lock, so that no task of a call that has been given up reports after this has returned.
    let shared = Arc::new(Mutex::new((unreported, Some(on_result))));
    let reporter = shared.clone();
    batch.report = Arc::new(move |index, result| {
        let (unreported, on_result) = &mut *reporter.lock();
        if let Some((item, on_result)) = unreported.remove(&index).zip(on_result.as_ref()) {
            on_result(item, result);
        }
    });
    let error =
        call(batch).await.err().unwrap_or_else(|| Status::Internal.error("a store left an item without a result"));
    if let (unreported, Some(on_result)) = std::mem::take(&mut *shared.lock()) {
        unreported.into_values().for_each(|item| on_result(item, Err(error.clone())));
    }
}

impl Tiered {
    async fn on_back<T: Clone + Send + 'static>(
        &self,
        access: Access,
        batch: Batch<T>,
        call: impl FnOnce(Arc<dyn ChunkStore>, Batch<T>) -> BoxFuture<'static, Result<()>>,
        on_result: impl Fn(Item<T>, Result<u64>) + Send + Sync + 'static,
    ) {
        let reading = self.back_meter.as_ref().map(|meter| meter.begin(access));
        let metered = move |item, result: Result<u64>| {
            reading.as_ref().inspect(|reading| _ = reading.record(&result));
            on_result(item, result);
        };
        for_each_result(batch, |batch| call(self.back.clone(), batch), metered).await;
    }

    /// `whole` is the stack as the caller sees it, for prefetches.
    async fn look_up(&self, whole: Arc<dyn ChunkStore>, mut batch: Batch<()>) {
        if let Some(probe) = self.front.take_probe(&mut batch) {
            Box::pin(self.look_up(whole.clone(), probe)).await;
        }
        let rest = Unanswered::new();
        self.front.try_first(Access::Exists, &batch, ChunkStore::exists, &rest).await;
        let wanted = self.prefetches.clone().filter(|_| batch.job.has_flag(FERRY_FLAG_PREFETCH));
        let prefetch = wanted.map(|limit| Prefetch::new(&self.scope, whole, limit, batch.request));
        let report = batch.report.clone();
        let on_result = move |item: Item<()>, result: Result<u64>| {
            let index = item.index;
            if let (Some(prefetch), Ok(size)) = (&prefetch, &result) {
                prefetch.add(item, *size);
            }
            report(index, result);
        };
        self.on_back(Access::Exists, batch.part(rest.take(), batch.report.clone()), ChunkStore::exists, on_result)
            .await;
    }

    async fn put_through(&self, batch: Batch<Arc<dyn Source>>, mode: PutMode, keeps_in_outage: bool) {
        // Each is kept until its item has reached the tier, so that all the stores share one read of the device.
        let host_copy = |item: &Item<Arc<dyn Source>>| Some((item.index, HostCopy::of(&*item.data)?));
        let host_copies = Mutex::new(batch.items.iter().filter_map(host_copy).collect::<BTreeMap<_, _>>());
        let to_front = async |ended: Vec<(Item<_>, Result<u64>)>| {
            let is_down =
                |error: &Error| matches!(error.status, Status::Unavailable | Status::Timeout) && keeps_in_outage;
            let kept = ended.iter().filter(|(_, result)| result.as_ref().err().is_none_or(is_down));
            let kept = kept.map(|(item, _)| item.clone()).collect();
            self.front.put(batch.part(kept, Arc::new(|_, _| {})), mode.layering).await;
            for (item, result) in ended {
                host_copies.lock().remove(&item.index);
                (batch.report)(item.index, result);
            }
        };
        self.back_to_front(Access::Put, &batch, |back, batch| back.put(batch, mode), to_front).await;
    }

    /// Changes the stores behind first. A fill that read the old chunk there has its claim by then, and the change to
    /// the tier revokes that. `then` gets the items whose first step has ended, a few at a time.
    async fn back_to_front<T: Clone + Send + 'static, F: Future<Output = ()>>(
        &self,
        access: Access,
        batch: &Batch<T>,
        call: impl FnOnce(Arc<dyn ChunkStore>, Batch<T>) -> BoxFuture<'static, Result<()>>,
        then: impl Fn(Vec<(Item<T>, Result<u64>)>) -> F,
    ) {
        let (sender, mut ended) = mpsc::unbounded_channel();
        let whole = batch.part(batch.items.clone(), batch.report.clone());
        let front = async {
            let mut some = Vec::new();
            while ended.recv_many(&mut some, usize::MAX).await > 0 {
                then(std::mem::take(&mut some)).await;
            }
        };
        join(self.on_back(access, whole, call, move |item, result| _ = sender.send((item, result))), front).await;
    }
}

#[async_trait]
impl ChunkStore for Tiered {
    async fn get(self: Arc<Self>, batch: Batch<Arc<dyn Destination>>) -> Result<()> {
        self.get_and_fill(batch, &|_| true).await;
        Ok(())
    }

    async fn put(self: Arc<Self>, batch: Batch<Arc<dyn Source>>, mode: PutMode) -> Result<()> {
        // While the last store is down, this node can still have its hits.
        self.put_through(batch, mode, !mode.create_only).await;
        Ok(())
    }

    async fn exists(self: Arc<Self>, batch: Batch<()>) -> Result<()> {
        self.look_up(self.clone(), batch).await;
        Ok(())
    }

    async fn delete(self: Arc<Self>, batch: Batch<()>) -> Result<()> {
        let to_front = async |ended: Vec<(Item<()>, Result<u64>)>| {
            let (items, behind): (_, BTreeMap<_, _>) =
                ended.into_iter().map(|(item, result)| (item.clone(), (item.index, result))).unzip();
            let report = batch.report.clone();
            self.front
                .delete(
                    batch.part(items, Arc::new(move |index, result| report(index, behind[&index].clone().and(result)))),
                )
                .await;
        };
        self.back_to_front(Access::Delete, &batch, ChunkStore::delete, to_front).await;
        Ok(())
    }

    async fn list(&self, list: &List, job: &Job) -> Result<Page> {
        self.back.list(list, job).await
    }

    async fn ping(&self) -> Result<()> {
        self.back.ping().await
    }

    fn facts(&self) -> Facts {
        self.back.facts()
    }

    fn identity(&self) -> String {
        self.back.identity()
    }
}
