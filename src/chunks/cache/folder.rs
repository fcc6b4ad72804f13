//! Finds or makes a cache's files, in a folder that is fit for it. All of it blocks.

use std::fs::{self, DirBuilder, File, Metadata, TryLockError};
use std::io::{self, ErrorKind};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{DirBuilderExt, FileExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use nix::sys::statfs::fstatfs;
use rustix::fs::{AtFlags, Mode, OFlags, openat, statat};

use super::creation::{Workshop, reserve, unnamed};
use super::file::{CacheFile, Descriptors, Lane};
use super::format::{HEADER_BYTES, Header, Layout, MAX_PAGES, PAGE};
use super::migration;
use super::privacy::{Privacy, SHARING};
use crate::disk::{self, Unlock, at, failed_call};
use crate::runtime::units::{format_duration, format_size, parse_size};
use crate::runtime::{Backoff, Error, Options, Result, Status};

pub const NEEDS: &str = "a cache needs tmpfs or a local disk";
pub const ARENA_NAME: &str = "ferry-cache";
pub const INDEX_NAME: &str = "ferry-index";

const TMPFS: u32 = 0x0102_1994;
/// By their number in `statfs`. Any other may be shared by machines, which do not see one another's writes at once.
const LOCAL_FILE_SYSTEMS: [(u32, &str); 8] = [
    (TMPFS, "tmpfs"),
    (0xef53, "ext4"),
    (0x5846_5342, "XFS"),
    (0x9123_683e, "btrfs"),
    (0x2fc1_2fc1, "ZFS"),
    (0xf2f5_2010, "F2FS"),
    (0xca45_1a4e, "bcachefs"),
    (0x794c_7630, "overlayfs"),
];

/// What a folder holds.
enum Found {
    Cache(Box<CacheFile>),
    Version1(Header),
    /// Or a damaged cache.
    Nothing,
}

#[derive(Clone)]
pub struct Folder {
    pub path: PathBuf,
    /// The size of a cache that this process makes.
    pub pages: Option<u64>,
    /// Replace a cache of another size.
    pub resize: bool,
    /// Where there is no cache, make one that has no name.
    is_trial: bool,
    pub privacy: Privacy,
    /// How long to wait for another process that is making the file.
    patience: Option<Duration>,
    pub lane: Lane,
}

impl Folder {
    pub fn new(path: &str, patience: Option<Duration>, lane: Lane, options: &mut Options) -> Result<Self> {
        let expected = format!("a size from {} to {}", format_size(PAGE), format_size(MAX_PAGES * PAGE));
        let pages = options.typed("max_bytes", None, &"none", &expected, |text| {
            parse_size(text).map(|bytes| bytes / PAGE).filter(|pages| (1..=MAX_PAGES).contains(pages)).map(Some)
        })?;
        let (resize, is_trial) = (options.flag("resize", false)?, options.flag("trial", false)?);
        disk::check_new_folder(Path::new(path))?;
        if resize && pages.is_none() {
            return Err(Error::option("resize", "needs the option max_bytes"));
        }
        Ok(Self {
            path: path.into(),
            pages,
            resize,
            is_trial,
            privacy: Privacy::new(Path::new(path), options)?,
            patience,
            lane,
        })
    }

    pub fn open(&self) -> Result<CacheFile> {
        let nearest = self.path.ancestors().find(|folder| folder.symlink_metadata().is_ok());
        let above = nearest.filter(|nearest| self.is_trial && *nearest != self.path);
        let folder = above.map_or_else(|| self.open_folder(), open_directory)?;
        let kind = fstatfs(&folder).map_err(io::Error::from)?.filesystem_type().0 as u32;
        if LOCAL_FILE_SYSTEMS.iter().all(|(number, _)| *number != kind) {
            return Err(Status::Unsupported.error(format!(
                "its file system, of type {kind:#x}, is not known to be local, and {NEEDS} ({}); a network file system \
                 takes a file:// URL",
                LOCAL_FILE_SYSTEMS.map(|(_, name)| name)[1..].join(", ")
            )));
        }
        if let Some(above) = above {
            return self.try_out(above, &folder, kind == TMPFS);
        }
        let (began, mut backoff) = (Instant::now(), Backoff::new(Duration::from_millis(1), Duration::from_millis(50)));
        loop {
            let is_late = self.patience.filter(|limit| began.elapsed() > *limit);
            match (self.look(&folder, kind == TMPFS)?, is_late) {
                (Found::Cache(file), _) if !self.is_to_resize(&file.header) => return Ok(*file),
                (_, None) => {}
                (_, Some(limit)) => {
                    let waited = format!("another process has been making it for {}", format_duration(limit));
                    return Err(Status::Busy.error(format!("{waited} (option timeout)")));
                }
            }
            match folder.try_lock() {
                Ok(()) => {
                    let (_locked, workshop) = (Unlock(&folder), Workshop::new(self, &folder));
                    if self.is_trial && statat(&folder, ARENA_NAME, AtFlags::SYMLINK_NOFOLLOW).is_err() {
                        return self.try_out(&self.path, &folder, kind == TMPFS);
                    }
                    self.make(&folder, &workshop, kind == TMPFS)?
                }
                Err(TryLockError::WouldBlock) => std::thread::sleep(backoff.next()),
                Err(TryLockError::Error(error)) => return Err(failed_call("flock", error, NEEDS)),
            }
        }
    }

    fn is_to_resize(&self, header: &Header) -> bool {
        self.resize && Some(header.pages) != self.pages
    }

    fn make(&self, folder: &File, workshop: &Workshop, is_ram: bool) -> Result<()> {
        match self.look(folder, is_ram)? {
            Found::Cache(file) if !self.is_to_resize(&file.header) => return Ok(()),
            Found::Version1(header) if !self.is_to_resize(&header) => return workshop.migrate(header),
            Found::Cache(file) if file.pinned_totals()[0] > 0 => {
                return Err(Status::Busy.error(format!(
                    "{} of its chunks await upload, and a resize would lose them: let a handle with their store upload \
                     them, or remove the folder",
                    file.pinned_totals()[0]
                )));
            }
            _ => {}
        }
        workshop.create(self.pages.ok_or_else(needs_size)?, is_ram)
    }

    /// The kernel frees it with its last descriptor, however this process ends.
    fn try_out(&self, path: &Path, folder: &File, is_ram: bool) -> Result<CacheFile> {
        let (header, [arena, index]) = unnamed(self, path, folder, self.pages.ok_or_else(needs_size)?, is_ram)?;
        let link = format!("/proc/self/fd/{}", arena.as_raw_fd());
        let again = |flags| File::options().read(true).write(true).custom_flags(flags).open(&link);
        let direct = again(libc::O_DIRECT).ok().filter(|_| !is_ram);
        let opened = Descriptors { path: None, for_locks: at(Path::new(&link), again(0))?, arena, direct, index };
        let file = CacheFile::new(opened, header, is_ram, self.lane.clone())?;
        file.notice_reboot().map(|()| file)
    }

    fn open_folder(&self) -> Result<File> {
        if self.pages.is_some() {
            disk::make_parent(&self.path)?;
            match DirBuilder::new().mode(0o700).create(&self.path) {
                Err(error) if error.kind() == ErrorKind::AlreadyExists => {}
                made => at(&self.path, made)?,
            }
        }
        let name = disk::unless_missing(&self.path, fs::symlink_metadata(&self.path))?.ok_or_else(needs_size)?;
        self.privacy.check_folder(&name)?;
        let folder = open_directory(&self.path).map_err(|error| match error.status {
            Status::Denied => Status::Denied.error(format!("the folder is private to another user; {SHARING}")),
            _ => error,
        })?;
        self.privacy.admit_folder(&folder).map(|()| folder)
    }

    /// `None` if there is none.
    fn open_file(&self, folder: &File, name: &str) -> Result<Option<(File, Metadata)>> {
        let file = match open_in(folder, name, OFlags::empty()) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
            Err(error) if error.kind() == ErrorKind::PermissionDenied => {
                return Err(Status::Denied.error(format!("its file is private to another user; {SHARING}")));
            }
            opened => at(&self.path.join(name), opened)?,
        };
        self.privacy.admit_file(folder, &file).map(|found| Some((file, found)))
    }

    /// `None` if the file is too short.
    fn start_of<const N: usize>(&self, file: &File) -> Result<Option<[u8; N]>> {
        let mut bytes = [0; N];
        match file.read_exact_at(&mut bytes, 0) {
            Err(error) if error.kind() == ErrorKind::UnexpectedEof => Ok(None),
            read => at(&self.path, read).map(|()| Some(bytes)),
        }
    }

    fn look(&self, folder: &File, is_ram: bool) -> Result<Found> {
        let Some((arena, found)) = self.open_file(folder, ARENA_NAME)? else { return Ok(Found::Nothing) };
        let header = self.start_of::<HEADER_BYTES>(&arena)?.map_or(Ok(None), |bytes| Header::parse(&bytes))?;
        let Some(header) = header.filter(|header| header.arena().end <= found.len()) else { return Ok(Found::Nothing) };
        let Some(id) = header.id else { return Ok(Found::Version1(header)) };
        let Some((index, index_found)) = self.open_file(folder, INDEX_NAME)? else { return Ok(Found::Nothing) };
        let layout = Layout::new(header.pages);
        if self.start_of(&index)? != Some(id.to_le_bytes()) || index_found.len() != layout.index_bytes() {
            return Ok(Found::Nothing);
        }
        // The name may have come to mean another file since it was first opened.
        let again = |more| match open_in(folder, ARENA_NAME, more) {
            // The second is a file system without `O_DIRECT`.
            Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::InvalidInput) => Ok(None),
            opened => {
                at(&self.path, opened.and_then(|other| Ok((other.metadata()?.ino() == found.ino()).then_some(other))))
            }
        };
        let Some(for_locks) = again(OFlags::empty())? else { return Ok(Found::Nothing) };
        let (direct, path) = (if is_ram { None } else { again(OFlags::DIRECT)? }, Some(self.path.join(ARENA_NAME)));
        let opened = Descriptors { path, arena, direct, for_locks, index };
        let file = CacheFile::new(opened, header, is_ram, self.lane.clone())?;
        // Now that it has this owner, nobody truncates it to take its room.
        if !statat(folder, ARENA_NAME, AtFlags::empty()).is_ok_and(|named| named.st_ino == found.ino()) {
            return Ok(Found::Nothing);
        }
        migration::clean_up(&file.arena, &header)?;
        // A copy may be sparse. On a disk, a write that finds no room just fails.
        let needed = layout.arena_bytes() + layout.index_bytes();
        if is_ram && (found.blocks() + index_found.blocks()) * 512 < needed + PAGE {
            reserve(&file.arena, header.arena_start, layout.arena_bytes(), needed)?;
            reserve(&file.index.file, 0, layout.index_bytes(), needed)?;
        }
        file.notice_reboot().map(|()| Found::Cache(file.into()))
    }
}

pub fn open_in(folder: &File, name: &str, more: OFlags) -> io::Result<File> {
    Ok(openat(folder, name, OFlags::RDWR | OFlags::NOFOLLOW | OFlags::CLOEXEC | more, Mode::RUSR | Mode::WUSR)?.into())
}

fn open_directory(path: &Path) -> Result<File> {
    let opened = rustix::fs::open(path, OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty());
    at(path, opened.map(File::from).map_err(io::Error::from))
}

fn needs_size() -> Error {
    Error::invalid("there is no cache there yet, and making one needs the option max_bytes")
}
