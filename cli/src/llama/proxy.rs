//! Passes each request to the server. Those that complete a prompt go by way of the cache.

use std::sync::Arc;

use bytes::Bytes;
use http_body_util::{BodyExt, LengthLimitError, Limited};
use hyper::body::{Body as _, Incoming};
use hyper::header::{CONNECTION, CONTENT_LENGTH, CONTENT_TYPE, EXPECT, HeaderValue, TRANSFER_ENCODING, UPGRADE};
use hyper::http::request::Parts;
use hyper::upgrade::OnUpgrade;
use hyper::{HeaderMap, Method, Request, Response, StatusCode};
use hyper_util::rt::TokioIo;
use percent_encoding::percent_decode_str;
use serde_json::{Value, json};
use tokio::sync::SetOnce;

use super::cache::Cache;
use super::prompt::{Completion, ROUTES};
use super::reply;
use super::slots::Stray;
use super::upstream::{Body, Upstream, body, json_of};
use super::{blocking, failure, metrics};
use crate::codes::FERRY_UNAVAILABLE;
use crate::error::Result;
use crate::output;

/// Of a request that is cached, which is read into memory. Others are streamed.
const MAX_BODY: usize = 100 << 20;
/// The ends of the routes that take a POST and are known to use no slot.
const SLOTLESS: &str = "/tokenize /detokenize /apply-template /count_tokens /input_tokens /props /control /lookup \
    /tools /cors-proxy /api/show";

pub struct Proxy {
    server: Upstream,
    /// It is set once the model has loaded: to `None` if its prompts cannot be cached.
    cache: SetOnce<Option<Arc<Cache>>>,
}

impl Proxy {
    pub fn new(server: Upstream) -> Self {
        Self { server, cache: SetOnce::new() }
    }

    pub async fn use_cache(self: Arc<Self>, start: impl Future<Output = Result<Arc<Cache>>>) {
        let cache = start.await.inspect_err(|why| output::warn(&format!("prompts are not cached: {}", why.message)));
        let _ = self.cache.set(cache.ok());
    }

    pub async fn save_slots(&self) {
        if let Some(Some(cache)) = self.cache.get() {
            cache.save_before_stopping().await;
        }
    }

    pub async fn answer(&self, request: Request<Incoming>) -> Response<Body> {
        self.route(request).await.unwrap_or_else(|error| match error.status {
            FERRY_UNAVAILABLE => loading(),
            _ => refusal(StatusCode::BAD_GATEWAY, "server_error", &error.message),
        })
    }

    async fn route(&self, request: Request<Incoming>) -> Result<Response<Body>> {
        let (mut head, incoming) = request.into_parts();
        strip_hop_headers(&mut head.headers);
        let path = percent_decode_str(head.uri.path()).decode_utf8_lossy().into_owned();
        let route = path.strip_prefix(&self.server.prefix).unwrap_or_default();
        let (is_post, is_upgrade) = (head.method == Method::POST, head.headers.contains_key(UPGRADE));
        if !self.cache.initialized() && self.server.is_loading().await {
            let is_page = head.method == Method::GET && !is_upgrade;
            return if is_page { self.forward(head, incoming.boxed(), None).await } else { Ok(loading()) };
        }
        let cache = self.cache.wait().await;
        let may_use_slot = (is_post || is_upgrade) && !SLOTLESS.split(' ').any(|end| route.ends_with(end));
        if !may_use_slot {
            let is_metrics = head.method == Method::GET && route == "/metrics";
            let response = self.forward(head, incoming.boxed(), None).await?;
            return if is_metrics { with_our_metrics(response).await } else { Ok(response) };
        }

        // The server judges the client's key and origin before anything is read, restored or evicted.
        let verdict = self.server.send(self.ask_for_props(&head)?).await?;
        if verdict.status() != StatusCode::OK {
            tokio::spawn(discard(incoming));
            return Ok(relayed(verdict).map(BodyExt::boxed));
        }
        let props = json_of(verdict).await?;
        // The server also decodes %uXXXX.
        if is_post && (route.starts_with("/slots/") || path.contains("%u")) {
            tokio::spawn(discard(incoming));
            return Ok(refusal(
                StatusCode::NOT_IMPLEMENTED,
                "not_supported_error",
                "Ferry manages this server's slots",
            ));
        }
        let Some(cache) = cache else { return self.forward(head, incoming.boxed(), None).await };
        if props["is_sleeping"] == true {
            cache.slots.forget_all();
        }
        match ROUTES.into_iter().find(|known| is_post && *known == route) {
            Some(route) => self.complete(cache, route, head, incoming).await,
            None => self.forward(head, incoming.boxed(), Some(cache.admit_stray().await)).await,
        }
    }

