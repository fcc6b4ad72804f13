//! Azure Blob Storage, which also serves the accounts of Data Lake Storage.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http::header::AUTHORIZATION;
use http::{HeaderMap, Request};
use object_store::azure::{
    AzureAuthorizer, AzureConfigKey, AzureCredential, AzureCredentialProvider, MicrosoftAzureBuilder,
};
use object_store::client::{HttpRequest, HttpRequestBody};
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};

use super::tokens::{self, Provider, Token};
use super::transport::{CloudCall, Peer, Transport, text};
use super::{Cloud, check_token, check_url, failure, one_attempt};
use crate::net::Client;
use crate::runtime::{Env, Error, Options, Result, Scope, Status, causes, decode};
use crate::store::Location;

/// Azurite's account and key, which are public.
const EMULATOR: &str = "AccountName=devstoreaccount1;BlobEndpoint=http://127.0.0.1:10000/devstoreaccount1;\
    AccountKey=Eby8vdM02xNOcqFlqUwJPLlmEtlCDXJ1OUzFT50uSRZ6IFsuFq2UVErCz4I6tq/K1SZFPTOtr/KBHBeksoGMGw==";
pub const MAX_BLOCK: u64 = 4000 << 20;
const COPY_POLL: Duration = Duration::from_millis(200);

/// The variables of a service principal, a workload identity or a managed identity.
const IDENTITY: [(&str, AzureConfigKey); 6] = [
    ("AZURE_CLIENT_ID", AzureConfigKey::ClientId),
    ("AZURE_CLIENT_SECRET", AzureConfigKey::ClientSecret),
    ("AZURE_TENANT_ID", AzureConfigKey::AuthorityId),
    ("AZURE_AUTHORITY_HOST", AzureConfigKey::AuthorityHost),
    ("AZURE_FEDERATED_TOKEN_FILE", AzureConfigKey::FederatedTokenFile),
    ("IDENTITY_ENDPOINT", AzureConfigKey::MsiEndpoint),
];

pub struct Signer {
    credentials: AzureCredentialProvider,
    account: String,
}

impl Signer {
    pub async fn sign(&self, request: &mut HttpRequest) -> Result<()> {
        let credential = self.credentials.get_credential().await.map_err(failure::from_client)?;
        request.headers_mut().remove(AUTHORIZATION);
        AzureAuthorizer::new(&credential, &self.account).try_authorize(request).map_err(failure::from_client)
    }
}

pub struct Container {
    url: String,
    signer: Option<Arc<Signer>>,
    transport: Transport,
}

impl Container {
    /// object_store deletes only in batches, which need more rights than a delete and hide each blob's error.
    pub async fn delete(&self, path: &str, tag: Option<String>) -> Result<()> {
        let names: Vec<_> =
            path.split('/').map(|name| utf8_percent_encode(name, NON_ALPHANUMERIC).to_string()).collect();
        let request = Request::delete(format!("{}/{}", self.url, names.join("/")));
        let request = tag.into_iter().fold(request, |request, tag| request.header("if-match", tag));
        let request = request.body(HttpRequestBody::empty());
        let mut request = request.map_err(|error| Error::invalid(error.to_string()))?;
        if let Some(signer) = &self.signer {
            signer.sign(&mut request).await?;
        }
        self.transport.send(request).await.map(drop)
    }
}

pub fn open(scope: &Arc<Scope>, location: &Location, options: &mut Options, env: &Env) -> Result<Cloud> {
    let http = Client::new(scope.runtime(), options, env, None)?;
    let (container, account) = location.container_and_account();
    let account = account.to_ascii_lowercase();
    let mut settings = connection_settings(env, &account);
    let endpoint = options.text("endpoint").or(settings.remove("blobendpoint"));
    let endpoint = endpoint.or_else(|| env.first(&["AZURE_STORAGE_SERVICE_ENDPOINT", "AZURE_STORAGE_ENDPOINT"]));
    let suffix = settings.remove("endpointsuffix").unwrap_or_else(|| "core.windows.net".to_owned());
    let endpoint = check_url("endpoint", &endpoint.unwrap_or_else(|| format!("https://{account}.blob.{suffix}")))?;

    let transport = |peer, tokens| Transport { http: http.clone(), peer, tokens };
    let configure = |builder: MicrosoftAzureBuilder, transport| {
        let builder = builder.with_account(&account).with_container_name(container).with_endpoint(endpoint.clone());
        builder.with_retry(one_attempt()).with_http_connector(transport).with_skip_signature(location.anonymous)
    };
    let build = |builder: MicrosoftAzureBuilder| builder.build().map_err(|error| Error::invalid(causes(&error)));
    let (source, name) = identity(options, env, &account, settings)?;
    let shown = if location.anonymous { "anonymous" } else { name.unwrap_or("Microsoft Entra ID") };
    let facts = [http.facts(&endpoint), vec![("credentials", shown.to_owned())]].concat();
    let source = configure(source, transport(Peer::Identity, None));
    let mut credentials = build(source.clone())?.credentials().clone();
    let fetch = move || {
        // A new client has nothing in its cache, and so asks the service.
        let client = build(source.clone());
        async move {
            Token::parse(CloudCall::default().run_for_reply(client?.credentials().get_credential()).await?.1.body())
        }
    };
    let tokens = name.is_none().then(|| tokens::renewed(scope, fetch));
    if let Some(tokens) = &tokens {
        credentials = Arc::new(Provider(tokens.clone(), AzureCredential::BearerToken));
    }
    let signer = Signer { credentials: credentials.clone(), account: account.clone() };
    let signer = (!location.anonymous).then(|| Arc::new(signer));
    let signing = transport(Peer::Azure(signer.clone()), tokens.clone());
    let client = build(configure(MicrosoftAzureBuilder::new().with_credentials(credentials), signing))?;
    let transport = transport(Peer::Azure(None), tokens);
    let container = Container { url: format!("{endpoint}/{container}"), signer, transport };
    Ok(Cloud { client: Arc::new(client), endpoint, facts, azure: Some(Arc::new(container)) })
}

