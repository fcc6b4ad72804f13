//! Compresses a chunk with no memory for it. A store must be told the size first, so one pass measures and sums the
//! segments, and each read encodes them again.

use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use ferry_segment::{Codec, SEGMENT, SLACK, seems_compressible};
use futures_util::{StreamExt, TryStreamExt};

use super::recode::{self, Direction, Gathered, Room};
use super::table::{LEAST_SLICE, Offsets, Table};
use crate::chunks::{Encoding, Record, Stored};
use crate::memory::{ByteStream, Crc, HostCopy, Layering, SliceSums, Source, YieldBudget};
use crate::runtime::Result;

/// A chunk in which none of so many samples would compress is not read any further.
const SAMPLES: u64 = 4;
const SAMPLE: u64 = 4096;

struct Encoded {
    original: Arc<dyn Source>,
    table: Arc<Table>,
    front: Bytes,
    _host_copy: Option<Arc<HostCopy>>,
}

/// The record and the bytes to store. `None` unless they would save a thirty-second.
pub async fn encode(original: Arc<dyn Source>, layering: Option<Layering>) -> Result<Option<Stored>> {
    let size = original.size();
    if size < LEAST_SLICE || !has_compressible_sample(&*original).await? {
        return Ok(None);
    }
    let slice =
        layering.and_then(|layering| layering.slice_len(size)).filter(|len| *len >= LEAST_SLICE).unwrap_or(size);
    let (_host_copy, offsets, codec) = (HostCopy::of(&*original), Offsets::of_original(size, slice), Codec::fastest());
    let (mut sums, mut segments, mut lengths) = (SliceSums::new(size, layering), Crc::default(), Vec::new());
    let (mut frames, mut gathered, mut turn) = (original.read(0..size), Gathered::default(), YieldBudget::default());
    while let Some(mut frame) = frames.try_next().await? {
        let frame_len = frame.len();
        while !frame.is_empty() {
            let measure = |bytes: &[u8]| {
                let mut room = Room::new(bytes.len() + SLACK);
                let len = codec.encode(bytes, room.as_mut());
                segments.update(&room.as_ref()[..len]);
                sums.update(bytes);
                len as u32
            };
            lengths.extend(gathered.complete(&mut frame, offsets.len(lengths.len()), measure));
        }
        drop(frame);
        turn.spend(frame_len).await;
    }
    let (table, (crc, layers)) = (Arc::new(Table::new(slice, offsets, &lengths)), sums.finish());
    let front = Bytes::from(table.to_bytes());
    let stored = Crc::of_bytes(&front).then(segments);
    let encoding = Some(Encoding { stored, original_crc: crc.value });
    let record = Record { size, crc: Some(crc.value), layers: layers.map(Arc::new), encoding, pin: None };
    let source: Arc<dyn Source> = Arc::new(Encoded { original, table, front, _host_copy });
    Ok((stored.len < size - size / 32).then_some((record, source)))
}

async fn has_compressible_sample(source: &dyn Source) -> Result<bool> {
    let (size, count) = (source.size(), (source.size() / SEGMENT as u64).clamp(1, SAMPLES));
    for start in (0..count).map(|sample| (size / count * sample) & !1) {
        if seems_compressible(&recode::read_all(source, start..size.min(start + SAMPLE)).await?) {
            return Ok(true);
        }
    }
    Ok(false)
}

impl Source for Encoded {
    fn size(&self) -> u64 {
        self.table.stored_size()
    }

    fn read(&self, range: Range<u64>) -> ByteStream {
        let front = self.front.read(range.start..range.end.min(self.front.size()));
        front.chain(recode::read(self.table.clone(), Direction::Encode, &*self.original, range)).boxed()
    }
}
