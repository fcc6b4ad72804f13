//! `write=behind`: the chunks that the first tier has and the stores behind it do not have yet.
//!
//! A cache pins them, so that they outlive this handle. In any other tier one can be evicted, and then a flush says so.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::{Instant, timeout, timeout_at};

use super::tier::Tier;
use super::upload::may_pass;
use crate::chunks::{Item, Pin};
use crate::runtime::metrics::{Counter, Gauge};
use crate::runtime::units::KIB;
use crate::runtime::{Backoff, Condvar, Entry, Error, Job, Output, Result, Scope, threads};

/// What a smaller chunk counts as, which bounds the number of keys.
const LEAST_WEIGHT: u64 = 16 * KIB;
const MOST_LOSSES_KEPT: usize = 1000;
const RETRIES: Backoff = Backoff::new(Duration::from_millis(50), Duration::from_secs(2));
/// Each waiting key adds this to every pause, which bounds the rate of retries in an outage.
const PAUSE_PER_KEY: Duration = Duration::from_micros(200);
const DRAIN_LIMIT: Duration = Duration::from_secs(5);

/// A put that has completed.
struct Put {
    /// Its data is the chunk's size.
    item: Item<u64>,
    request: u64,
    pin: Option<Arc<Pin>>,
    /// It was put on another handle.
    is_adopted: bool,
    /// A later change has reached every store, and it waits only to be unpinned.
    is_superseded: bool,
}

#[derive(Default)]
struct KeyState {
    /// The numbers of its puts, oldest first. One upload serves them all.
    puts: Vec<u64>,
    /// Its place in the queue.
    due: Option<(Instant, u64)>,
    is_uploading: bool,
    /// Set once its newest put has failed to be uploaded.
    retries: Option<Backoff>,
    /// Changes that go straight to the stores behind. No upload starts meanwhile, since it could undo them.
    holds: usize,
}

#[derive(Default)]
struct State {
    /// Numbered from 1.
    puts: BTreeMap<u64, Put>,
    last_put: u64,
    last_adopted: u64,
    keys: HashMap<String, KeyState>,
    /// The keys that may be uploaded, by when and by their oldest put.
    queue: BTreeMap<(Instant, u64), String>,
    /// Of `puts`, and of those that are on their way into the tier.
    weight: u64,
    losses: VecDeque<(u64, String, Error)>,
    /// The latest of the puts that no longer fit in `losses`.
    last_unnamed_loss: u64,
    /// A flush has reported on every put up to this one.
    flushed: u64,
}

pub struct Backlog {
    scope: Arc<Scope>,
    front: Arc<Tier>,
    /// Otherwise it has only what it adopts.
    pub is_behind: bool,
    pub limit: u64,
    adopts: AtomicBool,
    /// So that a flush waits for an adoption that is under way.
    adopting: tokio::sync::Mutex<()>,
    state: Mutex<State>,
    has_work: Notify,
    /// An upload has ended, puts have been dropped, or there is a first one.
    progress: Notify,
    /// The same, for a close.
    draining: Condvar,
    bytes: Gauge,
    chunks: Gauge,
    lost: Counter,
}

/// Room in the backlog, for a put that is on its way into the tier.
pub struct Room(Arc<Backlog>, u64);

/// One attempt at uploading a key.
pub struct Turn {
    /// Of its newest put.
    pub item: Item<u64>,
    pub request: u64,
    number: u64,
    /// Of all its puts, each with whether it is superseded.
    pub pins: Vec<(Arc<Pin>, bool)>,
    pub is_adopted: bool,
    pub is_first: bool,
}

/// Keeps uploads away from some keys.
pub struct Hold {
    backlog: Arc<Backlog>,
    keys: Vec<String>,
    /// The puts up to this one came before the change that holds it.
    last_put: u64,
}

/// The puts that one flush answers for, besides those that it adopts.
pub struct Flush {
    backlog: Arc<Backlog>,
    after: u64,
    last: u64,
}

