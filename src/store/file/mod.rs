//! `file:///dir`: each object is a plain file under the root, published by an atomic rename.

mod checksums;
mod list;
mod remove;

use std::fs::{File, Metadata};
use std::io::{ErrorKind, Write};
use std::ops::Range;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use async_trait::async_trait;
use futures_util::TryStreamExt;

pub use self::checksums::{Checksums, Role};
use super::{Body, Capabilities, Condition, List, Meta, Page, Payload, Put, Reply, Store, Upload, clip, unix_ms};
use crate::disk::{self, Access, Commit, Disk, LocalFile, Replace, TempFile, check_relative, failed_call};
use crate::memory::{FRAME, Sink, Source};
use crate::runtime::{Backoff, DescriptorUse, Descriptors, Error, Permit, Result, Shared, Status};

pub struct FileStore {
    disk: Disk,
    descriptors: Arc<Descriptors>,
    root: PathBuf,
    role: Role,
    access: Access,
    listings: Arc<list::Listings>,
}

impl FileStore {
    /// The first write makes the root, if it is missing.
    pub fn new(runtime: &Shared, root: PathBuf, role: Role, access: Access) -> Result<Self> {
        if root.metadata().is_ok_and(|metadata| !metadata.is_dir()) {
            return Err(Error::invalid(format!("{} is not a folder", root.display())));
        }
        let (disk, descriptors) = (Disk::of(runtime, &root)?, runtime.descriptors.clone());
        Ok(Self { disk, descriptors, root, role, access, listings: Arc::default() })
    }

    async fn read(&self, path: &str, range: Range<u64>, purpose: DescriptorUse) -> Result<Reply> {
        let (path, descriptor) = (self.root.join(path), self.descriptors.take(purpose).await?);
        let role = self.role;
        let (file, found, meta) = self.disk.run(move || open(&path, role)).await?;
        let range = clip(&range, meta.size);
        Ok(Reply {
            body: Body::Frames(LocalFile::unchanging(&self.disk, file, &found, descriptor).read(range.clone())),
            meta,
            range,
        })
    }

    /// With the `whole` file, it also tries to publish that in the same trip, and gives its version if it has.
    async fn stage(&self, path: &str, put: &Put, whole: Option<Vec<u8>>) -> Result<(FileUpload, Option<String>)> {
        let (target, _descriptor) = (self.root.join(path), self.descriptors.take(DescriptorUse::Transfer).await?);
        let (put, role) = (Put { access: self.access.and(put.access), ..put.clone() }, self.role);
        let stage = move |commit: &_| {
            let temp = Arc::new(TempFile::new(target, put.access)?);
            let Some(whole) = whole else { return Ok((temp, put, None)) };
            temp.file().as_ref().write_all(&whole)?;
            try_complete(&temp, &put, role, false, commit).map(|version| (temp, put, version))
        };
        let (temp, put, version) = self.disk.run_revocable(stage).await?;
        let (disk, file) = (self.disk.clone(), LocalFile::new(&self.disk, temp.file().clone()));
        Ok((FileUpload { disk, file, temp, put, role, _descriptor }, version))
    }
}

#[async_trait]
impl Store for FileStore {
    fn check_path(&self, path: &str) -> Result<()> {
        check_relative(path)
    }

    fn capabilities(&self) -> Capabilities {
        Capabilities { local_root: Some(self.root.clone()), ..Capabilities::default() }
    }

    async fn get(&self, path: &str, range: Range<u64>, _version: Option<&str>) -> Result<Reply> {
        self.read(path, range, DescriptorUse::Transfer).await
    }

    async fn head(&self, path: &str) -> Result<Meta> {
        let (path, role) = (self.root.join(path), self.role);
        self.disk.run(move || Ok(open(&path, role)?.2)).await
    }

    async fn put(&self, path: &str, mut payload: Payload, put: &Put) -> Result<String> {
        // A copy, so that a disk which hangs holds none of the caller's memory. It costs less than a trip to a thread.
        let mut whole = (payload.len <= FRAME).then(|| Vec::with_capacity(payload.len as usize));
        while let Some(whole) = &mut whole
            && let Some(frame) = payload.frames.try_next().await?
        {
            whole.extend_from_slice(&frame);
        }
        let rest = whole.is_none().then_some(payload);
        let (upload, version) = self.stage(path, put, whole).await?;
        if let Some(rest) = rest {
            upload.put_part(0, 0, rest).await?;
        }
        if let Some(version) = version { Ok(version) } else { upload.complete(&[]).await }
    }

    async fn begin_upload(&self, path: &str, put: &Put) -> Result<Arc<dyn Upload>> {
        Ok(Arc::new(self.stage(path, put, None).await?.0))
    }

    async fn copy(&self, from: &str, meta: &Meta, to: &str) -> Result<()> {
        let original = self.read(from, 0..u64::MAX, DescriptorUse::Held).await?;
        Condition::Version(meta.version.clone()).check(Some(&original.meta.version))?;
        self.put(to, Payload { len: meta.size, frames: Box::pin(original.body), md5: None }, &Put::copy_of(meta))
            .await
            .map(drop)
    }

