//! The blocks of a disk's index that a writer has used since it took the lock. Without them a put is 170 system calls.
//!
//! What others change meanwhile, without the lock, then counts as having come after the writer.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::ops::Range;

use super::index_file::IndexFile;

/// The shared words fill the first block, which is never kept.
pub const BLOCK_WORDS: usize = 512;
const MOST_BLOCKS: usize = 512;

thread_local! {
    /// A writer stays on one thread, and uses one file.
    pub static BLOCKS: RefCell<Option<Blocks>> = const { RefCell::new(None) };
}

/// Its words, and those that are yet to be written.
type Block = (Vec<[u8; 8]>, Option<Range<usize>>);

pub struct Blocks {
    /// The words that only writers change. Their writes wait for `flush`.
    private: Range<usize>,
    kept: BTreeMap<usize, Block>,
}

impl Blocks {
    pub fn new(private: Range<usize>) -> Self {
        Self { private, kept: BTreeMap::new() }
    }

    fn block(&mut self, file: &IndexFile, number: usize) -> &mut Block {
        if self.kept.len() >= MOST_BLOCKS {
            self.forget(file);
        }
        self.kept.entry(number).or_insert_with(|| {
            let mut words = vec![[0; 8]; BLOCK_WORDS];
            file.pread(number * BLOCK_WORDS, &mut words);
            (words, None)
        })
    }

    pub fn get(&mut self, file: &IndexFile, at: usize) -> u64 {
        u64::from_le_bytes(self.block(file, at / BLOCK_WORDS).0[at % BLOCK_WORDS])
    }

    /// False if the caller is to write them to the file too.
    pub fn set(&mut self, file: &IndexFile, first: usize, values: &[[u8; 8]]) -> bool {
        let is_private = self.private.contains(&first);
        for (at, value) in (first..).zip(values) {
            let (number, at) = (at / BLOCK_WORDS, at % BLOCK_WORDS);
            if is_private {
                let (words, dirty) = self.block(file, number);
                words[at] = *value;
                *dirty = Some(dirty.take().map_or(at..at + 1, |old| old.start.min(at)..old.end.max(at + 1)));
            } else if let Some((words, _)) = self.kept.get_mut(&number) {
                words[at] = *value;
            }
        }
        is_private
    }

    pub fn flush(&mut self, file: &IndexFile) {
        for (number, (words, dirty)) in &mut self.kept {
            dirty.take().inspect(|dirty| file.pwrite(number * BLOCK_WORDS + dirty.start, &words[dirty.clone()]));
        }
    }

    pub fn forget(&mut self, file: &IndexFile) {
        self.flush(file);
        self.kept.clear();
    }
}
