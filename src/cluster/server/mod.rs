//! The embedded server: a store in this process, and its routes on our own listener or on the host's.

mod input;
mod listener;
mod routes;
mod store;

use std::sync::Arc;
use std::time::Duration;

use axum::body::Body;
use axum::response::{IntoResponse, Response};
use bytes::Bytes;
use http::header::{AUTHORIZATION, CONTENT_TYPE, WWW_AUTHENTICATE};
use http::{HeaderMap, HeaderValue, Request, StatusCode};
use http_body::Body as _;
use http_body_util::BodyExt;
use tower::ServiceExt;

use self::listener::Listener;
use self::routes::{LongestWait, Refusal};
use self::store::Store;
use super::backend::Backend;
use super::{SERVICE, protocol};
use crate::memory::guarded_bytes;
use crate::runtime::codes::FERRY_PRIORITY_GET;
use crate::runtime::metrics::Counter;
use crate::runtime::units::{GIB, KIB, MIB, TIB};
use crate::runtime::{Error, Options, Permit, PrioritySemaphore, Result, Scope, Status};

/// What a store without a listener is called.
pub const UNLISTED: &str = "the embedded store";

/// Heartbeats and the like never wait for the large ones. `max_connections` bounds these.
const UNBUDGETED: u64 = 16 * KIB;

/// A request that reached the host's own HTTP server.
pub struct Mounted<'a> {
    pub method: &'a [u8],
    pub target: &'a [u8],
    pub content_type: Option<&'a [u8]>,
    pub authorization: Option<&'a [u8]>,
    pub body: &'a [u8],
}

/// The status code of the reply to a `Mounted`.
pub struct HttpStatus(pub u16);

pub struct Server {
    store: Arc<Store>,
    router: axum::Router,
    token: Option<Arc<str>>,
    /// It has a token, or its owner wants none.
    may_be_exposed: bool,
    max_body: u64,
    /// For the bodies that are arriving, and the replies that have not been read.
    buffered: Arc<PrioritySemaphore>,
    answered: Counter,
    denied: Counter,
}

impl Server {
    pub fn start(
        runtime: &Arc<Scope>,
        url: Option<&str>,
        timeout: Option<Duration>,
        mut options: Options,
    ) -> Result<(Arc<Scope>, Arc<Self>)> {
        let metrics = &runtime.runtime().metrics;
        let store = Arc::new(Store::new(&mut options, metrics)?);
        let token = protocol::token(&mut options)?;
        let may_be_exposed = options.flag("allow_unauthenticated", false)? || token.is_some();
        let max_body = options.size("max_body", 8 * MIB, KIB..=GIB)?;
        let max_buffered = options.size("max_buffered", 256 * MIB, KIB..=TIB)?;
        let settings = listener::Settings::new(&mut options)?;
        options.finish()?;

        let _open = runtime.enter()?;
        let context = routes::Context { store: store.clone(), max_body, body_timeout: settings.idle_timeout };
        let listener = url.map(|url| Listener::bind(url, settings, may_be_exposed, runtime.runtime())).transpose()?;
        let server = Arc::new(Self {
            store: store.clone(),
            router: routes::router(context),
            token,
            may_be_exposed,
            max_body,
            buffered: PrioritySemaphore::new(max_buffered, metrics, "cluster_buffers"),
            answered: metrics.counter("ferry_cluster_http_requests_total", "Requests to embedded servers.", &[]),
            denied: metrics.counter("ferry_cluster_http_denied_total", "Requests without the right token.", &[]),
        });
        let name = listener.as_ref().map_or(UNLISTED, |listener| &listener.url);
        let scope = runtime.child(SERVICE, name.to_owned(), timeout)?;
        scope.spawn(async move { store.sweep().await })?;
        if let Some(listener) = listener {
            scope.spawn(listener.accept(server.clone(), scope.clone()))?;
        }
        Ok((scope, server))
    }

