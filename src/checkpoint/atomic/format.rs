//! The names and documents of an atomic checkpoint. docs/formats.md describes them.

use std::collections::BTreeMap;
use std::fmt;
use std::ops::RangeInclusive;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::checkpoint::corrupt;
use crate::checkpoint::plan::Blocks;
use crate::checkpoint::tensors::catalog::ExpectedShard;
use crate::checkpoint::tensors::header::Metadata;
use crate::checkpoint::tensors::{Slice, deserialize_shape};
use crate::disk::check_relative;
use crate::runtime::units::{KIB, MIB};
use crate::runtime::{Error, Result, Status};

const FORMAT: &str = "ferry-checkpoint";
const VERSION: u64 = 1;

pub const MANIFEST: &str = "ferry-checkpoint.json";
/// In a generation's folder: its manifest, put there by the commit that replaces it.
pub const ARCHIVE: &str = "committed.json";
pub const GENERATION_PREFIX: &str = "gen-";
/// In a shard's metadata: a JSON object that has a `Cut` for each tensor that is a slice of a larger one.
pub const CUTS: &str = "ferry.slices";
pub const BLOCK_SIZES: RangeInclusive<u64> = 4 * KIB..=4 * MIB;

pub fn receipt_name(rank: u32) -> String {
    format!("rank-{rank:05}.json")
}

/// One attempt to save. It can replace only the checkpoint whose `sequence` is one less.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Generation {
    pub sequence: u64,
    random: u64,
}

impl Generation {
    pub fn after(sequence: u64) -> Self {
        Self { sequence: sequence + 1, random: fastrand::u64(..) }
    }

    pub fn parse(text: &str) -> Result<Self> {
        let parse = || {
            let (sequence, random) = text.strip_prefix(GENERATION_PREFIX)?.split_once('-')?;
            let parsed = Self { sequence: sequence.parse().ok()?, random: u64::from_str_radix(random, 16).ok()? };
            ((1..1 << 63).contains(&parsed.sequence) && parsed.to_string() == text).then_some(parsed)
        };
        parse().ok_or_else(|| Error::invalid(format!("'{text:.80}' is not a generation from ferry_checkpoint_begin")))
    }
}

impl fmt::Display for Generation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{GENERATION_PREFIX}{:08}-{:016x}", self.sequence, self.random)
    }
}

impl TryFrom<String> for Generation {
    type Error = Error;

    fn try_from(text: String) -> Result<Self> {
        Self::parse(&text)
    }
}

impl From<Generation> for String {
    fn from(generation: Generation) -> Self {
        generation.to_string()
    }
}

#[derive(Serialize, Deserialize)]
pub struct Cut {
    /// Of the whole tensor.
    #[serde(deserialize_with = "deserialize_shape")]
    pub shape: Vec<u64>,
    #[serde(flatten)]
    pub slice: Slice,
}

pub type Cuts = BTreeMap<String, Cut>;

#[derive(Serialize, Deserialize)]
pub struct ShardEntry {
    /// Relative to the generation's folder.
    pub path: String,
    pub size: u64,
    pub header_size: u64,
    pub header_crc32c: String,
    pub block_size: u64,
    pub block_crc32c: String,
}

impl ShardEntry {
    pub fn expected(&self) -> Result<ExpectedShard> {
        let fault = |what: &str| corrupt(format!("the entry of shard '{:.200}' has {what}", self.path));
        check_relative(&self.path).map_err(|_| fault("a path that is not inside its generation"))?;
        if !BLOCK_SIZES.contains(&self.block_size) {
            return Err(fault("a block size that is out of range"));
        }
        let crcs = |text, count| from_hex(text, count).ok_or_else(|| fault("missing or malformed checksums"));
        let blocks = Blocks {
            size: self.block_size,
            file_size: self.size,
            crcs: crcs(&self.block_crc32c, self.size.div_ceil(self.block_size))?,
        };
        Ok(ExpectedShard {
            header_size: self.header_size,
            header_crc: crcs(&self.header_crc32c, 1)?[0],
            blocks: Arc::new(blocks),
        })
    }
}

pub fn to_hex(crcs: &[u32]) -> String {
    crcs.iter().map(|crc| format!("{crc:08x}")).collect()
}

fn from_hex(text: &str, count: u64) -> Option<Vec<u32>> {
    let crc = |digits: &[u8]| digits.iter().try_fold(0, |crc, digit| Some(crc << 4 | char::from(*digit).to_digit(16)?));
    (text.len() as u64 == count * 8).then(|| text.as_bytes().chunks(8).map(crc).collect())?
}

/// The manifest of a whole checkpoint. A rank's receipt has the same form, with only that rank's shards.
#[derive(Serialize, Deserialize)]
pub struct Manifest {
    #[serde(flatten)]
    label: Label,
    pub generation: Generation,
    pub world_size: u32,
    pub metadata: Metadata,
    pub shards: Vec<ShardEntry>,
}

#[derive(Serialize, Deserialize)]
struct Label {
    format: String,
    version: u64,
}

impl Manifest {
    pub fn new(generation: Generation, world_size: u32, metadata: Metadata, shards: Vec<ShardEntry>) -> Self {
        Self { label: Label { format: FORMAT.to_owned(), version: VERSION }, generation, world_size, metadata, shards }
    }

    pub fn parse(bytes: &[u8]) -> Result<Self> {
        let malformed = |error: serde_json::Error| corrupt(format!("it is malformed: {:.400}", error.to_string()));
        match serde_json::from_slice(bytes).map_err(malformed)? {
            Label { format, .. } if format != FORMAT => {
                Err(corrupt(format!("its format is '{format:.80}', not {FORMAT}")))
            }
            Label { version, .. } if version != VERSION => {
                Err(Status::Unsupported
                    .error(format!("its format has version {version}, and this Ferry knows {VERSION}")))
            }
            _ => serde_json::from_slice(bytes).map_err(malformed),
        }
    }

    pub fn encode(&self) -> Vec<u8> {
        serde_json::to_vec(self).expect("its maps have text keys")
    }
}
