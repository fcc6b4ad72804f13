//! What is hot in one tier stays in the stores behind it, which would otherwise see no use of it and evict it first.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::timeout;

use super::stack::Stack;
use super::tier::Tier;
use crate::runtime::codes::FERRY_PRIORITY_PUT;
use crate::runtime::{Job, Result};

/// Hits are gathered for this long, so that each costs no wake-up and a hot key few lookups.
const INTERVAL: Duration = Duration::from_millis(250);
/// More in one interval are dropped. A key that is hot is among those of another.
const MOST_HITS: usize = 16384;

/// The place in its request, the level that had it, and the key.
type Hit = (usize, usize, String);

pub struct RecentHits {
    /// The farthest level that evicts.
    deepest: usize,
    hits: Mutex<Vec<Hit>>,
    has_hits: Notify,
    is_urgent: Notify,
}

impl RecentHits {
    pub fn new(tiers: &[Arc<Tier>]) -> Self {
        let (deepest, (hits, has_hits, is_urgent)) =
            (tiers.iter().rposition(|tier| tier.medium.evicts()).unwrap_or(0), Default::default());
        Self { deepest, hits, has_hits, is_urgent }
    }

    pub fn start(stack: &Arc<Stack>) -> Result<()> {
        if stack.hits.deepest == 0 { Ok(()) } else { stack.scope.spawn(pass_on(stack.clone())) }
    }

    pub fn add<'a>(&self, new: impl Iterator<Item = (usize, usize, &'a str)>) {
        if self.deepest > 0 {
            let mut hits = self.hits.lock();
            let had = hits.len();
            let new = new.filter(|(_, level, _)| *level < self.deepest).take(MOST_HITS - had);
            hits.extend(new.map(|(index, level, key)| (index, level, key.to_owned())));
            if had == 0 && !hits.is_empty() {
                self.has_hits.notify_one();
            }
        }
    }

    /// For a caller that is about to store a chunk, which may evict another.
    pub fn hurry(&self) {
        if self.deepest > 0 && !self.hits.lock().is_empty() {
            self.is_urgent.notify_one();
        }
    }
}

async fn pass_on(stack: Arc<Stack>) {
    loop {
        stack.hits.has_hits.notified().await;
        let Ok(guard) = stack.scope.enter() else { return };
        let (job, mut hits) =
            (Job::background(guard, FERRY_PRIORITY_PUT), std::mem::take(&mut *stack.hits.hits.lock()));
        // Heads first, so that each prompt's tail is still evicted before its head.
        hits.sort_by_key(|(index, ..)| *index);
        let behind = stack.tiers.iter().enumerate().filter(|(_, tier)| tier.medium.evicts());
        let touches = behind.map(|(level, tier)| {
            let mut seen = HashSet::new();
            let keys = hits.iter().filter(|(_, hit, key)| *hit < level && seen.insert(key));
            tier.touch(keys.map(|(.., key)| tier.name_of(key)).collect(), stack.next_request(), &job)
        });
        join_all(touches.collect::<Vec<_>>()).await;
        drop((job, hits));
        let _ = timeout(INTERVAL, stack.hits.is_urgent.notified()).await;
    }
}
