//! The counters that are added to the server's `/metrics`.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use crate::error::Error;
use crate::output;

const WARNING_INTERVAL: Duration = Duration::from_secs(10);

/// In the order of `NAMES`.
#[derive(Clone, Copy)]
pub enum Counter {
    Requests,
    PromptTokens,
    ReusedTokens,
    RestoredTokens,
    Restores,
    FailedRestores,
    Saves,
    FailedSaves,
    StateBytes,
    StoredBytes,
}

const NAMES: [(&str, &str); 10] = [
    ("requests", "Completions that passed through the cache."),
    ("prompt_tokens", "The tokens of their prompts."),
    ("reused_tokens", "Those that the server did not compute."),
    ("restored_tokens", "Those of them that came from a restored state."),
    ("restores", "States that were restored into a slot."),
    ("failed_restores", "Lookups and restores that failed, and so were misses."),
    ("saves", "States that were stored."),
    ("failed_saves", "States that could not be stored."),
    ("state_bytes", "The size of the stored states."),
    ("stored_bytes", "What was written to the store for them."),
];

static VALUES: [AtomicU64; NAMES.len()] = [const { AtomicU64::new(0) }; NAMES.len()];

impl Counter {
    pub fn add(self, amount: u64) {
        VALUES[self as usize].fetch_add(amount, Relaxed);
    }

    /// Counts every failure, and logs one now and then.
    pub fn fail(self, what: &str, error: &Error) {
        static WARNED: Mutex<[Option<Instant>; NAMES.len()]> = Mutex::new([None; NAMES.len()]);
        let warned = &mut WARNED.lock()[self as usize];
        if warned.is_none_or(|at| at.elapsed() > WARNING_INTERVAL) {
            *warned = Some(Instant::now());
            output::warn(&format!("{what}: {}", error.message));
        }
        self.add(1);
    }
}

pub fn text() -> String {
    let lines = |((name, help), value): (&(&str, &str), &AtomicU64)| {
        let name = format!("ferry_llama_{name}_total");
        format!("# HELP {name} {help}\n# TYPE {name} counter\n{name} {}\n", value.load(Relaxed))
    };
    NAMES.iter().zip(&VALUES).map(lines).collect()
}
