//! What the index knows a key by: 128 bits of its BLAKE3.
//!
//! The `blake3` crate hashes one short text at a time, and waits for each step's result: 85 ns for every 64 bytes on
//! Zen 5, which was most of a lookup. So a request's keys are hashed here, side by side in the lanes of a vector.

use std::array::from_fn;

use smallvec::SmallVec;

pub const LANES: usize = 16;
/// Fewer texts are quicker one by one.
const FEWEST: usize = 3;
/// Of 64 bytes. A longer text goes to the crate.
const MOST_BLOCKS: usize = 4;

/// The constants of BLAKE3's specification.
const IV: [u32; 8] =
    [0x6a09_e667, 0xbb67_ae85, 0x3c6e_f372, 0xa54f_f53a, 0x510e_527f, 0x9b05_688c, 0x1f83_d9ab, 0x5be0_cd19];
const PERMUTATION: [usize; 16] = [2, 6, 3, 10, 7, 0, 4, 13, 1, 11, 12, 5, 9, 14, 15, 8];
const CHUNK_START: u32 = 1;
const CHUNK_END_AND_ROOT: u32 = 2 | 8;

type Lanes = [u32; LANES];
type Texts = [[u8; 64 * MOST_BLOCKS]; LANES];

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct KeyHash(pub(super) [u64; 2]);

impl KeyHash {
    pub fn of(key: &[u8]) -> Self {
        let hash = blake3::hash(key);
        Self([0, 1].map(|word| u64::from_le_bytes(hash.as_bytes().as_chunks().0[word])))
    }

    /// Of up to `LANES` keys, each after `prefix`.
    pub fn of_each<'a>(prefix: &str, keys: impl ExactSizeIterator<Item = &'a str> + Clone) -> SmallVec<[Self; LANES]> {
        let (count, start) = (keys.len(), prefix.len());
        if count < FEWEST || keys.clone().any(|key| start + key.len() > 64 * MOST_BLOCKS) {
            return keys.map(|key| Self::of([prefix, key].concat().as_bytes())).collect();
        }
        let (mut texts, mut lens): (Texts, Lanes) = ([[0; _]; _], [0; _]);
        for ((text, len), key) in texts.iter_mut().zip(&mut lens).zip(keys) {
            text[..start].copy_from_slice(prefix.as_bytes());
            text[start..][..key.len()].copy_from_slice(key.as_bytes());
            *len = (start + key.len()) as u32;
        }
        let words = hash_with_widest_vectors(&texts, &lens);
        let pair = |at: usize, lane: usize| u64::from(words[at + 1][lane]) << 32 | u64::from(words[at][lane]);
        SmallVec::from_buf_and_len(from_fn(|lane| Self([pair(0, lane), pair(2, lane)])), count)
    }
}

fn hash_with_widest_vectors(texts: &Texts, lens: &Lanes) -> [Lanes; 8] {
    #[cfg(target_arch = "x86_64")]
    {
        #[target_feature(enable = "avx512f")]
        fn avx512(texts: &Texts, lens: &Lanes) -> [Lanes; 8] {
            hash(texts, lens)
        }
        #[target_feature(enable = "avx2")]
        fn avx2(texts: &Texts, lens: &Lanes) -> [Lanes; 8] {
            hash(texts, lens)
        }
        if is_x86_feature_detected!("avx2") {
            // SAFETY: each is called only if the processor has its instructions.
            return unsafe {
                if is_x86_feature_detected!("avx512f") { avx512(texts, lens) } else { avx2(texts, lens) }
            };
        }
    }
    hash(texts, lens)
}

/// Each text is one chunk, and so the root. The compiler turns the loops over lanes into vector instructions.
#[inline(always)]
fn hash(texts: &Texts, lens: &Lanes) -> [Lanes; 8] {
    let mut chain = IV.map(|word| [word; LANES]);
    for block in 0..(lens.iter().fold(1, |most, len| most.max(*len)).div_ceil(64) as usize).min(MOST_BLOCKS) {
        let word_of = |lane: usize, word: usize| u32::from_le_bytes(texts[lane].as_chunks().0[16 * block + word]);
        let message: [Lanes; 16] = from_fn(|word| from_fn(|lane| word_of(lane, word)));
        let left: Lanes = from_fn(|lane| lens[lane].saturating_sub(64 * block as u32));
        let mut state = [[0; LANES]; 16];
        state[..8].copy_from_slice(&chain);
        (0..4).for_each(|word| state[8 + word] = [IV[word]; LANES]);
        for lane in 0..LANES {
            state[14][lane] = left[lane].min(64);
            state[15][lane] = u32::from(block == 0) * CHUNK_START + u32::from(left[lane] <= 64) * CHUNK_END_AND_ROOT;
        }
        let mut order: [usize; 16] = from_fn(|word| word);
        for _ in 0..7 {
            round(&mut state, &order.map(|word| message[word % 16]));
            order = PERMUTATION.map(|place| order[place]);
        }
        for (word, chained) in chain.iter_mut().enumerate() {
            let next = |lane: usize| state[word][lane] ^ state[word + 8][lane];
            *chained = from_fn(|lane| if block == 0 || left[lane] > 0 { next(lane) } else { chained[lane] });
        }
    }
    chain
}

#[inline(always)]
fn round(state: &mut [Lanes; 16], message: &[Lanes; 16]) {
    for lane in 0..LANES {
        // The four columns, and then the four diagonals.
        for step in 0..8 {
            let [a, b, c, d] = from_fn(|row| 4 * row + (step + row * (step / 4)) % 4);
            for (half, [first, second]) in [[16, 12], [8, 7]].into_iter().enumerate() {
                state[a][lane] =
                    state[a][lane].wrapping_add(state[b][lane]).wrapping_add(message[2 * step + half][lane]);
                state[d][lane] = (state[d][lane] ^ state[a][lane]).rotate_right(first);
                state[c][lane] = state[c][lane].wrapping_add(state[d][lane]);
                state[b][lane] = (state[b][lane] ^ state[c][lane]).rotate_right(second);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn keys_side_by_side_have_the_crates_hashes() {
        let mut random = fastrand::Rng::with_seed(8);
        for longest in (0..400).chain([1024]) {
            let (count, cut) = (random.usize(..=LANES), random.usize(..=longest.min(30)));
            let lens: Vec<_> =
                (0..count).map(|lane| if lane == 0 { longest } else { random.usize(cut..=longest) }).collect();
            let mut text = |len| std::iter::repeat_with(|| random.alphanumeric()).take(len).collect::<String>();
            let (prefix, keys): (_, Vec<_>) = (text(cut), lens.iter().map(|len| text(len - cut)).collect());
            let expected: Vec<_> = keys.iter().map(|key| KeyHash::of([&*prefix, key].concat().as_bytes())).collect();
            assert_eq!(KeyHash::of_each(&prefix, keys.iter().map(String::as_str))[..], expected);
        }
    }
}
