//! When a slow read is worth a second request.

use std::future::Future;
use std::pin::pin;
use std::time::Duration;

use futures_util::future::{Either, select};
use parking_lot::Mutex;

use crate::runtime::Result;
use crate::runtime::metrics::{Counter, Metrics};

/// One hedge is earned for this many reads, so they add at most 4% to the requests.
const READS_PER_HEDGE: u32 = 25;
const MOST_SAVED: u32 = 16;
/// Below this, a delay is more likely a busy machine than a slow server.
const SHORTEST_DELAY: Duration = Duration::from_millis(30);

#[derive(Default)]
struct State {
    /// Smoothed time to the first byte and its deviation, kept the way TCP keeps them for its round trips.
    mean: Duration,
    deviation: Duration,
    credit: u32,
}

pub struct Hedger {
    state: Option<Mutex<State>>,
    sent: Counter,
    won: Counter,
}

impl Hedger {
    pub fn new(enabled: bool, metrics: &Metrics) -> Self {
        Self {
            state: enabled.then(Mutex::default),
            sent: metrics.counter("ferry_store_hedges_total", "Second requests for slow reads.", &[]),
            won: metrics.counter("ferry_store_hedges_won_total", "Second requests that overtook the first.", &[]),
        }
    }

    /// Records how long a read waited for its reply to begin.
    pub fn observe(&self, took: Duration) {
        let Some(mut state) = self.state.as_ref().map(Mutex::lock) else { return };
        if state.mean.is_zero() {
            state.mean = took;
        }
        // One long stall must not put off the hedge for the next.
        let took = took.min(state.delay() * 2);
        state.deviation = (state.deviation * 7 + state.mean.abs_diff(took)) / 8;
        state.mean = (state.mean * 7 + took) / 8;
        state.credit = (state.credit + 1).min(MOST_SAVED * READS_PER_HEDGE);
    }

    /// Awaits `first`. If that takes more than `slack` times the usual wait, and the budget allows, `second` is asked
    /// for a rival. The first to finish is returned and the other dropped, except that a rival's error is ignored.
    pub async fn race<A, B, F>(
        &self,
        first: impl Future<Output = A>,
        slack: u32,
        mut second: impl FnMut() -> Option<F>,
    ) -> Either<A, B>
    where
        F: Future<Output = Result<B>>,
    {
        let Some(state) = &self.state else { return Either::Left(first.await) };
        let rival = pin!(async {
            loop {
                let delay = state.lock().delay() * slack;
                tokio::time::sleep(delay).await;
                let Some(rival) = state.lock().spend(&mut second) else { continue };
                self.sent.inc();
                if let Ok(value) = rival.await {
                    self.won.inc();
                    return value;
                }
            }
        });
        match select(pin!(first), rival).await {
            Either::Left((value, _)) => Either::Left(value),
            Either::Right((value, _)) => Either::Right(value),
        }
    }
}

impl State {
    fn delay(&self) -> Duration {
        (self.mean + self.mean.max(self.deviation * 4)).max(SHORTEST_DELAY)
    }

    fn spend<T>(&mut self, on: impl FnOnce() -> Option<T>) -> Option<T> {
        let left = self.credit.checked_sub(READS_PER_HEDGE)?;
        on().inspect(|_| self.credit = left)
    }
}
