//! The one way to claim a key, so that of all who want to fetch or to offload it together, one does.
//!
//! A cache keeps the claims of all its processes. For any other store they are among the handles of this runtime, and a
//! fill waits in memory for a put.

use std::sync::{Arc, OnceLock};

use async_trait::async_trait;
use futures_util::{FutureExt, StreamExt};
use parking_lot::Mutex;
use tokio::time::{Instant, timeout};

use super::tier::Tier;
use crate::chunks::{Batch, ChunkStore, Claim, Content, Fill, Item, PutMode, Record, Verdict};
use crate::memory::{Sink, VecSink};
use crate::runtime::codes::FERRY_PRIORITY_BULK;
use crate::runtime::{Job, Leader, Permit, Result, Scope, SingleFlight, Status};

/// Whoever has waited in vain for this many others does the work anyway.
pub const MOST_WAITS: u8 = 4;

/// A store's identity, and a name in it.
type Place = (Arc<str>, String);

#[derive(Default)]
struct Flights {
    claimed: SingleFlight<Place, Verdict>,
    /// The fills that have begun their put, and so are past revoking.
    writing: SingleFlight<Place, ()>,
}

pub struct LocalClaims {
    flights: Arc<Flights>,
    identity: Arc<str>,
}

impl LocalClaims {
    pub fn of(scope: &Scope, store: &dyn ChunkStore) -> Self {
        Self { flights: scope.runtime().attachment(Flights::default), identity: store.identity().into() }
    }

    fn place(&self, name: &str) -> Place {
        (self.identity.clone(), name.to_owned())
    }

    /// Returns once no fill that began earlier can change these keys.
    pub async fn revoke(&self, names: &[(usize, String)]) {
        let revoke = |(_, name): &(usize, String)| {
            let place = self.place(name);
            self.flights.claimed.forget(Some(&place));
            self.flights.writing.follow(&place)
        };
        for write in names.iter().filter_map(revoke).collect::<Vec<_>>() {
            let _ = write.await;
        }
    }
}

impl Tier {
    /// A claim for each item, whose key is this tier's name. None at all if the tier is in trouble.
    pub async fn claim(self: &Arc<Self>, batch: Batch<()>) -> Vec<Claim> {
        let claim_here =
            |item: Item<()>| match self.local_claims.flights.claimed.join(self.local_claims.place(&item.key)) {
                (flight, None) => Claim::Theirs(flight.map(|verdict| verdict.unwrap_or(Verdict::LookAgain)).boxed()),
                (_, leader) => Claim::Mine(Box::new(StagedFill {
                    tier: self.clone(),
                    item,
                    request: batch.request,
                    claimed_at: Instant::now(),
                    leader: Mutex::new(leader),
                    staged: OnceLock::new(),
                })),
            };
        let claims = async {
            self.check_health()?;
            let shared = timeout(self.timeout, self.store.clone().claim(&batch)).await.map_err(|_| self.time_out())?;
            shared.unwrap_or_else(|| Ok(batch.items.iter().cloned().map(claim_here).collect()))
        };
        claims.await.inspect_err(|error| self.warn(error)).unwrap_or_default()
    }
}

struct StagedFill {
    tier: Arc<Tier>,
    item: Item<()>,
    request: u64,
    claimed_at: Instant,
    leader: Mutex<Option<Leader<Place, Verdict>>>,
    staged: OnceLock<(VecSink, Permit)>,
}

#[async_trait]
impl Fill for StagedFill {
    async fn sink(&self, size: u64, _: bool) -> Result<Arc<dyn Sink>> {
        let memory = &self.tier.scope.runtime().memory;
        let permit = (size <= memory.capacity()).then(|| memory.try_acquire(FERRY_PRIORITY_BULK, size)).flatten();
        let permit =
            permit.ok_or_else(|| Status::Busy.error("there is no memory to hold it (runtime option memory_budget)"))?;
        let staged = VecSink::zeroed(size)?;
        Ok(Arc::new(self.staged.get_or_init(|| (staged, permit)).0.clone()))
    }

    async fn commit(&self, record: &Record) -> Result<u64> {
        let (Item { index, key, .. }, claims) = (self.item.clone(), &self.tier.local_claims);
        let (_, writing) = claims.flights.writing.join(claims.place(&key));
        let is_current = writing.is_some() && self.leader.lock().as_ref().is_some_and(Leader::is_current);
        let (sink, _) =
            self.staged.get().filter(|_| is_current).ok_or_else(|| Status::Conflict.error("it has been overtaken"))?;
        let data = Content::in_memory(record, sink.take());
        let items = vec![Item { index, key, data }];
        let job = Job::background(self.tier.scope.enter()?, FERRY_PRIORITY_BULK);
        // So that it cannot undo another process's put or delete either.
        let (layering, read_at) = (record.layering(), Some(self.claimed_at));
        let mode =
            PutMode { create_only: true, layering, read_at, compress: self.tier.compresses(), ..PutMode::default() };
        let mut results = self.tier.store.clone().put(Batch { items, request: self.request, job }, mode);
        results.next().await.expect("each item has an answer").1.map(|record| record.stored_size())
    }

    fn stop_sharing(&self) {
        if let Some(leader) = self.leader.lock().take() {
            leader.finish(Verdict::NotShared);
        }
    }
}
