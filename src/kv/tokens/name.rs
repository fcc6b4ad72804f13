//! LMCache's object names: what goes before and after a chunk's hash.

use std::fmt::Write;
use std::ops::Range;

use percent_encoding::{AsciiSet, CONTROLS, utf8_percent_encode};

use super::hash::Hash;
use super::only_if;
use crate::runtime::units::parse_count;
use crate::runtime::{Error, Options, Result};
use crate::store::MAX_KEY_BYTES;

const MAX_WORLD_SIZE: usize = 1024;
const MAX_LAYERS: usize = 1024;
const MAX_SALT_CHARS: usize = 128;
const MAX_HASH_DIGITS: usize = 64;
const ESCAPED_IN_MODELS: &AsciiSet = &CONTROLS.add(b'%').add(b'/').add(b'\\').add(b'@');

#[derive(Clone, Copy, PartialEq)]
enum Format {
    L2 { has_group: bool, keeps_slashes: bool },
    Connector,
    Hash,
}

const FORMATS: [(&str, Format); 5] = [
    ("l2", Format::L2 { has_group: true, keeps_slashes: true }),
    ("l2_0.4.7", Format::L2 { has_group: true, keeps_slashes: false }),
    ("l2_0.4.5", Format::L2 { has_group: false, keeps_slashes: false }),
    ("connector", Format::Connector),
    ("hash", Format::Hash),
];

/// LMCache's name for each type, and PyTorch's.
const DTYPES: [(&str, &str); 14] = [
    ("half", "float16"),
    ("bfloat16", "bfloat16"),
    ("float", "float32"),
    ("double", "float64"),
    ("int8", "int8"),
    ("uint8", "uint8"),
    ("int16", "int16"),
    ("int32", "int32"),
    ("int64", "int64"),
    ("bool", "bool"),
    ("fp8_e4m3fn", "float8_e4m3fn"),
    ("fp8_e4m3fnuz", "float8_e4m3fnuz"),
    ("fp8_e5m2", "float8_e5m2"),
    ("fp8_e5m2fnuz", "float8_e5m2fnuz"),
];

/// A key with a gap for the hash.
pub struct Pattern {
    before: String,
    after: String,
}

impl Pattern {
    /// The key, and a NUL.
    pub fn around(&self, hash: &str) -> String {
        [&self.before, hash, &self.after, "\0"].concat()
    }
}

pub struct Names {
    format: Format,
    model: String,
    world_size: usize,
    /// `None` if no `worker_id` was given.
    workers: Option<Range<usize>>,
    dtype: Option<&'static str>,
    layers: usize,
    tags: Vec<String>,
    group: usize,
    salt: String,
    requires_salt: bool,
}

impl Names {
    pub fn new(options: &mut Options) -> Result<Self> {
        let world_size = options.count("world_size", 1, 1..=MAX_WORLD_SIZE)?;
        let worker = |text: &str| match text {
            "all" => Some(Some(0..world_size)),
            _ => parse_count(text).map(|id| id as usize).filter(|id| *id < world_size).map(|id| Some(id..id + 1)),
        };
        let dtype = |text: &str| {
            let text = text.strip_prefix("torch.").unwrap_or(text);
            DTYPES.iter().find(|(name, alias)| text == *name || text == *alias).map(|(name, _)| Some(*name))
        };
        let dtypes = format!("one of {}", DTYPES.map(|(name, _)| name).join(", "));
        let (model, escapes) = (options.text("model").unwrap_or_default(), options.flag("escape_model", false)?);
        Ok(Self {
            format: options.choice("format", &FORMATS)?,
            model: if escapes { utf8_percent_encode(&model, ESCAPED_IN_MODELS).to_string() } else { model },
            world_size,
            workers: options.typed("worker_id", None, &"none", "a whole number below world_size, or all", worker)?,
            dtype: options.typed("dtype", None, &"none", &dtypes, dtype)?,
            layers: options.count("layers", 0, 0..=MAX_LAYERS)?,
            tags: options.list("tag"),
            group: options.count("group", 0, 0..=u32::MAX as usize)?,
            salt: options.text("salt").unwrap_or_default(),
            requires_salt: options.flag("require_salt", false)?,
        })
    }

    /// One pattern for each of a chunk's keys: by worker, and within that by layer.
    pub fn patterns(&self) -> Result<Vec<Pattern>> {
        self.check_options_apply()?;
        match self.format {
            Format::Hash => Ok(vec![pattern(String::new(), String::new())?]),
            _ if self.model.is_empty() => {
                Err(Error::option("model", "is required: it keeps one model's chunks from another's"))
            }
            _ if self.requires_salt && self.salt.is_empty() => {
                Err(Error::option("salt", "is missing or empty, and require_salt is set"))
            }
            _ if self.world_size > 1 && self.workers.is_none() => Err(Error::option(
                "worker_id",
                "is required with a world_size above 1: it keeps one rank's chunks from another's",
            )),
            Format::Connector => self.connector(),
            Format::L2 { has_group, keeps_slashes } => self.l2(has_group, keeps_slashes),
        }
    }

