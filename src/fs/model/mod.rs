//! Models in the Hugging Face cache layout: `refs/main` names one of `snapshots/<hash>/`.

pub mod adapters;
mod content;
mod hash;
mod identity;
mod layout;
pub mod marker;
mod mode;
mod prune;
mod pull;
mod push;
mod record;
pub mod resolve;
mod revision;
pub mod shard_names;

pub use self::prune::HeldSnapshots;
pub use self::pull::ExtraFolder;
use crate::runtime::Operation;
use crate::runtime::codes::FERRY_PRIORITY_BULK;

const PULL: Operation = Operation { name: "pull", flags: 0, priority: FERRY_PRIORITY_BULK };
