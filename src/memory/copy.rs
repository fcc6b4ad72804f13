//! Copies to cold memory, with the checksum fused in. Non-temporal stores neither read the destination nor evict the source.
//!
//! A put may reuse a cache's pages while a get copies them, which the get finds out afterwards. Rust allows no such race
//! on a slice or a plain load or store, so both ends are touched only in assembly.

use std::arch::asm;
use std::mem::MaybeUninit;

use super::Crc;

/// Below this, the unaligned ends cost more than the loop saves.
#[cfg(target_arch = "x86_64")]
const SHORTEST_LOOP: usize = 1024;
/// It stays in the first-level cache.
const BLOCK: usize = 8 << 10;

/// Copies `len` bytes, and adds them to `crc`. Other threads are sure to see them only after `fence`, which must be
/// called on this same thread.
///
/// # Safety
/// Both must be valid for `len` bytes, and not overlap.
#[cfg_attr(not(target_arch = "x86_64"), expect(unused_variables, unused_mut))]
pub unsafe fn to_cold(from: *const u8, to: *mut u8, len: usize, mut crc: Option<&mut Crc>, streams: bool) {
    // SAFETY: it is given only parts of the whole.
    let copy = |start: usize, len: usize, crc: Option<&mut Crc>| unsafe {
        match crc {
            None => opaque(from.add(start), to.add(start), len),
            crc => by_blocks(from.add(start), len, crc, |at, bytes| {
                opaque(bytes.as_ptr(), to.add(start + at), bytes.len())
            }),
        }
    };
    #[cfg(target_arch = "x86_64")]
    if let Some(store_summed) = x86::summing_loops(streams).next().filter(|_| len >= SHORTEST_LOOP) {
        let head = to.align_offset(64);
        let (blocks, tail) = ((len - head) / x86::BLOCK, (len - head) % x86::BLOCK);
        copy(0, head, crc.as_deref_mut());
        // SAFETY: the instructions are present, and the blocks land on whole cache lines within `to`.
        unsafe {
            let (from, to) = (from.add(head), to.add(head));
            match (&mut crc, streams) {
                (Some(crc), _) => store_summed(from, to, blocks, crc),
                (None, true) => x86::store::<true>(from, to, blocks),
                (None, false) => x86::store::<false>(from, to, blocks),
            }
        }
        return copy(len - tail, tail, crc);
    }
    copy(0, len, crc);
}

/// Gives `take` a copy of each block in turn, with its offset, and adds those to `crc`.
///
/// # Safety
/// `from` must be valid for `len` bytes.
pub unsafe fn by_blocks(from: *const u8, len: usize, mut crc: Option<&mut Crc>, mut take: impl FnMut(usize, &[u8])) {
    #[repr(align(64))]
    struct Room(MaybeUninit<[u8; BLOCK]>);
    let mut room = Room(MaybeUninit::uninit());
    for at in (0..len).step_by(BLOCK) {
        let (own, len) = (room.0.as_mut_ptr().cast::<u8>(), BLOCK.min(len - at));
        // SAFETY: the block lies within `from`, and the slice within what has been copied.
        let block = unsafe {
            #[cfg(target_arch = "x86_64")]
            if len == BLOCK && x86::summing_loops(false).next().is_some() {
                to_cold(from.add(at), own, len, crc.as_deref_mut(), false);
                take(at, std::slice::from_raw_parts(own, len));
                continue;
            }
            opaque(from.add(at), own, len);
            std::slice::from_raw_parts(own, len)
        };
        crc.iter_mut().for_each(|crc| crc.update(block));
        take(at, block);
    }
}

unsafe fn opaque(from: *const u8, to: *mut u8, len: usize) {
    if len == 0 {
        return;
    }
    // SAFETY: the caller's promise.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        asm!("rep movsb", inout("rsi") from => _, inout("rdi") to => _, inout("rcx") len => _, options(nostack, preserves_flags));
        #[cfg(target_arch = "aarch64")]
        asm!("blr {}", in(reg) libc::memcpy, in("x0") to, in("x1") from, in("x2") len, clobber_abi("C"));
        #[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
        to.copy_from_nonoverlapping(from, len);
    }
}

pub fn fence() {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: every x86-64 processor has SSE.
    unsafe {
        std::arch::x86_64::_mm_sfence();
    }
}

#[cfg(target_arch = "x86_64")]
mod x86 {
    use std::arch::asm;
    use std::arch::x86_64::*;
    use std::mem::transmute;

    use super::Crc;

    /// Two cache lines.
    pub const BLOCK: usize = 128;
    type Block = [u8; BLOCK];
    type SummingLoop = unsafe fn(*const u8, *mut u8, usize, &mut Crc);

    /// How far ahead of the copy its source is fetched.
    const PREFETCH: usize = 1024;

    /// Copies one vector to an aligned place, and gives it.
    macro_rules! copy_vector {
        ($register:ident, $from:expr, $to:expr) => {{
            let vector;
            if STREAMS {
                asm!("vmovups {0}, [{1}]", "vmovntps [{2}], {0}", out($register) vector, in(reg) $from, in(reg) $to, options(nostack, preserves_flags));
            } else {
                asm!("vmovups {0}, [{1}]", "vmovaps [{2}], {0}", out($register) vector, in(reg) $from, in(reg) $to, options(nostack, preserves_flags));
            }
            vector
        }};
    }

