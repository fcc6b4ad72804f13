//! The encoder and the decoder, written once for every kind of vector.
//!
//! All of it is inlined into a function that has the instructions. A closure would not be, so none touches a vector.

use super::guess::{Guess, guess};
use super::vector::Vector;
use super::{Float, Malformed, SEGMENT};

const HEADER: usize = 6;
const ROW: usize = 64;
const ROWS: usize = 8;
/// In values.
pub const BLOCK: usize = ROWS * ROW;
pub const CODE_BITS: usize = 3;
/// The code of an exponent that is this much above the base or more, or below it.
pub const ESCAPE: u8 = 7;
/// How many exponents on each side of the seven have a nibble of their own.
pub const NIBBLES_BELOW: u8 = 11;
pub const NIBBLES_ABOVE: u8 = 4;
const RARE: u8 = NIBBLES_BELOW + NIBBLES_ABOVE;
/// How far ahead the input is fetched.
const PREFETCH: usize = 4096;

/// Lists of exponents less the base, each with room for every value and for a vector more.
pub struct Scratch {
    escapes: Vec<u8>,
    rare: Vec<u8>,
}

impl Default for Scratch {
    fn default() -> Self {
        Self { escapes: vec![0; SEGMENT + ROW], rare: vec![0; SEGMENT + ROW] }
    }
}

/// Calls `$kernel` with a float's size, and the bits of its top byte that are no part of the exponent, as constants.
macro_rules! for_float {
    ($float:expr, $kernel:ident($($argument:expr),*)) => {
        match $float {
            Float::Bf16 => $kernel::<V, 2, 0>($($argument),*),
            Float::Fp16 => $kernel::<V, 2, 3>($($argument),*),
            Float::E4m3 => $kernel::<V, 1, 4>($($argument),*),
            Float::E5m2 => $kernel::<V, 1, 3>($($argument),*),
        }
    };
}

/// How many of `len` bytes are in whole blocks, and what those take when coded.
fn block_bytes(float: Float, len: usize) -> (usize, usize) {
    let blocks = len / (BLOCK * float.bytes());
    (blocks * BLOCK * float.bytes(), blocks * ROW * float.coded_bits())
}

/// `None` unless it comes out shorter. Only tests choose the guess.
#[inline(always)]
pub fn encode<V: Vector>(chosen: Option<Guess>, from: &[u8], to: &mut [u8], scratch: &mut Scratch) -> Option<usize> {
    let (float, base) = if chosen.is_some() { chosen } else { guess::<V>(from) }?;
    let (whole, coded) = block_bytes(float, from.len());
    let ((values, tail), (header, to)) = (from.split_at(whole), to.split_at_mut(HEADER));
    let (blocks, to) = to.split_at_mut(coded);
    let escapes = for_float!(float, encode_blocks(base, values, blocks, &mut scratch.escapes));

    let padded = &mut scratch.escapes[..escapes.next_multiple_of(ROW)];
    padded[escapes..].fill(NIBBLES_BELOW.wrapping_neg());
    let mut rare = 0;
    for vector in padded.chunks_exact_mut(V::LEN) {
        let offsets = V::load(vector);
        // Each of the two is large on the other's side of the seven.
        let below = offsets.add(V::splat(NIBBLES_BELOW));
        let above = offsets.sub(V::splat(ESCAPE)).least(V::splat(NIBBLES_ABOVE)).add(V::splat(NIBBLES_BELOW));
        let nibbles = below.least(above);
        rare += offsets.collect(nibbles, RARE, &mut scratch.rare[rare..]);
        nibbles.store(vector);
    }

    let len = Some(HEADER + coded + tail.len() + escapes.div_ceil(2) + rare).filter(|len| *len < from.len())?;
    let counts = [u16::try_from(escapes).ok()?.to_le_bytes(), (rare as u16).to_le_bytes()];
    header.copy_from_slice([[float as u8, base], counts[0], counts[1]].as_flattened());
    to[..tail.len()].copy_from_slice(tail);
    let (nibbles, to) = to[tail.len()..].split_at_mut(escapes.div_ceil(2));
    for (byte, [first, second]) in nibbles.iter_mut().zip(padded.as_chunks().0) {
        *byte = first | second << 4;
    }
    to[..rare].copy_from_slice(&scratch.rare[..rare]);
    Some(len)
}

#[inline(always)]
pub fn decode<V: Vector>(from: &[u8], to: &mut [u8], scratch: &mut Scratch) -> Result<(), Malformed> {
    let (header, from) = from.split_first_chunk::<HEADER>().ok_or(Malformed)?;
    // SAFETY: it is a reference. Volatile, so that what has been checked is not read again.
    let [float, base, counts @ ..] = unsafe { std::ptr::read_volatile(header) };
    let float = *Float::ALL.get(usize::from(float)).ok_or(Malformed)?;
    let [escapes, rare] = [0, 2].map(|at| usize::from(u16::from_le_bytes([counts[at], counts[at + 1]])));
    let (whole, coded) = block_bytes(float, to.len());
    let (values, tail) = to.split_at_mut(whole);
    if from.len() != coded + tail.len() + escapes.div_ceil(2) + rare {
        return Err(Malformed);
    }
    let (blocks, from) = from.split_at(coded);
    tail.copy_from_slice(&from[..tail.len()]);
    let (nibbles, from) = from[tail.len()..].split_at(escapes.div_ceil(2));
    scratch.rare[..rare].copy_from_slice(from);

    let padded = &mut scratch.escapes[..escapes.next_multiple_of(ROW)];
    let offset =
        |nibble: u8| nibble.wrapping_sub(if nibble < NIBBLES_BELOW { NIBBLES_BELOW } else { NIBBLES_BELOW - ESCAPE });
    for (pair, byte) in padded.as_chunks_mut().0.iter_mut().zip(nibbles) {
        *pair = [offset(byte & 15), offset(byte >> 4)];
    }
    padded[escapes..].fill(0);
    let mut rare_used = 0;
    for vector in padded.chunks_exact_mut(V::LEN) {
        let (offsets, count) = V::load(vector).replace(offset(RARE), &scratch.rare[rare_used..]);
        offsets.store(vector);
        rare_used += count;
    }
    let used = for_float!(float, decode_blocks(base, blocks, values, &scratch.escapes));
    if (used, rare_used) == (escapes, rare) { Ok(()) } else { Err(Malformed) }
}

