//! The priority semaphore, the lease, the dispatcher and the cache's index, under thread schedules that shuttle picks.
//!
//! The library's own source files are compiled here, on shuttle's locks and threads. A failure prints its schedule.

// `use parking_lot::Mutex` in those files then finds the one in `locks`.
extern crate self as parking_lot;

#[allow(dead_code, unused_imports, reason = "only part of each file is tested here")]
mod cache;
mod locks;
#[allow(dead_code, unused_imports, reason = "only part of each file is tested here")]
mod runtime;

mod chunks {
    pub(crate) use crate::cache;
}

#[path = "../../src/memory"]
#[allow(dead_code, unused_imports, reason = "only the cache's header needs it")]
mod memory {
    mod checksum;
    pub use self::checksum::Crc;
}

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicU64, AtomicUsize};

use futures_util::FutureExt;
use shuttle::future::block_on;
use shuttle::scheduler::{PctScheduler, RandomScheduler};
use shuttle::{Runner, thread};

use self::cache::Handle;
use self::cache::index::Fault;
pub use self::locks::*;
use self::runtime::metrics::Metrics;
use self::runtime::{Delivery, Operation, PrioritySemaphore, Status, Submit, threads};

const SCHEDULES: usize = 1000;

fn main() {
    // Nothing drives it, so a wake-up that the dispatcher puts off never comes: the worst case.
    let tokio = tokio::runtime::Builder::new_current_thread().build().unwrap();
    let _context = tokio.enter();
    let checks: [(&str, fn()); 4] = [
        ("the semaphore serves everyone within its capacity", semaphore),
        ("a request completes once, after its last lease", lease),
        ("the dispatcher runs every callback", dispatcher),
        ("the cache's index gives no wrong page, and loses no pin and no room", cache_index),
    ];
    for (name, check) in checks {
        Runner::new(RandomScheduler::new_from_seed(1, SCHEDULES), shuttle::Config::new()).run(check);
        Runner::new(PctScheduler::new_from_seed(1, 3, SCHEDULES), shuttle::Config::new()).run(check);
        println!("{name} ... ok");
    }
}

/// A lost wake-up shows as a deadlock.
fn semaphore() {
    let (semaphore, held) = (PrioritySemaphore::new(4, &Metrics::default(), "test"), AtomicU64::new(0));
    thread::scope(|scope| {
        for (priority, amount) in [(10, 3), (30, 2), (50, 4), (30, 1)] {
            let (semaphore, held) = (&semaphore, &held);
            scope.spawn(move || {
                let _permit = block_on(semaphore.acquire(priority, amount));
                assert!(held.fetch_add(amount, SeqCst) + amount <= 4);
                thread::yield_now();
                held.fetch_sub(amount, SeqCst);
            });
        }
        // One gives up, before or after it is served.
        scope.spawn(|| {
            let mut waiter = semaphore.acquire(30, 4).boxed();
            drop((&mut waiter).now_or_never());
            thread::yield_now();
        });
        scope.spawn(|| [3, 4].map(|capacity| semaphore.set_capacity(capacity)));
    });
    assert!(semaphore.try_acquire(30, 4).is_some());
}

fn lease() {
    let (scope, leases, callbacks) = (runtime::start(1), Arc::new(AtomicUsize::new(0)), Arc::new(AtomicUsize::new(0)));
    let (out, calls) = (leases.clone(), callbacks.clone());
    let on_done = Box::new(move |_: &Arc<_>| {
        assert_eq!(out.load(SeqCst), 0, "it completed while a lease was out");
        thread::yield_now();
        calls.fetch_add(1, SeqCst);
    });
    let closer = (scope.clone(), callbacks.clone());
    let submit = Submit { delivery: Delivery::Callback(on_done), ..Submit::default() };
    let launch = scope.submit_one(Operation { name: "test", flags: 0, priority: 1 }, submit, |job| async move {
        for job in [job.clone(), job] {
            let leases = leases.clone();
            leases.fetch_add(1, SeqCst);
            thread::spawn(move || {
                leases.fetch_sub(1, SeqCst);
                drop(job);
            });
        }
        shuttle::future::yield_now().await;
        Ok(0)
    });
    let request = launch.as_ref().unwrap().request.clone();
    launch.unwrap().on(|work| drop(thread::spawn(|| block_on(work)))).start();
    let closer = thread::spawn(move || {
        assert_eq!(closer.0.close(), Status::Ok);
        assert_eq!(closer.1.load(SeqCst), 1, "close returned before the callback had");
    });
    assert!(matches!(request.wait(None), Ok(Status::Ok | Status::Cancelled)));
    assert_eq!(callbacks.load(SeqCst), 1, "the wait returned before the callback had");
    closer.join().unwrap();
    runtime::stop(&scope);
}

/// The first callback blocks until the others have run, so none may be left waiting behind it.
fn dispatcher() {
    let (scope, (ran, all_ran)) = (runtime::start(2), shuttle::sync::mpsc::channel());
    let (dispatcher, (finish, finished)) = (&scope.runtime().dispatcher, shuttle::sync::mpsc::channel());
    dispatcher.run(move || finish.send(all_ran.iter().count()).unwrap());
    thread::scope(|scope| {
        for is_io_thread in [true, true, false] {
            let ran = ran.clone();
            scope.spawn(move || {
                threads::set_io_thread(is_io_thread);
                dispatcher.run(move || ran.send(()).unwrap());
            });
        }
    });
    drop(ran);
    assert_eq!(finished.recv(), Ok(3));
    runtime::stop(&scope);
}

fn switch() {
    thread::sleep(std::time::Duration::ZERO);
}

fn let_others_run() {
    thread::yield_now();
}

/// Four processes on a cache of five pages. None may ever find damage, so nothing but the first use is repaired.
fn cache_index() {
    let [first, second, reader, deleter] = Handle::open(5);
    first.repair();
    first.put("a", 2, 1, false).unwrap();
    let put = |handle: &Handle, key, pages, content, pins| loop {
        match handle.put(key, pages, content, pins) {
            Err(Fault::Full) => let_others_run(),
            result => return result.unwrap(),
        }
    };
    let pin = thread::scope(|scope| {
        scope.spawn(|| {
            [("a", 3, 2), ("b", 4, 3)].map(|(key, pages, content)| put(&first, key, pages, content, false).is_some())
        });
        scope.spawn(|| ["a", "a", "b", "c"].map(|key| reader.get(key).unwrap()));
        scope.spawn(|| deleter.delete("a"));
        let pin = put(&second, "pinned", 1, 4, true).unwrap();
        put(&second, "c", 2, 5, false);
        second.delete("pinned");
        pin
    });
    assert_eq!(reader.get("pinned"), Ok(Some(4)));
    assert_eq!(first.put("all", 5, 6, false).err(), Some(Fault::Full));
    second.change(|writer| writer.unpin(&pin.entry)).unwrap();
    first.put("all", 5, 6, false).unwrap();
    assert_eq!(reader.get("all"), Ok(Some(6)));
}
