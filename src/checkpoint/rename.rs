//! Rename, as a copy and then a delete. Each is an item, so that a late failure cannot hide that the copy is there.

use std::sync::Arc;

use super::{paths, unless_missing};
use crate::fs::Fs;
use crate::runtime::codes::FERRY_PRIORITY_PUT;
use crate::runtime::{Error, Launch, Operation, Result, Status, Submit};
use crate::store::Meta;
use crate::transfer::Object;

const RENAME: Operation = Operation { name: "rename", flags: 0, priority: FERRY_PRIORITY_PUT };

pub fn rename(fs: Arc<Fs>, from: &str, to: &str, submit: Submit) -> Result<Launch> {
    let (from, to) = (paths::relative(&fs.location, from)?, paths::relative(&fs.location, to)?);
    fs.scope.clone().submit(RENAME, submit, 2, |job| async move {
        let (source, target) = (fs.engine.object(&from, job.priority())?, fs.engine.object(&to, job.priority())?);
        let meta = source.stat().await?;
        if from != to {
            source.copy_to(&meta, &target, &job).await?;
        }
        job.finish(0, Ok(meta.size));
        let removed = if from == to { Ok(()) } else { remove(&source, &meta).await };
        let left =
            |error: Error| error.context(format_args!("{} is in place, but the old name may remain", target.url()));
        job.finish(1, removed.map(|()| 0).map_err(left));
        Ok(())
    })
}

/// Spares a source that is no longer what was copied: someone has rewritten it, or the two names are one file.
async fn remove(source: &Object, copied: &Meta) -> Result<()> {
    match unless_missing(source.stat().await)? {
        Some(now) if !now.is_version(&copied.version) => {
            Err(Status::Conflict.error(format!("{} changed during the rename", source.url())))
        }
        _ => source.delete().await,
    }
}
