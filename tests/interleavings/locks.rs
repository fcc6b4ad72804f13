//! What the library uses of `parking_lot`, on shuttle's locks.

use std::ops::{Deref, DerefMut};
use std::time::Duration;

use shuttle::sync;

#[derive(Default)]
pub struct Mutex<T>(sync::Mutex<T>);

/// The guard is absent only while a `Condvar` waits.
pub struct MutexGuard<'a, T>(Option<sync::MutexGuard<'a, T>>, &'a Mutex<T>);

impl<T> Mutex<T> {
    pub fn new(value: T) -> Self {
        Self(sync::Mutex::new(value))
    }

    pub fn lock(&self) -> MutexGuard<'_, T> {
        MutexGuard(Some(self.0.lock().unwrap()), self)
    }

    pub fn try_lock_for(&self, _: Duration) -> Option<MutexGuard<'_, T>> {
        Some(MutexGuard(Some(self.0.try_lock().ok()?), self))
    }
}

impl<T> Deref for MutexGuard<'_, T> {
    type Target = T;

    fn deref(&self) -> &T {
        self.0.as_ref().unwrap()
    }
}

impl<T> DerefMut for MutexGuard<'_, T> {
    fn deref_mut(&mut self) -> &mut T {
        self.0.as_mut().unwrap()
    }
}

#[derive(Default)]
pub struct RwLock<T>(Mutex<T>);

impl<T> RwLock<T> {
    pub fn read(&self) -> MutexGuard<'_, T> {
        self.0.lock()
    }

    pub fn write(&self) -> MutexGuard<'_, T> {
        self.0.lock()
    }
}

#[derive(Default)]
pub struct Condvar(sync::Condvar);

impl Condvar {
    pub fn new() -> Self {
        Self::default()
    }

    pub fn notify_one(&self) {
        self.0.notify_one();
    }

    pub fn notify_all(&self) {
        self.0.notify_all();
    }

    pub fn wait<T>(&self, guard: &mut MutexGuard<'_, T>) {
        guard.0 = Some(self.0.wait(guard.0.take().unwrap()).unwrap());
    }

    /// Shuttle has no clock, so the time is up whenever this thread is next scheduled.
    pub fn wait_for<T>(&self, guard: &mut MutexGuard<'_, T>, _: Duration) {
        guard.0 = None;
        *guard = guard.1.lock();
    }

    pub fn wait_while<T>(&self, guard: &mut MutexGuard<'_, T>, mut blocked: impl FnMut(&mut T) -> bool) {
        while blocked(guard) {
            self.wait(guard);
        }
    }

    pub fn wait_while_for<T>(&self, guard: &mut MutexGuard<'_, T>, _: impl FnMut(&mut T) -> bool, limit: Duration) {
        self.wait_for(guard, limit);
    }
}