    pub fn store(&self) -> Arc<dyn Backend> {
        self.store.clone()
    }

    /// Ferry cannot see who can reach the host's server, so it counts as a listener beyond loopback.
    pub(super) fn check_mountable(&self) -> Result<()> {
        if self.may_be_exposed { Ok(()) } else { Err(exposed("these routes are mounted on another server")) }
    }

    /// Copies the host's request. What is wrong with it is the fault of the host's client, and so gets a reply.
    pub(super) fn adopt(&self, given: Mounted, timeout: Option<Duration>) -> Result<Request<Body>, Refusal> {
        if given.body.len() as u64 > self.max_body {
            return Err(routes::too_large(self.max_body));
        }
        let mut request = Request::builder().method(given.method).uri(given.target);
        if let Some(timeout) = timeout {
            request = request.extension(LongestWait(timeout / 2));
        }
        for (name, value) in [(CONTENT_TYPE, given.content_type), (AUTHORIZATION, given.authorization)] {
            if let Some(value) = value {
                request = request.header(name, value);
            }
        }
        (request.body(given.body.to_vec().into()))
            .map_err(|error| Error::invalid(format!("the request is malformed: {error}")).into())
    }

    pub(super) async fn answer_adopted(&self, request: Result<Request<Body>, Refusal>) -> Result<(HttpStatus, Bytes)> {
        let response = match request {
            Ok(request) => self.answer(request).await,
            Err(refusal) => refusal.into_response(),
        };
        let status = HttpStatus(response.status().as_u16());
        let body = response.into_body().collect().await.map_err(|error| Status::Internal.error(error.to_string()))?;
        Ok((status, body.to_bytes()))
    }

    async fn answer(&self, request: Request<Body>) -> Response {
        self.answered.inc();
        if !self.admits(request.headers()) {
            self.denied.inc();
            let refusal = Refusal(StatusCode::UNAUTHORIZED, "the bearer token is missing or wrong".to_owned());
            return ([(WWW_AUTHENTICATE, HeaderValue::from_static("Bearer"))], refusal).into_response();
        }
        self.route(request).await.unwrap_or_else(IntoResponse::into_response)
    }

    async fn route(&self, request: Request<Body>) -> Result<Response, Refusal> {
        // One that says it is too large is refused unread.
        let size = request.body().size_hint().upper().unwrap_or(self.max_body);
        let body = self.charge(if size > self.max_body { 0 } else { size })?;
        let Ok(response) = self.router.clone().oneshot(request).await;
        drop(body);
        let Some(permit) = self.charge(response.body().size_hint().lower())? else { return Ok(response) };
        let (head, reply) = response.into_parts();
        let reply = reply.collect().await.map_err(|error| Status::Internal.error(error.to_string()))?.to_bytes();
        Ok(Response::from_parts(head, guarded_bytes(reply, permit).into()))
    }

    fn charge(&self, bytes: u64) -> Result<Option<Permit>> {
        let full = || Status::Busy.error("too many large requests and replies are under way (option max_buffered)");
        (bytes > UNBUDGETED).then(|| self.buffered.try_acquire(FERRY_PRIORITY_GET, bytes).ok_or_else(full)).transpose()
    }

    fn admits(&self, headers: &HeaderMap) -> bool {
        let Some(token) = &self.token else { return true };
        let given = headers.get(AUTHORIZATION).and_then(|value| value.to_str().ok()?.split_once(' '));
        given.is_some_and(|(scheme, given)| {
            scheme.eq_ignore_ascii_case("bearer")
                && aws_lc_rs::constant_time::verify_slices_are_equal(given.trim().as_bytes(), token.as_bytes()).is_ok()
        })
    }
}

fn exposed(why: impl std::fmt::Display) -> Error {
    Error::invalid(format!(
        "{why}, so anyone who can reach it could change the cluster; set option token, or allow_unauthenticated=true"
    ))
}
