//! What a chunk is, apart from its bytes. Every store keeps it as two versioned texts, and every copy carries it.

use std::sync::Arc;

use super::Pin;
use crate::memory::{LayerSums, Layering};

#[derive(Clone, Default)]
pub struct Record {
    pub size: u64,
    /// Only if the store checks the bytes against it as they are read.
    pub crc: Option<u32>,
    /// Of a chunk that was offloaded: its layout, and the checksums of its layers.
    pub layers: Option<LayerSums>,
    /// From a put that has pinned it in a cache.
    pub pin: Option<Arc<Pin>>,
}

impl Record {
    pub fn of_size(size: u64) -> Self {
        Self { size, ..Self::default() }
    }

    pub fn from_stored(size: u64, crc: Option<u32>, layers: Option<&str>) -> Self {
        Self { size, crc, layers: layers.and_then(LayerSums::parse_stored), pin: None }
    }

    pub fn layering(&self) -> Option<Layering> {
        self.layers.as_ref().map(|layers| layers.layering)
    }
}
