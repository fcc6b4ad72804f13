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
use tokio::time::{Sleep, sleep, timeout};

use super::claim::MOST_WAITS;
use super::destinations::Discard;
use super::fill::Tee;
use super::meter::Access;
use super::stack::Stack;
use super::tier::Call;
use crate::chunks::{Batch, ChunkStore, Destination, Item, Lookup, Medium, Record, Verdict};
use crate::runtime::codes::{FERRY_FLAG_LOCAL, FERRY_FLAG_PREFETCH, FERRY_FLAG_PREFIX, FERRY_PRIORITY_GET};
use crate::runtime::{Job, Result, Status};

/// A lookup of more keys has a probe even in a cache.
const LONG_LOOKUP: usize = 256;

/// An item of the request.
pub struct Wanted {
    key: String,
    /// `None` in a lookup.
    destination: Option<Arc<dyn Destination>>,
    /// While a store has the item.
    tee: Option<Arc<Tee>>,
    waits: u8,
    is_done: bool,
    /// The level that had it, and its size.
    found: Option<(usize, u64)>,
}

impl Wanted {
    pub fn new(key: String, destination: Option<Arc<dyn Destination>>) -> Self {
        Self { key, destination, tee: None, waits: 0, is_done: false, found: None }
    }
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
    pub fn new(stack: Arc<Stack>, job: Job, wanted: Vec<Wanted>) -> Self {
        Self::of(stack.next_request(), job.has_flag(FERRY_FLAG_LOCAL), stack, job, wanted)
    }

    fn of(request: u64, is_local: bool, stack: Arc<Stack>, job: Job, wanted: Vec<Wanted>) -> Self {
        let levels = stack.tiers.iter().take_while(|tier| !is_local || tier.medium.is_local()).count();
        Self {
            is_lookup: wanted.iter().all(|wanted| wanted.destination.is_none()),
            probed: if job.has_flag(FERRY_FLAG_PREFIX) && wanted.len() > 1 { 0 } else { levels },
            leading: wanted.iter().take_while(|wanted| wanted.is_done).count(),
            waiting: vec![Vec::new(); levels],
            calls: Vec::new(),
            claimed: FuturesUnordered::new(),
            probe: None,
            watchdog: None,
            stack,
            job,
            request,
            is_local,
            wanted,
        }
    }

