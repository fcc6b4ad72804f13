//! Keeps the upload of a key apart from the puts and deletes of it that go straight to the stores behind, in all
//! processes. Neither waits for the other here, and the kernel releases the lock of one that dies.

use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::Mutex;

use super::file::CacheFile;
use super::index::{Event, KeyHash};

#[derive(Clone, Copy, PartialEq)]
pub enum Purpose {
    Upload,
    /// Any number of these can have the lock together.
    Change,
}

/// By byte, with the number of holders. The kernel does not tell one handle's holders apart.
pub type KeyLocks = Mutex<BTreeMap<u64, (Purpose, usize)>>;

pub struct KeyLock {
    file: Arc<CacheFile>,
    byte: u64,
}

impl CacheFile {
    pub fn try_lock_key(self: &Arc<Self>, hash: KeyHash, purpose: Purpose) -> Option<KeyLock> {
        let (mut own, byte) = (self.key_locks.lock(), hash.lock());
        let is_free = match (own.get(&byte), purpose) {
            (Some((held_for, _)), _) => [*held_for, purpose] == [Purpose::Change; 2],
            (None, Purpose::Upload) => self.locks.try_lock(byte).unwrap_or(false),
            (None, Purpose::Change) => self.locks.try_lock_shared(byte).unwrap_or(false),
        };
        is_free.then(|| {
            own.entry(byte).or_insert((purpose, 0)).1 += 1;
            KeyLock { file: self.clone(), byte }
        })
    }

    pub fn is_held(&self, hash: KeyHash) -> bool {
        self.key_locks.lock().get(&hash.lock()).is_some_and(|(purpose, _)| *purpose == Purpose::Change)
    }

    pub fn is_held_by_any_handle(&self, hash: KeyHash) -> bool {
        self.is_held(hash) || self.locks.is_shared_by_another(hash.lock())
    }
}

impl Drop for KeyLock {
    fn drop(&mut self) {
        let mut own = self.file.key_locks.lock();
        own.entry(self.byte).and_modify(|(_, holders)| *holders -= 1);
        if let (purpose, 0) = own[&self.byte] {
            own.remove(&self.byte);
            self.file.locks.unlock(self.byte);
            if purpose == Purpose::Upload {
                self.file.soon(|file| file.announce(Event::UploadEnded));
            }
        }
    }
}
