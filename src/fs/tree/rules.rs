//! Which files of a tree to copy, and how.

use std::ops::Deref;

use super::Patterns;
use crate::runtime::{Error, Options, Result};

#[derive(Clone, Default)]
pub struct Rules {
    patterns: Patterns,
    /// Remove from the destination the selected files that the source does not have.
    pub prune: bool,
    pub durable: bool,
    pub dry_run: bool,
}

impl Rules {
    pub fn new(mut options: Options) -> Result<Self> {
        let (prune, dry_run) = (options.flag("prune", false)?, options.flag("dry_run", false)?);
        let rules = Self { prune, dry_run, durable: options.flag("durable", true)?, ..Self::filters(&mut options)? };
        options.finish().map(|()| rules)
    }

    /// Takes only the options `include` and `exclude`.
    pub fn filters(options: &mut Options) -> Result<Self> {
        let patterns = Patterns::new(&options.list("include"), &options.list("exclude"));
        Ok(Self { patterns: patterns.map_err(|(name, fault)| Error::option(name, fault))?, ..Self::default() })
    }

    pub fn everything(durable: bool) -> Self {
        Self { durable, ..Self::default() }
    }
}

impl Deref for Rules {
    type Target = Patterns;

    fn deref(&self) -> &Patterns {
        &self.patterns
    }
}
