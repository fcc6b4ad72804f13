//! A plan that the caller makes, of byte ranges.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::sync::Arc;

use super::{Arrival, File, Layout, Piece, WORTHWHILE_GAP};
use crate::fs::Fs;
use crate::memory::{PendingBuffers, Spans};
use crate::runtime::codes::*;
use crate::runtime::units::TIB;
use crate::runtime::{Error, Launch, Operation, Options, Result, Submit};

const READ_RANGES: Operation =
    Operation { name: "read_ranges", flags: FERRY_FLAG_CUDA_STREAM, priority: FERRY_PRIORITY_BULK };

/// Above any object, and low enough that adding a length cannot overflow.
const MAX_OFFSET: u64 = 1 << 62;

pub struct WantedRange {
    pub path: String,
    pub offset: u64,
    pub spans: Spans,
}

pub fn read_ranges(fs: Arc<Fs>, ranges: Vec<WantedRange>, mut options: Options, submit: Submit) -> Result<Launch> {
    let max_gap = options.size("max_gap", WORTHWHILE_GAP, 0..=TIB)?;
    options.finish()?;
    let pending = PendingBuffers::new(&fs.scope, &submit, ranges.iter().map(|range| &range.spans))?;
    fs.scope.clone().submit(READ_RANGES, submit, ranges.len(), move |job| async move {
        let (buffers, mut files) = (pending.ready(&job).await?, BTreeMap::new());
        let add = |(item, WantedRange { path, offset, spans })| {
            if offset > MAX_OFFSET {
                return Err(Error::invalid(format!("offset is {offset}, which is past the end of any object")));
            }
            let file = match files.entry(path) {
                Entry::Occupied(known) => known.into_mut(),
                Entry::Vacant(new) => {
                    let object = fs.engine.object(new.key(), job.priority())?;
                    new.insert(File::new(object, None, None))
                }
            };
            let size = spans.size();
            if size > 0 {
                let (from, to) = (Layout::contiguous(offset..offset + size), Layout::contiguous(0..size));
                file.add(Piece { item, from, to, buffer: buffers.buffer(spans), is_summed: false });
            }
            Ok(size)
        };
        let items = ranges.into_iter().enumerate().map(add).collect();
        let finish = |item, arrival: Option<Arrival>| _ = arrival.map(|arrival| job.finish(item, Ok(arrival.size)));
        super::run(&fs.engine, files.into_values().collect(), items, max_gap, &job, finish).await
    })
}
