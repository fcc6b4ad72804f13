//! One run's runtime and handles, and the caller that makes requests on them and holds each to the header's rules.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use parking_lot::Mutex;
use tokio::sync::oneshot;
use tokio::time::{Instant, sleep, timeout};

use super::Report;
use super::history::{History, says};
use super::store::{Faults, FaultyStore, Network, PART_SIZE};
use super::tiers::{TIER_BUCKET, Tiers};
use crate::disk::Disks;
use crate::fs::Fs;
use crate::kv::Kv;
use crate::memory::Spans;
use crate::runtime::codes::FERRY_MEMORY_HOST;
use crate::runtime::past_cutoff;
use crate::runtime::{Delivery, Launch, Options, Outcome, Request, Result, Runtime, Setup, Status, Submit};
use crate::store::{self, Location, Opener};
use crate::transfer;

/// By this, chunks and their parts are large enough to compress.
const COMPRESSIBLE_SCALE: usize = 18;
/// Several parts.
pub const LARGEST: usize = 4 * PART_SIZE as usize;
/// What memory holds where nothing may write: around the spans, and all over once its request has completed.
const POISON: u8 = 0xa5;
const MARGIN: usize = 8;
pub const TIERS_DIFFER: &str = "differs from the copy that another tier gave";
/// Gauges that count what has been taken and not given back.
const BUDGETS: [&str; 7] = [
    "ferry_resource_in_use",
    "ferry_resource_waiters",
    "ferry_requests_in_flight",
    "ferry_kv_breakers_open",
    "ferry_store_connections_withheld",
    "ferry_kv_backlog_bytes",
    "ferry_kv_backlog_chunks",
];

pub fn random_bytes(len: usize) -> Bytes {
    let mut bytes = vec![0; len];
    fastrand::fill(&mut bytes);
    bytes.into()
}

pub fn options(text: &str) -> Options {
    Options::parse("simulator", text.split_whitespace()).unwrap()
}

/// The caller's memory for one item: two spans, in the opposite order to their addresses.
#[derive(Clone)]
pub struct Memory {
    bytes: Arc<Mutex<Vec<u8>>>,
    first_len: usize,
}

impl Memory {
    pub fn holding(content: &[u8]) -> Self {
        let (first, second) = content.split_at(fastrand::usize(..=content.len()));
        let bytes = [&[POISON; MARGIN], second, first, &[POISON; MARGIN]].concat();
        Self { bytes: Arc::new(Mutex::new(bytes)), first_len: first.len() }
    }

    /// One span, which `with` reaches.
    pub fn contiguous(content: &[u8]) -> Self {
        Self { bytes: Arc::new(Mutex::new([&[POISON; MARGIN], content, &[POISON; MARGIN]].concat())), first_len: 0 }
    }

    pub fn with<T>(&self, access: impl FnOnce(&mut [u8]) -> T) -> T {
        access(&mut self.bytes.lock()[MARGIN..])
    }

    pub fn empty(len: usize) -> Self {
        Self::holding(&vec![0; len])
    }

    pub fn spans(&self) -> Spans {
        let (mut bytes, mut spans) = (self.bytes.lock(), Spans::default());
        let (start, second_len) = (bytes.as_mut_ptr() as usize + MARGIN, bytes.len() - 2 * MARGIN - self.first_len);
        for (address, len) in [(start + second_len, self.first_len), (start, second_len)] {
            // SAFETY: `World::request` keeps the memory until the run ends.
            unsafe { spans.push(address as u64, len as u64, FERRY_MEMORY_HOST) }.unwrap();
        }
        spans
    }

    /// Gives what the spans hold, and poisons them.
    fn take_back(&self) -> Vec<u8> {
        let mut bytes = self.bytes.lock();
        let end = bytes.len() - MARGIN;
        let (second, first) = bytes[MARGIN..end].split_at(end - MARGIN - self.first_len);
        let content = [first, second].concat();
        bytes[MARGIN..end].fill(POISON);
        content
    }
}

