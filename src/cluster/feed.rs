//! What lies between a store and one reader: a copy of the watched keys, and the changes that are not yet read.
//!
//! The copy makes all backends agree. A DELETE carries the last value, a write that changes nothing gives no event,
//! and a fresh listing turns into exactly the events that were missed.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry as Slot;
use std::mem;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio::sync::Notify;

use super::backend::{Blob, Listing};
use crate::runtime::metrics::{Counter, Metrics};
use crate::runtime::{Error, Result, Retry};

/// What a stored change costs besides its key and value.
const OVERHEAD: usize = 64;

/// `None` is absence. The two sides always differ.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Change {
    pub key: Blob,
    pub before: Option<Blob>,
    pub after: Option<Blob>,
}

pub struct Batch {
    pub changes: Vec<Change>,
    /// It is news even when empty: it is the snapshot, or the first batch after a reported outage.
    pub announces: bool,
}

enum Backlog {
    /// The store has not answered yet.
    Unknown,
    /// The reader has seen nothing, so it is owed every key.
    Snapshot,
    Changes {
        list: Vec<Change>,
        bytes: u64,
    },
    /// For each key that differs, what the reader last saw. No amount of churn makes this outgrow the keys.
    Diff(BTreeMap<Blob, Option<Blob>>),
}

struct State {
    current: Listing,
    backlog: Backlog,
    failing_since: Option<Instant>,
    /// Whether this outage has been put in `error`.
    reported: bool,
    error: Option<Error>,
    announce: bool,
}

pub struct Feed {
    state: Mutex<State>,
    wake: Notify,
    max_backlog: u64,
    overflows: Counter,
}

pub fn weight(key: &[u8], value: Option<&[u8]>) -> u64 {
    (OVERHEAD + key.len() + value.map_or(0, <[u8]>::len)) as u64
}

impl Feed {
    pub fn new(max_backlog: u64, metrics: &Metrics) -> Self {
        let state = State {
            current: Listing::new(),
            backlog: Backlog::Unknown,
            failing_since: None,
            reported: false,
            error: None,
            announce: false,
        };
        let help = "Times that a slow reader's events were folded into a diff.";
        let overflows = metrics.counter("ferry_cluster_watch_overflows_total", help, &[]);
        Self { state: Mutex::new(state), wake: Notify::new(), max_backlog, overflows }
    }

    /// Takes a full listing. Removals go first, so that a reader never holds a key together with its replacement.
    pub fn replace(&self, listing: Listing) {
        let mut state = self.state.lock();
        if matches!(state.backlog, Backlog::Unknown | Backlog::Snapshot) {
            (state.current, state.backlog, state.announce) = (listing, Backlog::Snapshot, true);
        } else {
            let gone: Vec<_> = state.current.keys().filter(|key| !listing.contains_key(*key)).cloned().collect();
            gone.into_iter().for_each(|key| self.record(&mut state, key, None));
            listing.into_iter().for_each(|(key, value)| self.record(&mut state, key, Some(value)));
        }
        drop(state);
        self.wake.notify_one();
    }

    /// Takes writes and removals that follow the last listing, in order.
    pub fn apply(&self, events: impl IntoIterator<Item = (Blob, Option<Blob>)>) {
        let mut state = self.state.lock();
        events.into_iter().for_each(|(key, value)| self.record(&mut state, key, value));
        drop(state);
        self.wake.notify_one();
    }

    pub fn matches(&self, listing: &Listing) -> bool {
        self.state.lock().current == *listing
    }

    /// The store answers, and the feed is following it.
    pub fn connected(&self) {
        let mut state = self.state.lock();
        state.failing_since = None;
        if mem::take(&mut state.reported) {
            // A reader who never took the error needs no word that it is over.
            state.announce |= state.error.take().is_none();
            self.wake.notify_one();
        }
    }

    /// Notes a failure, and says whether it starts an outage. The reader hears of each outage once: after `patience`,
    /// or at once if retrying is unlikely to help.
    pub fn failed(&self, error: Error, patience: Duration) -> bool {
        let mut state = self.state.lock();
        let first = state.failing_since.is_none();
        let since = *state.failing_since.get_or_insert_with(Instant::now);
        if !state.reported && (error.retry == Retry::Never || since.elapsed() >= patience) {
            (state.reported, state.error) = (true, Some(error));
            self.wake.notify_one();
        }
        first
    }

