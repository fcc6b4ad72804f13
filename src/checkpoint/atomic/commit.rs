//! The first and the last step of a save, which one rank takes for all.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::format::{ARCHIVE, MANIFEST, Manifest, receipt_name};
use super::{Checkpoint, Generation, Published, assemble};
use crate::checkpoint::fetch::MAX_HEADER;
use crate::checkpoint::tensors::header::Metadata;
use crate::fs::Fs;
use crate::runtime::codes::*;
use crate::runtime::{Error, Launch, Operation, Options, Output, Result, Status, Submit, in_parallel};
use crate::store::Condition;

const BEGIN: Operation = Operation { name: "begin", flags: 0, priority: FERRY_PRIORITY_LOOKUP };
const COMMIT: Operation = Operation { name: "commit", flags: 0, priority: FERRY_PRIORITY_PUT };

enum CommitState {
    /// It can still replace this manifest, or be the first.
    Open(Option<Published>),
    Won,
    Lost(Error),
}

pub fn begin(fs: Arc<Fs>, folder: &str, submit: Submit) -> Result<Launch> {
    let folder = folder.to_owned();
    fs.scope.clone().submit_one(BEGIN, submit, |job| async move {
        let current = Checkpoint::new(&fs, &folder, &job, MAX_HEADER).current().await?;
        job.set_output(Output::default().with_data(Generation::after(sequence_of(current.as_ref())).to_string()));
        Ok(0)
    })
}

pub fn commit(fs: Arc<Fs>, folder: &str, generation: &str, mut options: Options, submit: Submit) -> Result<Launch> {
    let (folder, generation) = (folder.to_owned(), Generation::parse(generation)?);
    let metadata: Metadata = options.list("metadata").iter().map(|entry| parse_entry(entry)).collect::<Result<_>>()?;
    options.finish()?;
    fs.scope.clone().submit_one(COMMIT, submit, move |job| async move {
        let checkpoint = Checkpoint::new(&fs, &folder, &job, MAX_HEADER);
        let current = match checkpoint.commit_state(generation, &metadata).await? {
            CommitState::Open(current) => current,
            CommitState::Won => return Ok(0),
            CommitState::Lost(error) => return Err(error),
        };
        let Err(error) = checkpoint.publish(generation, metadata.clone(), current).await else { return Ok(0) };
        // The write may have landed although its reply was lost, or a rival may have won and pruned our files.
        match checkpoint.commit_state(generation, &metadata).await {
            Ok(CommitState::Won) => Ok(0),
            Ok(CommitState::Lost(lost)) => Err(lost),
            Ok(CommitState::Open(_)) => Err(error),
            Err(unknown) => Err(unknown.context(format_args!("the outcome is unknown, so commit again: {error}"))),
        }
    })
}

fn parse_entry(entry: &str) -> Result<(String, String)> {
    match entry.split_once('=') {
        Some((name, _)) if name.starts_with("ferry.") => {
            Err(Error::invalid("metadata names that start with 'ferry.' are reserved"))
        }
        Some((name, value)) => Ok((name.to_owned(), value.to_owned())),
        None => {
            Err(Error::option("metadata", format!("is '{entry:.80}', but must be NAME=VALUE, as in metadata=step=7")))
        }
    }
}

fn sequence_of(current: Option<&Published>) -> u64 {
    current.map_or(0, |current| current.manifest.generation.sequence)
}

impl Checkpoint {
    async fn commit_state(&self, generation: Generation, metadata: &Metadata) -> Result<CommitState> {
        let current = self.current().await?;
        if sequence_of(current.as_ref()) + 1 == generation.sequence {
            return Ok(CommitState::Open(current));
        }
        let latest =
            current.as_ref().map_or("no checkpoint".to_owned(), |current| current.manifest.generation.to_string());
        let own = match current {
            Some(current) if current.manifest.generation == generation => Some(current),
            _ => self.read(&self.object_in(generation, ARCHIVE)?).await?,
        };
        let lost = |why: String| {
            CommitState::Lost(Status::Conflict.error(format!("commit {generation} of {}: {why}", self.url())))
        };
        Ok(match own {
            Some(own) if own.manifest.metadata == *metadata => CommitState::Won,
            Some(_) => lost("it has been committed already, with other metadata".to_owned()),
            None => lost(format!("the folder has changed since this save began, and now holds {latest}")),
        })
    }

    async fn publish(&self, generation: Generation, metadata: Metadata, current: Option<Published>) -> Result<()> {
        let manifest = self.collect(generation, metadata).await?;
        // What no reader could open must not replace what they can.
        let (shards, headers) = self.headers(&manifest).await?;
        assemble(&manifest, shards, headers).map_err(|error| Error::invalid(error.message).context(self.url()))?;
        let condition = match current {
            None => Condition::Absent,
            Some(current) if current.version.is_empty() => {
                return Err(
                    Status::Unsupported.error("the store gives no versions, so a commit could not be conditional")
                );
            }
            Some(current) => {
                let archive = self.object_in(current.manifest.generation, ARCHIVE)?;
                self.write(&archive, current.bytes, Condition::Always).await?;
                Condition::Version(current.version)
            }
        };
        self.write(&self.object(MANIFEST)?, manifest.encode(), condition).await
    }

    /// The manifest that the ranks' receipts add up to.
    async fn collect(&self, generation: Generation, metadata: Metadata) -> Result<Manifest> {
        let first = self.clone().receipt(generation, 0).await?;
        let (world_size, mut receipts) = (first.1.world_size, BTreeMap::from([first]));
        let work = (1..world_size).map(|rank| self.clone().receipt(generation, rank));
        in_parallel(self.fs.engine.window(), work, |(rank, receipt)| _ = receipts.insert(rank, receipt)).await?;
        if let Some((rank, other)) = receipts.iter().find(|(_, receipt)| receipt.world_size != world_size) {
            let other = other.world_size;
            return Err(Error::invalid(format!(
                "rank 0 saved with world_size {world_size}, but rank {rank} with {other}"
            )));
        }
        let surplus = match self.read(&self.object_in(generation, &receipt_name(world_size))?).await {
            // What S3 says of a missing object to a role that may not list.
            Err(error) if error.status == Status::Denied => None,
            result => result?,
        };
        if surplus.is_some() {
            return Err(Error::invalid(format!(
                "rank 0 saved with world_size {world_size}, but rank {world_size} has saved too"
            )));
        }
        let shards = receipts.into_values().flat_map(|receipt| receipt.shards).collect();
        Ok(Manifest::new(generation, world_size, metadata, shards))
    }

    async fn receipt(self, generation: Generation, rank: u32) -> Result<(u32, Manifest)> {
        let receipt = self.read(&self.object_in(generation, &receipt_name(rank))?).await?;
        let absent =
            || Status::NotFound.error(format!("rank {rank} has not finished saving {generation} of {}", self.url()));
        Ok((rank, receipt.ok_or_else(absent)?.manifest))
    }
}
