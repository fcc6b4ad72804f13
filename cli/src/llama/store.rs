//! Slot files in a KV store, in the format of `manifest`. It takes the same memory for a file of any size.

use std::collections::HashMap;
use std::fs::File;
use std::io::Seek;
use std::os::unix::fs::FileExt;
use std::sync::OnceLock;
use std::time::Duration;

use fastcdc::v2020::StreamCDC;
use parking_lot::Mutex;

use super::manifest::{Blob, HINT_BYTES, Hint, Id, Manifest, Piece};
use super::prompt::{Mark, Prompt};
use super::{failure, warn_once};
use crate::codes::{FERRY_CORRUPT, FERRY_NOT_FOUND, FERRY_TIMEOUT, FERRY_UNAVAILABLE};
use crate::error::{Error, Result};
use crate::library::{Kv, Memory};
use crate::output;
use crate::target::{Kind, Target};

/// For a lookup, and for each few packs that a waiting request needs.
const READ_LIMIT: Duration = Duration::from_secs(2);
const WRITE_LIMIT: Duration = Duration::from_secs(20);
const PACK_BYTES: usize = 2 << 20;
const PACKS_PER_GET: usize = 2;
const PACKS_PER_PUT: usize = 8;
const MAX_READERS: usize = 16;
const PIECE_BYTES: std::ops::RangeInclusive<u64> = 2 << 10..=1 << 20;

/// What the store is known to have of a conversation, which its next save need not repeat.
#[derive(Default)]
pub struct Stored {
    pub manifest: Manifest,
    /// Each of its marks has a hint.
    pub prompt: Prompt,
}

pub struct Store {
    reader: Kv,
    writer: Kv,
    pub shown: String,
    capacity: Option<u64>,
    has_tiers: bool,
    /// What awaits upload outlives this process.
    pub keeps_backlog: bool,
    /// It is set once the server has loaded its model, before any other call.
    pub key_prefix: OnceLock<String>,
}

impl Store {
    pub fn open(target: &Target) -> Result<Self> {
        // A tier that hangs is passed over only if it has a shorter limit than the request.
        let limits = target.tiers().into_iter().map(|(name, _)| format!("tier.{name}.timeout"));
        let unset = limits.filter(|option| target.options.get(option).is_none());
        let kv = unset.fold(target.clone(), |target, option| target.with(&option, "1500ms")).open_kv()?;
        let capacity = if target.kind == Kind::Cache { kv.figures()?.get("max_bytes").copied() } else { None };
        let shown = target.shown() + &capacity.map(|bytes| format!(" ({})", output::size(bytes))).unwrap_or_default();
        let (reader, writer) = (kv.within(READ_LIMIT), kv.within(WRITE_LIMIT));
        let tiers: Vec<_> = target.tiers().into_iter().flat_map(|(_, tier)| tier).collect();
        let keeps_backlog = target.options.get("write") == Some("behind")
            && tiers.iter().any(|tier| tier.kind == Kind::Cache)
            && !tiers.iter().any(|tier| tier.shown().starts_with("mem:"));
        Ok(Self {
            reader,
            writer,
            shown,
            capacity,
            has_tiers: !tiers.is_empty(),
            keeps_backlog,
            key_prefix: OnceLock::new(),
        })
    }

    fn key(&self, kind: &str, id: Id) -> String {
        format!("{}{kind}-{id:032x}", self.key_prefix.wait())
    }

    /// The deepest of these marks that has a hint.
    pub fn find(&self, marks: &[Mark]) -> Result<Option<(Mark, Hint)>> {
        let keys: Vec<_> = marks.iter().map(|mark| self.key("hint", mark.id)).collect();
        let results = self.reader.exists(&Vec::from_iter(keys.iter().map(String::as_str)))?.items();
        let Some(deepest) = results.iter().rposition(Result::is_ok) else {
            return results
                .into_iter()
                .filter_map(Result::err)
                .find(|it| it.status != FERRY_NOT_FOUND)
                .map_or(Ok(None), Err);
        };
        let mut bytes = [0; HINT_BYTES];
        self.reader.get(&[(&keys[deepest], Memory::host(&mut bytes))])?.ok()?;
        Ok(Some((marks[deepest], Hint::decode(&bytes, marks[deepest].id).ok_or_else(|| damaged("hint"))?)))
    }

