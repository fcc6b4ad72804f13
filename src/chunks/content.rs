//! The bytes of a put, which each store takes as they are or compressed.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::sync::{Arc, OnceLock};

use futures_util::{StreamExt, TryStreamExt};
use parking_lot::Mutex;
use tokio::sync::OnceCell;

use super::codec::{self, Decoded};
use super::{PutMode, Record};
use crate::memory::{ByteStream, Crc, Source};
use crate::runtime::{Error, Result};

/// The bytes for a store, and their record as far as it is known.
pub type Stored = (Record, Arc<dyn Source>);

pub struct Content {
    pub original: Arc<dyn Source>,
    /// Worked out once for all the stores. `None` if it does not compress.
    encoded: OnceCell<Option<Box<Stored>>>,
}

impl Content {
    pub fn new(original: impl Source + 'static) -> Arc<Self> {
        Arc::new(Self { original: Arc::new(original), encoded: OnceCell::new() })
    }

    /// A chunk from another store, which stays compressed if it is. A read that fails, or finds damage, sets `loss`.
    pub fn copy_of(record: &Record, stored: Arc<dyn Source>, loss: &Arc<OnceLock<Error>>) -> Arc<Self> {
        let checked = |source, crc| -> Arc<dyn Source> {
            Arc::new(Checked { source, crc, sums: Arc::default(), loss: loss.clone() })
        };
        let Some(encoding) = record.encoding else {
            let original = if let Some(crc) = record.crc { checked(stored, crc) } else { stored };
            return Arc::new(Self { original, encoded: OnceCell::new() });
        };
        Arc::new(Self {
            original: checked(Arc::new(Decoded::new(stored.clone(), record)), encoding.original_crc),
            encoded: Some(Box::new((record.clone(), checked(stored, encoding.stored.value)))).into(),
        })
    }

    pub fn in_memory(record: &Record, stored: Vec<u8>) -> Arc<Self> {
        Self::copy_of(record, Arc::new(bytes::Bytes::from(stored)), &Arc::default())
    }

    pub fn size(&self) -> u64 {
        self.original.size()
    }

    /// What `to_store` has given.
    pub fn record(&self, mode: PutMode) -> Record {
        let encoded = self.encoded.get().filter(|_| mode.compress).and_then(Option::as_deref);
        encoded.map_or_else(|| Record::of_size(self.size()), |(record, _)| record.clone())
    }

    /// The bytes to store. Compressed ones come with their whole record, and the store sums any others.
    pub async fn to_store(&self, mode: PutMode) -> Result<Stored> {
        let encode =
            async || Box::pin(codec::encode(self.original.clone(), mode.layering)).await.map(|it| it.map(Box::new));
        let encoded = if mode.compress { self.encoded.get_or_try_init(encode).await?.as_deref() } else { None };
        Ok(encoded.cloned().unwrap_or_else(|| (Record::of_size(self.size()), self.original.clone())))
    }
}

/// A chunk whose reads fail from the moment that they contradict its checksum or one another. A store would otherwise vouch
/// for damage.
struct Checked {
    source: Arc<dyn Source>,
    crc: u32,
    /// The start, length and checksum of each read so far. Stores read it in parts, more than once, and retry.
    sums: Arc<Mutex<BTreeSet<(u64, u64, u32)>>>,
    loss: Arc<OnceLock<Error>>,
}

impl Source for Checked {
    fn size(&self) -> u64 {
        self.source.size()
    }

    fn read(&self, range: Range<u64>) -> ByteStream {
        let (size, expected, sums, loss) = (self.size(), self.crc, self.sums.clone(), self.loss.clone());
        let (frames, mut own) = (self.source.read(range.clone()), Crc::default());
        let check = move |frame: Result<bytes::Bytes>| {
            own.update(frame.as_ref().map_err(Error::clone)?);
            if own.len == range.end - range.start {
                let mut sums = sums.lock();
                sums.insert((range.start, own.len, own.value));
                check_agreement(&sums, Crc { value: expected, len: size })?;
            }
            frame
        };
        frames.map(check).inspect_err(move |error| _ = loss.set(error.clone())).boxed()
    }
}

/// Each read that starts where the checksum up to there is known gives the checksum up to its end.
fn check_agreement(reads: &BTreeSet<(u64, u64, u32)>, whole: Crc) -> Result<()> {
    let mut up_to = BTreeMap::from([(0, Crc::default()), (whole.len, whole)]);
    for &(start, len, value) in reads {
        if let Some(through) = up_to.get(&start).map(|before| before.then(Crc { value, len })) {
            through.check(up_to.entry(through.len).or_insert(through).value)?;
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    struct Damageable(Mutex<Vec<u8>>);

    impl Source for Damageable {
        fn size(&self) -> u64 {
            300
        }

        fn read(&self, range: Range<u64>) -> ByteStream {
            bytes::Bytes::from(self.0.lock().clone()).read(range)
        }
    }

    /// The checksum's pass, the parts in any order and a retry, with damage before any of them.
    #[tokio::test]
    async fn an_upload_cannot_end_with_a_damaged_part() {
        let reads = [0..300, 100..200, 200..300, 0..100, 100..200];
        for damaged_before in 0..reads.len() {
            let (source, mut crc) = (Arc::new(Damageable(vec![7; 300].into())), Crc::default());
            crc.update(&source.0.lock());
            let record = Record { crc: Some(crc.value), ..Record::of_size(300) };
            let content = Content::copy_of(&record, source.clone(), &Arc::default());
            let read = async |range: &Range<u64>| content.original.read(range.clone()).try_collect::<Vec<_>>().await;
            let mut failed = None;
            for (step, range) in reads.iter().enumerate() {
                source.0.lock()[150] = if step < damaged_before { 7 } else { 8 };
                if read(range).await.is_err() {
                    failed = Some(range);
                    break;
                }
            }
            assert!(read(failed.expect("the damage went unseen")).await.is_err(), "a retry passed");
        }
    }
}
