//! Follows a cache's ring of removals, to say which of a set of keys may have left it.

use std::collections::BTreeSet;
use std::ops::Bound::{Excluded, Unbounded};
use std::sync::Arc;

use super::Cache;
use super::file::CacheFile;
use super::format::REMOVAL_WORDS;
use super::index::KeyHash;
use crate::runtime::Result;

/// The ring misses an expiry, damage, and a removal whose process died. So each call also suspects this many keys, in turn.
const SUSPECTS_IN_TURN: usize = 64;

/// The fingerprint of a key's name in the cache, and the key.
type Watched = (u32, Arc<str>);

#[derive(Clone, Copy, PartialEq)]
struct Position {
    /// The handle's owner number, which is new in each file.
    file: u64,
    next: u64,
    /// Removal `next` had been counted but not written.
    is_waiting: bool,
}

/// What a cache has removed since a position in its ring.
pub struct Removals {
    end: Position,
    /// `None` if some are not known.
    fingerprints: Option<Vec<u32>>,
}

#[derive(Default)]
pub struct Watchlist {
    keys: BTreeSet<Watched>,
    /// `None` while the cache cannot be read.
    position: Option<Position>,
    last_in_turn: Option<Watched>,
}

fn watched(name: &str, key: &Arc<str>) -> Watched {
    (KeyHash::of(name.as_bytes()).fingerprint(), key.clone())
}

impl Watchlist {
    /// `name` is what the cache calls the key.
    pub fn insert(&mut self, name: &str, key: &Arc<str>) {
        self.keys.insert(watched(name, key));
    }

    pub fn remove(&mut self, name: &str, key: &Arc<str>) {
        self.keys.remove(&watched(name, key));
    }

    /// Moves on past `removals`, which is `None` if the cache could not be read.
    pub fn suspects(&mut self, removals: Option<Removals>) -> Vec<Arc<str>> {
        let before = std::mem::replace(&mut self.position, removals.as_ref().map(|removals| removals.end));
        let nothing_new = before.is_none().then(Vec::new);
        let Some(fingerprints) = removals.map_or(nothing_new, |removals| removals.fingerprints) else {
            return self.keys.iter().map(|(_, key)| key.clone()).collect();
        };
        let from = self.last_in_turn.take().map_or(Unbounded, Excluded);
        let in_turn: Vec<_> = self.keys.range((from, Unbounded)).take(SUSPECTS_IN_TURN).collect();
        self.last_in_turn = in_turn.get(SUSPECTS_IN_TURN - 1).map(|last| (*last).clone());
        let named =
            |fingerprint| self.keys.range((fingerprint, Arc::default())..).take_while(move |key| key.0 == fingerprint);
        fingerprints.into_iter().flat_map(named).chain(in_turn).map(|(_, key)| key.clone()).collect()
    }
}

fn read_ring(file: &CacheFile, from: Option<Position>) -> Removals {
    let count = file.removal_count();
    let end = Position { file: file.owner, next: count, is_waiting: false };
    let Some(from) = from.filter(|from| from.file == end.file && from.next <= count) else {
        return Removals { end, fingerprints: None };
    };
    let found: Vec<_> = (from.next..count).map_while(|number| file.removal(number)).collect();
    let next = from.next + found.len() as u64;
    let reached = Position { next, is_waiting: next < count, ..end };
    // Short of an overflow, a missing word may be on its way, and gets one more call.
    match count - next > REMOVAL_WORDS as u64 || (reached.is_waiting && reached == from) {
        true => Removals { end, fingerprints: None },
        false => Removals { end: reached, fingerprints: Some(found) },
    }
}

impl Cache {
    pub async fn removals(&self, list: &Watchlist) -> Result<Removals> {
        let from = list.position;
        self.file().await?.read_index(move |file| read_ring(file, from)).await
    }

    /// It counts as no use.
    pub async fn has(&self, names: Vec<String>) -> Result<Vec<bool>> {
        let ttl = self.ttl;
        let find = move |file: &Arc<CacheFile>| {
            names.iter().map(|name| file.find(KeyHash::of(name.as_bytes()), ttl).is_some()).collect()
        };
        self.file().await?.read_index(find).await
    }
}
