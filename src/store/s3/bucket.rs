//! Addresses, signs and sends one request to a bucket, and learns from a refusal: its true region, or that the
//! credentials are spent.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use http::{HeaderMap, Method, Request, Response};
use parking_lot::RwLock;
use reqsign_aws_v4::Credential;

use super::config::Config;
use super::credentials::Credentials;
use super::endpoint::Endpoint;
use super::failure::{Failure, region_header};
use super::headers::Headers;
use super::sign::Signer;
use crate::runtime::metrics::Counter;
use crate::runtime::{Env, Error, Options, Result, Retry, Scope, Status};
use crate::store::http::{Client, Download, Patience};
use crate::store::{Location, Payload};

/// Enough for a wrong region and spent credentials in one call.
const MAX_RESENDS: usize = 2;

pub struct Outgoing {
    pub method: Method,
    /// Not yet escaped. Empty for the bucket itself.
    pub key: String,
    /// Escaped.
    pub query: String,
    pub headers: HeaderMap,
    pub patience: Duration,
}

impl Outgoing {
    pub fn to_bucket(method: Method) -> Self {
        Self { method, key: String::new(), query: String::new(), headers: HeaderMap::new(), patience: Duration::ZERO }
    }

    pub fn is_copy(&self) -> bool {
        self.method == Method::PUT && self.headers.contains_key("x-amz-copy-source")
    }
}

/// Where the bucket is thought to be.
struct Place {
    endpoint: Endpoint,
    signer: Signer,
    /// A reply has shown that there is no other region to find.
    is_settled: AtomicBool,
}

impl Place {
    fn new(endpoint: Endpoint) -> Arc<Self> {
        Arc::new(Self {
            signer: Signer::new(&endpoint.region, endpoint.is_express()),
            endpoint,
            is_settled: false.into(),
        })
    }

    fn settle(&self) {
        if !self.is_settled.load(Relaxed) {
            self.is_settled.store(true, Relaxed);
        }
    }
}

pub struct Bucket {
    http: Arc<Client>,
    place: RwLock<Arc<Place>>,
    /// One request asks for the region, and the others wait for its answer, or share its failure.
    locating: tokio::sync::Mutex<Option<(Instant, Error)>>,
    credentials: Credentials,
    headers: Headers,
    forbidden_is_missing: bool,
    redirects: Counter,
}

impl Bucket {
    pub fn new(scope: &Arc<Scope>, location: &Location, options: &mut Options, env: &Env) -> Result<Self> {
        let mut config = Config::new(options, env)?;
        let endpoint = Endpoint::new(&location.bucket, options, &config)?;
        // Roles are assumed in the bucket's region, for want of another. A private store's region means nothing to STS.
        if config.region().is_none() && endpoint.is_aws() {
            config.env.0.insert("AWS_REGION".to_owned(), endpoint.region.clone());
        }
        let http = Client::new(options, env, config.get(&["AWS_CA_BUNDLE"], "ca_bundle"))?;
        let help = "Times that a bucket turned out to be in another region.";
        Ok(Self {
            credentials: Credentials::new(scope, location, options, &config, &http)?,
            headers: Headers::new(options, &endpoint)?,
            forbidden_is_missing: options.flag("forbidden_is_missing", false)?,
            redirects: scope.runtime().metrics.counter("ferry_s3_region_redirects_total", help, &[]),
            place: RwLock::new(Place::new(endpoint)),
            locating: Default::default(),
            http,
        })
    }

    pub fn endpoint(&self) -> Endpoint {
        self.place.read().endpoint.clone()
    }

