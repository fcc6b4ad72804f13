//! Writes an object of known size, as one request or as parallel parts.

use std::ops::Range;
use std::sync::Arc;

use base64::prelude::{BASE64_STANDARD, Engine as _};
use bytes::Bytes;
use futures_util::{StreamExt, TryStreamExt, stream};
use md5::{Digest, Md5};

use super::Object;
use super::pace::PacedBody;
use crate::memory::{ByteStream, Crc, HostCopy, LayerSums, Layering, Source, pieces};
use crate::runtime::units::format_size;
use crate::runtime::{Error, Job, Result, Status, in_parallel};
use crate::store::{Condition, MAX_PART, MAX_PARTS, Meta, Payload, Put};

/// Each time that an upload is dropped, a rival has completed its own.
const MAX_UPLOADS: usize = 16;

#[derive(Clone, Default)]
pub struct Write {
    /// Store a checksum. It goes ahead of the body, so the source is read twice: device spans from a copy on the host.
    pub checksum: bool,
    /// With `checksum`, also store one for each layer.
    pub layering: Option<Layering>,
    /// Never use a multipart upload.
    pub single: bool,
    pub condition: Condition,
    pub durable: bool,
    /// What it is a copy of. It keeps that one's checksums, which `checksum` then checks, and is no more readable.
    pub original: Option<Box<Meta>>,
}

impl Write {
    pub(super) fn put(&self) -> Put {
        let kept = self.original.as_deref().map(Put::copy_of).unwrap_or_default();
        Put { condition: self.condition.clone(), durable: self.durable, ..kept }
    }
}

impl Object {
    /// Returns the new version. Nothing appears under the name unless all of it does.
    pub async fn write(&self, source: Arc<dyn Source>, write: Write, job: &Job) -> Result<String> {
        let size = source.size();
        let limit = if write.single { MAX_PART } else { MAX_PART * MAX_PARTS };
        if size > limit {
            return self.named(
                "put",
                Err(Error::invalid(format!("it has {size} bytes, above the limit of {}", format_size(limit)))),
            );
        }
        let _host_copy = if write.checksum { self.named("put", HostCopy::made_of(&*source).await)? } else { None };
        let mut put = write.put();
        if write.checksum {
            let (whole, layers) = self.named("put", LayerSums::of(&*source, write.layering).await)?;
            match &put.checksum {
                Some(kept) => self.named("put", check_kept(whole, kept))?,
                None => (put.checksum, put.layers) = (Some(whole.stored()), layers.and_then(|layers| layers.stored())),
            }
        }
        // Below two whole parts, the two extra round trips of a multipart upload cost more than it saves.
        if write.single || size < (2 * self.engine.part_size).min(self.engine.capabilities.max_part) {
            let attempt = || async { self.store().put(&self.path, self.payload(&*source, 0..size).await?, &put).await };
            return self.publish(size, &put, attempt).await;
        }
        let may_repeat = self.engine.capabilities.drops_rival_uploads && put.condition == Condition::Always;
        for _ in 1..if may_repeat { MAX_UPLOADS } else { 1 } {
            match self.write_parts(&source, put.clone(), job).await {
                Err(error) if error.status == Status::Conflict => {}
                result => return result,
            }
            if let Some(same) = self.written_as(size, &put).await {
                return Ok(same);
            }
        }
        self.write_parts(&source, put, job).await
    }

    async fn write_parts(&self, source: &Arc<dyn Source>, put: Put, job: &Job) -> Result<String> {
        let (upload, size) = (Arc::new(self.begin_upload(put, job.guard()).await?.delaying(job)), source.size());
        let parts = pieces(0..size, self.engine.part_size.max(size.div_ceil(MAX_PARTS)));
        let work = parts.enumerate().map(|(index, part)| {
            let (upload, source) = (upload.clone(), source.clone());
            async move { upload.put_part(index, part.start, &*source, part).await }
        });
        in_parallel(self.engine.window(), work, |()| {}).await?;
        upload.complete().await
    }

    /// The object's version, if it has this size and checksum.
    async fn written_as(&self, size: u64, put: &Put) -> Option<String> {
        put.checksum.as_ref()?;
        self.stat()
            .await
            .ok()
            .filter(|meta| meta.size == size && meta.checksum == put.checksum)
            .map(|meta| meta.version)
    }

    /// Retries the call that makes an object appear. When a reply is lost, the retry can be refused because of our own
    /// write, which its size and checksum then identify.
    pub(super) async fn publish<F>(&self, size: u64, put: &Put, mut attempt: impl FnMut() -> F) -> Result<String>
    where
        F: Future<Output = Result<String>>,
    {
        let mut attempts = 0;
        let counted = || {
            attempts += 1;
            attempt()
        };
        let result = match self.retrying(counted).await {
            // The version to replace has gone.
            Err(error) if error.status == Status::NotFound && put.condition != Condition::Always => {
                Err(Error { status: Status::Conflict, ..error })
            }
            result => result,
        };
        if result.as_ref().is_err_and(|error| error.status == Status::Conflict)
            && attempts > 1
            && let Some(ours) = self.written_as(size, put).await
        {
            return Ok(ours);
        }
        self.named("put", result)
    }

    pub(super) async fn payload(&self, source: &dyn Source, range: Range<u64>) -> Result<Payload> {
        let md5 =
            if self.store().wants_md5() { Some(Box::pin(md5_of(source.read(range.clone()))).await?) } else { None };
        let (len, frames) = (range.end - range.start, source.read(range));
        let Some(paced) = self.paced_body() else { return Ok(Payload { len, frames, md5 }) };
        let next = async |(mut frames, mut paced): (ByteStream, PacedBody)| {
            let frame = frames.next().await?;
            paced.pass(frame.as_ref().map_or(0, Bytes::len)).await;
            Some((frame, (frames, paced)))
        };
        Ok(Payload { len, frames: stream::unfold((frames, paced), next).fuse().boxed(), md5 })
    }
}

pub(super) fn check_kept(crc: Crc, kept: &str) -> Result<()> {
    Crc::parse_stored(kept)?.map_or(Ok(()), |stored| crc.check(stored))
}

async fn md5_of(mut frames: ByteStream) -> Result<String> {
    let mut md5 = Md5::new();
    while let Some(frame) = frames.try_next().await? {
        md5.update(frame);
        tokio::task::yield_now().await;
    }
    Ok(BASE64_STANDARD.encode(md5.finalize()))
}
