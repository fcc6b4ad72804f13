//! Calls to an etcd cluster: choosing a member, logging in, and moving on when one fails.

use std::future::Future;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::time::{Duration, Instant};

use futures_util::{StreamExt, stream};
use http::uri::PathAndQuery;
use tokio_rustls::TlsConnector;
use tonic::metadata::AsciiMetadataValue;
use tonic::{Code, Streaming};
use tonic_prost::ProstCodec;

use super::member::{Link, Member};
use super::proto::{Authenticate, EtcdCall};
use crate::cluster::backend::{RemoteSettings, backoff};
use crate::net::tls;
use crate::runtime::metrics::{Counter, Metrics};
use crate::runtime::units::format_duration;
use crate::runtime::{Error, Options, Result, Retry, Status, causes};

/// A call keeps trying for this many times `attempt_timeout`, which outlasts an election.
const PERSISTENCE: u32 = 3;

pub struct Rpc {
    members: Vec<Member>,
    /// The member that calls try first.
    preferred: AtomicUsize,
    login: Option<Authenticate>,
    /// The outer `None` means that a login is due, and the inner one that the cluster asks for none.
    token: tokio::sync::Mutex<Option<Token>>,
    /// The highest Raft term seen. It rises with each election.
    term: AtomicU64,
    pub remote: RemoteSettings,
    failovers: Counter,
    logins: Counter,
}

type Token = Option<AsciiMetadataValue>;

pub struct Answer<T> {
    pub reply: T,
    /// An earlier attempt was sent and not answered, so it may have taken effect.
    pub repeated: bool,
}

/// A member, and the connection to it that something runs on.
pub struct Route {
    index: usize,
    link: Link,
}

impl Rpc {
    /// `addresses` is `a:2379,b:2379`, where each may repeat the scheme.
    pub fn new(addresses: &str, remote: RemoteSettings, options: &mut Options, metrics: &Metrics) -> Result<Self> {
        let tls = connector(options)?;
        let member = |address: &str| {
            let address = address.trim().trim_end_matches('/');
            let bare = address.split_once("://").filter(|(scheme, _)| scheme.eq_ignore_ascii_case("etcd"));
            Member::new(bare.map_or(address, |(_, bare)| bare), tls.clone())
        };
        let login = match (options.text("user"), options.text("password")) {
            (Some(name), Some(password)) => Some(Authenticate { name, password }),
            (None, None) => None,
            _ => return Err(Error::invalid("options user and password go together")),
        };
        Ok(Self {
            members: addresses.split(',').map(member).collect::<Result<_>>()?,
            preferred: AtomicUsize::new(0),
            login,
            token: Default::default(),
            term: AtomicU64::new(0),
            remote,
            failovers: metrics.counter("ferry_cluster_etcd_failovers_total", "Moves away from a failing member.", &[]),
            logins: metrics.counter("ferry_cluster_etcd_logins_total", "Tokens fetched from etcd.", &[]),
        })
    }

    pub fn term(&self) -> u64 {
        self.term.load(Relaxed)
    }

    /// `ttl` is that of the key that the call is about, if it has one.
    pub async fn call<C: EtcdCall>(&self, request: C, ttl: Option<Duration>) -> Result<Answer<C::Reply>> {
        let (answer, _) = self.with_failover(ttl, |link| self.unary_as_user(link, request.clone())).await?;
        Ok(answer)
    }

    /// For a request that must not take effect twice. It fails over only until it has been sent.
    pub async fn call_once<C: EtcdCall>(&self, request: C, ttl: Option<Duration>) -> Result<Answer<C::Reply>> {
        let sent = &AtomicBool::new(false);
        let send = |link| {
            let request = request.clone();
            async move {
                if sent.swap(true, Relaxed) { Err(unknown_outcome()) } else { self.unary_as_user(link, request).await }
            }
        };
        Ok(self.with_failover(ttl, send).await?.0)
    }

