//! `mem://name`: objects in this process. A name's objects last until every runtime that opened it is gone.

use std::collections::{BTreeMap, HashMap};
use std::ops::{Bound, Range};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};
use std::time::SystemTime;

use async_trait::async_trait;
use bytes::Bytes;
use futures_util::{StreamExt, TryStreamExt, stream};
use parking_lot::{Mutex, RwLock};

use super::{Body, Condition, List, Meta, Page, Payload, Put, Reply, Store, Upload, clip, unix_ms};
use crate::memory::{Source, allocate};
use crate::runtime::fork::PerProcess;
use crate::runtime::units::{GIB, format_size};
use crate::runtime::{Options, Result, Shared, Status};

static BUCKETS: PerProcess<Mutex<BTreeMap<String, Weak<Bucket>>>> = PerProcess::new(Mutex::default);

/// Keeps the buckets that a runtime has opened.
#[derive(Default)]
struct Opened(Mutex<HashMap<String, Arc<Bucket>>>);

#[derive(Default)]
struct Bucket {
    objects: RwLock<BTreeMap<String, Arc<Object>>>,
    bytes: Arc<AtomicU64>,
}

struct Object {
    meta: Meta,
    /// By offset. Keeping them apart saves an upload a second copy.
    parts: BTreeMap<u64, Bytes>,
}

/// Counts toward the bucket's bytes for as long as an object, an upload or a reader has it.
struct Counted {
    data: Vec<u8>,
    reserved: u64,
    bytes: Arc<AtomicU64>,
}

impl AsRef<[u8]> for Counted {
    fn as_ref(&self) -> &[u8] {
        &self.data
    }
}

impl Drop for Counted {
    fn drop(&mut self) {
        self.bytes.fetch_sub(self.reserved, Relaxed);
    }
}

#[derive(Clone)]
pub struct MemStore {
    bucket: Arc<Bucket>,
    max_bytes: u64,
}

pub fn open(runtime: &Shared, name: &str, options: &mut Options) -> Result<MemStore> {
    let max_bytes = options.size("max_bytes", 8 * GIB, 0..=1024 * 1024 * GIB)?;
    let mut buckets = BUCKETS.lock();
    buckets.retain(|_, bucket| bucket.strong_count() > 0);
    let bucket = buckets.get(name).and_then(Weak::upgrade).unwrap_or_default();
    buckets.insert(name.to_owned(), Arc::downgrade(&bucket));
    runtime.attachment(Opened::default).0.lock().insert(name.to_owned(), bucket.clone());
    Ok(MemStore { bucket, max_bytes })
}

impl MemStore {
    fn find(&self, path: &str) -> Result<Arc<Object>> {
        self.bucket.objects.read().get(path).cloned().ok_or_else(|| Status::NotFound.error("no such object"))
    }

    async fn gather(&self, mut payload: Payload) -> Result<Bytes> {
        let mut part = Counted { data: Vec::new(), reserved: payload.len, bytes: self.bucket.bytes.clone() };
        let fits = part.bytes.fetch_add(part.reserved, Relaxed) + part.reserved <= self.max_bytes;
        if !fits {
            return Err(
                Status::Busy.error(format!("the store is full (option max_bytes is {})", format_size(self.max_bytes)))
            );
        }
        part.data = allocate::with_capacity(payload.len as usize)?;
        while let Some(frame) = payload.frames.try_next().await? {
            part.data.extend_from_slice(&frame);
            tokio::task::consume_budget().await;
        }
        Ok(Bytes::from_owner(part))
    }

    fn publish(&self, path: &str, parts: BTreeMap<u64, Bytes>, put: &Put) -> Result<String> {
        let version = format!("{:016x}", fastrand::u64(..));
        let meta = Meta {
            size: parts.values().map(Source::size).sum(),
            version: version.clone(),
            modified_ms: unix_ms(SystemTime::now()),
            checksum: put.checksum.clone(),
            layers: put.layers.clone(),
            ..Meta::default()
        };
        let mut objects = self.bucket.objects.write();
        put.condition.check(objects.get(path).map(|object| &*object.meta.version))?;
        let _replaced = objects.insert(path.to_owned(), Arc::new(Object { meta, parts }));
        drop(objects);
        Ok(version)
    }
}