pub struct Completed {
    pub request: Arc<Request>,
    /// What each `Memory` held at completion.
    pub contents: Vec<Vec<u8>>,
}

impl Completed {
    pub fn item(&self, index: usize) -> Outcome<'_> {
        self.request.item(index).unwrap().expect("a completed request has a result for each item")
    }

    pub fn is_ok(&self) -> bool {
        self.request.first_failure().is_none()
    }
}

struct Handles {
    kv: Vec<Arc<Kv>>,
    fs: Arc<Fs>,
    /// Its parts are larger, since each must hold a whole block.
    checkpoints: Arc<Fs>,
}

pub struct World {
    runtime: Runtime,
    networks: [Network; 2],
    pub tiers: Tiers,
    /// Of the sizes of chunks.
    pub scale: usize,
    handles: RefCell<Option<Handles>>,
    pub history: History,
    pub failed_flushes: Cell<u64>,
    /// No more faults, cancels or deadlines, so every request must succeed.
    pub is_calm: Cell<bool>,
    lent: RefCell<Vec<Memory>>,
    began: Instant,
    trace: RefCell<DefaultHasher>,
    counts: RefCell<BTreeMap<String, u64>>,
}

impl World {
    pub const LAST_STORE: &str = "mem://last/kv";

    /// A calm one has no faults from the start, and roomy caches.
    pub fn new(is_calm: bool, compresses: bool) -> Self {
        let limits = format!("bulk_rate=1MiB max_requests={}", if is_calm || fastrand::bool() { 1000 } else { 4 });
        let layers: [Setup; 1] = [transfer::set_up];
        let runtime = Runtime::on(tokio::runtime::Handle::current(), options(&limits), &layers).unwrap();
        // Nothing can stop a tier's late write from undoing a later one, which is why a key must name its content.
        let faults = || Mutex::new(if is_calm { Faults::default() } else { Faults::random() }).into();
        let networks = [true, false].map(|delivers_late| Network { faults: faults(), delivers_late, latency: None });
        // Runs on other threads must not share a bucket or a folder.
        let unique = format!("{:?}", std::thread::current().id()).replace(['(', ')'], "");
        let (tiers, faulty) = (if is_calm { Tiers::roomy(&unique) } else { Tiers::random(&unique) }, networks.clone());
        runtime.scope().runtime().attachment(Disks::default);
        runtime.scope().runtime().attachment(|| {
            Opener(Box::new(move |scope, location, options| {
                let own = Location { bucket: format!("{}-{unique}", location.bucket), ..location.clone() };
                let ((objects, prefix), is_tier) = (store::open(scope, &own, options)?, location.bucket == TIER_BUCKET);
                let network =
                    Network { latency: options.limit("latency", None)?, ..faulty[usize::from(is_tier)].clone() };
                Ok((Arc::new(FaultyStore { objects, network }), prefix))
            }))
        });
        let (handles, history, failed_flushes, lent, trace, counts) = Default::default();
        let (began, is_calm, scale) = (Instant::now(), is_calm.into(), if compresses { COMPRESSIBLE_SCALE } else { 1 });
        let world = Self {
            runtime,
            networks,
            tiers,
            scale,
            handles,
            history,
            failed_flushes,
            is_calm,
            lent,
            began,
            trace,
            counts,
        };
        world.reopen();
        world
    }

