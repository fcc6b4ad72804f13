//! Where Google's tokens come from: a gcloud user, workload identity federation, or the metadata server.

use std::collections::BTreeMap;

use base64::prelude::{BASE64_STANDARD, Engine};
use bytes::Bytes;
use http::Request;
use http::request::Builder;
use serde::Deserialize;
use serde_json::{Value, json};

use super::failure;
use super::tokens::Token;
use super::transport::Transport;
use crate::runtime::{Env, Error, Result, Status, decode, read_secret, threads};

const SCOPE: &str = "https://www.googleapis.com/auth/cloud-platform";
const USUAL_LIFE_SECONDS: u64 = 3600;

/// As a credentials file gives it.
#[derive(Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum Identity {
    AuthorizedUser {
        client_id: String,
        client_secret: String,
        refresh_token: String,
        token_uri: Option<String>,
    },
    ExternalAccount(Box<ExternalAccount>),
    /// Its host, unless it is turned off.
    #[serde(skip)]
    MetadataServer(Option<String>),
}

/// Google's AIP-4117.
#[derive(Deserialize)]
pub struct ExternalAccount {
    audience: String,
    subject_token_type: String,
    token_url: String,
    credential_source: Source,
    service_account_impersonation_url: Option<String>,
    #[serde(default)]
    service_account_impersonation: Value,
    client_id: Option<String>,
    client_secret: Option<String>,
    workforce_pool_user_project: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Source {
    environment_id: Option<String>,
    file: Option<String>,
    url: Option<String>,
    headers: BTreeMap<String, String>,
    format: Value,
}

impl Identity {
    pub fn metadata_server(env: &Env) -> Self {
        let host = env.first(&["GCE_METADATA_HOST", "GCE_METADATA_ROOT", "GCE_METADATA_IP"]);
        let is_off = env.first(&["NO_GCE_CHECK"]).is_some_and(|value| value.trim().eq_ignore_ascii_case("true"));
        Self::MetadataServer((!is_off).then(|| host.unwrap_or_else(|| "169.254.169.254".to_owned())))
    }

    /// False for an external account whose token comes from AWS's keys, a program or a certificate.
    pub fn is_supported(&self) -> bool {
        let Self::ExternalAccount(account) = self else { return true };
        let Source { environment_id, file, url, .. } = &account.credential_source;
        environment_id.is_none() && (file.is_some() || url.is_some())
    }

    pub async fn token(&self, transport: &Transport) -> Result<Token> {
        match self {
            Self::AuthorizedUser { client_id, client_secret, refresh_token, token_uri } => {
                let request = Request::post(token_uri.as_deref().unwrap_or("https://oauth2.googleapis.com/token"));
                let fields = [("client_id", client_id), ("client_secret", client_secret), ("refresh_token", refresh_token)];
                let fields = fields.map(|(name, value)| (name, &**value));
                post_form(transport, request, &[&[("grant_type", "refresh_token")], &fields[..]].concat()).await
            }
            Self::ExternalAccount(account) => account.token(transport).await,
            Self::MetadataServer(Some(host)) => {
                let url = format!("http://{host}/computeMetadata/v1/instance/service-accounts/default/token");
                Token::parse(&call(transport, Request::get(url).header("metadata-flavor", "Google"), "").await?)
            }
            Self::MetadataServer(None) => Err(Status::Denied.error(
                "no credentials in the options, GOOGLE_APPLICATION_CREDENTIALS or gcloud's file, and NO_GCE_CHECK is set; \
                 for a public bucket use gs://anonymous@bucket",
            )),
        }
    }
}

impl ExternalAccount {
    async fn token(&self, transport: &Transport) -> Result<Token> {
        let subject_token = self.credential_source.token(transport).await?;
        let mut request = Request::post(&self.token_url);
        let mut fields = vec![
            ("grant_type", "urn:ietf:params:oauth:grant-type:token-exchange"),
            ("requested_token_type", "urn:ietf:params:oauth:token-type:access_token"),
            ("audience", &self.audience),
            ("scope", SCOPE),
            ("subject_token_type", &self.subject_token_type),
            ("subject_token", &subject_token),
        ];
        let options = self.workforce_pool_user_project.as_ref().map(|it| json!({"userProject": it}).to_string());
        match (&self.client_id, &options) {
            (Some(id), _) => {
                let login =
                    BASE64_STANDARD.encode(format!("{id}:{}", self.client_secret.as_deref().unwrap_or_default()));
                request = request.header("authorization", format!("Basic {login}"));
            }
            (None, options) => fields.extend(options.as_deref().map(|options| ("options", options))),
        }
        let token = post_form(transport, request, &fields).await?;
        let Some(url) = &self.service_account_impersonation_url else { return Ok(token) };

        let life = self.service_account_impersonation["token_lifetime_seconds"].as_u64().unwrap_or(USUAL_LIFE_SECONDS);
        let request = Request::post(url).header("authorization", format!("Bearer {}", token.bearer));
        let body = json!({"scope": [SCOPE], "lifetime": format!("{life}s")}).to_string();
        let reply = call(transport, request.header("content-type", "application/json"), &body).await?;
        Token::new(serde_json::from_slice::<Value>(&reply).unwrap_or_default()["accessToken"].as_str(), Some(life))
    }
}

impl Source {
    /// It is read again for each renewal, since its issuer rotates it.
    async fn token(&self, transport: &Transport) -> Result<String> {
        let refused = |why: String| Status::Denied.error(format!("cannot get credentials: {why}"));
        let content = match self.file.clone() {
            Some(path) => {
                let read = move || read_secret(&path).map_err(|error| refused(format!("{path}: {error}")));
                threads::blocking(read).await?
            }
            None => {
                let request = Request::get(self.url.as_deref().unwrap_or_default());
                let request = self.headers.iter().fold(request, |it, (name, value)| it.header(name, value));
                decode(&call(transport, request, "").await?).into_owned()
            }
        };
        let text = content.trim();
        let Some(field) = self.format["subject_token_field_name"].as_str().filter(|_| self.format["type"] == "json")
        else {
            return Ok(text.to_owned());
        };
        let token = serde_json::from_str::<Value>(text).unwrap_or_default()[field].as_str().map(str::to_owned);
        token.ok_or_else(|| refused(format!("credential_source gives no JSON with the field '{field:.80}'")))
    }
}

async fn post_form(transport: &Transport, request: Builder, fields: &[(&str, &str)]) -> Result<Token> {
    let form = form_urlencoded::Serializer::new(String::new()).extend_pairs(fields).finish();
    Token::parse(&call(transport, request.header("content-type", "application/x-www-form-urlencoded"), &form).await?)
}

async fn call(transport: &Transport, request: Builder, body: &str) -> Result<Bytes> {
    let request = request.body(Bytes::copy_from_slice(body.as_bytes()).into());
    let request =
        request.map_err(|_| Error::invalid("cannot get credentials: a URL or a header for that is malformed"))?;
    let body = transport.send(request).await?.into_body().bytes().await;
    body.map_err(|error| failure::from_client(object_store::Error::Generic { store: "token", source: error.into() }))
}