    fn ask_for_props(&self, client: &Parts) -> Result<Request<Body>> {
        let mut request = Request::get(format!("{}/props", self.server.prefix)).body(body("")).map_err(failure)?;
        let is_of_body = |name: &str| name.starts_with("content-") || ["upgrade", "range"].contains(&name);
        let headers = client.headers.iter().filter(|(name, _)| !is_of_body(name.as_str()));
        request.headers_mut().extend(headers.map(|(name, value)| (name.clone(), value.clone())));
        request.headers_mut().remove(hyper::header::ACCEPT_ENCODING);
        Ok(request)
    }

    async fn complete(
        &self,
        cache: &Arc<Cache>,
        route: &'static str,
        mut head: Parts,
        incoming: Incoming,
    ) -> Result<Response<Body>> {
        let Some(bytes) = read(incoming).await? else {
            let message = format!("the request's body is over {}", output::size(MAX_BODY as u64));
            return Ok(refusal(StatusCode::PAYLOAD_TOO_LARGE, "invalid_request_error", &message));
        };
        head.headers.remove(CONTENT_LENGTH);
        let json = bytes.clone();
        let completion = blocking(move || Ok(Completion::parse(route, json))).await?;
        match completion.filter(|completion| cache.can_serve(completion)) {
            Some(completion) => cache.serve(completion, head).await.map(relayed),
            None => self.forward(head, body(bytes), Some(cache.admit_stray().await)).await,
        }
    }

    /// `stray` is kept for as long as the reply, or the WebSocket that it opens.
    async fn forward(&self, mut head: Parts, content: Body, stray: Option<Stray>) -> Result<Response<Body>> {
        let (client, is_resumable) = (head.extensions.remove::<OnUpgrade>(), reply::is_resumable(&head));
        let mut response = self.server.send(Request::from_parts(head, content)).await?;
        let Some(client) = client.filter(|_| response.status() == StatusCode::SWITCHING_PROTOCOLS) else {
            return Ok(relayed(response).map(|content| match stray {
                Some(stray) => reply::relay(content, is_resumable, move |_| stray.keep()),
                None => content.boxed(),
            }));
        };
        let server = hyper::upgrade::on(&mut response);
        tokio::spawn(async move {
            if let Ok((client, server)) = tokio::try_join!(client, server) {
                let _ = tokio::io::copy_bidirectional(&mut TokioIo::new(client), &mut TokioIo::new(server)).await;
            }
            drop(stray);
        });
        Ok(response.map(BodyExt::boxed))
    }
}

/// `None` if it is too large.
async fn read(incoming: Incoming) -> Result<Option<Bytes>> {
    if incoming.size_hint().lower() > MAX_BODY as u64 {
        return Ok(None);
    }
    match Limited::new(incoming, MAX_BODY).collect().await {
        Ok(collected) => Ok(Some(collected.to_bytes())),
        Err(error) if error.is::<LengthLimitError>() => Ok(None),
        Err(error) => Err(failure(error)),
    }
}

/// A client that is still sending would see a reset instead of the refusal.
async fn discard(incoming: Incoming) {
    let mut rest = Limited::new(incoming, MAX_BODY);
    while let Some(Ok(_)) = rest.frame().await {}
}

fn strip_hop_headers(headers: &mut HeaderMap) {
    if !headers.get(UPGRADE).is_some_and(|protocol| protocol.as_bytes().eq_ignore_ascii_case(b"websocket")) {
        headers.remove(UPGRADE);
        headers.remove(CONNECTION);
    }
    for name in [TRANSFER_ENCODING.as_str(), EXPECT.as_str(), "keep-alive"] {
        headers.remove(name);
    }
}

fn relayed<B>(mut response: Response<B>) -> Response<B> {
    strip_hop_headers(response.headers_mut());
    response
}

async fn with_our_metrics(response: Response<Body>) -> Result<Response<Body>> {
    if response.status() != StatusCode::OK {
        return Ok(response);
    }
    let (mut head, content) = response.into_parts();
    let text = content.collect().await.map_err(failure)?.to_bytes();
    head.headers.remove(CONTENT_LENGTH);
    Ok(Response::from_parts(head, body([&text, metrics::text().as_bytes()].concat())))
}

fn loading() -> Response<Body> {
    refusal(StatusCode::SERVICE_UNAVAILABLE, "unavailable_error", "Loading model")
}

/// In the form of the server's own errors.
fn refusal(status: StatusCode, kind: &str, message: &str) -> Response<Body> {
    let error: Value = json!({"error": {"code": status.as_u16(), "message": message, "type": kind}});
    let mut response = Response::new(body(error.to_string()));
    *response.status_mut() = status;
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static("application/json; charset=utf-8"));
    response
}