    /// Gives each item's result to `on_result`, once, but for those past the cutoff.
    pub async fn run(mut self, mut on_result: impl FnMut(usize, Result<Record>) + Send) {
        let due: Vec<_> = (0..self.wanted.len()).filter(|index| !self.wanted[*index].is_done).collect();
        match self.waiting.first_mut() {
            Some(nearest) => *nearest = due,
            None => due.into_iter().for_each(|index| self.pass_over(0, index, &mut on_result)),
        }
        // The first poll may be on the caller's thread, which goes no farther than RAM.
        let mut reach = if self.stack.tiers[0].medium == Medium::RamCache { 1 } else { usize::MAX };
        poll_fn(|cx| {
            loop {
                (0..self.waiting.len().min(reach)).for_each(|level| self.send(level, &mut on_result));
                if self.is_done() {
                    return Poll::Ready(());
                }
                if !self.take_news(cx, &mut on_result) {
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

    /// Sends the items that wait at a level, or only the probe, or none yet.
    fn send(&mut self, level: usize, on_result: &mut impl FnMut(usize, Result<Record>)) {
        // Only a cache gives its misses together. Those of any other tier are gathered, to go on in order.
        let is_gathering =
            |(nearer, ..): &(usize, _, _)| *nearer < level && !self.stack.tiers[*nearer].medium.is_cache();
        if self.waiting[level].is_empty() || self.calls.iter().any(is_gathering) {
            return;
        }
        let (tier, mut indexes) = (self.stack.tiers[level].clone(), std::mem::take(&mut self.waiting[level]));
        indexes.retain(|index| !self.job.is_past_cutoff(*index));
        indexes.sort_unstable();
        let stale: Vec<_> = indexes.extract_if(.., |index| tier.stale.contains(&self.wanted[*index].key)).collect();
        stale.into_iter().for_each(|index| self.pass_over(level + 1, index, on_result));
        let Some(&first) = indexes.first() else { return };

        let (Wanted { key, destination, .. }, mut on_found) = (&self.wanted[first], None);
        let size = destination.as_ref().map_or(0, |destination| destination.likely_size());
        let is_long_lookup = self.is_lookup && level == 0 && tier.medium.is_cache() && self.wanted.len() > LONG_LOOKUP;
        if level >= self.probed && (is_long_lookup || !tier.medium.is_cache()) {
            if self.probe.as_ref().is_some_and(|probe| probe.index < first) {
                self.waiting[level] = indexes;
                return;
            }
            if self.probe.is_some()
                || is_long_lookup
                || tier.store.needs_probe(&tier.name_of(key), size, indexes.len(), &self.job)
            {
                let (sender, found) = oneshot::channel();
                (on_found, self.probe) = (Some(sender), Some(Probe { index: first, level, found: Some(found) }));
                self.waiting[level] = indexes.split_off(1);
            }
        }
        let (request, job) = (self.request, self.job.clone());
        let call = if self.is_lookup {
            let item = |index: usize| Item { index, key: tier.take_name(&mut self.wanted[index].key), data: () };
            let batch = Batch { items: indexes.into_iter().map(item).collect(), request, job };
            tier.call(Access::Exists, batch, |store, batch| store.exists(batch, Lookup::Size))
        } else {
            let item = |index: usize| {
                let data = self.destination(level, index, on_found.take());
                Item { index, key: tier.take_name(&mut self.wanted[index].key), data }
            };
            tier.call(
                Access::Get,
                Batch { items: indexes.into_iter().map(item).collect(), request, job },
                ChunkStore::get,
            )
        };
        self.calls.push((level, first, call));
    }

    fn destination(
        &mut self,
        level: usize,
        index: usize,
        on_found: Option<oneshot::Sender<()>>,
    ) -> Arc<dyn Destination> {
        let Wanted { key, destination, tee, waits, .. } = &mut self.wanted[index];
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
            item: Item { index, key: key.clone(), data },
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
                    tier.stale.mark(&wanted.key);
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
                let cause = format!("{}: it is not in this machine's caches", self.wanted[index].key);
                self.finish(index, Err(Status::NotFound.error(cause)), on_result);
            }
        }
    }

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
        self.wanted[index].is_done = true;
        self.leading += self.wanted[self.leading..].iter().take_while(|wanted| wanted.is_done).count();
        on_result(index, result);
    }

    /// Starts a get of the hits that the first tier lacks, which fills the tiers and delivers to nobody.
    fn prefetch(&self) {
        let far = |wanted: &Wanted| match wanted.found {
            Some((1.., size)) => Wanted::new(wanted.key.clone(), Some(Arc::new(Discard(size)))),
            _ => Wanted { is_done: true, ..Wanted::new(String::new(), None) },
        };
        let (Self { stack, request, is_local, .. }, wanted) = (self, self.wanted.iter().map(far).collect::<Vec<_>>());
        let count = wanted.iter().filter(|wanted| !wanted.is_done).count() as u32;
        let permit = stack.prefetches.clone().try_acquire_many_owned(count);
        let (1.., Ok(permit), Ok(guard)) = (count, permit, stack.scope.enter()) else { return };
        // No sooner than the gets that somebody is waiting for, and no later than one that will join it.
        let get = Self::of(*request, *is_local, stack.clone(), Job::background(guard, FERRY_PRIORITY_GET), wanted);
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
        let hit = |(index, wanted): (usize, Wanted)| Some((index, wanted.found?.0, wanted.key));
        self.stack.hits.add(self.wanted.drain(..).enumerate().filter_map(hit));
    }
}
