//! One server: its connections, its limits and its circuit breaker. Nothing here is shared with another shard.

use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;

use super::connection::Connection;
use super::errors::{code, refusal, unexpected};
use super::login::Login;
use super::resp::Value;
use super::url::ValkeyUrl;
use crate::chunks::breaker::{Breaker, BreakerOptions, PROBE_KEY};
use crate::net::{Checkout, Dialer, IdlePool, TcpTarget};
use crate::runtime::{Error, Options, Permit, PrioritySemaphore, Result, Retry, Scope};

/// Load balancers and NAT forget a quiet connection without a word.
const IDLE_LIMIT: Duration = Duration::from_secs(60);

/// What all of a handle's servers have in common.
pub struct NodeOptions {
    pub scope: Arc<Scope>,
    scheme: String,
    dialer: Dialer,
    login: Login,
    db: u32,
    probe_key: String,
    pub max_connections: usize,
    breaker: BreakerOptions,
}

impl NodeOptions {
    pub fn new(scope: &Arc<Scope>, url: &ValkeyUrl, key_prefix: &str, options: &mut Options) -> Result<Self> {
        Ok(Self {
            scope: scope.clone(),
            scheme: url.scheme.clone(),
            dialer: Dialer::new(url.is_tls(), &url.hosts, options)?,
            login: Login::new(url, options)?,
            db: url.db,
            probe_key: [key_prefix, PROBE_KEY].concat(),
            max_connections: options.count("max_connections", 8, 1..=10_000)?,
            breaker: BreakerOptions::new(options)?,
        })
    }
}

/// Small commands have connections of their own, so that they never wait behind a large one.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Lane {
    Small,
    Large,
}

pub struct Node {
    pub pool: Arc<Pool>,
    pub breaker: Arc<Breaker>,
    /// By `Lane`.
    pub lanes: [Arc<PrioritySemaphore>; 2],
}

impl Node {
    pub fn new(pool: Arc<Pool>) -> Arc<Self> {
        let (options, scope) = (&pool.options, &pool.options.scope);
        let (probed, name) = (pool.clone(), format!("{}://{}", options.scheme, pool.address));
        let lane = || PrioritySemaphore::new(options.max_connections as u64, &scope.runtime().metrics, "connections");
        let breaker = Breaker::new(scope, name, options.breaker, Box::new(move || probed.clone().probe().boxed()));
        Arc::new(Self { breaker, lanes: [lane(), lane()], pool })
    }

    pub fn address(&self) -> &str {
        &self.pool.address
    }
}

pub struct Pool {
    options: Arc<NodeOptions>,
    pub address: String,
    target: TcpTarget,
    idle: Arc<IdlePool<Connection>>,
}

impl Pool {
    pub fn new(options: &Arc<NodeOptions>, address: &str) -> Result<Arc<Self>> {
        let target = options.dialer.target(address)?;
        let idle = IdlePool::new(options.scope.runtime().descriptors.clone(), IDLE_LIMIT, |_| true);
        Ok(Arc::new(Self { options: options.clone(), address: address.to_owned(), target, idle }))
    }

    /// Lends a connection to `work`, which must read a reply to all that it sends, or fail. If it is dropped, the
    /// connection closes and lets go of the caller's memory.
    pub async fn with_connection<T>(&self, work: impl AsyncFnOnce(&mut Connection) -> Result<T>) -> Result<T> {
        let idle = self.idle.take(|_| true).await?;
        let is_reused = matches!(idle, Checkout::Idle(_));
        let result = async {
            let mut connection = match idle {
                Checkout::Idle(connection) => connection,
                // Boxed, because a handshake's state would otherwise enlarge the future of every request.
                Checkout::New(descriptor) => Box::pin(self.connect(descriptor)).await?,
            };
            let value = work(&mut connection).await?;
            if connection.is_reusable() {
                self.idle.put(connection);
            }
            Ok(value)
        };
        result.await.map_err(|error: Error| match error.retry {
            Retry::Now if is_reused => {
                // The server closed it while it was idle, and has probably closed the others too.
                self.close_idle();
                error
            }
            Retry::Now => error.with_retry(Retry::Backoff),
            _ => error,
        })
    }

    pub fn close_idle(&self) {
        self.idle.clear();
    }

    async fn connect(&self, descriptor: Permit) -> Result<Connection> {
        let NodeOptions { dialer, login, db, .. } = &*self.options;
        let mut connection = Connection::new(dialer.connect(&self.target, descriptor).await?);
        login.greet(&mut connection).await?;
        if *db != 0 {
            match connection.call(&[b"SELECT", db.to_string().as_bytes()]).await? {
                Value::Status => {}
                Value::Error(reply) if code(&reply) == "ERR" => {
                    return Err(Error::invalid(format!(
                        "the URL names database {db}, and the server said '{reply:.200}'"
                    )));
                }
                Value::Error(reply) => return Err(refusal(&reply)),
                _ => return Err(unexpected()),
            }
        }
        Ok(connection)
    }

    /// Whether a new connection is greeted, and then closed at `MULTI`.
    pub async fn hangs_up_on_transactions(&self) -> bool {
        self.close_idle();
        let ask = async |connection: &mut Connection| {
            connection.abandon();
            Ok(connection.call(&[b"MULTI"]).await.is_err_and(|error| error.retry == Retry::Now))
        };
        self.with_connection(ask).await.unwrap_or(false)
    }

    async fn probe(self: Arc<Self>) -> Result<()> {
        let key = self.options.probe_key.as_bytes();
        match self.with_connection(async |connection| connection.call(&[b"MGET", key]).await).await? {
            Value::Array(_) => Ok(()),
            // This server is well, and the probe's key is another's.
            Value::Error(reply) if matches!(code(&reply), "MOVED" | "ASK") || reply.ends_with("not served") => Ok(()),
            Value::Error(reply) => Err(refusal(&reply)),
            _ => Err(unexpected()),
        }
    }
}
