//! From a prompt's tokens to the keys of its chunks, as LMCache names them.

mod hash;
mod name;

use self::hash::Chain;
use self::name::Names;
use crate::runtime::{Error, Options, Result};

/// The keys of each whole chunk in turn. A chunk has several when it is split by worker or by layer.
pub struct Keys {
    names: Vec<String>,
    chunk_size: usize,
    per_chunk: usize,
}

impl Keys {
    pub fn new(tokens: &[u32], mut options: Options) -> Result<Self> {
        let chunk_size = options.count("chunk_size", 256, 1..=1 << 24)?;
        let max_keys = options.count("max_keys", 1 << 20, 1..=1 << 24)?;
        let (chain, names) = (Chain::new(&mut options)?, Names::new(&mut options)?);
        options.finish()?;
        let patterns = names.patterns()?;

        let count = (tokens.len() / chunk_size).saturating_mul(patterns.len());
        if count > max_keys {
            return Err(Error::invalid(format!("that makes {count} keys, above the limit of {max_keys} (max_keys)")));
        }
        let mut keys = Vec::with_capacity(count);
        for hash in chain.hashes(tokens, chunk_size) {
            let hash = names.spell(hash);
            keys.extend(patterns.iter().map(|pattern| pattern.around(&hash)));
        }
        Ok(Self { names: keys, chunk_size, per_chunk: patterns.len() })
    }

    /// A NUL follows each.
    pub fn iter(&self) -> impl Iterator<Item = &str> {
        self.names.iter().map(|name| &name[..name.len() - 1])
    }

    /// The tokens in the chunks whose keys are all among the first `count`.
    pub fn tokens(&self, count: usize) -> usize {
        count.min(self.names.len()) / self.per_chunk * self.chunk_size
    }
}

/// Refuses an option that was given but would change nothing, since its user expects keys that they would not get.
fn only_if(applies: bool, given: bool, name: &str, what: &str) -> Result<()> {
    if given && !applies { Err(Error::invalid(format!("option {name} applies only to {what}"))) } else { Ok(()) }
}
