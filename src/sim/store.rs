//! A store that is remote in all but fact: it delays, reorders, refuses, cuts and corrupts, and loses replies.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;
use futures_util::{StreamExt, TryStreamExt, stream};
use parking_lot::Mutex;
use tokio::time::{Instant, sleep};

use crate::runtime::{Error, Result, Retry, Status};
use crate::store::{Body, Capabilities, List, Meta, Page, Payload, Put, Reply, Store, Upload};

pub const PART_SIZE: u64 = 100;
/// Ferry does not claim to verify a read of part of a file, so files in this folder are never corrupted.
pub const UNVERIFIED: &str = "unverified/";

/// How often each fault occurs, in thousandths. Each run draws its own, and leaves some out altogether.
#[derive(Default)]
pub struct Faults {
    stall: u32,
    refuse: u32,
    throttle: u32,
    outage: u32,
    lose_reply: u32,
    cut: u32,
    corrupt: u32,
    down_until: Option<Instant>,
}

impl Faults {
    pub fn random() -> Self {
        let rate = |most| if fastrand::bool() { fastrand::u32(..=most) } else { 0 };
        let [stall, refuse, throttle, outage, lose_reply, cut, corrupt] = [30, 100, 50, 2, 100, 100, 20].map(rate);
        Self { stall, refuse, throttle, outage, lose_reply, cut, corrupt, down_until: None }
    }
}

#[derive(Clone)]
pub struct Network {
    pub faults: Arc<Mutex<Faults>>,
    /// A change that has been sent may still arrive after its sender has gone.
    pub delivers_late: bool,
    /// Added to each reply, on one handle's slow link.
    pub latency: Option<Duration>,
}

impl Network {
    fn strikes(&self, rate: fn(&Faults) -> u32) -> bool {
        fastrand::u32(..1000) < rate(&self.faults.lock())
    }

    async fn delay(&self) {
        let most = if self.strikes(|faults| faults.stall) { 2000 } else { 4 };
        match fastrand::u64(..most) {
            0 => tokio::task::yield_now().await,
            ms => sleep(Duration::from_millis(ms)).await,
        }
    }

    async fn reach_server(&self) -> Result<()> {
        self.delay().await;
        if self.strikes(|faults| faults.outage) {
            self.faults.lock().down_until = Some(Instant::now() + Duration::from_millis(fastrand::u64(..1500)));
        }
        let is_down = self.faults.lock().down_until.is_some_and(|until| Instant::now() < until);
        if is_down || self.strikes(|faults| faults.refuse) {
            return Err(Error::transient("refused").with_retry([Retry::Backoff, Retry::Now][fastrand::usize(..2)]));
        }
        if self.strikes(|faults| faults.throttle) {
            return Err(Error::transient("slow down").with_retry(Retry::Throttled));
        }
        Ok(())
    }

    async fn call<T>(&self, call: impl Future<Output = Result<T>>) -> Result<T> {
        self.reach_server().await?;
        let result = call.await;
        if let Some(latency) = self.latency {
            sleep(latency).await;
        }
        self.delay().await;
        if self.strikes(|faults| faults.lose_reply) { Err(Error::transient("the reply was lost")) } else { result }
    }

    async fn change<T: Send + 'static>(&self, call: impl Future<Output = Result<T>> + Send + 'static) -> Result<T> {
        if !self.delivers_late {
            return self.call(call).await;
        }
        let network = self.clone();
        tokio::spawn(async move { network.call(call).await }).await?
    }

    async fn send(&self, mut payload: Payload) -> Result<Payload> {
        let mut body = Vec::new();
        while let Some(frame) = payload.frames.try_next().await? {
            self.delay().await;
            body.extend_from_slice(&frame);
        }
        assert_eq!(body.len() as u64, payload.len);
        Ok(Bytes::from(body).into())
    }

    async fn receive(self, frame: Bytes, may_corrupt: bool) -> Result<Bytes> {
        self.delay().await;
        if self.strikes(|faults| faults.cut) {
            return Err(Error::transient("the connection was cut"));
        }
        let mut frame = frame.to_vec();
        if may_corrupt && self.strikes(|faults| faults.corrupt) {
            let at = fastrand::usize(..frame.len());
            frame[at] ^= fastrand::u8(1..);
        }
        Ok(frame.into())
    }
}