    /// The connector prints an integer as Python's `x` format does, and the L2 adapters print bytes.
    pub fn spell(&self, hash: Hash) -> String {
        match hash {
            Hash::Digest(bytes) => bytes.iter().fold(String::with_capacity(MAX_HASH_DIGITS), |mut hex, byte| {
                let _ = write!(hex, "{byte:02x}");
                hex
            }),
            Hash::Integer(number) if matches!(self.format, Format::L2 { .. }) => format!("{:016x}", number as u64),
            Hash::Integer(number) => format!("{}{:x}", if number < 0 { "-" } else { "" }, number.unsigned_abs()),
        }
    }

    fn workers(&self) -> Range<usize> {
        self.workers.clone().unwrap_or(0..1)
    }

    fn check_options_apply(&self) -> Result<()> {
        let (is_named, is_connector) = (self.format != Format::Hash, self.format == Format::Connector);
        let has_group = matches!(self.format, Format::L2 { has_group: true, .. });
        only_if(is_named, !self.model.is_empty(), "model", "formats other than hash")?;
        only_if(is_named, self.world_size != 1, "world_size", "formats other than hash")?;
        only_if(is_connector, self.dtype.is_some(), "dtype", "format=connector")?;
        only_if(is_connector, self.layers != 0, "layers", "format=connector")?;
        only_if(is_connector, !self.tags.is_empty(), "tag", "format=connector")?;
        only_if(has_group, self.group != 0, "group", "format=l2 and format=l2_0.4.7")?;
        only_if(is_named && !is_connector, self.requires_salt, "require_salt", "the l2 formats")?;
        only_if(is_named && !is_connector, !self.salt.is_empty(), "salt", "the l2 formats")
    }

    /// `model@world_size@worker_id@hash@dtype[@layer][@name%value]...`
    fn connector(&self) -> Result<Vec<Pattern>> {
        let dtype = self.dtype.ok_or_else(|| Error::option("dtype", "is required with format=connector"))?;
        let tag = |tag: &String| {
            let pair = tag.split_once('=').ok_or_else(|| Error::option("tag", "must be like tag=name=value"));
            pair.map(|(name, value)| format!("@{name}%{value}").replace('/', "_"))
        };
        let (model, tags) = (self.model.replace('/', "_"), self.tags.iter().map(tag).collect::<Result<String>>()?);
        let layers = match self.layers {
            0 => vec![String::new()],
            count => (0..count).map(|layer| format!("@{layer}")).collect(),
        };
        let pairs = self.workers().flat_map(|worker| layers.iter().map(move |layer| (worker, layer)));
        pairs
            .map(|(worker, layer)| {
                pattern(format!("{model}@{}@{worker}@", self.world_size), format!("@{dtype}{layer}{tags}"))
            })
            .collect()
    }

    /// `model@rank[@group]@hash[@salt]`
    fn l2(&self, has_group: bool, keeps_slashes: bool) -> Result<Vec<Pattern>> {
        if self.model.contains('@') {
            return Err(Error::option(
                "model",
                "holds '@', which separates the fields of an l2 name; set escape_model",
            ));
        }
        if self.salt.contains(['@', '/', '\\']) || self.salt.chars().count() > MAX_SALT_CHARS {
            return Err(Error::option(
                "salt",
                format!("must have at most {MAX_SALT_CHARS} characters, and none of '@', '/' and '\\'"),
            ));
        }
        let model = if keeps_slashes { self.model.clone() } else { self.model.replace('/', "_") };
        let group = if has_group { format!("{:x}@", self.group) } else { String::new() };
        let salt = if self.salt.is_empty() { String::new() } else { format!("@{}", self.salt) };
        let name = |worker| {
            // LMCache's server gives the global size and rank for the local ones too.
            let half = self.world_size << 8 | worker;
            pattern(format!("{model}@{:08x}@{group}", half << 16 | half), salt.clone())
        };
        self.workers().map(name).collect()
    }
}

fn pattern(before: String, after: String) -> Result<Pattern> {
    match before.len() + MAX_HASH_DIGITS + after.len() {
        len if len > MAX_KEY_BYTES => {
            Err(Error::invalid(format!("a key could have {len} bytes, above the limit of {MAX_KEY_BYTES}")))
        }
        _ => Ok(Pattern { before, after }),
    }
}
