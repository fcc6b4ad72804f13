//! Whole folders, between a store and the local disk.

mod download;
mod patterns;
mod rules;
mod small_files;
pub mod stamp;
mod upload;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

pub use self::patterns::{Patterns, is_inside};
pub use self::rules::Rules;
use super::Fs;
use super::folders::prefix_of;
use crate::disk::{self, Disk, Lock, SyncBatch};
use crate::runtime::codes::FERRY_PRIORITY_BULK;
use crate::runtime::{
    Backoff, DescriptorUse, Entry, EntryKind, Env, Error, Job, Launch, Operation, Options, Output, Permit, Result,
    Submit,
};
use crate::store::Meta;
use crate::transfer::Object;

const DOWNLOAD: Operation = Operation { name: "download", flags: 0, priority: FERRY_PRIORITY_BULK };
const UPLOAD: Operation = Operation { name: "upload", ..DOWNLOAD };

/// The files of a folder, by their names inside it.
pub type Files = BTreeMap<String, Meta>;

/// One request's work on one remote folder. Whatever changes the disk holds a clone, so that neither the lock nor the
/// request ends before it does.
#[derive(Clone)]
pub struct Transfer {
    pub fs: Arc<Fs>,
    disk: Disk,
    prefix: Arc<str>,
    durable: bool,
    /// Downloaded files keep their checksums, since they may be KV chunks.
    keeps_checksums: bool,
    /// For the small files of a download that has many.
    batch: Option<Arc<SyncBatch>>,
    /// Before the job, so that it is free by the time the request completes.
    lock: Option<Arc<Lock>>,
    pub job: Job,
}

impl Transfer {
    pub fn new(fs: Arc<Fs>, folder: &str, local: &Path, durable: bool, job: Job) -> Result<Self> {
        // Models and adapters that lie side by side share their threads.
        let disk = Disk::of(fs.scope.runtime(), local.parent().unwrap_or(local))?;
        Ok(Self {
            fs,
            disk,
            prefix: prefix_of(folder).into(),
            durable,
            keeps_checksums: false,
            batch: None,
            lock: None,
            job,
        })
    }

    pub fn url(&self) -> String {
        format!("{}/{}", self.fs.location, self.prefix)
    }

    /// The remote folder: nothing, or text that ends in `/`.
    pub fn prefix(&self) -> &str {
        &self.prefix
    }

    pub fn enter(&mut self, folder: &str) {
        self.prefix = format!("{}{folder}/", self.prefix).into();
    }

    pub fn object(&self, name: &str) -> Result<Object> {
        self.fs.engine.object(&[&self.prefix, name].concat(), self.job.priority())
    }

