//! The HTTP client, for Ferry's server and TensorRT-LLM's.
//!
//! Those servers send status 400 with every false or empty answer, and TensorRT-LLM also sends it for bad input. So a
//! reply is an answer if it has a `result`, and a failure if it has none.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;
use futures_util::TryStreamExt;
use http::header::{AUTHORIZATION, CONTENT_TYPE};
use http::{HeaderValue, Method, Request, StatusCode, Uri};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;
use tokio::sync::Semaphore;

use super::backend::{Backend, Blob, Listing, Position, RemoteSettings, Write, backoff, whole_seconds};
use super::feed::Feed;
use super::protocol::{self, Update, WATCH_PATH};
use super::split_address;
use crate::net::{self as transport, ExtraStallTimeout};
use crate::runtime::units::format_duration;
use crate::runtime::{Env, Error, Options, Result, Retry, Shared, Status};

const ATTEMPTS: u32 = 3;
/// Short enough for the idle limits of proxies, and for noticing a frozen server.
const LONG_POLL: Duration = Duration::from_secs(5);

#[derive(Clone)]
pub struct Client {
    transport: Arc<transport::Client>,
    base: String,
    authorization: Option<HeaderValue>,
    remote: RemoteSettings,
    poll_interval: Duration,
    /// Long polls do not count, or they could keep all other calls waiting.
    connections: Arc<Semaphore>,
}

struct HttpCall {
    method: Method,
    target: String,
    body: Bytes,
    /// A second try gives the same answer even if the first took effect.
    repeatable: bool,
    ttl: Option<Duration>,
    /// How long the server is asked to hold its reply.
    hold: Option<Duration>,
}

impl HttpCall {
    fn get(path: &str, parameters: &[(&str, &str)]) -> Self {
        let query = form_urlencoded::Serializer::new(String::new()).extend_pairs(parameters).finish();
        let target = if query.is_empty() { path.to_owned() } else { format!("{path}?{query}") };
        Self { method: Method::GET, target, body: Bytes::new(), repeatable: true, ttl: None, hold: None }
    }
}

impl Client {
    pub fn new(
        runtime: &Shared,
        scheme: &str,
        rest: &str,
        remote: RemoteSettings,
        options: &mut Options,
    ) -> Result<Self> {
        split_address(rest.split('/').next().unwrap_or_default(), 80)?;
        let base = format!("{scheme}://{rest}");
        base.parse::<Uri>().map_err(|error| Error::invalid(format!("the URL is malformed: {error}")))?;
        if scheme == "http" && options.text("ca_bundle").is_some() {
            return Err(Error::option("ca_bundle", "needs an https:// URL: http:// sends all in the clear"));
        }
        let authorization = protocol::token(options)?.map(|token| {
            let mut value = HeaderValue::from_str(&format!("Bearer {token}")).expect("a token is printable ASCII");
            value.set_sensitive(true);
            value
        });
        Ok(Self {
            // A proxy in the environment is for the way out of a cluster, and TensorRT-LLM ignores it too.
            transport: transport::Client::new(runtime, options, &Env::default(), None)?,
            base,
            authorization,
            remote,
            poll_interval: options.period("poll_interval", Duration::from_millis(500))?,
            connections: Arc::new(Semaphore::new(options.count("max_connections", 32, 1..=4096)?)),
        })
    }

    async fn call<T: DeserializeOwned>(&self, call: HttpCall) -> Result<T> {
        let _seat = if call.hold.is_none() { Some(self.connections.acquire().await) } else { None };
        let (mut backoff, mut attempt) = (backoff(Duration::from_secs(1)), 1);
        loop {
            let patience = call.repeatable.then(|| self.remote.patience(call.ttl) * attempt);
            let error = match self.attempt(&call, patience).await {
                Ok(result) => return Ok(result),
                Err(error) => error,
            };
            match error.retry {
                Retry::Now if attempt < ATTEMPTS => {}
                // A watch has its own loop, which must learn of each failure.
                Retry::Backoff if attempt < ATTEMPTS && call.repeatable && call.hold.is_none() => {
                    tokio::time::sleep(backoff.next_jittered()).await;
                }
                _ if attempt == 1 => return Err(error),
                _ => return Err(error.context(format_args!("after {attempt} attempts"))),
            }
            log::debug!("trying {} again: {error}", self.base);
            attempt += 1;
        }
    }

    async fn attempt<T: DeserializeOwned>(&self, call: &HttpCall, patience: Option<Duration>) -> Result<T> {
        let hold = call.hold.unwrap_or_default();
        let mut request = Request::builder().method(&call.method).uri(format!("{}{}", self.base, call.target));
        if !call.body.is_empty() {
            request = request.header(CONTENT_TYPE, "application/json");
        }
        if let Some(authorization) = &self.authorization {
            request = request.header(AUTHORIZATION, authorization);
        }
        let payload = if call.body.is_empty() { Default::default() } else { call.body.clone().into() };
        let request =
            request.extension(ExtraStallTimeout(hold)).body(payload).map_err(|e| Error::invalid(e.to_string()))?;
        let head = self.transport.send(request);
        let response = match patience {
            None => head.await?,
            Some(patience) => tokio::time::timeout(patience + hold, head).await.map_err(|_| {
                let text = format!("no answer within {} (option attempt_timeout)", format_duration(patience));
                Status::Timeout.error(text).with_retry(Retry::Backoff)
            })??,
        };
        let (status, mut download, mut body) = (response.status(), response.into_body(), Vec::new());
        while let Some(frame) = download.try_next().await? {
            if (body.len() + frame.len()) as u64 > self.remote.max_reply {
                return Err(self.remote.reply_too_large());
            }
            body.extend_from_slice(&frame);
        }
        interpret(status, &body)
    }

