//! The cloud filesystem: files, trees and models under one URL.

use std::sync::Arc;

use crate::runtime::{Options, Result, Runtime, Scope, Status};
use crate::store::Location;
use crate::transfer::Engine;

pub struct Fs {
    pub scope: Arc<Scope>,
    pub engine: Arc<Engine>,
    pub location: Location,
}

impl Fs {
    pub fn open(runtime: &Runtime, url: &str, mut options: Options) -> Result<Self> {
        let location = Location::parse(url)?;
        let scope = runtime.scope().child("fs", location.to_string(), options.limit("timeout", None)?)?;
        let engine = Engine::open(&scope, &location, &mut options)?;
        options.finish()?;
        Ok(Self { scope, engine, location })
    }

    pub fn close(&self) -> Status {
        self.scope.close()
    }
}
