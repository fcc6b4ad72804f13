//! The one HTTP/1.1 client. It makes one attempt at each request; retries and limits belong to its users.
//!
//! A connection has no task of its own. Whoever awaits the response drives it, which saves a wake-up for each frame,
//! and means that dropping the response closes the connection and lets go of the request's memory at once.

mod connect;
mod exchange;
mod payload;
mod socket;
pub mod tls;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use http::header::{HOST, USER_AGENT};
use http::uri::{Authority, Scheme};
use http::{HeaderValue, Request, Response, Uri};
use parking_lot::Mutex;

use self::connect::Connector;
use self::exchange::Connection;
pub use self::exchange::Download;
pub use self::payload::Payload;
use crate::runtime::{Env, Error, Options, Result, Retry};

/// S3 closes an idle connection after about 20 seconds.
const IDLE_LIMIT: Duration = Duration::from_secs(15);

/// Put this in a request's extensions when the server may rightly be silent for longer than `stall_timeout`.
#[derive(Clone, Copy)]
pub struct Patience(pub Duration);

#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Origin {
    tls: bool,
    authority: Authority,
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
        Ok(Self { tls, authority })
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
    stall_timeout: Duration,
    /// Newest last. There are never more than were once in use together.
    idle: Mutex<HashMap<Origin, Vec<(Instant, Connection)>>>,
}

impl Client {
    /// Takes the transport's options. `default_ca_bundle` stands in for the option `ca_bundle`.
    pub fn new(options: &mut Options, env: &Env, default_ca_bundle: Option<String>) -> Result<Arc<Self>> {
        Ok(Arc::new(Self {
            connector: Connector::new(options, env, default_ca_bundle)?,
            stall_timeout: options.period("stall_timeout", Duration::from_secs(10))?,
            idle: Mutex::default(),
        }))
    }

    /// Sends a request whose URI is absolute. Any status is a response; only a failure to get one is an error.
    pub async fn send(self: &Arc<Self>, mut request: Request<Payload>) -> Result<Response<Download>> {
        let origin = Origin::of(request.uri())?;
        let host =
            HeaderValue::from_str(origin.authority.as_str()).map_err(|error| Error::invalid(error.to_string()))?;
        request.headers_mut().entry(HOST).or_insert(host);
        request
            .headers_mut()
            .insert(USER_AGENT, HeaderValue::from_static(concat!("ferry/", env!("CARGO_PKG_VERSION"))));
        *request.uri_mut() = request.uri().path_and_query().cloned().map(Uri::from).unwrap_or_default();
        let patience =
            self.stall_timeout + request.extensions().get::<Patience>().map_or(Duration::ZERO, |more| more.0);

        let (connection, reused) = match self.take_idle(&origin) {
            Some(connection) => (connection, true),
            // Boxed, because a handshake's state would otherwise enlarge the future of every request.
            None => (Box::pin(async { Connection::new(self.connector.connect(&origin).await?).await }).await?, false),
        };
        match connection.exchange(self.clone(), origin.clone(), request, patience).await {
            // The server closed it while it was idle, and has probably closed the others too.
            Err(error) if reused && error.retry == Retry::Now => {
                let _stale = self.idle.lock().remove(&origin);
                Err(error)
            }
            Err(error) if error.retry == Retry::Now => Err(error.with_retry(Retry::Backoff)),
            result => result,
        }
    }

    fn take_idle(&self, origin: &Origin) -> Option<Connection> {
        loop {
            let (since, mut connection) = self.idle.lock().get_mut(origin)?.pop()?;
            if since.elapsed() < IDLE_LIMIT && connection.is_reusable() {
                return Some(connection);
            }
        }
    }

    fn put_idle(&self, origin: Origin, connection: Connection) {
        let now = Instant::now();
        let mut all = self.idle.lock();
        let idle = all.entry(origin).or_default();
        let expired: Vec<_> = idle.drain(..idle.partition_point(|(since, _)| now - *since >= IDLE_LIMIT)).collect();
        idle.push((now, connection));
        drop(all);
        drop(expired);
    }
}
