//! A get or a lookup, from the nearest tier to the last store. It is the only owner of prefix order.
//!
//! Each item waits at a level, is sent to that tier with the others there, and on a miss waits at the next. So a
//! cache's hits are copied while its misses are fetched. With `FERRY_FLAG_PREFIX` the first failure ends the request,
//! and the first item that the caches lack goes on alone, as the *probe*: a prompt that is nowhere costs each server
//! one request.

use std::future::poll_fn;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use futures_util::future::BoxFuture;
use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, StreamExt};
use tokio::sync::oneshot;
use tokio::time::{Instant, Sleep, sleep, timeout};

use super::KeyList;
use super::claim::MOST_WAITS;
use super::destinations::Discard;
use super::fill::Tee;
use super::meter::Access;
use super::stack::Stack;
use super::tier::Call;
use crate::chunks::{Batch, ChunkStore, Destination, Item, Lookup, Medium, Reader, Record, Verdict};
use crate::runtime::codes::{FERRY_FLAG_LOCAL, FERRY_FLAG_PREFETCH, FERRY_FLAG_PREFIX, FERRY_PRIORITY_GET};
use crate::runtime::{Job, Result, Status};

/// A lookup of more keys has a probe even in a cache.
const LONG_LOOKUP: usize = 256;

/// An item of the request.
#[derive(Default)]
struct Wanted {
    /// `None` in a lookup.
    destination: Option<Arc<dyn Destination>>,
    /// While a store has the item.
    tee: Option<Arc<Tee>>,
    waits: u8,
    is_due: bool,
    /// The level that had it, and its size.
    found: Option<(usize, u64)>,
}

struct Probe {
    index: usize,
    /// The farthest that it has been sent to.
    level: usize,
    /// A get knows that the chunk is there before it has all of it.
    found: Option<oneshot::Receiver<()>>,
}

pub struct Read {
    stack: Arc<Stack>,
    job: Job,
    request: u64,
    is_local: bool,
    is_lookup: bool,
    keys: Arc<KeyList>,
    wanted: Vec<Wanted>,
    /// How many in a row, from the first, are done.
    leading: usize,
    /// For each level that may be asked, the items that are yet to be sent there.
    waiting: Vec<Vec<usize>>,
    /// Each with its level and its first item.
    calls: Vec<(usize, usize, Call)>,
    /// The items that another get is fetching. Each gives its index, and the level to look at again.
    claimed: FuturesUnordered<BoxFuture<'static, (usize, usize, Verdict)>>,
    probe: Option<Probe>,
    /// The levels before this one need no more probes.
    probed: usize,
    /// For the next look at whether this get's own fetches still move.
    watchdog: Option<Pin<Box<Sleep>>>,
}

impl Read {
    pub fn lookup(stack: Arc<Stack>, job: Job, keys: Arc<KeyList>) -> Self {
        let wanted = (0..keys.len()).map(|_| Wanted { is_due: true, ..Wanted::default() }).collect();
        Self::new(stack, job, keys, wanted, true)
    }

    /// Of the keys that have a destination, which comes with its key's index.
    pub fn get(
        stack: Arc<Stack>,
        job: Job,
        keys: Arc<KeyList>,
        destinations: impl Iterator<Item = (usize, Arc<dyn Destination>)>,
    ) -> Self {
        let mut wanted: Vec<_> = (0..keys.len()).map(|_| Wanted::default()).collect();
        destinations.for_each(|(index, own)| (wanted[index].destination, wanted[index].is_due) = (Some(own), true));
        Self::new(stack, job, keys, wanted, false)
    }

    fn new(stack: Arc<Stack>, job: Job, keys: Arc<KeyList>, wanted: Vec<Wanted>, is_lookup: bool) -> Self {
        Self {
            request: stack.next_request(),
            is_local: job.has_flag(FERRY_FLAG_LOCAL),
            leading: wanted.iter().take_while(|wanted| !wanted.is_due).count(),
            waiting: Vec::new(),
            calls: Vec::new(),
            claimed: FuturesUnordered::new(),
            probe: None,
            probed: 0,
            watchdog: None,
            stack,
            job,
            is_lookup,
            keys,
            wanted,
        }
    }

