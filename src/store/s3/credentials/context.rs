//! What reqsign's providers see of the world: our transport, the variables from the time of opening, and files read
//! off the I/O threads.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http::{Request, Response};
use parking_lot::Mutex;
use reqsign_aws_v4::Credential;
use reqsign_core::{Context, FileRead, HttpSend, ProvideCredential, StaticEnv};

use crate::net::{Client, Payload};
use crate::runtime::units::format_duration;
use crate::runtime::{Env, Error, Result, Retry, Status, causes, read_secret, threads};
use crate::store::s3::sign::AwsLc;

const MAX_REPLY: usize = 1 << 20;

#[derive(Clone)]
pub struct ProviderContext {
    http: Arc<Client>,
    env: Arc<Env>,
    /// For each request.
    limit: Duration,
    /// Some providers drop the cause when a request gets no reply.
    unanswered: Arc<Mutex<Option<Error>>>,
    /// Providers do not all see a server's passing trouble for what it is.
    last_status: Arc<Mutex<u16>>,
}

impl ProviderContext {
    pub fn new(http: &Arc<Client>, env: &Env, limit: Duration) -> Self {
        let env = Arc::new(env.clone());
        Self { http: http.clone(), env, limit, unanswered: Arc::default(), last_status: Arc::default() }
    }

    pub fn context(&self) -> Context {
        let env = StaticEnv { home_dir: self.env.first(&["HOME"]).map(Into::into), envs: self.env.0.clone() };
        let context = Context::new().with_crypto(AwsLc).with_env(env);
        context.with_http_send(self.clone()).with_file_read(self.clone())
    }

    /// True if any request got a reply.
    pub fn was_answered(&self) -> bool {
        *self.last_status.lock() != 0
    }

    pub async fn ask(&self, provider: impl ProvideCredential<Credential = Credential>) -> Result<Credential> {
        let is_whole = |found: &Credential| !found.access_key_id.is_empty() && !found.secret_access_key.is_empty();
        match provider.provide_credential(&self.context()).await {
            Ok(found) => found.filter(is_whole).ok_or_else(|| Status::Denied.error("it gave no keys")),
            Err(error) => Err(self.unanswered.lock().take().unwrap_or_else(|| {
                let text = format!("{:.400}", causes(&error));
                let may_pass = error.is_retryable() || matches!(*self.last_status.lock(), 429 | 500..);
                if may_pass { Error::transient(text) } else { Status::Denied.error(text) }
            })),
        }
    }

    pub async fn send(&self, request: Request<Bytes>) -> Result<Response<Bytes>> {
        let host = request.uri().host().unwrap_or_default().to_owned();
        let too_slow = |_| Err(Error::transient(format!("no reply from {host} in {}", format_duration(self.limit))));
        tokio::time::timeout(self.limit, self.exchange(request)).await.unwrap_or_else(too_slow)
    }

    async fn exchange(&self, request: Request<Bytes>) -> Result<Response<Bytes>> {
        let response = match self.http.send(request.clone().map(Payload::from)).await {
            Err(error) if error.retry == Retry::Now => self.http.send(request.map(Payload::from)).await?,
            result => result?,
        };
        let (head, body) = response.into_parts();
        *self.last_status.lock() = head.status.as_u16();
        Ok(Response::from_parts(head, body.bytes(MAX_REPLY).await?))
    }
}

/// The variables hold secrets.
impl fmt::Debug for ProviderContext {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("ProviderContext")
    }
}

impl HttpSend for ProviderContext {
    async fn http_send(&self, request: Request<Bytes>) -> reqsign_core::Result<Response<Bytes>> {
        self.send(request).await.inspect_err(|error| *self.unanswered.lock() = Some(error.clone())).map_err(foreign)
    }
}

impl FileRead for ProviderContext {
    async fn file_read(&self, path: &str) -> reqsign_core::Result<Vec<u8>> {
        read_token(path.to_owned()).await.map(String::into_bytes).map_err(foreign)
    }
}

pub async fn read_token(path: String) -> Result<String> {
    threads::blocking(move || read_secret(&path).map_err(|error| Error::from(error).context(path))).await
}

fn foreign(error: Error) -> reqsign_core::Error {
    reqsign_core::Error::unexpected(error.message)
}
