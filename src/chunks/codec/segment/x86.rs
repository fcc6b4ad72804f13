//! AVX-512 with VBMI2, as from Ice Lake and Zen 4 on, and AVX2.

use std::arch::x86_64::*;

use super::vector::{SET_BITS, Vector, methods};

#[derive(Clone, Copy)]
pub struct Avx512(__m512i);

#[derive(Clone, Copy)]
pub struct Avx2(__m256i);

/// Which byte of two vectors each byte of `split`'s result comes from, and then each of `join`'s.
static PLACES: [[u8; 128]; 2] = {
    let (mut places, mut at) = ([[0; 128]; 2], 0);
    while at < 128 {
        let split = at % 2 * 64 + at / 2;
        (places[0][split], places[1][at]) = (at as u8, split as u8);
        at += 1;
    }
    places
};

impl Avx512 {
    methods! {
        permute(a: __m512i, b: __m512i, places: &[u8; 128]) -> [__m512i; 2] = [
            _mm512_permutex2var_epi8(a, Self::load(places).0, b),
            _mm512_permutex2var_epi8(a, Self::load(&places[64..]).0, b),
        ];
    }
}

impl Vector for Avx512 {
    const LEN: usize = 64;

    methods! {
        load(from: &[u8]) -> Self = Self(_mm512_loadu_si512(from[..64].as_ptr().cast()));
        store(self, to: &mut [u8]) = _mm512_storeu_si512(to[..64].as_mut_ptr().cast(), self.0);
        splat(byte: u8) -> Self = Self(_mm512_set1_epi8(byte as i8));
        and(self, other: Self) -> Self = Self(_mm512_and_si512(self.0, other.0));
        or(self, other: Self) -> Self = Self(_mm512_or_si512(self.0, other.0));
        add(self, other: Self) -> Self = Self(_mm512_add_epi8(self.0, other.0));
        sub(self, other: Self) -> Self = Self(_mm512_sub_epi8(self.0, other.0));
        least(self, other: Self) -> Self = Self(_mm512_min_epu8(self.0, other.0));
        shl(self, bits: usize) -> Self =
            Self(_mm512_sll_epi16(self.0, _mm_cvtsi32_si128(bits as i32))).and(Self::splat(0xff << bits));
        shr(self, bits: usize) -> Self =
            Self(_mm512_srl_epi16(self.0, _mm_cvtsi32_si128(bits as i32))).and(Self::splat(0xff >> bits));
        prefetch(address: *const u8) = _mm_prefetch::<_MM_HINT_T0>(address.cast());
        split(pairs: [Self; 2]) -> [Self; 2] = {
            let [Self(a), Self(b)] = pairs;
            let [low, high] = Self::permute(_mm512_shldi_epi16::<1>(a, a), _mm512_shldi_epi16::<1>(b, b), &PLACES[0]);
            [Self(low), Self(high)]
        };
        join(halves: [Self; 2]) -> [Self; 2] = {
            let [a, b] = Self::permute(halves[0].0, halves[1].0, &PLACES[1]);
            [Self(_mm512_shrdi_epi16::<1>(a, a)), Self(_mm512_shrdi_epi16::<1>(b, b))]
        };
        collect(self, keys: Self, key: u8, to: &mut [u8]) -> usize = {
            let mask = _mm512_cmpeq_epi8_mask(keys.0, Self::splat(key).0);
            // Compressing straight to memory is very slow on Zen 4.
            Self(_mm512_mask_compress_epi8(self.0, mask, self.0)).store(to);
            mask.count_ones() as usize
        };
        replace(self, key: u8, from: &[u8]) -> (Self, usize) = {
            let mask = _mm512_cmpeq_epi8_mask(self.0, Self::splat(key).0);
            (Self(_mm512_mask_expand_epi8(self.0, mask, Self::load(from).0)), mask.count_ones() as usize)
        };
    }
}

impl Avx2 {
    methods! {
        rotate_pairs(pairs: __m256i, bits: i32) -> __m256i = _mm256_or_si256(
            _mm256_sll_epi16(pairs, _mm_cvtsi32_si128(bits)),
            _mm256_srl_epi16(pairs, _mm_cvtsi32_si128(16 - bits)),
        );
    }
}

impl Vector for Avx2 {
    const LEN: usize = 32;

