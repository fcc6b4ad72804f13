//! RPC over ZeroMQ, in the frames of LMCache's multiprocess queue.

mod budget;
mod client;
pub mod protocol;
mod server;
mod transport;

use std::sync::Arc;
use std::time::Duration;

use self::budget::Budget;
pub use self::client::Client;
use self::protocol::Dialect;
pub use self::server::{MqCall, Server};
use self::transport::zmtp;
use crate::runtime::metrics::Gauge;
use crate::runtime::units::{GIB, KIB, MIB, TIB, format_duration, format_size};
use crate::runtime::{Error, Options, Result};

/// The most payload frames in one call.
pub const MAX_PAYLOADS: usize = 256;
/// Messages that a thread reads before it hands them on. Few, so that the stages of a call overlap.
const BATCH: usize = 16;
const MAX_SPIN: Duration = Duration::from_millis(1);

/// The options that clients and servers share.
#[derive(Clone, Copy)]
struct Settings {
    dialect: Dialect,
    dead_after: Duration,
    max_message: usize,
    queue_size: usize,
    queue_bytes: usize,
    spin: Duration,
}

impl Settings {
    /// Takes the last options, so that a misspelt `dialect` is reported as such and not as a missing one.
    fn finish(mut options: Options) -> Result<Self> {
        let dialect =
            options.typed("dialect", None, &"none", Dialect::CHOICES, |text| Dialect::find(text).map(Some))?;
        let dead_after = options.period("dead_after", Duration::from_secs(30))?;
        let max_message = options.size("max_message", 256 * MIB, KIB..=2 * GIB)? as usize;
        let queue_size = options.count("queue_size", 16384, 1..=1 << 24)?;
        let queue_bytes = options.size("queue_bytes", GIB, KIB..=TIB)? as usize;
        let spin = options.duration("spin", Duration::from_micros(100))?;
        if spin > MAX_SPIN {
            return Err(Error::option("spin", format!("must be at most {}", format_duration(MAX_SPIN))));
        }
        options.finish()?;
        let missing = || Error::option("dialect", format!("is required, and must be {}", Dialect::CHOICES));
        Ok(Self { dialect: dialect.ok_or_else(missing)?, dead_after, max_message, queue_size, queue_bytes, spin })
    }

    /// The room for messages that are still arriving. One of any allowed size fits.
    fn intake(&self, gauge: &Gauge) -> Arc<Budget> {
        Budget::new(self.queue_bytes.max(self.max_message + zmtp::ALLOWANCE), gauge)
    }

    fn check_size(&self, what: &str, bytes: usize) -> Result<()> {
        if bytes <= self.max_message {
            return Ok(());
        }
        let limit = format_size(self.max_message as u64);
        Err(Error::invalid(format!("{what} has {bytes} bytes, above the limit of {limit} (option max_message)")))
    }
}