    /// Closes the handles, with whatever is under way on them, and opens others with other settings.
    pub fn reopen(&self) {
        if let Some(Handles { kv, fs, checkpoints }) = self.handles.take() {
            kv.iter().for_each(|kv| _ = kv.close());
            fs.close();
            checkpoints.close();
        }
        let (connections, attempts) = (fastrand::usize(1..12), fastrand::usize(1..6));
        let store =
            format!("part_size={PART_SIZE} retry_delay=5ms max_connections={connections} max_attempts={attempts}");
        self.tiers.move_remote();
        let kv = format!("{store} size_cache_entries={}", [0, 4, 100][fastrand::usize(..3)]);
        let kv = (0..=usize::from(self.tiers.is_shared))
            .map(|_| self.open_kv(&format!("{kv} {}", self.tiers.options())).into());
        let fs = |settings: &str| Fs::open(&self.runtime, "mem://last/fs", options(settings)).unwrap();
        let (fs, checkpoints) = (fs(&store).into(), fs(&format!("{store} part_size=4KiB")).into());
        self.handles.replace(Some(Handles { kv: kv.collect(), fs, checkpoints }));
    }

    /// Another handle on the last store. Where chunks can compress, each of its stores may or may not.
    pub fn open_kv(&self, settings: &str) -> Kv {
        if self.scale == 1 {
            return self.open_url(Self::LAST_STORE, settings);
        }
        let (mut all, part_size) =
            (format!("{settings} compress={}", fastrand::bool()), PART_SIZE as usize * self.scale);
        for name in ["ram", "disk", "far"].into_iter().filter(|name| settings.contains(&format!("tier.{name}="))) {
            all += &format!(" tier.{name}.compress={}", fastrand::bool());
            all.extend((name == "far").then(|| format!(" tier.far.part_size={part_size}")));
        }
        self.open_url(Self::LAST_STORE, &format!("{all} part_size={part_size}"))
    }

    pub fn largest_chunk(&self) -> usize {
        LARGEST * self.scale
    }

    /// Where chunks can compress, most are like bf16.
    pub fn random_chunk(&self, len: usize) -> Bytes {
        let mut bytes = Vec::from(random_bytes(len));
        if self.scale > 1 && fastrand::u8(..4) > 0 {
            bytes.iter_mut().skip(1).step_by(2).for_each(|high| *high = *high & 0x83 | 0x3c);
        }
        bytes.into()
    }

    pub fn open_url(&self, url: &str, settings: &str) -> Kv {
        Kv::open(&self.runtime, url, options(settings)).unwrap()
    }

    pub fn metrics(&self) -> String {
        self.runtime.scope().runtime().metrics.text().unwrap()
    }

    pub fn kv(&self) -> Arc<Kv> {
        fastrand::choice(&self.handles.borrow().as_ref().unwrap().kv).unwrap().clone()
    }

    pub fn fs(&self) -> Arc<Fs> {
        self.handles.borrow().as_ref().unwrap().fs.clone()
    }

    pub fn checkpoints(&self) -> Arc<Fs> {
        self.handles.borrow().as_ref().unwrap().checkpoints.clone()
    }

    pub fn count(&self, what: &str) {
        *self.counts.borrow_mut().entry(what.to_owned()).or_default() += 1;
    }

    /// Makes a request, at any priority, and may cancel it or give it too little time. `None` if it was refused.
    pub async fn request(
        &self,
        memory: &[Memory],
        flags: u32,
        submit: impl FnOnce(Submit) -> Result<Launch>,
    ) -> Option<Completed> {
        self.lent.borrow_mut().extend_from_slice(memory);
        let lent = memory;
        let soon =
            || (!self.is_calm.get() && fastrand::u8(..12) == 0).then(|| Duration::from_millis(fastrand::u64(..30)));
        let ((sender, mut completion), memory) = (oneshot::channel(), memory.to_vec());
        let on_done = Box::new(move |_: &Arc<Request>| _ = sender.send(memory.iter().map(Memory::take_back).collect()));
        let priority = fastrand::bool().then(|| fastrand::u32(1..=100));
        let settings = Submit {
            flags,
            priority,
            timeout: soon().map(Some),
            delivery: Delivery::Callback(on_done),
            ..Submit::default()
        };
        let launch = match submit(settings) {
            Ok(launch) => launch,
            Err(error) => {
                assert!(matches!(error.status, Status::Busy | Status::Closed) && !self.is_calm.get(), "{error}");
                lent.iter().for_each(|memory| _ = memory.take_back());
                self.count(&format!("refused {}", error.status.name()));
                sleep(Duration::from_millis(5)).await;
                return None;
            }
        };
        let request = launch.request.clone();
        launch.start();
        let contents = match timeout(soon().unwrap_or(Duration::MAX), &mut completion).await {
            Ok(contents) => contents,
            Err(_) => {
                request.cancel();
                completion.await
            }
        };
        let completed = Completed { request, contents: contents.expect("a request ended without its callback") };
        self.count("requests");
        for index in 0..completed.request.item_count() {
            self.check_outcome(completed.item(index), index > completed.request.ok_prefix());
        }
        (self.began.elapsed(), &completed.contents).hash(&mut *self.trace.borrow_mut());
        Some(completed)
    }

