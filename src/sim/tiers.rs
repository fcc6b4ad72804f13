//! The tiers in front of a run's KV store. The caches are real ones, in folders of their own.

use std::cell::Cell;
use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use super::store::PART_SIZE;

/// The bucket of the tier that is an object store.
pub const TIER_BUCKET: &str = "tier";

pub struct Tiers {
    /// Each with its name, the faster first.
    caches: Vec<(&'static str, PathBuf)>,
    /// Of each cache.
    pub pages: usize,
    /// The place of the remote tier.
    remote: Cell<Option<u64>>,
    pub is_behind: bool,
    /// Two handles share the caches, as two processes would.
    pub is_shared: bool,
}

fn caches(unique: &str, [has_ram, has_disk]: [bool; 2]) -> Vec<(&'static str, PathBuf)> {
    let name = format!("ferry-sim-{}-{unique}", std::process::id());
    // The temporary folder may be in RAM too.
    let disk = std::env::current_exe().unwrap().with_file_name(&name);
    [has_ram.then(|| ("ram", Path::new("/dev/shm").join(&name))), has_disk.then_some(("disk", disk))]
        .into_iter()
        .flatten()
        .collect()
}

impl Tiers {
    /// So small that they evict all the time.
    pub fn random(unique: &str) -> Self {
        let (caches, has_remote) =
            (caches(unique, [fastrand::u8(..3) > 0, fastrand::u8(..4) == 0]), fastrand::u8(..3) == 0);
        let is_behind = (!caches.is_empty() || has_remote) && fastrand::u8(..3) == 0;
        Self {
            pages: fastrand::usize(1..16),
            remote: has_remote.then_some(0).into(),
            is_behind,
            // Only the handle knows which keys it could not replace in a remote tier.
            is_shared: !caches.is_empty() && !has_remote && fastrand::bool(),
            caches,
        }
    }

    /// At least one cache, with room for a prompt.
    pub fn roomy(unique: &str) -> Self {
        let caches =
            caches(unique, fastrand::choice([[true, false], [false, true], [true, true], [true, true]]).unwrap());
        let (remote, is_behind) = (fastrand::bool().then_some(0).into(), fastrand::u8(..4) == 0);
        Self { caches, pages: 32, remote, is_behind, is_shared: true }
    }

    pub fn nearest(&self) -> &str {
        self.caches[0].0
    }

    /// For a new handle, which does not know which keys the last one could not replace there.
    pub fn move_remote(&self) {
        self.remote.set(self.remote.get().map(|_| fastrand::u64(..)));
    }

    /// Each tier's name, URL and options.
    fn all(&self) -> Vec<(&str, String, String)> {
        let cache = |(name, folder): &(_, PathBuf)| {
            (*name, format!("cache://{}", folder.display()), format!("max_bytes={}KiB", 16 * self.pages))
        };
        let remote = |place| {
            let options = format!("part_size={PART_SIZE} max_attempts=2 retry_delay=1ms timeout=300ms");
            ("far", format!("mem://{TIER_BUCKET}/{place}"), options)
        };
        self.caches.iter().map(cache).chain(self.remote.get().map(remote)).collect()
    }

    /// Each tier's URL and options, to open it alone.
    pub fn places(&self) -> Vec<(String, String)> {
        self.all().into_iter().map(|(_, url, options)| (url, options)).collect()
    }

    /// With the tiers in any order, as a file of options may have them.
    pub fn options(&self) -> String {
        let (mut options, mut tiers) = (String::new(), self.all());
        fastrand::shuffle(&mut tiers);
        for (name, url, own) in tiers {
            options += &format!(" tier.{name}={url}");
            options.extend(own.split(' ').map(|option| format!(" tier.{name}.{option}")));
        }
        if self.is_behind {
            options += &format!(" write=behind max_backlog={}KiB", 16 * fastrand::usize(..12));
        }
        if self.is_shared {
            options += " size_cache_entries=0";
        }
        options
    }

    /// Overwrites some words that are in use, in an index or in a chunk, or removes a cache.
    pub fn damage(&self) {
        // A put that another handle's has replaced is lost with that one, which only the other's flush reports.
        let can_be_judged = !(self.is_shared && self.is_behind);
        let Some((_, folder)) = fastrand::choice(&self.caches).filter(|_| can_be_judged) else { return };
        let open = |name| File::options().write(true).open(folder.join(name));
        let (Ok(arena), Ok(index)) = (open("ferry-cache"), open("ferry-index")) else { return };
        if fastrand::u8(..5) == 0 {
            return fs::remove_dir_all(folder).unwrap();
        }
        let regions = crate::chunks::cache_regions(self.pages as u64).into_iter().map(|start| (&index, start));
        let starts: Vec<_> = regions.chain([(&arena, 0), (&arena, 16 << 10)]).collect();
        for _ in 0..fastrand::usize(1..8) {
            let (file, start) = starts[fastrand::usize(..starts.len())];
            let offset = start + 8 * fastrand::u64(..[4, 40][fastrand::usize(..2)]);
            let value = [0, fastrand::u64(..16), fastrand::u64(..16) << 32, fastrand::u64(..)][fastrand::usize(..4)];
            file.write_all_at(&value.to_le_bytes(), offset).unwrap();
        }
    }
}

impl Drop for Tiers {
    fn drop(&mut self) {
        self.caches.iter().for_each(|(_, folder)| _ = fs::remove_dir_all(folder));
    }
}
