//! Slot files that wait to be stored, and the thread that stores them while requests go on.

use std::collections::VecDeque;
use std::sync::Arc;

use parking_lot::{Condvar, Mutex};

use super::metrics::Counter;
use super::prompt::Prompt;
use super::scratch::SlotFile;
use super::store::{Store, Stored};
use crate::output;

/// No file is added while this much waits, so scratch space is this and one state.
const MAX_BYTES: u64 = 2 << 30;
const MAX_FILES: usize = 64;
/// The server's threads come first.
const NICENESS: i32 = 10;

/// Shared by the turns of a conversation, since one may begin before the last is stored.
pub type Lineage = Arc<Mutex<Arc<Stored>>>;

pub struct Upload {
    pub state: SlotFile,
    pub bytes: u64,
    pub prompt: Prompt,
    pub lineage: Lineage,
}

pub struct Uploads {
    store: Arc<Store>,
    waiting: Mutex<VecDeque<Arc<Upload>>>,
    changed: Condvar,
}

impl Uploads {
    pub fn start(store: Arc<Store>) -> Arc<Self> {
        let uploads = Arc::new(Self { store, waiting: Mutex::default(), changed: Condvar::new() });
        let own = uploads.clone();
        std::thread::spawn(move || own.run());
        uploads
    }

    pub fn have_room(&self) -> bool {
        let waiting = self.waiting.lock();
        waiting.len() < MAX_FILES && waiting.iter().map(|upload| upload.bytes).sum::<u64>() < MAX_BYTES
    }

    pub fn add(&self, upload: Upload) {
        self.waiting.lock().push_back(Arc::new(upload));
        self.changed.notify_all();
    }

    /// The newest of those that share the most with this prompt.
    pub fn closest(&self, prompt: &Prompt) -> Option<Arc<Upload>> {
        self.waiting.lock().iter().max_by_key(|upload| prompt.shared_with(&upload.prompt)).cloned()
    }

    pub fn flush(&self) {
        self.changed.wait_while(&mut self.waiting.lock(), |waiting| !waiting.is_empty());
        if let Err(error) = self.store.flush() {
            output::warn(&format!("some prompts were not stored: {}", error.message));
        }
    }

    fn run(&self) {
        let _ = rustix::process::setpriority_process(Some(rustix::thread::gettid()), NICENESS);
        loop {
            let mut waiting = self.waiting.lock();
            self.changed.wait_while(&mut waiting, |waiting| waiting.is_empty());
            let upload = waiting[0].clone();
            drop(waiting);
            self.upload(&upload);
            self.waiting.lock().pop_front();
            self.changed.notify_all();
        }
    }

    fn upload(&self, upload: &Upload) {
        let before = upload.lineage.lock().clone();
        match self.store.write(&upload.state.file, &upload.prompt, &before) {
            Ok((manifest, written)) => {
                *upload.lineage.lock() = Arc::new(Stored { manifest, prompt: upload.prompt.clone() });
                Counter::StateBytes.add(upload.bytes);
                Counter::StoredBytes.add(written);
                Counter::Saves.add(1);
                output::note(&format!(
                    "saved a state of {} by writing {}",
                    output::size(upload.bytes),
                    output::size(written)
                ));
            }
            Err(error) => Counter::FailedSaves.fail("a prompt was not saved", &error),
        }
    }
}