    /// For a request that has been to a store already.
    pub fn part_of(mut self, request: u64) -> Self {
        self.request = request;
        self
    }

    /// Gives each item's result to `on_result`, once, but for those past the cutoff.
    pub async fn run(mut self, mut on_result: impl FnMut(usize, Result<Record>) + Send) {
        let levels = self.stack.tiers.iter().take_while(|tier| !self.is_local || tier.medium.is_local()).count();
        let mut due = Vec::from_iter(self.leading..self.wanted.len());
        due.retain(|index| self.wanted[*index].is_due);
        self.probed = if self.job.has_flag(FERRY_FLAG_PREFIX) && due.len() > 1 { 0 } else { levels };
        self.waiting.resize(levels, Vec::new());
        match self.waiting.first_mut() {
            Some(nearest) => *nearest = due,
            None => due.into_iter().for_each(|index| self.pass_over(0, index, &mut on_result)),
        }
        // The first poll may be on the caller's thread, which goes no farther than RAM.
        let mut reach = if self.stack.tiers[0].medium == Medium::RamCache { 1 } else { usize::MAX };
        poll_fn(|cx| {
            loop {
                let answered = (0..levels.min(reach)).filter(|level| self.send(*level, &mut on_result)).count();
                if self.is_done() {
                    return Poll::Ready(());
                }
                if !self.take_news(cx, &mut on_result) && answered == 0 {
                    if std::mem::replace(&mut reach, usize::MAX) == 1 {
                        cx.waker().wake_by_ref();
                    }
                    return Poll::Pending;
                }
            }
        })
        .await;
    }

    fn is_done(&self) -> bool {
        self.leading == self.wanted.len() || self.job.is_past_cutoff(self.leading)
    }

    /// Sends the items that wait at a level, or only the probe, or none yet. True if they have their answers already.
    fn send(&mut self, level: usize, on_result: &mut impl FnMut(usize, Result<Record>)) -> bool {
        // Only a cache gives its misses together. Those of any other tier are gathered, to go on in order.
        let is_gathering =
            |(nearer, ..): &(usize, _, _)| *nearer < level && !self.stack.tiers[*nearer].medium.is_cache();
        if self.waiting[level].is_empty() || self.calls.iter().any(is_gathering) || self.is_done() {
            return false;
        }
        let tier = self.stack.tiers[level].clone();
        let is_long_lookup = self.is_lookup && level == 0 && tier.medium.is_cache() && self.wanted.len() > LONG_LOOKUP;
        let is_probed = level >= self.probed && (is_long_lookup || !tier.medium.is_cache());
        let mut indexes = std::mem::take(&mut self.waiting[level]);
        indexes.sort_unstable();
        indexes.truncate(indexes.partition_point(|index| !self.job.is_past_cutoff(*index)));
        if !tier.stale.is_empty() {
            let stale: Vec<_> = indexes.extract_if(.., |index| tier.stale.contains(&self.keys[*index])).collect();
            stale.into_iter().for_each(|index| self.pass_over(level + 1, index, on_result));
        }
        let Some(&first) = indexes.first() else { return false };
        if is_probed && self.probe.as_ref().is_some_and(|probe| probe.index < first) {
            self.waiting[level] = indexes;
            return false;
        }

        let (size, mut on_found) = (self.wanted[first].destination.as_ref().map_or(0, |it| it.likely_size()), None);
        let needs_probe = || tier.store.needs_probe(&tier.name_of(&self.keys[first]), size, indexes.len(), &self.job);
        if is_probed && (self.probe.is_some() || is_long_lookup || needs_probe()) {
            let (sender, found) = oneshot::channel();
            (on_found, self.probe) = (Some(sender), Some(Probe { index: first, level, found: Some(found) }));
            indexes.remove(0);
            self.waiting[level] = std::mem::replace(&mut indexes, vec![first]);
        }
        if let Some(reader) = self.is_lookup.then(|| tier.ram_reader(self.request, &self.job)).flatten() {
            self.look_up_now(level, &reader, &indexes, on_result);
            return true;
        }
        let (request, job, keys) = (self.request, self.job.clone(), self.keys.clone());
        let call = if self.is_lookup {
            let item = |index: usize| Item { index, key: tier.name_of(&keys[index]), data: () };
            let batch = Batch { items: indexes.into_iter().map(item).collect(), request, job };
            tier.call(Access::Exists, batch, |store, batch| store.exists(batch, Lookup::Size))
        } else {
            let item = |index: usize| Item {
                index,
                key: tier.name_of(&keys[index]),
                data: self.destination(level, index, on_found.take()),
            };
            let batch = Batch { items: indexes.into_iter().map(item).collect(), request, job };
            tier.call(Access::Get, batch, ChunkStore::get)
        };
        self.calls.push((level, first, call));
        false
    }

