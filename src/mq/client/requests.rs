//! The futures that supervise a client's requests.
//!
//! A first poll sets a timer and registers for cancellation, which is much of what a quick call costs. So a new request
//! is left alone for a moment: if its reply comes by then, one poll completes it.

use std::collections::VecDeque;
use std::task::{Context, Poll, Waker};
use std::time::{Duration, Instant};

use futures_util::future::BoxFuture;
use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, StreamExt};

/// How late a cancel or a timeout can be noticed.
const GRACE: Duration = Duration::from_millis(5);

type Work = BoxFuture<'static, ()>;

#[derive(Default)]
pub struct Requests {
    /// Those not yet polled, each with the time by which it must be. The first has the uid `first_uid`.
    fresh: VecDeque<Option<(Instant, Work)>>,
    first_uid: u64,
    /// Each gives its uid when its request has ended, for any reason.
    watched: FuturesUnordered<BoxFuture<'static, u64>>,
}

impl Requests {
    /// Returns the request's uid.
    pub fn add(&mut self, work: Work, now: Instant) -> u64 {
        self.fresh.push_back(Some((now + GRACE, work)));
        self.first_uid + self.fresh.len() as u64 - 1
    }

    /// May count some that have just ended.
    pub fn count(&self) -> usize {
        self.fresh.len() + self.watched.len()
    }

    /// Completes a request whose call has just been given its answer.
    pub fn answered(&mut self, uid: u64) {
        let slot = uid.checked_sub(self.first_uid).and_then(|index| self.fresh.get_mut(index as usize));
        if let Some(slot) = slot
            && let Some((_, work)) = slot
            && work.now_or_never().is_some()
        {
            *slot = None;
        }
    }

    /// Polls the requests whose grace is over, or `all` of them, and reports each that ends. Returns when the next is due.
    pub fn poll(&mut self, all: bool, waker: &Waker, mut ended: impl FnMut(u64)) -> Option<Instant> {
        let now = Instant::now();
        while let Some(slot) = self.fresh.pop_front_if(|slot| slot.as_ref().is_none_or(|(due, _)| all || *due <= now)) {
            let uid = self.first_uid;
            self.first_uid += 1;
            self.watched.extend(slot.map(|(_, work)| work.map(move |()| uid).boxed()));
        }
        while let Poll::Ready(Some(uid)) = self.watched.poll_next_unpin(&mut Context::from_waker(waker)) {
            ended(uid);
        }
        self.fresh.front()?.as_ref().map(|(due, _)| *due)
    }
}