    /// Opens a stream that stays open, and reads its first reply.
    pub async fn stream<C: EtcdCall>(&self, request: C) -> Result<(C::Reply, Streaming<C::Reply>, Route)> {
        let open = |link: Link| {
            let requests = stream::iter([request.clone()]).chain(stream::pending());
            async move {
                let token = self.token(&link).await?;
                let (mut grpc, path) = (link.grpc(self.remote.max_reply), PathAndQuery::from_static(C::PATH));
                let opened = async {
                    let mut replies =
                        grpc.streaming(wrap(requests, &token), path, ProstCodec::default()).await?.into_inner();
                    let first =
                        replies.message().await?.ok_or_else(|| tonic::Status::unavailable("the stream ended"))?;
                    Ok((first, replies))
                };
                opened.await.map_err(|status| self.explain(status))
            }
        };
        let (Answer { reply: (first, replies), .. }, route) = self.with_failover(None, open).await?;
        Ok((first, replies, route))
    }

    /// One attempt on one connection, to learn whether it is alive.
    pub async fn probe<C: EtcdCall>(&self, route: &Route, request: C) -> Result<C::Reply> {
        within(self.remote.attempt_timeout, self.unary_as_user(route.link.clone(), request)).await
    }

    /// Steers later calls away from where `error` arose.
    pub fn blame(&self, route: &Route, error: Error) -> Error {
        self.members[route.index].forget(&route.link);
        self.move_on(route.index);
        error.context(&self.members[route.index].address)
    }

    /// Makes the next call log in again.
    pub async fn forget_token(&self) {
        *self.token.lock().await = None;
    }

    async fn with_failover<T, F>(&self, ttl: Option<Duration>, send: impl Fn(Link) -> F) -> Result<(Answer<T>, Route)>
    where
        F: Future<Output = Result<T>>,
    {
        let (started, count) = (Instant::now(), self.members.len());
        let mut backoff = backoff(Duration::from_millis(250));
        let (mut index, mut repeated, mut attempts) = (self.preferred.load(Relaxed), false, 0);
        loop {
            // Each round is more patient, so that a cluster that is merely slow gets through.
            let patience = self.remote.patience(ttl) * (1 + attempts / count) as u32;
            let mut used = None;
            let attempt = async { send(used.insert(self.members[index].link().await?).clone()).await };
            let error = match (within(patience, attempt).await, used) {
                (Ok(reply), Some(link)) => return Ok((Answer { reply, repeated }, Route { index, link })),
                (Ok(_), None) => unreachable!("a reply comes over a link"),
                (Err(error), _) if error.retry == Retry::Never => return Err(error),
                (Err(error), Some(link)) => {
                    repeated = true;
                    self.blame(&Route { index, link }, error)
                }
                (Err(error), None) => {
                    self.move_on(index);
                    error.context(format_args!("cannot connect to {}", self.members[index].address))
                }
            };
            attempts += 1;
            let nobody_listens = !repeated && attempts >= 2 * count;
            let out_of_time = attempts >= count && started.elapsed() >= self.remote.attempt_timeout * PERSISTENCE;
            if nobody_listens || out_of_time {
                let mut error = error.context(format_args!("after {attempts} attempts"));
                // etcd hangs up on such a client without a word.
                if repeated && self.term() == 0 && error.status == Status::Unavailable {
                    error.message += "; if etcd wants TLS or a client certificate, see options tls and cert_file";
                }
                return Err(error);
            }
            log::debug!("trying etcd again: {error}");
            if attempts.is_multiple_of(count) {
                tokio::time::sleep(backoff.next_jittered()).await;
            }
            index = (index + 1) % count;
        }
    }

    /// Many calls fail together, and only the first of them moves the preference.
    fn move_on(&self, from: usize) {
        let to = (from + 1) % self.members.len();
        if to != from && self.preferred.compare_exchange(from, to, Relaxed, Relaxed).is_ok() {
            self.failovers.inc();
        }
    }

    async fn unary_as_user<C: EtcdCall>(&self, link: Link, request: C) -> Result<C::Reply> {
        let token = self.token(&link).await?;
        // If authentication was turned on after we asked, a client certificate makes us some other user.
        let is_other_user = |status: &tonic::Status| token.is_none() && status.code() == Code::PermissionDenied;
        match self.unary(&link, request.clone(), &token).await {
            Err(status) if self.login.is_some() && (wants_login(&status) || is_other_user(&status)) => {
                self.token.lock().await.take_if(|held| *held == token);
                self.unary(&link, request, &self.token(&link).await?).await
            }
            result => result,
        }
        .map_err(|status| self.explain(status))
    }

