//! DNS, TLS, the connection pool and the one HTTP/1.1 client. It makes one attempt at each request; retries and limits belong to its users.
//!
//! A connection has no task of its own. Whoever awaits the response drives it, which saves a wake-up for each frame,
//! and means that dropping the response closes the connection and lets go of the request's memory at once.

mod connect;
mod dns;
mod exchange;
mod idle;
mod payload;
mod proxy;
mod socket;
mod stall;
mod tcp;
pub mod tls;

use std::sync::Arc;
use std::time::Duration;

use http::header::{HOST, PROXY_AUTHORIZATION, USER_AGENT};
use http::uri::{Authority, Scheme};
use http::{HeaderValue, Request, Response, Uri};
use parking_lot::RwLock;

use self::connect::{Connector, Route};
use self::dns::{Address, PendingReply};
use self::exchange::Connection;
pub use self::exchange::Download;
pub use self::idle::{Checkout, IdlePool};
pub use self::payload::Payload;
use self::proxy::Proxy;
pub use self::proxy::is_local;
pub use self::tcp::{Dialer, TcpConnection, TcpTarget};
use crate::runtime::{Descriptors, Env, Error, Options, Permit, Result, Retry, Shared};

/// S3 closes an idle connection after about 20 seconds.
const IDLE_LIMIT: Duration = Duration::from_secs(15);

/// Put this in a request's extensions when the server may rightly be silent for longer than `stall_timeout`.
#[derive(Clone, Copy)]
pub struct ExtraStallTimeout(pub Duration);

#[derive(Clone)]
pub struct Origin {
    tls: bool,
    authority: Authority,
    /// Where a connection to it leads, once there is one.
    address: Option<Arc<Address>>,
}

impl Origin {
    pub fn of(uri: &Uri) -> Result<Self> {
        let tls = uri.scheme() == Some(&Scheme::HTTPS);
        let authority = uri.authority().filter(|_| tls || uri.scheme() == Some(&Scheme::HTTP));
        let authority = authority.ok_or_else(|| Error::invalid("the URL must start with http:// or https://"))?.clone();
        // Neither message repeats the URL, which may hold a password.
        if authority.as_str().contains('@') {
            return Err(Error::invalid("the URL must not hold a user name or password"));
        }
        if authority.host().is_empty() || (authority.port_u16().is_none() && authority.host() != authority.as_str()) {
            return Err(Error::invalid("the URL has a bad host or port"));
        }
        Ok(Self { tls, authority, address: None })
    }

    fn host(&self) -> &str {
        self.authority.host().trim_matches(['[', ']'])
    }

    fn port(&self) -> u16 {
        self.authority.port_u16().unwrap_or(if self.tls { 443 } else { 80 })
    }
}

pub struct Client {
    connector: Connector,
    descriptors: Arc<Descriptors>,
    stall_timeout: Duration,
    /// A client talks to a handful of origins in its life.
    pools: RwLock<Vec<Arc<Pool>>>,
}

impl Client {
    /// Takes the transport's options. `default_ca_bundle` stands in for the option `ca_bundle`.
    pub fn new(
        runtime: &Shared,
        options: &mut Options,
        env: &Env,
        default_ca_bundle: Option<tls::Bundle>,
    ) -> Result<Arc<Self>> {
        let connector = Connector::new(options, env, default_ca_bundle)?;
        let (descriptors, stall_timeout) = (runtime.descriptors.clone(), stall_timeout(options)?);
        Ok(Arc::new(Self { connector, descriptors, stall_timeout, pools: RwLock::default() }))
    }

    /// A client for services beside the store, such as one that hands out tokens: `resolve` does not apply to them.
    pub fn for_other_hosts(&self) -> Arc<Self> {
        self.with(self.connector.for_other_hosts())
    }

    /// The same, for a metadata service, which no proxy may see, whatever its name.
    pub fn for_metadata(&self) -> Arc<Self> {
        self.with(self.connector.for_other_hosts().without_proxies())
    }

    fn with(&self, connector: Connector) -> Arc<Self> {
        Arc::new(Self { connector, descriptors: self.descriptors.clone(), pools: RwLock::default(), ..*self })
    }

