use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU8};

use fastrand::Rng;

use super::*;

/// Noise whose exponents are near `center`, but for one in `outliers`.
fn values(random: &mut Rng, float: Float, center: u8, outliers: u32, len: usize) -> Vec<u8> {
    let (mut bytes, bits) = (vec![0; len], float.exponent_bits());
    random.fill(&mut bytes);
    for value in bytes.chunks_exact_mut(float.bytes()) {
        if random.u32(..outliers) > 0 {
            let exponent = u16::from(center.wrapping_add(random.u8(..4) + random.u8(..5))) % (1 << bits);
            let (top, mask) = (value.len() - 1, ((1 << bits) - 1) << (15 - bits));
            let [low, high] =
                (u16::from_le_bytes([value[0], value[top]]) & !mask | exponent << (15 - bits)).to_le_bytes();
            (value[0], value[top]) = (low, high);
        }
    }
    bytes
}

fn encoded(bytes: &[u8]) -> Vec<u8> {
    let mut segment = vec![0; bytes.len() + SLACK];
    let len = Codec::fastest().encode(bytes, &mut segment);
    segment[..len].to_vec()
}

/// By every codec, which must agree.
fn decoded(segment: &[u8], len: usize) -> Option<Vec<u8>> {
    let decode = |codec: Codec| {
        let mut bytes = vec![0xa5; len];
        codec.decode(segment, &mut bytes).ok().map(|()| bytes)
    };
    let plain = Codec::available().last().and_then(decode);
    Codec::available().for_each(|codec| assert!(decode(codec) == plain, "{}", codec.name));
    plain
}

#[test]
fn every_codec_writes_what_the_plain_one_does_and_gives_every_bit_back() {
    let (mut random, mut shorter) = (Rng::with_seed(1), 0);
    for round in 0..2000 {
        let len = if round % 10 == 0 { SEGMENT - random.usize(..2) } else { random.usize(..6000) };
        let (float, center, outliers) = (Float::ALL[random.usize(..4)], random.u8(..), 1 << random.u32(..12));
        let bytes = values(&mut random, float, center, outliers, len);
        let base = (usize::from(center) % (1 << float.exponent_bits())) as u8;
        let base = base.wrapping_add([0, 1, random.u8(..20).wrapping_sub(10)][round % 3]);
        let encode = |codec: Codec| {
            let mut segment = vec![0x5a; len + SLACK];
            codec.encode_as(Some((float, base)), &bytes, &mut segment).map(|len| segment[..len].to_vec())
        };
        let plain = Codec::available().last().and_then(encode);
        Codec::available().for_each(|codec| assert!(encode(codec) == plain, "{} in round {round}", codec.name));
        shorter += usize::from(plain.is_some());
        for segment in plain.into_iter().chain([encoded(&bytes)]) {
            assert!(decoded(&segment, len).as_ref() == Some(&bytes), "round {round}");
        }
    }
    assert!(shorter > 700, "{shorter}");
}

#[test]
fn every_value_comes_back_with_nans_infinities_and_subnormals() {
    let mut random = Rng::with_seed(2);
    for (float, first) in
        Float::ALL.into_iter().flat_map(|float| (0..=u16::MAX).step_by(512).map(move |first| (float, first)))
    {
        let mut bytes = values(&mut random, float, 3, u32::MAX, SEGMENT / 2);
        bytes.splice(..1024, (first..=first + 511).flat_map(u16::to_le_bytes));
        let segment = encoded(&bytes);
        assert!(segment.len() < bytes.len() && decoded(&segment, bytes.len()) == Some(bytes));
    }
}

#[test]
fn the_type_is_told_from_the_values_and_noise_is_left_alone() {
    let mut random = Rng::with_seed(3);
    for (float, center) in Float::ALL.into_iter().zip([120, 10, 4, 10]) {
        assert_eq!(guess::<u8>(&values(&mut random, float, center, 50, SEGMENT)).map(|(float, _)| float), Some(float));
    }
    for len in (0..3000).chain([SEGMENT]) {
        let noise = values(&mut random, Float::Bf16, 0, 1, len);
        assert!(!seems_compressible(&noise) && encoded(&noise) == noise);
    }
}

#[test]
fn a_damaged_segment_is_refused_or_decodes_the_same_everywhere() {
    let (mut random, mut refused) = (Rng::with_seed(4), 0);
    for round in 0..4000 {
        let mut len = random.usize(2048..5000);
        let mut segment = encoded(&values(&mut random, Float::ALL[round % 4], 5, 40, len));
        let (place, anywhere) = (random.usize(..6), random.usize(..segment.len()));
        match random.u8(..5) {
            0 => segment[place] = random.u8(..),
            1 => segment[anywhere] ^= 1 << random.u8(..8),
            2 => segment[anywhere..].fill(0xff),
            3 => segment.truncate(anywhere),
            _ => len = random.usize(..SEGMENT + 9),
        }
        refused += usize::from(decoded(&segment, len).is_none());
    }
    assert!((2000..4000).contains(&refused), "{refused}");
}

#[test]
fn a_segment_may_change_while_it_is_decoded() {
    let bytes = values(&mut Rng::with_seed(5), Float::E4m3, 5, 40, SEGMENT);
    let (sound, is_done) = (encoded(&bytes), AtomicBool::new(false));
    let shared: Vec<_> = sound.iter().copied().map(AtomicU8::new).collect();
    std::thread::scope(|scope| {
        scope.spawn(|| {
            while !is_done.load(Relaxed) {
                for flip in [0xff, 0] {
                    shared.iter().zip(&sound).for_each(|(byte, sound)| byte.store(sound | flip, Relaxed));
                }
            }
        });
        let decoder = scope.spawn(|| {
            // SAFETY: the race is what another process does to a cache's pages.
            let segment = unsafe { std::slice::from_raw_parts(shared.as_ptr().cast(), shared.len()) };
            let (mut room, mut refused) = (vec![0; SEGMENT], 0);
            for codec in Codec::available().collect::<Vec<_>>().iter().cycle() {
                refused += usize::from(codec.decode(segment, &mut room).is_err());
                if refused == 20_000 {
                    break;
                }
            }
        });
        let ended = decoder.join();
        is_done.store(true, Relaxed);
        ended.expect("the decoder does not panic");
    });
    assert!(decoded(&sound, SEGMENT) == Some(bytes));
}
