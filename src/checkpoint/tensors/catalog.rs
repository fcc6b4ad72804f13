//! Which tensors a set of shards holds, and where their bytes are.

use std::collections::BTreeMap;
use std::ffi::CString;
use std::sync::Arc;

use super::checksum::FileChecksum;
use super::header::{self, Header, Metadata};
use super::{Slice, TensorSpec};
use crate::checkpoint::plan::Blocks;
use crate::checkpoint::{corrupt, fetch};
use crate::disk::Disk;
use crate::memory::Crc;
use crate::runtime::units::KIB;
use crate::runtime::{Error, Job, Result, Shared, in_parallel};
use crate::store::Meta;
use crate::transfer::{Engine, Object};

/// Holds the header of nearly every real file, so that one request is enough.
const FIRST_READ: u64 = 128 * KIB;

/// What a manifest says of a shard.
pub struct ExpectedShard {
    pub header_size: u64,
    pub header_crc: u32,
    pub blocks: Arc<Blocks>,
}

pub struct Shard {
    pub path: String,
    pub meta: Meta,
    pub blocks: Option<Arc<Blocks>>,
    /// For a file without `blocks` that has a checksum of its own.
    pub checksum: Option<FileChecksum>,
}

/// A tensor, or a slice of it, in a shard.
pub struct StoredSlice {
    pub shard: usize,
    pub offset: u64,
    pub slice: Option<Slice>,
}

pub struct Tensor {
    pub name: CString,
    pub dtype_name: CString,
    pub form: TensorSpec,
    /// Together they hold each element once.
    pub stored: Vec<StoredSlice>,
}

pub struct Catalog {
    pub shards: Vec<Shard>,
    /// Sorted by name.
    pub tensors: Vec<Tensor>,
    pub metadata: Metadata,
}

/// Reads the headers in parallel, and returns them in order.
pub async fn read_headers(
    engine: &Arc<Engine>,
    files: Vec<(String, Option<ExpectedShard>)>,
    limit: u64,
    job: &Job,
) -> Result<(Vec<Shard>, Vec<Header>)> {
    let work = files.into_iter().enumerate().map(|(index, (path, expected))| {
        let (object, priority) = (engine.object(&path, job.priority()), job.priority());
        let runtime = job.guard().scope().runtime().clone();
        async move {
            let object = object?;
            let (meta, header, crc) = read_header(&object, expected.as_ref(), limit, &runtime, priority).await?;
            let checksum = FileChecksum::of(object.url().to_string(), &meta, crc).filter(|_| expected.is_none());
            Ok((index, (Shard { path, meta, blocks: expected.map(|expected| expected.blocks), checksum }, header)))
        }
    });
    let mut read = BTreeMap::new();
    in_parallel(engine.window(), work, |(index, shard)| _ = read.insert(index, shard)).await?;
    Ok(read.into_values().unzip())
}

async fn read_header(
    object: &Object,
    expected: Option<&ExpectedShard>,
    limit: u64,
    runtime: &Shared,
    priority: u32,
) -> Result<(Meta, Header, Crc)> {
    let named = |error: Error| error.context(object.url());
    let first_read = expected.map_or(FIRST_READ, |expected| expected.header_size.clamp(8, FIRST_READ));
    let (mut bytes, meta) = fetch::range(object, 0..first_read, None).await?;
    if let Some(size) = expected.map(|expected| expected.blocks.file_size).filter(|size| *size != meta.size) {
        return Err(named(corrupt(format!("it has {} bytes, but {size} were saved", meta.size))));
    }
    let (size, file_size) = (header::size(&bytes, meta.size, limit).map_err(named)?, meta.size);
    let mut permit = None;
    if size > bytes.len() as u64 {
        permit = Some(runtime.memory.acquire(priority, size).await);
        bytes = fetch::range(object, 0..size, Some(&meta)).await?.0;
    }
    bytes.truncate(size as usize);
    let expected_crc = expected.map(|expected| expected.header_crc);
    // It is no file call, but takes too long for an I/O thread.
    let disk = Disk::of(runtime, "")?;
    let parse = disk.run(move || {
        let (_held, crc) = (permit, Crc::of_bytes(&bytes));
        if expected_crc.is_some_and(|expected| expected != crc.value) {
            return Err(corrupt("its header fails its checksum"));
        }
        Ok((header::parse(&bytes, file_size)?, crc))
    });
    let (header, crc) = parse.await.map_err(named)?;
    Ok((meta, header, crc))
}

