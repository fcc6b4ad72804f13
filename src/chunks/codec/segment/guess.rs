//! Tells from a sample what the values are, and which seven exponents are the commonest.

use super::Float;
use super::kernels::{BLOCK, ESCAPE, NIBBLES_ABOVE, NIBBLES_BELOW};
use super::vector::Vector;

const RUNS: usize = 16;
const RUN: usize = 64;

/// The type, and the base: the first of those exponents.
pub type Guess = (Float, u8);

/// `None` if no type would save a thirty-second.
#[inline(always)]
pub fn guess<V: Vector>(bytes: &[u8]) -> Option<Guess> {
    let stride = (bytes.len() / RUNS) & !1;
    if bytes.len() < 2 * BLOCK {
        return None;
    }
    let mut sample = [[0; RUN]; RUNS];
    for (run, sample) in sample.iter_mut().enumerate() {
        // Channels differ, and evenly spaced runs could all fall on the same ones.
        let run = &bytes[run * stride + (((run * 0x9e37 % 0x10000 * (stride - RUN)) >> 16) & !1)..][..RUN];
        sample.copy_from_slice(run);
        // The next segment most likely follows, and its sample would have to wait for memory.
        V::prefetch(run.as_ptr().wrapping_add(bytes.len()));
        V::prefetch(run.as_ptr().wrapping_add(bytes.len() + RUN - 1));
    }
    // The exponent of each pair as a bf16, and of its first byte as an e5m2. Every other type's is the top of those.
    let (mut high, mut low) = ([0u16; 256], [0u16; 32]);
    for pair in sample.as_flattened().as_chunks().0.iter().map(|pair| u16::from_le_bytes(*pair)) {
        high[usize::from(pair >> 7) % 256] += 1;
        low[usize::from(pair >> 2) % 32] += 1;
    }
    let fp16: [u16; 32] = std::array::from_fn(|exponent| high[8 * exponent..][..8].iter().sum());
    let e5m2: [u16; 32] = std::array::from_fn(|exponent| fp16[exponent] + low[exponent]);
    let e4m3: [u16; 16] = std::array::from_fn(|exponent| e5m2[2 * exponent] + e5m2[2 * exponent + 1]);
    let estimates = [
        estimate(Float::Bf16, &high),
        estimate(Float::Fp16, &fp16),
        estimate(Float::E4m3, &e4m3),
        estimate(Float::E5m2, &e5m2),
    ];
    let (bits, float, base) = estimates.into_iter().min_by_key(|(bits, ..)| *bits)?;
    (bits < 8 * RUNS * RUN / 32 * 31).then_some((float, base))
}

/// The bits that the sample would take, with the best base.
#[inline(always)]
fn estimate(float: Float, counts: &[u16]) -> (usize, Float, u8) {
    let (width, values) = (usize::from(ESCAPE), RUNS * RUN / float.bytes());
    let sum = |counts: &[u16]| usize::from(counts.iter().sum::<u16>());
    let mut windows = [0u16; 256];
    for offset in 0..width {
        windows.iter_mut().zip(&counts[offset..]).for_each(|(window, count)| *window += count);
    }
    let best = (0..)
        .zip(&windows[..counts.len()])
        .fold(0, |best: u32, (base, count)| best.max(u32::from(*count) << 8 | (255 - base)));
    let (common, base) = (best as usize >> 8, 255 - best as usize % 256);
    let near = base.saturating_sub(NIBBLES_BELOW.into())..counts.len().min(base + width + usize::from(NIBBLES_ABOVE));
    (values * float.coded_bits() + 4 * (values - common) + 8 * (values - sum(&counts[near])), float, base as u8)
}
