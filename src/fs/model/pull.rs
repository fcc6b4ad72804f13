//! From a store to a local snapshot.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::layout::Layout;
use super::mode::{Mode, Selection};
use super::record::{Origin, Pulled};
use super::{PULL, hash, revision};
use crate::disk;
use crate::fs::Fs;
use crate::fs::tree::stamp::is_current;
use crate::fs::tree::{Files, Rules, Transfer, absolute};
use crate::runtime::units::format_duration;
use crate::runtime::{Entry, EntryKind, Env, Error, Launch, Options, Output, Result, Status, Submit};
use crate::store::Meta;

/// After a longer wait for the lock, a pull lists again.
const LISTING_VALID_FOR: Duration = Duration::from_secs(1);

/// A folder that is downloaded along with a model.
#[derive(Clone)]
pub struct ExtraFolder {
    fs: Arc<Fs>,
    folder: String,
    destination: PathBuf,
}

impl ExtraFolder {
    pub fn new(fs: Arc<Fs>, folder: &str, destination: &str) -> Result<Self> {
        fs.scope.enter()?;
        let destination = absolute(&Env::capture().expand(destination)?)?;
        Ok(Self { fs, folder: folder.to_owned(), destination })
    }

    /// Closing its own filesystem stops it, too.
    async fn download(self, model: &Transfer, durable: bool) -> Result<()> {
        let _open = self.fs.scope.enter()?;
        let transfer = Transfer::new(self.fs.clone(), &self.folder, &self.destination, durable, model.job.clone())?;
        self.fs
            .scope
            .unless_closed(transfer.download_tree(self.destination, Rules::everything(durable)))
            .await
            .map(drop)
    }
}

struct Pull {
    layout: Layout,
    selection: Selection,
    extras: Vec<ExtraFolder>,
    offline_after: Option<Duration>,
    prune_after: Option<Duration>,
}

impl Fs {
    pub fn pull(
        self: Arc<Self>,
        folder: &str,
        destination: &str,
        extras: Vec<ExtraFolder>,
        mut options: Options,
        submit: Submit,
    ) -> Result<Launch> {
        let (folder, wants_identity) = (folder.to_owned(), options.flag("identity", false)?);
        let mut rules = Rules::filters(&mut options)?;
        rules.durable = options.flag("durable", true)?;
        let pull = Arc::new(Pull {
            layout: Layout::new(absolute(destination)?),
            selection: Selection { mode: options.choice("mode", &Mode::CHOICES)?, rules },
            extras,
            offline_after: options.limit("offline_after", None)?,
            prune_after: options.limit("prune_after", None)?,
        });
        options.finish()?;
        if pull.extras.iter().any(|extra| extra.destination.starts_with(pull.layout.snapshot(""))) {
            return Err(Error::invalid("extra files cannot go under snapshots/, which holds only what the model has"));
        }
        self.scope.clone().submit_one(PULL, submit, move |job| async move {
            let transfer = Transfer::new(self, &folder, &pull.layout.root, pull.selection.rules.durable, job)?;
            transfer.refuse_overlap(&pull.layout.root).await?;
            let pulled = pull.online_or_offline(&transfer).await?;
            let extras = pull.extras.iter().map(|extra| folder_entry(extra.destination.clone(), String::new()));
            let own = folder_entry(pull.layout.snapshot(&pulled.hash), pulled.identity);
            let output = Output::default().with_data(own.name.clone());
            transfer.job.set_output(output.with_entries(extras.chain(wants_identity.then_some(own)).collect()));
            Ok(transfer.bytes_moved())
        })
    }
}

pub(super) fn folder_entry(folder: PathBuf, identity: String) -> Entry {
    let name = folder.into_os_string().into_encoded_bytes();
    Entry { name, data: identity.into(), kind: EntryKind::Folder, ..Entry::default() }
}

impl Pull {
    async fn online_or_offline(self: &Arc<Self>, transfer: &Transfer) -> Result<Pulled> {
        // Without a copy to fall back on, the store gets all the time that it needs.
        let patience = match self.offline_after {
            Some(limit) => self.local_copy(transfer, false).await?.map(|_| limit),
            None => None,
        };
        match self.online(transfer.clone(), patience).await {
            Err(error) if patience.is_some() && error.status == Status::Unavailable => {
                let copy = self.local_copy(transfer, true).await?.ok_or_else(|| error.clone())?;
                log::warn!("using the copy in {}, which may be out of date: {error}", self.layout.root.display());
                Ok(copy)
            }
            result => result,
        }
    }

    /// It takes no lock, so ranks do not wait for one another.
    async fn local_copy(self: &Arc<Self>, transfer: &Transfer, is_used: bool) -> Result<Option<Pulled>> {
        let (pull, fs, origin) = (self.clone(), transfer.fs.clone(), Origin::of(transfer));
        let find = move || {
            let hash =
                pull.layout.main().ok().flatten().filter(|_| pull.extras.iter().all(|it| it.destination.is_dir()))?;
            let check = || pull.layout.whole_copy(hash.clone(), &origin, &pull.selection);
            if is_used { fs.held_snapshots.hold_if(&pull.layout, &hash, check) } else { check() }
        };
        transfer.on_disk(move || Ok(find())).await
    }

