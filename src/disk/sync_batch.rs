//! Makes many small files durable with one sync of their file system, which costs far less than one for each.

use std::fs::{self, File};
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

use parking_lot::Mutex;

use super::{TempFile, synced, write_error};
use crate::runtime::{Result, threads};

const FILES_IN_A_BATCH: usize = 2048;

/// Finished files that wait for their names. Its methods block. Dropping it removes them.
#[derive(Default)]
pub struct SyncBatch(Mutex<Waiting>);

#[derive(Default)]
struct Waiting {
    /// The temporary name and the target of each.
    names: Vec<(PathBuf, PathBuf)>,
    /// A file on each of their devices.
    devices: Vec<(u64, File)>,
}

impl SyncBatch {
    pub fn add(&self, temp: TempFile) -> Result<()> {
        let (device, mut waiting) = (temp.file().metadata()?.dev(), self.0.lock());
        if waiting.devices.iter().all(|(known, _)| *known != device) {
            waiting.devices.push((device, temp.file().try_clone()?));
        }
        waiting.names.push(temp.into_names());
        let is_full = waiting.names.len() >= FILES_IN_A_BATCH;
        drop(waiting);
        if is_full { self.publish() } else { Ok(()) }
    }

    pub fn publish(&self) -> Result<()> {
        let mut waiting = std::mem::take(&mut *self.0.lock());
        waiting.devices.iter().try_for_each(|(_, file)| synced(rustix::fs::syncfs(file).map_err(Into::into)))?;
        while let Some((temporary, target)) = waiting.names.last() {
            fs::rename(temporary, target).map_err(|error| write_error(error).context(target.display()))?;
            waiting.names.pop();
        }
        Ok(())
    }
}

impl Drop for Waiting {
    fn drop(&mut self) {
        if !self.names.is_empty() {
            threads::may_block(|| self.names.iter().for_each(|(temporary, _)| _ = fs::remove_file(temporary)));
        }
    }
}
