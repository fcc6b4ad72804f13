use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use fastrand::Rng;

use super::recode::read_all;
use super::{Decoded, decoding, encode};
use crate::chunks::Record;
use crate::memory::{Crc, LayerSums, Layering, Source, VecSink};
use crate::runtime::{Result, Status};

const KV: &[u8] = include_bytes!("../../../tests/support/smollm2-kv.bf16");

fn some_range(random: &mut Rng, size: u64) -> Range<u64> {
    let start = random.u64(..=size);
    start..random.u64(start..=size)
}

/// Real KV with a little noise in it, and what is stored for that.
async fn some_chunk(random: &mut Rng) -> (Bytes, Record, Arc<dyn Source>) {
    let (layers, slice) = (random.usize(1..3), random.usize(20_000..90_000) & !1);
    let (layers, slice) = [(layers, slice), (40, 2048), (40, 900)][random.usize(..3)];
    let layering = random.bool().then_some(Layering { planes: 2, layers, slices: None });
    let mut original = KV[..2 * layers * slice + usize::from(layering.is_none() && random.bool())].to_vec();
    random.fill(&mut original[8192..][..4096]);
    let original = Bytes::from(original);
    let (record, stored) = encode(Arc::new(original.clone()), layering).await.unwrap().expect("it compresses");
    let (crc, layers) = LayerSums::of(&original, layering).await.unwrap();
    assert_eq!((record.crc, record.layers.as_deref()), (Some(crc.value), layers.as_ref()));
    (original, record, stored)
}

/// As a store might: in parts of any size, whose frames come in any order.
async fn send(random: &mut Rng, record: &Record, stored: &Bytes) -> Result<Vec<u8>> {
    let memory = VecSink::zeroed(record.size)?;
    let (sink, mut cuts) = (decoding(Arc::new(memory.clone()), record), vec![0, stored.len()]);
    for _ in 0..random.usize(..6) {
        let most = [50, stored.len()][random.usize(..2)];
        cuts.push(random.usize(..most));
    }
    cuts.sort_unstable();
    cuts.dedup();
    let part = |cut: &[usize]| (sink.writer(cut[0] as u64..cut[1] as u64), stored.slice(cut[0]..cut[1]));
    let mut parts: Vec<_> = cuts.windows(2).map(part).collect();
    while !parts.is_empty() {
        let (place, most) = (random.usize(..parts.len()), 1 << random.u32(..18));
        let (writer, left) = &mut parts[place];
        writer.write(left.split_to(random.usize(1..=most).min(left.len()))).await?;
        if left.is_empty() {
            parts.swap_remove(place).0.finish().await?;
        }
    }
    Ok(memory.take())
}

#[tokio::test(start_paused = true)]
async fn any_range_is_read_and_any_parts_are_written_in_either_form() {
    let random = &mut Rng::with_seed(1);
    for _ in 0..200 {
        let (original, record, encoded) = some_chunk(random).await;
        let stored = Bytes::from(read_all(&*encoded, 0..encoded.size()).await.unwrap());
        assert_eq!(record.encoding.map(|encoding| encoding.stored), Some(Crc::of_bytes(&stored)));
        assert!(Record::from_stored(stored.size(), None, record.encoding_text().as_deref(), None).is_ok());
        let decoded: Arc<dyn Source> = Arc::new(Decoded::new(Arc::new(stored.clone()), &record));
        for (source, expected) in [(encoded, &stored), (decoded, &original)] {
            let range = some_range(random, source.size());
            assert!(
                read_all(&*source, range.clone()).await.unwrap() == expected[range.start as usize..range.end as usize]
            );
        }
        assert!(send(random, &record, &stored).await.unwrap() == original);
    }
}

#[tokio::test(start_paused = true)]
async fn damage_anywhere_is_found_by_the_checksum_of_the_original() {
    let (random, mut found) = (&mut Rng::with_seed(2), 0);
    for _ in 0..300 {
        let (original, record, encoded) = some_chunk(random).await;
        let mut stored = read_all(&*encoded, 0..encoded.size()).await.unwrap();
        let most = [24, 400, stored.len()][random.usize(..3)];
        stored[random.usize(..most)] ^= random.u8(1..);
        let stored = Bytes::from(stored);
        let read = read_all(&Decoded::new(Arc::new(stored.clone()), &record), 0..record.size).await;
        match send(random, &record, &stored).await {
            // Some bits are padding.
            Ok(bytes) => assert!(bytes == original && read.unwrap() == original),
            Err(error) => {
                assert!(error.status == Status::Corrupt && !read.is_ok_and(|bytes| bytes == original));
                found += 1;
            }
        }
    }
    assert!(found > 290, "{found}");
}
