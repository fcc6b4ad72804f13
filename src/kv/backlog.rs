//! `write=behind`: the chunks that the first tier has and the stores behind it do not have yet.
//!
//! The backlog holds only keys. An upload reads its chunk back from the tier, verified, so one that has been evicted or
//! damaged meanwhile is lost, and a flush says so. Lookups keep the waiting chunks from being evicted: unlike a pin, they
//! work on any kind of tier, and end with the process.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::StreamExt;
use parking_lot::Mutex;
use tokio::sync::{Notify, Semaphore};
use tokio::time::{Instant, sleep, timeout};

use super::destinations::Allocated;
use super::meter::Access;
use super::stack::Stack;
use super::tier::Tier;
use super::write::{Change, EVERY_LEVEL, Write};
use crate::chunks::{Batch, ChunkStore, Destination, Item, PutMode};
use crate::runtime::codes::FERRY_PRIORITY_PUT;
use crate::runtime::metrics::{Counter, Gauge};
use crate::runtime::units::KIB;
use crate::runtime::{Backoff, Entry, Error, Job, Output, Result, Scope, Status};

const UPLOADERS: usize = 32;
/// What a smaller chunk counts as, which bounds the number of keys.
const LEAST_WEIGHT: u64 = 16 * KIB;
const REFRESH_INTERVAL: Duration = Duration::from_millis(200);
const MOST_LOSSES_KEPT: usize = 1000;

/// A put that has completed.
#[derive(Clone)]
struct Put {
    /// Its data is the chunk's size.
    item: Item<u64>,
    request: u64,
}

#[derive(Default)]
struct KeyState {
    /// The numbers of its puts, oldest first. One upload serves them all.
    puts: Vec<u64>,
    is_uploading: bool,
    /// Changes that go straight to the stores behind. No upload starts meanwhile, since it could undo them.
    holds: usize,
}

#[derive(Default)]
struct State {
    /// Numbered from 1.
    puts: BTreeMap<u64, Put>,
    last_put: u64,
    keys: HashMap<String, KeyState>,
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
    limit: u64,
    /// In KiB. Uploads take at most half of the runtime's memory budget, which leaves some for fills.
    memory_share: Semaphore,
    state: Mutex<State>,
    has_work: Notify,
    /// An upload has ended, puts have been dropped, or there is a first one.
    progress: Notify,
    bytes: Gauge,
    chunks: Gauge,
    lost: Counter,
}

/// Room in the backlog, for a put that is on its way into the tier.
pub struct Room(Arc<Backlog>, u64);

/// Keeps uploads away from some keys.
pub struct Hold {
    backlog: Arc<Backlog>,
    keys: Vec<String>,
    /// The puts up to this one came before the change that holds it.
    last_put: u64,
}

/// The puts that one flush answers for.
pub struct Flush {
    backlog: Arc<Backlog>,
    after: u64,
    last: u64,
}

impl Backlog {
    pub fn new(scope: &Arc<Scope>, front: &Arc<Tier>, limit: u64) -> Arc<Self> {
        let (scope, front, (state, has_work, progress)) = (scope.clone(), front.clone(), Default::default());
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
        let memory_share = Semaphore::new(memory_share(&scope) as usize);
        Arc::new(Self { scope, front, limit, memory_share, state, has_work, progress, bytes, chunks, lost })
    }

    pub fn start(self: &Arc<Self>, stack: &Arc<Stack>) -> Result<()> {
        (0..UPLOADERS).try_for_each(|_| self.scope.spawn(self.clone().upload_all(stack.clone())))?;
        self.scope.spawn(self.clone().keep_young(stack.clone()))
    }

    pub fn has(&self, key: &str) -> bool {
        self.state.lock().keys.get(key).is_some_and(|state| !state.puts.is_empty())
    }

    pub fn room_for(self: &Arc<Self>, size: u64) -> Option<Room> {
        let (mut state, weight) = (self.state.lock(), size.max(LEAST_WEIGHT));
        (state.weight + weight <= self.limit).then(|| {
            state.weight += weight;
            Room(self.clone(), weight)
        })
    }

