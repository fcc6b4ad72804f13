//! Lossless compression of chunks. docs/formats.md describes the bytes.
//!
//! A store keeps and checks a compressed chunk's bytes like any others, and the record says what they stand for. A put
//! gets them from its `Content`, and a get gives them to the sink from `accept`.

mod decode;
mod encode;
mod recode;
mod table;
#[cfg(test)]
mod tests;

use std::sync::Arc;

pub use self::decode::Decoded;
use self::decode::{Decoding, Undescribed};
pub use self::encode::encode;
use super::{Destination, IsIntact, Record};
use crate::memory::Sink;
use crate::runtime::Result;

/// The sink for a chunk's stored bytes, which decodes them unless the destination takes them as they are.
pub fn accept(destination: &dyn Destination, record: &Record, is_intact: Option<IsIntact>) -> Result<Arc<dyn Sink>> {
    match record.encoding {
        Some(_) if !destination.takes_encoded() => {
            Ok(decoding(destination.accept(&record.decoded(), is_intact)?, record))
        }
        None if record.crc.is_none() && table::may_be_encoded(record.size) => {
            Ok(Arc::new(Undescribed(destination.accept(record, is_intact)?)))
        }
        _ => destination.accept(record, is_intact),
    }
}

/// Takes the stored bytes of a compressed chunk, and writes the original ones to `sink`.
pub fn decoding(sink: Arc<dyn Sink>, record: &Record) -> Arc<dyn Sink> {
    Arc::new(Decoding::new(sink, record))
}

/// False if these first bytes of a chunk are enough to say that it is not worth trying.
pub fn may_compress(sample: &[u8]) -> bool {
    !sample.is_empty() && ((sample.len() as u64) < table::LEAST_SLICE || ferry_segment::seems_compressible(sample))
}

/// Whether a chunk of `size` bytes can be stored in so many.
pub fn can_shrink_to(size: u64, stored_size: u64) -> bool {
    table::may_be_encoded(stored_size) && stored_size < size && size / 2 <= stored_size
}
