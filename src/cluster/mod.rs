//! Cluster storage: a small key-value store with TTLs and watches, and TensorRT-LLM's worker registry on top of it.

mod backend;
mod client;
mod etcd;
mod feed;
mod protocol;
mod registry;
mod server;
mod watch;

use std::future::Future;
use std::sync::Arc;
use std::time::Duration;

use self::backend::{Backend, LONGEST_TTL, Write, check_key, check_prefix};
pub use self::registry::{Changes, Role, Router, Worker};
use self::server::Server;
pub use self::server::{HttpStatus, Mounted};
pub use self::watch::Watch;
use crate::runtime::codes::*;
use crate::runtime::units::{GIB, MIB, format_size};
use crate::runtime::{Entry, Error, Job, Launch, Operation, Options, Output, Result, Scope, Status, Submit};

const SERVICE: &str = "cluster";

const SET: Operation = Operation { name: "set", flags: FERRY_FLAG_CREATE_ONLY, priority: FERRY_PRIORITY_PUT };
const GET: Operation = Operation { name: "get", flags: 0, priority: FERRY_PRIORITY_GET };
const DELETE: Operation = Operation { name: "delete", flags: 0, priority: FERRY_PRIORITY_PUT };
const EXPIRE: Operation = Operation { name: "expire", flags: 0, priority: FERRY_PRIORITY_PUT };
const GET_PREFIX: Operation =
    Operation { name: "get_prefix", flags: FERRY_FLAG_KEYS_ONLY, priority: FERRY_PRIORITY_LOOKUP };
const ANSWER: Operation = Operation { name: "answer", flags: 0, priority: FERRY_PRIORITY_GET };

pub struct Cluster {
    scope: Arc<Scope>,
    backend: Arc<dyn Backend>,
    server: Option<Arc<Server>>,
    max_value: u64,
}

/// The options that every backend takes.
struct CommonSettings {
    timeout: Option<Duration>,
    max_value: u64,
}

impl CommonSettings {
    fn new(options: &mut Options) -> Result<Self> {
        Ok(Self {
            timeout: options.time_limit("timeout", Some(Duration::from_secs(10)))?,
            max_value: options.size("max_value", MIB, 1..=GIB)?,
        })
    }
}

impl Cluster {
    /// A client of a store in another process. Nothing is sent until it is used.
    pub fn open(runtime: &Arc<Scope>, url: &str, mut options: Options) -> Result<Self> {
        let runtime = &runtime.labelled(&mut options)?;
        let common = CommonSettings::new(&mut options)?;
        let remote = backend::RemoteSettings::new(&mut options)?;
        let (scheme, rest) = split_url(url)?;
        let backend: Arc<dyn Backend> = match scheme.as_str() {
            "etcd" => Arc::new(etcd::Etcd::new(rest, remote, &mut options, &runtime.runtime().metrics)?),
            "http" | "https" => Arc::new(client::Client::new(runtime.runtime(), &scheme, rest, remote, &mut options)?),
            _ => return Err(Error::invalid(format!("a cluster URL is http://, https:// or etcd://, not {scheme}://"))),
        };
        options.finish()?;
        let scope = runtime.child(SERVICE, format!("{scheme}://{rest}"), common.timeout)?;
        Ok(Self { scope, backend, server: None, max_value: common.max_value })
    }

    /// A store in this process, which listens on `url` if there is one.
    pub fn serve(runtime: &Arc<Scope>, url: Option<&str>, mut options: Options) -> Result<Self> {
        let runtime = &runtime.labelled(&mut options)?;
        let common = CommonSettings::new(&mut options)?;
        let (scope, server) = Server::start(runtime, url, common.timeout, options)?;
        Ok(Self { scope, backend: server.store(), server: Some(server), max_value: common.max_value })
    }

    pub fn close(&self) -> Status {
        self.scope.close()
    }

    /// Empty for an embedded store that does not listen.
    pub fn url(&self) -> &str {
        if self.scope.name() == server::UNLISTED { "" } else { self.scope.name() }
    }

    pub fn set(&self, key: &str, value: &str, ttl_ms: i64, submit: Submit) -> Result<Launch> {
        if value.len() as u64 > self.max_value {
            let (len, limit) = (value.len(), format_size(self.max_value));
            return Err(Error::invalid(format!("the value has {len} bytes, above {limit} (option max_value)")));
        }
        let value = value.to_owned();
        check_key(key)?;
        self.run(SET, key, submit, move |backend, key, job| async move {
            let create_only = job.has_flag(FERRY_FLAG_CREATE_ONLY);
            match backend.set(Write { key: &key, value: &value, ttl: ttl(ttl_ms), create_only }).await? {
                true => Ok(value.len() as u64),
                false => Err(Status::Conflict.error("the key exists")),
            }
        })
    }

