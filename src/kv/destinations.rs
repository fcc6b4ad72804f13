//! Where a plain get puts a chunk: in the caller's spans, in memory of our own, or nowhere.

use std::ops::Range;
use std::sync::Arc;

use async_trait::async_trait;
use bytes::Bytes;
use parking_lot::Mutex;

use crate::chunks::{Content, Destination, IsIntact, Record};
use crate::memory::{Buffer, Sink, Source, VecSink, Writer};
use crate::runtime::units::MIB;
use crate::runtime::{Error, Result};

pub struct CallerSpans {
    pub buffer: Buffer,
    pub allow_short: bool,
}

impl CallerSpans {
    pub fn fits(size: u64, room: u64, allow_short: bool) -> bool {
        size == room || (size < room && allow_short)
    }
}

#[async_trait]
impl Destination for CallerSpans {
    fn room(&self) -> u64 {
        self.buffer.size()
    }

    fn accept(&self, Record { size, .. }: &Record, _: Option<IsIntact>) -> Result<Arc<dyn Sink>> {
        match self.room() {
            room if Self::fits(*size, room, self.allow_short) => Ok(Arc::new(self.buffer.clone())),
            room => Err(Error::size_mismatch(*size, room)),
        }
    }

    async fn settled(&self) {
        self.buffer.unshared().await;
    }
}

/// Memory for a chunk of up to `limit` bytes, which is allocated once its size is known.
pub struct Allocated {
    limit: u64,
    /// It is on its way to another store, and so stays compressed.
    is_passing: bool,
    /// Each attempt has its own.
    chunk: Mutex<(Record, VecSink)>,
}

impl Allocated {
    pub fn new(limit: u64) -> Arc<Self> {
        Arc::new(Self { limit, is_passing: false, chunk: Mutex::default() })
    }

    pub fn passing(limit: u64) -> Arc<Self> {
        Arc::new(Self { limit, is_passing: true, chunk: Mutex::default() })
    }

    pub fn take(&self) -> Vec<u8> {
        self.chunk.lock().1.take()
    }

    pub fn take_content(&self) -> Arc<Content> {
        let (record, bytes) = &*self.chunk.lock();
        Content::in_memory(record, bytes.take())
    }
}

impl Destination for Allocated {
    fn room(&self) -> u64 {
        self.limit
    }

    fn likely_size(&self) -> u64 {
        self.limit.min(MIB)
    }

    fn takes_encoded(&self) -> bool {
        self.is_passing
    }

    fn accept(&self, record: &Record, _: Option<IsIntact>) -> Result<Arc<dyn Sink>> {
        if record.size > self.limit {
            return Err(Error::size_mismatch(record.size, self.limit));
        }
        let bytes = VecSink::zeroed(record.stored_size())?;
        *self.chunk.lock() = (record.clone(), bytes.clone());
        Ok(Arc::new(bytes))
    }
}

/// Takes up to this many bytes, and keeps none.
#[derive(Clone, Copy)]
pub struct Discard(pub u64);

impl Destination for Discard {
    fn room(&self) -> u64 {
        self.0
    }

    fn takes_encoded(&self) -> bool {
        true
    }

    fn accept(&self, Record { size, .. }: &Record, _: Option<IsIntact>) -> Result<Arc<dyn Sink>> {
        if *size <= self.0 { Ok(Arc::new(*self)) } else { Err(Error::size_mismatch(*size, self.0)) }
    }
}

impl Sink for Discard {
    fn writer(&self, _: Range<u64>) -> Box<dyn Writer> {
        Box::new(*self)
    }
}

#[async_trait]
impl Writer for Discard {
    async fn write(&mut self, _: Bytes) -> Result<()> {
        Ok(())
    }
}
