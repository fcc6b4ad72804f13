//! Carries one rusoto call over our transport, and adds what rusoto lacks: conditions, errors that keep their cause,
//! and checks on a reply before its parsers, which trust the server, get to see it.

use std::panic::AssertUnwindSafe;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use bytes::Bytes;
use futures_util::{FutureExt, StreamExt, TryStreamExt, stream};
use http::header::{CONTENT_LENGTH, IF_MATCH, IF_NONE_MATCH};
use http::{HeaderMap, HeaderName, HeaderValue, Method};
use rusoto_core::request::{DispatchSignedRequest, DispatchSignedRequestFuture, HttpDispatchError, HttpResponse};
use rusoto_core::signature::{SignedRequest, SignedRequestPayload};
use rusoto_core::{ByteStream, Region, RusotoError};
use rusoto_s3::S3Client;

use super::bucket::Outgoing;
use super::get::{CHECKSUM_HEADER, LAYERS_HEADER};
use super::service::Service;
use super::{failure, malformed};
use crate::runtime::{Error, Result};
use crate::store::{Condition, Payload};

/// A page of 1,000 of the longest keys, all escaped, is about 3.5 MB.
const MAX_XML: usize = 16 << 20;
/// Some servers say nothing while they join or copy a large object.
const ASSEMBLY_TIME: Duration = Duration::from_secs(120);
/// rusoto unwraps the headers that it parses, so it gets only those that we use.
const PASSED_HEADERS: [&str; 5] = ["content-length", "etag", "last-modified", CHECKSUM_HEADER, LAYERS_HEADER];

pub struct S3Call {
    service: Arc<Service>,
    condition: Option<(HeaderName, String)>,
    root: Option<&'static str>,
    patience: Duration,
    /// rusoto's error type holds only text, so ours goes round it.
    failure: OnceLock<Error>,
}

impl S3Call {
    pub fn new(service: &Arc<Service>) -> Self {
        Self {
            service: service.clone(),
            condition: None,
            root: None,
            patience: Duration::ZERO,
            failure: OnceLock::new(),
        }
    }

    pub fn on_condition(self, condition: &Condition) -> Self {
        let condition = match condition {
            Condition::Always => None,
            Condition::Absent => Some((IF_NONE_MATCH, "*".to_owned())),
            Condition::Version(version) if self.service.wants_bare_tags() => {
                Some((IF_MATCH, version.trim_matches('"').to_owned()))
            }
            Condition::Version(version) => Some((IF_MATCH, version.clone())),
        };
        Self { condition, ..self }
    }

    /// The reply must be a whole XML document with this root. Status 200 alone does not mean success.
    pub fn expecting(self, root: &'static str) -> Self {
        Self { root: Some(root), ..self }
    }

    pub fn patiently(self) -> Self {
        Self { patience: ASSEMBLY_TIME, ..self }
    }

    /// Requests leave their `bucket` empty, since addressing is ours.
    pub async fn run<T, E: std::error::Error + 'static>(
        self,
        call: impl AsyncFnOnce(S3Client) -> Result<T, RusotoError<E>>,
    ) -> Result<T> {
        let this = Arc::new(self);
        let s3 =
            S3Client::new_with_client(rusoto_core::Client::new_not_signing(Dispatcher(this.clone())), Region::UsEast1);
        match AssertUnwindSafe(call(s3)).catch_unwind().await {
            Ok(Ok(reply)) => Ok(reply),
            Ok(Err(error)) => {
                Err(this.failure.get().cloned().unwrap_or_else(|| malformed(&format!("bad XML: {error}"))))
            }
            Err(_) => Err(malformed("a number or a boolean that is none")),
        }
    }

    async fn exchange(&self, request: SignedRequest) -> Result<HttpResponse> {
        let (outgoing, payload) = self.convert(request)?;
        let (head, body) = self.service.send(&outgoing, payload).await?.into_parts();
        let mut response = HttpResponse {
            status: Default::default(),
            headers: Default::default(),
            body: ByteStream::new(stream::empty()),
        };
        for name in PASSED_HEADERS {
            let value = head.headers.get(name).map(|value| String::from_utf8_lossy(value.as_bytes()).into_owned());
            if let Some(value) = value.filter(|value| name != CONTENT_LENGTH || value.parse::<i64>().is_ok()) {
                response.headers.insert(name, value);
            }
        }
        if let Some(root) = self.root {
            let document = body.bytes(MAX_XML).await?;
            failure::check_document(&head, &document, root)?;
            let document = document.slice_ref(document.trim_ascii_start());
            response.body = ByteStream::new(stream::iter([Ok(document)]));
        }
        Ok(response)
    }

    fn convert(&self, request: SignedRequest) -> Result<(Outgoing, Payload)> {
        let invalid = |what| Error::invalid(format!("{what} cannot be sent in an HTTP request"));
        let method = Method::from_bytes(request.method.as_bytes()).map_err(|_| invalid("the method"))?;
        let has_body = method == Method::PUT || method == Method::POST;
        let mut headers = HeaderMap::new();
        let is_sent = |name: &str| name != "host" && (has_body || !name.starts_with("content-"));
        for (name, values) in request.headers.iter().filter(|(name, _)| is_sent(name)) {
            let value = HeaderValue::from_bytes(&values.join(&b',')).map_err(|_| invalid(name))?;
            headers.insert(HeaderName::try_from(name).map_err(|_| invalid(name))?, value);
        }
        if let Some((name, value)) = &self.condition {
            headers.insert(name, HeaderValue::try_from(value).map_err(|_| invalid("the version"))?);
        }
        let payload = match request.payload {
            None => Bytes::new().into(),
            Some(SignedRequestPayload::Buffer(bytes)) => bytes.into(),
            Some(SignedRequestPayload::Stream(frames)) => {
                let len = headers.get(CONTENT_LENGTH).and_then(|len| len.to_str().ok()?.parse().ok());
                Payload {
                    len: len.ok_or_else(|| invalid("a body of unknown length"))?,
                    frames: frames.err_into().boxed(),
                    md5: None,
                }
            }
        };
        // With an empty bucket, the path is "/" for the bucket and "//KEY" for an object.
        let key = request.path.get(2..).unwrap_or_default().to_owned();
        Ok((Outgoing { method, key, query: request.canonical_query_string, headers, patience: self.patience }, payload))
    }
}

struct Dispatcher(Arc<S3Call>);

impl DispatchSignedRequest for Dispatcher {
    fn dispatch(&self, request: SignedRequest, _timeout: Option<Duration>) -> DispatchSignedRequestFuture {
        let call = self.0.clone();
        Box::pin(async move {
            call.exchange(request).await.map_err(|error| {
                let _ = call.failure.set(error);
                HttpDispatchError::new(String::new())
            })
        })
    }
}