    /// Signs with `session`, if there is one. A response that is not a success comes back as an error.
    pub async fn send(
        &self,
        outgoing: &Outgoing,
        mut payload: Payload,
        session: Option<&Credentials>,
    ) -> Result<Response<Download>> {
        let (credentials, has_body) = (session.unwrap_or(&self.credentials), payload.len > 0);
        let mut resends = 0;
        loop {
            let credential = credentials.current().await?;
            let mut place = self.place.read().clone();
            // S3 may hang up on a body that comes to the wrong region, before its reply can be read.
            if has_body && place.endpoint.follows_region() && !place.is_settled.load(Relaxed) {
                Box::pin(self.locate(&place, credential.as_deref())).await?;
                place = self.place.read().clone();
            }
            let payload = std::mem::take(&mut payload);
            let response = self.attempt(&place, outgoing, payload, credential.as_deref(), session.is_some()).await?;
            if response.status().is_success() {
                place.settle();
                return Ok(response);
            }
            let failure = Failure::read(response).await;
            if !failure.may_be_mended() {
                return Err(self.error(&failure, outgoing, &place));
            }
            let mended = Box::pin(self.mend(&failure, &place, credentials, credential.as_deref())).await;
            let error = self.error(&failure, outgoing, &place);
            match mended {
                Err(cause) => return Err(cause.context(error)),
                // Only the engine can make the body again.
                Ok(true) if has_body => return Err(error.with_retry(Retry::Now)),
                Ok(true) if resends < MAX_RESENDS => resends += 1,
                Ok(_) => return Err(error),
            }
        }
    }

    async fn attempt(
        &self,
        place: &Place,
        outgoing: &Outgoing,
        payload: Payload,
        credential: Option<&Credential>,
        is_session: bool,
    ) -> Result<Response<Download>> {
        let (mut head, payload) = Request::new(payload).into_parts();
        // With room for the headers that are added below.
        (head.method, head.headers) = (outgoing.method.clone(), HeaderMap::with_capacity(outgoing.headers.len() + 8));
        head.headers.extend(outgoing.headers.iter().map(|(name, value)| (name.clone(), value.clone())));
        head.uri = place.endpoint.uri(&outgoing.key, &outgoing.query)?;
        self.headers.add(outgoing, &mut head.headers);
        if !outgoing.patience.is_zero() {
            head.extensions.insert(Patience(outgoing.patience));
        }
        if let Some(credential) = credential {
            place.signer.sign(&mut head, credential, is_session)?;
        }
        self.http.send(Request::from_parts(head, payload)).await
    }

    /// True if the same request could now succeed.
    async fn mend(
        &self,
        failure: &Failure,
        place: &Arc<Place>,
        credentials: &Credentials,
        used: Option<&Credential>,
    ) -> Result<bool> {
        if failure.may_be_misdirected() && place.endpoint.may_move(failure.is_redirect()) {
            match failure.region() {
                Some(region) => self.move_to(place, region),
                None => Box::pin(self.locate(place, used)).await?,
            }
            if !Arc::ptr_eq(place, &self.place.read()) {
                return Ok(true);
            }
        }
        Ok(failure.may_be_spent_credentials() && credentials.replace(used).await?)
    }

    /// HeadBucket names the region even to those whom it refuses.
    async fn locate(&self, place: &Arc<Place>, credential: Option<&Credential>) -> Result<()> {
        let began = Instant::now();
        let mut last_failure = self.locating.lock().await;
        if !place.is_settled.load(Relaxed) {
            if let Some((_, error)) = last_failure.as_ref().filter(|(when, _)| *when > began) {
                return Err(error.clone());
            }
            let request = Outgoing::to_bucket(Method::HEAD);
            let response = self.attempt(place, &request, Payload::default(), credential, false).await;
            let response = response.inspect_err(|error| *last_failure = Some((Instant::now(), error.clone())))?;
            if let Some(region) = region_header(response.headers()) {
                self.move_to(place, region);
            }
            if !response.status().is_server_error() {
                place.settle();
            }
        }
        Ok(())
    }

    fn move_to(&self, from: &Arc<Place>, region: &str) {
        let Some(endpoint) = from.endpoint.moved_to(region) else { return };
        let mut place = self.place.write();
        if Arc::ptr_eq(&place, from) {
            *place = Place::new(endpoint);
            drop(place);
            self.redirects.inc();
            log::info!("bucket {} is in {region}, not in {}", from.endpoint.bucket, from.endpoint.region);
        }
    }

    fn error(&self, failure: &Failure, outgoing: &Outgoing, place: &Place) -> Error {
        let mut error = failure.error();
        let reads_object = matches!(outgoing.method, Method::GET | Method::HEAD) && !outgoing.key.is_empty();
        if self.forbidden_is_missing && reads_object && failure.may_hide_a_missing_key() {
            error.status = Status::NotFound;
        }
        if error.status == Status::NotFound {
            place.settle();
        }
        error
    }
}
