//! GetObject, without rusoto. It has no XML, and rusoto's typed request and reply, with their thirty headers, would be
//! a tenth of a small read.

use std::ops::Range;

use http::header::{CONTENT_LENGTH, CONTENT_RANGE, ETAG, IF_MATCH, LAST_MODIFIED, RANGE};
use http::{HeaderMap, HeaderName, HeaderValue, Method, StatusCode};

use super::bucket::Outgoing;
use super::service::Service;
use super::{describe, extent, malformed, strong_tag};
use crate::runtime::{Error, Result};
use crate::store::{Body, Meta, Payload, Reply};

pub const CHECKSUM_HEADER: &str = "x-amz-meta-ferry-crc";
pub const LAYERS_HEADER: &str = "x-amz-meta-ferry-layers";

pub async fn get(service: &Service, path: &str, range: Option<&Range<u64>>, version: Option<&str>) -> Result<Reply> {
    let range = range.map(|range| (RANGE, format!("bytes={}-{}", range.start, range.end - 1)));
    let mut headers = HeaderMap::new();
    for (name, value) in range.into_iter().chain(version.and_then(strong_tag).map(|tag| (IF_MATCH, tag))) {
        let value = HeaderValue::try_from(value);
        headers.insert(name, value.map_err(|_| Error::invalid("the version cannot be sent in an HTTP request"))?);
    }
    let outgoing = Outgoing { key: path.to_owned(), headers, ..Outgoing::to_bucket(Method::GET) };
    let (head, body) = service.send(&outgoing, Payload::default()).await?.into_parts();

    let text = |name: &HeaderName| head.headers.get(name).map(|value| String::from_utf8_lossy(value.as_bytes()));
    let content_range = text(&CONTENT_RANGE);
    if head.status == StatusCode::PARTIAL_CONTENT && content_range.is_none() {
        return Err(malformed("status 206 but no Content-Range"));
    }
    let (range, size) = extent(content_range.as_deref(), text(&CONTENT_LENGTH).and_then(|len| len.parse().ok()))?;
    let checksum = text(&const { HeaderName::from_static(CHECKSUM_HEADER) }).map(Into::into);
    let meta = describe(size, text(&ETAG).map(Into::into), text(&LAST_MODIFIED).as_deref(), checksum);
    let layers = text(&const { HeaderName::from_static(LAYERS_HEADER) }).map(Into::into);
    Ok(Reply { meta: Meta { layers, ..meta }, range, body: Body::Http(body.into()) })
}
