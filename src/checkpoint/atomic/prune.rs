//! Removes generations that are old, or that can no longer be committed.

use std::sync::Arc;

use super::format::{ARCHIVE, GENERATION_PREFIX};
use super::{Checkpoint, Generation};
use crate::checkpoint::paths::join;
use crate::checkpoint::{fetch, unless_missing};
use crate::fs::Fs;
use crate::runtime::codes::FERRY_PRIORITY_BULK;
use crate::runtime::{Entry, EntryKind, Error, Launch, Operation, Options, Output, Result, Status, Submit};

const PRUNE: Operation = Operation { name: "prune", flags: 0, priority: FERRY_PRIORITY_BULK };

pub fn prune(fs: Arc<Fs>, folder: &str, mut options: Options, submit: Submit) -> Result<Launch> {
    let (folder, is_dry_run) = (folder.to_owned(), options.flag("dry_run", false)?);
    let snapshot_age = options.limit("snapshots_unused_for", None)?;
    if snapshot_age.is_some() && options.text("keep").is_some() {
        return Err(Error::option("keep", "is for a checkpoint, and snapshots_unused_for for a model: give one"));
    }
    let keep = options.count("keep", 2, 1..=1_000_000)?;
    options.finish()?;
    fs.scope.clone().submit_one(PRUNE, submit, move |job| async move {
        let removed = match snapshot_age {
            Some(unused_for) => fs.prune_snapshots(&folder, unused_for, is_dry_run, job.clone()).await?,
            None => Checkpoint::new(&fs, &folder, &job, fetch::MAX_HEADER).prune(keep, is_dry_run).await?,
        };
        let entry = |name: String| Entry { name: name.into(), kind: EntryKind::Deleted, ..Entry::default() };
        job.set_output(Output::default().with_entries(removed.into_iter().map(entry).collect()));
        Ok(0)
    })
}

impl Checkpoint {
    async fn prune(&self, keep: usize, is_dry_run: bool) -> Result<Vec<String>> {
        let (mut kept, mut removed) = (1, Vec::new());
        for generation in self.decided().await? {
            let archive = self.object_in(generation, ARCHIVE)?;
            if kept < keep && unless_missing(archive.stat().await)?.is_some() {
                kept += 1;
                continue;
            }
            if !is_dry_run {
                // First, so that what a killed prune leaves behind does not pass for a checkpoint.
                archive.delete().await?;
                let folder = join(&self.folder, &format!("{generation}/"));
                if !self.fs.engine.remove_folder(folder, self.fs.max_files, self.job.priority()).await? {
                    continue;
                }
            }
            removed.push(generation.to_string());
        }
        Ok(removed)
    }

    /// The generations that have been replaced or have lost, newest first.
    async fn decided(&self) -> Result<Vec<Generation>> {
        let absent = || Status::NotFound.error(format!("{} holds no committed checkpoint", self.url()));
        let current = self.current().await?.ok_or_else(absent)?.manifest.generation;
        let start = join(&self.folder, "").len();
        let keep = |name: String| {
            let generation = Generation::parse(name[start..].strip_suffix('/')?).ok()?;
            (generation.sequence <= current.sequence && generation != current).then_some(generation)
        };
        let prefix = join(&self.folder, GENERATION_PREFIX);
        let mut decided = self.fs.engine.names(prefix, false, self.fs.max_files, self.job.priority(), keep).await?;
        decided.sort_unstable_by(|a, b| b.cmp(a));
        decided.dedup();
        Ok(decided)
    }
}
