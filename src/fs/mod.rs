//! The cloud filesystem: files, trees and models under one URL.

mod files;
mod folders;

use std::sync::Arc;

pub use self::files::Extent;
use crate::runtime::units::{MIB, TIB};
use crate::runtime::{Options, Result, Runtime, Scope, Status};
use crate::store::{Location, Scheme};
use crate::transfer::{Engine, Write};

pub struct Fs {
    pub scope: Arc<Scope>,
    pub engine: Arc<Engine>,
    pub location: Location,
    verify: bool,
    max_fetch_bytes: u64,
}

impl Fs {
    pub fn open(runtime: &Runtime, url: &str, mut options: Options) -> Result<Self> {
        let location = Location::parse(url)?;
        let scope = runtime.scope().child("fs", location.to_string(), options.limit("timeout", None)?)?;
        let engine = Engine::open(&scope, &location, &mut options)?;
        let verify = options.flag("verify", true)?;
        let max_fetch_bytes = options.size("max_fetch_bytes", 256 * MIB, 0..=TIB)?;
        options.finish()?;
        Ok(Self { scope, engine, location, verify, max_fetch_bytes })
    }

    pub fn close(&self) -> Status {
        self.scope.close()
    }

    /// People edit local files in place, which would leave a stored checksum behind to condemn the new bytes.
    fn plain_write(&self) -> Write {
        Write { checksum: self.location.scheme != Scheme::File, durable: true, ..Write::default() }
    }
}
