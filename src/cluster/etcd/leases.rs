//! The leases that carry TTLs.
//!
//! We choose their IDs: a random tag for this handle, and a serial number. So a key's lease shows whether it is ours to
//! renew and revoke, and nothing has to be remembered for each key.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::ATTEMPTS;
use super::proto::{Grant, KeepAlive, Revoke};
use super::rpc::Rpc;
use crate::cluster::backend::whole_seconds;
use crate::runtime::metrics::{Counter, Metrics};
use crate::runtime::{Error, Result, Status};

pub struct Leases {
    /// Keys with the same TTL share a lease.
    shared: bool,
    state: Mutex<State>,
    lapsed: Counter,
}

struct State {
    tag: i64,
    next_serial: u32,
    term: u64,
    /// Leases below this serial date from before the last election.
    first_of_term: u32,
    /// etcd grants no less than this, once we have seen it do so.
    floor: i64,
    /// The shared lease for each TTL, and when it was last renewed.
    by_ttl: HashMap<i64, (i64, Instant)>,
}

pub enum Renewal {
    Done,
    /// The lease is gone, and has taken its keys with it.
    Lapsed,
    /// The key needs another lease.
    Unsuitable,
}

impl State {
    fn new() -> Mutex<Self> {
        Mutex::new(Self { tag: new_tag(), next_serial: 0, term: 0, first_of_term: 0, floor: 0, by_ttl: HashMap::new() })
    }

    fn new_id(&mut self) -> i64 {
        if self.next_serial == u32::MAX {
            (self.tag, self.next_serial, self.first_of_term) = (new_tag(), 0, 0);
        }
        self.next_serial += 1;
        self.tag << 32 | i64::from(self.next_serial - 1)
    }

    fn observe(&mut self, term: u64) {
        if std::mem::replace(&mut self.term, term) != term {
            self.first_of_term = self.next_serial;
        }
    }
}

/// etcd's own IDs are positive, and it prints them so.
fn new_tag() -> i64 {
    fastrand::i64(1..1 << 31)
}

impl Leases {
    pub fn new(shared: bool, metrics: &Metrics) -> Self {
        let lapsed = metrics.counter("ferry_cluster_etcd_lapsed_leases_total", "Leases found gone on renewal.", &[]);
        Self { shared, state: State::new(), lapsed }
    }

    /// A separate set, with a lease for each key.
    pub fn unshared(&self) -> Self {
        Self { shared: false, state: State::new(), lapsed: self.lapsed.clone() }
    }

    /// Whether finding this lease on a key proves that we wrote it.
    pub fn is_private(&self, id: i64) -> bool {
        !self.shared && id >> 32 == self.state.lock().tag
    }

    /// A lease that has the whole of `ttl` before it.
    pub async fn obtain(&self, rpc: &Rpc, ttl: Duration) -> Result<i64> {
        let seconds = whole_seconds(ttl);
        let known = self.state.lock().by_ttl.get(&seconds).map(|(id, _)| *id);
        if let Some(id) = known
            && matches!(self.renew(rpc, id, ttl).await?, Renewal::Done)
        {
            return Ok(id);
        }
        let id = self.grant(rpc, ttl).await?;
        if !self.shared {
            return Ok(id);
        }
        let mut state = self.state.lock();
        let floor = state.floor;
        state.by_ttl.retain(|ttl, (held, renewed)| {
            Some(*held) != known && renewed.elapsed().as_secs() as i64 <= floor.max(*ttl)
        });
        // If another call was quicker, ours is left to run out unused.
        Ok(state.by_ttl.entry(seconds).or_insert((id, Instant::now())).0)
    }

    /// Renews the lease if it is ours and has this TTL, which etcd cannot change.
    pub async fn renew(&self, rpc: &Rpc, id: i64, ttl: Duration) -> Result<Renewal> {
        let seconds = whole_seconds(ttl);
        if !self.is_current(rpc, id, seconds) {
            return Ok(Renewal::Unsuitable);
        }
        let granted = rpc.call(KeepAlive { id }, Some(ttl)).await?.reply.ttl;
        if granted <= 0 {
            log::warn!("etcd lease {id:x} has lapsed, and its keys are gone");
            self.lapsed.inc();
            return Ok(Renewal::Lapsed);
        }
        let is_current = self.is_current(rpc, id, seconds);
        let mut state = self.state.lock();
        if let Some((_, renewed)) = state.by_ttl.get_mut(&seconds) {
            *renewed = Instant::now();
        }
        Ok(if is_current && granted == seconds.max(state.floor) { Renewal::Done } else { Renewal::Unsuitable })
    }

    /// Revokes a lease that its one key has left. If that fails, it runs out by itself.
    pub async fn release(&self, rpc: &Rpc, id: i64) {
        if self.is_private(id) {
            let _ =
                tokio::time::timeout(rpc.remote.patience(Some(Duration::ZERO)), rpc.call(Revoke { id }, None)).await;
        }
    }

    /// A leader that was frozen wakes up believing that its leases have run out, and older releases of etcd let it
    /// revoke them. It cannot revoke one that it never knew, so a key moves to a new lease after each election.
    /// A shared lease has to stay, because the other keys on it count on this renewal.
    fn is_current(&self, rpc: &Rpc, id: i64, seconds: i64) -> bool {
        let mut state = self.state.lock();
        if self.shared {
            return state.by_ttl.get(&seconds).is_some_and(|(held, _)| *held == id);
        }
        state.observe(rpc.term());
        id >> 32 == state.tag && id as u32 >= state.first_of_term
    }

    async fn grant(&self, rpc: &Rpc, ttl: Duration) -> Result<i64> {
        for _ in 0..ATTEMPTS {
            let id = {
                let mut state = self.state.lock();
                state.observe(rpc.term());
                state.new_id()
            };
            match rpc.call(Grant { id, ttl: whole_seconds(ttl) }, Some(ttl)).await {
                Ok(answer) if answer.reply.ttl > whole_seconds(ttl) => self.state.lock().floor = answer.reply.ttl,
                Ok(_) => {}
                // An attempt that went unanswered made it, or another handle drew the same tag.
                Err(error) if error.status == Status::Conflict => continue,
                Err(error) => return Err(error),
            }
            return Ok(id);
        }
        Err(Error::transient("etcd keeps saying that each new lease exists"))
    }
}
