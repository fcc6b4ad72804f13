//! The private folder that holds the server's socket, and the slot files that pass between the two processes.

use std::fs::{File, Permissions};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::os::unix::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::time::Duration;

use rustix::fs::{FallocateFlags, fallocate};
use rustix::io::Errno;
use serde_json::{Value, json};
use tempfile::TempDir;

use super::upstream::Upstream;
use crate::error::{Error, Result, at};

pub struct Scratch(TempDir);

impl Scratch {
    pub fn new() -> Result<Self> {
        // /tmp is often in RAM, and a state can be larger than that.
        let parent = std::env::var_os("TMPDIR").filter(|it| !it.is_empty()).unwrap_or_else(|| "/var/tmp".into());
        let mut builder = tempfile::Builder::new();
        let folder = builder.prefix("ferry-llama-").permissions(Permissions::from_mode(0o700)).tempdir_in(&parent);
        let refusal =
            |error| Error::invalid(format!("set TMPDIR to another folder than {}: {error}", parent.display()));
        let scratch = Self(folder.map_err(refusal)?);
        SocketAddr::from_pathname(scratch.socket()).map_err(refusal)?;
        Ok(scratch)
    }

    pub fn folder(&self) -> PathBuf {
        self.0.path().to_owned()
    }

    pub fn socket(&self) -> PathBuf {
        self.0.path().join("s.sock")
    }
}

/// It has no name, so it goes with this process however that ends.
pub struct SlotFile {
    pub file: File,
    folder: PathBuf,
}

impl SlotFile {
    pub fn new(folder: &Path) -> Result<Self> {
        Ok(Self { file: at(folder, tempfile::tempfile_in(folder))?, folder: folder.to_owned() })
    }

    /// Taking the space at once also makes the writes several times cheaper.
    pub fn reserve(&self, bytes: u64) -> Result<()> {
        match fallocate(&self.file, FallocateFlags::empty(), 0, bytes) {
            Err(Errno::OPNOTSUPP) => Ok(()),
            result => at(&self.folder, result.map_err(Into::into)),
        }
    }

    /// Has the server `save` or `restore` a slot, through a link that lasts as long as the call.
    pub async fn transfer(&self, server: &Upstream, slot: usize, action: &str) -> Result<Value> {
        let target = format!("/proc/{}/fd/{}", std::process::id(), self.file.as_raw_fd());
        let link = tempfile::Builder::new().prefix("slot-").make_in(&self.folder, |path| symlink(&target, path));
        let link = at(&self.folder, link)?;
        let name = link.path().file_name().unwrap_or_default().to_string_lossy();
        let route = format!("/slots/{slot}?action={action}");
        // ext4 writes a file to the disk at the first close after its truncation. Better now than when it is whole.
        let close_early = async {
            while self.file.metadata().is_ok_and(|file| file.len() == 0) {
                tokio::time::sleep(Duration::from_millis(1)).await;
            }
            drop(File::open(&target));
            std::future::pending().await
        };
        tokio::select! {
            reply = server.post(&route, json!({"filename": name})) => reply,
            never = close_early => never,
        }
    }
}
