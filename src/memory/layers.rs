//! A chunk as LMCache orders it: every layer's K, and then every layer's V. Each is a slice, and all are one size.

use std::fmt;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use futures_util::TryStreamExt;

use super::checksum::Shift;
use super::{Crc, Source, YieldBudget};
use crate::runtime::{Error, Result};

/// More would not fit in the 2 KB that S3 allows for an object's metadata.
const MOST_STORED: usize = 256;
/// Of the stored text. One that is not known is passed over, so that more can be added.
const FIELDS: [&str; 8] = ["planes", "layers", "tokens", "heads", "head_bytes", "head_tokens", "dtype", "sums"];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Layering {
    /// 2 for K and V, or 1 for a latent.
    pub planes: usize,
    pub layers: usize,
    /// `None` for a chunk that release 1.1 stored.
    pub slices: Option<SliceLayout>,
}

/// The order of the bytes within a slice.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SliceLayout {
    pub tokens: u64,
    pub heads: u64,
    pub head_bytes: u64,
    /// How many tokens of one head lie together: 1 for NHD, and the block size for HND.
    pub head_tokens: u64,
    pub dtype: Option<Dtype>,
}

/// The name of a type of value, padded with zeros.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Dtype([u8; 23]);

impl Dtype {
    pub fn parse(text: &str) -> Result<Self> {
        let (name, mut padded) = (text.strip_prefix("torch.").unwrap_or(text), [0; _]);
        let is_word = !name.is_empty() && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_');
        let bad = || Error::invalid(format!("dtype is '{text:.40}', but must be 1 to 23 letters, digits or '_'"));
        padded.get_mut(..name.len()).filter(|_| is_word).ok_or_else(bad)?.copy_from_slice(name.as_bytes());
        padded.make_ascii_lowercase();
        Ok(Self(padded))
    }

    fn name(&self) -> &str {
        str::from_utf8(&self.0).unwrap_or_default().trim_end_matches('\0')
    }
}

impl fmt::Display for Layering {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} planes of {} layers", self.planes, self.layers)?;
        let Some(SliceLayout { tokens, heads, head_bytes, head_tokens, dtype }) = self.slices else { return Ok(()) };
        write!(f, ", {tokens} tokens, {heads} heads of {head_bytes} bytes, ")?;
        if head_tokens == 1 { f.write_str("NHD") } else { write!(f, "HND in blocks of {head_tokens}") }?;
        dtype.map_or(Ok(()), |dtype| write!(f, ", {}", dtype.name()))
    }
}

impl Layering {
    /// True if the same bytes mean other values in the two. What either does not say is taken to agree.
    pub fn contradicts(self, other: Self) -> bool {
        let (Some(own), Some(theirs)) = (self.slices, other.slices) else { return false };
        let (dtype, their_dtype) = (own.dtype.or(theirs.dtype), theirs.dtype.or(own.dtype));
        (self.planes, self.layers, SliceLayout { dtype, ..own })
            != (other.planes, other.layers, SliceLayout { dtype: their_dtype, ..theirs })
    }

    /// `None` if a chunk of this size does not divide so.
    pub fn slice_len(self, size: u64) -> Option<u64> {
        let slices = (self.planes * self.layers) as u64;
        (size > 0 && size.is_multiple_of(slices)).then(|| size / slices)
    }

    /// From the checksums of the slices, in order: that of the whole, and those of the layers.
    pub fn sum_up(self, slices: &[Crc]) -> (Crc, LayerSums) {
        let shift = Shift::by(slices[0].len);
        let join = |joined, slice: &Crc| shift.apply(joined) ^ slice.value;
        let crcs = (0..self.layers).map(|layer| slices[layer..].iter().step_by(self.layers).fold(0, join)).collect();
        let whole = Crc { value: slices.iter().fold(0, join), len: slices[0].len * slices.len() as u64 };
        (whole, LayerSums { layering: self, crcs })
    }
}

/// A chunk's layering, and for each layer the CRC-32C of its K followed by its V.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct LayerSums {
    pub layering: Layering,
    /// Empty if they were not stored.
    pub crcs: Vec<u32>,
}

impl LayerSums {
    /// Reads `source` once. There are no layer sums unless it divides as `layering` says.
    pub async fn of(source: &dyn Source, layering: Option<Layering>) -> Result<(Crc, Option<Self>)> {
        let (mut sums, mut frames) = (SliceSums::new(source.size(), layering), source.read(0..source.size()));
        let mut turn = YieldBudget::default();
        while let Some(frame) = frames.try_next().await? {
            sums.update(&frame);
            turn.spend(frame.len()).await;
        }
        Ok(sums.finish())
    }

    /// The text that stores keep, which starts with the version of its format. docs/formats.md describes both versions.
    pub fn stored(&self) -> Option<String> {
        let crcs = if self.crcs.len() <= MOST_STORED { &self.crcs[..] } else { &[] };
        let sums = BASE64_STANDARD.encode(crcs.iter().flat_map(|crc| crc.to_be_bytes()).collect::<Vec<_>>());
        let Layering { planes, layers, slices } = self.layering;
        let Some(SliceLayout { tokens, heads, head_bytes, head_tokens, dtype }) = slices else {
            return (!crcs.is_empty()).then(|| format!("1:{planes}:{sums}"));
        };
        let dtype = dtype.map(|dtype| format!(",dtype={}", dtype.name())).unwrap_or_default();
        Some(format!(
            "2:planes={planes},layers={layers},tokens={tokens},heads={heads},head_bytes={head_bytes},\
             head_tokens={head_tokens}{dtype},sums={sums}"
        ))
    }