    pub fn manifest(&self, blob: Blob) -> Result<Manifest> {
        let mut buffers = [Vec::new()];
        self.get("manifest", &[blob], &mut buffers)?;
        Manifest::decode(&buffers[0]).ok_or_else(|| damaged("manifest"))
    }

    /// Not every store keeps checksums, so each blob is checked against its name.
    fn get(&self, kind: &str, blobs: &[Blob], buffers: &mut [Vec<u8>]) -> Result<()> {
        let keys: Vec<_> = blobs.iter().map(|blob| self.key(kind, blob.id)).collect();
        blobs.iter().zip(&mut *buffers).for_each(|(blob, buffer)| buffer.resize(blob.len as usize, 0));
        let items: Vec<_> = keys.iter().zip(&mut *buffers).map(|(key, it)| (key.as_str(), Memory::host(it))).collect();
        self.reader.get(&items)?.ok()?;
        let is_sound = blobs.iter().zip(buffers).all(|(blob, buffer)| Blob::of(buffer).id == blob.id);
        if is_sound { Ok(()) } else { Err(damaged(kind)) }
    }

    pub fn read(&self, manifest: &Manifest, file: &File) -> Result<()> {
        // For each pack, its ranges of bytes and their places in the file.
        let (mut runs, mut place) = (vec![Vec::new(); manifest.packs.len()], 0);
        for run in manifest.pieces.chunk_by(|a, b| a.pack == b.pack && a.offset + a.content.len == b.offset) {
            let (start, len) = (run[0].offset as usize, run.iter().map(|it| it.content.len as usize).sum::<usize>());
            runs[run[0].pack as usize].push((start..start + len, place));
            place += len as u64;
        }
        // It is taken away at the first error.
        let work = Mutex::new(Some(manifest.packs.chunks(PACKS_PER_GET).zip(runs.chunks(PACKS_PER_GET))));
        let next = || work.lock().as_mut()?.next();
        let read = || -> Result<()> {
            let mut buffers = vec![Vec::new(); PACKS_PER_GET];
            while let Some((packs, runs)) = next() {
                self.get("pack", packs, &mut buffers)?;
                for (pack, runs) in buffers.iter().zip(runs) {
                    runs.iter().try_for_each(|(range, place)| file.write_all_at(&pack[range.clone()], *place))?;
                }
            }
            Ok(())
        };
        std::thread::scope(|scope| {
            let count = (manifest.packs.len() / (4 * PACKS_PER_GET)).clamp(4, MAX_READERS);
            let start = |_| scope.spawn(|| read().inspect_err(|_| *work.lock() = None));
            let readers: Vec<_> = (0..count).map(start).collect();
            readers.into_iter().try_for_each(|reader| reader.join().map_err(|_| failure("a reader panicked"))?)
        })
    }

    /// Stores what `before` lacks, and the hints last. Gives the bytes that this took.
    pub fn write(&self, file: &File, prompt: &Prompt, before: &Stored) -> Result<(Manifest, u64)> {
        let size = file.metadata()?.len();
        if self.capacity.is_some_and(|capacity| size > capacity / 2) {
            let advice = "one may take at most half of it; ferry gc URL --resize SIZE enlarges it, and empties it";
            return Err(failure(format!(
                "a state of {} is too large for {}: {advice}",
                output::size(size),
                self.shown
            )));
        }
        let (manifest, pack_bytes) = self.write_packs(file, size, &before.manifest)?;
        let encoded = manifest.encode();
        let hint = Hint { manifest: Blob::of(&encoded), prompt_len: prompt.len };
        let manifest_bytes = self.put("manifest", &mut vec![(hint.manifest.id, encoded)])?;
        // The last hints are renewed even if they exist, so that they lead to the longer state.
        let (hinted, renewed) = (prompt.shared_with(&before.prompt), prompt.marks.len().saturating_sub(2));
        let marks = prompt.marks.iter().enumerate().filter(|(index, mark)| mark.depth > hinted || *index >= renewed);
        let hint_bytes = self.put("hint", &mut marks.map(|(_, mark)| (mark.id, hint.encode(mark.id))).collect())?;
        Ok((manifest, pack_bytes + manifest_bytes + hint_bytes))
    }

