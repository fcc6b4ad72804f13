//! Places that keep KV-cache chunks, behind one trait that takes whole batches.

mod batch;
mod breaker;
mod cache;
pub mod codec;
mod content;
mod objects;
mod record;
mod valkey;

use std::collections::BTreeMap;
use std::fmt;
use std::path::Path;
use std::sync::Arc;

use async_trait::async_trait;
use futures_util::FutureExt;
use futures_util::future::{BoxFuture, join_all};
use tokio::time::Instant;

pub use self::batch::{Answer, Batch, Item, Results};
use self::batch::{Reporter, in_groups};
pub use self::breaker::{Access, Breaker, BreakerOptions};
#[cfg(test)]
pub use self::cache::region_starts as cache_regions;
pub use self::cache::{Cache, Event, KeyHold, Pin, Reader, SmallHit, Watchlist};
pub use self::content::Content;
use self::content::Stored;
use self::objects::Objects;
pub use self::record::{Encoding, Record};
use self::valkey::{Valkey, ValkeyUrl};
use crate::memory::{Layering, Sink};
use crate::runtime::metrics::Counter;
use crate::runtime::{Error, Job, Options, Result, Scope, Status};
use crate::store::{Facts, List, Location, Page};

/// In metrics, the `tier` of the store that a handle's own URL names.
pub const LAST_STORE: &str = "store";

/// A KV URL.
pub enum Address {
    /// What follows `cache://`.
    Cache(String),
    Objects(Location),
    Valkey(ValkeyUrl),
}

impl Address {
    pub fn parse(url: &str) -> Result<Self> {
        match url.split_once("://") {
            Some((scheme, path)) if scheme.eq_ignore_ascii_case("cache") => Ok(Self::Cache(path.to_owned())),
            Some((scheme, rest)) if valkey::SCHEMES.iter().any(|known| known.eq_ignore_ascii_case(scheme)) => {
                ValkeyUrl::parse(scheme, rest).map(Self::Valkey)
            }
            _ if url.starts_with('/') && Path::new(url).join(cache::ARENA_NAME).is_file() => {
                Err(Error::invalid(format!("{url} holds a node cache: open it as cache://{url}")))
            }
            _ => Location::parse_url_or_path(url, &[&["cache"][..], &valkey::SCHEMES].concat()).map(Self::Objects),
        }
    }

    /// Takes the store's options, and refuses any that are left. It uses no network. `tier` names it, if it is one.
    pub fn open(&self, scope: &Arc<Scope>, tier: Option<&str>, mut options: Options) -> Result<Arc<dyn ChunkStore>> {
        let store: Arc<dyn ChunkStore> = match self {
            Self::Cache(path) => Arc::new(Cache::open(scope, path, tier, &mut options)?),
            Self::Objects(location) => Arc::new(Objects::open(scope, location, &mut options)?),
            Self::Valkey(url) => Arc::new(Valkey::open(scope, url, tier.is_some(), &mut options)?),
        };
        options.finish().map(|()| store)
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Cache(path) => write!(f, "cache://{}", path.trim_end_matches('/')),
            Self::Objects(location) => location.fmt(f),
            Self::Valkey(url) => url.fmt(f),
        }
    }
}

/// Where a store keeps its chunks, from the nearest to the farthest.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Medium {
    RamCache,
    Process,
    DiskCache,
    Files,
    Valkey,
    Bucket,
}

impl Medium {
    pub fn is_cache(self) -> bool {
        matches!(self, Self::RamCache | Self::DiskCache)
    }

    /// Plain files may be on a network.
    pub fn is_local(self) -> bool {
        self <= Self::DiskCache
    }

    pub fn evicts(self) -> bool {
        self.is_cache() || self == Self::Valkey
    }
}

/// What a lookup is for. Each kind counts as a use.
#[derive(Clone, Copy, PartialEq)]
pub enum Lookup {
    Size,
    /// The layering too, which can cost more.
    Layering,
    /// Only to keep the chunks from being evicted. It counts in no hit rate.
    Touch,
    /// The same, and never answered from what the handle remembers.
    Fresh,
}

#[async_trait]
pub trait ChunkStore: Send + Sync {
    /// A cache that is a tier gives its misses together, before it copies its hits.
    fn get(self: Arc<Self>, batch: Batch<Arc<dyn Destination>>) -> Results;

    /// A chunk appears whole or not at all.
    fn put(self: Arc<Self>, batch: Batch<Arc<Content>>, mode: PutMode) -> Results;

    fn exists(self: Arc<Self>, batch: Batch<()>, lookup: Lookup) -> Results;

    /// A missing key succeeds too.
    fn delete(self: Arc<Self>, batch: Batch<()>) -> Results;

    async fn list(&self, list: &List, job: &Job) -> Result<Page>;

    async fn ping(&self) -> Result<()>;

    fn facts(&self) -> Facts;

    /// The same in every process that uses this place, and for no other place.
    fn identity(&self) -> String;

    fn medium(&self) -> Medium;

    /// False if it is known to refuse this key.
    fn can_name(&self, _key: &str) -> bool {
        true
    }

    /// Whether asking for `key` alone may save the requests for the others of `count` chunks of about `size` bytes.
    fn needs_probe(&self, _key: &str, _size: u64, _count: usize, _job: &Job) -> bool {
        !self.medium().is_cache()
    }

