use std::arch::aarch64::*;

use super::vector::{SET_BITS, Vector, methods};

#[derive(Clone, Copy)]
pub struct Neon(uint8x16_t);

impl Vector for Neon {
    const LEN: usize = 16;

    methods! {
        load(from: &[u8]) -> Self = Self(vld1q_u8(from[..16].as_ptr()));
        store(self, to: &mut [u8]) = vst1q_u8(to[..16].as_mut_ptr(), self.0);
        splat(byte: u8) -> Self = Self(vdupq_n_u8(byte));
        and(self, other: Self) -> Self = Self(vandq_u8(self.0, other.0));
        or(self, other: Self) -> Self = Self(vorrq_u8(self.0, other.0));
        add(self, other: Self) -> Self = Self(vaddq_u8(self.0, other.0));
        sub(self, other: Self) -> Self = Self(vsubq_u8(self.0, other.0));
        least(self, other: Self) -> Self = Self(vminq_u8(self.0, other.0));
        shl(self, bits: usize) -> Self = Self(vshlq_u8(self.0, vdupq_n_s8(bits as i8)));
        shr(self, bits: usize) -> Self = Self(vshlq_u8(self.0, vdupq_n_s8(-(bits as i8))));
        split(pairs: [Self; 2]) -> [Self; 2] = {
            let (low, high) = (vuzp1q_u8(pairs[0].0, pairs[1].0), vuzp2q_u8(pairs[0].0, pairs[1].0));
            [Self(vsliq_n_u8::<1>(vshrq_n_u8::<7>(high), low)), Self(vsliq_n_u8::<1>(vshrq_n_u8::<7>(low), high))]
        };
        join(halves: [Self; 2]) -> [Self; 2] = {
            let [Self(a), Self(b)] = halves;
            let (low, high) = (vsriq_n_u8::<1>(vshlq_n_u8::<7>(b), a), vsriq_n_u8::<1>(vshlq_n_u8::<7>(a), b));
            [Self(vzip1q_u8(low, high)), Self(vzip2q_u8(low, high))]
        };
        collect(self, keys: Self, key: u8, to: &mut [u8]) -> usize = {
            let weights = vreinterpretq_u8_u64(vdupq_n_u64(0x8040_2010_0804_0201));
            let (bits, mut count) = (vandq_u8(vceqq_u8(keys.0, vdupq_n_u8(key)), weights), 0);
            for (eight, bits) in [(vget_low_u8(self.0), vget_low_u8(bits)), (vget_high_u8(self.0), vget_high_u8(bits))] {
                let places = vcreate_u8(SET_BITS[usize::from(vaddv_u8(bits))]);
                vst1_u8(to[count..count + 8].as_mut_ptr(), vtbl1_u8(eight, places));
                count += usize::from(vaddv_u8(vcnt_u8(bits)));
            }
            count
        };
        replace(self, key: u8, from: &[u8]) -> (Self, usize) = {
            let (is_key, zero) = (vceqq_u8(self.0, vdupq_n_u8(key)), vdupq_n_u8(0));
            // Minus the number of keys up to each byte.
            let mut sums = vaddq_u8(is_key, vextq_u8::<15>(zero, is_key));
            sums = vaddq_u8(sums, vextq_u8::<14>(zero, sums));
            sums = vaddq_u8(sums, vextq_u8::<12>(zero, sums));
            sums = vaddq_u8(sums, vextq_u8::<8>(zero, sums));
            let spread = vqtbl1q_u8(Self::load(from).0, vmvnq_u8(sums));
            (Self(vbslq_u8(is_key, spread, self.0)), vgetq_lane_u8::<15>(sums).wrapping_neg().into())
        };
    }
}
