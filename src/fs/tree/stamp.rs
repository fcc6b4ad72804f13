//! Knowing which object a local file came from.

use std::fs::Metadata;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use crate::store::Meta;

const NANOS: u32 = 1_000_000_000;

/// The modification time of a downloaded file: the object's own second, and a digest of its version as the fraction.
/// It lands with the file, follows it through links and renames, and is lost if anyone edits it.
pub fn stamp(meta: &Meta) -> SystemTime {
    let identity = meta.revision();
    let [a, b, c, d, ..] = *blake3::hash(identity.trim_start_matches('@').as_bytes()).as_bytes();
    UNIX_EPOCH + Duration::new(meta.modified_ms.max(0) as u64 / 1000, u32::from_le_bytes([a, b, c, d]) % NANOS)
}

/// True if the file is a whole copy of this version of the object.
pub fn is_current(path: &Path, meta: &Meta) -> bool {
    let Some(file) = path.symlink_metadata().ok().filter(|file| file.is_file() && file.len() == meta.size) else {
        return false;
    };
    // Ferry stamped without the ctime before 1.2. Such a copy holds if the source has not changed since it was made.
    let is_later = || meta.changed.zip(file.created().ok()).is_some_and(|(changed, made)| changed <= made);
    has_stamp(&file, meta) || (is_later() && has_stamp(&file, &Meta { changed: None, ..meta.clone() }))
}

fn has_stamp(file: &Metadata, meta: &Meta) -> bool {
    let expected = stamp(meta).duration_since(UNIX_EPOCH).unwrap_or_default();
    let (nanos, digest) = (file.mtime_nsec() as u32, expected.subsec_nanos());
    // Some file systems and archives keep a coarser time. Then the second must agree too.
    let is_rounded = [100, 1000, 1_000_000, NANOS].iter().any(|tick| nanos == digest - digest % tick);
    nanos == digest || (is_rounded && file.mtime() as u64 == expected.as_secs())
}