    /// The `endpoint` that `url` is, and the `proxy` that requests to it go through.
    pub fn facts(&self, url: &str) -> Vec<(&'static str, String)> {
        let route = url.parse().ok().and_then(|uri| self.connector.route(&Origin::of(&uri).ok()?).ok());
        let proxy = route.and_then(|route| route.proxy).map(|Proxy { origin, .. }| origin);
        let proxy = proxy.map(|origin| ("proxy", format!("http://{}", origin.authority)));
        [("endpoint", url.to_owned())].into_iter().chain(proxy).collect()
    }

    /// Sends a request whose URI is absolute. Any status is a response; only a failure to get one is an error.
    pub async fn send(self: &Arc<Self>, mut request: Request<Payload>) -> Result<Response<Download>> {
        let mut origin = Origin::of(request.uri())?;
        let pool = self.pool(&origin)?;
        let host =
            HeaderValue::from_str(origin.authority.as_str()).map_err(|error| Error::invalid(error.to_string()))?;
        request.headers_mut().entry(HOST).or_insert(host);
        request
            .headers_mut()
            .insert(USER_AGENT, HeaderValue::from_static(concat!("ferry/", env!("CARGO_PKG_VERSION"))));
        // Outside a tunnel, a proxy needs the whole URI.
        match pool.route.proxy.as_ref().filter(|_| !origin.tls) {
            Some(proxy) => {
                request.headers_mut().extend(proxy.authorization.clone().map(|value| (PROXY_AUTHORIZATION, value)));
            }
            None => *request.uri_mut() = request.uri().path_and_query().cloned().map(Uri::from).unwrap_or_default(),
        }
        let patience =
            self.stall_timeout + request.extensions().get::<ExtraStallTimeout>().map_or(Duration::ZERO, |more| more.0);

        let idle =
            pool.idle.take(|(_, address)| !address.is_avoided() || !pool.route.addresses.has_a_good_one()).await?;
        let reused = matches!(idle, Checkout::Idle(_));
        let (connection, address) = match idle {
            Checkout::Idle(idle) => idle,
            // Boxed, because a handshake's state would otherwise enlarge the future of every request.
            Checkout::New(descriptor) => Box::pin(self.connect(&pool, descriptor)).await?,
        };
        origin.address = Some(address.clone());
        let wait = PendingReply((!reused).then_some(&address));
        let result = connection.exchange(self.clone(), origin, request, patience).await;
        wait.end();
        match result {
            Ok(response) => {
                match response.status().as_u16() {
                    500 | 502 | 504 => address.answered_badly(),
                    // Throttling is about the bucket, not the address.
                    503 => {}
                    _ => address.answered(),
                }
                Ok(response)
            }
            // The server closed it while it was idle, and has probably closed the others too.
            Err(error) if reused && error.retry == Retry::Now => {
                pool.idle.clear();
                Err(error)
            }
            Err(error) if error.retry == Retry::Never => Err(error),
            Err(error) => {
                address.failed();
                Err(error.with_retry(Retry::Backoff))
            }
        }
    }

    async fn connect(&self, pool: &Pool, descriptor: Permit) -> Result<(Connection, Arc<Address>)> {
        let (socket, address) = self.connector.connect(&pool.origin, &pool.route, descriptor).await?;
        Ok((Connection::new(socket).await?, address))
    }

    fn pool(&self, origin: &Origin) -> Result<Arc<Pool>> {
        let serves = |pool: &&Arc<Pool>| pool.origin.tls == origin.tls && pool.origin.authority == origin.authority;
        if let Some(pool) = self.pools.read().iter().find(serves) {
            return Ok(pool.clone());
        }
        let is_open = |(connection, _): &mut (Connection, _)| connection.is_reusable();
        let idle = IdlePool::new(self.descriptors.clone(), IDLE_LIMIT, is_open);
        let new = Arc::new(Pool { origin: origin.clone(), route: self.connector.route(origin)?, idle });
        let mut pools = self.pools.write();
        Ok(pools.iter().find(serves).cloned().unwrap_or_else(|| {
            pools.push(new.clone());
            new
        }))
    }

    fn put_idle(&self, origin: Origin, connection: Connection) {
        if let (Ok(pool), Some(address)) = (self.pool(&origin), origin.address) {
            pool.idle.put((connection, address));
        }
    }
}

fn stall_timeout(options: &mut Options) -> Result<Duration> {
    options.period("stall_timeout", Duration::from_secs(10))
}

/// The connections to one origin.
struct Pool {
    origin: Origin,
    route: Route,
    idle: Arc<IdlePool<(Connection, Arc<Address>)>>,
}
