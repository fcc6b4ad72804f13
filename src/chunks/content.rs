//! The bytes of a put, which each store takes as they are or compressed.

use std::collections::BTreeMap;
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

/// A chunk that fails the read which completes a pass over it, unless that pass fits its checksum. A store sums what it is
/// given, and would otherwise vouch for damage.
struct Checked {
    source: Arc<dyn Source>,
    crc: u32,
    /// Of the ranges that have been read in this pass, by their starts.
    sums: Arc<Mutex<BTreeMap<u64, Crc>>>,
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
                let (mut sums, mut whole) = (sums.lock(), Crc::default());
                sums.insert(range.start, own);
                while let Some(next) = sums.get(&whole.len) {
                    whole = whole.then(*next);
                }
                if whole.len == size {
                    sums.clear();
                    whole.check(expected)?;
                }
            }
            frame
        };
        frames.map(check).inspect_err(move |error| _ = loss.set(error.clone())).boxed()
    }
}
