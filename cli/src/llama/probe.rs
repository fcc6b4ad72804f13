//! What this build can do with this model's state. Its version does not tell, so a few tokens are tried at the start.

use std::path::Path;

use serde_json::json;

use super::failure;
use super::prompt::MESSAGES;
use super::scratch::SlotFile;
use super::upstream::Upstream;
use crate::error::Result;

const SLOT: usize = 0;

pub struct Abilities {
    /// Whether a restored state serves a prompt that departs from it. If not, it serves only one that extends it.
    pub rolls_back: bool,
    /// Whether `/v1/messages` obeys `id_slot`.
    pub pins_messages: bool,
}

pub async fn abilities(server: &Upstream, folder: &Path, slot_count: usize) -> Result<Abilities> {
    let (state, tokens) = (SlotFile::new(folder)?, Vec::from_iter(40..52));
    let reused = async |tokens: &[u32]| {
        let reply = server.post("/completion", json!({"prompt": tokens, "n_predict": 0, "id_slot": SLOT})).await?;
        Result::Ok(reply["timings"]["cache_n"].as_u64().unwrap_or_default())
    };
    let serves = async |tokens: &[u32]| {
        server.prime(SLOT, &[]).await?;
        state.transfer(server, SLOT, "restore").await?;
        Result::Ok(reused(tokens).await? > 0)
    };
    reused(&tokens).await?;
    state.transfer(server, SLOT, "save").await?;
    let rolls_back = serves(&[&tokens[..tokens.len() - 2], &[60, 61]].concat()).await?;
    if !rolls_back && !serves(&[&tokens[..], &[60]].concat()).await? {
        return Err(failure("the server reuses nothing of a restored slot"));
    }

    // Left to itself, the server would choose a slot that has not been used.
    server.erase(SLOT).await?;
    let message = json!({"messages": [{"role": "user", "content": "a"}], "max_tokens": 1, "id_slot": SLOT});
    let pins_messages =
        slot_count == 1 || (server.post(MESSAGES, message).await.is_ok() && server.erase(SLOT).await? > 0);
    for slot in 0..slot_count {
        if server.erase(slot).await? > 0 || slot == SLOT {
            server.prime(slot, &[]).await?;
            server.erase(slot).await?;
        }
    }
    Ok(Abilities { rolls_back, pins_messages })
}
