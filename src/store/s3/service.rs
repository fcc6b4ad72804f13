//! Addresses, signs and sends one request to a bucket.

use std::sync::Arc;
use std::time::Duration;

use http::{HeaderMap, Method, Request, Response};
use percent_encoding::utf8_percent_encode;

use super::credentials::Credentials;
use super::endpoint::{ESCAPED_IN_KEYS, Endpoint};
use super::failure::Failure;
use super::sign::Signer;
use crate::runtime::{Env, Options, Result, Status};
use crate::store::http::{Client, Download, Patience};
use crate::store::{Location, Payload};

pub struct Outgoing {
    pub method: Method,
    /// Not yet escaped. Empty for the bucket itself.
    pub key: String,
    /// Escaped.
    pub query: String,
    pub headers: HeaderMap,
    pub patience: Duration,
}

pub struct Service {
    bucket: String,
    http: Arc<Client>,
    endpoint: Endpoint,
    credentials: Credentials,
    signer: Signer,
    forbidden_is_missing: bool,
}

impl Service {
    pub fn new(location: &Location, options: &mut Options, env: &Env) -> Result<Arc<Self>> {
        let endpoint = Endpoint::new(&location.bucket, options, env)?;
        Ok(Arc::new(Self {
            bucket: location.bucket.clone(),
            http: Client::new(options, env, env.first(&["AWS_CA_BUNDLE"]))?,
            signer: Signer::new(&endpoint.region),
            endpoint,
            credentials: Credentials::new(location, options, env)?,
            forbidden_is_missing: options.flag("forbidden_is_missing", false)?,
        }))
    }

    /// An object of this bucket, as `x-amz-copy-source` names it.
    pub fn copy_source(&self, key: &str) -> String {
        format!("/{}/{}", self.bucket, utf8_percent_encode(key, ESCAPED_IN_KEYS))
    }

    /// A response that is not a success comes back as an error.
    pub async fn send(&self, outgoing: &Outgoing, payload: Payload) -> Result<Response<Download>> {
        let (mut head, payload) = Request::new(payload).into_parts();
        (head.method, head.headers) = (outgoing.method.clone(), outgoing.headers.clone());
        head.uri = self.endpoint.uri(&outgoing.key, &outgoing.query)?;
        if !outgoing.patience.is_zero() {
            head.extensions.insert(Patience(outgoing.patience));
        }
        if let Some(credential) = self.credentials.current()? {
            self.signer.sign(&mut head, credential).await?;
        }
        let response = self.http.send(Request::from_parts(head, payload)).await?;
        if response.status().is_success() {
            return Ok(response);
        }
        let failure = Failure::read(response).await;
        let mut error = failure.error();
        let reads_object = matches!(outgoing.method, Method::GET | Method::HEAD) && !outgoing.key.is_empty();
        if self.forbidden_is_missing && reads_object && failure.may_hide_a_missing_key() {
            error.status = Status::NotFound;
        }
        Err(error)
    }
}
