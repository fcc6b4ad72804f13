//! A compressed chunk's original bytes: read in any order from where it is kept, or written out as a store sends it.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;
use futures_util::{StreamExt, TryStreamExt, stream};
use parking_lot::Mutex;
use tokio::sync::{OnceCell, SetOnce};
use tokio::time::timeout;

use super::recode::{self, Direction, Recoder};
use super::table::{MAGIC, Parsed, Table, malformed};
use crate::chunks::Record;
use crate::memory::{ByteStream, Crc, Sink, Source, Writer};
use crate::runtime::{Result, Status};

/// It holds the table of a chunk of 64 MiB.
const FIRST_READ: usize = 4096;
/// How long a later part waits for the table, before it keeps its bytes in memory. The first part may need its connection.
const PATIENCE: Duration = Duration::from_secs(1);

/// Whoever reads it checks the checksum.
#[derive(Clone)]
pub struct Decoded {
    stored: Arc<dyn Source>,
    size: u64,
    table: Arc<OnceCell<Arc<Table>>>,
}

impl Decoded {
    pub fn new(stored: Arc<dyn Source>, record: &Record) -> Self {
        Self { stored, size: record.size, table: Arc::default() }
    }

    async fn read_table(&self) -> Result<Arc<Table>> {
        let (stored_size, mut front, mut len) = (self.stored.size(), Vec::new(), FIRST_READ);
        while (front.len() as u64) < stored_size {
            front.extend(recode::read_all(&*self.stored, front.len() as u64..stored_size.min(len as u64)).await?);
            match Table::parse(&front, self.size, stored_size)? {
                Parsed::Whole(table) => return Ok(table.into()),
                Parsed::Short(needed) => len = needed,
            }
        }
        Err(malformed())
    }
}

impl Source for Decoded {
    fn size(&self) -> u64 {
        self.size
    }

    fn read(&self, range: Range<u64>) -> ByteStream {
        let own = self.clone();
        let frames = async move {
            let table = own.table.get_or_try_init(|| own.read_table()).await?;
            Result::<_>::Ok(recode::read(table.clone(), Direction::Decode, &*own.stored, range))
        };
        stream::once(frames).try_flatten().boxed()
    }
}

/// A store's parts end anywhere. Each writer decodes the segments that are all its own, and the last to finish does the
/// rest, and checks the checksum.
pub struct Decoding(Arc<Chunk>);

struct Chunk {
    sink: Arc<dyn Sink>,
    record: Record,
    table: SetOnce<Arc<Table>>,
    progress: Mutex<Progress>,
}

#[derive(Default)]
struct Progress {
    /// The first bytes, until they make the table.
    front: Vec<u8>,
    /// The stored bytes that no writer has decoded, by their offsets.
    leftovers: BTreeMap<u64, Vec<u8>>,
    /// Of what has been decoded, by the first segment of each run.
    sums: BTreeMap<usize, Crc>,
    /// The stored bytes whose writers have finished.
    finished: u64,
}

impl Decoding {
    pub fn new(sink: Arc<dyn Sink>, record: &Record) -> Self {
        Self(Arc::new(Chunk { sink, record: record.clone(), table: SetOnce::new(), progress: Mutex::default() }))
    }
}

impl Sink for Decoding {
    fn writer(&self, range: Range<u64>) -> Box<dyn Writer> {
        Box::new(Part::new(&self.0, range))
    }
}

impl Chunk {
    /// Takes what the table lacks of the bytes at `offset`, if they come next.
    fn add_to_table(&self, offset: u64, mut bytes: &[u8]) -> Result<()> {
        let front = &mut self.progress.lock().front;
        let is_next = front.len() as u64 == offset;
        while is_next && !self.table.initialized() {
            match Table::parse(front, self.record.size, self.record.stored_size())? {
                Parsed::Whole(table) => _ = self.table.set(table.into()),
                Parsed::Short(_) if bytes.is_empty() => break,
                Parsed::Short(needed) => {
                    front.extend(bytes.split_off(..bytes.len().min(needed - front.len())).unwrap_or_default())
                }
            }
        }
        Ok(())
    }
}

struct Part {
    chunk: Arc<Chunk>,
    range: Range<u64>,
    next: u64,
    has_waited: bool,
    run: Option<Run>,
}

/// The segments that a part decodes.
struct Run {
    first: usize,
    recoder: Recoder,
    writer: Box<dyn Writer>,
    crc: Crc,
}

impl Part {
    fn new(chunk: &Arc<Chunk>, range: Range<u64>) -> Self {
        Self { chunk: chunk.clone(), next: range.start, has_waited: range.start == 0, range, run: None }
    }

