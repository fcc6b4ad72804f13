//! From a store to the disk.

use std::collections::BTreeSet;
use std::fs;
use std::ops::{Bound, ControlFlow, Range};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use async_trait::async_trait;
use bytes::Bytes;
use tokio::sync::Semaphore;

use super::small_files::SMALL_FILE;
use super::stamp::{is_current, stamp};
use super::{Files, Rules, Transfer};
use crate::disk::DOWNLOAD_LOCK;
use crate::disk::{self, at};
use crate::disk::{LocalFile, TempFile, check_relative};
use crate::memory::{Sink, Writer};
use crate::runtime::{Error, Result, Status, in_parallel};
use crate::store::{Checksums, List, Meta, Page, Put, Role};
use crate::transfer::{Object, Read};

/// Large files run this many bytes at a time for each connection, and so finish one after another: a run that is
/// killed has whole files to show for its work.
const BYTES_PER_CONNECTION: u64 = 16 << 20;

/// Fewer are synced one by one, since a sync of the file system also waits for other programs' writes.
const MANY_SMALL_FILES: usize = 128;

/// All that is under a folder.
#[derive(Default)]
pub struct Listing {
    pub files: Files,
    /// The folders that have a marker object.
    marked: Vec<String>,
    /// The path named a file, so this is not all that its folder holds.
    pub is_one_file: bool,
    /// The folder could not be locked, and needs no change.
    pub is_read_only: bool,
}

/// What a download removed and, in a dry run, what it left to copy.
#[derive(Default)]
pub struct Changes {
    pub pending: Files,
    pub removed: Vec<PathBuf>,
}

/// A file to download.
pub(super) struct Wanted {
    pub name: String,
    pub meta: Meta,
    pub target: PathBuf,
}

/// Drops files from the listing of a URL, or refuses it.
type Sieve = fn(&mut Files, &str) -> Result<()>;

impl Listing {
    /// What a download into `root` would do. It blocks.
    fn changes(&self, root: &Path, rules: &Rules) -> Result<Changes> {
        let pending =
            self.files.iter().filter(|(name, meta)| rules.selects(name) && !is_current(&root.join(name), meta));
        let keep = |name: &str| self.files.contains_key(name) || !rules.may_remove(name);
        let removed = if rules.prune && !self.is_one_file { disk::tree::surplus(root, keep)? } else { Vec::new() };
        Ok(Changes { pending: pending.map(|(name, meta)| (name.clone(), meta.clone())).collect(), removed })
    }

    fn if_current(self, root: &Path, rules: &Rules) -> Option<Self> {
        let Changes { pending, removed } = self.changes(root, rules).ok()?;
        let is_right =
            pending.is_empty() && removed.is_empty() && self.marked.iter().all(|name| root.join(name).is_dir());
        is_right.then_some(Self { is_read_only: true, ..self })
    }
}

impl Transfer {
    pub async fn download_tree(mut self, root: PathBuf, rules: Rules) -> Result<Changes> {
        let everything: Sieve = |_, _| Ok(());
        if rules.dry_run {
            self.refuse_overlap(&root).await?;
            let listing = self.checked_listing(&rules, everything).await?;
            return self.on_disk(move || listing.changes(&root, &rules)).await;
        }
        let listing = self.lock_and_list(&root, &rules, everything).await?;
        Ok(Changes { removed: self.download_listed(root, listing, rules).await?, ..Changes::default() })
    }

    pub async fn lock_and_list(&mut self, root: &Path, rules: &Rules, sieve: Sieve) -> Result<Listing> {
        self.refuse_overlap(root).await?;
        // Before the directory is made, so that a mistake leaves nothing behind.
        let (prefix, listing) = (self.prefix.clone(), self.checked_listing(rules, sieve).await?);
        match self.lock(root.join(DOWNLOAD_LOCK)).await {
            Ok(true) => {}
            Ok(false) => return Ok(listing),
            // Each file appears in one rename, so without a prune another download does no harm.
            Err(error) if error.status == Status::Unsupported && !rules.prune => return Ok(listing),
            Err(error) => {
                let (root, rules) = (root.to_owned(), rules.clone());
                return self.on_disk(move || listing.if_current(&root, &rules).ok_or(error)).await;
            }
        }
        // The download that went first may have seen newer files, which must not be pruned or replaced.
        self.prefix = prefix;
        self.checked_listing(rules, sieve).await
    }