    pub fn get(&self, key: &str, submit: Submit) -> Result<Launch> {
        check_key(key)?;
        self.run(GET, key, submit, |backend, key, job| async move {
            let value = backend.get(&key).await?.ok_or_else(missing)?;
            job.set_output(Output::default().with_data(&*value));
            Ok(value.len() as u64)
        })
    }

    pub fn delete(&self, key: &str, submit: Submit) -> Result<Launch> {
        check_key(key)?;
        self.run(DELETE, key, submit, |backend, key, _| async move {
            backend.delete(&key).await?.then_some(0).ok_or_else(missing)
        })
    }

    pub fn expire(&self, key: &str, ttl_ms: i64, submit: Submit) -> Result<Launch> {
        check_key(key)?;
        self.run(EXPIRE, key, submit, move |backend, key, _| async move {
            let found = match ttl(ttl_ms) {
                Some(ttl) => backend.expire(&key, ttl).await?,
                None => backend.delete(&key).await?,
            };
            found.then_some(0).ok_or_else(missing)
        })
    }

    pub fn get_prefix(&self, prefix: &str, submit: Submit) -> Result<Launch> {
        check_prefix(prefix)?;
        self.run(GET_PREFIX, prefix, submit, |backend, prefix, job| async move {
            let listing = backend.list(&prefix, job.has_flag(FERRY_FLAG_KEYS_ONLY)).await?;
            let bytes = listing.values().map(|value| value.len() as u64).sum();
            let entries = listing.into_iter().map(|(key, value)| Entry {
                name: key.to_vec(),
                data: value.to_vec(),
                ..Entry::default()
            });
            job.set_output(Output::default().with_entries(entries.collect()));
            Ok(bytes)
        })
    }

    /// Answers an HTTP request that reached the host's own server.
    pub fn answer(&self, request: Mounted, submit: Submit) -> Result<Launch> {
        let server = self.server.clone().ok_or_else(|| {
            Status::Unsupported.error("only a store that was made by ferry_cluster_serve can answer requests")
        })?;
        server.check_mountable()?;
        let request = server.adopt(request, submit.timeout.unwrap_or(self.scope.default_timeout()));
        self.scope.submit_one(ANSWER, submit, |job| async move {
            let (status, body) = server.answer_adopted(request).await?;
            job.set_output(Output::default().with_data(&*body).with_object(Arc::new(status)));
            Ok(body.len() as u64)
        })
    }

    /// `subject` is the key or prefix, which errors name.
    fn run<F>(
        &self,
        operation: Operation,
        subject: &str,
        submit: Submit,
        work: impl FnOnce(Arc<dyn Backend>, Arc<str>, Job) -> F + Send + 'static,
    ) -> Result<Launch>
    where
        F: Future<Output = Result<u64>> + Send + 'static,
    {
        let (backend, scope, subject) = (self.backend.clone(), self.scope.clone(), Arc::<str>::from(subject));
        self.scope.submit_one(operation, submit, move |job| async move {
            work(backend, subject.clone(), job)
                .await
                .map_err(|error| error.context(format_args!("{} '{subject:.200}' on {}", operation.name, scope.name())))
        })
    }
}

fn missing() -> Error {
    Status::NotFound.error("no such key")
}

fn ttl(ms: i64) -> Option<Duration> {
    (ms > 0).then(|| Duration::from_millis(ms as u64).min(LONGEST_TTL))
}

/// The scheme in lower case, and what follows it without a closing slash. Errors leave out what may be a secret.
fn split_url(url: &str) -> Result<(String, &str)> {
    let (scheme, rest) = (url.trim().split_once("://"))
        .filter(|(scheme, _)| scheme.bytes().all(|byte| byte.is_ascii_alphanumeric()))
        .ok_or_else(|| Error::invalid("a cluster URL starts with http://, https:// or etcd://"))?;
    if rest.contains(['@', '?', '#']) {
        return Err(Error::invalid("a cluster URL holds no user, password, query or fragment; pass them as options"));
    }
    Ok((scheme.to_ascii_lowercase(), rest.trim_end_matches('/')))
}

/// Splits `host`, `host:port` or `[v6]:port`. The host comes back without brackets. The error leaves out the
/// address, which may be a password that lost its `@`.
fn split_address(address: &str, default_port: u16) -> Result<(&str, u16)> {
    let (host, port) = match address.rsplit_once(':').filter(|_| !address.ends_with(']')) {
        Some((host, port)) => (host, port.parse().ok()),
        None => (address, Some(default_port)),
    };
    let host = match host.strip_prefix('[').and_then(|host| host.strip_suffix(']')) {
        Some(inner) => inner.parse::<std::net::Ipv6Addr>().is_ok().then_some(inner),
        None => {
            Some(host).filter(|host| host.bytes().all(|byte| byte.is_ascii_alphanumeric() || b".-_".contains(&byte)))
        }
    };
    (host.filter(|host| !host.is_empty()).zip(port))
        .ok_or_else(|| Error::invalid("an address in the URL is not of the form host:port or [IPv6]:port"))
}
