//! Makes, replaces or migrates a cache's files. The caller holds the folder's lock.

use std::fs::File;
use std::io;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::Path;
use std::time::{Duration, Instant};

use rustix::fs::{AtFlags, FallocateFlags, OFlags, fallocate, renameat, unlinkat};
use rustix::io::{Errno, retry_on_intr};

use super::folder::{ARENA_NAME, Folder, INDEX_NAME, NEEDS, open_in};
use super::format::{Header, Layout, PAGE, WRITERS_LOCK};
use super::{migration, ram};
use crate::disk::{ByteLocks, at, failed_call, synced};
use crate::runtime::{Error, Result, Status};

/// The next process to make a cache removes what a killed one has left under these names.
const NEW_ARENA_NAME: &str = "ferry-cache.new";
const NEW_INDEX_NAME: &str = "ferry-index.new";
const OLD_ARENA_NAME: &str = "ferry-cache.old";
/// How long other processes may take to let go of a file that has lost its name.
const RELEASE_WAIT: Duration = Duration::from_secs(2);

/// The folder, with its lock held. Dropping it removes what is unfinished.
pub struct Workshop<'a> {
    settings: &'a Folder,
    folder: &'a File,
}

impl<'a> Workshop<'a> {
    pub fn new(settings: &'a Folder, folder: &'a File) -> Self {
        let workshop = Self { settings, folder };
        workshop.remove(&[NEW_ARENA_NAME, NEW_INDEX_NAME, OLD_ARENA_NAME]);
        workshop
    }

    /// Replaces whatever is there, or else leaves it as it is.
    pub fn create(&self, pages: u64, is_ram: bool) -> Result<()> {
        let old = [ARENA_NAME, INDEX_NAME].map(|name| open_in(self.folder, name, OFlags::empty()).ok());
        let old_bytes = old.iter().flatten().flat_map(File::metadata).map(|old| old.blocks() * 512).sum();
        if !fits_beside(self.folder, pages, is_ram, old_bytes)? {
            self.free(&old)?;
        }
        let (arena, index) = (self.new_file(NEW_ARENA_NAME)?, self.new_file(NEW_INDEX_NAME)?);
        initialize(&arena, &index, pages)?;
        [&index, &arena].into_iter().try_for_each(|file| synced(file.sync_all()))?;
        self.rename(NEW_INDEX_NAME, INDEX_NAME)?;
        self.rename(NEW_ARENA_NAME, ARENA_NAME)?;
        if old[0].is_some() {
            let why = if self.settings.resize { "to resize it" } else { "since it is damaged" };
            log::warn!("the cache in {} is emptied, {why}", self.settings.path.display());
        }
        Ok(())
    }

    /// Makes a cache of version 1 into one of version 2.
    pub fn migrate(&self, old: Header) -> Result<()> {
        let open = || at(&self.settings.path, open_in(self.folder, ARENA_NAME, OFlags::empty()));
        let (arena, layout, id) = (ByteLocks::new(open()?)?, Layout::new(old.pages), fastrand::u64(..));
        if !arena.try_lock(WRITERS_LOCK)? || arena.is_any_locked_by_another() {
            return Err(Status::Busy.error(
                "a process with Ferry 1.1 has it open, and this Ferry must first convert it to a new format: stop those \
                 processes, or use another folder until they have stopped",
            ));
        }
        let index = self.new_file(NEW_INDEX_NAME)?;
        reserve(&index, 0, layout.index_bytes(), layout.index_bytes())
            .map_err(|error| error.context("converting it from the format of Ferry 1.1"))?;
        migration::copy_index(&arena, &index, &layout, id)?;
        synced(index.sync_all())?;
        self.rename(NEW_INDEX_NAME, INDEX_NAME)?;
        synced(self.folder.sync_all())?;
        let header = Header { id: Some(id), ..old };
        arena.write_all_at(&header.bytes(), 0)?;
        migration::clean_up(&arena, &header)
    }