    /// For one reader at a time. Dropping it loses nothing.
    pub async fn next(&self) -> Result<Batch> {
        loop {
            if let Some(news) = self.take() {
                return news;
            }
            self.wake.notified().await;
        }
    }

    fn take(&self) -> Option<Result<Batch>> {
        let mut state = self.state.lock();
        let State { current, backlog, error, announce, .. } = &mut *state;
        let changes = match mem::replace(backlog, Backlog::Changes { list: Vec::new(), bytes: 0 }) {
            Backlog::Unknown => {
                *backlog = Backlog::Unknown;
                return error.take().map(Err);
            }
            Backlog::Snapshot => (current.iter())
                .map(|(key, value)| Change { key: key.clone(), before: None, after: Some(value.clone()) })
                .collect(),
            Backlog::Changes { list, .. } => list,
            Backlog::Diff(seen) => {
                let change = |(key, before)| Change { after: current.get(&key).cloned(), key, before };
                let mut changes: Vec<_> = seen.into_iter().map(change).collect();
                changes.sort_by_key(|change| change.after.is_some());
                changes
            }
        };
        let announces = mem::take(announce);
        if announces || !changes.is_empty() { Some(Ok(Batch { changes, announces })) } else { error.take().map(Err) }
    }

    fn record(&self, state: &mut State, key: Blob, after: Option<Blob>) {
        let before = match &after {
            Some(value) => state.current.insert(key.clone(), value.clone()),
            None => state.current.remove(&key),
        };
        if before == after {
            return;
        }
        let change = Change { key, before, after };
        match &mut state.backlog {
            Backlog::Unknown | Backlog::Snapshot => {}
            Backlog::Diff(seen) => fold(seen, change),
            Backlog::Changes { list, bytes } => {
                *bytes += weight(&change.key, change.after.as_deref().or(change.before.as_deref()));
                list.push(change);
                if *bytes > self.max_backlog {
                    let mut seen = BTreeMap::new();
                    list.drain(..).for_each(|change| fold(&mut seen, change));
                    state.backlog = Backlog::Diff(seen);
                    self.overflows.inc();
                }
            }
        }
    }
}

fn fold(seen: &mut BTreeMap<Blob, Option<Blob>>, change: Change) {
    match seen.entry(change.key) {
        Slot::Vacant(slot) => _ = slot.insert(change.before),
        Slot::Occupied(slot) if *slot.get() == change.after => _ = slot.remove(),
        Slot::Occupied(_) => {}
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn blob(n: u32) -> Blob {
        n.to_string().as_bytes().into()
    }

    #[test]
    fn a_reader_converges_and_sees_only_real_changes() {
        for seed in 0..200 {
            let mut random = fastrand::Rng::with_seed(seed);
            let feed = Feed::new(random.u64(1..2000), &Metrics::default());
            let (mut store, mut reader, mut connected) = (Listing::new(), Listing::new(), false);
            for _ in 0..300 {
                let (key, value) = (blob(random.u32(..8)), random.bool().then(|| blob(random.u32(..3))));
                match &value {
                    Some(value) => store.insert(key.clone(), value.clone()),
                    None => store.remove(&key),
                };
                match random.u32(..10) {
                    0 => connected = false,
                    1 | 2 => {
                        feed.replace(store.clone());
                        connected = true;
                    }
                    _ if connected => feed.apply([(key, value)]),
                    _ => {}
                }
                if random.u32(..15) == 0 {
                    for change in feed.take().map_or(Vec::new(), |batch| batch.unwrap().changes) {
                        assert_ne!(change.before, change.after);
                        let held = match change.after {
                            Some(value) => reader.insert(change.key, value),
                            None => reader.remove(&change.key),
                        };
                        assert_eq!(held, change.before, "seed {seed}");
                    }
                    assert!(!connected || reader == store, "seed {seed}");
                }
            }
        }
    }

    #[test]
    fn churn_does_not_grow_an_unread_backlog() {
        let feed = Feed::new(1000, &Metrics::default());
        feed.replace(Listing::new());
        assert!(feed.take().is_some());
        for n in 0..10_000 {
            feed.apply([(blob(n), Some(blob(n))), (blob(n), None)]);
        }
        assert!(matches!(&feed.state.lock().backlog, Backlog::Diff(seen) if seen.is_empty()));
    }
}
