//! The headers that options add to requests: who pays, and how objects are encrypted.

use base64::prelude::{BASE64_STANDARD, Engine};
use http::{HeaderMap, HeaderName, HeaderValue, Method};
use md5::{Digest, Md5};

use super::bucket::Outgoing;
use super::endpoint::Endpoint;
use crate::runtime::{Error, Options, Result};

const SSE: &str = "server-side-encryption";

type List = Vec<(HeaderName, HeaderValue)>;

#[derive(Default)]
pub struct Headers {
    always: List,
    /// Encryption with keys that AWS holds. S3 refuses these on any request that does not begin an object.
    on_create: List,
    /// Encryption with the caller's key, which S3 needs whenever it touches the bytes.
    on_content: List,
    on_copy: List,
}

impl Headers {
    pub fn new(options: &mut Options, endpoint: &Endpoint) -> Result<Self> {
        let mut headers = Self::default();
        if options.flag("requester_pays", false)? {
            headers.always.push(header("request-payer", "requester")?);
        }
        let kinds = [
            ("none", None),
            ("aes256", Some("AES256")),
            ("aws:kms", Some("aws:kms")),
            ("aws:kms:dsse", Some("aws:kms:dsse")),
        ];
        let (kind, kms_key) = (options.choice("sse", &kinds)?, options.text("sse_kms_key_id"));
        if let Some(kind) = kind.or(kms_key.as_ref().map(|_| "aws:kms")) {
            headers.on_create.push(header(SSE, kind)?);
        }
        if let Some(key) = kms_key {
            if kind == Some("AES256") {
                return Err(Error::invalid("sse_kms_key_id does not go with sse=AES256").about("sse_kms_key_id"));
            }
            let named = header(&format!("{SSE}-aws-kms-key-id"), &key);
            headers.on_create.push(named.map_err(|error| error.context("sse_kms_key_id").about("sse_kms_key_id"))?);
        }
        if let Some(key) = options.text("sse_customer_key") {
            headers
                .add_customer_key(&key, endpoint)
                .map_err(|error| error.context("sse_customer_key").about("sse_customer_key"))?;
        }
        Ok(headers)
    }

    fn add_customer_key(&mut self, text: &str, endpoint: &Endpoint) -> Result<()> {
        let key = BASE64_STANDARD.decode(text).ok().filter(|key| key.len() == 32);
        let key = key.ok_or_else(|| Error::invalid("it must be 32 bytes in base64"))?;
        for (is_wrong, why) in [
            (!self.on_create.is_empty(), "it does not go with sse or sse_kms_key_id"),
            (!endpoint.is_tls(), "it is sent with each request, so it needs https"),
            (endpoint.is_express(), "directory buckets do not take one"),
        ] {
            if is_wrong {
                return Err(Error::invalid(why));
            }
        }
        for (name, value) in
            [("algorithm", "AES256"), ("key", text), ("key-md5", &BASE64_STANDARD.encode(Md5::digest(&key)))]
        {
            self.on_content.push(header(&format!("{SSE}-customer-{name}"), value)?);
            self.on_copy.push(header(&format!("copy-source-{SSE}-customer-{name}"), value)?);
        }
        Ok(())
    }

    pub fn add(&self, outgoing: &Outgoing, to: &mut HeaderMap) {
        let Outgoing { method, key, query, .. } = outgoing;
        let creates = match *method {
            Method::PUT => query.is_empty(),
            Method::POST => query.starts_with("uploads"),
            // A directory bucket takes its settings from the session.
            _ => query == "session",
        };
        for (list, applies) in [
            (&self.always, true),
            (&self.on_create, creates),
            (&self.on_content, !key.is_empty() && method != Method::DELETE),
            (&self.on_copy, outgoing.is_copy()),
        ] {
            if applies && !list.is_empty() {
                to.extend(list.iter().cloned());
            }
        }
    }
}

fn header(name: &str, value: &str) -> Result<(HeaderName, HeaderValue)> {
    let is_plain = !value.is_empty() && value.bytes().all(|c| c.is_ascii_graphic());
    let pair = HeaderName::try_from(format!("x-amz-{name}")).ok().zip(HeaderValue::from_str(value).ok());
    pair.filter(|_| is_plain).ok_or_else(|| Error::invalid("it must be ASCII text without spaces"))
}
