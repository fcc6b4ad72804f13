//! A handle's stores as a list: the tiers, nearest first, and then the last store.

use std::collections::BTreeSet;
use std::os::unix::fs::MetadataExt;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use tokio::sync::Semaphore;

use super::backlog::Backlog;
use super::recency::RecentHits;
use super::tier::Tier;
use super::upload::Uploader;
use crate::chunks::{Address, ChunkStore, LAST_STORE};
use crate::runtime::units::{GIB, TIB, format_size, parse_size};
use crate::runtime::{Error, Options, Result, Scope};

const MAX_TIERS: usize = 16;
/// Beyond this many keys under way, a lookup prefetches nothing.
const MAX_PREFETCHES: usize = 65536;

pub struct Stack {
    pub scope: Arc<Scope>,
    /// The last store is the last of them. A *level* is a place in this list.
    pub tiers: Vec<Arc<Tier>>,
    /// With `write=behind`, and on any first tier that is a cache, where others may have left chunks to upload.
    pub backlog: Option<Arc<Backlog>>,
    pub hits: RecentHits,
    pub prefetches: Arc<Semaphore>,
    requests: AtomicU64,
}

impl Stack {
    pub fn open(scope: &Arc<Scope>, last: &Address, mut options: Options) -> Result<Arc<Self>> {
        let (given, is_behind) =
            (options.groups("tier")?, options.choice("write", &[("through", false), ("behind", true)])?);
        let sizes = format!("a size up to {}", format_size(TIB));
        let max_backlog = options.typed("max_backlog", None, &"none", &sizes, |text| {
            parse_size(text).filter(|size| *size <= TIB).map(Some)
        })?;
        if given.len() > MAX_TIERS || given.iter().any(|(name, ..)| name == LAST_STORE) {
            return Err(Error::invalid(format!("there may be {MAX_TIERS} tiers, with any names but '{LAST_STORE}'")));
        }
        if is_behind && given.is_empty() {
            return Err(Error::invalid("option write=behind needs a tier, such as tier.ram=cache:///dev/shm/ferry")
                .about("write"));
        }
        let mut checking = Checking::of(&options)?;
        let last = Tier::last(scope, last, options, given.is_empty())?;
        let (mut tiers, mut places) = (Vec::new(), BTreeSet::new());
        for (name, url, options) in given.into_iter().rev() {
            let opened = Checking::of(&options).and_then(|own| Ok((Tier::open(scope, &name, &url, options)?, own)));
            let (tier, own) =
                opened.map_err(|error| error.context(format_args!("tier {name}")).in_group(&format!("tier.{name}")))?;
            if !places.insert(place_of(&*tier.store)) {
                return Err(Error::invalid(format!("tier {name} is the same place as a tier behind it")));
            }
            tiers.push((tier, own));
        }
        // Options may have been through a tool that sorts them, so their order only decides between tiers of one kind.
        tiers.sort_by_key(|(tier, _)| std::cmp::Reverse(tier.medium));
        for (tier, own) in &mut tiers {
            let hash = blake3::hash(&[last.store.identity().as_bytes(), &[checking as u8]].concat());
            tier.namespace = format!("{:.24}/", hash.to_hex());
            checking = if *own == Checking::Off { *own } else { checking };
        }
        let tiers: Vec<_> = tiers.into_iter().rev().map(|(tier, _)| tier).chain([last]).map(Arc::new).collect();
        // Pinned chunks cannot be evicted, so they must leave room for the others.
        let (room, has_backlog) =
            (tiers[0].store.capacity(), is_behind || (tiers.len() > 1 && tiers[0].medium.is_cache()));
        let limit = max_backlog.or(room.map(|room| room / 2)).unwrap_or(GIB).min(room.map_or(TIB, |room| room / 4 * 3));
        let stack = Arc::new(Self {
            scope: scope.clone(),
            backlog: has_backlog.then(|| Backlog::new(scope, &tiers[0], is_behind, limit)),
            hits: RecentHits::new(&tiers),
            prefetches: Arc::new(Semaphore::new(MAX_PREFETCHES)),
            requests: AtomicU64::new(0),
            tiers,
        });
        Uploader::start(&stack)?;
        RecentHits::start(&stack).map(|()| stack)
    }

    pub fn last_level(&self) -> usize {
        self.tiers.len() - 1
    }

    pub fn last_store(&self) -> Arc<dyn ChunkStore> {
        self.tiers[self.last_level()].store.clone()
    }

    /// For `Batch::request`.
    pub fn next_request(&self) -> u64 {
        self.requests.fetch_add(1, Relaxed)
    }
}

/// Links and mounts give one folder many names.
fn place_of(store: &dyn ChunkStore) -> String {
    let identity = store.identity();
    let folder = identity.strip_prefix("cache://").and_then(|path| std::fs::metadata(path).ok());
    folder.map_or(identity, |folder| format!("{}:{}", folder.dev(), folder.ino()))
}

/// How the chunks that fill a tier have been checked. A fill gives a checksum to one that has none, so a tier keeps
/// these kinds apart.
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