    /// Runs file I/O off the I/O threads.
    pub async fn on_disk<T: Send + 'static>(&self, work: impl FnOnce() -> Result<T> + Send + 'static) -> Result<T> {
        let held = self.clone();
        self.disk.run(move || Ok((work()?, held))).await.map(|(result, _)| result)
    }

    /// Waits for its turn, and says whether it had to. Polls, because a thread in `flock` cannot be cancelled.
    pub async fn lock(&mut self, path: PathBuf) -> Result<bool> {
        if !self.fs.locks {
            return Ok(false);
        }
        let (mut backoff, mut has_waited) = (Backoff::new(Duration::from_millis(2), Duration::from_millis(100)), false);
        loop {
            let path = path.clone();
            if let Some(lock) = self.on_disk(move || Lock::attempt(&path)).await? {
                self.lock = Some(lock.into());
                return Ok(has_waited);
            }
            self.fs.lock_waits.inc_by((!std::mem::replace(&mut has_waited, true)).into());
            tokio::time::sleep(backoff.next()).await;
        }
    }

    pub fn unlock(&mut self) {
        self.lock = None;
    }

    /// For a local file that stays open while the store is waited for.
    async fn descriptor(&self) -> Result<Permit> {
        self.fs.scope.runtime().descriptors.take(DescriptorUse::Held).await
    }

    /// A copy between a `file://` folder and a path inside or around it would feed on itself, or prune its source.
    pub async fn refuse_overlap(&self, path: &Path) -> Result<()> {
        let Some(root) = &self.fs.engine.capabilities().local_root else { return Ok(()) };
        let (url, path, folder) = (self.url(), path.to_owned(), root.join(self.prefix.trim_start_matches('/')));
        let check = self.on_disk(move || {
            let (remote, local) = (disk::resolve(&folder), disk::resolve(&path));
            if remote.starts_with(&local) || local.starts_with(&remote) {
                return Err(Error::invalid(format!("{url} and {} overlap: one holds the other", path.display())));
            }
            Ok(())
        });
        check.await
    }

    /// Makes the request's entries name what is removed and, in a dry run, what would be copied.
    pub fn report<'a>(
        &self,
        rules: &Rules,
        copied: impl Iterator<Item = (&'a str, u64)>,
        removed: impl Iterator<Item = impl AsRef<Path>>,
    ) {
        let copied =
            copied.filter(|_| rules.dry_run).map(|(name, size)| Entry { name: name.into(), size, ..Entry::default() });
        let removed = removed.map(|name| Entry {
            name: name.as_ref().as_os_str().as_encoded_bytes().into(),
            kind: EntryKind::Deleted,
            ..Entry::default()
        });
        self.job.set_output(Output::default().with_entries(copied.chain(removed).collect()));
    }

    pub fn expect(&self, sizes: impl ExactSizeIterator<Item = u64>) {
        let progress = self.job.progress();
        progress.files_total.fetch_add(sizes.len() as u64, Relaxed);
        progress.bytes_total.fetch_add(sizes.fold(0, u64::saturating_add), Relaxed);
    }

    pub fn advance(&self, bytes: u64, files: u64) {
        self.job.progress().bytes_done.fetch_add(bytes, Relaxed);
        self.job.progress().files_done.fetch_add(files, Relaxed);
    }

    pub fn bytes_moved(&self) -> u64 {
        self.job.progress().bytes_done.load(Relaxed)
    }
}

impl Fs {
    pub fn download(self: Arc<Self>, folder: &str, local: &str, options: Options, submit: Submit) -> Result<Launch> {
        let (folder, local, rules) = (folder.to_owned(), absolute(local)?, Rules::new(options)?);
        self.scope.clone().submit_one(DOWNLOAD, submit, move |job| async move {
            let transfer =
                Transfer { keeps_checksums: true, ..Transfer::new(self, &folder, &local, rules.durable, job)? };
            let changes = transfer.clone().download_tree(local, rules.clone()).await?;
            transfer.report(
                &rules,
                changes.pending.iter().map(|(name, meta)| (&**name, meta.size)),
                changes.removed.iter(),
            );
            Ok(transfer.bytes_moved())
        })
    }

    pub fn upload(self: Arc<Self>, local: &str, folder: &str, options: Options, submit: Submit) -> Result<Launch> {
        let (folder, local, rules) = (folder.to_owned(), absolute(local)?, Rules::new(options)?);
        self.scope.clone().submit_one(UPLOAD, submit, move |job| async move {
            let transfer = Transfer::new(self, &folder, &local, rules.durable, job)?;
            transfer.upload_path(local, rules).await?;
            Ok(transfer.bytes_moved())
        })
    }
}

/// Resolved at submit, so that a later change of the working directory cannot move the work.
pub fn absolute(path: &str) -> Result<PathBuf> {
    if path.is_empty() {
        return Err(Error::invalid("the local path is empty"));
    }
    if path.split_once("://").is_some_and(|(scheme, _)| scheme.bytes().all(|c| c.is_ascii_alphanumeric())) {
        return Err(Error::invalid("a URL was given where a local path belongs"));
    }
    // A shell leaves it in `--flag=~/x`, and nobody wants a folder of that name.
    let (home, rest) = if path == "~" || path.starts_with("~/") { path.split_at(1) } else { ("", path) };
    Ok(std::path::absolute(Env::capture().expand(home)? + rest)?)
}
