//! Addresses, signs and sends one request to a bucket, and learns from a refusal: its true region, that the
//! credentials are spent, or that it wants digests or bare tags.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use http::header::{ETAG, IF_MATCH};
use http::{HeaderMap, Method, Request, Response};
use parking_lot::RwLock;
use reqsign_aws_v4::Credential;

use super::config::Config;
use super::credentials::{CredentialSource, Credentials, Instance};
use super::endpoint::Endpoint;
use super::failure::{Failure, region_header};
use super::headers::Headers;
use super::sign::Signer;
use crate::net::tls::Bundle;
use crate::net::{Client, Download, ExtraStallTimeout};
use crate::runtime::metrics::Counter;
use crate::runtime::{Env, Error, Options, Result, Retry, Scope, SingleFlight, Status};
use crate::store::{Facts, Location, Payload, foreign_reply};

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
struct Region {
    endpoint: Endpoint,
    signer: Signer,
    /// A reply has shown that there is no other region to find.
    is_settled: AtomicBool,
}

impl Region {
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
    known: RwLock<Arc<Region>>,
    /// One request asks for the region, and the others wait for its answer, or share its failure.
    locating: SingleFlight<(), Result<()>>,
    credentials: Credentials,
    credential_source: CredentialSource,
    instance: Arc<Instance>,
    /// As a bucket with Object Lock does, on each put and part.
    pub wants_md5: AtomicBool,
    /// Ceph takes a tag in a write's If-Match only without its quotes.
    pub wants_bare_tags: AtomicBool,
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
        // It is meant for Python, and may name a folder.
        let for_requests = env.first(&["REQUESTS_CA_BUNDLE"]).filter(|path| std::path::Path::new(path).is_file());
        let bundles = [
            (env.first(&["AWS_CA_BUNDLE"]), "AWS_CA_BUNDLE"),
            (config.get(&[], "ca_bundle"), "the profile's ca_bundle"),
            (for_requests, "REQUESTS_CA_BUNDLE"),
        ];
        let ca_bundle = bundles.into_iter().find_map(|(path, source)| Some(Bundle { path: path?, source }));
        let http = Client::new(scope.runtime(), options, env, ca_bundle)?;
        let instance = Instance::new(&config, &http);
        let help = "Times that a bucket turned out to be in another region.";
        let (credentials, credential_source) = Credentials::new(scope, location, options, &config, &http, &instance)?;
        Ok(Self {
            credentials,
            credential_source,
            instance,
            wants_bare_tags: false.into(),
            wants_md5: false.into(),
            headers: Headers::new(options, &endpoint)?,
            forbidden_is_missing: options.flag("forbidden_is_missing", false)?,
            redirects: scope.runtime().metrics.counter("ferry_s3_region_redirects_total", help, &[]),
            known: RwLock::new(Region::new(endpoint)),
            locating: Default::default(),
            http,
        })
    }

    pub fn endpoint(&self) -> Endpoint {
        self.known.read().endpoint.clone()
    }

    pub fn facts(&self) -> Facts {
        let Endpoint { base, region, .. } = self.endpoint();
        [self.http.facts(&base), vec![("region", region), ("credentials", self.credential_source.lock().clone())]]
            .concat()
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
            let mut known = self.known.read().clone();
            if known.endpoint.is_guess && self.instance.has_answered() && Box::pin(self.move_home(&known)).await {
                known = self.known.read().clone();
            }
            // S3 may hang up on a body that comes to the wrong region, before its reply can be read.
            if has_body && known.endpoint.follows_region() && !known.is_settled.load(Relaxed) {
                Box::pin(self.locate(&known, credential.as_deref())).await?;
                known = self.known.read().clone();
            }
            let payload = std::mem::take(&mut payload);
            let response = self.attempt(&known, outgoing, payload, credential.as_deref(), session.is_some()).await?;
            if response.status().is_success() {
                let (head, body) = response.into_parts();
                if !outgoing.key.is_empty() && outgoing.query.is_empty() && !outgoing.is_copy() {
                    foreign_reply::check_success(&outgoing.method, &head)?;
                }
                known.settle();
                return Ok(Response::from_parts(head, body));
            }
            let failure = Failure::read(&outgoing.method, response).await?;
            if failure.asks_for_md5() && outgoing.method == Method::PUT && !outgoing.headers.contains_key("content-md5")
            {
                self.wants_md5.store(true, Relaxed);
                return Err(failure.error().with_retry(Retry::Now));
            }
            if failure.is_failed_precondition() && Box::pin(self.refused_quotes(outgoing, session)).await {
                self.wants_bare_tags.store(true, Relaxed);
                return Err(failure.error().with_retry(Retry::Now));
            }
            if !failure.may_be_mended() {
                return Err(self.error(&failure, outgoing, &known));
            }
            let mended = Box::pin(self.mend(&failure, &known, credentials, credential.as_deref())).await;
            let error = self.error(&failure, outgoing, &known);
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
        known: &Arc<Region>,
        outgoing: &Outgoing,
        payload: Payload,
        credential: Option<&Credential>,
        is_session: bool,
    ) -> Result<Response<Download>> {
        let (mut head, payload) = Request::new(payload).into_parts();
        // With room for the headers that are added below.
        (head.method, head.headers) = (outgoing.method.clone(), HeaderMap::with_capacity(outgoing.headers.len() + 8));
        head.headers.extend(outgoing.headers.iter().map(|(name, value)| (name.clone(), value.clone())));
        head.uri = known.endpoint.uri(&outgoing.key, &outgoing.query)?;
        self.headers.add(outgoing, &mut head.headers);
        if !outgoing.patience.is_zero() {
            head.extensions.insert(ExtraStallTimeout(outgoing.patience));
        }
        if let Some(credential) = credential {
            known.signer.sign(&mut head, credential, is_session)?;
        }
        match self.http.send(Request::from_parts(head, payload)).await {
            Err(error) if known.endpoint.is_guess && Box::pin(self.move_home(known)).await => {
                Err(error.with_retry(Retry::Now))
            }
            result => result,
        }
    }

    /// True if the object still has the quoted tag that a write was refused for. Trying a bare tag without this look could
    /// undo another's write, on a store that passes over a condition which it cannot parse.
    async fn refused_quotes(&self, refused: &Outgoing, session: Option<&Credentials>) -> bool {
        let tag = refused.headers.get(IF_MATCH).filter(|tag| tag.as_bytes().starts_with(b"\""));
        let look = Outgoing { key: refused.key.clone(), ..Outgoing::to_bucket(Method::HEAD) };
        tag.is_some()
            && refused.method != Method::GET
            && self.send(&look, Payload::default(), session).await.is_ok_and(|reply| reply.headers().get(ETAG) == tag)
    }

    /// From a guessed region to the machine's own, which is the only one that a private subnet may reach.
    async fn move_home(&self, known: &Arc<Region>) -> bool {
        if known.endpoint.follows_region()
            && !known.is_settled.load(Relaxed)
            && let Some(region) = self.instance.region().await
        {
            self.move_to(known, region);
        }
        !Arc::ptr_eq(known, &self.known.read())
    }

    /// True if the same request could now succeed.
    async fn mend(
        &self,
        failure: &Failure,
        known: &Arc<Region>,
        credentials: &Credentials,
        used: Option<&Credential>,
    ) -> Result<bool> {
        if failure.may_be_misdirected() && known.endpoint.may_move(failure.is_redirect()) {
            match failure.region() {
                Some(region) => self.move_to(known, region),
                None => Box::pin(self.locate(known, used)).await?,
            }
            if !Arc::ptr_eq(known, &self.known.read()) {
                return Ok(true);
            }
        }
        Ok(failure.may_be_spent_credentials() && credentials.replace(used).await?)
    }

    /// HeadBucket names the region even to those whom it refuses.
    async fn locate(&self, known: &Arc<Region>, credential: Option<&Credential>) -> Result<()> {
        let ask = async {
            if known.is_settled.load(Relaxed) {
                return Ok(());
            }
            let request = Outgoing::to_bucket(Method::HEAD);
            let response = self.attempt(known, &request, Payload::default(), credential, false).await?;
            if let Some(region) = region_header(response.headers()) {
                self.move_to(known, region);
            }
            if !response.status().is_server_error() {
                known.settle();
            }
            Ok(())
        };
        self.locating.run((), ask).await
    }

    fn move_to(&self, from: &Arc<Region>, region: &str) {
        let Some(endpoint) = from.endpoint.moved_to(region) else { return };
        let mut known = self.known.write();
        if Arc::ptr_eq(&known, from) {
            *known = Region::new(endpoint);
            drop(known);
            self.redirects.inc();
            log::info!("bucket {} is in {region}, not in {}", from.endpoint.bucket, from.endpoint.region);
        }
    }

    fn error(&self, failure: &Failure, outgoing: &Outgoing, known: &Region) -> Error {
        let mut error = failure.error();
        let reads_object = matches!(outgoing.method, Method::GET | Method::HEAD) && !outgoing.key.is_empty();
        if self.forbidden_is_missing && reads_object && failure.may_hide_a_missing_key() {
            error.status = Status::NotFound;
        }
        if error.status == Status::NotFound {
            known.settle();
        }
        error
    }
}
