//! `valkey://`: chunks in a Valkey or Redis server, or in a cluster of them.
//!
//! `dispatch` sorts a batch by the server that `topology` names for each key, and sends it in pipelines. A pipeline
//! has a connection to itself and no task behind it, so dropping it closes the socket and frees the caller's memory.

mod commands;
mod connection;
mod dispatch;
mod errors;
mod format;
mod list;
mod login;
mod node;
mod resp;
mod slots;
mod topology;
mod url;

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use async_trait::async_trait;
use futures_util::future::select_ok;
use futures_util::{FutureExt, StreamExt};

use self::commands::{Command, Operation};
use self::dispatch::Dispatch;
use self::format::{KeyNames, RECORD_MARK, needs_mark};
use self::node::NodeOptions;
use self::topology::Topology;
pub use self::url::{SCHEMES, ValkeyUrl};
use super::breaker::Access;
use super::{Batch, Checks, ChunkStore, Content, Destination, Item, Lookup, Medium, PutMode, Results};
use crate::runtime::metrics::Counter;
use crate::runtime::{Error, Job, Options, Result, RetryPolicy, Scope, Status};
use crate::store::{Facts, List, Page};

/// Enough for a closed connection, `MOVED`, a key that changed, and two parts with an `ASK` each. More mean that the
/// servers disagree.
const REDIRECTIONS: usize = 8;

pub struct Valkey {
    topology: Arc<Topology>,
    key_prefix: String,
    ttl: Option<Duration>,
    is_tier: bool,
    /// A chunk has come without its record, so commands ask for the expiry too, which tells who wrote it.
    has_seen_bare: AtomicBool,
    checks: Checks,
    retries: RetryPolicy,
    identity: String,
    round_trips: Counter,
    /// `ASK`, then `MOVED`.
    redirects: [Counter; 2],
}

impl Valkey {
    pub fn open(scope: &Arc<Scope>, url: &ValkeyUrl, is_tier: bool, options: &mut Options) -> Result<Self> {
        let key_prefix = options.text("key_prefix").unwrap_or_default();
        let ttl = options.time_limit("ttl", None)?;
        if ttl.is_some_and(|ttl| ttl < Duration::from_millis(1)) {
            return Err(Error::invalid("option ttl must be at least 1ms, or none"));
        }
        let mut hosts = url.hosts.clone();
        hosts.sort_unstable();
        let metrics = &scope.runtime().metrics;
        let redirects =
            |kind| metrics.counter("ferry_valkey_redirects_total", "Keys sent to another server.", &[("kind", kind)]);
        Ok(Self {
            topology: Topology::new(NodeOptions::new(scope, url, &key_prefix, options)?, &url.hosts)?,
            ttl,
            is_tier,
            has_seen_bare: AtomicBool::new(false),
            checks: Checks::new(scope, options)?,
            retries: RetryPolicy::new(scope, options, Some(REDIRECTIONS))?,
            identity: format!("valkey://{}/{}\0{key_prefix}", hosts.join(","), url.db),
            key_prefix,
            round_trips: metrics.counter("ferry_valkey_pipelines_total", "Groups of commands sent together.", &[]),
            redirects: ["ask", "moved"].map(redirects),
        })
    }

    /// In a tier every chunk is Ferry's, so none needs the mark.
    fn marks_expiry(&self) -> bool {
        !self.is_tier && self.ttl.is_some_and(needs_mark)
    }

    fn run<T: Send + 'static>(
        self: Arc<Self>,
        access: Access,
        batch: Batch<T>,
        operation: impl Fn(T) -> Operation + Send + 'static,
    ) -> Results {
        batch.reporting(move |Batch { items, job, request }, reporter| async move {
            let (mut commands, asks_expiry) = (Vec::with_capacity(items.len()), self.has_seen_bare.load(Relaxed));
            for Item { index, mut key, data } in items {
                key.insert_str(0, &self.key_prefix);
                let (names, operation) = (KeyNames::new(key), operation(data));
                if !self.can_name(&names.chunk) {
                    let error = Error::invalid(format!("a key must not hold '{RECORD_MARK}', which marks checksums"));
                    reporter.report([(index, Err(error))]);
                } else {
                    commands.push(Command::new(index, names, operation, asks_expiry));
                }
            }
            if !commands.is_empty() {
                self.topology.prepare().await?;
            }
            self.learn_sizes(&mut commands, request, &job).await;
            Dispatch { store: self, access, job, reporter }.run(commands).await
        })
    }

    /// A get that does not know its size must go alone, in case its chunk is large. One lookup lets them share pipelines.
    async fn learn_sizes(self: &Arc<Self>, commands: &mut [Command], request: u64, job: &Job) {
        let is_unsized =
            |command: &Command| matches!(&command.operation, Operation::Get(to) if command.size < to.room());
        let item = |command: &Command| Item {
            index: command.index,
            key: command.names.chunk[self.key_prefix.len()..].to_owned(),
            data: (),
        };
        let items: Vec<_> = commands.iter().filter(|command| is_unsized(command)).map(item).collect();
        if items.len() > self.topology.options.max_connections {
            let mut found = self.clone().exists(Batch { items, request, job: job.clone() }, Lookup::Size);
            while let Some((index, result)) = found.next().await {
                let size = result
                    .map_or_else(|error| (error.status == Status::NotFound).then_some(0), |it| Some(it.stored_size()));
                if let Some((size, place)) = size.zip(commands.binary_search_by_key(&index, |it| it.index).ok()) {
                    commands[place].size = size;
                }
            }
        }
    }
}

#[async_trait]
impl ChunkStore for Valkey {
    fn get(self: Arc<Self>, batch: Batch<Arc<dyn Destination>>) -> Results {
        self.run(Access::Read, batch, Operation::Get)
    }

    fn put(self: Arc<Self>, batch: Batch<Arc<Content>>, mode: PutMode) -> Results {
        self.run(Access::Write, batch, move |source| Operation::Put(source, mode))
    }

    fn exists(self: Arc<Self>, batch: Batch<()>, _: Lookup) -> Results {
        self.run(Access::Read, batch, |()| Operation::Exists)
    }

    fn delete(self: Arc<Self>, batch: Batch<()>) -> Results {
        self.run(Access::Write, batch, |()| Operation::Delete)
    }

    async fn list(&self, list: &List, job: &Job) -> Result<Page> {
        let url = self.topology.options.scope.name();
        self.list_page(list, job).await.map_err(|error| error.context(format_args!("list {url}")))
    }

    /// One shard's answer is enough. Otherwise a tier would be passed over whole for as long as any shard is down.
    async fn ping(&self) -> Result<()> {
        self.topology.prepare().await?;
        let pings = self.topology.primaries().into_iter().map(|(_, node)| {
            async move { node.breaker.ping().await.map_err(|error| error.context(node.address())) }.boxed()
        });
        select_ok(pings).await.map(drop).map_err(|error| {
            self.topology.refresh_soon();
            error.context(format_args!("ping {}", self.topology.options.scope.name()))
        })
    }

    fn facts(&self) -> Facts {
        self.topology.primaries().iter().map(|(_, node)| ("server", node.address().to_string())).collect()
    }

    fn identity(&self) -> String {
        self.identity.clone()
    }

    fn medium(&self) -> Medium {
        Medium::Valkey
    }

    fn can_name(&self, key: &str) -> bool {
        // The search for one character is far quicker.
        !key.contains('#') || !key.contains(RECORD_MARK)
    }
}
