//! Which layers of which chunks a restore has in place.
//!
//! The engine reads an announced layer, and computes into the blocks of the chunks that are not good, while the rest
//! arrives. So a verified layer is never written again, and a chunk is called bad only once nothing can write to it.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;
use tokio::sync::Notify;

use super::Prompt;
use super::announce::Announcer;
use crate::memory::{Buffer, Layering, ReadyBuffers, Shift};
use crate::runtime::{Result, Status};

#[derive(Default)]
struct State {
    /// By chunk.
    is_whole: Vec<bool>,
    /// By chunk and then layer, the checksum of each layer that is in place and verified.
    verified: Vec<Vec<Option<u32>>>,
    /// The chunks from this one on have been given up, and nothing writes to them any more.
    good: usize,
    /// The next to announce, and how many leading chunks have it.
    layer: usize,
    having: usize,
}

pub struct Restore {
    pub prompt: Prompt,
    pub layering: Layering,
    pub slice_len: u64,
    /// By `slice_len`.
    pub shift: Shift,
    announcer: Arc<Announcer>,
    ready: OnceLock<ReadyBuffers>,
    /// By chunk, made when its first byte comes.
    buffers: Vec<OnceLock<Buffer>>,
    state: Mutex<State>,
    /// No writer is made for this chunk or a later one.
    first_failure: AtomicUsize,
    has_failed: Notify,
}

impl Restore {
    pub fn new(prompt: Prompt, chunks: usize, announcer: Arc<Announcer>) -> Arc<Self> {
        let state = State {
            is_whole: vec![false; chunks],
            verified: vec![Vec::new(); chunks],
            good: chunks,
            ..State::default()
        };
        Arc::new(Self {
            layering: prompt.layering(),
            slice_len: prompt.slice_len(),
            shift: Shift::by(prompt.slice_len()),
            prompt,
            announcer,
            ready: OnceLock::new(),
            buffers: vec![OnceLock::new(); chunks],
            state: Mutex::new(state),
            first_failure: usize::MAX.into(),
            has_failed: Notify::new(),
        })
    }

    pub fn begin(&self, buffers: ReadyBuffers) {
        let _ = self.ready.set(buffers);
    }

    /// A lease on a chunk's blocks, unless it has been given up.
    pub fn buffer(&self, chunk: usize) -> Option<Buffer> {
        let is_wanted = || chunk < self.first_failure.load(SeqCst);
        let ready = self.ready.get().filter(|_| is_wanted())?;
        let buffer = self.buffers[chunk].get_or_init(|| ready.buffer(self.prompt.spans(chunk)));
        let _not_settling = self.state.lock();
        is_wanted().then(|| buffer.clone())
    }

    /// Waits until a chunk has no writer and no GPU copy.
    pub async fn settled(&self, chunk: usize) {
        // A writer that was being made exists by now.
        drop(self.state.lock());
        if let Some(buffer) = self.buffers[chunk].get() {
            buffer.unshared().await;
        }
    }

    pub fn verified(&self, chunk: usize, layer: usize) -> Option<u32> {
        *self.state.lock().verified[chunk].get(layer)?
    }

    pub fn has_verified_any(&self, chunk: usize) -> bool {
        !self.state.lock().verified[chunk].is_empty()
    }

    /// Takes the layers that an attempt has put in place: each with its checksum, and whether that is the stored one.
    pub fn verify(&self, chunk: usize, layers: impl Iterator<Item = (usize, u32, bool)>) -> Result<()> {
        let mut differing = None;
        self.update(|state| {
            let verified = &mut state.verified[chunk];
            for (layer, crc, is_sound) in layers {
                match verified.get(layer) {
                    Some(Some(earlier)) => differing = differing.or((*earlier != crc).then_some(layer)),
                    // One that does not match is left to the chunk's own checksum.
                    _ if is_sound => {
                        verified.resize(self.layering.layers, None);
                        verified[layer] = Some(crc);
                    }
                    _ => {}
                }
            }
        });
        let differs = |layer| format!("its layer {layer} differs from the copy that another tier gave");
        differing.map_or(Ok(()), |layer| Err(Status::Corrupt.error(differs(layer))))
    }

    pub fn record(&self, chunk: usize, is_ok: bool) {
        if is_ok {
            return self.update(|state| state.is_whole[chunk] = true);
        }
        if self.first_failure.fetch_min(chunk, SeqCst) > chunk {
            self.has_failed.notify_one();
        }
    }

    /// Runs beside the get, and lets the announcements go on without the chunks that fail.
    pub async fn give_up_failures(&self) -> ! {
        loop {
            self.has_failed.notified().await;
            let (first, good) = (self.first_failure.load(SeqCst), self.state.lock().good);
            for chunk in first..good {
                self.settled(chunk).await;
            }
            self.update(|state| state.good = first);
        }
    }

    fn update(&self, change: impl FnOnce(&mut State)) {
        let (state, layers) = (&mut *self.state.lock(), self.layering.layers);
        change(state);
        while state.layer < layers {
            // The last layer waits for each chunk's result, so that it agrees with the request's.
            let has = |chunk: &usize| {
                state.is_whole[*chunk]
                    || (state.layer + 1 < layers && matches!(state.verified[*chunk].get(state.layer), Some(Some(_))))
            };
            state.having += (state.having..state.good).take_while(has).count();
            if state.having < state.good {
                return;
            }
            self.announcer.announce_next(state.good);
            (state.layer, state.having) = (state.layer + 1, 0);
        }
    }
}

/// However the get has ended, every layer is announced. The request completes after that.
impl Drop for Restore {
    fn drop(&mut self) {
        let (State { is_whole, layer, .. }, buffers, layers) =
            (std::mem::take(self.state.get_mut()), std::mem::take(&mut self.buffers), self.layering.layers);
        let (announcer, good) = (self.announcer.clone(), is_whole.iter().take_while(|is_whole| **is_whole).count());
        if layer < layers {
            self.announcer.job.guard().clone().spawn(async move {
                for buffer in buffers[good..].iter().filter_map(OnceLock::get) {
                    buffer.unshared().await;
                }
                (layer..layers).for_each(|_| announcer.announce_next(good));
            });
        }
    }
}
