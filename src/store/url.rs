//! Store URLs. All that follows the bucket is a name, taken exactly: `%`, `?`, `#` and `@` mean nothing there.

use std::fmt;

use crate::runtime::{Env, Error, Result};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scheme {
    S3,
    Gs,
    Azure,
    Abfss,
    File,
    Mem,
}

const SCHEMES: [(&str, Scheme); 6] = [
    ("s3", Scheme::S3),
    ("gs", Scheme::Gs),
    ("azure", Scheme::Azure),
    ("abfss", Scheme::Abfss),
    ("file", Scheme::File),
    ("mem", Scheme::Mem),
];

/// What Hadoop, fsspec and others call the same stores.
const ALIASES: [(&str, Scheme); 7] = [
    ("s3a", Scheme::S3),
    ("s3n", Scheme::S3),
    ("gcs", Scheme::Gs),
    ("az", Scheme::Azure),
    ("wasb", Scheme::Azure),
    ("wasbs", Scheme::Azure),
    ("abfs", Scheme::Abfss),
];

/// How the names of query parameters that hold secrets end.
const SECRET_PARAMETERS: [&str; 8] = ["password", "pass", "pwd", "secret", "token", "key", "sig", "signature"];

impl Scheme {
    pub fn name(self) -> &'static str {
        SCHEMES.iter().find(|(_, scheme)| *scheme == self).map_or("", |(name, _)| name)
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Location {
    pub scheme: Scheme,
    pub anonymous: bool,
    /// Empty for `file`. For Azure it is `container@account.host`, so that equal buckets are the same place.
    pub bucket: String,
    /// Without the slash before it or any after it.
    pub path: String,
}

impl Location {
    pub fn parse(url: &str) -> Result<Self> {
        Self::parse_url(url, &[])
    }

    /// Also takes an absolute path. `others` are the schemes that the caller handles itself, for the error about one
    /// that nobody does.
    pub fn parse_url_or_path(text: &str, others: &[&str]) -> Result<Self> {
        Self::parse_url(&if text.starts_with('/') { format!("file://{text}") } else { text.to_owned() }, others)
    }

    fn parse_url(url: &str, others: &[&str]) -> Result<Self> {
        let (name, rest) = url.split_once("://").unwrap_or_default();
        let find = |names: &[(&str, Scheme)]| Some(names.iter().find(|(known, _)| known.eq_ignore_ascii_case(name))?.1);
        let Some(scheme) = find(&SCHEMES).or(find(&ALIASES)) else {
            let known: Vec<_> =
                SCHEMES.iter().map(|(name, _)| name).chain(others).map(|name| format!("{name}://")).collect();
            // Other text before `://` may hold a password.
            let is_scheme = !name.is_empty() && name.chars().all(|c| c.is_ascii_alphanumeric() || "+-. ".contains(c));
            let lacks_slashes = known.iter().any(|known| url.starts_with(known.trim_end_matches('/')));
            let shown = match (is_scheme, lacks_slashes) {
                (true, _) => format!("has the scheme '{name}'"),
                (_, true) => "lacks a slash after its scheme".to_owned(),
                _ => "has no scheme".to_owned(),
            };
            return Err(Error::invalid(format!(
                "the URL {shown}, but must start with one of {}; a local folder is file:// and its absolute path",
                known.join(", ")
            )));
        };
        check_no_secret(rest)?;
        let (authority, path) = rest.split_once('/').unwrap_or((rest, ""));
        let authority = if (scheme, authority) == (Scheme::File, "localhost") { "" } else { authority };
        // With one `@`, an Azure URL has a container that is named anonymous.
        let is_azure = matches!(scheme, Scheme::Azure | Scheme::Abfss);
        let unsigned = authority.strip_prefix("anonymous@").filter(|bucket| !is_azure || bucket.contains('@'));
        let (anonymous, bucket) = (unsigned.is_some(), unsigned.unwrap_or(authority));
        let with_account;
        let bucket = if is_azure && find(&SCHEMES).is_none() && !bucket.contains('@') {
            with_account = add_account(scheme, bucket)?;
            &with_account
        } else {
            bucket
        };
        match scheme {
            Scheme::File if !authority.is_empty() || rest.is_empty() => {
                return Err(Error::invalid("a file URL has three slashes and an absolute path, as in file:///dir"));
            }
            Scheme::File => {}
            // LMCache puts a whole host here, with its port. The store checks that this was asked for.
            Scheme::S3 => check_bucket(
                bucket
                    .rsplit_once(':')
                    .filter(|(_, port)| port.parse::<u16>().is_ok())
                    .map_or(bucket, |(host, _)| host),
            )?,
            Scheme::Gs | Scheme::Mem => check_bucket(bucket)?,
            Scheme::Azure | Scheme::Abfss => check_container(scheme, bucket)?,
        }
        Ok(Self { scheme, anonymous, bucket: bucket.to_owned(), path: path.trim_end_matches('/').to_owned() })
    }

