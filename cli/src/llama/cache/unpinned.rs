//! Some builds ignore `id_slot` on `/v1/messages`. They do choose the slot that has most of the prompt, so a restore
//! works. But to save the prompt later, `/slots` must be watched for where it went.

use std::sync::Arc;
use std::time::Duration;

use hyper::body::Incoming;
use hyper::{Request, Response};
use serde_json::Value;
use tokio::sync::MutexGuard;

use super::Cache;
use crate::error::Result;
use crate::llama::slots::Lease;
use crate::llama::upstream::Body;

const POLL: Duration = Duration::from_millis(5);

impl Cache {
    /// The server may choose any idle slot, so they are saved first.
    pub(super) async fn begin_launch(self: &Arc<Self>) -> MutexGuard<'_, ()> {
        let launch = self.launching.lock().await;
        self.save_free_slots().await;
        launch
    }

    /// Exchanges `slot` for the one that the server chose. Says whether that was found.
    pub(super) async fn send_unpinned(
        &self,
        request: Request<Body>,
        slot: &mut Lease,
        launch: MutexGuard<'_, ()>,
    ) -> Result<(Response<Incoming>, bool)> {
        let gate = self.stray_gate.write().await;
        let before = self.server.get("/slots").await?;
        let mut response = std::pin::pin!(self.server.send(request));
        loop {
            let answered = tokio::time::timeout(POLL, &mut response).await.ok();
            let is_found = self.follow(slot, &before, &self.server.get("/slots").await?);
            if let Some(response) = answered {
                return Ok((response?, is_found));
            }
            if is_found {
                drop((launch, gate));
                return Ok((response.await?, true));
            }
        }
    }

    fn follow(&self, slot: &mut Lease, before: &Value, now: &Value) -> bool {
        let has_new_task = |id: &usize| before[id]["id_task"] != now[id]["id_task"];
        if has_new_task(&slot.id) {
            return true;
        }
        let mut others = (0..self.slots.count()).filter(has_new_task).filter_map(|id| self.slots.lease_if_free(id));
        let Some(chosen) = others.next() else { return false };
        chosen.hold(None);
        chosen.mark_used();
        *slot = chosen;
        true
    }
}