#[async_trait]
impl Store for MemStore {
    async fn get(&self, path: &str, range: Range<u64>, _version: Option<&str>) -> Result<Reply> {
        let object = self.find(path)?;
        let range = clip(&range, object.meta.size);
        let wanted = |(offset, part): (&u64, &Bytes)| {
            let within = clip(&(range.start.saturating_sub(*offset)..range.end - offset), part.size());
            (!within.is_empty()).then(|| part.read(within))
        };
        let streams: Vec<_> = object.parts.range(..range.end).filter_map(wanted).collect();
        Ok(Reply { meta: object.meta.clone(), range, body: Body::new(stream::iter(streams).flatten()) })
    }

    async fn head(&self, path: &str) -> Result<Meta> {
        Ok(self.find(path)?.meta.clone())
    }

    async fn put(&self, path: &str, payload: Payload, put: &Put) -> Result<String> {
        self.publish(path, [(0, self.gather(payload).await?)].into(), put)
    }

    async fn begin_upload(&self, path: &str, put: &Put) -> Result<Arc<dyn Upload>> {
        Ok(Arc::new(MemUpload {
            store: self.clone(),
            path: path.to_owned(),
            put: put.clone(),
            parts: Mutex::default(),
        }))
    }

    async fn copy(&self, from: &str, meta: &Meta, to: &str) -> Result<()> {
        let object = self.find(from)?;
        Condition::Version(meta.version.clone()).check(Some(&object.meta.version))?;
        self.publish(to, object.parts.clone(), &Put::copy_of(meta)).map(drop)
    }

    async fn delete(&self, path: &str, version: Option<&str>) -> Result<()> {
        let mut objects = self.bucket.objects.write();
        if let Some((version, object)) = version.zip(objects.get(path)) {
            Condition::Version(version.to_owned()).check(Some(&object.meta.version))?;
        }
        let _removed = objects.remove(path);
        drop(objects);
        Ok(())
    }

    async fn list(&self, list: &List) -> Result<Page> {
        let start = list.token.as_ref().map_or(&list.prefix, |token| token.max(&list.prefix));
        let (objects, mut page) = (self.bucket.objects.read(), Page::default());
        let after_start = objects.range::<String, _>((Bound::Included(start), Bound::Unbounded));
        for (path, object) in after_start.take_while(|(path, _)| path.starts_with(&list.prefix)) {
            let folder_end = path[list.prefix.len()..].find('/').filter(|_| !list.recursive);
            let name = folder_end.map_or(&**path, |slash| &path[..=list.prefix.len() + slash]);
            let is_new = list.is_past_token(name) && page.entries.last().is_none_or(|(last, _)| last != name);
            if is_new && !page.add(list, name.to_owned(), folder_end.is_none().then(|| object.meta.clone())) {
                break;
            }
        }
        Ok(page)
    }
}

struct MemUpload {
    store: MemStore,
    path: String,
    put: Put,
    parts: Mutex<BTreeMap<u64, Bytes>>,
}

#[async_trait]
impl Upload for MemUpload {
    async fn put_part(&self, _index: usize, offset: u64, payload: Payload) -> Result<String> {
        let part = self.store.gather(payload).await?;
        if !part.is_empty() {
            self.parts.lock().insert(offset, part);
        }
        Ok(String::new())
    }

    async fn complete(&self, _tags: &[String]) -> Result<String> {
        self.store.publish(&self.path, std::mem::take(&mut self.parts.lock()), &self.put)
    }

    async fn abort(&self) -> Result<()> {
        self.parts.lock().clear();
        Ok(())
    }
}
