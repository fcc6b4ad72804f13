//! Where a bucket's requests go.

use http::Uri;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};

use crate::runtime::{Env, Error, Options, Result};
use crate::store::http::Origin;

/// All but SigV4's unreserved characters and the slash.
pub const ESCAPED_IN_KEYS: &AsciiSet =
    &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b'~').remove(b'/');

#[derive(Clone, Copy, PartialEq)]
enum Addressing {
    Auto,
    Path,
    Virtual,
    /// The URL holds the whole host name, as in LMCache's `s3://bucket.host:port`.
    Host,
}

pub struct Endpoint {
    pub region: String,
    /// The bucket's URL, with no slash at the end.
    base: String,
}

impl Endpoint {
    pub fn new(bucket: &str, options: &mut Options, env: &Env) -> Result<Self> {
        let region = options.text("region").or_else(|| env.first(&["AWS_REGION", "AWS_DEFAULT_REGION"]));
        let region = region.unwrap_or_else(|| "us-east-1".to_owned());
        if region.is_empty() || !region.bytes().all(|c| c.is_ascii_alphanumeric() || c == b'-' || c == b'_') {
            return Err(Error::invalid(format!("region {region:?} is not a region's name, such as us-east-1")));
        }
        let custom = options.text("endpoint").or_else(|| env.first(&["AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL"]));
        let choices = [
            ("auto", Addressing::Auto),
            ("path", Addressing::Path),
            ("virtual", Addressing::Virtual),
            ("host", Addressing::Host),
        ];
        let scheme = if options.flag("tls", true)? { "https" } else { "http" };
        let is_virtual = match options.choice("addressing", &choices)? {
            Addressing::Host => return Ok(Self { region, base: format!("{scheme}://{bucket}") }),
            _ if bucket.contains(':') => {
                return Err(Error::invalid("the URL's bucket has a port; use the option endpoint, or addressing=host"));
            }
            // AWS's certificate does not cover a bucket name with dots.
            Addressing::Auto => {
                custom.is_none() && bucket.bytes().all(|c| matches!(c, b'a'..=b'z' | b'0'..=b'9' | b'-'))
            }
            chosen => chosen == Addressing::Virtual,
        };
        let suffix = if region.starts_with("cn-") { ".cn" } else { "" };
        let service = custom.unwrap_or_else(|| format!("{scheme}://s3.{region}.amazonaws.com{suffix}"));
        let base = bucket_url(&service, bucket, is_virtual).map_err(|error| error.context("endpoint"))?;
        Ok(Self { region, base })
    }

    pub fn uri(&self, key: &str, query: &str) -> Result<Uri> {
        let mark = if query.is_empty() { "" } else { "?" };
        let uri = format!("{}/{}{mark}{query}", self.base, utf8_percent_encode(key, ESCAPED_IN_KEYS));
        Uri::try_from(uri).map_err(|error| Error::invalid(format!("cannot make a URL: {error}")))
    }
}

fn bucket_url(service: &str, bucket: &str, is_virtual: bool) -> Result<String> {
    let uri = service.parse::<Uri>().ok().filter(|_| !service.contains(['?', '#']));
    let uri = uri.ok_or_else(|| Error::invalid("it must be a URL such as https://host:9000"))?;
    Origin::of(&uri)?;
    let (scheme, authority) = (uri.scheme_str().unwrap_or_default(), uri.authority().map_or("", |a| a.as_str()));
    let path = uri.path().trim_end_matches('/');
    Ok(if is_virtual {
        format!("{scheme}://{bucket}.{authority}{path}")
    } else {
        format!("{scheme}://{authority}{path}/{bucket}")
    })
}