    fn write_packs(&self, mut file: &File, size: u64, before: &Manifest) -> Result<(Manifest, u64)> {
        // Another size of piece would share nothing, so it changes only once the file has grown eightfold.
        let kept = Some(u64::from(before.piece_bytes)).filter(|it| PIECE_BYTES.contains(it) && size / it < 1 << 16);
        let average =
            kept.unwrap_or(size >> 13).next_power_of_two().clamp(*PIECE_BYTES.start(), *PIECE_BYTES.end()) as usize;
        let mut manifest = Manifest { piece_bytes: average as u32, ..Manifest::default() };
        let old = self.reusable_pieces(before)?;
        let (mut places, mut batch, mut written) = (HashMap::new(), Vec::new(), 0);
        // The pack that is being filled, and its place in the manifest.
        let mut open: Option<(Vec<u8>, u32)> = None;
        let add = |packs: &mut Vec<Blob>, pack| {
            packs.push(pack);
            packs.len() as u32 - 1
        };

        file.rewind()?;
        let mut cuts = StreamCDC::new(file, average / 4, average, average * 4).peekable();
        while let Some(cut) = cuts.next() {
            let bytes = cut.map_err(failure)?.data;
            let content = Blob::of(&bytes);
            let (pack, offset) = if let Some(piece) = old.get(&content.id) {
                let pack = before.packs[piece.pack as usize];
                (*places.entry(piece.pack).or_insert_with(|| add(&mut manifest.packs, pack)), piece.offset)
            } else {
                let (pack, place) = open.get_or_insert_with(|| (Vec::new(), add(&mut manifest.packs, Blob::default())));
                pack.extend_from_slice(&bytes);
                (*place, (pack.len() - bytes.len()) as u32)
            };
            manifest.pieces.push(Piece { content, pack, offset });
            let is_last = cuts.peek().is_none();
            if let Some((pack, place)) = open.take_if(|(pack, _)| is_last || pack.len() >= PACK_BYTES) {
                manifest.packs[place as usize] = Blob::of(&pack);
                batch.push((manifest.packs[place as usize].id, pack));
            }
            if batch.len() == PACKS_PER_PUT || (is_last && !batch.is_empty()) {
                written += self.put("pack", &mut batch)?;
            }
        }
        Ok((manifest, written))
    }

    /// Those whose pack is still stored, and at least half in use, since a restore reads whole packs.
    fn reusable_pieces(&self, manifest: &Manifest) -> Result<HashMap<Id, Piece>> {
        if manifest.packs.is_empty() {
            return Ok(HashMap::new());
        }
        let mut used = vec![0; manifest.packs.len()];
        manifest.pieces.iter().for_each(|piece| used[piece.pack as usize] += u64::from(piece.content.len));
        let keys: Vec<_> = manifest.packs.iter().map(|pack| self.key("pack", pack.id)).collect();
        let stored = self.writer.exists(&Vec::from_iter(keys.iter().map(String::as_str)))?.items();
        let is_reusable = |pack: usize| stored[pack].is_ok() && used[pack] * 2 >= u64::from(manifest.packs[pack].len);
        Ok(manifest.pieces.iter().filter(|it| is_reusable(it.pack as usize)).map(|it| (it.content.id, *it)).collect())
    }

    /// Empties `objects`.
    fn put(&self, kind: &str, objects: &mut Vec<(Id, Vec<u8>)>) -> Result<u64> {
        let mut objects = std::mem::take(objects);
        let keys: Vec<_> = objects.iter().map(|(id, _)| self.key(kind, *id)).collect();
        let items: Vec<_> =
            keys.iter().zip(&mut objects).map(|(key, it)| (key.as_str(), Memory::host(&mut it.1))).collect();
        if let Err(error) = self.writer.put(&items, 0)?.ok() {
            // In an outage the put fails, but the tiers keep the chunks.
            let are_kept = || self.reader.exists(&Vec::from_iter(keys.iter().map(String::as_str)))?.ok();
            if !(self.has_tiers && matches!(error.status, FERRY_UNAVAILABLE | FERRY_TIMEOUT) && are_kept().is_ok()) {
                return Err(error);
            }
            warn_once("while the store is down, prompts are saved only in its tiers", error.message);
        }
        Ok(objects.iter().map(|(_, bytes)| bytes.len() as u64).sum())
    }

    pub fn flush(&self) -> Result<()> {
        if self.keeps_backlog && self.reader.ping()?.0.is_err() {
            output::note("the store does not answer, so the next start uploads the prompts that the tier has");
            return Ok(());
        }
        self.writer.flush()?.ok().map(drop)
    }
}

fn damaged(kind: &str) -> Error {
    Error::new(FERRY_CORRUPT, format!("a stored {kind} is damaged"))
}