    async fn long_poll(&self, prefix: &str, feed: &Feed, position: &mut Option<Position>) -> Result<Infallible> {
        // The first poll is answered at once, which tells the feed that the server is back.
        let mut hold = Duration::ZERO;
        loop {
            let (cursor, wait_ms) =
                (position.map(Position::to_cursor).unwrap_or_default(), hold.as_millis().to_string());
            let call = HttpCall::get(WATCH_PATH, &[("key_prefix", prefix), ("cursor", &cursor), ("wait_ms", &wait_ms)]);
            let update: Update<String> = match self.call(HttpCall { hold: Some(hold), ..call }).await {
                // More history than fits in one reply; the keys themselves may. A 429 is `Throttled`.
                Err(error) if error.status == Status::Busy && error.retry == Retry::Never && position.is_some() => {
                    (*position, hold) = (None, Duration::ZERO);
                    continue;
                }
                result => result?,
            };
            let next = Position::from_cursor(&update.cursor).filter(|_| update.snapshot || position.is_some());
            *position = Some(next.ok_or_else(|| Status::Corrupt.error("the long poll's reply has a bad cursor"))?);
            let events = update.events.into_iter().map(|(key, value)| (blob(key), value.map(blob)));
            if update.snapshot {
                feed.replace(events.filter_map(|(key, value)| Some((key, value?))).collect());
            } else {
                feed.apply(events);
            }
            feed.connected();
            hold = LONG_POLL;
        }
    }
}

fn blob(text: String) -> Blob {
    text.into_bytes().into()
}

fn interpret<T: DeserializeOwned>(status: StatusCode, body: &[u8]) -> Result<T> {
    #[derive(Deserialize)]
    #[serde(bound = "T: DeserializeOwned")]
    struct Envelope<T> {
        // Without this, serde would take an absent member for null, and so an error for a missing key.
        #[serde(deserialize_with = "T::deserialize")]
        result: T,
    }
    if matches!(status.as_u16(), 200 | 400)
        && body.trim_ascii_start().starts_with(b"{")
        && let Ok(Envelope { result }) = serde_json::from_slice(body)
    {
        return Ok(result);
    }
    let json = serde_json::from_slice::<Value>(body).unwrap_or_default();
    let said = match json.get("error").or(json.get("detail")) {
        Some(Value::String(text)) => text.clone(),
        Some(other) => other.to_string(),
        None => String::from_utf8_lossy(&body[..body.len().min(300)]).into_owned(),
    };
    let text = format!("HTTP {}: {said:.300}", status.as_u16());
    Err(match status.as_u16() {
        200..=299 => Status::Corrupt.error(format!("the reply has no usable result: {text}")),
        401 | 403 => Status::Denied.error(text),
        429 => Status::Busy.error(text).with_retry(Retry::Throttled),
        300..=399 | 404 | 405 | 501 => Status::Unsupported.error(format!("the server lacks this route: {text}")),
        408 | 500.. => Error::transient(text),
        _ => Error::invalid(text),
    })
}

#[async_trait]
impl Backend for Client {
    async fn set(&self, write: Write<'_>) -> Result<bool> {
        let body = serde_json::json!({
            "key": write.key,
            "value": write.value,
            "ttl": write.ttl.map_or(-1, whole_seconds),
            "overwrite_if_exists": !write.create_only,
        });
        let (body, repeatable) = (body.to_string().into(), !write.create_only);
        self.call(HttpCall { method: Method::POST, body, repeatable, ttl: write.ttl, ..HttpCall::get("/set", &[]) })
            .await
    }

    async fn get(&self, key: &str) -> Result<Option<Blob>> {
        Ok(self.call::<Option<String>>(HttpCall::get("/get", &[("key", key)])).await?.map(blob))
    }

    async fn delete(&self, key: &str) -> Result<bool> {
        self.call(HttpCall { method: Method::DELETE, repeatable: false, ..HttpCall::get("/delete", &[("key", key)]) })
            .await
    }

    async fn expire(&self, key: &str, ttl: Duration) -> Result<bool> {
        let call = HttpCall::get("/expire", &[("key", key), ("ttl", &whole_seconds(ttl).to_string())]);
        self.call(HttpCall { ttl: Some(ttl), ..call }).await
    }

    async fn list(&self, prefix: &str, keys_only: bool) -> Result<Listing> {
        let call =
            HttpCall::get("/get_prefix", &[("key_prefix", prefix), ("keys_only", if keys_only { "1" } else { "0" })]);
        // TensorRT-LLM's server can hold a null, which its /get cannot tell from a missing key.
        let rows: BTreeMap<String, Option<String>> = self.call(call).await?;
        Ok(rows.into_iter().filter_map(|(key, value)| Some((blob(key), blob(value?)))).collect())
    }

    async fn follow(&self, prefix: &str, feed: &Arc<Feed>, position: &mut Option<Position>) -> Result<Infallible> {
        let Err(error) = self.long_poll(prefix, feed, position).await;
        if error.status != Status::Unsupported {
            return Err(error);
        }
        log::debug!("{} has no long poll, so it is listed every {}", self.base, format_duration(self.poll_interval));
        *position = None;
        loop {
            feed.replace(self.list(prefix, false).await?);
            feed.connected();
            tokio::time::sleep(self.poll_interval).await;
        }
    }

    fn dedicated(self: Arc<Self>) -> Arc<dyn Backend> {
        Arc::new(Self { connections: Arc::new(Semaphore::new(1)), ..Self::clone(&self) })
    }
}
