//! A model's identity: text that changes with any byte of its files, and not with their place.

use std::sync::Arc;

use super::content::digest_contents;
use super::revision::{self, digest, digest_of};
use super::{PULL, hash, shard_names};
use crate::fs::tree::{Files, Rules, Transfer};
use crate::fs::{Extent, Fs};
use crate::runtime::{Env, Launch, Operation, Options, Output, Result, Submit};

const IDENTITY: Operation = Operation { name: "model_identity", ..PULL };

impl Fs {
    pub fn model_identity(self: Arc<Self>, path: &str, mut options: Options, submit: Submit) -> Result<Launch> {
        let (path, rules, mut settings) = (path.to_owned(), Rules::filters(&mut options)?, options.list("setting"));
        options.finish()?;
        settings.sort_unstable();
        let env = Env::capture();
        let cache = env.expand(env.first(&["XDG_CACHE_HOME"]).as_deref().unwrap_or("~/.cache")).ok();
        self.scope.clone().submit_one(IDENTITY, submit, move |job| async move {
            let root = self.engine.capabilities().local_root.clone();
            let mut transfer = Transfer::new(self, &path, &root.clone().unwrap_or_default().join(&path), false, job)?;
            let (mut files, is_folder) = find(&mut transfer, &path).await?;
            files.retain(|name, _| !hash::is_object(name) && rules.selects(name));
            if files.is_empty() {
                return Err(transfer.nothing_there());
            }
            // A local file's version says nothing of its bytes to another machine.
            if let Some(root) = root {
                digest_contents(&transfer, &root.join(transfer.prefix()), &mut files, cache).await?;
            }
            if !is_folder {
                files = files.into_values().enumerate().map(|(index, meta)| (format!("/{index}"), meta)).collect();
            }
            let rows = [digest(&files)].into_iter().chain(settings.iter().map(|setting| format!("\0{setting}")));
            let identity = if settings.is_empty() { rows.collect() } else { digest_of(rows) };
            transfer.job.set_output(Output::default().with_data(identity));
            Ok(transfer.bytes_moved())
        })
    }
}

/// The files of a folder or of a cache's snapshot, or else one file with its other parts. Moves `transfer` to their folder.
async fn find(transfer: &mut Transfer, path: &str) -> Result<(Files, bool)> {
    let files = transfer.model_files().await?;
    // With two models there, either may be the one that is loaded.
    if files.contains_key("refs/main") && !files.keys().any(|name| revision::is_beside_snapshots(name)) {
        let main = transfer.fs.bytes_of(&transfer.object("refs/main")?, Extent::whole(hash::MAX_BYTES)).await?;
        transfer.enter(&format!("snapshots/{}", hash::parse(&main)?));
        return Ok((transfer.model_files().await?, true));
    }
    if !files.is_empty() || path.is_empty() {
        return Ok((files, true));
    }
    let (name, meta) = transfer.become_parent().await?;
    if name.ends_with(revision::INDEX_SUFFIX) {
        return Ok((transfer.model_files().await?, true));
    }
    if shard_names::parts_of(&name, |_| false).is_none() {
        return Ok((Files::from([(name, meta)]), false));
    }
    let mut files = transfer.model_files().await?;
    revision::check_parts([&*name].into_iter(), |part| files.contains_key(part))?;
    let parts: Vec<_> = shard_names::parts_of(&name, |part| files.contains_key(part)).into_iter().flatten().collect();
    files.retain(|other, _| *other == name || parts.contains(other));
    Ok((files, false))
}
