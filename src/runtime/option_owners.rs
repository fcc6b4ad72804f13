//! The options that only one kind of handle takes. One options file serves all of the `ferry` command, which compiles this
//! module too, and gives each handle its own.

#[derive(Clone, Copy, PartialEq)]
pub enum Owner {
    Runtime,
    Kv,
    /// A KV handle's tiers.
    Tiers,
    Fs,
}

impl Owner {
    /// `None` for an option of a store, or of both kinds of handle.
    pub fn of(name: &str) -> Option<Self> {
        match name {
            "io_threads" | "callback_threads" | "file_threads" | "max_requests" | "max_descriptors"
            | "memory_budget" | "pinned_pool" | "cuda_batch" | "cuda_kernel" | "host_copy_budget" | "bulk_rate"
            | "copy" | "receive" => Some(Self::Runtime),
            "require_checksum"
            | "compress"
            | "size_cache_entries"
            | "hit_ttl"
            | "miss_ttl"
            | "breaker_failures"
            | "breaker_probe_interval"
            | "group" => Some(Self::Kv),
            "write" | "max_backlog" => Some(Self::Tiers),
            "max_files" | "lock" => Some(Self::Fs),
            _ => name.starts_with("tier.").then_some(Self::Tiers),
        }
    }
}
