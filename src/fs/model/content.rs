//! Digests of local files' bytes, read in parallel and only once.
//!
//! A file is hashed in pieces. The user's cache folder has a memo for each file, with a slot for each piece. Processes claim
//! a slot by locking it, so those that start together share the work. A slot ends with a tag over the file's version, so one
//! that is stale, torn or damaged counts as empty.

use std::fs::File;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime, UNIX_EPOCH};

use super::revision::digest_of;
use crate::disk::{Access, ByteLocks, at, into_folder_of, open_regular};
use crate::fs::tree::{Files, Transfer};
use crate::memory::pieces;
use crate::runtime::units::MIB;
use crate::runtime::{Result, Status, in_parallel};
use crate::store::{Meta, describe_file};

/// Under the user's cache folder. The number is the version of the memos' format.
const MEMOS: &str = "ferry/identity-1";
const PIECE: u64 = 64 * MIB;
/// It stays in the processor's cache between the read and the hash. A file no larger than this gets no memo.
const BUFFER: u64 = MIB / 4;
const SLOT: usize = 2 * blake3::OUT_LEN;
const LOG_EVERY: Duration = Duration::from_secs(5);
/// How long other processes may hold their claims with no result, as when one is frozen.
const PATIENCE: Duration = Duration::from_secs(5);

type Digest = blake3::Hash;

/// Replaces each file's version with the digest of its bytes. `cache` is the user's cache folder.
pub async fn digest_contents(
    transfer: &Transfer,
    folder: &Path,
    files: &mut Files,
    cache: Option<String>,
) -> Result<()> {
    let (memos, window) = (cache.map(|cache| Path::new(&cache).join(MEMOS)), transfer.fs.engine.window());
    let work = files.iter().enumerate().map(|(index, (name, meta))| {
        let (transfer, path, meta, memos) = (transfer.clone(), folder.join(name), meta.clone(), memos.clone());
        async move { Ok((index, transfer.on_disk(move || Hashed::recall(path, meta, memos)).await?)) }
    });
    let mut found = Vec::new();
    in_parallel(window, work, |file| found.push(file)).await?;
    found.sort_unstable_by_key(|(index, _)| *index);
    let (hashed, mut digests): (Vec<Arc<Hashed>>, Vec<Vec<_>>) = found.into_iter().map(|(_, it)| it).unzip();

    let mut left: Vec<_> =
        (0..hashed.len()).flat_map(|file| (0..digests[file].len()).map(move |at| (file, at))).collect();
    left.retain(|&(file, piece)| digests[file][piece].is_none());
    let total: u64 = left.iter().map(|&(file, piece)| hashed[file].piece(piece).count() as u64).sum();
    transfer.expect([total].into_iter());
    let report = |done: u64| log::info!("identifying {}: {} of {} MiB read", folder.display(), done / MIB, total / MIB);
    if total > PIECE {
        report(0);
        if hashed.iter().all(|file| file.memo.is_none()) {
            log::warn!(
                "{} is read again at every start: set XDG_CACHE_HOME to a folder that can be written",
                folder.display()
            );
        }
    }
    let (mut done, mut logged, mut moved) = (0, Instant::now(), Instant::now());
    while !left.is_empty() {
        let may_leave = moved.elapsed() < PATIENCE;
        let work = std::mem::take(&mut left).into_iter().map(|(file, piece)| {
            let (transfer, own) = (transfer.clone(), hashed[file].clone());
            async move { Ok((file, piece, transfer.on_disk(move || own.digest(piece, may_leave)).await?)) }
        });
        let note = |(file, piece, digest): (usize, usize, Option<Digest>)| {
            let Some(digest) = digest else { return left.push((file, piece)) };
            let len = hashed[file].piece(piece).count() as u64;
            (digests[file][piece], done, moved) = (Some(digest), done + len, Instant::now());
            transfer.advance(len, (done == total).into());
            if logged.elapsed() > LOG_EVERY || (done == total && total > PIECE) {
                logged = Instant::now();
                report(done);
            }
        };
        in_parallel(window, work, note).await?;
        if !left.is_empty() {
            tokio::time::sleep(Duration::from_millis(5)).await;
        }
    }
    for (meta, pieces) in files.values_mut().zip(digests) {
        (meta.version, meta.changed) = (digest_of(pieces.iter().flatten().map(Digest::to_string)), None);
    }
    Ok(())
}

/// One version of a file. Its methods block.
struct Hashed {
    path: PathBuf,
    meta: Meta,
    memo: Option<PathBuf>,
    /// The key of the slots' tags.
    key: Digest,
}

