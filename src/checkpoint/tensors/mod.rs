//! An open set of safetensors shards, pinned to the versions whose headers were read.

pub(super) mod catalog;
mod checksum;
mod discover;
pub(super) mod header;
mod shape;

use std::ops::Range;
use std::sync::Arc;

pub use self::catalog::Tensor;
use self::catalog::{Catalog, overlapping};
use self::checksum::FileCheck;
use self::discover::Search;
pub use self::shape::{Slice, TensorSpec, deserialize_shape, parse_dtype};
use super::atomic::Generation;
use super::plan::{self, Arrival, File, Layout, Piece};
use super::{Opened, fetch, sub_scope};
use crate::fs::{Fs, Patterns};
use crate::memory::{PendingBuffers, ReadyBuffers, Spans};
use crate::runtime::codes::*;
use crate::runtime::units::{GIB, KIB, TIB};
use crate::runtime::{Error, Job, Launch, Operation, Options, Result, Scope, Status, Submit};
use crate::transfer::Engine;

const OPEN: Operation = Operation { name: "open_tensors", flags: 0, priority: FERRY_PRIORITY_GET };
const LOAD: Operation = Operation { name: "load", flags: FERRY_FLAG_CUDA_STREAM, priority: FERRY_PRIORITY_BULK };

/// Takes the index of a tensor that has arrived.
pub type OnReady = Box<dyn Fn(usize) + Send + Sync>;

/// A tensor's name, the slice of it that is meant, and the caller's memory for that slice.
pub struct TensorBuffer {
    pub name: String,
    pub slice: Option<Slice>,
    pub spans: Spans,
}

pub struct Tensors {
    scope: Arc<Scope>,
    engine: Arc<Engine>,
    catalog: Catalog,
    max_gap: u64,
}

/// The fields drop in this order, so the host's callback is destroyed before its request completes.
struct ReadyNotifier {
    on_ready: OnReady,
    _job: Job,
}

impl Catalog {
    fn find(&self, name: &str) -> Option<usize> {
        self.tensors.binary_search_by(|tensor| tensor.name.as_bytes().cmp(name.as_bytes())).ok()
    }
}

impl Tensors {
    pub fn open(fs: Arc<Fs>, path: &str, mut options: Options, submit: Submit) -> Result<Launch> {
        let generation = options.text("generation").as_deref().map(Generation::parse).transpose()?;
        let limit = options.size("max_header_size", fetch::MAX_HEADER, KIB..=4 * GIB)?;
        let (max_gap, verify) = (options.size("max_gap", 0, 0..=TIB)?, options.flag("verify", true)?);
        let include =
            Patterns::new(&options.list("include"), &[]).map_err(|(name, fault)| Error::option(name, fault))?;
        options.finish()?;
        let path = path.to_owned();
        fs.scope.clone().submit_one(OPEN, submit, move |job| async move {
            let mut catalog = Search { fs: &fs, job: &job, limit, include: &include }.open(&path, generation).await?;
            for shard in &mut catalog.shards {
                shard.blocks.take_if(|_| !verify);
                shard.checksum.take_if(|_| !(verify && fs.verify));
            }
            let size = catalog.tensors.iter().fold(0, |size: u64, tensor| size.saturating_add(tensor.form.size()));
            let (scope, engine) = (sub_scope(&fs, "tensors", &path)?, fs.engine.clone());
            job.set_output(Opened::output(Self { scope, engine, catalog, max_gap }));
            Ok(size)
        })
    }

    /// Sorted by name.
    pub fn list(&self) -> &[Tensor] {
        &self.catalog.tensors
    }

    pub fn find(&self, name: &str) -> Result<usize> {
        self.catalog
            .find(name)
            .ok_or_else(|| Status::NotFound.error(format!("{} has no tensor '{name:.200}'", self.scope.name())))
    }

    pub fn metadata(&self, name: &str) -> Result<&str> {
        let value = self.catalog.metadata.get(name).map(String::as_str);
        value.ok_or_else(|| Status::NotFound.error(format!("{} has no metadata '{name:.200}'", self.scope.name())))
    }