    async fn unary<C: EtcdCall>(&self, link: &Link, request: C, token: &Token) -> Result<C::Reply, tonic::Status> {
        let (mut grpc, path) = (link.grpc(self.remote.max_reply), PathAndQuery::from_static(C::PATH));
        let reply = grpc.unary(wrap(request, token), path, ProstCodec::default()).await?.into_inner();
        self.term.fetch_max(C::header(&reply).raft_term, Relaxed);
        Ok(reply)
    }

    async fn token(&self, link: &Link) -> Result<Token> {
        let Some(login) = &self.login else { return Ok(None) };
        // Held across the login, which costs the server a slow hash, so that waiting calls share it.
        let mut held = self.token.lock().await;
        if let Some(token) = &*held {
            return Ok(token.clone());
        }
        let token = match self.unary(link, login.clone(), &None).await {
            Ok(reply) => Some(reply.token.parse().map_err(|_| Status::Corrupt.error("etcd's token is not text"))?),
            Err(status) if status.message() == "etcdserver: authentication is not enabled" => None,
            Err(status) => return Err(self.explain(status)),
        };
        self.logins.inc();
        Ok(held.insert(token).clone())
    }

    /// etcd gives one code to several errors, and its own client tells them apart by their fixed messages.
    pub fn explain(&self, status: tonic::Status) -> Error {
        let text = match std::error::Error::source(&status) {
            Some(source) => causes(source),
            None => format!("{} (gRPC {:?})", status.message(), status.code()),
        };
        let from_etcd = status.message().starts_with("etcdserver:");
        match status.code() {
            _ if wants_login(&status) => Status::Denied.error(format!("{text}; see options user and password")),
            Code::PermissionDenied => Status::Denied.error(text),
            Code::InvalidArgument if status.message().starts_with("etcdserver: authentication failed") => {
                Status::Denied.error(text)
            }
            Code::InvalidArgument => Error::invalid(text),
            // A lease that is gone.
            Code::NotFound => Status::NotFound.error(text),
            // A revision that is compacted or has not come, or a lease that exists.
            Code::OutOfRange | Code::FailedPrecondition if from_etcd => Status::Conflict.error(text),
            Code::OutOfRange => self.remote.reply_too_large(),
            Code::ResourceExhausted if from_etcd => Status::Busy.error(text),
            // Larger than the member's gRPC layer takes.
            Code::ResourceExhausted => Error::invalid(text),
            Code::Unimplemented => Status::Unsupported.error(text),
            _ => Error::transient(text),
        }
    }
}

/// Sending the write again could undo another writer's, and calling it done could lose it.
pub fn unknown_outcome() -> Error {
    let text = "a reply was lost while another writer changed the key, so this write may or may not have taken effect";
    Status::Unavailable.error(text).with_retry(Retry::Never)
}

fn wants_login(status: &tonic::Status) -> bool {
    status.code() == Code::Unauthenticated
        || ["user name is empty", "revision of auth store is old", "revision in header is old", "invalid auth token"]
            .iter()
            .any(|message| status.message().ends_with(message))
}

fn wrap<T>(message: T, token: &Token) -> tonic::Request<T> {
    let mut request = tonic::Request::new(message);
    // A member that is cut off then fails calls and streams, rather than keeping silent.
    request.metadata_mut().insert("hasleader", AsciiMetadataValue::from_static("true"));
    if let Some(token) = token {
        request.metadata_mut().insert("token", token.clone());
    }
    request
}

async fn within<T>(limit: Duration, attempt: impl Future<Output = Result<T>>) -> Result<T> {
    tokio::time::timeout(limit, attempt).await.unwrap_or_else(|_| {
        let text = format!("no answer within {} (option attempt_timeout)", format_duration(limit));
        Err(Status::Timeout.error(text).with_retry(Retry::Backoff))
    })
}

fn connector(options: &mut Options) -> Result<Option<TlsConnector>> {
    let (ca_bundle, identity) = (tls::Bundle::from_options(options), tls::identity(options)?);
    if !(options.flag("tls", false)? || ca_bundle.is_some() || identity.is_some()) {
        return Ok(None);
    }
    let builder = tls::client_config(ca_bundle.as_ref(), Vec::new())?;
    let mut config = match identity {
        Some(identity) => builder.with_client_cert_resolver(identity),
        None => builder.with_no_client_auth(),
    };
    config.alpn_protocols = vec![b"h2".to_vec()];
    Ok(Some(Arc::new(config).into()))
}