    fn look_up_now(
        &mut self,
        level: usize,
        reader: &Reader,
        indexes: &[usize],
        on_result: &mut impl FnMut(usize, Result<Record>),
    ) {
        let (tier, keys) = (self.stack.tiers[level].clone(), self.keys.clone());
        let began = tier.meter.as_ref().map(|meter| (meter, Instant::now()));
        let item = |place: usize| (indexes[place], &keys[indexes[place]]);
        let found = reader.look_up(&tier.namespace, indexes.len(), &item, Lookup::Size, |record| record.size);
        let mut tally = began.map(|(meter, began)| (meter.tally(Access::Exists), began.elapsed()));
        for (&index, size) in indexes.iter().zip(found) {
            if self.is_done() {
                return;
            }
            let result = size.map_or_else(|| reader.miss(&keys[index]), |size| Ok(Record::of_size(size)));
            tally.iter_mut().for_each(|(tally, took)| _ = tally.record(*took, result.as_ref().map(|it| it.size)));
            self.take_result(level, index, result, on_result);
        }
    }

    fn destination(
        &mut self,
        level: usize,
        index: usize,
        on_found: Option<oneshot::Sender<()>>,
    ) -> Arc<dyn Destination> {
        let Wanted { destination, tee, waits, .. } = &mut self.wanted[index];
        let data = if self.stack.tiers.len() == 1 { destination.take() } else { destination.clone() };
        let data = data.expect("each item of a get has one");
        if level == 0 && on_found.is_none() {
            return data;
        }
        if level > 0 && self.watchdog.is_none() {
            self.watchdog = Some(Box::pin(sleep(self.stack.tiers[0].timeout / 2)));
        }
        let new = Tee {
            stack: self.stack.clone(),
            level,
            item: Item { index, key: self.keys[index].to_owned(), data },
            request: self.request,
            job: self.job.clone(),
            // The other get may be waiting for the network.
            may_wait: *waits < MOST_WAITS && !self.is_local,
            on_found: on_found.into(),
            claims: Default::default(),
        };
        tee.insert(Arc::new(new)).clone()
    }

    /// Acts on all that has happened since the last call. False if nothing has.
    fn take_news(&mut self, cx: &mut Context<'_>, on_result: &mut impl FnMut(usize, Result<Record>)) -> bool {
        let (mut calls, mut has_news) = (std::mem::take(&mut self.calls), false);
        calls.retain_mut(|(level, first, call)| {
            while !self.is_done() && !self.job.is_past_cutoff(*first) {
                match call.poll_next_unpin(cx) {
                    Poll::Pending => return true,
                    Poll::Ready(None) => break,
                    Poll::Ready(Some((index, result))) => self.take_result(*level, index, result, on_result),
                }
                has_news = true;
            }
            has_news = true;
            false
        });
        self.calls = calls;
        while let Poll::Ready(Some((index, level, verdict))) = self.claimed.poll_next_unpin(cx) {
            let waits = &mut self.wanted[index].waits;
            *waits = if verdict == Verdict::NotShared { MOST_WAITS } else { *waits + 1 };
            self.waiting[level].push(index);
            has_news = true;
        }
        if let Some(probe) = &mut self.probe
            && let Some(Poll::Ready(found)) = probe.found.as_mut().map(|found| found.poll_unpin(cx))
        {
            probe.found = None;
            if found.is_ok() {
                (self.probed, self.probe, has_news) = (self.probed.max(probe.level + 1), None, true);
            }
        }
        if self.watchdog.as_mut().is_some_and(|watchdog| watchdog.poll_unpin(cx).is_ready()) {
            self.wanted.iter().filter_map(|wanted| wanted.tee.as_ref()).for_each(|tee| tee.check_progress());
            (self.watchdog, has_news) = (Some(Box::pin(sleep(self.stack.tiers[0].timeout / 2))), true);
        }
        has_news
    }