    /// Keeps the bytes before the next segment that this part has whole, and begins the run if they reach it.
    async fn skip_to_segment(&mut self, frame: &mut Bytes) -> Result<Option<Run>> {
        let chunk = &*self.chunk;
        if !chunk.table.initialized() && !std::mem::replace(&mut self.has_waited, true) {
            let _ = timeout(PATIENCE, chunk.table.wait()).await;
        }
        chunk.add_to_table(self.next, frame)?;
        let own = chunk.table.get().map(|table| (table, table.stored.within(&(self.next..self.range.end))));
        let own = own.filter(|(_, segments)| !segments.is_empty());
        let before = own.as_ref().map_or(u64::MAX, |(table, segments)| table.stored.bytes(segments).start - self.next);
        if before > 0 {
            let kept = frame.split_to(before.min(frame.len() as u64) as usize);
            chunk.progress.lock().leftovers.insert(self.next, kept.to_vec());
        }
        Ok(own.filter(|_| before == 0).map(|(table, segments)| Run {
            first: segments.start,
            writer: chunk.sink.writer(table.original.bytes(&segments)),
            recoder: Recoder::new(table.clone(), Direction::Decode, segments),
            crc: Crc::default(),
        }))
    }

    /// Gives the run back, unless this has ended it.
    async fn decode(&mut self, mut run: Run, frame: &mut Bytes) -> Result<Option<Run>> {
        let decoded = run.recoder.next_frame(frame)?;
        if !decoded.is_empty() {
            run.writer.write_frame(decoded.into(), self.chunk.record.crc.map(|_| &mut run.crc)).await?;
        }
        if !run.recoder.is_done() {
            return Ok(Some(run));
        }
        run.writer.finish().await?;
        self.chunk.progress.lock().sums.insert(run.first, run.crc);
        Ok(None)
    }
}

#[async_trait]
impl Writer for Part {
    async fn write(&mut self, mut frame: Bytes) -> Result<()> {
        let end = self.next + frame.len() as u64;
        while !frame.is_empty() {
            self.run = match self.run.take() {
                Some(run) => self.decode(run, &mut frame).await?,
                None => self.skip_to_segment(&mut frame).await?,
            };
            self.next = end - frame.len() as u64;
        }
        Ok(())
    }

    async fn finish(self: Box<Self>) -> Result<()> {
        let chunk = &self.chunk;
        let leftovers = {
            let progress = &mut *chunk.progress.lock();
            progress.finished += self.next - self.range.start;
            if progress.finished < chunk.record.stored_size() {
                return Ok(());
            }
            if !chunk.table.initialized() {
                progress.front.clear();
            }
            Vec::from_iter(std::mem::take(&mut progress.leftovers))
        };
        let end = |(offset, bytes): &(u64, Vec<u8>)| offset + bytes.len() as u64;
        let is_adjacent = |piece: &(u64, Vec<u8>), next: &(u64, Vec<u8>)| end(piece) == next.0;
        let ranges: Vec<_> = leftovers.chunk_by(is_adjacent).map(|all| all[0].0..end(&all[all.len() - 1])).collect();
        let mut pieces = leftovers.into_iter();
        for range in ranges {
            let mut part = Self::new(chunk, range);
            while let Some((_, bytes)) = (part.next < part.range.end).then(|| pieces.next()).flatten() {
                part.write(bytes.into()).await?;
            }
        }
        chunk.table.get().ok_or_else(malformed)?;
        let whole = chunk.progress.lock().sums.values().copied().fold(Crc::default(), Crc::then);
        chunk.record.crc.map_or(Ok(()), |crc| whole.check(crc))
    }
}

/// Refuses a compressed chunk that has lost its record, as by a copy that dropped its metadata.
pub struct Undescribed(pub Arc<dyn Sink>);

impl Sink for Undescribed {
    fn writer(&self, range: Range<u64>) -> Box<dyn Writer> {
        let (is_front, writer) = (range.start == 0, self.0.writer(range));
        if is_front { Box::new(Front { writer, seen: Vec::new() }) } else { writer }
    }
}

struct Front {
    writer: Box<dyn Writer>,
    seen: Vec<u8>,
}

#[async_trait]
impl Writer for Front {
    async fn write(&mut self, frame: Bytes) -> Result<()> {
        self.seen.extend(frame.iter().take(MAGIC.len() - self.seen.len()));
        if self.seen == MAGIC {
            return Err(Status::Corrupt.error("it is compressed, and has lost the checksum's text that describes it"));
        }
        self.writer.write(frame).await
    }

    async fn finish(self: Box<Self>) -> Result<()> {
        self.writer.finish().await
    }
}