    /// Gives the files that it removed.
    pub async fn download_listed(self, root: PathBuf, listing: Listing, rules: Rules) -> Result<Vec<PathBuf>> {
        let Listing { mut files, marked, is_one_file, is_read_only: false } = listing else { return Ok(Vec::new()) };
        let prunes = rules.prune && !is_one_file;
        let kept: Option<BTreeSet<_>> = prunes.then(|| files.keys().cloned().collect());
        let (folder, markers, filter) = (root.clone(), marked.clone(), rules.clone());
        let prepare = self.on_disk(move || {
            files.retain(|name, _| filter.selects(name));
            let mut removed = Vec::new();
            if prunes {
                // For now only what is in the way, so that a failure leaves the old files.
                let parents = files.keys().filter_map(|name| Path::new(name).parent());
                let folders: BTreeSet<_> =
                    parents.chain(markers.iter().map(Path::new)).flat_map(Path::ancestors).collect();
                let is_in_the_way = |name: &str| {
                    folders.contains(Path::new(name))
                        || name.match_indices('/').any(|(end, _)| files.contains_key(&name[..end]))
                };
                removed = disk::tree::prune(&folder, |name| !is_in_the_way(name) || !filter.may_remove(name))?;
            }
            let parents: BTreeSet<_> = files.keys().filter_map(|name| Path::new(name).parent()).collect();
            parents.into_iter().for_each(|parent| disk::tree::sweep(&folder.join(parent)));
            files.retain(|name, meta| !is_current(&folder.join(name), meta));
            Ok((files, removed))
        });
        let (missing, mut removed) = prepare.await?;
        let changed: BTreeSet<_> = missing
            .keys()
            .filter(|_| rules.durable)
            .flat_map(|name| Path::new(name).ancestors().skip(1))
            .map(|folder| root.join(folder))
            .collect();
        self.download_files(missing, |name| root.join(name)).await?;
        let finish = self.on_disk(move || {
            if let Some(kept) = kept {
                removed.extend(disk::tree::prune(&root, |name| kept.contains(name) || !rules.may_remove(name))?);
            }
            marked.iter().map(|name| root.join(name)).try_for_each(|path| at(&path, fs::create_dir_all(&path)))?;
            disk::tree::sync_folders(&root, changed).map(|()| removed)
        });
        finish.await
    }

    async fn checked_listing(&mut self, rules: &Rules, sieve: Sieve) -> Result<Listing> {
        let Listing { mut files, mut marked, .. } = self.listing().await?;
        sieve(&mut files, &self.url())?;
        let is_one_file = files.is_empty();
        if is_one_file {
            if !marked.is_empty() {
                return Err(self.nothing_there());
            }
            files.extend([self.become_parent().await?]);
        }
        if !files.keys().any(|name| rules.selects(name)) {
            let url = self.url();
            return Err(Status::NotFound.error(format!("no file under {url} matches the options include and exclude")));
        }
        marked.retain(|name| rules.selects(&format!("{name}/")));
        self.check_names(files.keys().filter(|name| rules.selects(name)).chain(&marked), &files)?;
        Ok(Listing { files, marked, is_one_file, is_read_only: false })
    }

    /// Every page. Servers list in any order.
    pub async fn listing(&self) -> Result<Listing> {
        // As long a page as the store gives.
        let list = List { limit: 100_000, ..List::new(self.prefix.to_string(), true, None) };
        let mut listing = Listing::default();
        let visit = |page: Page| {
            for (name, meta) in page.inside(&self.prefix).entries {
                match name.strip_suffix('/') {
                    Some(folder) => listing.marked.push(folder.to_owned()),
                    None => listing.files.extend(meta.map(|meta| (name, meta))),
                }
            }
            Ok(ControlFlow::Continue(()))
        };
        self.fs.engine.for_each_page(list, self.fs.max_files, self.job.priority(), visit).await?;
        // Azure's tools and Hadoop mark a folder with an empty object that has no slash.
        let is_marker = |name: &str| name.ends_with("_$folder$") || has_children(&listing.files, name);
        let empty = listing.files.iter().filter(|(name, meta)| meta.size == 0 && is_marker(name));
        for name in empty.map(|(name, _)| name.clone()).collect::<Vec<_>>() {
            listing.files.remove(&name);
        }
        Ok(listing)
    }

    /// For a path that has nothing under it, and so may be a file's: moves to its folder, and describes the file.
    pub async fn become_parent(&mut self) -> Result<(String, Meta)> {
        let (path, nothing) = (self.prefix.trim_end_matches('/').to_owned(), self.nothing_there());
        if path.is_empty() {
            return Err(nothing);
        }
        let meta = self.fs.engine.object(&path, self.job.priority())?.stat().await;
        let meta = meta.map_err(|error| if error.status == Status::NotFound { nothing } else { error })?;
        let (parent, name) = path.split_at(path.rfind('/').map_or(0, |slash| slash + 1));
        self.prefix = parent.into();
        Ok((name.to_owned(), meta))
    }

    pub fn nothing_there(&self) -> Error {
        Status::NotFound.error(format!("there are no files under {}", self.url()))
    }

