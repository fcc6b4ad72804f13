//! LoRA adapters: a folder for each under one for their base model, which keeps those that were pulled last.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::SystemTime;

use super::pull::folder_entry;
use super::resolve::in_hub_cache;
use super::{PULL, hash, revision};
use crate::disk::check_relative;
use crate::disk::{self, at, unless_missing};
use crate::disk::{DOWNLOAD_LOCK, Lock};
use crate::fs::Fs;
use crate::fs::tree::{Rules, Transfer};
use crate::runtime::{Error, Launch, Operation, Options, Output, Result, Submit};
use crate::store::Location;

const PULL_LORA: Operation = Operation { name: "pull_lora", ..PULL };

/// How much of an id goes into an adapter's folder name, which a digest makes unique.
const MAX_LABEL_CHARS: usize = 48;
/// Beside the adapters. It has an empty file for each that was pulled, whose time is that of the last pull.
const PULLED: &str = ".ferry-pulled";

#[derive(Clone)]
struct Adapter {
    /// The folder of its base model.
    base: PathBuf,
    name: PathBuf,
}

impl Adapter {
    /// Also gives its folder in the store.
    fn of<'a>(location: &Location, id: &'a str, cache: Option<String>) -> Result<(Self, &'a str)> {
        let (base, remote) = split(id)?;
        let label = |text: &str| {
            let safe = |c: char| if c.is_ascii_alphanumeric() || "-_.".contains(c) { c } else { '-' };
            text.chars().take(MAX_LABEL_CHARS).map(safe).collect::<String>()
        };
        let digest = blake3::hash(format!("{location}\0{id}").as_bytes()).to_hex();
        let base = in_hub_cache(cache, &format!("adapters--{}", label(base)))?;
        Ok((Self { base, name: format!("{}--{digest:.24}", label(remote)).into() }, remote))
    }

    fn folder(&self) -> PathBuf {
        self.base.join(&self.name)
    }

    fn record(&self) -> PathBuf {
        self.base.join(PULLED).join(&self.name)
    }

    /// Only under the folder's lock.
    fn record_pull(&self) -> Result<()> {
        let path = self.record();
        disk::make_parent(&path)?;
        // Made anew, since only a file's owner may set its time. The kernel's own stamp is too coarse to order pulls.
        unless_missing(&path, fs::remove_file(&path))?;
        at(&path, File::create_new(&path)).map(|file| _ = file.set_modified(SystemTime::now()))
    }

    /// Leaves this adapter, and the `count - 1` others of its base model that were pulled last.
    fn evict_others(&self, count: usize, locks: bool) -> Result<()> {
        let (records, mut others) = (self.base.join(PULLED), Vec::new());
        for entry in at(&records, fs::read_dir(&records))? {
            let other = Self { base: self.base.clone(), name: at(&records, entry)?.file_name().into() };
            if other.name != self.name {
                others.extend(modified(&other.record())?.map(|time| (time, other)));
            }
        }
        others.sort_unstable_by_key(|(time, _)| *time);
        others.iter().rev().skip(count - 1).try_for_each(|(time, other)| other.evict(*time, locks))
    }

    /// Does nothing if it is being pulled, or has been since `last_pull`.
    fn evict(&self, last_pull: SystemTime, locks: bool) -> Result<()> {
        let (folder, record) = (self.folder(), self.record());
        // What a link leads to is not the cache's to remove.
        if folder.is_symlink() {
            return unless_missing(&record, fs::remove_file(&record)).map(drop);
        }
        let lock = if locks { Lock::attempt(&folder.join(DOWNLOAD_LOCK))? } else { None };
        if locks && lock.is_none() {
            return Ok(());
        }
        if modified(&record)? == Some(last_pull) {
            disk::tree::prune(&folder, |_| false)?;
            // Last, so that an eviction that is killed is finished by the next.
            at(&record, fs::remove_file(&record))?;
        }
        drop(lock);
        // It fails if the folder is not empty, as when a pull has taken the lock since.
        let _ = fs::remove_dir(folder);
        Ok(())
    }
}

fn modified(path: &Path) -> Result<Option<SystemTime>> {
    unless_missing(path, path.metadata().and_then(|file| file.modified()))
}

fn split(id: &str) -> Result<(&str, &str)> {
    let parts = id.split_once(':').filter(|(base, _)| !base.is_empty());
    let (base, adapter) = parts.ok_or_else(|| Error::invalid(format!("the LoRA id {id:?} is not base:adapter")))?;
    check_relative(adapter).map_err(|error| error.context(format_args!("the adapter in {id:?}")))?;
    Ok((base, adapter))
}

/// `id` is `base:adapter`, and `url` holds a folder for each adapter.
pub fn lora_folder(url: &str, id: &str, mut options: Options) -> Result<PathBuf> {
    let (cache, wants_remote) = (options.text("cache"), options.flag("remote", false)?);
    options.finish()?;
    let location = Location::parse_url_or_path(url, &[])?;
    Ok(if wants_remote { split(id)?.1.into() } else { Adapter::of(&location, id, cache)?.0.folder() })
}

impl Fs {
    pub fn pull_lora(self: Arc<Self>, id: &str, mut options: Options, submit: Submit) -> Result<Launch> {
        let (cache, mut rules) = (options.text("cache"), Rules::everything(options.flag("durable", true)?));
        rules.prune = true;
        let max_adapters = options.count("max_adapters", 256, 1..=1 << 32)?;
        let wants_identity = options.flag("identity", false)?;
        options.finish()?;
        let (adapter, remote) = Adapter::of(&self.location, id, cache)?;
        let remote = remote.to_owned();
        self.scope.clone().submit_one(PULL_LORA, submit, move |job| async move {
            let folder = adapter.folder();
            let mut transfer = Transfer::new(self, &remote, &folder, rules.durable, job)?;
            let listing = transfer.lock_and_list(&folder, &rules, revision::keep_model).await?;
            let (listed, mut files) = (revision::digest(&listing.files), listing.files.clone());
            revision::check_parts(files.keys().map(|name| &**name), |name| files.contains_key(name))?;
            hash::take_object(&mut files);
            let own = folder_entry(folder.clone(), revision::digest(&files));
            if !listing.is_read_only {
                // Before the download, so that it makes room, and so that one which fails is evicted in its turn.
                let (pulled, locks) = (adapter.clone(), transfer.fs.locks);
                transfer
                    .on_disk(move || pulled.record_pull().and_then(|()| pulled.evict_others(max_adapters, locks)))
                    .await?;
                let is_one_file = listing.is_one_file;
                transfer.clone().download_listed(folder, listing, rules).await?;
                if transfer.bytes_moved() > 0 && !is_one_file {
                    transfer.check_still(&listed).await?;
                }
                // Again, so that those pulled during a long download do not make it the next to go.
                transfer.on_disk(move || adapter.record_pull()).await?;
            }
            let output = Output::default().with_data(own.name.clone());
            transfer.job.set_output(output.with_entries(Vec::from_iter(wants_identity.then_some(own))));
            Ok(transfer.bytes_moved())
        })
    }
}
