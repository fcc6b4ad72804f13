//! The library's own parsers, with as little around them as they need.
#![allow(dead_code, unused_imports)]

#[path = "../../tests/interleavings/cache.rs"]
pub mod cache;
#[path = "../../src/mq/protocol/msgpack.rs"]
pub mod msgpack;
#[path = "../../src/store/s3/profile_file.rs"]
pub mod profile_file;
#[path = "../../src/mq/transport/zmtp.rs"]
pub mod zmtp;

#[path = "../../src/runtime"]
pub mod runtime {
    pub mod codes;
    mod error;
    pub mod units;
    pub use self::error::*;
}

#[path = "../../src/memory"]
pub mod memory {
    mod checksum;
    pub use self::checksum::Crc;
}

mod chunks {
    pub use crate::cache;
}

/// There is one thread.
fn switch() {}

fn let_others_run() {}

pub mod mq {
    pub const MAX_PAYLOADS: usize = 256;

    /// It has room for every charge of an even amount.
    pub mod budget {
        pub struct Budget;
        pub struct Charge;

        impl Budget {
            pub fn charge(&self, amount: usize) -> Option<Charge> {
                amount.is_multiple_of(2).then_some(Charge)
            }
        }
    }
}
