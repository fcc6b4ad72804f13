//! Any bytes as a cache's header: one that is accepted is the one that was written, and its arena lies within a file.
#![no_main]

use ferry_fuzz::cache::format::{HEADER_BYTES, Header, PAGE};
use ferry_fuzz::memory::Crc;

libfuzzer_sys::fuzz_target!(|given: [u8; HEADER_BYTES]| {
    // Also with checksums that fit, which chance would never find.
    let mut summed = given;
    for words in [0..24, 40..56] {
        summed[words.end..][..8].copy_from_slice(&u64::from(Crc::of_bytes(&given[words]).value).to_le_bytes());
    }
    for mut bytes in [given, summed] {
        if let Ok(Some(header)) = Header::parse(&bytes) {
            bytes[32..40].fill(0);
            assert!(header.id.is_none() || header.bytes() == bytes);
            assert!(header.arena_start >= PAGE && header.arena_start % PAGE == 0 && header.arena().end < 1 << 45);
        }
    }
});
