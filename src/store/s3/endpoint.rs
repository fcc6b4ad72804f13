//! Where a bucket's requests go.

use http::Uri;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};

use super::config::Config;
use super::express;
use crate::net::Origin;
use crate::runtime::{Error, Options, Result};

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

#[derive(Clone)]
pub struct Endpoint {
    /// The name alone, also where the URL holds a host.
    pub bucket: String,
    pub region: String,
    /// Nothing has named the region.
    pub is_guess: bool,
    /// The bucket's URL, with no slash at the end.
    pub base: String,
    /// Set unless the user chose the host.
    style: Option<Style>,
}

/// How to make the URL of a bucket on AWS.
#[derive(Clone, Copy)]
struct Style {
    scheme: &'static str,
    is_virtual: bool,
}

impl Endpoint {
    /// Empty on AWS, where a bucket's name says which it is.
    pub fn custom_url(&self) -> String {
        self.style.map_or(self.base.clone(), |_| String::new())
    }

    /// `authority` is what the URL has in the place of the bucket.
    pub fn new(authority: &str, options: &mut Options, config: &Config) -> Result<Self> {
        let (region, custom) = (options.text("region"), options.text("endpoint").or_else(|| config.endpoint("s3")));
        let choices = [
            ("auto", Addressing::Auto),
            ("path", Addressing::Path),
            ("virtual", Addressing::Virtual),
            ("host", Addressing::Host),
        ];
        let scheme = if options.flag("tls", true)? { "https" } else { "http" };
        let addressing = options.choice("addressing", &choices)?;
        let (bucket, in_host) = if addressing == Addressing::Host { split_host(authority) } else { (authority, None) };
        let zone = express::zone_of(bucket);
        // What the URL says of this bucket outranks a default for the whole machine.
        let region = region.or(in_host).or_else(|| zone.and_then(express::region_of)).or_else(|| config.region());
        let (is_guess, region) = (region.is_none(), region.unwrap_or_else(|| "us-east-1".to_owned()));
        if !is_region(&region) {
            return Err(
                Error::invalid(format!("region {region:?} is not a region's name, such as us-east-1")).about("region")
            );
        }
        let endpoint = |base, style| Self { bucket: bucket.to_owned(), region: region.clone(), is_guess, base, style };
        let is_virtual = match addressing {
            Addressing::Host => return Ok(endpoint(format!("{scheme}://{authority}"), None)),
            _ if bucket.contains(':') => {
                return Err(Error::invalid("the URL's bucket has a port; use the option endpoint, or addressing=host"));
            }
            Addressing::Path if zone.is_some() && custom.is_none() => {
                return Err(
                    Error::invalid("a directory bucket cannot be reached with addressing=path").about("addressing")
                );
            }
            Addressing::Auto => {
                let is_wanted = match config.get(&[], "s3.addressing_style").as_deref() {
                    Some("virtual") => !custom.as_deref().is_some_and(is_ip_url),
                    Some("path") if zone.is_none() => false,
                    _ => custom.is_none(),
                };
                // A certificate does not cover a bucket name with dots.
                is_wanted && bucket.bytes().all(|c| matches!(c, b'a'..=b'z' | b'0'..=b'9' | b'-'))
            }
            chosen => chosen == Addressing::Virtual,
        };
        let style = custom.is_none().then_some(Style { scheme, is_virtual });
        let service = custom.unwrap_or_else(|| aws_url(scheme, zone, &region));
        Ok(endpoint(
            bucket_url(&service, bucket, is_virtual).map_err(|error| error.context("endpoint").about("endpoint"))?,
            style,
        ))
    }

    pub fn is_express(&self) -> bool {
        express::zone_of(&self.bucket).is_some()
    }

    pub fn is_r2(&self) -> bool {
        host_of(&self.base).ends_with(".r2.cloudflarestorage.com")
    }

    pub fn is_tls(&self) -> bool {
        self.base.starts_with("https:")
    }

    pub fn is_aws(&self) -> bool {
        self.style.is_some()
    }

