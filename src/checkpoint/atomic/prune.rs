//! Removes generations that are old, or that can no longer be committed.

use std::io::ErrorKind;
use std::sync::Arc;

use super::format::{ARCHIVE, GENERATION_PREFIX};
use super::{Checkpoint, Generation};
use crate::checkpoint::paths::join;
use crate::checkpoint::{small, unless_missing};
use crate::fs::Fs;
use crate::runtime::codes::FERRY_PRIORITY_BULK;
use crate::runtime::threads::blocking;
use crate::runtime::{Entry, EntryKind, Launch, Operation, Options, Output, Result, Status, Submit, in_parallel};
use crate::store::Scheme;

const PRUNE: Operation = Operation { name: "prune", flags: 0, priority: FERRY_PRIORITY_BULK };

pub fn prune(fs: Arc<Fs>, folder: &str, mut options: Options, submit: Submit) -> Result<Launch> {
    let (folder, keep) = (folder.to_owned(), options.count("keep", 2, 1..=1_000_000)?);
    options.finish()?;
    fs.scope.clone().submit_one(PRUNE, submit, move |job| async move {
        let checkpoint = Checkpoint::new(&fs, &folder, &job, small::MAX_HEADER);
        let (mut kept, mut removed) = (1, Vec::new());
        for generation in checkpoint.decided().await? {
            let archive = checkpoint.object_in(generation, ARCHIVE)?;
            if kept < keep && unless_missing(archive.stat().await)?.is_some() {
                kept += 1;
                continue;
            }
            // First, so that what a killed prune leaves behind does not pass for a checkpoint.
            archive.delete().await?;
            if !checkpoint.remove(generation).await? {
                continue;
            }
            removed.push(Entry { name: generation.to_string().into(), kind: EntryKind::Deleted, ..Entry::default() });
        }
        job.set_output(Output::default().with_entries(removed));
        Ok(0)
    })
}

impl Checkpoint {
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
        let mut decided = small::list(&self.fs.engine, prefix, false, self.job.priority(), keep).await?;
        decided.sort_unstable_by(|a, b| b.cmp(a));
        decided.dedup();
        Ok(decided)
    }

    /// False if there was nothing to remove: some stores go on listing a folder that has been emptied.
    async fn remove(&self, generation: Generation) -> Result<bool> {
        let (engine, priority, folder) =
            (&self.fs.engine, self.job.priority(), join(&self.folder, &generation.to_string()));
        if self.fs.location.scheme == Scheme::File {
            // No listing shows the unfinished files of a rank that was killed, and they can be as large as shards.
            let path = join(&format!("/{}", self.fs.location.path), &folder);
            let removed = blocking(move || match std::fs::remove_dir_all(path) {
                // Another prune was quicker, or a rank that has lost is still writing; the next prune gets its files.
                Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::DirectoryNotEmpty) => Ok(()),
                result => Ok(result?),
            });
            return removed
                .await
                .map(|()| true)
                .map_err(|error| error.context(format_args!("remove {generation} of {}", self.url())));
        }
        let objects =
            small::list(engine, join(&folder, ""), true, priority, |name| Some(engine.object(&name, priority))).await?;
        let has_objects = !objects.is_empty();
        let work = objects.into_iter().map(|object| async move { object?.delete().await });
        in_parallel(engine.window(), work, |()| {}).await.map(|()| has_objects)
    }
}
