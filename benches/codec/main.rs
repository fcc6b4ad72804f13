//! Each codec beside `memcpy` on one core, from memory to memory. The file is repeated until no cache can hold it.
//!
//! For each codec it prints the name, the ratio, and the GiB/s of the original when encoding, decoding and copying.

use std::hint::black_box;
use std::time::Instant;

use ferry_segment::{Codec, SEGMENT};

const BYTES: usize = 512 << 20;
const ROUNDS: usize = 5;

fn speed(work: impl FnOnce()) -> f64 {
    let began = Instant::now();
    work();
    BYTES as f64 / f64::from(1 << 30) / began.elapsed().as_secs_f64()
}

fn measure(
    name: &str,
    [original, stored, back]: &mut [Vec<u8>; 3],
    mut encode: impl FnMut(&[u8], &mut [u8]) -> usize,
    mut decode: impl FnMut(&[u8], &mut [u8]),
) {
    let (mut best, mut ends) = ([0f64; 3], Vec::new());
    for _ in 0..ROUNDS {
        let copying = speed(|| black_box(&mut *back).copy_from_slice(original));
        back.fill(0);
        ends = vec![0];
        let encoding = speed(|| {
            for segment in original.chunks(SEGMENT) {
                let start = ends[ends.len() - 1];
                ends.push(start + encode(segment, &mut stored[start..][..2 * SEGMENT]));
            }
        });
        let segments = ends.windows(2).zip(back.chunks_mut(SEGMENT));
        let decoding = speed(|| segments.for_each(|(ends, to)| decode(&stored[ends[0]..ends[1]], to)));
        assert!(back == original, "{name} gave other bytes back");
        best = [best[0].max(encoding), best[1].max(decoding), best[2].max(copying)];
    }
    println!("{name},{:.3},{:.2},{:.2},{:.2}", BYTES as f64 / ends[ends.len() - 1] as f64, best[0], best[1], best[2]);
}

fn main() -> std::io::Result<()> {
    let sample = std::fs::read(std::env::args().nth(1).expect("give a file of KV"))?;
    let original = sample.repeat(BYTES.div_ceil(sample.len()))[..BYTES].to_vec();
    let buffers = &mut [original, vec![1; BYTES + BYTES / 64], vec![1; BYTES]];
    for codec in Codec::available() {
        measure(codec.name, buffers, |from, to| codec.encode(from, to), |from, to| codec.decode(from, to).unwrap());
    }
    let (mut packer, mut unpacker) = (zstd::bulk::Compressor::new(1)?, zstd::bulk::Decompressor::new()?);
    measure(
        "zstd -1",
        buffers,
        |from, to| packer.compress_to_buffer(from, to).unwrap(),
        |from, to| _ = unpacker.decompress_to_buffer(from, to).unwrap(),
    );
    measure(
        "lz4",
        buffers,
        |from, to| lz4::block::compress_to_buffer(from, None, false, to).unwrap(),
        |from, to| _ = lz4::block::decompress_to_buffer(from, Some(SEGMENT as i32), to).unwrap(),
    );
    Ok(())
}