    /// The bucket or container alone, and for Azure the account.
    pub fn container_and_account(&self) -> (&str, &str) {
        let (container, host) = self.bucket.split_once('@').unwrap_or((&self.bucket, ""));
        (container, host.split('.').next().unwrap_or_default())
    }
}

/// A query is part of the name, so a secret in one would go into every error, and into the names of objects.
fn check_no_secret(rest: &str) -> Result<()> {
    let query = rest.split_once('?').unwrap_or_default().1.to_ascii_lowercase();
    let mut names = query.split('&').filter_map(|pair| Some(pair.split_once('=')?.0));
    if names.any(|name| SECRET_PARAMETERS.iter().any(|secret| name.ends_with(secret))) {
        return Err(Error::invalid("the URL has a query with a secret in it; secrets go in options"));
    }
    Ok(())
}

/// `az://container` leaves the account to the environment.
fn add_account(scheme: Scheme, container: &str) -> Result<String> {
    let env = Env::capture();
    let in_connection_string = || super::cloud::connection_string(&env).remove("accountname");
    let account = env.first(&["AZURE_STORAGE_ACCOUNT", "AZURE_STORAGE_ACCOUNT_NAME"]).or_else(in_connection_string);
    let missing =
        "the URL names no account: set AZURE_STORAGE_ACCOUNT, or write container@account.blob.core.windows.net";
    let service = if scheme == Scheme::Abfss { "dfs" } else { "blob" };
    Ok(format!("{container}@{}.{service}.core.windows.net", account.ok_or_else(|| Error::invalid(missing))?))
}

fn check_container(scheme: Scheme, authority: &str) -> Result<()> {
    let (container, host) = authority.split_once('@').unwrap_or_default();
    let (account, domain) = host.split_once('.').unwrap_or_default();
    let service = if scheme == Scheme::Abfss { "dfs" } else { "blob" };
    let is_known = |service: &str| domain.eq_ignore_ascii_case(&format!("{service}.core.windows.net"));
    let is_name = |name: &str, more: &[u8]| {
        (1..=63).contains(&name.len()) && name.bytes().all(|c| c.is_ascii_alphanumeric() || more.contains(&c))
    };
    if is_name(container, b"-$") && is_name(account, b"") && (is_known(service) || is_known("dfs")) {
        return Ok(());
    }
    Err(Error::invalid(format!(
        "the URL must be {}://container@account.{service}.core.windows.net/path",
        scheme.name()
    )))
}

fn check_bucket(bucket: &str) -> Result<()> {
    // The bucket is not repeated, because a password may have been put in its place.
    match bucket.chars().find(|c| !c.is_ascii_alphanumeric() && !"-._".contains(*c)) {
        Some(bad) => Err(Error::invalid(format!("the URL's bucket holds {bad:?}; keys and endpoints go in options"))),
        None if bucket.trim_matches('.').is_empty() => Err(Error::invalid("the URL names no bucket")),
        None if bucket.len() > 255 => Err(Error::invalid("the URL's bucket has more than 255 characters")),
        None => Ok(()),
    }
}

impl fmt::Display for Location {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let slash = if self.path.is_empty() { "" } else { "/" };
        write!(f, "{}://{}{slash}{}", self.scheme.name(), self.bucket, self.path)
    }
}
