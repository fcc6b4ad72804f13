//! Any bytes as a compressed chunk's table, as a segment, and as values to compress. Every codec must agree with the rest.
#![no_main]

#[allow(dead_code)]
#[path = "../../src/chunks/codec/table.rs"]
mod table;

use ferry_fuzz::runtime;
use ferry_segment::{Codec, SLACK};
use table::{Parsed, Table};

fn decode(segment: &[u8], len: usize) -> Option<Vec<u8>> {
    let decode = |codec: Codec| {
        let mut bytes = vec![0; len];
        codec.decode(segment, &mut bytes).ok().map(|()| bytes)
    };
    let all: Vec<_> = Codec::available().map(decode).collect();
    assert!(all.iter().all(|bytes| *bytes == all[0]));
    all.into_iter().next()?
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let Some((sizes, bytes)) = input.split_first_chunk::<8>() else { return };
    let [size, stored_size] = [0, 1].map(|at| u64::from(u32::from_le_bytes(sizes.as_chunks().0[at])));
    if let Ok(Parsed::Whole(table)) = Table::parse(bytes, size, stored_size) {
        let all = 0..table.stored.count();
        assert_eq!((table.original.bytes(&all), table.stored.bytes(&all).end), (0..size, stored_size));
    }

    decode(bytes, size as usize % (1 << 17));
    let encode = |codec: Codec| {
        let mut segment = vec![0; bytes.len() + SLACK];
        let len = codec.encode(bytes, &mut segment);
        segment[..len].to_vec()
    };
    let mut segment = encode(Codec::fastest());
    assert!(Codec::available().all(|codec| encode(codec) == segment));
    assert_eq!(decode(&segment, bytes.len()).as_deref(), Some(bytes));
    // Chance alone seldom makes a segment whose lengths add up.
    if let Some(byte) = segment.get_mut(usize::from(stored_size as u16)) {
        *byte ^= (stored_size >> 16) as u8;
        decode(&segment, bytes.len());
    }
});
