//! Store URLs. All that follows the bucket is a name, taken exactly: `%`, `?`, `#` and `@` mean nothing there.

use std::fmt;

use crate::runtime::{Error, Result};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scheme {
    S3,
    File,
    Mem,
}

const SCHEMES: [(&str, Scheme); 3] = [("s3", Scheme::S3), ("file", Scheme::File), ("mem", Scheme::Mem)];

impl Scheme {
    pub fn name(self) -> &'static str {
        SCHEMES.iter().find(|(_, scheme)| *scheme == self).map_or("", |(name, _)| name)
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Location {
    pub scheme: Scheme,
    pub anonymous: bool,
    /// Empty for `file`.
    pub bucket: String,
    /// Without the slash before it or any after it.
    pub path: String,
}

impl Location {
    pub fn parse(url: &str) -> Result<Self> {
        let (name, rest) = url.split_once("://").unwrap_or_default();
        let Some(&(_, scheme)) = SCHEMES.iter().find(|(known, _)| known.eq_ignore_ascii_case(name)) else {
            let known: Vec<_> = SCHEMES.iter().map(|(name, _)| format!("{name}://")).collect();
            let shown = if name.is_empty() { "has no scheme".to_owned() } else { format!("has the scheme '{name}'") };
            return Err(Error::invalid(format!("the URL {shown}, but must start with one of {}", known.join(", "))));
        };
        let (authority, path) = rest.split_once('/').unwrap_or((rest, ""));
        let (anonymous, bucket) =
            authority.strip_prefix("anonymous@").map_or((false, authority), |bucket| (true, bucket));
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
            Scheme::Mem => check_bucket(bucket)?,
        }
        Ok(Self { scheme, anonymous, bucket: bucket.to_owned(), path: path.trim_end_matches('/').to_owned() })
    }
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
