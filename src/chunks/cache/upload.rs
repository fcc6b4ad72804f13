//! What write-behind asks of a cache: to hold keys, to adopt the pins of handles that have gone, and to lend a pinned
//! chunk to its upload.

use std::sync::{Arc, OnceLock};

use super::Cache;
use super::file::CacheFile;
use super::index::{Entry, IndexWriter, KeyHash, Pin};
use super::key_lock::{KeyLock, Purpose};
use crate::chunks::{Content, Record};
use crate::runtime::{Error, Result, Status};

/// How many orphans are adopted in one turn at the writers' lock.
const ADOPTED_AT_ONCE: usize = 256;

/// Keeps uploads away from a key, and lets this handle replace or delete what awaits one.
pub struct KeyHold {
    _lock: KeyLock,
    pub awaits_upload: bool,
}

/// The sole right to upload a key, and to unpin its chunks.
pub struct Upload {
    cache: Arc<Cache>,
    lock: Arc<KeyLock>,
    pins: Vec<Arc<Pin>>,
    /// What the key has now. `None` if later changes have reached the stores behind.
    pub chunk: Option<(Record, Arc<Content>)>,
    /// Why the cache cannot give what was put.
    loss: Arc<OnceLock<Error>>,
}

impl Pin {
    pub fn size(&self) -> u64 {
        self.entry.record.size
    }

    /// Leaves the upload to another handle.
    pub fn disown(&self) {
        let entry = self.entry;
        self.file.soon(move |file| file.disown(&entry));
    }
}

impl Cache {
    /// A hold on each name that awaits upload, or on every name. `None` while one of them is being uploaded.
    pub async fn try_hold(&self, names: &[String], every_name: bool) -> Result<Option<Vec<Option<KeyHold>>>> {
        let (file, names) = (self.file().await?, names.to_vec());
        let hold_all = move |file: &Arc<CacheFile>| {
            let has_pins = file.pinned_totals()[0] > 0;
            let hold = |name: &String| {
                let hash = (has_pins || every_name).then(|| KeyHash::of(name.as_bytes()));
                let is_pinned = |hash| file.find(hash, None).is_some_and(|entry| file.mark_of(&entry).is_some());
                let Some(hash) = hash.filter(|hash| every_name || is_pinned(*hash)) else { return Some(None) };
                Some(Some(KeyHold { _lock: file.try_lock_key(hash, Purpose::Change)?, awaits_upload: is_pinned(hash) }))
            };
            names.iter().map(hold).collect()
        };
        file.read_index(hold_all).await
    }

    /// Takes over the pinned chunks under `prefix` that nobody is to upload, and gives them with the rest of their names,
    /// the oldest first.
    pub async fn adopt(&self, prefix: &str) -> Result<Vec<(String, Pin)>> {
        // An idle handle must not make a removed cache anew.
        let (Some(file), prefix) = (self.attachment.current(), prefix.to_owned()) else { return Ok(Vec::new()) };
        let look = {
            let file = file.clone();
            move || {
                if !file.is_usable() || file.pinned_totals()[0] <= file.pins.lock().len() as u64 {
                    return Ok((Vec::new(), None));
                }
                let (mut orphans, mut suspects) = (Vec::new(), Vec::new());
                for orphan in file.orphans() {
                    match orphan.map(|entry| (file.key_of(&entry), entry)) {
                        Ok((Some(key), entry)) => {
                            orphans.extend(key.strip_prefix(&prefix).map(|rest| (rest.to_owned(), entry)))
                        }
                        // It is for no store, and is adopted only to be reported and freed.
                        Ok((None, entry)) => orphans.push((String::new(), entry)),
                        Err(position) => suspects.push(position),
                    }
                }
                orphans.sort_by_key(|(_, entry)| entry.record.created);
                let may_need_repair = !suspects.is_empty() || !file.state().1;
                file.index.check().map(|()| (orphans, may_need_repair.then_some(suspects)))
            }
        };
        let ((orphans, suspects), mut adopted) = (self.io.disk.run(look).await?, Vec::new());
        if let Some(suspects) = suspects {
            self.attachment.change_index(&file, move |writer| writer.check_pins(&suspects)).await?;
        }
        for some in orphans.chunks(ADOPTED_AT_ONCE).map(<[_]>::to_vec) {
            let adopt = move |writer: &mut IndexWriter| {
                Ok(some
                    .iter()
                    .filter_map(|(name, entry)| Some((name.clone(), writer.adopt(entry)?)))
                    .collect::<Vec<_>>())
            };
            adopted.extend(self.attachment.change_index(&file, adopt).await?);
        }
        Ok(adopted)
    }