    pub fn load(
        self: Arc<Self>,
        shares: Vec<TensorBuffer>,
        on_ready: Option<OnReady>,
        submit: Submit,
    ) -> Result<Launch> {
        let pending = PendingBuffers::new(&self.scope, &submit, shares.iter().map(|share| &share.spans))?;
        self.scope.clone().submit(LOAD, submit, shares.len(), move |job| async move {
            let notifier = on_ready.map(|on_ready| Arc::new(ReadyNotifier { on_ready, _job: job.clone() }));
            let buffers = pending.ready(&job).await?;
            let mut files = Vec::new();
            for shard in &self.catalog.shards {
                files.push(File::new(
                    self.engine.object(&shard.path, job.priority())?,
                    Some(shard.meta.clone()),
                    shard.blocks.clone(),
                ));
            }
            let mut items = Vec::new();
            for (item, share) in shares.into_iter().enumerate() {
                items.push(self.add_pieces(item, share, &buffers, &mut files));
                tokio::task::consume_budget().await;
            }
            let (mut checks, mut check_of) = (Vec::new(), vec![None; items.len()]);
            for (shard, file) in self.catalog.shards.iter().zip(&files) {
                let Some(checksum) = &shard.checksum else { continue };
                let summed: Vec<_> = file.summed().collect();
                summed.iter().for_each(|(item, ..)| check_of[*item] = Some(checks.len()));
                checks.push(FileCheck::new(checksum, &summed));
            }
            let finish = |item, result: Result<u64>| {
                let notifier = notifier.clone().filter(|_| result.is_ok());
                job.finish(item, result);
                if let Some(notifier) = notifier {
                    job.call_host(move || (notifier.on_ready)(item));
                }
            };
            let on_end = |item: usize, arrival: Option<Arrival>| match (check_of[item], arrival) {
                (Some(at), _) => {
                    checks[at].end(item, arrival).into_iter().for_each(|(item, result)| finish(item, result))
                }
                (None, Some(arrival)) => finish(item, Ok(arrival.size)),
                (None, None) => {}
            };
            plan::run(&self.engine, files, items, self.max_gap, &job, on_end).await
        })
    }

    pub fn close(&self) -> Status {
        self.scope.close()
    }

    /// Adds what `share` needs of each stored slice to that slice's file, and returns the share's size.
    fn add_pieces(&self, item: usize, share: TensorBuffer, buffers: &ReadyBuffers, files: &mut [File]) -> Result<u64> {
        let Tensor { form, stored, .. } = &self.list()[self.find(&share.name)?];
        let named = |error: Error| error.context(format_args!("tensor '{:.200}'", share.name));
        let size = form.sliced(share.slice).map_err(named)?.size();
        if size != share.spans.size() {
            return Err(named(Error::size_mismatch(size, share.spans.size())));
        }
        let (wanted, bits, mut layouts) = (form.bounds(share.slice), form.dtype().bitsize() as u64, Vec::new());
        for stored in overlapping(stored, share.slice) {
            let held = form.bounds(stored.slice);
            let common: Vec<_> =
                held.iter().zip(&wanted).map(|(a, b)| a.start.max(b.start)..a.end.min(b.end)).collect();
            if !common.iter().any(Range::is_empty) {
                let both =
                    Layout::of_box(stored.offset, &held, &common, bits).zip(Layout::of_box(0, &wanted, &common, bits));
                layouts
                    .push((stored.shard, both.ok_or_else(|| named(Error::invalid("the slice would split a byte")))?));
            }
        }
        let buffer = buffers.buffer(share.spans);
        for (shard, (from, to)) in layouts {
            let is_summed = self.catalog.shards[shard].checksum.is_some() && size == form.size();
            files[shard].add(Piece { item, from, to, buffer: buffer.clone(), is_summed });
        }
        Ok(size)
    }
}
