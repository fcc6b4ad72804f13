//! When a slot is saved. The server does nothing else while it writes the file, so that waits until it is idle, or
//! until the state would be lost.

use std::sync::Arc;
use std::time::Duration;

use hyper::Method;

use super::Cache;
use crate::error::Result;
use crate::llama::failure;
use crate::llama::metrics::Counter;
use crate::llama::prompt::Completion;
use crate::llama::scratch::SlotFile;
use crate::llama::slots::{Held, Lease};
use crate::llama::uploads::Upload;

/// An agent's next request often comes sooner than this.
const IDLE: Duration = Duration::from_millis(100);

impl Cache {
    pub(super) async fn save_when_idle(self: Arc<Self>) {
        loop {
            self.room_for_an_upload().await;
            self.save(&self.slots.lease_unsaved_when_idle(IDLE).await).await;
        }
    }

    pub async fn save_before_stopping(&self) {
        while let Some(slot) = self.slots.lease_unsaved().await {
            self.room_for_an_upload().await;
            self.save(&slot).await;
        }
    }

    /// In a task of its own, which a client that leaves does not stop halfway.
    pub(super) async fn save_free_slots(self: &Arc<Self>) {
        let cache = self.clone();
        let save = async move {
            for _ in 0..cache.slots.count() {
                let Some(slot) = cache.slots.lease_unsaved().await else { break };
                cache.save(&slot).await;
            }
        };
        let _ = tokio::spawn(save).await;
    }

    async fn room_for_an_upload(&self) {
        while !self.uploads.have_room() {
            tokio::time::sleep(IDLE).await;
        }
    }

    /// It is tried once for each state.
    pub(super) async fn save(&self, slot: &Lease) {
        let Some(mut held) = slot.held() else { return };
        let Some(completion) = held.unsaved.take() else { return };
        slot.hold(Some(held.clone()));
        if let Err(error) = self.write_file(slot, held, &completion).await {
            Counter::FailedSaves.fail("a prompt was not saved", &error);
        }
    }

    async fn write_file(&self, slot: &Lease, held: Held, completion: &Completion) -> Result<()> {
        let _one = self.saving.lock().await;
        if !self.is_safe(held.epoch) {
            return Ok(());
        }
        if !self.uploads.have_room() {
            return Err(failure("too much is waiting for the store"));
        }
        let mut prompt = held.prompt;
        if !self.abilities.rolls_back {
            self.rewind(slot, completion).await?;
            prompt.marks.drain(..prompt.marks.len() - 1);
        }
        let state = SlotFile::new(&self.scratch)?;
        let reply = state.transfer(&self.server, slot.id, "save").await?;
        let bytes = state.file.metadata()?.len();
        if reply["n_written"] != bytes {
            return Err(failure(format!(
                "the server did not write its whole state; is {} full?",
                self.scratch.display()
            )));
        }
        // The server may have emptied the slot, or given it to a stray.
        let is_intact = reply["n_saved"]
            .as_u64()
            .is_some_and(|tokens| tokens > held.tokens / 2 || !self.abilities.rolls_back && tokens > 0);
        if is_intact && self.is_safe(held.epoch) {
            self.uploads.add(Upload { state, bytes, prompt, lineage: held.lineage });
        }
        Ok(())
    }

    /// Takes the slot back to the end of the request's last message, which the next request extends whatever becomes of
    /// the reply. The server does that from a checkpoint, which it does not save.
    async fn rewind(&self, slot: &Lease, completion: &Completion) -> Result<()> {
        let limits = ["n_predict", "max_tokens", "max_output_tokens"].map(|name| format!(r#""{name}":1"#)).join(",");
        let fields = format!(r#""id_slot":{},"stream":false,"add_generation_prompt":false,{limits}"#, slot.id);
        self.server.call(Method::POST, completion.route, completion.with(&fields)).await.map(drop)
    }
}