    /// `to` must be aligned to a cache line, and both valid for all the blocks.
    #[target_feature(enable = "avx2")]
    pub unsafe fn store<const STREAMS: bool>(from: *const u8, to: *mut u8, blocks: usize) {
        for block in 0..blocks {
            for line in [0, 64] {
                _mm_prefetch::<_MM_HINT_T0>(from.wrapping_add(block * BLOCK + PREFETCH + line).cast());
            }
            for at in [0, 32, 64, 96].map(|at| block * BLOCK + at) {
                // SAFETY: the caller's promise.
                let _: __m256i = unsafe { copy_vector!(ymm_reg, from.add(at), to.add(at)) };
            }
        }
    }

    /// The checksum is worked out while the copy waits for memory. Each step folds two blocks into one that has the same
    /// CRC-32C.
    macro_rules! summing_loop {
        ($name:ident, $features:literal, $vector:ty, $multiply:ident, $xor:ident, $register:ident) => {
            #[target_feature(enable = $features)]
            unsafe fn $name<const STREAMS: bool>(from: *const u8, to: *mut u8, blocks: usize, crc: &mut Crc) {
                type Vectors = [$vector; size_of::<Block>() / size_of::<$vector>()];
                // SAFETY: any bytes are valid vectors, and any vectors valid bytes. The rest is the caller's promise.
                unsafe {
                    // x^1055 and x^991 modulo the polynomial, reflected: they move the halves of a lane one block onward.
                    let factors = transmute::<[[u64; 2]; 8], Vectors>([[0x6992_cea2, 0x0d3b_6092]; 8])[0];
                    let mut first = [0; 32];
                    first[0] = !crc.value;
                    let mut carried = transmute::<[u32; 32], Vectors>(first);
                    let mut folded = carried;
                    for start in (0..blocks).map(|block| block * BLOCK) {
                        for line in [0, 64] {
                            _mm_prefetch::<_MM_HINT_T0>(from.wrapping_add(start + PREFETCH + line).cast());
                        }
                        for at in 0..folded.len() {
                            let offset = start + at * size_of::<$vector>();
                            let vector: $vector = copy_vector!($register, from.add(offset), to.add(offset));
                            folded[at] = $xor(carried[at], vector);
                            carried[at] =
                                $xor($multiply::<0x00>(folded[at], factors), $multiply::<0x11>(folded[at], factors));
                        }
                    }
                    // The earlier value is in `folded` already, so this starts from a register of zeros.
                    *crc = Crc { value: !0, len: crc.len + ((blocks - 1) * BLOCK) as u64 };
                    crc.update(&transmute::<Vectors, Block>(folded));
                }
            }
        };
    }

    summing_loop!(summed_512, "avx2,avx512f,vpclmulqdq", __m512i, _mm512_clmulepi64_epi128, _mm512_xor_si512, zmm_reg);
    summing_loop!(summed_256, "avx2,vpclmulqdq", __m256i, _mm256_clmulepi64_epi128, _mm256_xor_si256, ymm_reg);
    summing_loop!(summed_128, "avx2,pclmulqdq", __m128i, _mm_clmulepi64_si128, _mm_xor_si128, xmm_reg);

    /// Those that this processor can run, fastest first. On Zen 5 they copy 23, 14 and 9.5 GiB/s from the cache.
    pub fn summing_loops(streams: bool) -> impl Iterator<Item = SummingLoop> {
        let (avx2, wide) = (is_x86_feature_detected!("avx2"), is_x86_feature_detected!("vpclmulqdq"));
        let loops: [(bool, [SummingLoop; 2]); 3] = [
            (wide && is_x86_feature_detected!("avx512f"), [summed_512::<false>, summed_512::<true>]),
            (wide, [summed_256::<false>, summed_256::<true>]),
            (is_x86_feature_detected!("pclmulqdq"), [summed_128::<false>, summed_128::<true>]),
        ];
        loops.into_iter().filter(move |(runs, _)| avx2 && *runs).map(move |(_, both)| both[usize::from(streams)])
    }
}

#[cfg(test)]
mod tests {
    use super::Crc;

    #[test]
    fn any_length_and_alignment_is_copied_and_summed_exactly() {
        let mut random = fastrand::Rng::with_seed(5);
        let source: Vec<u8> = (0..4200).map(|_| random.u8(1..)).collect();
        for _ in 0..2000 {
            let (from, at) = (&source[random.usize(..64)..][..random.usize(..4096)], random.usize(..128));
            let (mut actual, mut expected) = (vec![0; 4400], vec![0; 4400]);
            expected[at..at + from.len()].copy_from_slice(from);
            let mut crc = random.bool().then(|| Crc::of_bytes(&source[..at]));
            // SAFETY: `actual` has room for the longest copy at the largest offset.
            unsafe {
                super::to_cold(from.as_ptr(), actual.as_mut_ptr().add(at), from.len(), crc.as_mut(), random.bool())
            };
            super::fence();
            assert!(actual == expected);
            assert!(crc.is_none_or(|crc| crc == Crc::of_bytes(&[&source[..at], from].concat())));
        }
    }

    #[test]
    #[cfg(target_arch = "x86_64")]
    fn the_loops_for_older_processors_agree() {
        #[repr(align(64))]
        struct Room([[u8; 128]; 9]);
        let mut random = fastrand::Rng::with_seed(6);
        let blocks: [[u8; 128]; 9] = std::array::from_fn(|_| std::array::from_fn(|_| random.u8(..)));
        for store_summed in [false, true].into_iter().flat_map(super::x86::summing_loops) {
            let (mut room, mut crc) = (Room([[0; 128]; 9]), Crc::of_bytes(b"head"));
            // SAFETY: the room is aligned, and as large as the blocks.
            unsafe { store_summed(blocks.as_ptr().cast(), room.0.as_mut_ptr().cast(), 9, &mut crc) };
            super::fence();
            assert!(room.0 == blocks && crc == Crc::of_bytes(&[b"head", blocks.as_flattened()].concat()));
        }
    }
}
