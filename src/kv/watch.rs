//! Tells a caller which of the keys that it watches have left this machine's caches.

use std::collections::BTreeSet;
use std::sync::Arc;

use tokio::task::yield_now;
use tokio::time::timeout;

use super::stack::Stack;
use super::tier::Tier;
use super::{Items, KeyList, Kv};
use crate::chunks::{Cache, Watchlist};
use crate::runtime::codes::FERRY_PRIORITY_PUT;
use crate::runtime::{Entry, Launch, Operation, Output, Result, Submit};

const WATCH: Operation = Operation { name: "watch", flags: 0, priority: FERRY_PRIORITY_PUT };
/// Keys that are looked up in one go, so that checking them all holds up no other request.
const BATCH: usize = 1024;

struct WatchedCache {
    tier: Arc<Tier>,
    cache: Arc<Cache>,
    list: Watchlist,
}

pub struct Watch {
    caches: Vec<WatchedCache>,
    /// They stay here until they have been checked, so that a request which is cancelled loses none.
    suspects: BTreeSet<Arc<str>>,
}

/// A cache that fails or hangs gives `None`, and so has no keys.
async fn ask<T>(tier: &Tier, question: impl Future<Output = Result<T>>) -> Option<T> {
    tier.check_health().ok()?;
    timeout(tier.timeout, question).await.map_err(|_| tier.time_out()).ok()?.ok()
}

impl Watch {
    pub fn new(stack: &Stack) -> Self {
        let watched = |tier: &Arc<Tier>| {
            Some(WatchedCache { tier: tier.clone(), cache: tier.store.clone().as_cache()?, list: Watchlist::default() })
        };
        Self { caches: stack.tiers.iter().filter_map(watched).collect(), suspects: BTreeSet::new() }
    }

    async fn take_gone(&mut self, new: &KeyList) -> Vec<Arc<str>> {
        let Self { caches, suspects } = self;
        suspects.extend(new.iter().map(Arc::from));
        for WatchedCache { tier, cache, list } in caches.iter_mut() {
            let removals = ask(tier, cache.removals(list)).await;
            suspects.extend(list.suspects(removals));
        }
        let mut gone = Vec::new();
        for batch in Vec::from_iter(suspects.iter().cloned()).chunks(BATCH) {
            let mut missing = batch.to_vec();
            for WatchedCache { tier, cache, list } in caches.iter_mut() {
                batch.iter().for_each(|key| list.insert(&tier.name_of(key), key));
                let names = missing.iter().map(|key| tier.name_of(key)).collect();
                let mut found = ask(tier, cache.has(names)).await.into_iter().flatten();
                missing.retain(|_| found.next() != Some(true));
            }
            gone.append(&mut missing);
            yield_now().await;
        }
        for WatchedCache { tier, list, .. } in caches.iter_mut() {
            gone.iter().for_each(|key| list.remove(&tier.name_of(key), key));
        }
        suspects.clear();
        gone
    }
}

impl Kv {
    pub fn watch(&self, items: Items, submit: Submit) -> Result<Launch> {
        let watch = self.watch.clone();
        self.scope.submit_one(WATCH, submit, |job| async move {
            let entry = |key: Arc<str>| Entry { name: key.to_string().into(), ..Entry::default() };
            let gone = watch.lock().await.take_gone(&items.keys).await;
            job.set_output(Output::default().with_entries(gone.into_iter().map(entry).collect()));
            Ok(0)
        })
    }
}
