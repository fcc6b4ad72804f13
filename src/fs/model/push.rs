//! From a local model to a store.

use std::collections::HashSet;
use std::path::Path;
use std::sync::Arc;

use super::layout::Layout;
use super::mode::Mode;
use super::revision::{self, PUSH_MARKER, is_of_model};
use super::{PULL, hash};
use crate::disk::tree::Source;
use crate::fs::tree::{Files, Rules, Transfer, absolute};
use crate::fs::{Extent, Fs};
use crate::runtime::{Error, Launch, Operation, Options, Result, Status, Submit};

const PUSH: Operation = Operation { name: "push", ..PULL };

impl Fs {
    pub fn push(self: Arc<Self>, source: &str, folder: &str, options: Options, submit: Submit) -> Result<Launch> {
        let (folder, layout, rules) = (folder.to_owned(), Layout::new(absolute(source)?), Rules::new(options)?);
        self.scope.clone().submit_one(PUSH, submit, move |job| async move {
            let transfer = Transfer::new(self, &folder, &layout.root, rules.durable, job)?;
            transfer.refuse_overlap(&layout.root).await?;
            let (root, hash) = transfer.on_disk(layout.with(Layout::model_to_push)).await?;
            let own = hash.clone().unwrap_or_default();
            let lacks = transfer.on_disk(layout.with(move |layout| Ok(layout.lacks(&own)))).await?;
            let sources = whole_model(&transfer, &root, &rules, lacks.clone()).await?;

            let listing = transfer.listing().await;
            let mut stale = listing.map_err(|error| error.context("a push must see what the folder holds"))?.files;
            let old_hash = hash::take_object(&mut stale);
            stale.retain(|name, _| name != PUSH_MARKER && rules.selects(name) && !Source::is_among(&sources, name));
            if !rules.prune {
                refuse_leftovers(&transfer, &std::mem::take(&mut stale))?;
            } else if let Some(fuller) = left_behind(&sources, &stale, &lacks) {
                let old_hash = hash::in_store(&transfer, old_hash.as_ref()).await?;
                if old_hash.is_none_or(|old| hash.as_ref().is_some_and(|new| new.starts_with(&old))) {
                    let url = transfer.url();
                    return Err(Error::invalid(format!(
                        "{url} holds a fuller model under the same hash, and prune would remove {fuller}"
                    )));
                }
            }
            transfer.report(&rules, sources.iter().map(|source| (&*source.name, source.size)), stale.keys());
            if rules.dry_run {
                return Ok(0);
            }
            let token = mark(&transfer).await?;
            withdraw_other_hash(&transfer, hash.as_deref()).await?;
            transfer.upload_files(&root, sources).await?;
            transfer.remove_objects(stale.into_keys()).await?;
            unmark(&transfer, &token).await?;
            // Last, so that the new hash never names a model that is half there.
            if let Some(hash) = hash {
                transfer.expect([hash.len() as u64].into_iter());
                transfer.write_bytes(hash::NAME, hash.clone().into()).await?;
                transfer.advance(hash.len() as u64, 1);
            }
            Ok(transfer.bytes_moved())
        })
    }
}

/// The files to push. A part may be absent only if the rules, or the pull that made the folder, left it out.
async fn whole_model(transfer: &Transfer, root: &Path, rules: &Rules, lacks: HashSet<String>) -> Result<Vec<Source>> {
    let (filter, rules, folder) = (rules.clone(), rules.clone(), root.to_owned());
    let takes = move |name: &str| !hash::is_object(name) && is_of_model(name) && filter.leads_to(name);
    let sources = transfer.sources(root, takes).await?;
    let check = move || {
        let shown = folder.display().to_string();
        revision::check_not_pushing(folder.join(PUSH_MARKER).metadata().ok().map(|marker| marker.len()), &shown)?;
        let names = sources.iter().map(|source| source.name.clone()).collect();
        let is_left_out = |name: &str| !rules.selects(name) || lacks.contains(name);
        revision::check_indexes(&folder, &names, is_left_out)
            .and(revision::check_parts(names.iter().map(|name| &**name), |it| names.contains(it) || is_left_out(it)))
            .map_err(|error| error.context(shown))
            .map(|()| sources)
    };
    transfer.on_disk(check).await
}

/// A loader would mix them with the new files, or prefer them.
fn refuse_leftovers(transfer: &Transfer, stale: &Files) -> Result<()> {
    const SHOWN: usize = 10;
    let names: Vec<&str> = stale.keys().map(|name| &**name).filter(|name| is_of_model(name)).collect();
    if names.is_empty() {
        return Ok(());
    }
    let more = if names.len() > SHOWN { format!(" and {} more", names.len() - SHOWN) } else { String::new() };
    Err(Status::Conflict.error(format!(
        "{} holds files that this model does not have: {}{more}. Remove them with prune, keep them with exclude, or push to \
         another folder",
        transfer.url(),
        names[..names.len().min(SHOWN)].join(", ")
    )))
}

/// A stale file that a pull in a narrow mode, or with `exclude`, could have left in the store.
fn left_behind<'a>(sources: &[Source], stale: &'a Files, lacks: &HashSet<String>) -> Option<&'a String> {
    let mode = sources.iter().map(|source| Mode::of(&source.name)).max()?;
    stale.keys().find(|name| is_of_model(name) && (Mode::of(name) > mode || lacks.contains(*name)))
}

/// Stops pulls, and gives the marker's text. The 1 is the version of its format.
async fn mark(transfer: &Transfer) -> Result<String> {
    let token = format!("1:{:032x}", fastrand::u128(..));
    transfer.write_bytes(PUSH_MARKER, token.clone().into()).await.map(|()| token)
}

/// If the marker is no longer ours, another push has overlapped this one, and the folder may have files of both.
async fn unmark(transfer: &Transfer, token: &str) -> Result<()> {
    let marker = transfer.object(PUSH_MARKER)?;
    let is_ours = match transfer.fs.bytes_of(&marker, Extent::whole(hash::MAX_BYTES)).await {
        Err(error) if error.status == Status::NotFound => false,
        Err(error) if error.status == Status::Denied => true,
        text => text? == token.as_bytes(),
    };
    if !is_ours {
        mark(transfer).await?;
        return Err(
            Status::Conflict.error(format!("another push to {} ran at the same time: push again", transfer.url()))
        );
    }
    match marker.delete().await {
        Err(error) if error.status == Status::Denied => transfer.write_bytes(PUSH_MARKER, Default::default()).await,
        result => result,
    }
}

/// Before the first file changes, for Ray's downloader, which knows nothing of the marker.
async fn withdraw_other_hash(transfer: &Transfer, new: Option<&str>) -> Result<()> {
    for name in [hash::NAME, hash::MISPLACED] {
        let object = transfer.object(name)?;
        match transfer.fs.bytes_of(&object, Extent::whole(hash::MAX_BYTES)).await {
            Ok(text) if name == hash::NAME && hash::parse(&text).is_ok_and(|old| Some(&*old) == new) => continue,
            Err(error) if matches!(error.status, Status::NotFound | Status::Denied) => continue,
            Err(error) if !matches!(error.status, Status::SizeMismatch | Status::Corrupt) => return Err(error),
            _ => {}
        }
        match object.delete().await {
            // The new one will overwrite it.
            Err(error) if error.status == Status::Denied && new.is_some() => {}
            result => result.map_err(|error| error.context("the old hash would name the new files"))?,
        }
    }
    Ok(())
}