    /// Waits for the uploads of these keys that are under way.
    pub async fn hold(self: &Arc<Self>, keys: Vec<String>) -> Hold {
        let hold = {
            let mut state = self.state.lock();
            keys.iter().for_each(|key| state.keys.entry(key.clone()).or_default().holds += 1);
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

    async fn keep_young(self: Arc<Self>, stack: Arc<Stack>) {
        let mut pause = REFRESH_INTERVAL;
        loop {
            self.wait_until(|state| !state.puts.is_empty()).await;
            sleep(pause).await;
            let Ok(guard) = self.scope.enter() else { return };
            let (began, job) = (Instant::now(), Job::background(guard, FERRY_PRIORITY_PUT));
            let names = self.state.lock().puts.values().map(|put| self.front.name_of(&put.item.key)).collect();
            self.front.touch(names, stack.next_request(), &job).await;
            pause = REFRESH_INTERVAL.max(20 * began.elapsed().min(REFRESH_INTERVAL));
        }
    }

    async fn upload_all(self: Arc<Self>, stack: Arc<Stack>) {
        let mut backoff = Backoff::new(Duration::from_millis(50), Duration::from_secs(2));
        loop {
            let Some((number, put)) = self.take_next() else {
                self.has_work.notified().await;
                continue;
            };
            let limit = self.scope.default_timeout().unwrap_or(Duration::MAX);
            let result = timeout(limit, self.upload(&stack, &put))
                .await
                .unwrap_or_else(|_| Err(Status::Timeout.error("its upload timed out")));
            let may_pass = |error: &&Error| {
                matches!(error.status, Status::Unavailable | Status::Timeout | Status::Busy | Status::Closed)
            };
            let trouble = result.as_ref().err().filter(may_pass).inspect(|error| self.scope.note_trouble(error));
            self.update(
                &put.item.key,
                |key| key.is_uploading = false,
                trouble.map_or(number, |_| 0),
                result.as_ref().err(),
            );
            if trouble.is_some() { sleep(backoff.next_jittered()).await } else { backoff.reset() }
        }
    }

    /// The newest put of the key that has waited longest.
    fn take_next(&self) -> Option<(u64, Put)> {
        let State { puts, keys, .. } = &mut *self.state.lock();
        let is_free = |put: &&Put| keys.get(&put.item.key).is_some_and(|key| !key.is_uploading && key.holds == 0);
        let key = keys.get_mut(&puts.values().find(is_free)?.item.key)?;
        key.is_uploading = true;
        self.has_work.notify_one();
        key.puts.last().map(|newest| (*newest, puts[newest].clone()))
    }

    async fn upload(&self, stack: &Stack, Put { item: Item { index, key, data: size }, request }: &Put) -> Result<()> {
        let (Self { scope, front, .. }, staged) = (self, Allocated::new(*size));
        let _share = self.memory_share.acquire_many(size.div_ceil(KIB).min(memory_share(scope)) as u32).await;
        let _memory = scope.runtime().memory.acquire(FERRY_PRIORITY_PUT, *size).await;
        let (request, job) = (*request, Job::background(scope.enter()?, FERRY_PRIORITY_PUT));
        let items = vec![Item { index: *index, key: front.name_of(key), data: staged.clone() as Arc<dyn Destination> }];
        let read = front.call(Access::Get, Batch { items, request, job: job.clone() }, ChunkStore::get).next().await;
        let record = read
            .expect("each item has an answer")
            .1
            .map_err(|error| error.context("the first tier no longer has it"))?;
        let change = Change { request, job, put: Some(PutMode { layering: record.layering(), ..PutMode::default() }) };
        let (mut write, mut result) =
            (Write::new(*index, key.clone(), Some(Arc::new(Bytes::from(staged.take())))), Ok(0));
        write.levels = EVERY_LEVEL << 1;
        stack.write_through(&change, vec![write], true, |write| result = write.result).await;
        result.map(drop)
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
        for (number, put) in ended.iter().filter_map(|number| puts.remove_entry(number)) {
            *weight -= put.item.data.max(LEAST_WEIGHT);
            self.bytes.sub(put.item.data as i64);
            self.chunks.dec();
            losses.extend(error.map(|error| (number, put.item.key, error.clone())));
        }
        for (number, ..) in losses.drain(..losses.len().saturating_sub(MOST_LOSSES_KEPT)) {
            *last_unnamed_loss = number.max(*last_unnamed_loss);
        }
        if !state.puts.is_empty() {
            self.has_work.notify_one();
        } else if !state.is_uploading && state.holds == 0 {
            keys.remove(key);
        }
        drop(guard);
        self.progress.notify_waiters();
        if let Some(error) = error.filter(|_| !ended.is_empty()) {
            self.lost.inc_by(ended.len() as u64);
            self.front.warn(&error.clone().context("a put that was written behind is lost"));
        }
    }
}

fn memory_share(scope: &Scope) -> u64 {
    scope.runtime().memory.capacity() / 2 / KIB
}

impl Drop for Backlog {
    fn drop(&mut self) {
        let puts = &self.state.get_mut().puts;
        self.bytes.sub(puts.values().map(|put| put.item.data as i64).sum());
        self.chunks.sub(puts.len() as i64);
        self.lost.inc_by(puts.len() as u64);
        if !puts.is_empty() {
            log::warn!("{} was closed before {} puts had reached it; flush first", self.scope.name(), puts.len());
        }
    }
}

impl Room {
    /// The tier has the chunk now.
    pub fn fill(mut self, item: Item<u64>, request: u64) {
        let (backlog, _) = (&self.0, std::mem::take(&mut self.1));
        backlog.bytes.add(item.data as i64);
        backlog.chunks.inc();
        let State { puts, last_put, keys, .. } = &mut *backlog.state.lock();
        *last_put += 1;
        keys.entry(item.key.clone()).or_default().puts.push(*last_put);
        puts.insert(*last_put, Put { item, request });
        backlog.has_work.notify_one();
        if puts.len() == 1 {
            backlog.progress.notify_waiters();
        }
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
        self.backlog.update(key, |_| {}, self.last_put, None);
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
