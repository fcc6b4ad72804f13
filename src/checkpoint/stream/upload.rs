//! Cuts bytes of unknown length into parts, and sends them while more arrive.

use std::ops::Range;
use std::path::PathBuf;
use std::sync::Arc;

use futures_util::TryStreamExt;
use futures_util::future::try_join_all;
use tokio::task::JoinSet;

use super::Budget;
use super::part::Part;
use crate::disk::Disk;
use crate::memory::{Source, pieces};
use crate::runtime::metrics::Counter;
use crate::runtime::{Error, Job, Options, Result, Scope, Status};
use crate::store::{Capabilities, Condition, MAX_PARTS, Put};
use crate::transfer::{Object, Upload, Write};

/// Parts double after this many. From the smallest first part, 10,000 then hold more than 9 TiB.
const PARTS_PER_SIZE: u64 = 900;

pub struct StreamingUpload {
    write: Write,
    first_part_size: u64,
    parallel_parts: usize,
    spill_folder: PathBuf,
    disk: Disk,
    budget: Budget,
    spills: Counter,
    part: Part,
    /// How many parts, and bytes, came before `part`.
    index: u64,
    offset: u64,
    sending: JoinSet<Result<()>>,
    upload: Option<Arc<Upload>>,
}

impl StreamingUpload {
    pub fn new(scope: &Scope, write: Write, first_part_size: u64, options: &mut Options) -> Result<Self> {
        let condition = match (options.flag("create_only", false)?, options.text("if_version")) {
            (false, None) => Condition::Always,
            (true, None) => Condition::Absent,
            (true, Some(_)) => return Err(Error::invalid("the options create_only and if_version exclude each other")),
            (false, Some(version)) if is_one_version(&version) => Condition::Version(version),
            (false, Some(_)) => {
                return Err(Error::option("if_version", "is not a version that a stat could give"));
            }
        };
        let spill_folder = options.text("spill_folder").map_or_else(std::env::temp_dir, PathBuf::from);
        let help = "Parts of write streams that went to disk because the memory budget was used up.";
        Ok(Self {
            write: Write { condition, single: true, ..write },
            first_part_size,
            parallel_parts: options.count("parallel_parts", 8, 1..=1024)?,
            disk: Disk::of(scope.runtime(), &spill_folder)?,
            spill_folder,
            budget: Budget::of(scope),
            spills: scope.runtime().metrics.counter("ferry_writer_spills_total", help, &[]),
            part: Part::default(),
            index: 0,
            offset: 0,
            sending: JoinSet::new(),
            upload: None,
        })
    }

    pub async fn append(&mut self, source: &dyn Source, object: &Object, job: &Job) -> Result<()> {
        while let Some(sent) = self.sending.try_join_next() {
            sent??;
        }
        if source.size() >= self.part_size(object) && self.upload_for(1, object, job).await?.is_on_local_disk().await {
            return self.send_directly(source, object, job).await;
        }
        let mut frames = source.read(0..source.size());
        while let Some(mut frame) = frames.try_next().await? {
            while !frame.is_empty() {
                let limit = self.part_size(object);
                if !self.part.append(&mut frame, limit, &self.budget).await? {
                    self.make_room().await?;
                } else if self.part.size() == limit {
                    self.send(object, job).await?;
                }
            }
            tokio::task::yield_now().await;
        }
        Ok(())
    }

    /// Returns the object's size and version.
    pub async fn finish(mut self, object: &Object, job: &Job) -> Result<(u64, String)> {
        // MinIO ignores If-Match for a key that does not exist.
        if matches!(self.write.condition, Condition::Version(_))
            && object.stat().await.is_err_and(|error| error.status == Status::NotFound)
        {
            return Err(Status::Conflict.error(format!("{} does not exist (option if_version)", object.url())));
        }
        let size = self.offset + self.part.size();
        let Some(upload) = self.upload.clone() else {
            self.part.seal();
            return Ok((size, object.write(Arc::new(self.part), self.write, job).await?));
        };
        if self.part.size() > 0 {
            self.send(object, job).await?;
        }
        while self.await_a_part().await? {}
        Ok((size, upload.complete().await?))
    }

    pub fn holds_memory(&self) -> bool {
        self.part.holds_memory()
    }

