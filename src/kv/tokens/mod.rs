//! From a prompt's tokens to the keys of its chunks, as LMCache names them.

mod hash;
mod images;
mod name;

use std::sync::Arc;

use self::hash::Chain;
use self::images::Images;
use self::name::{Names, Pattern};
use crate::runtime::{Error, Options, Result};

/// The options that hold for the whole of a prompt.
struct Scheme {
    chunk_size: usize,
    max_keys: usize,
    names: Names,
    /// One for each of a chunk's keys.
    patterns: Vec<Pattern>,
}

/// The keys of each whole chunk in turn. A chunk has several when it is split by worker or by layer.
#[derive(Clone)]
pub struct Keys {
    scheme: Arc<Scheme>,
    names: Vec<Arc<str>>,
    /// It has reached the end of the last whole chunk.
    chain: Chain,
    /// The tokens after that chunk, and their images.
    tail: Vec<u32>,
    images: Images,
}

impl Keys {
    pub fn new(tokens: &[u32], mut options: Options) -> Result<Self> {
        let chunk_size = options.count("chunk_size", 256, 1..=1 << 24)?;
        let max_keys = options.count("max_keys", 1 << 20, 1..=1 << 24)?;
        let (chain, names) = (Chain::new(&mut options)?, Names::new(&mut options)?);
        let images = images::take(&mut options, 0..tokens.len())?;
        options.finish()?;
        let scheme = Arc::new(Scheme { chunk_size, max_keys, patterns: names.patterns()?, names });
        Self { scheme, names: Vec::new(), chain, tail: Vec::new(), images }.append(tokens)
    }

    /// The keys of this prompt followed by `tokens`.
    pub fn extended(&self, tokens: &[u32], mut options: Options) -> Result<Self> {
        let start = self.tokens(self.names.len()) + self.tail.len();
        let images = images::take(&mut options, start..start + tokens.len())?;
        options.finish().map_err(|error| error.context("an extension takes only the option image"))?;
        let mut keys = self.clone();
        keys.images.extend(images);
        keys.append(tokens)
    }

    fn append(mut self, tokens: &[u32]) -> Result<Self> {
        let Scheme { chunk_size, max_keys, names, patterns } = &*self.scheme;
        let (mut start, unhashed) = (self.tokens(self.names.len()), [&self.tail, tokens].concat());
        let chunks = unhashed.chunks_exact(*chunk_size);
        let count = (start / chunk_size + chunks.len()).saturating_mul(patterns.len());
        if count > *max_keys {
            return Err(Error::invalid(format!("that makes {count} keys, above the limit of {max_keys} (max_keys)")));
        }
        self.tail = chunks.remainder().to_vec();
        for chunk in chunks {
            for (position, digest) in self.images.extract_if(..start + chunk_size, |_, _| true) {
                self.chain.add_image(position, &digest);
            }
            let hash = names.spell(self.chain.add_chunk(chunk));
            self.names.extend(patterns.iter().map(|pattern| pattern.around(&hash).into()));
            start += chunk_size;
        }
        Ok(self)
    }

    /// A NUL follows each.
    pub fn iter(&self) -> impl Iterator<Item = &str> {
        self.names.iter().map(|name| &name[..name.len() - 1])
    }

    /// The tokens in the chunks whose keys are all among the first `count`.
    pub fn tokens(&self, count: usize) -> usize {
        count.min(self.names.len()) / self.scheme.patterns.len() * self.scheme.chunk_size
    }
}

/// Refuses an option that was given but would change nothing, since its user expects keys that they would not get.
fn only_if(applies: bool, given: bool, name: &str, what: &str) -> Result<()> {
    if given && !applies { Err(Error::option(name, format!("applies only to {what}"))) } else { Ok(()) }
}
