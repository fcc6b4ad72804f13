//! What a chunk is, apart from its bytes. Every store keeps it as two versioned texts, and every copy carries it.

use std::sync::Arc;

use super::{Pin, codec};
use crate::memory::{Crc, LayerSums, Layering};
use crate::runtime::{Result, Status};

#[derive(Clone, Default)]
pub struct Record {
    /// Of the original bytes, like the checksums.
    pub size: u64,
    /// Only if the bytes are checked against it as they are read.
    pub crc: Option<u32>,
    /// Of a chunk that was offloaded: its layout, and the checksums of its layers.
    pub layers: Option<Arc<LayerSums>>,
    /// If it is compressed.
    pub encoding: Option<Encoding>,
    /// From a put that has pinned it in a cache.
    pub pin: Option<Arc<Pin>>,
}

#[derive(Clone, Copy)]
pub struct Encoding {
    /// Of the compressed bytes, so that they can be moved and checked without being decoded.
    pub stored: Crc,
    pub original_crc: u32,
}

impl Record {
    pub fn of_size(size: u64) -> Self {
        Self { size, ..Self::default() }
    }

    /// From what a store has: the size of its bytes, their checksum if it checks them, and the two texts.
    pub fn from_stored(len: u64, crc: Option<u32>, checksum: Option<&str>, layers: Option<&str>) -> Result<Self> {
        let record =
            Self { size: len, crc, layers: layers.and_then(LayerSums::parse_stored).map(Arc::new), ..Self::default() };
        // The search for one character is far quicker.
        let split = checksum.filter(|text| text.contains(',')).and_then(|text| text.split_once(",codec="));
        let Some((stored, fields)) = split else { return Ok(record) };
        let later = || Status::NotFound.error("it is compressed in a format that this version of Ferry does not know");
        let (value, fields) = Crc::parse_stored(stored)?.zip(fields.strip_prefix("1,")).ok_or_else(later)?;
        let parsed = fields.strip_prefix("size=").and_then(|fields| fields.split_once(",crc="));
        let parsed = parsed.and_then(|(size, crc)| size.parse().ok().zip(u32::from_str_radix(crc, 16).ok()));
        let (size, original_crc) = parsed.filter(|(size, _)| codec::can_shrink_to(*size, len)).ok_or_else(|| {
            Status::Corrupt.error(format!("its {len} bytes are not the compressed chunk that its checksum describes"))
        })?;
        let encoding = Some(Encoding { stored: Crc { value, len }, original_crc });
        Ok(Self { size, crc: crc.map(|_| original_crc), encoding, ..record })
    }

    /// The checksum's text, if it is compressed. Earlier releases find it malformed, and so refuse the chunk.
    pub fn encoding_text(&self) -> Option<String> {
        let Encoding { stored, original_crc } = self.encoding?;
        Some(format!("{},codec=1,size={},crc={original_crc:08x}", stored.stored(), self.size))
    }

    pub fn layers_text(&self) -> Option<String> {
        self.layers.as_deref().and_then(LayerSums::stored)
    }

    /// The same chunk, as its original bytes.
    pub fn decoded(&self) -> Self {
        Self { encoding: None, ..self.clone() }
    }

    pub fn stored_size(&self) -> u64 {
        self.encoding.map_or(self.size, |encoding| encoding.stored.len)
    }

    pub fn layering(&self) -> Option<Layering> {
        self.layers.as_ref().map(|layers| layers.layering)
    }
}
