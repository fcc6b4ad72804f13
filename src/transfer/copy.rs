//! Copies an object, with its checksums.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use bytes::Bytes;

use super::write::check_kept;
use super::{Object, Read, Write};
use crate::memory::{Crc, pieces};
use crate::runtime::units::MIB;
use crate::runtime::{Job, Result, Status, in_parallel};
use crate::store::{MAX_PARTS, Meta, Put, clip};

const COPY_PART: u64 = 256 * MIB;
/// How many parts a copy to another store holds in memory.
const RELAYED_PARTS: usize = 8;

impl Object {
    /// Copies to any store, through this machine, and gives the size. `write` says what a copy gets if there is no checksum.
    pub async fn relay_to(&self, target: &Self, write: Write, verify: bool, job: &Job) -> Result<u64> {
        // Only a get gives all of the checksums.
        let (first, meta) = self.piece(0..target.engine.part_size, None, verify).await?;
        let (size, kept) = (meta.size, meta.checksum.clone());
        let write = Write { checksum: write.checksum && kept.is_none(), original: Some(meta.clone().into()), ..write };
        job.progress().bytes_total.store(size, Relaxed);
        if first.len() as u64 == size {
            target.write(Arc::new(first), write, job).await?;
            job.progress().bytes_done.store(size, Relaxed);
            return Ok(size);
        }
        let upload = Arc::new(target.begin_upload(write.put(), job.guard()).await?.delaying(job));
        let parts = pieces(0..size, target.engine.part_size.max(size.div_ceil(MAX_PARTS)));
        let (mut crcs, mut first) = (vec![Crc::default(); parts.len()], Some(first));
        let work = parts.enumerate().map(|(index, part)| {
            let (upload, from, meta) = (upload.clone(), self.clone(), meta.clone());
            let first = first.take().filter(|first| first.len() as u64 == part.end);
            async move {
                let bytes = match first {
                    Some(first) => first,
                    None => from.piece(part.clone(), Some(meta), false).await?.0,
                };
                upload.put_part(index, part.start, &bytes, 0..bytes.len() as u64).await?;
                Ok((index, Crc::of_bytes(&bytes)))
            }
        });
        in_parallel(RELAYED_PARTS, work, |(index, crc): (usize, Crc)| {
            job.progress().bytes_done.fetch_add(crc.len, Relaxed);
            crcs[index] = crc;
        })
        .await?;
        let whole = crcs.into_iter().fold(Crc::default(), Crc::then);
        self.named("get", kept.filter(|_| verify).map_or(Ok(()), |kept| check_kept(whole, &kept)))?;
        upload.complete().await.map(|_| size)
    }

    async fn piece(&self, range: Range<u64>, pinned: Option<Meta>, verify: bool) -> Result<(Bytes, Meta)> {
        let size_of = |meta: &Meta| Ok(clip(&range, meta.size).count() as u64);
        let (bytes, meta) = self.read_to_memory(Read { range: range.clone(), pinned, verify }, size_of).await?;
        Ok((bytes.into(), meta))
    }

    /// Copies the version that `meta`, from `stat`, describes, inside the store. `target` must come from the same engine.
    pub async fn copy_to(&self, meta: &Meta, target: &Self, job: &Job) -> Result<()> {
        if meta.size > self.engine.capabilities.copy_limit {
            match self.copy_in_parts(meta, target, job).await {
                // GCS's S3 API copies no parts, but any object whole.
                Err(error) if matches!(error.status, Status::Unsupported | Status::Invalid) => {}
                result => return result,
            }
        }
        self.named("copy", self.retrying(|| self.store().copy(&self.path, meta, &target.path)).await)
    }

    async fn copy_in_parts(&self, meta: &Meta, target: &Self, job: &Job) -> Result<()> {
        let upload = Arc::new(target.begin_upload(Put::copy_of(meta), job.guard()).await?.delaying(job));
        let parts = pieces(0..meta.size, COPY_PART.max(meta.size.div_ceil(MAX_PARTS)));
        let work = parts.enumerate().map(|(index, part)| {
            let (upload, from, meta) = (upload.clone(), self.clone(), meta.clone());
            async move { upload.copy_part(index, &from, &meta, part).await }
        });
        in_parallel(self.engine.window(), work, |()| {}).await?;
        upload.complete().await.map(drop)
    }
}