    async fn online(self: &Arc<Self>, mut transfer: Transfer, patience: Option<Duration>) -> Result<Pulled> {
        let (layout, durable) = (&self.layout, self.selection.rules.durable);
        let (mut files, locked) = list_and_lock(&mut transfer, layout, patience).await?;
        let listed = revision::digest(&files);
        let (hash_object, url) = (hash::take_object(&mut files), transfer.url());
        if files.is_empty() {
            return Err(transfer.nothing_there());
        }
        if files.contains_key("refs/main") {
            return Err(Error::invalid(format!("{url} has refs/main, so it is a cache: pull one of its snapshots")));
        }
        transfer.check_names(files.keys(), &files)?;
        let hash = match locked {
            Ok(()) => fetch_hash(&transfer, layout, hash_object.as_ref()).await?,
            Err(_) => hash::in_store(&transfer, hash_object.as_ref()).await?,
        };
        let identity = revision::digest(&files);
        files.extend(hash_object.map(|(_, meta)| (hash::NAME.to_owned(), meta)));

        let (pull, fs) = (self.clone(), transfer.fs.clone());
        let prepare = move || {
            let hash = pull.layout.name_for(hash, &identity, &files)?;
            let work = match locked {
                Ok(()) => Some(pull.layout.prepare(&hash, files, &pull.selection).map_err(|error| error.context(url))?),
                // A folder that is read-only, or has no locks, still serves while it needs no change.
                Err(refusal) => {
                    let check = || pull.layout.is_up_to_date(&hash, files, &pull.selection).then_some(None);
                    fs.held_snapshots.hold_if(&pull.layout, &hash, check).ok_or(refusal)?
                }
            };
            Ok((Pulled { hash, identity }, work.unzip()))
        };
        let (pulled, (plan, missing)) = transfer.on_disk(prepare).await?;
        transfer.download_files(missing.unwrap_or_default(), |name| layout.staging().join(name)).await?;
        if plan.as_ref().is_some_and(|plan| plan.is_staged) {
            transfer.check_still(&listed).await?;
        }
        for extra in &self.extras {
            extra.clone().download(&transfer, durable).await?;
        }
        let Some(plan) = plan else { return Ok(pulled) };
        let (pull, fs, origin) = (self.clone(), transfer.fs.clone(), Origin::of(&transfer));
        let commit = move || {
            pull.layout.commit(plan, &pulled, origin, &pull.selection)?;
            fs.held_snapshots.hold_if(&pull.layout, &pulled.hash, || Some(()));
            // The model is in place, and the next pull tries again.
            if let Some(Err(error)) =
                pull.prune_after.map(|unused_for| pull.layout.prune(&pulled.hash, unused_for, false))
            {
                log::warn!("old snapshots remain: {error}");
            }
            Ok(pulled)
        };
        transfer.on_disk(commit).await
    }
}

/// One lock serves every mode. It is not held while the store is waited for, or its waiters would time out in turn.
/// Also says whether the folder could be locked.
async fn list_and_lock(
    transfer: &mut Transfer,
    layout: &Layout,
    patience: Option<Duration>,
) -> Result<(Files, Result<()>)> {
    let state = || layout.with(|layout| Ok(layout.revision()));
    let too_slow =
        |limit| Error::transient(format!("no listing within {} (option offline_after)", format_duration(limit)));
    loop {
        let before = transfer.on_disk(state()).await?;
        let listing = match patience {
            Some(limit) => tokio::time::timeout(limit, transfer.model_files()).await.map_err(|_| too_slow(limit))?,
            None => transfer.model_files().await,
        };
        let (files, listed) = (listing?, Instant::now());
        let is_stale = match transfer.lock(layout.lock_file()).await {
            Ok(has_waited) => has_waited && listed.elapsed() > LISTING_VALID_FOR,
            Err(refusal) => return Ok((files, Err(refusal))),
        };
        // A pull that went first may have seen a newer model, which this one must not undo.
        if !is_stale && transfer.on_disk(state()).await? == before {
            return Ok((files, Ok(())));
        }
        transfer.unlock();
    }
}

/// The `hash` object is kept like any other file, so a warm run need not read it again.
async fn fetch_hash(transfer: &Transfer, layout: &Layout, object: Option<&(String, Meta)>) -> Result<Option<String>> {
    let Some((name, meta)) = object.cloned() else { return Ok(None) };
    let named = |error: Error| error.context(format_args!("{}{name}", transfer.url()));
    hash::check_size(meta.size).map_err(named)?;
    let (path, listed) = (layout.hash_file(), meta.clone());
    if !transfer.on_disk(move || Ok(is_current(&path, &listed))).await? {
        transfer.download_files(Files::from([(name.clone(), meta)]), |_| layout.hash_file()).await?;
    }
    let path = layout.hash_file();
    transfer.on_disk(move || hash::parse(&disk::read_regular(&path, hash::MAX_BYTES)?)).await.map(Some).map_err(named)
}