/// The connection string's settings, by their names in lower case.
pub fn connection_string(env: &Env) -> HashMap<String, String> {
    let parse = |text: &str| -> HashMap<_, _> {
        let pairs = text.split(';').filter_map(|pair| pair.split_once('='));
        pairs.map(|(name, value)| (name.trim().to_ascii_lowercase(), value.trim().to_owned())).collect()
    };
    let settings = parse(&env.first(&["AZURE_STORAGE_CONNECTION_STRING"]).unwrap_or_default());
    let is_emulator = settings.get("usedevelopmentstorage").is_some_and(|value| value.eq_ignore_ascii_case("true"));
    if is_emulator { parse(EMULATOR) } else { settings }
}

/// The same, unless they are for another account.
fn connection_settings(env: &Env, account: &str) -> HashMap<String, String> {
    let settings = connection_string(env);
    // One that holds only a signature names its account in the endpoint.
    let in_endpoint =
        || settings.get("blobendpoint").is_some_and(|url| url.split(['/', '.']).any(|part| part == account));
    let is_ours = settings.get("accountname").map_or_else(in_endpoint, |name| name.eq_ignore_ascii_case(account));
    if is_ours { settings } else { HashMap::new() }
}

/// The first source that has a secret gives all of them: options, the connection string, variables, or an identity.
/// It names the source, except for an identity, whose service issues tokens.
fn identity(
    options: &mut Options,
    env: &Env,
    account: &str,
    mut settings: HashMap<String, String>,
) -> Result<(MicrosoftAzureBuilder, Option<&'static str>)> {
    let named = env.first(&["AZURE_STORAGE_ACCOUNT", "AZURE_STORAGE_ACCOUNT_NAME"]);
    let variable =
        |names| env.first(names).filter(|_| named.as_ref().is_none_or(|name| name.eq_ignore_ascii_case(account)));
    let sources = [
        ["account_key", "sas_token", "token"].map(|name| options.text(name)),
        [settings.remove("accountkey"), settings.remove("sharedaccesssignature"), None],
        [variable(&["AZURE_STORAGE_KEY", "AZURE_STORAGE_ACCOUNT_KEY"]), variable(&["AZURE_STORAGE_SAS_TOKEN"]), None],
    ];
    let mut builder = MicrosoftAzureBuilder::new();
    let names = ["the options", "AZURE_STORAGE_CONNECTION_STRING", "AZURE_STORAGE_KEY or AZURE_STORAGE_SAS_TOKEN"];
    let (secrets, name) = sources.into_iter().zip(names).find(|(source, _)| source.iter().any(Option::is_some)).unzip();
    match secrets.unwrap_or_default() {
        [Some(key), ..] => return Ok((builder.with_access_key(key.trim()), name)),
        [_, Some(signature), _] => return Ok((builder.with_config(AzureConfigKey::SasKey, signature.trim()), name)),
        [.., Some(token)] => return Ok((builder.with_bearer_token_authorization(check_token(&token)?), name)),
        _ => {}
    }
    if let Some(host) = env.first(&["AZURE_POD_IDENTITY_AUTHORITY_HOST"]) {
        let host = check_url("AZURE_POD_IDENTITY_AUTHORITY_HOST", &host)?;
        builder = builder.with_msi_endpoint(host + "/metadata/identity/oauth2/token");
    }
    for (name, key) in IDENTITY {
        if let Some(value) = env.first(&[name]) {
            // AKS ends the authority's URL with a slash, and object_store adds another.
            let is_url = matches!(key, AzureConfigKey::AuthorityHost | AzureConfigKey::MsiEndpoint);
            builder = builder.with_config(key, if is_url { check_url(name, &value)? } else { value });
        }
    }
    Ok((builder, None))
}

/// object_store puts the federated token's file into its form as it is, even if it is empty or ends in a newline.
pub fn with_trimmed_token(form: Bytes) -> Result<Bytes> {
    let mut fields: Vec<_> = form_urlencoded::parse(&form).into_owned().collect();
    let Some((_, token)) = fields.iter_mut().find(|(name, _)| name == "client_assertion") else { return Ok(form) };
    *token = decode(token.as_bytes()).trim().to_owned();
    if token.is_empty() {
        return Err(Status::Denied.error("cannot get credentials: the file in AZURE_FEDERATED_TOKEN_FILE is empty"));
    }
    Ok(form_urlencoded::Serializer::new(String::new()).extend_pairs(fields).finish().into())
}

/// If these headers tell of a copy that is under way, waits a moment and returns true.
pub async fn is_copying(headers: &HeaderMap) -> Result<bool> {
    match text(headers, "x-ms-copy-status") {
        "" | "success" => Ok(false),
        "pending" => {
            tokio::time::sleep(COPY_POLL).await;
            Ok(true)
        }
        ended => {
            let why = text(headers, "x-ms-copy-status-description");
            Err(Status::Conflict.error(format!("the copy {ended:.20}: {why:.300}")))
        }
    }
}