impl Backlog {
    pub fn new(scope: &Arc<Scope>, front: &Arc<Tier>, is_behind: bool, limit: u64) -> Arc<Self> {
        let (scope, front, (adopting, state, has_work, progress)) = (scope.clone(), front.clone(), Default::default());
        let metrics = &scope.runtime().metrics;
        let bytes = metrics.gauge(
            "ferry_kv_backlog_bytes",
            "Bytes of completed puts that have not reached the last store.",
            &[],
        );
        let chunks =
            metrics.gauge("ferry_kv_backlog_chunks", "Completed puts that have not reached the last store.", &[]);
        let lost =
            metrics.counter("ferry_kv_backlog_lost_total", "Completed puts that will never reach the last store.", &[]);
        let (adopts, draining) = (true.into(), Condvar::new());
        Arc::new(Self {
            scope,
            front,
            is_behind,
            limit,
            adopts,
            adopting,
            state,
            has_work,
            progress,
            draining,
            bytes,
            chunks,
            lost,
        })
    }

    pub fn has(&self, key: &str) -> bool {
        let State { puts, keys, .. } = &*self.state.lock();
        keys.get(key).and_then(|key| key.puts.last()).is_some_and(|newest| !puts[newest].is_superseded)
    }

    /// What the first tier calls the chunks.
    pub fn names(&self) -> Vec<String> {
        self.state.lock().puts.values().map(|put| self.front.name_of(&put.item.key)).collect()
    }

    pub fn room_for(self: &Arc<Self>, size: u64) -> Option<Room> {
        let (mut state, weight) = (self.state.lock(), size.max(LEAST_WEIGHT));
        (self.is_behind && state.weight + weight <= self.limit).then(|| {
            state.weight += weight;
            Room(self.clone(), weight)
        })
    }

    /// Waits for the uploads of these keys that are under way.
    pub async fn hold(self: &Arc<Self>, keys: Vec<String>) -> Hold {
        let hold = {
            let mut state = self.state.lock();
            for key in &keys {
                state.keys.entry(key.clone()).or_default().holds += 1;
                self.schedule(&mut state, key);
            }
            Hold { backlog: self.clone(), keys, last_put: state.last_put }
        };
        self.wait_until(|state| hold.keys.iter().all(|key| !state.keys[key].is_uploading)).await;
        hold
    }

    pub fn flush(self: &Arc<Self>) -> Flush {
        let state = self.state.lock();
        Flush { backlog: self.clone(), after: state.flushed, last: state.last_put }
    }

    async fn wait_until(&self, is_true: impl Fn(&State) -> bool) {
        loop {
            let progress = self.progress.notified();
            if is_true(&self.state.lock()) {
                return;
            }
            progress.await;
        }
    }

    pub async fn until_not_empty(&self) {
        self.wait_until(|state| !state.puts.is_empty()).await;
    }

    /// Takes over the chunks for this handle's last store that others have left pinned in the first tier.
    pub async fn adopt(&self) -> Result<()> {
        let Some(cache) = self.front.store.clone().as_cache().filter(|_| self.adopts.load(Relaxed)) else {
            return Ok(());
        };
        let _alone = self.adopting.lock().await;
        for (key, pin) in cache.adopt(&self.front.name_of("")).await? {
            let item = Item { index: 0, key, data: pin.size() };
            self.state.lock().weight += item.data.max(LEAST_WEIGHT);
            self.add(Put { item, request: 0, pin: Some(pin.into()), is_adopted: true, is_superseded: false });
        }
        Ok(())
    }

    pub fn stop_adopting(&self, cause: &Error) {
        if self.adopts.swap(false, Relaxed) {
            log::warn!("the chunks that await upload in tier {} are left to another handle: {cause}", self.front.name);
        }
    }

    fn add(&self, put: Put) {
        self.bytes.add(put.item.data as i64);
        self.chunks.inc();
        let (state, key) = (&mut *self.state.lock(), put.item.key.clone());
        state.last_put += 1;
        if put.is_adopted {
            state.last_adopted = state.last_put;
        }
        let own = state.keys.entry(key.clone()).or_default();
        own.puts.push(state.last_put);
        own.retries = None;
        state.puts.insert(state.last_put, put);
        self.schedule(state, &key);
        if state.puts.len() == 1 {
            self.progress.notify_waiters();
        }
    }