/// Counts the escapes.
#[inline(always)]
fn encode_blocks<V: Vector, const BYTES: usize, const REST: usize>(
    base: u8,
    from: &[u8],
    to: &mut [u8],
    escapes: &mut [u8],
) -> usize {
    let (mut codes, mut rests, mut count) = (Rows([0; BLOCK]), Rows([0; BLOCK]), 0);
    let coded = to.chunks_exact_mut((CODE_BITS + REST + 8 * (BYTES - 1)) * ROW);
    for (from, to) in from.chunks_exact(BLOCK * BYTES).zip(coded) {
        prefetch::<V>(from);
        let (packed, lows) = to.split_at_mut((CODE_BITS + REST) * ROW);
        for at in (0..BLOCK / V::LEN).map(|vector| vector * V::LEN) {
            let first = V::load(&from[at * BYTES..]);
            let top = if BYTES == 2 {
                let [low, high] = V::split([first, V::load(&from[2 * at + V::LEN..])]);
                low.store(&mut lows[at..]);
                high
            } else {
                first.shl(1).or(first.shr(7))
            };
            let offsets = top.shr(REST).sub(V::splat(base));
            let code = offsets.least(V::splat(ESCAPE));
            count += offsets.collect(code, ESCAPE, &mut escapes[count..]);
            code.store(&mut codes.0[at..]);
            top.and(V::splat((1 << REST) - 1)).store(&mut rests.0[at..]);
        }
        codes.pack::<V, CODE_BITS>(packed);
        rests.pack::<V, REST>(&mut packed[CODE_BITS * ROW..]);
    }
    count
}

/// Counts the escapes.
#[inline(always)]
fn decode_blocks<V: Vector, const BYTES: usize, const REST: usize>(
    base: u8,
    from: &[u8],
    to: &mut [u8],
    escapes: &[u8],
) -> usize {
    let (mut codes, mut rests, mut count) = (Rows([0; BLOCK]), Rows([0; BLOCK]), 0);
    let coded = from.chunks_exact((CODE_BITS + REST + 8 * (BYTES - 1)) * ROW);
    for (from, to) in coded.zip(to.chunks_exact_mut(BLOCK * BYTES)) {
        prefetch::<V>(from);
        let (packed, lows) = from.split_at((CODE_BITS + REST) * ROW);
        codes.unpack::<V, CODE_BITS>(packed);
        rests.unpack::<V, REST>(&packed[CODE_BITS * ROW..]);
        for at in (0..BLOCK / V::LEN).map(|vector| vector * V::LEN) {
            let (offsets, used) = V::load(&codes.0[at..]).replace(ESCAPE, &escapes[count..]);
            count += used;
            let exponents = offsets.add(V::splat(base));
            let top = if REST == 0 { exponents } else { exponents.shl(REST).or(V::load(&rests.0[at..])) };
            if BYTES == 2 {
                let [first, second] = V::join([V::load(&lows[at..]), top]);
                first.store(&mut to[2 * at..]);
                second.store(&mut to[2 * at + V::LEN..]);
            } else {
                top.shr(1).or(top.shl(7)).store(&mut to[at..]);
            }
        }
    }
    count
}

#[inline(always)]
fn prefetch<V: Vector>(block: &[u8]) {
    for line in 0..block.len() / 64 {
        V::prefetch(block.as_ptr().wrapping_add(PREFETCH + 64 * line));
    }
}

/// A field of a few bits for each value of a block. Packed, the eight fields of a column follow one another down the
/// same column, so a vector of any width moves them with shifts alone.
#[repr(align(64))]
struct Rows([u8; BLOCK]);

impl Rows {
    #[inline(always)]
    fn pack<V: Vector, const BITS: usize>(&self, to: &mut [u8]) {
        for column in (0..if BITS == 0 { 0 } else { ROW / V::LEN }).map(|vector| vector * V::LEN) {
            let mut packed = [V::splat(0); ROWS];
            for row in 0..ROWS {
                let (field, at, shift) = (V::load(&self.0[row * ROW + column..]), row * BITS / 8, row * BITS % 8);
                packed[at] = packed[at].or(field.shl(shift));
                if shift + BITS > 8 {
                    packed[at + 1] = field.shr(8 - shift);
                }
            }
            for (row, vector) in packed[..BITS].iter().enumerate() {
                vector.store(&mut to[row * ROW + column..]);
            }
        }
    }

    #[inline(always)]
    fn unpack<V: Vector, const BITS: usize>(&mut self, from: &[u8]) {
        for column in (0..if BITS == 0 { 0 } else { ROW / V::LEN }).map(|vector| vector * V::LEN) {
            for row in 0..ROWS {
                let (at, shift) = (row * BITS / 8 * ROW + column, row * BITS % 8);
                let mut field = V::load(&from[at..]).shr(shift);
                if shift + BITS > 8 {
                    field = field.or(V::load(&from[at + ROW..]).shl(8 - shift));
                }
                field.and(V::splat((1 << BITS) - 1)).store(&mut self.0[row * ROW + column..]);
            }
        }
    }
}
