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
pub const BLOCK: usize = 8 << 10;
/// The loops copy two cache lines at a time.
pub const LINES: usize = 128;

#[repr(align(64))]
pub struct Room(pub MaybeUninit<[u8; BLOCK]>);

/// Whole `LINES` that go to the start of a cache line. The bytes at `ahead`, which may be anywhere, are prefetched meanwhile.
#[cfg_attr(not(target_arch = "x86_64"), expect(dead_code))]
pub struct Run {
    pub from: *const u8,
    pub to: *mut u8,
    pub len: usize,
    pub ahead: *const u8,
}

/// Copies at least one run, and adds them to a checksum.
pub type SummingLoop = unsafe fn(&[Run], &mut Crc);

/// The fastest that this processor has.
pub fn summing_loop(_streams: bool) -> Option<SummingLoop> {
    cfg_select! {
        target_arch = "x86_64" => x86::summing_loops(_streams).next(),
        _ => None,
    }
}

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
    if let Some(store_summed) = summing_loop(streams).filter(|_| len >= SHORTEST_LOOP) {
        let (head, mut first) = (to.align_offset(64), [0; 64]);
        let (middle, tail) = ((len - head) / LINES * LINES, (len - head) % LINES);
        // SAFETY: the instructions are present, and the middle is whole cache lines within `to`.
        unsafe {
            // The lines at the ends must be read before they are written, which can go on during the loop.
            [0, head + middle, len - 1].iter().for_each(|at| x86::prefetch(to.add(*at)));
            opaque(from, first.as_mut_ptr(), head);
            crc.iter_mut().for_each(|crc| crc.update(&first[..head]));
            let run =
                Run { from: from.add(head), to: to.add(head), len: middle, ahead: from.wrapping_add(x86::PREFETCH) };
            match (&mut crc, streams) {
                (Some(crc), _) => store_summed(&[run], crc),
                (None, true) => x86::store::<true>(run),
                (None, false) => x86::store::<false>(run),
            }
            opaque(first.as_ptr(), to, head);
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
    let mut room = Room(MaybeUninit::uninit());
    for at in (0..len).step_by(BLOCK) {
        let (own, len) = (room.0.as_mut_ptr().cast::<u8>(), BLOCK.min(len - at));
        // SAFETY: the block lies within `from`, and the slice within what has been copied.
        let block = unsafe {
            if len == BLOCK && summing_loop(false).is_some() {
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

pub unsafe fn opaque(from: *const u8, to: *mut u8, len: usize) {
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

/// Fetches what `to_cold` would wait for at the start of a copy from here, which may be anywhere.
pub fn prefetch_start(_from: *const u8) {
    #[cfg(target_arch = "x86_64")]
    (0..x86::PREFETCH).step_by(64).for_each(|at| x86::prefetch(_from.wrapping_add(at)));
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

    use super::{Crc, LINES, Run, SummingLoop};

    type Block = [u8; LINES];

    /// How far ahead of the copy its source is fetched.
    pub const PREFETCH: usize = 1024;

    #[inline(always)]
    pub fn prefetch(address: *const u8) {
        // SAFETY: every x86-64 processor has SSE, and a prefetch never faults.
        unsafe { _mm_prefetch::<_MM_HINT_T0>(address.cast()) }
    }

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

    /// Both ends of the run must be valid.
    #[target_feature(enable = "avx2")]
    pub unsafe fn store<const STREAMS: bool>(Run { from, to, len, ahead }: Run) {
        for start in (0..len).step_by(LINES) {
            prefetch(ahead.wrapping_add(start));
            prefetch(ahead.wrapping_add(start + 64));
            for at in (0..4).map(|vector| start + 32 * vector) {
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
            unsafe fn $name<const STREAMS: bool>(runs: &[Run], crc: &mut Crc) {
                type Vectors = [$vector; size_of::<Block>() / size_of::<$vector>()];
                // SAFETY: any bytes are valid vectors, and any vectors valid bytes. The rest is the caller's promise.
                unsafe {
                    // x^1055 and x^991 modulo the polynomial, reflected: they move the halves of a lane one block onward.
                    let factors = transmute::<[[u64; 2]; 8], Vectors>([[0x6992_cea2, 0x0d3b_6092]; 8])[0];
                    let mut first = [0; 32];
                    first[0] = !crc.value;
                    let mut carried = transmute::<[u32; 32], Vectors>(first);
                    let mut folded = carried;
                    for &Run { from, to, len, ahead } in runs {
                        for start in (0..len).step_by(LINES) {
                            prefetch(ahead.wrapping_add(start));
                            prefetch(ahead.wrapping_add(start + 64));
                            for at in 0..folded.len() {
                                let offset = start + at * size_of::<$vector>();
                                let vector: $vector = copy_vector!($register, from.add(offset), to.add(offset));
                                folded[at] = $xor(carried[at], vector);
                                carried[at] = $xor(
                                    $multiply::<0x00>(folded[at], factors),
                                    $multiply::<0x11>(folded[at], factors),
                                );
                            }
                        }
                        crc.len += len as u64;
                    }
                    // The earlier value is in `folded` already, so this starts from a register of zeros.
                    *crc = Crc { value: !0, len: crc.len - LINES as u64 };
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
            let (from, to) = (blocks.as_ptr().cast::<u8>(), room.0.as_mut_ptr().cast::<u8>());
            let run = |at, len| super::Run { from: from.wrapping_add(at), to: to.wrapping_add(at), len, ahead: from };
            // SAFETY: the room is aligned, and as large as the blocks.
            unsafe { store_summed(&[run(0, 256), run(256, 896)], &mut crc) };
            super::fence();
            assert!(room.0 == blocks && crc == Crc::of_bytes(&[b"head", blocks.as_flattened()].concat()));
        }
    }
}