    fn check_outcome(&self, outcome: Outcome, follows_failure: bool) {
        let Outcome { status, bytes, error } = outcome;
        let is_expected = match status {
            Status::Cancelled if says(outcome, &past_cutoff().message) => {
                self.count("cut off");
                follows_failure
            }
            Status::Ok | Status::NotFound => true,
            // Damage to a tier outlasts the faults. `paged::restore` checks that the key had two contents.
            Status::Corrupt if says(outcome, TIERS_DIFFER) => true,
            Status::Cancelled | Status::Closed | Status::Timeout | Status::Unavailable => !self.is_calm.get(),
            Status::SizeMismatch | Status::Corrupt | Status::Conflict | Status::Busy => !self.is_calm.get(),
            _ => false,
        };
        assert!(is_expected, "an item gave {}: {error:?}", status.name());
        self.count(&format!("status {}", status.name()));
        if says(outcome, "circuit breaker") {
            self.count("breaker open");
        }
        (status.name(), bytes).hash(&mut *self.trace.borrow_mut());
    }

    /// Ends the faults, and waits until what was sent has arrived and the breaker has noticed.
    pub async fn calm_down(&self) {
        self.networks.iter().for_each(|network| *network.faults.lock() = Faults::default());
        self.is_calm.set(true);
        sleep(Duration::from_secs(100)).await;
    }

    pub async fn close(&self) -> Report {
        let scope = self.runtime.scope();
        scope.begin_close();
        self.handles.take();
        sleep(Duration::from_secs(3)).await;
        assert!(scope.is_idle(), "close would still be waiting");
        let is_poisoned = |memory: &Memory| {
            let bytes = memory.bytes.lock();
            *bytes == vec![POISON; bytes.len()]
        };
        assert!(
            self.lent.borrow().iter().all(is_poisoned),
            "memory was written after completion, or outside its spans"
        );

        let (text, mut counts) = (self.metrics(), self.counts.take());
        let mut totals = BTreeMap::<_, f64>::new();
        for (series, value) in
            text.lines().filter(|line| !line.starts_with('#')).filter_map(|line| line.rsplit_once(' '))
        {
            let name = series.split('{').next().unwrap();
            assert!(!BUDGETS.contains(&name) || value == "0", "a budget was not returned: {series} is {value}");
            *totals.entry(name).or_default() += value.parse::<f64>().unwrap();
            if series.contains(r#"form="stored""#)
                && !text.contains(&format!("{} {value}\n", series.replace("stored", "original")))
            {
                *counts.entry("compressed".into()).or_default() += 1;
            }
        }
        assert!(BUDGETS[..if self.tiers.is_behind { 7 } else { 5 }].iter().all(|name| totals.contains_key(name)));
        assert_eq!(totals["ferry_requests_total"] as u64, counts["requests"], "not every request completed once");
        let counters = totals.into_iter().filter(|(name, _)| name.ends_with("_total"));
        counts.extend(counters.map(|(name, total)| (name.to_owned(), total as u64)));
        Report { trace: self.trace.borrow().finish(), counts }
    }
}