    /// Puts a key in the queue or takes it out, as its state now demands, and forgets one that has nothing left.
    fn schedule(&self, State { keys, queue, .. }: &mut State, key: &str) {
        let crowd = PAUSE_PER_KEY * keys.len() as u32;
        let Some(own) = keys.get_mut(key) else { return };
        own.due.take().inspect(|due| _ = queue.remove(due));
        match own.puts.first() {
            _ if own.is_uploading || own.holds > 0 => {}
            None => _ = keys.remove(key),
            Some(oldest) => {
                let pause = own.retries.as_mut().map_or(Duration::ZERO, |retries| retries.next_jittered() + crowd);
                queue.insert(*own.due.insert((Instant::now() + pause, *oldest)), key.to_owned());
                self.has_work.notify_one();
            }
        }
    }

    /// It has one caller at a time.
    pub async fn next_turn(&self) -> Turn {
        loop {
            let due = {
                let State { puts, keys, queue, .. } = &mut *self.state.lock();
                if let Some(first) = queue.first_entry().filter(|first| first.key().0 <= Instant::now()) {
                    let own = keys.get_mut(&first.remove()).expect("a key in the queue has a state");
                    (own.due, own.is_uploading) = (None, true);
                    let (number, all) = (own.puts[own.puts.len() - 1], own.puts.iter().map(|number| &puts[number]));
                    let pins = all.clone().filter_map(|put| Some((put.pin.clone()?, put.is_superseded))).collect();
                    let (Put { item, request, .. }, is_adopted) =
                        (&puts[&number], all.clone().all(|put| put.is_adopted));
                    let is_first = own.retries.is_none();
                    return Turn { item: item.clone(), request: *request, number, pins, is_adopted, is_first };
                }
                queue.first_key_value().map(|((due, _), _)| *due)
            };
            match due {
                Some(due) => _ = timeout_at(due, self.has_work.notified()).await,
                None => self.has_work.notified().await,
            }
        }
    }

    pub fn end_turn(&self, Turn { item, number, pins, .. }: Turn, result: Result<()>) {
        drop(pins);
        let is_to_retry = result.as_ref().is_err_and(may_pass);
        let end = |own: &mut KeyState| {
            own.is_uploading = false;
            if is_to_retry && own.puts.last() == Some(&number) {
                own.retries.get_or_insert(RETRIES);
            }
        };
        self.update(&item.key, end, if is_to_retry { 0 } else { number }, result.as_ref().err());
    }

    /// Changes a key's state, and takes its puts up to number `last` out of the backlog: as lost, if there is an `error`.
    fn update(&self, key: &str, change: impl FnOnce(&mut KeyState), last: u64, error: Option<&Error>) {
        let mut guard = self.state.lock();
        let State { puts, keys, weight, losses, last_unnamed_loss, .. } = &mut *guard;
        let Some(state) = keys.get_mut(key) else { return };
        change(state);
        // A newer put has replaced the chunk, and its upload will stand for these too.
        let is_replaced = error.is_some() && state.puts.last().is_some_and(|newest| *newest > last);
        let ended: Vec<_> = state.puts.extract_if(.., |number| *number <= last && !is_replaced).collect();
        let ended: Vec<_> = ended.iter().filter_map(|number| puts.remove_entry(number)).collect();
        for (number, put) in &ended {
            *weight -= put.item.data.max(LEAST_WEIGHT);
            self.bytes.sub(put.item.data as i64);
            self.chunks.dec();
            self.lost.inc_by(error.is_some().into());
            losses.extend(error.map(|error| (*number, put.item.key.clone(), error.clone())));
        }
        for (number, ..) in losses.drain(..losses.len().saturating_sub(MOST_LOSSES_KEPT)) {
            *last_unnamed_loss = number.max(*last_unnamed_loss);
        }
        self.schedule(&mut guard, key);
        drop(guard);
        self.progress.notify_waiters();
        self.draining.notify_all();
        if let Some(error) = error.filter(|_| !ended.is_empty()) {
            self.front.warn(&error.clone().context("a put that was written behind is lost"));
        }
    }

