pub mod bench;
pub mod cp;
pub mod doctor;
pub mod du;
mod filter;
pub mod gc;
pub mod llama;
pub mod ls;
pub mod models;
pub mod rm;
mod stack;
pub mod verify;

/// Milliseconds since 1970.
fn now_ms() -> i64 {
    std::time::UNIX_EPOCH.elapsed().unwrap_or_default().as_millis() as i64
}
