//! A cache's files, open, and this handle's identity among those that share them.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::fs::{File, Metadata};
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::sync::Arc;

use parking_lot::Mutex;
use rustix::fs::fstat;
use tokio::runtime::Handle;
use tokio::time::Instant;

use super::format::{BOOT_ID, Header, Layout, OWNERS, Region, STATE};
use super::index_file::IndexFile;
use super::key_lock::KeyLocks;
use super::ram::Mapping;
use crate::disk::{ByteLocks, Disk, Uninherited};
use crate::runtime::{Result, Status};

/// What `Folder` opens.
pub struct Descriptors {
    /// `None` for a trial.
    pub path: Option<PathBuf>,
    pub arena: File,
    pub direct: Option<File>,
    pub for_locks: File,
    pub index: File,
}

/// The threads that may wait for a cache's disk, and the way to them from a destructor.
#[derive(Clone)]
pub struct Lane {
    pub disk: Disk,
    pub tokio: Handle,
}

type Chore = Box<dyn FnOnce(&CacheFile) + Send>;

pub struct CacheFile {
    path: Option<PathBuf>,
    pub arena: Uninherited,
    /// The same with `O_DIRECT`, on a disk that takes it.
    pub direct: Option<Uninherited>,
    pub header: Header,
    pub layout: Layout,
    pub is_ram: bool,
    /// Of the arena's file, in RAM. It goes before `locks`, since a file without owners may be truncated.
    pub mapping: Option<Mapping>,
    /// Unless `is_ram`, it may be used only on the disk's threads.
    pub index: IndexFile,
    /// Each handle locks the byte at its `owner` for as long as it lives, so that the kernel can say who has died.
    /// Process ids mean nothing across containers.
    pub locks: ByteLocks,
    pub owner: u64,
    /// Keeps this handle's threads apart, which share `locks`. It holds when dead writers were last looked for.
    pub writer: Mutex<Option<Instant>>,
    /// The entries that this handle has claimed, by their random numbers.
    pub claims: Mutex<BTreeMap<u64, u32>>,
    /// The seals of the entries for which this handle has a `Pin`.
    pub pins: Mutex<BTreeSet<u64>>,
    pub key_locks: KeyLocks,
    pub lane: Lane,
    /// `Some` while a task is working them off.
    chores: Mutex<Option<VecDeque<Chore>>>,
}

impl CacheFile {
    pub fn new(opened: Descriptors, header: Header, is_ram: bool, lane: Lane) -> Result<Self> {
        let (locks, layout) = (ByteLocks::new(opened.for_locks)?, Layout::new(header.pages));
        let attempts = std::iter::repeat_with(|| fastrand::u64(OWNERS)).take(4);
        let owner = attempts.map(|owner| Ok(locks.try_lock(owner)?.then_some(owner))).find_map(Result::<_>::transpose);
        let owner = owner.unwrap_or_else(|| Err(Status::Busy.error("another program has locked its file")))?;
        let (writer, claims, pins, key_locks, chores) = Default::default();
        Ok(Self {
            path: opened.path,
            mapping: is_ram.then(|| Mapping::new(&opened.arena, header.arena())).transpose()?,
            arena: Uninherited::new(opened.arena)?,
            direct: opened.direct.map(Uninherited::new).transpose()?,
            index: IndexFile::new(opened.index, layout.index_bytes(), is_ram)?,
            header,
            layout,
            is_ram,
            locks,
            owner,
            writer,
            claims,
            pins,
            key_locks,
            lane,
            chores,
        })
    }

    /// After a power cut the index may hold any mix of old and new pages, so it is marked for repair.
    pub fn notice_reboot(&self) -> Result<()> {
        let boot = std::fs::read("/proc/sys/kernel/random/boot_id").map(|id| blake3::hash(&id));
        let boot = boot.map_or(self.owner, |hash| u64::from_le_bytes(hash.as_bytes().as_chunks().0[0]));
        let header = self.words(Region::Header);
        if header.get(BOOT_ID) != boot {
            header.set(STATE, 0);
            header.set(BOOT_ID, boot);
        }
        self.index.check()
    }

    /// False once it has failed, or has been cut short.
    pub fn is_whole(&self) -> bool {
        self.is_sound(false)
    }

    /// False too once it has been removed or replaced.
    pub fn is_usable(&self) -> bool {
        self.is_sound(self.path.is_some())
    }

    fn is_sound(&self, is_named: bool) -> bool {
        let has =
            |file: &File, len| fstat(file).is_ok_and(|it| (it.st_nlink > 0 || !is_named) && it.st_size as u64 >= len);
        self.index.check().is_ok()
            && has(&self.arena, self.header.arena().end)
            && has(&self.index.file, self.layout.index_bytes())
    }

    /// False too once its path leads elsewhere, which costs more to find out.
    pub fn is_in_place(&self) -> bool {
        let identity = |found: Metadata| (found.dev(), found.ino());
        let leads_here =
            |path: &PathBuf| path.metadata().map(identity).ok() == self.arena.metadata().map(identity).ok();
        self.is_usable() && self.path.as_ref().is_none_or(leads_here)
    }

    /// Lets `read` use the index: here if it is in RAM, and otherwise on the disk's threads. A stalled disk keeps `read`,
    /// so it must hold nothing of a request's.
    pub async fn read_index<T: Send + 'static>(
        self: &Arc<Self>,
        read: impl FnOnce(&Arc<Self>) -> T + Send + 'static,
    ) -> Result<T> {
        if self.is_ram {
            return Ok(read(self));
        }
        let file = self.clone();
        self.lane.disk.run(move || Ok(read(&file)).and_then(|value| file.index.check().map(|()| value))).await
    }

    /// Like `read_index`, for a caller that cannot wait. Chores run in the order given.
    pub fn soon(self: &Arc<Self>, chore: impl FnOnce(&Self) + Send + 'static) {
        if self.is_ram {
            return chore(self);
        }
        let mut chores = self.chores.lock();
        let is_first = chores.is_none();
        chores.get_or_insert_default().push_back(Box::new(chore));
        drop(chores);
        if is_first {
            let file = self.clone();
            self.lane.tokio.spawn(async move {
                let next = |file: &Self| {
                    let mut chores = file.chores.lock();
                    chores.take_if(|chores| chores.is_empty());
                    chores.as_mut()?.pop_front()
                };
                let work = move |file: &Arc<Self>| std::iter::from_fn(|| next(file)).for_each(|chore| chore(file));
                if file.read_index(work).await.is_err() {
                    file.chores.lock().take();
                }
            });
        }
    }
}
