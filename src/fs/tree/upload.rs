//! From the disk to a store.

use std::collections::BTreeSet;
use std::fs::File;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use bytes::Bytes;
use futures_util::{StreamExt, TryStreamExt};

use super::{Files, Rules, Transfer};
use crate::disk::{self, Access, LocalFile, at, tree};
use crate::memory::{ByteStream, Source};
use crate::runtime::{Result, Status, in_parallel};
use crate::store::{Checksums, Meta, Role};
use crate::transfer::{Object, Write};

impl Transfer {
    /// A folder goes under the prefix. A file becomes the object that the prefix names.
    pub(super) async fn upload_path(&self, path: PathBuf, rules: Rules) -> Result<()> {
        self.refuse_overlap(&path).await?;
        let asked = path.clone();
        let found = self.on_disk(move || disk::unless_missing(&asked, asked.metadata())).await?;
        let found = found.ok_or_else(|| Status::NotFound.error(format!("{} does not exist", path.display())))?;
        if found.is_file() {
            let (name, size) = (self.prefix.trim_end_matches('/'), found.len());
            let object = self.fs.engine.object(name, self.job.priority())?;
            self.report(&rules, [(name, size)].into_iter(), std::iter::empty::<String>());
            self.expect([size].into_iter());
            return if rules.dry_run {
                Ok(())
            } else {
                self.upload_file(path.clone(), size, Access::of(&path, &found), object).await
            };
        }
        let filter = rules.clone();
        let sources = self.sources(&path, move |name| filter.leads_to(name)).await?;
        let mut stale = if rules.prune { self.listing().await?.files } else { Files::new() };
        stale.retain(|name, _| rules.may_remove(name) && !tree::Source::is_among(&sources, name));
        self.refuse_links(&stale).await?;
        self.report(&rules, sources.iter().map(|source| (&*source.name, source.size)), stale.keys());
        if rules.dry_run {
            return Ok(());
        }
        self.upload_files(&path, sources).await?;
        self.remove_objects(stale.into_keys()).await
    }

    pub async fn sources(
        &self,
        root: &Path,
        takes: impl Fn(&str) -> bool + Send + 'static,
    ) -> Result<Vec<tree::Source>> {
        let (folder, limit) = (root.to_owned(), self.fs.max_files);
        let sources = self.on_disk(move || tree::sources(&folder, limit, &takes)).await?;
        if sources.is_empty() {
            return Err(Status::NotFound.error(format!("there is no file to upload in {}", root.display())));
        }
        // A name that the store refuses must stop the upload before it begins.
        sources.iter().try_for_each(|source| self.object(&source.name).map(drop)).map(|()| sources)
    }

    pub async fn upload_files(&self, root: &Path, sources: Vec<tree::Source>) -> Result<()> {
        self.expect(sources.iter().map(|source| source.size));
        let work = sources.into_iter().map(|tree::Source { name, size, access }| {
            let (transfer, path, object) = (self.clone(), root.join(&name), self.object(&name));
            async move { transfer.upload_file(path, size, access, object?).await }
        });
        in_parallel(self.fs.engine.window(), work, |()| {}).await
    }

    /// A `file://` listing follows links to folders, whose files are not this folder's to remove.
    pub async fn refuse_links(&self, stale: &Files) -> Result<()> {
        let Some(root) = &self.fs.engine.capabilities().local_root else { return Ok(()) };
        let (root, folders) =
            (root.join(&*self.prefix), stale.keys().flat_map(|name| Path::new(name).ancestors().skip(1)));
        let folders: BTreeSet<_> = folders.filter(|folder| *folder != "").map(|folder| root.join(folder)).collect();
        self.on_disk(move || match folders.iter().find(|folder| folder.is_symlink()) {
            Some(link) => Err(Status::Conflict.error(format!(
                "prune would remove files through the link {}: exclude it, or remove it",
                link.display()
            ))),
            None => Ok(()),
        })
        .await
    }

    pub async fn remove_objects(&self, names: impl Iterator<Item = String>) -> Result<()> {
        let work = names.map(|name| {
            let object = self.object(&name);
            async move { object?.delete().await }
        });
        in_parallel(self.fs.engine.window(), work, |()| {}).await
    }

    pub async fn write_bytes(&self, name: &str, data: Bytes) -> Result<()> {
        self.object(name)?.write(Arc::new(data), self.write(), &self.job).await.map(drop)
    }

    /// A file that changes meanwhile never yields all its bytes, so the old object stays.
    pub async fn upload_file(&self, path: PathBuf, size: u64, access: Access, object: Object) -> Result<()> {
        let (opened, descriptor) = (path.clone(), self.descriptor().await?);
        let open = self.on_disk(move || {
            let file = disk::open_regular(&opened, File::options().read(true))?;
            let found = at(&opened, file.metadata())?;
            Ok((Checksums::read(&file, &found, &opened, Role::Plain)?, found, file))
        });
        let (Checksums { crc, layers, .. }, found, file) = open.await?;
        if found.len() != size {
            return Err(Status::Conflict.error(format!("{} changed while it was being uploaded", path.display())));
        }
        let original = Some(Meta { checksum: crc, layers, access, ..Meta::default() }.into());
        let (file, write) =
            (LocalFile::unchanging(&self.disk, file, &found, descriptor), Write { original, ..self.write() });
        let unsent = if write.checksum { size } else { 0 };
        let meter = Arc::new(Meter { transfer: self.clone(), counted: unsent..unsent + size, read: AtomicU64::new(0) });
        let written = object.write(Arc::new(Metered { file, meter }), write, &self.job).await;
        written.map(|_| self.advance(0, 1)).map_err(|error| error.context(path.display()))
    }

    fn write(&self) -> Write {
        Write { durable: self.durable, ..self.fs.plain_write() }
    }
}

struct Metered {
    file: LocalFile,
    meter: Arc<Meter>,
}

struct Meter {
    transfer: Transfer,
    /// The stretch of `read` that is progress: not the checksum's pass before it, nor what retries add after it.
    counted: Range<u64>,
    read: AtomicU64,
}

impl Source for Metered {
    fn size(&self) -> u64 {
        self.file.size()
    }

    fn read(&self, range: Range<u64>) -> ByteStream {
        let meter = self.meter.clone();
        let count = move |frame: &Bytes| {
            let before = meter.read.fetch_add(frame.size(), Relaxed);
            let [from, to] = [before, before + frame.size()].map(|at| at.clamp(meter.counted.start, meter.counted.end));
            meter.transfer.advance(to - from, 0);
        };
        self.file.read(range).inspect_ok(count).boxed()
    }
}