impl Hashed {
    /// Also gives the digests of its pieces, as far as its memo has them.
    fn recall(path: PathBuf, meta: Meta, memos: Option<PathBuf>) -> Result<(Arc<Self>, Vec<Option<Digest>>)> {
        let mut own = Self { key: blake3::hash(meta.revision().as_bytes()), path, meta, memo: None };
        let mut slots = vec![0; own.meta.size.div_ceil(PIECE) as usize * SLOT];
        if let Some(memos) = memos.filter(|_| own.meta.size > BUFFER) {
            // A reproducible disk image gives its files the same inodes and times, whatever they hold.
            let (file, mut sample) = (own.open()?, [0; 4096]);
            at(&own.path, file.read_exact_at(&mut sample, own.meta.size / 2))?;
            own.key = blake3::keyed_hash(own.key.as_bytes(), &sample);
            own.meta.changed.into_iter().for_each(await_next_tick);
            let place = at(&own.path, own.path.canonicalize())?;
            let memo = memos.join(&blake3::hash(place.as_os_str().as_encoded_bytes()).to_hex()[..32]);
            if let Ok(opened) = into_folder_of(&memo, Access::Private { group: None }, || open_memo(&memo)) {
                let _ = opened.read_at(&mut slots, 0);
                own.memo = Some(memo);
            }
        }
        let known = slots.as_chunks().0.iter().enumerate().map(|(piece, slot)| own.in_slot(piece, slot)).collect();
        Ok((own.into(), known))
    }

    fn piece(&self, index: usize) -> std::ops::Range<u64> {
        index as u64 * PIECE..self.meta.size.min((index as u64 + 1) * PIECE)
    }

    /// `None` if it `may_leave` the piece to another process, and one is at it.
    fn digest(&self, piece: usize, may_leave: bool) -> Result<Option<Digest>> {
        let open = || open_memo(self.memo.as_ref()?).ok();
        let claim = open().and_then(|memo| ByteLocks::new(memo).ok());
        if claim.as_ref().is_some_and(|claim| claim.try_lock(piece as u64).is_ok_and(|is_ours| !is_ours)) && may_leave {
            return Ok(None);
        }
        let (memo, place, mut slot) = (open(), (piece * SLOT) as u64, [0; SLOT]);
        memo.iter().for_each(|memo| _ = memo.read_at(&mut slot, place));
        if let Some(known) = self.in_slot(piece, &slot) {
            return Ok(Some(known));
        }
        let (file, mut hasher, mut buffer) = (self.open()?, blake3::Hasher::new(), vec![0; BUFFER as usize]);
        let read = pieces(self.piece(piece), BUFFER).try_for_each(|range| {
            let bytes = &mut buffer[..range.clone().count()];
            file.read_exact_at(bytes, range.start).map(|()| _ = hasher.update(bytes))
        });
        self.check_unchanged(&file).and(at(&self.path, read))?;
        let digest = hasher.finalize();
        let slot = [*digest.as_bytes(), *self.tag(piece, &digest).as_bytes()];
        memo.iter().for_each(|memo| _ = memo.write_all_at(slot.as_flattened(), place));
        Ok(Some(digest))
    }

    fn open(&self) -> Result<File> {
        let file = open_regular(&self.path, File::options().read(true))?;
        self.check_unchanged(&file).map(|()| file)
    }

    fn check_unchanged(&self, file: &File) -> Result<()> {
        if describe_file(&at(&self.path, file.metadata())?).version == self.meta.version {
            return Ok(());
        }
        Err(Status::Conflict.error(format!("{} changed while it was being read", self.path.display())))
    }

    fn tag(&self, piece: usize, digest: &Digest) -> Digest {
        blake3::keyed_hash(self.key.as_bytes(), &[&digest.as_bytes()[..], &(piece as u64).to_le_bytes()].concat())
    }

    fn in_slot(&self, piece: usize, slot: &[u8; SLOT]) -> Option<Digest> {
        let (digest, tag) = slot.split_first_chunk()?;
        Some(Digest::from_bytes(*digest)).filter(|digest| self.tag(piece, digest) == *tag)
    }
}

fn open_memo(path: &Path) -> std::io::Result<File> {
    File::options().read(true).write(true).create(true).truncate(false).mode(0o600).open(path)
}

/// A write in the same tick of the file system's clock as the last would leave the version as it is.
fn await_next_tick(changed: SystemTime) {
    let is_coarse = changed.duration_since(UNIX_EPOCH).is_ok_and(|time| time.subsec_nanos() == 0);
    let tick = if is_coarse { Duration::from_secs(2) } else { Duration::from_millis(20) };
    if let Ok(age) = SystemTime::now().duration_since(changed) {
        std::thread::sleep(tick.saturating_sub(age));
    }
}
