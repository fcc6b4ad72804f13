//! The cache: `turn` serves a request, `restore` fills its slot first, and `save` stores the slot later.

mod restore;
mod save;
mod turn;
mod unpinned;

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::{Mutex, RwLock, Semaphore};

use super::identity::Sources;
use super::probe::{self, Abilities};
use super::prompt::{Completion, MESSAGES};
use super::settings::Settings;
use super::slots::{Epoch, Slots, Stray};
use super::store::Store;
use super::uploads::Uploads;
use super::upstream::Upstream;
use super::{blocking, failure, warn_once};
use crate::error::Result;
use crate::output;

const LOADING_POLL: Duration = Duration::from_millis(20);
/// Each takes a state's worth of scratch space.
const MAX_RESTORES: usize = 2;

pub struct Cache {
    server: Upstream,
    pub slots: Slots,
    store: Arc<Store>,
    uploads: Arc<Uploads>,
    sources: Sources,
    scratch: PathBuf,
    abilities: Abilities,
    adapters: usize,
    /// The most tokens that a slot can hold, or all of them together if they share it.
    context: u64,
    shares_context: bool,
    shows_slots: bool,
    restores: Semaphore,
    /// Restores share it, so that no stray or unpinned request starts during one.
    stray_gate: RwLock<()>,
    /// The server writes one slot file at a time.
    saving: Mutex<()>,
    /// Held until an unpinned request has been seen in a slot.
    launching: Mutex<()>,
}

impl Cache {
    /// Waits for the model to load. An error says why its prompts cannot be cached.
    pub async fn start(
        server: Upstream,
        mut sources: Sources,
        store: Arc<Store>,
        scratch: PathBuf,
        uploads: Arc<Uploads>,
    ) -> Result<Arc<Self>> {
        while server.is_loading().await {
            tokio::time::sleep(LOADING_POLL).await;
        }
        let (props, process) = (server.get("/props").await?, PathBuf::from(format!("/proc/{}", server.pid().await?)));
        let settings = Settings::of_process(&process)?;
        let count =
            props["total_slots"].as_u64().filter(|it| *it > 0).ok_or_else(|| failure("the server has no slots"))?;
        let context = props["default_generation_settings"]["n_ctx"].as_u64().unwrap_or(u32::MAX.into());
        let (shares_context, shows_slots) = (settings.slots_share_context(), props["endpoint_slots"] == true);
        let adapters = server.get("/lora-adapters").await?.as_array().map_or(0, Vec::len);
        let abilities = probe::abilities(&server, &scratch, count as usize).await?;
        let (prefix, sources) =
            blocking(move || Ok((sources.key_prefix(&settings, &props, &process)?, sources))).await?;
        output::note(&format!("caching prompts in {}, under {prefix}", store.shown));
        store.key_prefix.get_or_init(|| prefix);
        if !abilities.rolls_back {
            output::warn(
                "this build cannot roll back this model's restored state: conversations resume, but one that is \
                 edited, or shares only a system prompt, is served uncached",
            );
        }
        let cache = Arc::new(Self {
            server,
            slots: Slots::new(count as usize),
            store,
            uploads,
            sources,
            scratch,
            abilities,
            adapters,
            context,
            shares_context,
            shows_slots,
            restores: Semaphore::new(MAX_RESTORES),
            stray_gate: RwLock::new(()),
            saving: Mutex::new(()),
            launching: Mutex::new(()),
        });
        tokio::spawn(cache.clone().save_when_idle());
        Ok(cache)
    }

    fn pins(&self, completion: &Completion) -> bool {
        completion.route != MESSAGES || self.abilities.pins_messages
    }

    pub fn can_serve(&self, completion: &Completion) -> bool {
        let can = self.pins(completion) || (self.shows_slots && self.adapters == 0);
        if !can {
            let why = "this build chooses their slots itself, which needs /slots and no LoRA adapters, or else -np 1";
            warn_once("requests to /v1/messages are served uncached", why);
        }
        can
    }

    pub async fn admit_stray(self: &Arc<Self>) -> Stray {
        self.save_free_slots().await;
        let _gate = self.stray_gate.write().await;
        self.slots.stray()
    }

    /// A stray may have left another prompt in the slot, which is only a miss. With adapters it may have left other
    /// weights' state, which must be neither saved nor mixed with a restored one.
    fn is_safe(&self, since: Epoch) -> bool {
        (self.adapters == 0 || self.slots.is_current(since)) && self.sources.are_unchanged()
    }

    /// As the server works them out: those of the request, with the rest off, or else its own.
    async fn scales(&self, completion: &Completion) -> Result<Vec<f32>> {
        if self.adapters == 0 || !completion.lora.is_empty() {
            let scale = |id| completion.lora.iter().rfind(|(named, _)| *named == id).map_or(0.0, |(_, scale)| *scale);
            return Ok((0..self.adapters as u64).map(scale).collect());
        }
        let adapters = self.server.get("/lora-adapters").await?;
        let scale = |id: usize| adapters[id]["scale"].as_f64().map(|scale| scale as f32);
        (0..self.adapters).map(scale).collect::<Option<_>>().ok_or_else(|| failure("/lora-adapters gave no scales"))
    }
}
