//! Chunks that await upload. Each is marked in its entry's link, and is in the pinned heap, from which nothing is evicted.
//!
//! Only the holder of its key's lock unpins one. So an upload can read its pages, even if it is replaced meanwhile.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::pool::IN_USE;
use super::{Entry, Fault, IndexWriter, LAST_USED, Step, UNSIZED, pages_for};
use crate::chunks::cache::file::CacheFile;
use crate::chunks::cache::format::{OWNERS, PAGE, Region};

const PINNED: u64 = 1 << 63;
const SUPERSEDED: u64 = 1 << 62;
const OWNER: u64 = OWNERS.end - 1;
/// These bits repeat the entry's seal, so that neither damage nor an earlier use of the entry passes for a mark.
const BINDING: u64 = !(PINNED | SUPERSEDED | OWNER);

#[derive(Clone, Copy)]
pub struct Mark {
    /// The handle that is to upload it, or 0.
    pub owner: u64,
    /// A later put or delete of its key has made the upload needless.
    pub is_superseded: bool,
}

/// This handle's duty to upload a chunk. If it is dropped, the chunk stays pinned until a handle adopts it.
pub struct Pin {
    pub file: Arc<CacheFile>,
    pub entry: Entry,
}

impl Drop for Pin {
    fn drop(&mut self) {
        self.file.pins.lock().remove(&self.entry.seal);
    }
}

impl CacheFile {
    pub fn mark_of(&self, entry: &Entry) -> Option<Mark> {
        let link = self.words(Region::EntryLinks).get(entry.id as usize);
        (link & (PINNED | BINDING) == PINNED | entry.seal & BINDING && entry.is_ready())
            .then_some(Mark { owner: link & OWNER, is_superseded: link & SUPERSEDED != 0 })
    }

    /// The caller has the writers' lock or the key's.
    fn change_mark(&self, entry: &Entry, keep: u64, add: u64) {
        if self.mark_of(entry).is_some() {
            self.words(Region::EntryLinks)
                .update(entry.id as usize, |link| (link & PINNED != 0).then_some(link & keep | add));
        }
    }

    pub fn supersede(&self, entry: &Entry) {
        self.change_mark(entry, !0, SUPERSEDED);
    }

    /// Leaves its upload to another handle.
    pub fn disown(&self, entry: &Entry) {
        self.change_mark(entry, !OWNER, 0);
    }

    /// The pinned entries that nobody is to upload, and the positions in their heap that seem damaged. It takes no lock,
    /// so it may be wrong about both.
    pub fn orphans(&self) -> impl Iterator<Item = Result<Entry, usize>> {
        let (nodes, mut owners) = (self.words(Region::PinnedHeap), BTreeMap::new());
        (0..self.pinned_totals()[0].min(nodes.len() as u64 / 2) as usize).filter_map(move |position| {
            let entry = self.entry(nodes.get(2 * position + 1) as u32);
            let Some((entry, Mark { owner, .. })) = entry.and_then(|entry| Some((entry, self.mark_of(&entry)?))) else {
                return Some(Err(position));
            };
            let is_minded = match owner == self.owner {
                true => self.pins.lock().contains(&entry.seal),
                false => *owners.entry(owner).or_insert_with(|| self.is_alive(owner)),
            };
            (!is_minded).then_some(Ok(entry))
        })
    }
}

impl IndexWriter<'_> {
    /// Whether the pinned chunks would have at most `limit` bytes with one more, counted in whole pages.
    pub fn can_pin(&self, size: u64, limit: u64) -> bool {
        size != UNSIZED && !self.pinned.is_full() && (self.pinned_pages + pages_for(size)) * PAGE <= limit
    }

    pub(super) fn pin(&mut self, entry: &Entry) -> Pin {
        self.file.pins.lock().insert(entry.seal);
        self.entries.links.set(entry.id as usize, PINNED | entry.seal & BINDING | self.file.owner);
        Pin { file: self.file.clone(), entry: *entry }
    }

    /// `None` unless it is still an orphan.
    pub fn adopt(&mut self, entry: &Entry) -> Option<Pin> {
        let (file, mark) = (self.file, self.file.mark_of(entry).filter(|_| self.file.is_unchanged(entry))?);
        let is_orphan = mark.owner == file.owner || !file.is_alive(mark.owner);
        (is_orphan && file.pins.lock().insert(entry.seal)).then(|| {
            file.change_mark(entry, !OWNER, file.owner);
            Pin { file: file.clone(), entry: *entry }
        })
    }

    /// Finds the damage that `orphans` may have met.
    pub fn check_pins(&self, positions: &[usize]) -> Step<()> {
        positions.iter().copied().filter(|position| *position < self.pinned.len).try_for_each(|position| {
            let entry = self.file.entry(self.pinned.node(position)?.1);
            entry.and_then(|entry| self.file.mark_of(&entry)).map(drop).ok_or(Fault::Damaged)
        })
    }

    pub(super) fn enter_pinned(&mut self, entry: &Entry) -> Step<()> {
        self.pinned_pages += entry.pages();
        self.pinned_bytes += entry.record.size;
        self.pinned.push(0, entry.id)
    }

    /// Makes it an ordinary chunk, or frees it if its key has gone on without it. The caller holds the key's lock.
    pub fn unpin(&mut self, entry: &Entry) -> Step<()> {
        if !self.file.is_unchanged(entry) || self.is_evictable(entry.id) {
            return Ok(());
        }
        self.pinned.remove(entry.id)?;
        self.pinned_pages = self.pinned_pages.checked_sub(entry.pages()).ok_or(Fault::Damaged)?;
        self.pinned_bytes = self.pinned_bytes.checked_sub(entry.record.size).ok_or(Fault::Damaged)?;
        self.entries.links.set(entry.id as usize, IN_USE);
        self.lru.push(self.file.entry_words(entry.id)?.get(LAST_USED), entry.id)?;
        if self.file.is_linked(entry) { Ok(()) } else { self.release(entry) }
    }
}