    /// Before a close, gives each key one more turn, and blocks until they have had it or the time is up.
    pub fn drain(&self) {
        if threads::must_not_wait_for_close() || self.scope.is_closed() {
            return;
        }
        let mut state = self.state.lock();
        let resting = state.keys.iter_mut().filter_map(|(key, own)| own.retries.take().map(|_| key.clone()));
        resting.collect::<Vec<_>>().iter().for_each(|key| self.schedule(&mut state, key));
        let is_untried = |own: &KeyState| !own.puts.is_empty() && own.retries.is_none();
        self.draining.wait_while_for(&mut state, |state| state.keys.values().any(is_untried), DRAIN_LIMIT);
    }

    /// After a close, reports what is left, and lets other handles adopt it.
    pub fn leave(&self) {
        let State { puts, .. } = std::mem::take(&mut *self.state.lock());
        self.bytes.sub(puts.values().map(|put| put.item.data as i64).sum());
        self.chunks.sub(puts.len() as i64);
        let (store, count) = (self.scope.name(), puts.values().filter(|put| !put.is_superseded).count());
        if count > 0 && self.front.medium.is_cache() {
            log::warn!(
                "{store} was closed before {count} puts had reached it; they wait in tier {} for the next handle",
                self.front.name
            );
        } else if count > 0 {
            self.lost.inc_by(count as u64);
            log::warn!("{store} was closed before {count} puts had reached it, and they are lost; flush first");
        }
    }
}

impl Drop for Backlog {
    fn drop(&mut self) {
        self.leave();
    }
}

impl Room {
    /// The tier has the chunk now.
    pub fn fill(mut self, item: Item<u64>, request: u64, pin: Option<Arc<Pin>>) {
        self.1 = 0;
        self.0.add(Put { item, request, pin, is_adopted: false, is_superseded: false });
    }
}

impl Drop for Room {
    fn drop(&mut self) {
        self.0.state.lock().weight -= self.1;
    }
}

impl Hold {
    /// The change has reached every store, so the puts before it need not.
    pub fn supersede(&self, key: &str) {
        if !self.backlog.front.medium.is_cache() {
            return self.backlog.update(key, |_| {}, self.last_put, None);
        }
        let State { puts, keys, .. } = &mut *self.backlog.state.lock();
        let own = keys.get_mut(key).expect("it is held");
        own.retries = None;
        for number in own.puts.iter().filter(|number| **number <= self.last_put) {
            puts.entry(*number).and_modify(|put| put.is_superseded = true);
        }
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        self.keys.iter().for_each(|key| self.backlog.update(key, |state| state.holds -= 1, 0, None));
    }
}

impl Flush {
    pub async fn wait(self, job: &Job) -> Result<()> {
        let Self { backlog, after, last } = self;
        // A first tier that is in trouble has nothing to give.
        let _ = timeout(backlog.front.timeout, backlog.adopt()).await;
        let last = last.max(backlog.state.lock().last_adopted);
        backlog.wait_until(|state| state.puts.first_key_value().is_none_or(|(oldest, _)| *oldest > last)).await;
        let mut state = backlog.state.lock();
        state.flushed = state.flushed.max(last);
        let lost: Vec<_> = state.losses.iter().filter(|(number, ..)| (after + 1..=last).contains(number)).collect();
        let has_more = state.last_unnamed_loss > after;
        let Some((_, key, error)) = lost.first().copied().or(state.losses.front().filter(|_| has_more)) else {
            return Ok(());
        };
        let names = lost.iter().map(|(_, key, _)| Entry { name: key.clone().into(), ..Entry::default() });
        job.set_output(Output::default().with_entries(names.collect()));
        let count = format!("{}{}", if has_more { "over " } else { "" }, lost.len());
        Err(error.clone().context(format_args!("{count} puts did not reach {}, such as {key}", backlog.scope.name())))
    }
}
