//! Which server has each slot. A lone server has them all, so the rest of the store need not tell it from a cluster.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use parking_lot::{Mutex, RwLock};
use tokio::time::{Instant, sleep, sleep_until, timeout};
use tokio_util::sync::CancellationToken;

use super::connection::Connection;
use super::errors::{code, malformed, refusal, unexpected};
use super::node::{Node, NodeOptions, Pool};
use super::resp::Value;
use super::slots::{SLOTS, SlotRange, parse_slot_map};
use crate::runtime::{Error, Result, Retry, Status};

/// How long a server may be silent before the next is asked beside it.
const HEAD_START: Duration = Duration::from_millis(250);
/// The least time between two refreshes, so that a fleet does not flood a cluster that is in trouble.
const REFRESH_SPACING: Duration = Duration::from_millis(250);
/// A handle that is in use refreshes this often without a reason.
const MAX_AGE: Duration = Duration::from_secs(30);
/// How long the first requests wait for the first map. Without one they go to the URL's first host.
const FIRST_WAIT: Duration = Duration::from_secs(1);
/// A cluster is meant to have a thousand servers at most.
const MAX_NODES: usize = 4096;

pub struct Topology {
    pub options: Arc<NodeOptions>,
    /// The URL's hosts. They have no breakers here, which would stay open for ever once a host has left the cluster.
    seeds: Vec<Arc<Pool>>,
    map: RwLock<SlotMap>,
    /// When the last refresh ended.
    refreshed: Mutex<Option<Instant>>,
    /// Why the last refresh found that the URL cannot be used at all.
    unfit: Mutex<Option<Error>>,
    is_refreshing: AtomicBool,
    first_refresh: CancellationToken,
}

struct SlotMap {
    /// By slot.
    owners: Vec<Arc<Node>>,
    /// By address, with the replicas.
    nodes: BTreeMap<String, Arc<Node>>,
    is_cluster: bool,
}

/// What one server says.
struct View {
    ranges: Vec<SlotRange>,
    is_cluster: bool,
}

impl Topology {
    pub fn new(options: NodeOptions, hosts: &[String]) -> Result<Arc<Self>> {
        let options = Arc::new(options);
        let seeds = hosts.iter().map(|host| Pool::new(&options, host)).collect::<Result<Vec<_>>>()?;
        let map =
            SlotMap { owners: vec![Node::new(seeds[0].clone()); SLOTS], nodes: BTreeMap::new(), is_cluster: false };
        Ok(Arc::new(Self {
            options,
            seeds,
            map: RwLock::new(map),
            refreshed: Mutex::default(),
            unfit: Mutex::default(),
            is_refreshing: AtomicBool::new(false),
            first_refresh: CancellationToken::new(),
        }))
    }

    /// Call before each request.
    pub async fn prepare(self: &Arc<Self>) -> Result<()> {
        if self.refreshed.lock().is_none_or(|when| when.elapsed() >= MAX_AGE) {
            self.refresh_soon();
        }
        if !self.first_refresh.is_cancelled() {
            let _ = timeout(FIRST_WAIT, self.first_refresh.cancelled()).await;
            self.first_refresh.cancel();
        }
        let unfit = self.unfit.lock().clone();
        unfit.map_or(Ok(()), Err).inspect_err(|_| self.refresh_soon())
    }

    pub fn is_cluster(&self) -> bool {
        self.map.read().is_cluster
    }

    pub fn owner(&self, slot: usize) -> Arc<Node> {
        self.map.read().owners[slot].clone()
    }

    /// Each server that has slots, with its lowest, in that order.
    pub fn primaries(&self) -> Vec<(usize, Arc<Node>)> {
        let mut primaries = Vec::<(usize, Arc<Node>)>::new();
        for (slot, owner) in self.map.read().owners.iter().enumerate() {
            if !primaries.iter().rev().any(|(_, known)| Arc::ptr_eq(known, owner)) {
                primaries.push((slot, owner.clone()));
            }
        }
        primaries
    }

    /// The server that a redirection names. It becomes the owner of `moved_slot`.
    pub fn redirected(self: &Arc<Self>, address: &str, moved_slot: Option<usize>) -> Result<Arc<Node>> {
        let mut map = self.map.write();
        let node = self.node(&map, address)?;
        if map.nodes.len() < MAX_NODES {
            map.nodes.insert(address.to_owned(), node.clone());
        }
        if let Some(slot) = moved_slot {
            map.owners[slot] = node.clone();
            // Slots seldom move alone.
            self.refresh_soon();
        }
        Ok(node)
    }

    fn node(&self, map: &SlotMap, address: &str) -> Result<Arc<Node>> {
        // Before the first map, the URL's first host is the owner of every slot.
        if let Some(known) = map.nodes.get(address).or(map.owners.first().filter(|owner| owner.address() == address)) {
            return Ok(known.clone());
        }
        let seed = self.seeds.iter().find(|seed| seed.address == address);
        seed.cloned().map_or_else(|| Pool::new(&self.options, address), Ok).map(Node::new)
    }