impl Catalog {
    /// `entries` gives each stored tensor or slice with its name and the form of the whole.
    pub fn new(
        shards: Vec<Shard>,
        metadata: Metadata,
        entries: Vec<(String, TensorSpec, StoredSlice)>,
    ) -> Result<Self> {
        let mut by_name = BTreeMap::<String, (TensorSpec, Vec<StoredSlice>)>::new();
        for (name, form, stored) in entries {
            let (known, all) = by_name.entry(name.clone()).or_insert_with(|| (form.clone(), Vec::new()));
            if *known != form {
                let [first, second] = [&all[0], &stored].map(|stored| &shards[stored.shard].path);
                return Err(corrupt(format!(
                    "tensor '{name:.200}' has one dtype or shape in {first} and another in {second}"
                )));
            }
            all.push(stored);
        }
        let tensor = |(name, (form, mut stored)): (String, (TensorSpec, Vec<StoredSlice>))| {
            check_tiling(&form, &mut stored, &shards)
                .map_err(|fault| corrupt(format!("tensor '{name:.200}' {fault}")))?;
            let [name, dtype_name] =
                [name, form.dtype().to_string()].map(|text| CString::new(text).unwrap_or_default());
            Ok(Tensor { name, dtype_name, form, stored })
        };
        let tensors = by_name.into_iter().map(tensor).collect::<Result<_>>()?;
        Ok(Self { shards, tensors, metadata })
    }
}

/// Those of a tensor's stored slices, which are sorted, that `wanted` may need.
pub fn overlapping(stored: &[StoredSlice], wanted: Option<Slice>) -> &[StoredSlice] {
    let Some(wanted) = wanted.filter(|wanted| stored[0].slice.is_some_and(|slice| slice.dim == wanted.dim)) else {
        return stored;
    };
    let rest = &stored[stored.partition_point(|stored| stored.slice.is_some_and(|slice| slice.stop <= wanted.start))..];
    &rest[..rest.partition_point(|stored| stored.slice.is_some_and(|slice| slice.start < wanted.stop))]
}

fn check_tiling(form: &TensorSpec, stored: &mut [StoredSlice], shards: &[Shard]) -> Result<(), String> {
    stored.sort_by_key(|stored| stored.slice.map(|slice| (slice.start, slice.stop)));
    let hole = |start, stop, dim| Err(format!("lacks positions {start}:{stop} of dimension {dim}"));
    for pair in stored.windows(2) {
        let [first, second] = [0, 1].map(|index| &shards[pair[index].shard].path);
        match (pair[0].slice, pair[1].slice) {
            (Some(a), Some(b)) if a.dim != b.dim => {
                return Err(format!("is cut along one dimension in {first} and another in {second}"));
            }
            (Some(a), Some(b)) if a.stop < b.start => return hole(a.stop, b.start, a.dim),
            (Some(a), Some(b)) if a.stop == b.start => {}
            (Some(_), Some(_)) => return Err(format!("has slices that overlap in {first} and {second}")),
            _ => return Err(format!("is in both {first} and {second}")),
        }
    }
    match (stored[0].slice, stored[stored.len() - 1].slice) {
        (Some(first), _) if first.start > 0 => hole(0, first.start, first.dim),
        (_, Some(last)) if last.stop < form.shape()[last.dim] => hole(last.stop, form.shape()[last.dim], last.dim),
        _ => Ok(()),
    }
}
