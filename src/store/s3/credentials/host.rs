//! Credentials from a callback of the host.

use std::sync::Arc;

use parking_lot::Mutex;
use reqsign_aws_v4::Credential;
use tokio::sync::oneshot;

use crate::runtime::{Result, Scope, Shared, Status, threads};
use crate::store::Location;

/// Takes the URL that was opened. `None` leaves it to the other sources. It may block.
pub type Callback = Arc<dyn Fn(&str) -> Result<Option<Credential>> + Send + Sync>;

#[derive(Default)]
struct Slot(Mutex<Option<Callback>>);

/// For the handles that are opened from now on.
pub fn set_callback(runtime: &Shared, callback: Option<Callback>) {
    // The old one's destructor is the host's code, so it runs outside the lock.
    let old = std::mem::replace(&mut *runtime.attachment(Slot::default).0.lock(), callback);
    drop(old);
}

pub struct Host {
    scope: Arc<Scope>,
    url: String,
    callback: Callback,
    /// Held by the thread, so that a callback that never returns costs one thread and no more.
    turn: Arc<tokio::sync::Mutex<()>>,
}

impl Host {
    pub fn of(scope: &Arc<Scope>, location: &Location) -> Option<Self> {
        let callback = scope.runtime().attachment(Slot::default).0.lock().clone()?;
        Some(Self { scope: scope.clone(), url: location.to_string(), callback, turn: Arc::default() })
    }

    /// On a thread of its own, where it holds up neither completions nor file I/O.
    pub async fn ask(&self) -> Result<Option<Credential>> {
        let turn = self.turn.clone().lock_owned().await;
        let (guard, callback, url) = (self.scope.enter()?, self.callback.clone(), self.url.clone());
        let (sender, answer) = oneshot::channel();
        threads::spawn("ferry-keys", move || {
            threads::mark_awaited();
            let _ = sender.send(callback(&url));
            drop((callback, turn, guard));
        })?;
        answer.await.map_err(|_| Status::Internal.error("its thread ended early"))?
    }
}
