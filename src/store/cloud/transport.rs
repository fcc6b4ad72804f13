//! Carries object_store's requests on our HTTP client.

use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;
use futures_util::StreamExt;
use http::header::{ACCEPT_ENCODING, AUTHORIZATION, CONTENT_LENGTH, CONTENT_RANGE, RANGE};
use http::{HeaderMap, HeaderValue, Method, Response};
use http_body::Frame;
use http_body_util::BodyExt;
use object_store::ClientOptions;
use object_store::client::{
    HttpClient, HttpConnector, HttpError, HttpErrorKind, HttpRequest, HttpResponse, HttpResponseBody, HttpService,
};
use parking_lot::Mutex;

use super::azure::{Signer, with_trimmed_token};
use super::tokens::{Token, Tokens};
use super::{failure, gcs};
use crate::net::{Client, Download, ExtraStallTimeout};
use crate::runtime::{Error, Result, Retry, Status};
use crate::store::{Payload, foreign_reply};

/// For all but an object's own bytes. A page of the longest names fits several times over.
const MAX_DOCUMENT: usize = 16 << 20;
const SLOW_CALL: Duration = Duration::from_secs(120);

tokio::task_local! {
    static CALL: Arc<CloudCall>;
}

/// What one call needs that object_store has no argument for. The transport adds it to the request.
#[derive(Default)]
pub struct CloudCall {
    headers: HeaderMap,
    /// object_store takes a body only as a whole, in memory.
    payload: Mutex<Option<Payload>>,
    is_streamed: bool,
    is_slow: bool,
    reply: Mutex<Response<Bytes>>,
}

impl CloudCall {
    pub fn header(mut self, name: &'static str, value: Option<&str>) -> Result<Self> {
        if let Some(value) = value {
            let refused = || Error::invalid(format!("{value:?} cannot be sent as {name}"));
            self.headers.insert(name, value.parse().ok().filter(|_| value.is_ascii()).ok_or_else(refused)?);
        }
        Ok(self)
    }

    pub fn sending(mut self, payload: Payload) -> Self {
        self.headers.insert(CONTENT_LENGTH, payload.len.into());
        Self { payload: Mutex::new(Some(payload)), ..self }
    }

    pub fn streaming(self) -> Self {
        Self { is_streamed: true, ..self }
    }

    pub fn patiently(self) -> Self {
        Self { is_slow: true, ..self }
    }

    pub async fn run<T>(self, work: impl Future<Output = object_store::Result<T>>) -> Result<T> {
        Ok(self.run_for_reply(work).await?.0)
    }

    /// Also gives the reply as it came.
    pub async fn run_for_reply<T>(
        self,
        work: impl Future<Output = object_store::Result<T>>,
    ) -> Result<(T, Response<Bytes>)> {
        let call = Arc::new(self);
        let value = CALL.scope(call.clone(), work).await.map_err(failure::from_client)?;
        Ok((value, std::mem::take(&mut call.reply.lock())))
    }
}

#[derive(Clone)]
pub enum Peer {
    Gcs,
    Azure(Option<Arc<Signer>>),
    /// A token service.
    Identity,
}

#[derive(Clone)]
pub struct Transport {
    pub http: Arc<Client>,
    pub peer: Peer,
    /// Told when the store refuses one.
    pub tokens: Option<Arc<Tokens>>,
}