    pub fn refresh_soon(self: &Arc<Self>) {
        if self.is_refreshing.swap(true, Relaxed) {
            return;
        }
        let (this, last) = (self.clone(), *self.refreshed.lock());
        // It fails only when the handle is closing.
        let _ = self.options.scope.spawn(async move {
            if let Some(last) = last {
                sleep_until(last + REFRESH_SPACING).await;
            }
            let error = this.refresh().await.err();
            error.iter().for_each(|error| log::debug!("{} gave no slot map: {error}", this.options.scope.name()));
            *this.unfit.lock() = error.filter(|error| error.status == Status::Unsupported);
            *this.refreshed.lock() = Some(Instant::now());
            this.is_refreshing.store(false, Relaxed);
            this.first_refresh.cancel();
        });
    }

    /// Takes the view of the first server that gives one.
    pub async fn refresh(&self) -> Result<()> {
        let (mut waiting, mut running) = (self.candidates().into_iter(), FuturesUnordered::new());
        let mut first_error = None;
        loop {
            running.extend(waiting.next().map(|pool| self.ask(pool)));
            let finished = tokio::select! {
                biased;
                finished = running.next() => finished,
                () = sleep(HEAD_START), if waiting.len() > 0 => continue,
            };
            match finished {
                Some(Ok(view)) => return self.adopt(view),
                Some(Err(error)) => _ = first_error.get_or_insert(error),
                None => return Err(first_error.expect("a URL has a host")),
            }
        }
    }

    /// A cluster's servers in any order, to spread the load. Then the URL's in its order, so that all choose alike.
    fn candidates(&self) -> Vec<Arc<Pool>> {
        let map = self.map.read();
        let mut all: Vec<_> = map.nodes.values().filter(|_| map.is_cluster).map(|node| node.pool.clone()).collect();
        fastrand::shuffle(&mut all);
        all.extend(
            self.seeds.iter().filter(|seed| !(map.is_cluster && map.nodes.contains_key(&seed.address))).cloned(),
        );
        all
    }

    async fn ask(&self, pool: Arc<Pool>) -> Result<View> {
        let has_hung_up = AtomicBool::new(false);
        let view = async |connection: &mut Connection| {
            let view = self.view(connection, &pool.address).await;
            view.inspect_err(|error| has_hung_up.store(error.retry == Retry::Now, Relaxed))
        };
        let ask = || pool.with_connection(view);
        let view = match ask().await {
            Err(error) if error.retry == Retry::Now => ask().await,
            view => view,
        };
        let view = match view {
            Err(_) if has_hung_up.load(Relaxed) && !self.is_cluster() && pool.hangs_up_on_transactions().await => {
                Err(Status::Unsupported.error(
                    "it hangs up on MULTI, as twemproxy does, and Ferry needs transactions: name a server behind it, or \
                     make a cluster of them",
                ))
            }
            view => view,
        };
        view.map_err(|error| error.context(&pool.address))
    }

    async fn view(&self, connection: &mut Connection, address: &str) -> Result<View> {
        match connection.call(&[b"CLUSTER", b"SLOTS"]).await? {
            Value::Array(rows) => match parse_slot_map(&rows, address) {
                Some(ranges) if ranges.is_empty() => Err(Error::transient("it knows of no server that has slots")),
                Some(ranges) => Ok(View { ranges, is_cluster: true }),
                None => Err(malformed("its slot map is malformed")),
            },
            Value::Error(reply) if matches!(code(&reply), "ERR" | "NOPERM") => {
                // Requests then find their way by redirections, but a listing would miss the other shards.
                if code(&reply) == "NOPERM" && connection.hello("mode").await? == "cluster" {
                    return Err(refusal(&reply));
                }
                if self.seeds.len() > 1 && matches!(&*connection.hello("role").await?, "replica" | "slave") {
                    return Err(Error::transient("it is a replica"));
                }
                let all = SlotRange { slots: 0..=SLOTS - 1, primary: address.to_owned(), replicas: Vec::new() };
                Ok(View { ranges: vec![all], is_cluster: false })
            }
            Value::Error(reply) => Err(refusal(&reply)),
            _ => Err(unexpected()),
        }
    }

    fn adopt(&self, View { ranges, is_cluster }: View) -> Result<()> {
        let (mut map, mut nodes) = (self.map.write(), BTreeMap::new());
        for address in ranges.iter().flat_map(|range| range.replicas.iter().chain([&range.primary])) {
            if nodes.len() > MAX_NODES {
                return Err(Error::invalid(format!("the cluster has more than {MAX_NODES} servers")));
            }
            if !nodes.contains_key(address) {
                nodes.insert(address.clone(), self.node(&map, address)?);
            }
        }
        // A slot that nobody has goes to any server, which says so.
        let mut owners = vec![nodes[&ranges[0].primary].clone(); SLOTS];
        for range in ranges {
            owners[range.slots].fill(nodes[&range.primary].clone());
        }
        let has_changed =
            !map.nodes.is_empty() && !owners.iter().zip(&map.owners).all(|(new, old)| Arc::ptr_eq(new, old));
        *map = SlotMap { owners, nodes, is_cluster };
        drop(map);
        if has_changed {
            log::info!("slots of {} have moved to other servers", self.options.scope.name());
        }
        Ok(())
    }
}