    /// Refuses, before anything is written, a name that would leave the destination or that no folder could hold.
    pub fn check_names<'a>(&self, names: impl IntoIterator<Item = &'a String>, all: &Files) -> Result<()> {
        names.into_iter().try_for_each(|name| {
            let checked = if all.contains_key(name) && has_children(all, name) {
                Err(Error::invalid("one name cannot be both a file and a folder"))
            } else {
                check_relative(name)
            };
            checked.map_err(|error| error.context(format_args!("{}{name}", self.url())))
        })
    }

    /// The first file that fails stops the rest.
    pub async fn download_files(&self, files: Files, target: impl Fn(&str) -> PathBuf) -> Result<()> {
        self.expect(files.values().map(|meta| meta.size));
        let window = self.fs.engine.window();
        let turns = Arc::new(Semaphore::new(2 * window));
        let has_many = files.values().filter(|meta| meta.size <= SMALL_FILE).count() >= MANY_SMALL_FILES;
        let own = Self { batch: (self.durable && has_many).then(Arc::default), ..self.clone() };
        let files = files.into_iter().map(|(name, meta)| Wanted { target: target(&name), name, meta }).collect();
        let work = own.in_groups(files).into_iter().map(|mut group| {
            let (transfer, turns, size) = (own.clone(), turns.clone(), group[0].meta.size);
            async move {
                let _turn = turns.acquire_many(size.div_ceil(BYTES_PER_CONNECTION).min(window as u64) as u32).await;
                match size {
                    ..=SMALL_FILE => transfer.download_small(group).await,
                    _ => transfer.download_large(group.remove(0)).await,
                }
            }
        });
        let (result, batch) = (in_parallel(window, work, |()| {}).await, own.batch.clone());
        result.and(own.on_disk(move || batch.map_or(Ok(()), |batch| batch.publish())).await)
    }

    async fn download_large(&self, Wanted { name, meta, target }: Wanted) -> Result<()> {
        let (size, access, shown) = (meta.size, meta.access, target.clone());
        let on_disk = |error: Error| error.context(shown.display());
        let _descriptor = self.descriptor().await?;
        let temp = self.on_disk(move || TempFile::new(target, access)?.reserving(size)).await.map_err(on_disk)?;
        let file = LocalFile::new(&self.disk, temp.file().clone());
        let sink = Arc::new(Metered { file, temp, transfer: self.clone() });
        let read = read_listed(&self.object(&name)?, &meta, self.fs.verify, sink.clone()).await?;
        let publish = move || {
            sink.transfer.label(&sink.temp, &meta, &read)?;
            sink.temp.publish(sink.transfer.durable)
        };
        self.on_disk(publish).await.map_err(on_disk)?;
        self.advance(0, 1);
        Ok(())
    }

    /// Gives a file the stamp of the version that was listed, and the checksums that were read. It blocks.
    pub(super) fn label(&self, temp: &TempFile, listed: &Meta, read: &Meta) -> Result<()> {
        temp.stamp(stamp(listed))?;
        if self.keeps_checksums {
            Checksums::write(temp, &Put { durable: self.durable, ..Put::copy_of(read) }, Role::Plain)?;
        }
        Ok(())
    }
}

/// Reads the very version that was listed, and describes it with its checksums, which only a reply has.
pub(super) async fn read_listed(object: &Object, listed: &Meta, verify: bool, sink: Arc<dyn Sink>) -> Result<Meta> {
    let accept = |found: &Meta| match found.size == listed.size && found.is_version(&listed.version) {
        true => Ok(sink),
        false => Err(Status::Conflict.error("it changed after it was listed")),
    };
    match object.read(Read { range: 0..listed.size, pinned: None, verify }, accept).await {
        Err(error) if error.status == Status::NotFound => {
            Err(Status::Conflict.error(format!("it was removed after it was listed: {error}")))
        }
        result => result.map(|fetched| fetched.meta),
    }
}

fn has_children(files: &Files, name: &str) -> bool {
    let folder = format!("{name}/");
    let mut after = files.range::<str, _>((Bound::Included(&*folder), Bound::Unbounded));
    after.next().is_some_and(|(next, _)| next.starts_with(&folder))
}

/// An unfinished file whose bytes count as progress. It is removed before the transfer lets go of its lock.
struct Metered {
    file: LocalFile,
    temp: TempFile,
    transfer: Transfer,
}

struct MeteredWriter {
    writer: Box<dyn Writer>,
    transfer: Transfer,
}

impl Sink for Metered {
    fn writer(&self, range: Range<u64>) -> Box<dyn Writer> {
        Box::new(MeteredWriter { writer: self.file.writer(range), transfer: self.transfer.clone() })
    }
}

#[async_trait]
impl Writer for MeteredWriter {
    async fn write(&mut self, frame: Bytes) -> Result<()> {
        self.transfer.advance(frame.len() as u64, 0);
        self.writer.write(frame).await
    }

    async fn finish(self: Box<Self>) -> Result<()> {
        self.writer.finish().await
    }
}
