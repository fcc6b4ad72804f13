//! A shared pointer whose holder can wait until it is the only one.

use std::ops::Deref;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use tokio::sync::Notify;

#[derive(Default)]
pub struct Counted<T>(Arc<Shared<T>>);

#[derive(Default)]
struct Shared<T> {
    value: T,
    /// Unlike the `Arc`'s own count, it falls while `is_alone` can still be told.
    others: AtomicUsize,
    is_alone: Notify,
}

impl<T> Counted<T> {
    pub fn new(value: T) -> Self {
        Self(Arc::new(Shared { value, others: 0.into(), is_alone: Notify::new() }))
    }

    pub async fn alone(&self) {
        while self.0.others.load(Acquire) > 0 {
            self.0.is_alone.notified().await;
        }
        // For another task that waits on this same holder.
        self.0.is_alone.notify_one();
    }
}

impl<T> Clone for Counted<T> {
    fn clone(&self) -> Self {
        self.0.others.fetch_add(1, Relaxed);
        Self(self.0.clone())
    }
}

impl<T> Drop for Counted<T> {
    fn drop(&mut self) {
        if self.0.others.fetch_sub(1, Release) == 1 {
            self.0.is_alone.notify_one();
        }
    }
}

impl<T> Deref for Counted<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.0.value
    }
}
