//! One completion, from the choice of its slot to the end of its reply.

use std::sync::Arc;
use std::time::Duration;

use http_body_util::BodyExt;
use hyper::header::CONTENT_LENGTH;
use hyper::http::request::Parts;
use hyper::{Request, Response, StatusCode};

use super::Cache;
use crate::error::Result;
use crate::llama::metrics::Counter;
use crate::llama::prompt::Completion;
use crate::llama::reply::{self, Usage};
use crate::llama::slots::{Held, Lease};
use crate::llama::upstream::{Body, body};
use crate::llama::{failure, warn_once};
use crate::output;

impl Cache {
    pub async fn serve(self: &Arc<Self>, completion: Completion, head: Parts) -> Result<Response<Body>> {
        let launch = if self.pins(&completion) { None } else { Some(self.begin_launch().await) };
        // The epoch comes first, since a change of the server's scales is a stray too.
        let (epoch, scales) = (self.slots.epoch(), self.scales(&completion).await?);
        let prompt = completion.prompt(scales);
        let (slot, cache) = (self.slots.lease(&prompt, completion.slot).await, self.clone());
        // In a task of its own, which a client that leaves does not stop halfway.
        let prepare = async move { (cache.prepare(&slot, &prompt, epoch).await, slot, prompt) };
        let (restore_time, mut slot, prompt) = tokio::spawn(prepare).await.map_err(failure)?;

        // If the client leaves now, the slot has what both prompts share.
        let before = slot.held();
        slot.hold(before.clone().filter(|held| prompt.continues(&held.prompt)));
        let is_resumable = reply::is_resumable(&head);
        let request = Request::from_parts(head, body(completion.with(&format!(r#""id_slot":{}"#, slot.id))));
        let (response, is_in_slot) = match launch {
            None => (self.server.send(request).await?, true),
            Some(launch) => self.send_unpinned(request, &mut slot, launch).await?,
        };
        if response.status() != StatusCode::OK {
            if response.status().is_client_error() && self.pins(&completion) {
                slot.hold(before);
            }
            return Ok(response.map(BodyExt::boxed));
        }

        let before = before.filter(|held| prompt.shared_with(&held.prompt) > 0);
        let (lineage, tokens) = before.map(|held| (held.lineage, held.tokens)).unwrap_or_default();
        let (route, unsaved) = (completion.route, (!prompt.marks.is_empty()).then(|| Arc::new(completion)));
        slot.hold(is_in_slot.then_some(Held { prompt, lineage, epoch, tokens, unsaved }));
        if response.headers().contains_key(CONTENT_LENGTH) {
            slot.close();
        }
        let mut turn = Turn { cache: self.clone(), slot, route, restore_time, usage: Usage::default() };
        Ok(response.map(|content| reply::relay(content, is_resumable, move |piece| turn.read(piece))))
    }
}

struct Turn {
    cache: Arc<Cache>,
    slot: Lease,
    route: &'static str,
    restore_time: Option<Duration>,
    usage: Usage,
}

impl Turn {
    fn read(&mut self, piece: &[u8]) {
        self.usage.read(piece);
        if self.usage.has_ended {
            // The client's next request can come before this reply's last bytes.
            self.slot.close();
        }
    }
}

impl Drop for Turn {
    fn drop(&mut self) {
        let (route, slot) = (self.route, self.slot.id);
        let restore =
            self.restore_time.map(|time| format!(", restored in {} ms", time.as_millis())).unwrap_or_default();
        Counter::Requests.add(1);
        let Some((reused, all)) = self.usage.prompt() else {
            // Rewinding could take as long as the work that was cancelled.
            let is_saved = |_: &Arc<Completion>| self.cache.abilities.rolls_back;
            self.slot.hold(self.slot.held().map(|held| Held {
                tokens: 0,
                unsaved: held.unsaved.filter(is_saved),
                ..held
            }));
            return output::note(&format!("{route} in slot {slot}: ended early{restore}"));
        };
        Counter::PromptTokens.add(all);
        Counter::ReusedTokens.add(reused);
        Counter::RestoredTokens.add(self.restore_time.map_or(0, |_| reused));
        output::note(&format!("{route} in slot {slot}: reused {reused} of {all} prompt tokens{restore}"));
        if reused == 0 && self.restore_time.is_some() {
            let why = "this build cannot roll this model's state back to where the prompts part";
            warn_once("a request was served uncached although its start was restored", why);
        }
        // With context shifting, a reply can be longer than the context.
        let tokens = all.saturating_add(self.usage.generated()).min(self.cache.context);
        self.slot.hold(self.slot.held().map(|held| Held { tokens, ..held }));
        if self.cache.shares_context {
            self.cache.slots.forget_beyond(self.cache.context);
        }
    }
}