    /// For this handle's pins of one key, oldest first, each with whether a later change has reached the stores behind.
    pub async fn begin_upload(self: &Arc<Self>, name: String, pins: Vec<(Arc<Pin>, bool)>) -> Result<Upload> {
        let (newest, _) = pins.last().expect("an upload is for a put");
        let (file, hash) = (newest.file.clone(), newest.entry.record.hash);
        let busy = || Status::Busy.error("another handle is uploading or changing it");
        let (lock, all) = (Arc::new(file.try_lock_key(hash, Purpose::Upload).ok_or_else(busy)?), pins.clone());
        let look = move |file: &Arc<CacheFile>| {
            if !file.is_whole() {
                return Err(());
            }
            let here = || all.iter().filter(|(pin, _)| Arc::ptr_eq(&pin.file, file));
            for (pin, _) in here().filter(|(pin, is_needless)| *is_needless && file.is_unchanged(&pin.entry)) {
                file.supersede(&pin.entry);
                file.unlink(&pin.entry);
            }
            let is_superseded =
                |entry: &Entry| file.is_unchanged(entry) && file.mark_of(entry).is_some_and(|mark| mark.is_superseded);
            match file
                .find(hash, None)
                .filter(|entry| file.mark_of(entry).is_some() && file.key_of(entry).as_ref() == Some(&name))
            {
                Some(entry) => {
                    Ok(Some((file.runs_of(&entry).map_err(drop)?, file.record_of(&entry, true).map_err(drop)?)))
                }
                None if here().all(|(pin, is_needless)| *is_needless || is_superseded(&pin.entry)) => Ok(None),
                None => Err(()),
            }
        };
        let (found, loss) = (file.read_index(look).await?, Arc::new(OnceLock::new()));
        let found = found.inspect_err(|()| _ = loss.set(Status::Corrupt.error("its entry in the index is damaged")));
        let chunk = found.unwrap_or_default().map(|(runs, record)| {
            let content =
                Content::copy_of(&record, self.source(&file, lock.clone(), &runs, record.stored_size()), &loss);
            (record, content)
        });
        Ok(Upload { cache: self.clone(), lock, pins: pins.into_iter().map(|(pin, _)| pin).collect(), chunk, loss })
    }
}

impl Upload {
    pub fn loss(&self) -> Option<Error> {
        self.loss.get().map(|error| error.clone().context("the first tier no longer has it"))
    }

    /// Unpins the chunks, and removes them if they are damaged.
    pub async fn finish(self) -> Result<()> {
        for pin in self.pins {
            let (file, lock, is_lost) = (pin.file.clone(), self.lock.clone(), self.loss.get().is_some());
            let unpin = move |writer: &mut IndexWriter| {
                let _held = &lock;
                if is_lost && pin.file.is_unchanged(&pin.entry) {
                    pin.file.unlink(&pin.entry);
                }
                writer.unpin(&pin.entry)
            };
            // A cache that has gone or failed has no pins to mind.
            if file.read_index(|file| file.is_usable()).await.unwrap_or(false) {
                self.cache
                    .attachment
                    .change_index(&file, unpin)
                    .await
                    .map_err(|error| Status::Busy.error(error.message))?;
            }
        }
        Ok(())
    }
}
