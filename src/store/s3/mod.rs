//! S3 and its compatibles. rusoto types most requests and replies, and only this folder names it:
//! addressing, signing, credentials and the network are ours, so none of its old HTTP or TLS code is linked.

mod bucket;
mod config;
mod credentials;
mod dispatch;
mod endpoint;
mod express;
mod failure;
mod get;
mod headers;
mod profile_file;
mod service;
mod sign;
mod upload;

use std::ops::Range;
use std::sync::Arc;

use async_trait::async_trait;
use futures_util::{TryStreamExt, stream};
use percent_encoding::percent_decode_str;
use reqsign_core::time::Timestamp;
use rusoto_core::ByteStream;
use rusoto_s3::{
    CopyObjectRequest, DeleteObjectRequest, HeadObjectRequest, ListObjectsV2Request, PutObjectRequest, S3 as _,
};

pub use self::credentials::{Callback, set_callback};
use self::dispatch::S3Call;
use self::get::get;
use self::service::Service;
use super::{
    Body, CHECKSUM_NAME, Capabilities, Condition, Facts, LAYERS_NAME, List, Location, Meta, Page, Payload, Put, Reply,
    Store, Upload, unix_ms,
};
use crate::runtime::units::GIB;
use crate::runtime::{Env, Error, Options, Result, Scope, Status};

const MAX_PAGE: usize = 1000;

type Metadata = Option<std::collections::HashMap<String, String>>;

pub struct S3(Arc<Service>);

impl S3 {
    pub fn new(scope: &Arc<Scope>, location: &Location, options: &mut Options, env: &Env) -> Result<Self> {
        Service::new(scope, location, options, env).map(Self)
    }
}

#[async_trait]
impl Store for S3 {
    fn capabilities(&self) -> Capabilities {
        // S3 can copy 5 GB at once, but parts are copied in parallel and retried alone.
        Capabilities {
            is_remote: true,
            endpoint: self.0.custom_url.clone(),
            copy_limit: GIB,
            has_equal_parts: self.0.is_r2,
            ..Capabilities::default()
        }
    }

    fn facts(&self) -> Facts {
        self.0.bucket.facts()
    }

    fn wants_md5(&self) -> bool {
        self.0.wants_md5()
    }

    async fn get(&self, path: &str, range: Range<u64>, version: Option<&str>) -> Result<Reply> {
        match get(&self.0, path, Some(&range), version).await {
            // No range of an empty object can be had.
            Err(error) if error.status == Status::SizeMismatch && range.start == 0 => {
                Box::pin(get(&self.0, path, None, version)).await
            }
            Err(error) if error.status == Status::SizeMismatch => {
                let meta = self.head(path).await?;
                Ok(Reply { range: meta.size..meta.size, meta, body: Body::new(stream::empty()) })
            }
            result => result,
        }
    }

    async fn head(&self, path: &str) -> Result<Meta> {
        let request = HeadObjectRequest { key: path.to_owned(), ..Default::default() };
        let reply = S3Call::new(&self.0).run(async |s3| s3.head_object(request).await).await?;
        let mut metadata = reply.metadata.unwrap_or_default();
        let (size, [checksum, layers]) =
            (extent(None, reply.content_length)?.1, [CHECKSUM_NAME, LAYERS_NAME].map(|name| metadata.remove(name)));
        Ok(Meta { layers, ..describe(size, reply.e_tag, reply.last_modified.as_deref(), checksum) })
    }

    async fn put(&self, path: &str, payload: Payload, put: &Put) -> Result<String> {
        let request = PutObjectRequest {
            key: path.to_owned(),
            content_md5: payload.md5.clone(),
            body: Some(body(payload)),
            metadata: metadata(put),
            ..Default::default()
        };
        let reply =
            S3Call::new(&self.0).on_condition(&put.condition).run(async |s3| s3.put_object(request).await).await?;
        Ok(reply.e_tag.unwrap_or_default())
    }

    async fn begin_upload(&self, path: &str, put: &Put) -> Result<Arc<dyn Upload>> {
        Ok(Arc::new(upload::Multipart::begin(&self.0, path, put).await?))
    }

    async fn copy(&self, from: &str, meta: &Meta, to: &str) -> Result<()> {
        let request = CopyObjectRequest {
            key: to.to_owned(),
            copy_source: self.0.copy_source(from),
            copy_source_if_match: strong_tag(&meta.version),
            ..Default::default()
        };
        let call = S3Call::new(&self.0).expecting("CopyObjectResult").patiently();
        call.run(async |s3| s3.copy_object(request).await).await.map(drop)
    }

    async fn delete(&self, path: &str, version: Option<&str>) -> Result<()> {
        let request = DeleteObjectRequest { key: path.to_owned(), ..Default::default() };
        let condition = version.and_then(strong_tag).map_or(Condition::Always, Condition::Version);
        match S3Call::new(&self.0).on_condition(&condition).run(async |s3| s3.delete_object(request).await).await {
            Err(error) if error.status != Status::NotFound => Err(error),
            _ => Ok(()),
        }
    }