pub struct FaultyStore {
    pub objects: Arc<dyn Store>,
    pub network: Network,
}

#[async_trait]
impl Store for FaultyStore {
    fn capabilities(&self) -> Capabilities {
        Capabilities { is_remote: true, min_part: PART_SIZE, ..Capabilities::default() }
    }

    async fn get(&self, path: &str, range: Range<u64>, version: Option<&str>) -> Result<Reply> {
        let Reply { meta, range, body } = self.network.call(self.objects.get(path, range, version)).await?;
        let mut rest = Bytes::from(body.try_collect::<Vec<_>>().await?.concat());
        let frames = std::iter::from_fn(move || {
            (!rest.is_empty()).then(|| rest.split_to(fastrand::usize(1..200.max(rest.len())).min(rest.len())))
        });
        let (network, may_corrupt) = (self.network.clone(), !path.contains(UNVERIFIED));
        let body = stream::iter(frames).then(move |frame| network.clone().receive(frame, may_corrupt)).boxed();
        Ok(Reply { meta, range, body: Body::Frames(body) })
    }

    async fn head(&self, path: &str) -> Result<Meta> {
        self.network.call(self.objects.head(path)).await
    }

    async fn put(&self, path: &str, payload: Payload, put: &Put) -> Result<String> {
        let (objects, path, put) = (self.objects.clone(), path.to_owned(), put.clone());
        let payload = self.network.send(payload).await?;
        self.network.change(async move { objects.put(&path, payload, &put).await }).await
    }

    async fn begin_upload(&self, path: &str, put: &Put) -> Result<Arc<dyn Upload>> {
        let parts = self.network.call(self.objects.begin_upload(path, put)).await?;
        Ok(Arc::new(FaultyUpload { parts, network: self.network.clone(), has_ended: Arc::default() }))
    }

    async fn copy(&self, from: &str, meta: &Meta, to: &str) -> Result<()> {
        self.network.call(self.objects.copy(from, meta, to)).await
    }

    async fn delete(&self, path: &str, version: Option<&str>) -> Result<()> {
        let (objects, path, version) = (self.objects.clone(), path.to_owned(), version.map(str::to_owned));
        self.network.change(async move { objects.delete(&path, version.as_deref()).await }).await
    }

    async fn list(&self, list: &List) -> Result<Page> {
        self.network.call(self.objects.list(&List { limit: fastrand::usize(1..8), ..list.clone() })).await
    }
}

struct FaultyUpload {
    parts: Arc<dyn Upload>,
    network: Network,
    has_ended: Arc<AtomicBool>,
}

/// As S3's NoSuchUpload.
fn end(has_ended: &AtomicBool) -> Result<()> {
    if has_ended.swap(true, Relaxed) { Err(Status::Conflict.error("there is no such upload")) } else { Ok(()) }
}

#[async_trait]
impl Upload for FaultyUpload {
    async fn put_part(&self, index: usize, offset: u64, payload: Payload) -> Result<String> {
        let payload = self.network.send(payload).await?;
        self.network.call(self.parts.put_part(index, offset, payload)).await
    }

    async fn complete(&self, tags: &[String]) -> Result<String> {
        let (parts, tags, has_ended) = (self.parts.clone(), tags.to_vec(), self.has_ended.clone());
        let complete = async move {
            end(&has_ended)?;
            parts.complete(&tags).await
        };
        self.network.change(complete).await
    }

    async fn abort(&self) -> Result<()> {
        self.network.call(async { end(&self.has_ended) }).await?;
        self.parts.abort().await
    }
}
