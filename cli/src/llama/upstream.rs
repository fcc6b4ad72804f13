//! HTTP to the private server. Each request has its own connection, so dropping one cancels its work.

use std::path::PathBuf;

use bytes::Bytes;
use http_body_util::combinators::BoxBody;
use http_body_util::{BodyExt, Full};
use hyper::body::Incoming;
use hyper::header::{AUTHORIZATION, CONTENT_TYPE, HOST, HeaderValue};
use hyper::{Method, Request, Response, StatusCode};
use hyper_util::rt::TokioIo;
use serde_json::{Value, json};
use tokio::net::UnixStream;

use super::failure;
use super::settings::Settings;
use crate::codes::{FERRY_DENIED, FERRY_INVALID, FERRY_UNAVAILABLE};
use crate::error::{Error, Result};

pub type Body = BoxBody<Bytes, hyper::Error>;

pub fn body(bytes: impl Into<Bytes>) -> Body {
    Full::new(bytes.into()).map_err(|never| match never {}).boxed()
}

#[derive(Clone)]
pub struct Upstream {
    socket: PathBuf,
    /// What every route starts with.
    pub prefix: String,
    authorization: HeaderValue,
}

impl Upstream {
    pub fn new(socket: PathBuf, settings: &Settings) -> Result<Self> {
        let bearer = format!("Bearer {}", settings.api_key()?.unwrap_or_default());
        let authorization = bearer.try_into().map_err(|_| Error::invalid("the API key is not valid in a header"))?;
        Ok(Self { socket, prefix: settings.value("api-prefix").unwrap_or_default().to_owned(), authorization })
    }

    async fn connect(&self) -> Result<UnixStream> {
        UnixStream::connect(&self.socket).await.map_err(|error| Error::new(FERRY_UNAVAILABLE, error.to_string()))
    }

    pub async fn pid(&self) -> Result<i32> {
        self.connect().await?.peer_cred()?.pid().ok_or_else(|| failure("the server's process is unknown"))
    }

    pub async fn send(&self, request: Request<Body>) -> Result<Response<Incoming>> {
        let mut builder = hyper::client::conn::http1::Builder::new();
        let stream = TokioIo::new(self.connect().await?);
        let (mut sender, connection) = builder.preserve_header_case(true).handshake(stream).await.map_err(failure)?;
        tokio::spawn(connection.with_upgrades());
        sender.send_request(request).await.map_err(failure)
    }

    pub async fn is_loading(&self) -> bool {
        self.get("/health").await.is_err_and(|error| error.status == FERRY_UNAVAILABLE)
    }

    pub async fn get(&self, route: &str) -> Result<Value> {
        self.call(Method::GET, route, Bytes::new()).await
    }

    pub async fn post(&self, route: &str, json: Value) -> Result<Value> {
        self.call(Method::POST, route, json.to_string().into()).await
    }

    pub async fn call(&self, method: Method, route: &str, json: Bytes) -> Result<Value> {
        let request = Request::builder().method(method).uri(format!("{}{route}", self.prefix));
        let request = request.header(HOST, "localhost").header(CONTENT_TYPE, "application/json");
        let request = request.header(AUTHORIZATION, &self.authorization).body(body(json)).map_err(failure)?;
        json_of(self.send(request).await?).await
    }

    /// Gives the number of tokens that the slot held.
    pub async fn erase(&self, slot: usize) -> Result<u64> {
        let reply = self.post(&format!("/slots/{slot}?action=erase"), json!({})).await?;
        Ok(reply["n_erased"].as_u64().unwrap_or_default())
    }

    /// Runs one token in the slot, before a restore. That sets the slot's adapters, so that the next request does not
    /// clear it, and drops its context checkpoints, which some builds would apply to the restored state.
    pub async fn prime(&self, slot: usize, scales: &[f32]) -> Result<()> {
        let lora: Vec<_> = scales.iter().enumerate().map(|(id, scale)| json!({"id": id, "scale": scale})).collect();
        let request = json!({"prompt": [1], "n_predict": 0, "cache_prompt": false, "id_slot": slot, "lora": lora});
        self.post("/completion", request).await.map(drop)
    }
}

pub async fn json_of(response: Response<Incoming>) -> Result<Value> {
    let status = response.status();
    let bytes = response.into_body().collect().await.map_err(failure)?.to_bytes();
    let json: Value = serde_json::from_slice(&bytes).unwrap_or_default();
    let code = match status {
        StatusCode::OK => return Ok(json),
        StatusCode::SERVICE_UNAVAILABLE => FERRY_UNAVAILABLE,
        StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN => FERRY_DENIED,
        _ => FERRY_INVALID,
    };
    Err(Error::new(code, format!("the server says: {}", json["error"]["message"].as_str().unwrap_or(status.as_str()))))
}
