//! Lossless compression of up to 64 KiB of floating-point values. docs/formats.md describes the bytes.
//!
//! Signs and mantissas are noise, and stay as they are. Nineteen in twenty exponents of KV are among seven adjacent ones,
//! so each gets a code of 3 bits. The others are *escapes*, which take a nibble more, and a byte more if they are *rare*.

mod guess;
mod kernels;
#[cfg(target_arch = "aarch64")]
mod neon;
#[cfg(test)]
mod tests;
mod vector;
#[cfg(target_arch = "x86_64")]
mod x86;

use std::cell::RefCell;

use self::guess::{Guess, guess};
use self::kernels::Scratch;

/// The most bytes that a segment holds.
pub const SEGMENT: usize = 64 << 10;
/// What the encoder may write beyond the length of its input.
pub const SLACK: usize = 64;

#[derive(Debug, PartialEq)]
pub struct Malformed;

/// What the values are taken for. Any bytes can be coded as any of these, and only the size differs.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Float {
    Bf16,
    Fp16,
    E4m3,
    E5m2,
}

impl Float {
    const ALL: [Self; 4] = [Self::Bf16, Self::Fp16, Self::E4m3, Self::E5m2];

    const fn bytes(self) -> usize {
        if matches!(self, Self::Bf16 | Self::Fp16) { 2 } else { 1 }
    }

    const fn exponent_bits(self) -> usize {
        [8, 5, 4, 5][self as usize]
    }

    /// Of a value that is no escape.
    const fn coded_bits(self) -> usize {
        8 * self.bytes() - self.exponent_bits() + kernels::CODE_BITS
    }
}

type Encode = unsafe fn(Option<Guess>, &[u8], &mut [u8], &mut Scratch) -> Option<usize>;
type Decode = unsafe fn(&[u8], &mut [u8], &mut Scratch) -> Result<(), Malformed>;

/// The codec in one set of instructions, which this processor has. All of them write the same bytes.
#[derive(Clone, Copy)]
pub struct Codec {
    pub name: &'static str,
    encode: Encode,
    decode: Decode,
}

macro_rules! codec {
    ($name:literal, $vector:ty $(, $features:literal)?) => {{
        $(#[target_feature(enable = $features)])?
        unsafe fn encode(chosen: Option<Guess>, from: &[u8], to: &mut [u8], scratch: &mut Scratch) -> Option<usize> {
            kernels::encode::<$vector>(chosen, from, to, scratch)
        }
        $(#[target_feature(enable = $features)])?
        unsafe fn decode(from: &[u8], to: &mut [u8], scratch: &mut Scratch) -> Result<(), Malformed> {
            kernels::decode::<$vector>(from, to, scratch)
        }
        Codec { name: $name, encode, decode }
    }};
}

thread_local!(static SCRATCH: RefCell<Scratch> = RefCell::default());

impl Codec {
    /// The fastest first, and the plain one last.
    pub fn available() -> impl Iterator<Item = Self> {
        #[cfg(target_arch = "x86_64")]
        let vectors = {
            use std::arch::is_x86_feature_detected as has;
            let avx2 = has!("avx2") && has!("popcnt");
            let avx512 = avx2 && has!("avx512bw") && has!("avx512vbmi") && has!("avx512vbmi2");
            [
                avx512.then_some(codec!("AVX-512", x86::Avx512, "avx512bw,avx512vbmi,avx512vbmi2,popcnt")),
                avx2.then_some(codec!("AVX2", x86::Avx2, "avx2,popcnt")),
            ]
        };
        #[cfg(target_arch = "aarch64")]
        let vectors = [std::arch::is_aarch64_feature_detected!("neon").then_some(codec!("NEON", neon::Neon, "neon"))];
        #[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
        let vectors = [None];
        vectors.into_iter().flatten().chain([codec!("plain", u8)])
    }

    pub fn fastest() -> Self {
        Self::available().next().expect("the plain one runs anywhere")
    }

    /// Gives how many bytes of `to` are the segment: as many as `from` has, if they are those very bytes. `to` must be
    /// longer than `from` by `SLACK`.
    pub fn encode(self, from: &[u8], to: &mut [u8]) -> usize {
        self.encode_as(None, from, to).unwrap_or_else(|| {
            to[..from.len()].copy_from_slice(from);
            from.len()
        })
    }

    fn encode_as(self, chosen: Option<Guess>, from: &[u8], to: &mut [u8]) -> Option<usize> {
        assert!(from.len() <= SEGMENT);
        // SAFETY: `available` has found the instructions.
        SCRATCH.with_borrow_mut(|scratch| unsafe { (self.encode)(chosen, from, to, scratch) })
    }

    /// Fills `to`, which is as long as the original. `from` may hold anything, and another process may be changing it.
    pub fn decode(self, from: &[u8], to: &mut [u8]) -> Result<(), Malformed> {
        if from.len() > to.len() || to.len() > SEGMENT {
            return Err(Malformed);
        }
        if from.len() == to.len() {
            to.copy_from_slice(from);
            return Ok(());
        }
        // SAFETY: `available` has found the instructions.
        SCRATCH.with_borrow_mut(|scratch| unsafe { (self.decode)(from, to, scratch) })
    }
}

/// Judges by a sample of at most 1 KiB.
pub fn seems_compressible(bytes: &[u8]) -> bool {
    guess::<u8>(bytes).is_some()
}