    /// Takes the old cache's space back, whoever still has a descriptor, once no handle uses it.
    fn free(&self, old: &[Option<File>; 2]) -> Result<()> {
        if let Some(arena) = &old[0] {
            let (locks, began) = (ByteLocks::new(arena.try_clone()?)?, Instant::now());
            self.rename(ARENA_NAME, OLD_ARENA_NAME)?;
            while locks.is_any_locked_by_another() {
                if began.elapsed() > RELEASE_WAIT {
                    self.rename(OLD_ARENA_NAME, ARENA_NAME)?;
                    return Err(Status::Busy.error(
                        "the new cache needs the old one's room, but a process does not let go of that, and may be \
                         frozen; the old cache stays",
                    ));
                }
                std::thread::sleep(RELEASE_WAIT / 100);
            }
        }
        self.remove(&[OLD_ARENA_NAME, INDEX_NAME]);
        Ok(old.iter().flatten().try_for_each(|file| file.set_len(0))?)
    }

    fn new_file(&self, name: &str) -> Result<File> {
        let file = at(&self.settings.path, open_in(self.folder, name, OFlags::CREATE | OFlags::EXCL))?;
        self.settings.privacy.share(&file, 0o660).map(|()| file)
    }

    fn rename(&self, from: &str, to: &str) -> Result<()> {
        renameat(self.folder, from, self.folder, to).map_err(|error| failed_call("rename", error.into(), NEEDS))
    }

    fn remove(&self, names: &[&str]) {
        names.iter().for_each(|name| _ = unlinkat(self.folder, *name, AtFlags::empty()));
    }
}

impl Drop for Workshop<'_> {
    fn drop(&mut self) {
        self.remove(&[NEW_ARENA_NAME, NEW_INDEX_NAME]);
    }
}

/// The header, the arena and the index of a cache that has no name, on the file system of the folder at `path`.
pub fn unnamed(settings: &Folder, path: &Path, folder: &File, pages: u64, is_ram: bool) -> Result<(Header, [File; 2])> {
    fits_beside(folder, pages, is_ram, 0)?;
    let (arena, index) = (at(path, tempfile::tempfile_in(path))?, at(path, tempfile::tempfile_in(path))?);
    settings.privacy.share(&arena, 0o660)?;
    Ok((initialize(&arena, &index, pages)?, [arena, index]))
}

fn total_bytes(pages: u64) -> u64 {
    PAGE + Layout::new(pages).arena_bytes() + Layout::new(pages).index_bytes()
}

/// Whether a new cache fits while an old one keeps its room. It fails if it would not even fit in that one's place.
fn fits_beside(folder: &File, pages: u64, is_ram: bool, old_bytes: u64) -> Result<bool> {
    let (bytes, limit) = (total_bytes(pages), is_ram.then(ram::memory_limit).flatten());
    if let Some(limit) = limit.filter(|limit| bytes >= *limit) {
        let cause = format!("it would count against this process's cgroup, whose limit is {} MiB", limit >> 20);
        return Err(no_room(bytes, &cause));
    }
    let room = rustix::fs::fstatvfs(folder).ok().filter(|room| room.f_blocks > 0);
    let free = room.map_or(u64::MAX, |room| room.f_bavail * room.f_frsize);
    if free.saturating_add(old_bytes) < bytes {
        return Err(no_room(bytes, &format!("its file system has only {} MiB free", (free + old_bytes) >> 20)));
    }
    Ok(free >= bytes && limit.is_none_or(|limit| old_bytes + bytes < limit))
}

fn initialize(arena: &File, index: &File, pages: u64) -> Result<Header> {
    let id = fastrand::u64(..);
    let header = Header { pages, id: Some(id), arena_start: PAGE };
    reserve(arena, 0, header.arena().end, total_bytes(pages))?;
    reserve(index, 0, Layout::new(pages).index_bytes(), total_bytes(pages))?;
    index.write_all_at(&id.to_le_bytes(), 0)?;
    arena.write_all_at(&header.bytes(), 0)?;
    Ok(header)
}

/// Allocates a part of a file. A write to a mapped page that the file system has no room for would raise SIGBUS.
pub fn reserve(file: &File, start: u64, len: u64, needed: u64) -> Result<()> {
    match retry_on_intr(|| fallocate(file, FallocateFlags::empty(), start, len)) {
        Err(error @ (Errno::NOTSUP | Errno::NOSYS)) => Err(failed_call("fallocate", error.into(), NEEDS)),
        reserved => reserved.map_err(|error| no_room(needed, &io::Error::from(error).to_string())),
    }
}

fn no_room(bytes: u64, cause: &str) -> Error {
    Status::Io.error(format!(
        "it needs {} MiB with its index, but {cause}; lower the option max_bytes or make room (Docker's /dev/shm is \
         64 MiB unless --shm-size raises it)",
        bytes.div_ceil(1 << 20)
    ))
}