    /// In bytes, if it is known to evict beyond that.
    fn capacity(&self) -> Option<u64> {
        None
    }

    /// Only a cache can pin chunks.
    fn as_cache(self: Arc<Self>) -> Option<Arc<Cache>> {
        None
    }

    /// For a store that can make all its processes take turns at a key: a claim for each item.
    async fn claim(self: Arc<Self>, _batch: &Batch<()>) -> Option<Result<Vec<Claim>>> {
        None
    }
}

pub enum Claim {
    /// The caller is to do the work. Dropping this lets another take over.
    Mine(Box<dyn Fill>),
    /// Resolves when the one who is at it has finished or gone.
    Theirs(BoxFuture<'static, Verdict>),
}

#[derive(Clone, Copy, PartialEq)]
pub enum Verdict {
    /// The tier has the chunk now, or it is free to be claimed.
    LookAgain,
    /// The fetch failed or stalled, or the tier could not take the chunk, so each must fetch for itself. That holds for
    /// a miss too, which may be older than a put that the waiter knows of.
    NotShared,
}

/// Takes a copy of a chunk on its way to a caller. A put or a delete of the key meanwhile stops it from being committed.
#[async_trait]
pub trait Fill: Send + Sync {
    /// Called once, for the stored bytes. Unless they `may_wait`, its writers wait for no device, except in `finish`.
    async fn sink(&self, size: u64, may_wait: bool) -> Result<Arc<dyn Sink>>;

    /// After all has been written, with a record that has a checksum. Gives the bytes stored, or `Conflict` if it has
    /// been overtaken.
    async fn commit(&self, record: &Record) -> Result<u64>;

    /// Tells those who wait for it to fetch for themselves.
    fn stop_sharing(&self);
}

/// What every store does about the checksums of the chunks that it reads.
struct Checks {
    verify: bool,
    is_required: bool,
    verified: Counter,
    unverified: Counter,
}

impl Checks {
    fn new(scope: &Scope, options: &mut Options) -> Result<Self> {
        let (verify, is_required) = (options.flag("verify", true)?, options.flag("require_checksum", false)?);
        if is_required && !verify {
            return Err(Error::option("require_checksum", "needs verify=true"));
        }
        let reads = |checksum| {
            scope.runtime().metrics.counter("ferry_kv_reads_total", "Chunks read.", &[("checksum", checksum)])
        };
        Ok(Self { verify, is_required, verified: reads("verified"), unverified: reads("unverified") })
    }

    /// Counts a read that has succeeded, unless it had to be verified and was not.
    fn count(&self, is_verified: bool) -> Result<()> {
        if self.is_required && !is_verified {
            return Err(Status::Corrupt.error("it has no checksum that Ferry can check, and require_checksum is set"));
        }
        self.reads(is_verified).inc();
        Ok(())
    }

    fn reads(&self, are_verified: bool) -> &Counter {
        if are_verified { &self.verified } else { &self.unverified }
    }
}

/// Where a get puts one chunk.
#[async_trait]
pub trait Destination: Send + Sync {
    /// The most bytes that it takes.
    fn room(&self) -> u64;

    /// What to plan for.
    fn likely_size(&self) -> u64 {
        self.room()
    }

    /// If it would rather have layer 0 of every chunk first, then layer 1, and so on. It has no `before_read` then.
    fn layering(&self) -> Option<Layering> {
        None
    }

    fn is_on_device(&self) -> bool {
        false
    }

    /// A store awaits this when the item has stopped queueing, before it is read. An error ends the item.
    fn before_read(&self) -> Option<BoxFuture<'_, Result<()>>> {
        None
    }

    /// Whether it would rather have a compressed chunk as it is stored. No other is given a record with an encoding.
    fn takes_encoded(&self) -> bool {
        false
    }

    /// Sees the chunk's record before any byte is written, and gives the sink or refuses it. Stores call `codec::accept`.
    fn accept(&self, record: &Record, is_intact: Option<IsIntact>) -> Result<Arc<dyn Sink>>;

    /// Waits until an attempt that failed can write no more, so that another may begin.
    async fn settled(&self) {}
}

/// Awaits `before_read` for the items that a store is about to read together. Gives the errors that end some, by index.
fn before_reads<'a, I: Iterator<Item = (usize, &'a dyn Destination)>>(
    items: I,
) -> impl Future<Output = BTreeMap<usize, Error>> + use<'a, I> {
    let turns = items.filter_map(|(index, data)| Some(data.before_read()?.map(move |turn| Some((index, turn.err()?)))));
    join_all(turns.collect::<Vec<_>>()).map(|ended| ended.into_iter().flatten().collect())
}

/// From a store whose bytes can change between their summing and their copying: true if they have not so far.
pub type IsIntact = Box<dyn Fn() -> bool + Send + Sync>;

#[derive(Clone, Copy, Default)]
pub struct PutMode {
    /// Also store this, and a checksum for each layer.
    pub layering: Option<Layering>,
    pub compress: bool,
    /// `Conflict` if the key exists.
    pub create_only: bool,
    /// Never use a multipart upload.
    pub single: bool,
    /// With `create_only`, for a fill: `Conflict` too if the store knows that the key was deleted after this.
    pub read_at: Option<Instant>,
    /// A cache pins the chunk for upload, or gives `Conflict` if its pinned chunks would have more bytes than this.
    pub pin_within: Option<u64>,
}
