//! One rank's share of a save: its shards, and then the receipt that says they are whole.

use std::cmp::Reverse;
use std::collections::HashSet;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use bytes::Bytes;
use futures_util::TryStreamExt;
use futures_util::future::try_join;

use super::format::{BLOCK_SIZES, CUTS, Cut, Cuts, Manifest, ShardEntry, receipt_name, to_hex};
use super::{Checkpoint, Generation};
use crate::checkpoint::fetch::MAX_HEADER;
use crate::checkpoint::joined::Concatenation;
use crate::checkpoint::tensors::header::{self, METADATA, Metadata};
use crate::checkpoint::tensors::{TensorBuffer, TensorSpec};
use crate::checkpoint::{prefix, unless_missing};
use crate::disk::check_relative;
use crate::fs::Fs;
use crate::memory::Crc;
use crate::memory::{PendingBuffers, ReadyBuffers, Source, pieces};
use crate::runtime::codes::*;
use crate::runtime::units::{GIB, MIB, TIB};
use crate::runtime::{Error, Launch, Operation, Options, Result, Status, Submit, in_parallel};
use crate::store::Condition;
use crate::transfer::{Object, Write};

const SAVE: Operation = Operation { name: "save", flags: FERRY_FLAG_CUDA_STREAM, priority: FERRY_PRIORITY_BULK };

/// Enough to checksum faster than a network sends.
const CHECKSUM_TASKS: usize = 4;

#[derive(Clone, Copy)]
pub struct Rank {
    pub index: u32,
    pub world_size: u32,
}

struct Saved {
    share: TensorBuffer,
    whole: TensorSpec,
    own: TensorSpec,
}

/// Each tensor comes with the form of the whole, also if only a slice of it is saved.
pub fn save(
    fs: Arc<Fs>,
    folder: &str,
    generation: &str,
    rank: Rank,
    tensors: Vec<(TensorBuffer, TensorSpec)>,
    mut options: Options,
    submit: Submit,
) -> Result<Launch> {
    let (folder, generation) = (folder.to_owned(), Generation::parse(generation)?);
    let prefix = prefix::for_rank(rank.index, rank.world_size, &mut options)?.trim_start_matches('/').to_owned();
    let block_size = options.size("block_size", MIB, BLOCK_SIZES)?;
    let max_shard_size = options.size("max_shard_size", 5 * GIB, 1..=TIB)?;
    options.finish()?;
    check_relative(&prefix).map_err(|error| error.context(format_args!("the prefix '{prefix:.200}'")))?;
    if rank.index >= rank.world_size {
        return Err(Error::invalid(format!("rank is {}, but world_size is {}", rank.index, rank.world_size)));
    }
    let pending = PendingBuffers::new(&fs.scope, &submit, tensors.iter().map(|(share, _)| &share.spans))?;
    let shards = into_shards(checked(tensors)?, max_shard_size);

    fs.scope.clone().submit_one(SAVE, submit, move |job| async move {
        let (checkpoint, progress) = (Checkpoint::new(&fs, &folder, &job, MAX_HEADER), job.progress());
        let size = shards.iter().flatten().map(|tensor| tensor.own.size()).sum();
        progress.bytes_total.store(size, Relaxed);
        progress.files_total.store(shards.len() as u64, Relaxed);
        checkpoint.check_conditions(generation).await?;
        // New names for each attempt, so that no retry or straggler can overwrite a shard that a manifest names.
        let (buffers, attempt, mut entries) = (pending.ready(&job).await?, fastrand::u64(..), Vec::new());
        for (index, shard) in shards.into_iter().enumerate() {
            let path = format!("{prefix}{index}.{attempt:016x}.safetensors");
            let entry = checkpoint.write_shard(generation, path, shard, &buffers, block_size).await?;
            progress.bytes_done.fetch_add(entry.size - entry.header_size, Relaxed);
            progress.files_done.fetch_add(1, Relaxed);
            entries.push(entry);
        }
        let receipt = Manifest::new(generation, rank.world_size, Metadata::new(), entries).encode();
        let object = checkpoint.object_in(generation, &receipt_name(rank.index))?;
        match checkpoint.write(&object, receipt, Condition::Absent).await {
            Err(error) if error.status == Status::Conflict => Err(match unless_missing(object.stat().await) {
                Ok(None) => error.context(format_args!("{generation} was pruned while it was being saved")),
                _ => error.context(format_args!("rank {} has saved this generation already", rank.index)),
            }),
            result => result.map(|()| size),
        }
    })
}

fn checked(tensors: Vec<(TensorBuffer, TensorSpec)>) -> Result<Vec<Saved>> {
    let mut names = HashSet::new();
    let check = |(share, whole): (TensorBuffer, TensorSpec)| {
        let own = match whole.sliced(share.slice) {
            _ if share.name == METADATA => Err(Error::invalid("safetensors reserves that name")),
            _ if !names.insert(share.name.clone()) => Err(Error::invalid("it is given twice")),
            Ok(own) if own.size() != share.spans.size() => Err(Error::size_mismatch(own.size(), share.spans.size())),
            own => own,
        };
        let own = own.map_err(|error| error.context(format_args!("tensor '{:.200}'", share.name)))?;
        Ok(Saved { share, whole, own })
    };
    tensors.into_iter().map(check).collect()
}

