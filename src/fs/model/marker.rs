//! The object by which a push keeps others from pulling or loading a model that it has not finished.

use std::collections::BTreeSet;
use std::time::Duration;

use bytes::Bytes;

use super::hash;
use crate::fs::Extent;
use crate::fs::tree::Transfer;
use crate::runtime::{Result, Status, in_parallel};

/// In a model's folder, and in each below it that has weights, from before a push changes its first file until it has
/// changed its last.
pub const PUSH_MARKER: &str = ".ferry/pushing";
const CHECK_EVERY: Duration = Duration::from_secs(1);

/// `size` is the marker's. A push that may not delete empties it.
pub fn check_not_pushing(size: Option<u64>, folder: &str) -> Result<()> {
    if size.unwrap_or(0) == 0 {
        return Ok(());
    }
    Err(Status::Conflict.error(format!(
        "a push to {folder} is under way or was interrupted, so it may hold parts of two revisions: wait, or push again"
    )))
}

/// If `name` is a marker's: nothing, or text that ends in `/`.
pub fn marked_folder(name: &str) -> Option<&str> {
    name.strip_suffix(PUSH_MARKER).filter(|folder| folder.is_empty() || folder.ends_with('/'))
}

/// Runs `work` while the transfer's folder and these `folders` in it are marked. They stay so unless it succeeds.
pub async fn while_marked(
    transfer: &Transfer,
    mut folders: BTreeSet<String>,
    work: impl Future<Output = Result<()>>,
) -> Result<()> {
    folders.insert(String::new());
    let token = mark(transfer, &folders).await?;
    // If the marker is no longer ours, another push has overlapped this one, and the folder may have files of both.
    let check =
        async || match transfer.fs.bytes_of(&transfer.object(PUSH_MARKER)?, Extent::whole(hash::MAX_BYTES)).await {
            Ok(text) if text == token => Ok(()),
            Err(error) if error.status == Status::Denied => Ok(()),
            Err(error) if error.status != Status::NotFound => Err(error),
            _ => {
                mark(transfer, &folders).await?;
                Err(Status::Conflict
                    .error(format!("another push to {} ran at the same time: push again", transfer.url())))
            }
        };
    let watch = async {
        loop {
            tokio::time::sleep(CHECK_EVERY).await;
            match check().await {
                Err(error) if error.status == Status::Conflict => return Err(error),
                _ => {}
            }
        }
    };
    tokio::select! { biased; result = watch => result, result = work => result }?;
    check().await?;
    let unmark = folders.iter().map(|folder| {
        let (transfer, name) = (transfer.clone(), format!("{folder}{PUSH_MARKER}"));
        async move {
            match transfer.object(&name)?.delete().await {
                Err(error) if error.status == Status::Denied => transfer.write_bytes(&name, Bytes::new()).await,
                result => result,
            }
        }
    });
    in_parallel(transfer.fs.engine.window(), unmark.collect::<Vec<_>>().into_iter(), |()| {}).await
}

/// Gives the markers' text. The 1 is the version of its format.
async fn mark(transfer: &Transfer, folders: &BTreeSet<String>) -> Result<Bytes> {
    let token = Bytes::from(format!("1:{:032x}", fastrand::u128(..)));
    let work = folders.iter().map(|folder| {
        let (transfer, name, token) = (transfer.clone(), format!("{folder}{PUSH_MARKER}"), token.clone());
        async move { transfer.write_bytes(&name, token).await }
    });
    in_parallel(transfer.fs.engine.window(), work.collect::<Vec<_>>().into_iter(), |()| {}).await.map(|()| token)
}
