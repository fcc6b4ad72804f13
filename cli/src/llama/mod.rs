//! A prompt cache around an unmodified llama-server, which saves and restores the state of a slot as an opaque file.
//!
//! The server compares tokens itself, so restoring the wrong prompt is only a miss. It does not know which weights made a
//! file, so `identity` and the LoRA scales are in every key.

mod cache;
mod identity;
mod listener;
mod manifest;
mod metrics;
mod probe;
mod process;
mod prompt;
mod proxy;
mod reply;
mod scratch;
mod settings;
mod slots;
mod store;
mod uploads;
mod upstream;

use std::collections::BTreeSet;
use std::fmt::Display;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;

use self::cache::Cache;
use self::identity::Sources;
use self::process::Process;
use self::proxy::Proxy;
use self::scratch::Scratch;
pub use self::settings::Settings;
use self::store::Store;
use self::uploads::Uploads;
use self::upstream::Upstream;
use crate::codes::FERRY_IO;
use crate::error::{Error, Result};
use crate::output;
use crate::target::Target;

/// How long stopping waits for the server to write its slots, and then for their upload.
const STOP_LIMIT: Duration = Duration::from_secs(30);

/// Serves until the server ends, and gives its exit code.
pub fn run(settings: &Settings, target: &Target) -> Result<i32> {
    let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(2).enable_all().build()?;
    let listeners = runtime.block_on(listener::bind(settings))?;
    let (store, scratch) = (Arc::new(Store::open(target)?), Scratch::new()?);
    let (sources, uploads) = (Sources::find(settings), Uploads::start(store.clone()));
    let server = Upstream::new(scratch.socket(), settings)?;
    let mut process = Process::start(settings, &scratch)?;

    let proxy = Arc::new(Proxy::new(server.clone()));
    let advice = if store.keeps_backlog { "; the next start uploads those that the tier has" } else { "" };
    let cache = Cache::start(server, sources, store, scratch.folder(), uploads.clone());
    runtime.spawn(proxy.clone().use_cache(cache));
    for listener in listeners {
        runtime.spawn(listener.serve(proxy.clone()));
    }

    let code = process.wait(|| {
        let proxy = proxy.clone();
        runtime.spawn(async move { _ = tokio::time::timeout(STOP_LIMIT, proxy.save_slots()).await })
    })?;
    runtime.shutdown_timeout(Duration::from_secs(1));
    let flush = std::thread::spawn(move || uploads.flush());
    if !process.linger(Duration::from_secs(1), || flush.is_finished()) {
        output::note(&format!("storing the last prompts, for up to {STOP_LIMIT:?}; a second signal stops at once"));
    }
    if !process.linger(STOP_LIMIT, || flush.is_finished()) {
        output::warn(&format!("stopping before the last prompts were stored{advice}"));
    }
    Ok(code)
}

/// For what would be the same for every request.
fn warn_once(what: &'static str, detail: impl Display) {
    static SAID: Mutex<BTreeSet<&str>> = Mutex::new(BTreeSet::new());
    if SAID.lock().insert(what) {
        output::warn(&format!("{what}: {detail}"));
    }
}

fn failure(cause: impl Display) -> Error {
    Error::new(FERRY_IO, cause.to_string())
}

/// The library's calls block.
async fn blocking<T: Send + 'static>(work: impl FnOnce() -> Result<T> + Send + 'static) -> Result<T> {
    tokio::task::spawn_blocking(work).await.map_err(failure)?
}