/// A tensor is never split. Wider elements go first in a shard, so that each tensor is aligned for its type.
fn into_shards(tensors: Vec<Saved>, max_size: u64) -> Vec<Vec<Saved>> {
    let (mut shards, mut size) = (Vec::<Vec<Saved>>::new(), 0);
    for tensor in tensors {
        size += tensor.own.size();
        match shards.last_mut() {
            Some(shard) if size <= max_size => shard.push(tensor),
            _ => {
                size = tensor.own.size();
                shards.push(vec![tensor]);
            }
        }
    }
    shards.iter_mut().for_each(|shard| shard.sort_by_key(|tensor| Reverse(tensor.own.dtype().bitsize())));
    shards
}

fn header_of(tensors: &[Saved]) -> Vec<u8> {
    let cut = |tensor: &Saved| {
        Some((tensor.share.name.clone(), Cut { slice: tensor.share.slice?, shape: tensor.whole.shape().to_vec() }))
    };
    let cuts: Cuts = tensors.iter().filter_map(cut).collect();
    // Transformers refuses a file whose metadata has no format.
    let mut metadata = Metadata::from([("format".to_owned(), "pt".to_owned())]);
    if !cuts.is_empty() {
        metadata.insert(CUTS.to_owned(), serde_json::json!(cuts).to_string());
    }
    header::encode(&metadata, tensors.iter().map(|tensor| (&*tensor.share.name, &tensor.own)))
}

impl Checkpoint {
    /// Some S3-compatible stores refuse or ignore a condition. One empty object finds that out before any shard is sent.
    async fn check_conditions(&self, generation: Generation) -> Result<()> {
        if self.fs.engine.capabilities().endpoint.is_empty() || self.fs.takes_conditions.load(Relaxed) {
            return Ok(());
        }
        let probe = self.object_in(generation, &format!(".probe-{:016x}", fastrand::u64(..)))?;
        match self.write(&probe, Vec::new(), Condition::Absent).await {
            Err(error) if error.status == Status::Unsupported => {
                return Err(error.context("an atomic checkpoint needs conditional writes, which this store refuses"));
            }
            Err(error) if error.status != Status::Conflict => return Err(error),
            _ => {}
        }
        // Other bytes, or a retry could take the first write for its own.
        let again = self.write(&probe, vec![0], Condition::Absent).await;
        // If it stays, it goes with its generation.
        let _ = probe.delete().await;
        match again {
            Ok(()) => Err(Status::Unsupported.error(format!(
                "{}: an atomic checkpoint needs conditional writes, which this store ignores",
                self.url()
            ))),
            Err(error) if error.status != Status::Conflict => Err(error),
            Err(_) => {
                self.fs.takes_conditions.store(true, Relaxed);
                Ok(())
            }
        }
    }

    async fn write_shard(
        &self,
        generation: Generation,
        path: String,
        tensors: Vec<Saved>,
        buffers: &ReadyBuffers,
        block_size: u64,
    ) -> Result<ShardEntry> {
        let (object, header, mut file) =
            (self.object_in(generation, &path)?, header_of(&tensors), Concatenation::default());
        let (header_size, header_crc32c) = (header.len() as u64, to_hex(&[Crc::of_bytes(&header).value]));
        if header_size > self.limit {
            return Err(Error::invalid(format!(
                "a shard's header would have {header_size} bytes; lower the option max_shard_size"
            )));
        }
        file.push(Bytes::from(header));
        tensors.into_iter().for_each(|tensor| file.push(buffers.buffer(tensor.share.spans)));
        let file = Arc::new(file);
        let ((), crcs) = try_join(self.upload(&object, file.clone()), block_crcs(file.clone(), block_size)).await?;
        Ok(ShardEntry { path, size: file.size(), header_size, header_crc32c, block_size, block_crc32c: to_hex(&crcs) })
    }

    async fn upload(&self, object: &Object, file: Arc<Concatenation>) -> Result<()> {
        let size = file.size();
        match object.write(file, Write { durable: true, ..Write::default() }, &self.job).await {
            // After a lost reply, the upload is gone because it completed. Nobody else knows this name.
            Err(error)
                if error.status == Status::Conflict && object.stat().await.is_ok_and(|meta| meta.size == size) =>
            {
                Ok(())
            }
            result => result.map(drop),
        }
    }
}

async fn block_crcs(file: Arc<Concatenation>, block_size: u64) -> Result<Vec<u32>> {
    let blocks = pieces(0..file.size(), block_size);
    let mut crcs = vec![0; blocks.len()];
    let crc = |(index, block): (usize, Range<u64>)| {
        let frames = file.read(block);
        async move {
            let update = async |mut crc: Crc, frame: Bytes| {
                crc.update(&frame);
                Ok(crc)
            };
            Ok((index, frames.try_fold(Crc::default(), update).await?.value))
        }
    };
    in_parallel(CHECKSUM_TASKS, blocks.enumerate().map(crc), |(index, crc)| crcs[index] = crc).await?;
    Ok(crcs)
}
