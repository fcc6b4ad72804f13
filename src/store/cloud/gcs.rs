//! Google Cloud Storage, through its XML API.

use std::path::Path;
use std::sync::Arc;

use http::HeaderMap;
use http::header::CONTENT_LENGTH;
use object_store::StaticCredentialProvider;
use object_store::gcp::{GcpCredential, GcpCredentialProvider, GoogleCloudStorageBuilder};
use serde::Deserialize;
use serde_json::Value;

use super::gcs_identity::Identity;
use super::tokens::{self, Provider, Tokens};
use super::transport::{Peer, Transport, text};
use super::{Cloud, check_token, check_url, one_attempt};
use crate::net::Client;
use crate::runtime::{Env, Error, Options, Result, Scope, Status, causes, read_settings};
use crate::store::Location;

pub const GENERATION_MATCH: &str = "x-goog-if-generation-match";

pub fn open(scope: &Arc<Scope>, location: &Location, options: &mut Options, env: &Env) -> Result<Cloud> {
    let http = Client::new(scope.runtime(), options, env, None)?;
    let (endpoint, token, file) = (options.text("endpoint"), options.text("token"), options.text("credentials_file"));
    let emulator = env.first(&["STORAGE_EMULATOR_HOST"]).filter(|_| endpoint.is_none());
    // Google's own clients send no credentials to an emulator.
    let is_anonymous = location.anonymous || (emulator.is_some() && token.is_none() && file.is_none());
    let emulator = emulator.map(|host| if host.contains("://") { host } else { format!("http://{host}") });
    let endpoint = check_url("endpoint", endpoint.or(emulator).as_deref().unwrap_or("https://storage.googleapis.com"))?;

    let fixed = |bearer, source: &str| {
        (Arc::new(StaticCredentialProvider::new(GcpCredential { bearer })) as _, None, source.into())
    };
    let (credentials, tokens, source) = match token {
        _ if is_anonymous => fixed(String::new(), "anonymous"),
        Some(token) => fixed(check_token(&token)?, "the options"),
        None => {
            default_credentials(scope, file, env, Transport { http: http.clone(), peer: Peer::Identity, tokens: None })?
        }
    };
    let facts = [http.facts(&endpoint), vec![("credentials", source)]].concat();
    let client = builder(Transport { http, peer: Peer::Gcs, tokens })
        .with_bucket_name(&location.bucket)
        .with_base_url(&endpoint)
        .with_skip_signature(is_anonymous)
        .with_credentials(credentials);
    Ok(Cloud {
        client: Arc::new(client.build().map_err(|error| Error::invalid(causes(&error)))?),
        endpoint,
        facts,
        azure: None,
    })
}

fn builder(transport: Transport) -> GoogleCloudStorageBuilder {
    GoogleCloudStorageBuilder::new().with_retry(one_attempt()).with_http_connector(transport)
}

/// Application Default Credentials: a named file, gcloud's file, or the metadata server. It also says which.
fn default_credentials(
    scope: &Arc<Scope>,
    file: Option<String>,
    env: &Env,
    transport: Transport,
) -> Result<(GcpCredentialProvider, Option<Arc<Tokens>>, String)> {
    let gcloud = env.first(&["CLOUDSDK_CONFIG"]).or_else(|| Some(env.first(&["HOME"])? + "/.config/gcloud"));
    let gcloud = gcloud.map(|folder| folder + "/application_default_credentials.json");
    let file = file.or_else(|| env.first(&["GOOGLE_APPLICATION_CREDENTIALS"]));
    let mut identity = Identity::metadata_server(env);
    let file = file.or(gcloud.filter(|path| Path::new(path).exists()));
    let name = file.as_ref().map_or("the metadata server".to_owned(), |file| format!("the file '{file}'"));
    if let Some(file) = file {
        let bad = |why: &str| Error::invalid(format!("the credentials file '{file}' {why}")).about("credentials_file");
        let unsupported = |why: &str| Error { status: Status::Unsupported, ..bad(why) };
        let content = read_settings(&file).map_err(|error| bad(&format!("cannot be read: {error}")))?;
        let fields: Value = serde_json::from_str(&content).map_err(|error| bad(&format!("is not JSON: {error}")))?;
        let kind = fields["type"].as_str().unwrap_or_default();
        // The parser's own message may quote a secret.
        let damaged = || bad(&format!("lacks a field of its type, {kind}, or has a damaged one"));
        identity = match kind {
            // It signs its own tokens, and calls no service.
            "service_account" => {
                let built = builder(transport).with_bucket_name("unused").with_service_account_key(&content).build();
                return Ok((built.map_err(|_| damaged())?.credentials().clone(), None, name));
            }
            "authorized_user" | "external_account" => Identity::deserialize(&fields).map_err(|_| damaged())?,
            _ => {
                let known = "service_account, authorized_user and external_account";
                return Err(unsupported(&format!("has the type '{kind:.40}', but only {known} are supported")));
            }
        };
        if !identity.is_supported() {
            return Err(unsupported("must have a credential_source that gives a token by file or by url"));
        }
    }
    let source = Arc::new((identity, transport));
    let tokens = tokens::renewed(scope, move || {
        let source = source.clone();
        async move { source.0.token(&source.1).await }
    });
    Ok((Arc::new(Provider(tokens.clone(), |bearer| GcpCredential { bearer })), Some(tokens), name))
}

/// An inflated reply has neither the object's size nor the range that was asked for.
pub fn check_encoding(headers: &mut HeaderMap) -> Result<()> {
    if text(headers, "x-goog-stored-content-encoding") != "gzip" {
        return Ok(());
    }
    if text(headers, "content-encoding") != "gzip" {
        return Err(Status::Unsupported.error("it is stored with gzip, and came inflated although that was declined"));
    }
    if let Some(size) = headers.get("x-goog-stored-content-length").cloned() {
        headers.entry(CONTENT_LENGTH).or_insert(size);
    }
    Ok(())
}
