//! Makes a slot ready for a prompt.

use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::Cache;
use crate::error::Result;
use crate::llama::blocking;
use crate::llama::metrics::Counter;
use crate::llama::prompt::Prompt;
use crate::llama::scratch::SlotFile;
use crate::llama::slots::{Epoch, Held, Lease};
use crate::llama::store::Stored;
use crate::llama::uploads::Lineage;

/// A state is restored only if it spares at least one part in so many of its own length.
const MIN_GAIN: usize = 32;

impl Cache {
    /// Gives the time that a restore took, if there was one.
    pub(super) async fn prepare(self: &Arc<Self>, slot: &Lease, prompt: &Prompt, epoch: Epoch) -> Option<Duration> {
        if slot.held().is_some_and(|held| !prompt.continues(&held.prompt)) {
            self.save(slot).await;
        }
        let growth = prompt.len.saturating_sub(slot.held().map_or(0, |held| held.prompt.len));
        if self.shares_context && self.slots.tokens() + growth as u64 > self.context {
            // The server is about to empty some.
            self.save_free_slots().await;
        }
        let held = slot.held().filter(|held| self.slots.is_current(held.epoch) && held.prompt.scales == prompt.scales);
        if self.adapters > 0 && held.is_none() {
            // Some builds keep a slot's state when its adapters go back to the server's own.
            let _ = self.server.erase(slot.id).await;
            slot.hold(None);
        }
        let (start, have) = (Instant::now(), held.map_or(0, |held| prompt.shared_with(&held.prompt)));
        let restored = if epoch.is_some() { self.restore(slot, prompt, have, epoch).await } else { Ok(false) };
        let restored = restored.inspect_err(|error| Counter::FailedRestores.fail("a prompt was not restored", error));
        slot.mark_used();
        restored.unwrap_or(false).then(|| start.elapsed())
    }

    /// The slot has the prompt up to the depth `have`.
    async fn restore(&self, slot: &Lease, prompt: &Prompt, have: usize, epoch: Epoch) -> Result<bool> {
        let gains = |depth: usize, state_len: usize| depth > have && (depth - have) * MIN_GAIN >= state_len;
        let waiting = self.uploads.closest(prompt).map(|upload| (prompt.shared_with(&upload.prompt), upload));
        let waiting = waiting.filter(|(depth, upload)| gains(*depth, upload.prompt.len));
        let at_hand = waiting.as_ref().map_or(have, |(depth, _)| *depth);
        let marks: Vec<_> =
            prompt.marks.iter().filter(|it| it.depth > at_hand && gains(it.depth, it.depth)).copied().collect();
        let store = self.store.clone();
        let found = if marks.is_empty() { Ok(None) } else { blocking(move || store.find(&marks)).await };
        let found = found.map(|found| found.filter(|(mark, hint)| gains(mark.depth, hint.prompt_len)));

        let (mark, hint) = match (found, waiting) {
            (Ok(Some(found)), _) => found,
            (_, Some((depth, upload))) => {
                return self.load(slot, &upload.state, prompt.cut(depth), upload.lineage.clone(), epoch).await;
            }
            (nothing, None) => return nothing.map(|_| false),
        };
        let (_permit, store, scratch) = (self.restores.acquire().await, self.store.clone(), self.scratch.clone());
        let fetch = blocking(move || {
            let (manifest, state) = (store.manifest(hint.manifest)?, SlotFile::new(&scratch)?);
            state.reserve(manifest.file_bytes())?;
            store.read(&manifest, &state.file).map(|()| (manifest, state))
        });
        // After a failure the next save stores everything, which replaces what was damaged.
        let (manifest, state) = fetch.await.inspect_err(|_| slot.hold(slot.held().map(without_lineage)))?;
        let lineage = Arc::new(Mutex::new(Arc::new(Stored { manifest, prompt: prompt.cut(mark.depth) })));
        let loaded = self.load(slot, &state, prompt.cut(mark.depth), lineage, epoch).await;
        // Freeing a large file takes a while.
        tokio::task::spawn_blocking(move || drop(state));
        loaded
    }

    async fn load(
        &self,
        slot: &Lease,
        state: &SlotFile,
        prompt: Prompt,
        lineage: Lineage,
        epoch: Epoch,
    ) -> Result<bool> {
        let _gate = self.stray_gate.read().await;
        // A stray could take the slot between the next two steps, and undo the first.
        if self.slots.epoch().is_none() || !self.is_safe(epoch) {
            return Ok(false);
        }
        slot.hold(None);
        if self.adapters > 0 || !slot.is_fresh() {
            self.server.prime(slot.id, &prompt.scales).await?;
        }
        let mut restored = state.transfer(&self.server, slot.id, "restore").await;
        // The server empties idle slots to make room for a prompt, but not for a restore.
        for other in (0..self.slots.count()).filter(|_| self.shares_context) {
            let Some(other) = restored.is_err().then(|| self.slots.lease_if_free(other)).flatten() else { continue };
            self.save(&other).await;
            other.hold(None);
            if self.server.erase(other.id).await? > 0 {
                restored = state.transfer(&self.server, slot.id, "restore").await;
            }
        }
        let tokens = restored?["n_restored"].as_u64().unwrap_or_default();
        slot.hold(Some(Held { prompt, lineage, epoch, tokens, unsaved: None }));
        Counter::Restores.add(1);
        Ok(true)
    }
}

fn without_lineage(held: Held) -> Held {
    Held { lineage: Lineage::default(), ..held }
}
