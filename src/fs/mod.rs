//! The cloud filesystem: files, trees and models under one URL.

pub mod cache;
mod files;
mod folders;
pub mod model;
mod tree;

use std::sync::Arc;
use std::sync::atomic::AtomicBool;

pub use self::files::Extent;
pub use self::tree::Patterns;
use crate::runtime::metrics::Counter;
use crate::runtime::units::{MIB, TIB};
use crate::runtime::{Options, Result, Runtime, Scope, Status};
use crate::store::Location;
use crate::transfer::{Engine, Write};

pub struct Fs {
    pub scope: Arc<Scope>,
    pub engine: Arc<Engine>,
    pub location: Location,
    pub verify: bool,
    max_fetch_bytes: u64,
    pub max_files: usize,
    /// The store has taken a conditional write.
    pub takes_conditions: AtomicBool,
    locks: bool,
    lock_waits: Counter,
    held_snapshots: model::HeldSnapshots,
}

impl Fs {
    pub fn open(runtime: &Runtime, url: &str, mut options: Options) -> Result<Self> {
        let location = Location::parse_url_or_path(url, &[])?;
        let scope = runtime.scope().labelled(&mut options)?.child(
            "fs",
            location.to_string(),
            options.time_limit("timeout", None)?,
        )?;
        let engine = Engine::open(&scope, &location, &mut options)?;
        let verify = options.flag("verify", true)?;
        let max_fetch_bytes = options.size("max_fetch_bytes", 256 * MIB, 0..=TIB)?;
        let max_files = options.count("max_files", 1_000_000, 1..=1 << 32)?;
        let locks = options.flag("lock", true)?;
        options.finish()?;
        let help = "Downloads that had to wait for another one's lock.";
        let lock_waits = scope.runtime().metrics.counter("ferry_fs_lock_waits_total", help, &[]);
        let (takes_conditions, held_snapshots) = Default::default();
        Ok(Self {
            scope,
            engine,
            location,
            verify,
            max_fetch_bytes,
            max_files,
            takes_conditions,
            locks,
            lock_waits,
            held_snapshots,
        })
    }

    pub fn close(&self) -> Status {
        self.scope.close()
    }

    /// People edit local files in place, which would leave a stored checksum behind to condemn the new bytes.
    pub fn plain_write(&self) -> Write {
        Write { checksum: self.engine.capabilities().local_root.is_none(), durable: true, ..Write::default() }
    }
}