impl Transport {
    /// A reply that is not a success comes back as an error.
    pub async fn send(&self, mut request: HttpRequest) -> Result<HttpResponse> {
        let is_identity = matches!(self.peer, Peer::Identity);
        let call = CALL.try_with(Arc::clone).unwrap_or_default();
        request.headers_mut().extend(call.headers.clone());
        self.address(&mut request, &call).await?;
        if call.is_slow {
            request.extensions_mut().insert(ExtraStallTimeout(SLOW_CALL));
        }
        let (is_ranged, method) = (request.headers().contains_key(RANGE), request.method().clone());
        let (authorization, is_azure_metadata) =
            (request.headers().get(AUTHORIZATION).cloned(), request.headers().contains_key("metadata"));
        let is_whole_put = method == Method::PUT
            && call.payload.lock().is_some()
            && !request.uri().query().is_some_and(|it| it.contains("comp=block"));
        let (head, body) = request.into_parts();
        let streamed = call.payload.lock().take();
        let payload = match streamed {
            Some(payload) => payload,
            None => {
                let body = body.collect().await.map_err(|error| Status::Internal.error(error.to_string()))?.to_bytes();
                if is_identity { with_trimmed_token(body)? } else { body }.into()
            }
        };
        let is_for_metadata = ["metadata", "metadata-flavor"].iter().any(|name| head.headers.contains_key(*name));
        let http = match self.peer {
            Peer::Identity if is_for_metadata => self.http.for_metadata(),
            Peer::Identity => self.http.for_other_hosts(),
            _ => self.http.clone(),
        };
        let sent = http.send(http::Request::from_parts(head, payload)).await;
        let named = |error: Error| if is_identity { error.context("cannot get credentials") } else { error };
        let (mut head, body) = sent.map_err(named)?.into_parts();
        if !head.status.is_success() {
            let document = body.bytes(64 << 10).await.unwrap_or_default();
            if is_identity {
                return Err(named(failure::from_identity(&head, &document, is_azure_metadata)));
            }
            foreign_reply::check_failure(&method, &head, &document)?;
            let error = failure::from_store(&head, &document);
            let is_mended = head.status == 401 && self.replace_token(authorization).await;
            return Err(if is_mended { error.with_retry(Retry::Now) } else { error });
        }
        if call.is_streamed || is_whole_put || matches!(method, Method::HEAD | Method::DELETE) {
            foreign_reply::check_success(&method, &head)?;
        }
        gcs::check_encoding(&mut head.headers)?;
        if is_ranged && !has_bytes(&head.headers) {
            return Err(Status::SizeMismatch.error("the server did not answer with a range"));
        }
        if is_ranged && !ends_inside(text(&head.headers, "content-range")) {
            return Err(Error::transient("the server's reply has a malformed Content-Range"));
        }
        if call.is_streamed {
            return Ok(Response::from_parts(head, HttpResponseBody::new(Body(Mutex::new(body)))));
        }
        let document = body.bytes(MAX_DOCUMENT).await?;
        if method != Method::GET && document.windows(7).any(|tag| tag == b"<Error>") {
            return Err(failure::from_store(&head, &document));
        }
        *call.reply.lock() = Response::from_parts(head.clone(), document.clone());
        Ok(Response::from_parts(head, document.into()))
    }

    /// True if there is now another token than the one that was refused.
    async fn replace_token(&self, authorization: Option<HeaderValue>) -> bool {
        let bearer = authorization.as_ref().and_then(|value| value.to_str().ok()?.strip_prefix("Bearer "));
        let Some((tokens, bearer)) = self.tokens.as_ref().zip(bearer) else { return false };
        tokens.replace(&Token { bearer: bearer.to_owned(), expiry: None }).await.unwrap_or(false)
    }

    async fn address(&self, request: &mut HttpRequest, call: &CloudCall) -> Result<()> {
        match &self.peer {
            Peer::Gcs => {
                let reads_object = call.is_streamed || request.method() == Method::HEAD;
                let headers = request.headers_mut();
                // Or an object that is stored compressed would come inflated, with no length and no regard for ranges.
                if reads_object {
                    headers.insert(ACCEPT_ENCODING, HeaderValue::from_static("gzip"));
                }
                // object_store sends an empty token with an anonymous write.
                if text(headers, "authorization").trim() == "Bearer" {
                    headers.remove(AUTHORIZATION);
                }
            }
            // Only a key's signature covers the headers that a call adds.
            Peer::Azure(Some(signer)) if text(request.headers(), "authorization").starts_with("SharedKey") => {
                signer.sign(request).await?;
            }
            _ => {}
        }
        Ok(())
    }
}

/// Azurite answers a range that starts at the end with one that is empty.
fn has_bytes(headers: &HeaderMap) -> bool {
    headers.contains_key(CONTENT_RANGE) && text(headers, "content-length") != "0"
}

/// object_store adds one to the last position without a check for overflow.
fn ends_inside(content_range: &str) -> bool {
    let numbers = content_range.split_once('-').and_then(|(_, rest)| rest.split_once('/'));
    numbers.is_some_and(|(last, size)| matches!((last.parse::<u64>(), size.parse()), (Ok(a), Ok(b)) if a < b))
}

/// Empty if the header is missing.
pub fn text<'a>(headers: &'a HeaderMap, name: &str) -> &'a str {
    headers.get(name).and_then(|value| value.to_str().ok()).unwrap_or_default()
}

impl fmt::Debug for Transport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Transport")
    }
}

impl HttpConnector for Transport {
    fn connect(&self, _: &ClientOptions) -> object_store::Result<HttpClient> {
        Ok(HttpClient::new(self.clone()))
    }
}

#[async_trait]
impl HttpService for Transport {
    async fn call(&self, request: HttpRequest) -> Result<HttpResponse, HttpError> {
        self.send(request).await.map_err(carry)
    }
}

/// `failure::from_client` finds the error again.
fn carry(error: Error) -> HttpError {
    HttpError::new(HttpErrorKind::Unknown, error)
}

/// The lock is never taken: it is there because object_store wants a body that is `Sync`.
struct Body(Mutex<Download>);

impl http_body::Body for Body {
    type Data = Bytes;
    type Error = HttpError;

    fn poll_frame(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Result<Frame<Bytes>, HttpError>>> {
        self.0.get_mut().poll_next_unpin(cx).map_ok(Frame::data).map_err(carry)
    }
}