    /// True if another region means another host.
    pub fn follows_region(&self) -> bool {
        self.is_aws() && !self.is_express()
    }

    /// A host that the user chose is never left, but requests to it can be signed for another region.
    pub fn may_move(&self, to_another_host: bool) -> bool {
        self.follows_region() || !(to_another_host || self.is_express())
    }

    /// `None` if that is no move, or no region. Only the name is taken from a server, never a host.
    pub fn moved_to(&self, region: &str) -> Option<Self> {
        if region == self.region || !is_region(region) {
            return None;
        }
        let base = match self.style {
            Some(style) => bucket_url(&aws_url(style.scheme, None, region), &self.bucket, style.is_virtual).ok()?,
            None => self.base.clone(),
        };
        Some(Self { region: region.to_owned(), is_guess: false, base, ..self.clone() })
    }

    pub fn uri(&self, key: &str, query: &str) -> Result<Uri> {
        let mark = if query.is_empty() { "" } else { "?" };
        let uri = format!("{}/{}{mark}{query}", self.base, utf8_percent_encode(key, ESCAPED_IN_KEYS));
        Uri::try_from(uri).map_err(|error| Error::invalid(format!("cannot make a URL: {error}")))
    }
}

fn is_region(text: &str) -> bool {
    (1..64).contains(&text.len()) && text.bytes().all(|c| c.is_ascii_alphanumeric() || c == b'-' || c == b'_')
}

fn aws_url(scheme: &str, zone: Option<&str>, region: &str) -> String {
    let service = zone.map_or("s3".to_owned(), |zone| format!("s3express-{zone}"));
    format!("{scheme}://{service}.{region}.{}", aws_domain(region))
}

pub fn aws_domain(region: &str) -> &str {
    match region.split('-').next() {
        Some("cn") => "amazonaws.com.cn",
        Some("eusc") => "amazonaws.eu",
        _ => "amazonaws.com",
    }
}

fn host_of(url: &str) -> String {
    url.parse::<Uri>().ok().and_then(|uri| Some(uri.host()?.to_ascii_lowercase())).unwrap_or_default()
}

fn is_ip_url(url: &str) -> bool {
    host_of(url).trim_matches(['[', ']']).parse::<std::net::IpAddr>().is_ok()
}

/// The bucket in `bucket.host:port`, and the region if the host is one of AWS's that names it.
fn split_host(authority: &str) -> (&str, Option<String>) {
    let host = authority.split(':').next().unwrap_or_default();
    let service = [".s3.", ".s3-", ".s3express-"].iter().filter_map(|mark| host.rfind(mark)).max();
    let (bucket, rest) = host.split_at(service.or_else(|| host.find('.')).unwrap_or(host.len()));
    let last_label = rest.rsplit_once(".amazonaws.").and_then(|(labels, _)| labels.rsplit('.').next());
    let region = last_label.map(|label| label.trim_start_matches("s3-"));
    (bucket, region.filter(|region| region.matches('-').count() >= 2).map(str::to_owned))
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

#[cfg(test)]
mod tests {
    use super::split_host;

    #[test]
    fn a_host_gives_its_bucket_and_region() {
        for (host, bucket, region) in [
            ("b.s3.eu-west-1.amazonaws.com", "b", Some("eu-west-1")),
            ("a.s3.b.s3-us-west-2.amazonaws.com:443", "a.s3.b", Some("us-west-2")),
            ("b.s3.dualstack.cn-north-1.amazonaws.com.cn", "b", Some("cn-north-1")),
            ("b--use1-az4--x-s3.s3express-use1-az4.us-east-1.amazonaws.com", "b--use1-az4--x-s3", Some("us-east-1")),
            ("b.s3.amazonaws.com", "b", None),
            ("b.s3-accelerate.amazonaws.com", "b", None),
            ("b.minio.example:9000", "b", None),
        ] {
            assert_eq!(split_host(host), (bucket, region.map(str::to_owned)));
        }
    }
}