    /// Gives back the memory that only the caller's next write would free, if it is wanted.
    pub async fn review(&mut self, is_idle: bool) -> Result<()> {
        if self.holds_memory() && self.budget.is_wanted(is_idle) { self.spill().await } else { Ok(()) }
    }

    async fn make_room(&mut self) -> Result<()> {
        if self.await_a_part().await? { Ok(()) } else { self.spill().await }
    }

    async fn spill(&mut self) -> Result<()> {
        self.spills.inc();
        self.part.spill(&self.disk, &self.spill_folder).await
    }

    /// False if none is being sent.
    async fn await_a_part(&mut self) -> Result<bool> {
        let Some(sent) = self.sending.join_next().await else { return Ok(false) };
        sent?.map(|()| true)
    }

    fn part_size(&self, object: &Object) -> u64 {
        part_size(self.first_part_size, self.index, object.capabilities())
    }

    /// With no copy. On a network mount that hangs, it would hold the caller's memory past any deadline.
    async fn send_directly(&mut self, source: &dyn Source, object: &Object, job: &Job) -> Result<()> {
        if self.part.size() > 0 {
            self.send(object, job).await?;
        }
        let count = (source.size() / self.part_size(object)).clamp(1, self.parallel_parts as u64);
        let (ranges, first) = (pieces(0..source.size(), source.size().div_ceil(count)), self.index as usize);
        let (upload, offset) = (self.upload_for(count, object, job).await?, self.offset);
        let put = |(index, range): (usize, Range<u64>)| upload.put_part(index, offset + range.start, source, range);
        self.index += try_join_all((first..).zip(ranges).map(put).collect::<Vec<_>>()).await?.len() as u64;
        self.offset += source.size();
        Ok(())
    }

    /// Begins the upload if need be, for so many more parts.
    async fn upload_for(&mut self, parts: u64, object: &Object, job: &Job) -> Result<Arc<Upload>> {
        if self.index + parts > MAX_PARTS {
            return Err(Error::invalid(format!(
                "the stream is over {} bytes; raise the option part_size",
                self.offset
            )));
        }
        Ok(match &self.upload {
            Some(upload) => upload.clone(),
            None => self.upload.insert(Arc::new(object.begin_upload(self.put(), job.guard()).await?)).clone(),
        })
    }

    async fn send(&mut self, object: &Object, job: &Job) -> Result<()> {
        let upload = self.upload_for(1, object, job).await?;
        while self.sending.len() >= self.parallel_parts {
            self.await_a_part().await?;
        }
        let (mut part, index, offset) = (std::mem::take(&mut self.part), self.index as usize, self.offset);
        part.seal();
        (self.index, self.offset) = (self.index + 1, offset + part.size());
        self.sending.spawn(async move { upload.put_part(index, offset, &part, 0..part.size()).await });
        Ok(())
    }

    /// A checksum must be given before the first part. A random mark stands in for it, which readers skip, so that
    /// the upload can still be recognised if the reply to its completion is lost.
    fn put(&self) -> Put {
        let checksum = self.write.checksum.then(|| format!("1:none:{:016x}", fastrand::u64(..)));
        Put { checksum, condition: self.write.condition.clone(), durable: self.write.durable, ..Put::default() }
    }
}

/// It goes into If-Match, where `*` or a list would mean more than one version, and nothing would mean any.
fn is_one_version(text: &str) -> bool {
    let bare = text.trim_matches('"');
    !bare.is_empty() && bare.bytes().all(|c| c.is_ascii_graphic() && !b"*,\"".contains(&c))
}

fn part_size(first: u64, index: u64, store: &Capabilities) -> u64 {
    if store.has_equal_parts { first } else { (first << (index / PARTS_PER_SIZE)).min(store.max_part) }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::runtime::units::{MIB, TIB};
    use crate::store::MAX_PART;

    #[test]
    fn the_part_limit_is_not_the_ceiling() {
        for first in [5 * MIB, 8 * MIB, MAX_PART] {
            let sizes: Vec<_> = (0..MAX_PARTS).map(|index| part_size(first, index, &Capabilities::default())).collect();
            assert!(sizes.is_sorted() && sizes[0] == first && sizes[sizes.len() - 1] == MAX_PART);
            assert!(sizes.iter().sum::<u64>() > 9 * TIB);
        }
    }
}