    /// What cannot be read is ignored, since the chunk's own checksum still covers every byte.
    pub fn parse_stored(text: &str) -> Option<Self> {
        let decode = |sums: &str| {
            let bytes = BASE64_STANDARD.decode(sums).ok()?;
            let (crcs, []) = bytes.as_chunks() else { return None };
            Some(crcs.iter().copied().map(u32::from_be_bytes).collect::<Vec<_>>())
        };
        let (layering, crcs) = match text.split_once(':')? {
            ("1", rest) => {
                let (planes, sums) = rest.split_once(':')?;
                let crcs = decode(sums)?;
                (Layering { planes: planes.parse().ok()?, layers: crcs.len(), slices: None }, crcs)
            }
            ("2", fields) => {
                let mut values = [None; FIELDS.len()];
                for (name, value) in fields.split(',').filter_map(|field| field.split_once('=')) {
                    FIELDS.iter().position(|known| *known == name).inspect(|place| values[*place] = Some(value));
                }
                let [numbers @ .., dtype, sums] = values;
                let [planes, layers, tokens, heads, head_bytes, head_tokens] =
                    numbers.map(|number| number?.parse::<u32>().ok().map(u64::from));
                let dtype = dtype.map(Dtype::parse).transpose().ok()?;
                let (tokens, heads, head_bytes, head_tokens) = (tokens?, heads?, head_bytes?, head_tokens?);
                let slices = Some(SliceLayout { tokens, heads, head_bytes, head_tokens, dtype });
                let crcs = sums.and_then(decode).filter(|crcs| Some(crcs.len() as u64) == layers).unwrap_or_default();
                (Layering { planes: planes? as usize, layers: layers? as usize, slices }, crcs)
            }
            _ => return None,
        };
        ((1..=2).contains(&layering.planes) && layering.layers > 0).then_some(Self { layering, crcs })
    }
}

/// The checksums of a chunk whose bytes go by in order.
pub struct SliceSums {
    /// With the length of a slice, if the chunk divides so.
    layering: Option<(Layering, u64)>,
    slices: Vec<Crc>,
}

impl SliceSums {
    pub fn new(size: u64, layering: Option<Layering>) -> Self {
        let layering = layering.and_then(|layering| Some((layering, layering.slice_len(size)?)));
        Self { layering, slices: vec![Crc::default()] }
    }

    pub fn update(&mut self, mut bytes: &[u8]) {
        let slice_len = self.layering.map_or(u64::MAX, |(_, len)| len);
        while !bytes.is_empty() {
            match self.slices.last_mut().filter(|slice| slice.len < slice_len) {
                Some(slice) => {
                    let len = (slice_len - slice.len).min(bytes.len() as u64) as usize;
                    slice.update(&bytes[..len]);
                    bytes = &bytes[len..];
                }
                None => self.slices.push(Crc::default()),
            }
        }
    }

    pub fn finish(self) -> (Crc, Option<LayerSums>) {
        let summed = self.layering.map(|(layering, _)| layering.sum_up(&self.slices));
        summed.map_or((self.slices[0], None), |(whole, layers)| (whole, Some(layers)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_slices_add_up_to_the_layers_and_the_whole() {
        let (mut data, layering) = (vec![0; 6 * 333], Layering { planes: 2, layers: 3, slices: None });
        fastrand::Rng::with_seed(4).fill(&mut data);
        let slices: Vec<_> = data.chunks(333).collect();
        let mut running = SliceSums::new(data.len() as u64, Some(layering));
        data.chunks(500).for_each(|frame| running.update(frame));
        let (whole, Some(sums)) = running.finish() else { panic!("it divides") };
        assert_eq!(whole, Crc::of_bytes(&data));
        assert_eq!(sums.crcs, [0, 1, 2].map(|layer| Crc::of_bytes(&[slices[layer], slices[3 + layer]].concat()).value));
        assert_eq!(LayerSums::parse_stored(&sums.stored().unwrap()), Some(sums));
        assert!(
            ["", "2:2:AAAAAA==", "1:3:AAAAAA==", "1:2:", "1:2:AAA="]
                .iter()
                .all(|text| LayerSums::parse_stored(text).is_none())
        );
    }

    #[test]
    fn the_longest_text_fits_in_s3s_metadata_and_keeps_the_layout() {
        let (most, dtype) = (u32::MAX.into(), Dtype::parse(&"x".repeat(23)).ok());
        let slices = Some(SliceLayout { tokens: most, heads: most, head_bytes: most, head_tokens: most, dtype });
        for (layers, kept) in [(MOST_STORED, MOST_STORED), (MOST_STORED + 1, 0)] {
            let layering = Layering { planes: 2, layers, slices };
            let text = LayerSums { layering, crcs: vec![7; layers] }.stored().unwrap();
            assert!(text.len() < 1600 && !text.contains(' '));
            let with_more = text.replace(",sums", ",later=1,sums");
            assert_eq!(LayerSums::parse_stored(&with_more), Some(LayerSums { layering, crcs: vec![7; kept] }));
        }
    }
}
