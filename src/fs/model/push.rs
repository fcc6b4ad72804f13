//! From a local model to a store.

use std::collections::{BTreeSet, HashSet};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::layout::Layout;
use super::marker::{PUSH_MARKER, check_not_pushing, marked_folder, while_marked};
use super::mode::Mode;
use super::revision::{self, folder_of, is_of_model};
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
            let Plan { root, sources, stale, hash, old_hash, marked } = plan(&transfer, &layout, &rules).await?;
            let withdrawn = old_hash.iter().filter(|_| hash.is_none());
            let copied = sources.iter().map(|source| (&*source.name, source.size));
            transfer.report(&rules, copied, stale.keys().chain(withdrawn));
            if rules.dry_run {
                return Ok(0);
            }
            let work = async {
                if old_hash.is_some() {
                    withdraw_other_hash(&transfer, hash.as_deref()).await?;
                }
                transfer.upload_files(&root, sources).await?;
                transfer.remove_objects(stale.into_keys()).await
            };
            while_marked(&transfer, marked, work).await?;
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

struct Plan {
    root: PathBuf,
    sources: Vec<Source>,
    /// The objects to remove.
    stale: Files,
    hash: Option<String>,
    /// The name of the hash object to replace or remove.
    old_hash: Option<String>,
    /// The subfolders that need a marker.
    marked: BTreeSet<String>,
}

/// It writes nothing, and refuses a push that would leave the folder with anything but one whole revision.
async fn plan(transfer: &Transfer, layout: &Layout, rules: &Rules) -> Result<Plan> {
    let (root, mut hash) = transfer.on_disk(layout.with(Layout::model_to_push)).await?;
    let own = hash.clone().unwrap_or_default();
    let lacks = transfer.on_disk(layout.with(move |layout| Ok(layout.lacks(&own)))).await?;
    let sources = whole_model(transfer, &root, rules, lacks.clone()).await?;

    let listing = transfer.listing().await;
    let mut stale = listing.map_err(|error| error.context("a push must see what the folder holds"))?.files;
    let mut hash_object = hash::take_object(&mut stale);
    let unfinished = stale.keys().filter_map(|name| marked_folder(name)).filter(|folder| rules.leads_to(folder));
    let mut marked: BTreeSet<_> = unfinished.map(str::to_owned).collect();
    stale.retain(|name, _| is_of_model(name) && !Source::is_among(&sources, name));
    let spared: Files = stale.extract_if(.., |name, _| !rules.may_remove(name)).collect();
    let is_own = |old: &str| hash.as_ref().is_some_and(|new| new.starts_with(old));
    if !rules.prune {
        refuse_leftovers(transfer, &stale)?;
    } else if let Some(fuller) = left_behind(&sources, &stale, &lacks)
        && hash::in_store(transfer, hash_object.as_ref()).await?.is_none_or(|old| is_own(&old))
    {
        let url = transfer.url();
        return Err(Error::invalid(format!(
            "{url} holds a fuller model under the same hash, and prune would remove {fuller}"
        )));
    }
    transfer.refuse_links(&stale).await?;

    if rules.excludes(hash::NAME) {
        (hash, hash_object) = (None, None);
    } else if let Some(name) = weights_left_out(transfer, &root, spared).await?.filter(|_| hash.is_some())
        && hash::in_store(transfer, hash_object.as_ref()).await? != hash
    {
        log::warn!("{} gets no hash, since the filters leave its old {name} in place", transfer.url());
        hash = None;
    }
    let changed = sources.iter().map(|source| &source.name).chain(stale.keys());
    marked.extend(changed.filter(|name| Mode::of(name) == Mode::Full).map(|name| folder_of(name).to_owned()));
    Ok(Plan { root, sources, stale, hash, old_hash: hash_object.map(|(name, _)| name), marked })
}

/// The files to push. A part may be absent only if the rules, or the pull that made the folder, left it out.
async fn whole_model(transfer: &Transfer, root: &Path, rules: &Rules, lacks: HashSet<String>) -> Result<Vec<Source>> {
    let (filter, rules, folder) = (rules.clone(), rules.clone(), root.to_owned());
    let takes = move |name: &str| !hash::is_object(name) && is_of_model(name) && filter.leads_to(name);
    let sources = transfer.sources(root, takes).await?;
    let check = move || {
        let shown = folder.display().to_string();
        check_not_pushing(folder.join(PUSH_MARKER).metadata().ok().map(|marker| marker.len()), &shown)?;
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
    let names: Vec<&str> = stale.keys().map(|name| &**name).collect();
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
    stale.keys().find(|name| Mode::of(name) > mode || lacks.contains(*name))
}

/// Weights that the store has, and of which `root` has a version that is not being pushed.
async fn weights_left_out(transfer: &Transfer, root: &Path, spared: Files) -> Result<Option<String>> {
    let (root, mut names) = (root.to_owned(), spared.into_keys());
    transfer.on_disk(move || Ok(names.find(|name| Mode::of(name) == Mode::Full && root.join(name).exists()))).await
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