    async fn list(&self, list: &List) -> Result<Page> {
        // A directory bucket lists only whole folders.
        let folder = &list.prefix[..list.prefix.rfind('/').map_or(0, |slash| slash + 1)];
        let asked = if self.0.is_express { folder } else { &list.prefix };
        let request = ListObjectsV2Request {
            prefix: Some(asked.to_owned()),
            delimiter: (!list.recursive).then(|| "/".to_owned()),
            continuation_token: list.token.clone(),
            max_keys: Some(list.limit.clamp(1, MAX_PAGE) as i64),
            // XML cannot carry every character that a key can.
            encoding_type: Some("url".to_owned()),
            ..Default::default()
        };
        let reply = S3Call::new(&self.0)
            .expecting("ListBucketResult")
            .run(async |s3| s3.list_objects_v2(request).await)
            .await?;
        let encoded = reply.encoding_type.as_deref() == Some("url");
        let name = |name: Option<String>| {
            let name = name.and_then(|name| if encoded { decode(&name) } else { Some(name) });
            name.filter(|name| name.starts_with(asked)).ok_or_else(|| malformed("a name that was not asked for"))
        };
        let mut entries = Vec::new();
        for object in reply.contents.unwrap_or_default() {
            let size =
                object.size.and_then(|size| size.try_into().ok()).ok_or_else(|| malformed("an object with no size"))?;
            let modified = object.last_modified.and_then(|time| time.parse::<Timestamp>().ok());
            let modified_ms = modified.map_or(0, |time| unix_ms(time.as_system_time()));
            let meta = Meta { size, version: object.e_tag.unwrap_or_default(), modified_ms, ..Meta::default() };
            entries.push((name(object.key)?, Some(meta)));
        }
        for folder in reply.common_prefixes.unwrap_or_default() {
            entries.push((name(folder.prefix)?, None));
        }
        entries.retain(|(name, _)| name.starts_with(&list.prefix));
        entries.sort_by(|a, b| a.0.cmp(&b.0));
        let next =
            reply.next_continuation_token.filter(|token| !token.is_empty() && Some(token) != list.token.as_ref());
        if reply.is_truncated == Some(true) && next.is_none() {
            return Err(malformed("no new token, although the listing goes on"));
        }
        Ok(Page { entries, next: next.filter(|_| reply.is_truncated != Some(false)) })
    }
}

fn malformed(what: &str) -> Error {
    Error::transient(format!("the server's reply has {what}"))
}

/// If-Match never matches a weak tag. The engine compares each reply's tag in any case.
fn strong_tag(version: &str) -> Option<String> {
    (!version.is_empty() && !version.starts_with("W/")).then(|| version.to_owned())
}

fn decode(name: &str) -> Option<String> {
    percent_decode_str(&name.replace('+', " ")).decode_utf8().ok().map(Into::into)
}

/// The bytes that a reply carries, and the size of the whole object.
fn extent(content_range: Option<&str>, content_length: Option<i64>) -> Result<(Range<u64>, u64)> {
    let length = content_length.and_then(|length| u64::try_from(length).ok());
    let Some(text) = content_range else {
        return length.map(|size| (0..size, size)).ok_or_else(|| malformed("no Content-Length"));
    };
    let parse = || {
        let (range, size) = text.strip_prefix("bytes ")?.split_once('/')?;
        let (first, last) = range.split_once('-')?;
        let (first, last, size): (u64, u64, u64) = (first.parse().ok()?, last.parse().ok()?, size.parse().ok()?);
        let is_sound = first <= last && last < size && length.is_none_or(|length| length == last - first + 1);
        is_sound.then(|| (first..last + 1, size))
    };
    parse()
        .ok_or_else(|| malformed(&format!("a Content-Range ({text:.80}) that is malformed or at odds with its length")))
}

fn describe(size: u64, e_tag: Option<String>, last_modified: Option<&str>, checksum: Option<String>) -> Meta {
    Meta {
        size,
        version: e_tag.unwrap_or_default(),
        modified_ms: last_modified.and_then(|time| httpdate::parse_http_date(time).ok()).map_or(0, unix_ms),
        checksum,
        ..Meta::default()
    }
}

fn metadata(put: &Put) -> Metadata {
    let entries = [(CHECKSUM_NAME, &put.checksum), (LAYERS_NAME, &put.layers)].into_iter();
    Some(entries.filter_map(|(name, value)| Some((name.to_owned(), value.clone()?))).collect())
}

fn body(payload: Payload) -> ByteStream {
    ByteStream::new_with_size(payload.frames.map_err(std::io::Error::other), payload.len as usize)
}

#[cfg(test)]
mod tests {
    use super::extent;

    #[test]
    fn a_content_range_is_sound_or_refused() {
        assert_eq!(extent(Some("bytes 2-5/10"), Some(4)).unwrap(), (2..6, 10));
        let mut random = fastrand::Rng::with_seed(11);
        let numbers = ["0", "1", "5", "9", "10", "-1", "*", "", "18446744073709551615", "99999999999999999999"];
        for _ in 0..5000 {
            let [first, last, size] = [(); 3].map(|()| random.choice(numbers).unwrap());
            let length = random.bool().then(|| random.i64(-1..11));
            if let Ok((range, size)) = extent(Some(&format!("bytes {first}-{last}/{size}")), length) {
                assert!(!range.is_empty() && range.end <= size);
                assert!(length.is_none_or(|length| length < 0 || length as u64 == range.end - range.start));
            }
        }
    }
}