    methods! {
        load(from: &[u8]) -> Self = Self(_mm256_loadu_si256(from[..32].as_ptr().cast()));
        store(self, to: &mut [u8]) = _mm256_storeu_si256(to[..32].as_mut_ptr().cast(), self.0);
        splat(byte: u8) -> Self = Self(_mm256_set1_epi8(byte as i8));
        and(self, other: Self) -> Self = Self(_mm256_and_si256(self.0, other.0));
        or(self, other: Self) -> Self = Self(_mm256_or_si256(self.0, other.0));
        add(self, other: Self) -> Self = Self(_mm256_add_epi8(self.0, other.0));
        sub(self, other: Self) -> Self = Self(_mm256_sub_epi8(self.0, other.0));
        least(self, other: Self) -> Self = Self(_mm256_min_epu8(self.0, other.0));
        shl(self, bits: usize) -> Self =
            Self(_mm256_sll_epi16(self.0, _mm_cvtsi32_si128(bits as i32))).and(Self::splat(0xff << bits));
        shr(self, bits: usize) -> Self =
            Self(_mm256_srl_epi16(self.0, _mm_cvtsi32_si128(bits as i32))).and(Self::splat(0xff >> bits));
        prefetch(address: *const u8) = _mm_prefetch::<_MM_HINT_T0>(address.cast());
        split(pairs: [Self; 2]) -> [Self; 2] = {
            let (a, b) = (Self::rotate_pairs(pairs[0].0, 1), Self::rotate_pairs(pairs[1].0, 1));
            let byte = _mm256_set1_epi16(0xff);
            let low = _mm256_packus_epi16(_mm256_and_si256(a, byte), _mm256_and_si256(b, byte));
            let high = _mm256_packus_epi16(_mm256_srli_epi16::<8>(a), _mm256_srli_epi16::<8>(b));
            [Self(_mm256_permute4x64_epi64::<0xd8>(low)), Self(_mm256_permute4x64_epi64::<0xd8>(high))]
        };
        join(halves: [Self; 2]) -> [Self; 2] = {
            let low = _mm256_permute4x64_epi64::<0xd8>(halves[0].0);
            let high = _mm256_permute4x64_epi64::<0xd8>(halves[1].0);
            let (a, b) = (_mm256_unpacklo_epi8(low, high), _mm256_unpackhi_epi8(low, high));
            [Self(Self::rotate_pairs(a, 15)), Self(Self::rotate_pairs(b, 15))]
        };
        collect(self, keys: Self, key: u8, to: &mut [u8]) -> usize = {
            let mask = _mm256_movemask_epi8(_mm256_cmpeq_epi8(keys.0, Self::splat(key).0)) as u32;
            let (low, high) = (_mm256_castsi256_si128(self.0), _mm256_extracti128_si256::<1>(self.0));
            let eights = [low, _mm_unpackhi_epi64(low, low), high, _mm_unpackhi_epi64(high, high)];
            let (to, mut count) = (&mut to[..32], 0);
            for (eight, mask) in eights.into_iter().zip(mask.to_le_bytes()) {
                let chosen = _mm_shuffle_epi8(eight, _mm_cvtsi64_si128(SET_BITS[usize::from(mask)] as i64));
                _mm_storel_epi64(to[count..count + 8].as_mut_ptr().cast(), chosen);
                count += mask.count_ones() as usize;
            }
            count
        };
        replace(self, key: u8, from: &[u8]) -> (Self, usize) = {
            let is_key = _mm256_cmpeq_epi8(self.0, Self::splat(key).0);
            let (mask, from) = (_mm256_movemask_epi8(is_key) as u32, &from[..32]);
            let second = &from[(mask as u16).count_ones() as usize..][..16];
            let next = _mm256_loadu2_m128i(second.as_ptr().cast(), from.as_ptr().cast());
            // Minus the number of keys up to each byte, within its half.
            let mut sums = _mm256_add_epi8(is_key, _mm256_slli_epi64::<8>(is_key));
            sums = _mm256_add_epi8(sums, _mm256_slli_epi64::<16>(sums));
            sums = _mm256_add_epi8(sums, _mm256_slli_epi64::<32>(sums));
            let eighth = _mm256_set_epi64x(0x0707_0707_0707_0707, -1, 0x0707_0707_0707_0707, -1);
            sums = _mm256_add_epi8(sums, _mm256_shuffle_epi8(sums, eighth));
            let spread = _mm256_shuffle_epi8(next, _mm256_sub_epi8(is_key, sums));
            (Self(_mm256_blendv_epi8(self.0, spread, is_key)), mask.count_ones() as usize)
        };
    }
}