    #[inline]
    fn take_result(
        &mut self,
        level: usize,
        index: usize,
        result: Result<Record>,
        on_result: &mut impl FnMut(usize, Result<Record>),
    ) {
        let (tier, wanted) = (&self.stack.tiers[level], &mut self.wanted[index]);
        if let Some((level, verdict)) = wanted.tee.take().and_then(|tee| tee.end(&result)) {
            return self.claimed.push(verdict.map(move |verdict| (index, level, verdict)).boxed());
        }
        match result.as_ref().map_err(|error| error.status) {
            Ok(record) => wanted.found = Some((level, record.size)),
            // These are about the caller's request, and no other store would do better.
            Err(Status::SizeMismatch | Status::Device | Status::Cancelled) => {}
            Err(_) if tier.is_last() => {}
            Err(status) => {
                if status == Status::Corrupt {
                    tier.stale.mark(&self.keys[index]);
                }
                return self.pass_over(level + 1, index, on_result);
            }
        }
        self.finish(index, result, on_result);
    }

    /// The tiers before `level` do not have the item.
    fn pass_over(&mut self, level: usize, index: usize, on_result: &mut impl FnMut(usize, Result<Record>)) {
        match self.waiting.get_mut(level) {
            Some(waiting) => waiting.push(index),
            None => {
                let cause = format!("{}: it is not in this machine's caches", &self.keys[index]);
                self.finish(index, Err(Status::NotFound.error(cause)), on_result);
            }
        }
    }

    #[inline]
    fn finish(&mut self, index: usize, result: Result<Record>, on_result: &mut impl FnMut(usize, Result<Record>)) {
        if let Some(probe) = self.probe.take_if(|probe| probe.index == index)
            && result.is_ok()
        {
            self.probed = self.probed.max(probe.level + 1);
        }
        match result {
            Err(_) if self.job.is_past_cutoff(index) => return,
            Err(_) if self.job.has_flag(FERRY_FLAG_PREFIX) => {
                self.job.cut_off_after(index);
                // Their claims must not outlast their fetches.
                self.wanted[index..].iter_mut().for_each(|wanted| wanted.tee = None);
            }
            _ => {}
        }
        self.wanted[index].is_due = false;
        self.leading += self.wanted[self.leading..].iter().take_while(|wanted| !wanted.is_due).count();
        on_result(index, result);
    }

    /// Starts a get of the hits that the first tier lacks, which fills the tiers and delivers to nobody.
    fn prefetch(&self) {
        let far = |(index, wanted): (usize, &Wanted)| match wanted.found {
            Some((1.., size)) => Some((index, Arc::new(Discard(size)) as _)),
            _ => None,
        };
        let (stack, far) = (&self.stack, Vec::from_iter(self.wanted.iter().enumerate().filter_map(far)));
        let permit = stack.prefetches.clone().try_acquire_many_owned(far.len() as u32);
        let (1.., Ok(permit), Ok(guard)) = (far.len(), permit, stack.scope.enter()) else { return };
        // No sooner than the gets that somebody is waiting for, and no later than one that will join it.
        let mut get =
            Self::get(stack.clone(), Job::background(guard, FERRY_PRIORITY_GET), self.keys.clone(), far.into_iter());
        (get.request, get.is_local) = (self.request, self.is_local);
        let get = timeout(stack.scope.default_timeout().unwrap_or(Duration::MAX), get.run(|_, _| {}));
        let _ = stack.scope.spawn(get.map(|_| drop(permit)));
    }
}

/// Also for a request that has run out of time.
impl Drop for Read {
    fn drop(&mut self) {
        if self.job.has_flag(FERRY_FLAG_PREFETCH) {
            self.prefetch();
        }
        let hit = |(index, wanted): (usize, &Wanted)| Some((index, wanted.found?.0, &self.keys[index]));
        self.stack.hits.add(self.wanted.iter().enumerate().filter_map(hit));
    }
}