    async fn delete(&self, path: &str, version: Option<&str>) -> Result<()> {
        let (root, path, version) = (self.root.clone(), self.root.join(path), version.map(str::to_owned));
        self.disk.run_revocable(move |commit| remove::delete(&root, &path, version.as_deref(), commit)).await
    }

    async fn rename(&self, from: &str, to: &str) -> Result<Option<u64>> {
        let (root, from, to) = (self.root.clone(), self.root.join(from), self.root.join(to));
        self.disk.run_revocable(move |commit| remove::rename(&root, &from, &to, commit)).await
    }

    async fn list(&self, list: &List) -> Result<Page> {
        let (root, list, listings) = (self.root.clone(), list.clone(), self.listings.clone());
        self.disk.run(move || listings.page(&root, &list)).await
    }

    async fn remove_folder(&self, path: &str) -> Result<bool> {
        let path = self.root.join(path.trim_start_matches('/'));
        self.disk.run_revocable(move |commit| disk::tree::remove(&path, commit).map(|()| true)).await
    }
}

struct FileUpload {
    disk: Disk,
    file: LocalFile,
    temp: Arc<TempFile>,
    put: Put,
    role: Role,
    _descriptor: Permit,
}

/// Gives the new version, or `None` if the folder's lock is another's. It blocks.
fn try_complete(temp: &TempFile, put: &Put, role: Role, is_sealed: bool, commit: &Commit) -> Result<Option<String>> {
    let check = |target: &Path| match target.metadata() {
        Err(error) if !is_missing(&error) => Err(error.into()),
        current => put.condition.check(current.ok().map(|found| describe_file(&found).version).as_deref()),
    };
    if !is_sealed {
        // Before the sidecar changes.
        if put.condition != Condition::Always {
            check(temp.target())?;
        }
        // The kernel's own stamp moves only each tick, and inodes are reused: two versions could look alike.
        let way_round = "a file's version is its time, so write to a store or to another mount";
        temp.file().set_modified(SystemTime::now()).map_err(|error| failed_call("futimens", error, way_round))?;
        Checksums::write(temp, put, role)?;
        temp.sync_if(put.durable)?;
    }
    let replace = match put.condition {
        Condition::Always => Replace::Anything,
        Condition::Absent => Replace::Nothing,
        Condition::Version(_) => Replace::Only(&check),
    };
    let version = describe_file(&temp.file().metadata()?).version;
    Ok(temp.try_publish(replace, put.durable, commit)?.then_some(version))
}

#[async_trait]
impl Upload for FileUpload {
    async fn put_part(&self, _index: usize, offset: u64, mut payload: Payload) -> Result<String> {
        let mut writer = self.file.writer(offset..offset + payload.len);
        while let Some(frame) = payload.frames.try_next().await? {
            writer.write(frame).await?;
        }
        writer.finish().await.map(|()| String::new())
    }

    async fn is_on_local_disk(&self) -> bool {
        let file = self.temp.file().clone();
        self.disk.run(move || Ok(disk::is_on_local_disk(&file))).await.unwrap_or(false)
    }

    /// It polls for a lock, so that the wait holds no thread and can be cancelled.
    async fn complete(&self, _tags: &[String]) -> Result<String> {
        let (mut backoff, mut is_sealed) = (Backoff::new(Duration::from_millis(1), Duration::from_millis(20)), false);
        loop {
            let (temp, put, role) = (self.temp.clone(), self.put.clone(), self.role);
            let attempt = move |commit: &_| try_complete(&temp, &put, role, is_sealed, commit);
            if let Some(version) = self.disk.run_revocable(attempt).await? {
                return Ok(version);
            }
            is_sealed = true;
            tokio::time::sleep(backoff.next()).await;
        }
    }

    /// The staged file goes when the upload is dropped.
    async fn abort(&self) -> Result<()> {
        Ok(())
    }
}

/// A folder is no object, and nor is anything below a file.
fn is_missing(error: &std::io::Error) -> bool {
    matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory | ErrorKind::IsADirectory)
}

fn open(path: &Path, role: Role) -> Result<(File, Metadata, Meta)> {
    let missing = || Status::NotFound.error("no such file");
    // Without O_NONBLOCK, opening a named pipe would wait for a writer.
    let file = File::options().read(true).custom_flags(libc::O_NONBLOCK).open(path);
    let file = file.map_err(|error| if is_missing(&error) { missing() } else { error.into() })?;
    let metadata = Some(file.metadata()?).filter(Metadata::is_file).ok_or_else(missing)?;
    let Checksums { crc, layers, .. } = Checksums::read(&file, &metadata, path, role)?;
    let meta = Meta { checksum: crc, layers, access: Access::of(path, &metadata), ..describe_file(&metadata) };
    Ok((file, metadata, meta))
}

pub fn describe_file(found: &Metadata) -> Meta {
    Meta {
        size: found.len(),
        version: format!("{:x}-{:x}.{:x}-{:x}", found.ino(), found.mtime(), found.mtime_nsec(), found.len()),
        modified_ms: found.modified().map_or(0, unix_ms),
        changed: Some(SystemTime::UNIX_EPOCH + Duration::new(found.ctime().max(0) as u64, found.ctime_nsec() as u32)),
        ..Meta::default()
    }
}
