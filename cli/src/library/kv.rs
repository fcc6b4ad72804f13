use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use super::request::pages;
use super::{Entry, Memory, Owned, Request, Texts, allocate, c, check};
use crate::codes::FERRY_FLAG_CUDA_STREAM;
use crate::error::Result;
use crate::ffi::{Handle, api, ferry_item, ferry_submit};
use crate::key_names::has_prefix;

type BatchFn = unsafe extern "C" fn(Handle, *const ferry_item, usize, *const ferry_submit, *mut Handle) -> i32;
type Facts = Vec<(String, String)>;

pub struct Kv {
    handle: Arc<Owned>,
    runtime: Arc<Owned>,
    is_cache: bool,
    /// 0 is the handle's own.
    timeout_ms: u32,
}

impl Kv {
    pub fn open(runtime_options: &[String], url: &str, options: &[String]) -> Result<Self> {
        let is_cache = url.starts_with("cache:");
        let (runtime, url, options) = (Owned::runtime(runtime_options)?, c(url)?, Texts::new(options)?);
        // SAFETY: the arguments outlive the call.
        let open = |out| unsafe { (api().kv_open)(runtime.0, url.as_ptr(), options.get(), out) };
        Ok(Self {
            handle: Owned::new(api().kv_release, open)?.into(),
            runtime: runtime.into(),
            is_cache,
            timeout_ms: 0,
        })
    }

    /// The same store, with this deadline for each get, put, lookup and ping.
    pub fn within(&self, limit: Duration) -> Self {
        Self {
            handle: self.handle.clone(),
            runtime: self.runtime.clone(),
            timeout_ms: limit.as_millis() as u32,
            ..*self
        }
    }

    /// Whether the store answers, and what is known of it either way.
    pub fn ping(&self) -> Result<(Result<()>, Facts)> {
        // SAFETY: the handle is live.
        let request = Request::run(0, None, |submit, out| unsafe {
            let submit = ferry_submit { timeout_ms: self.timeout_ms, ..submit.read() };
            (api().kv_ping)(self.handle.0, &raw const submit, out)
        })?;
        let facts = request.entries().into_iter().map(|entry| (entry.name, entry.data)).collect();
        Ok((request.ok().map(drop), facts))
    }

    /// For the GPU whose context is current.
    pub fn prepare_gpu(&self) -> Result<Request> {
        // SAFETY: the handle is live, and the stream is the default one.
        Request::run(FERRY_FLAG_CUDA_STREAM, None, |submit, out| unsafe {
            (api().kv_ping)(self.handle.0, submit, out)
        })?
        .ok()
    }

    /// The facts that are numbers, such as a cache's size.
    pub fn figures(&self) -> Result<BTreeMap<String, u64>> {
        let (answer, facts) = self.ping()?;
        answer.map(|()| facts.into_iter().filter_map(|(name, value)| Some((name, value.parse().ok()?))).collect())
    }

    /// In a cache, which reads its whole index anyway, the prefix may also follow a tier's namespace.
    pub fn list(&self, prefix: &str, mut each: impl FnMut(Vec<Entry>) -> Result<()>) -> Result<()> {
        let each = |page: Vec<Entry>| each(page.into_iter().filter(|entry| has_prefix(&entry.name, prefix)).collect());
        let prefix = c(if self.is_cache { "" } else { prefix })?;
        // SAFETY: the arguments outlive the call.
        let list = |token, submit, out| unsafe { (api().kv_list)(self.handle.0, prefix.as_ptr(), token, submit, out) };
        pages(|token| Request::run(0, None, |submit, out| list(token, submit, out)), each)
    }

    pub fn get<'a>(&self, items: &[(&str, impl AsRef<[Memory<'a>]>)]) -> Result<Request> {
        self.batch(api().kv_get, 0, items.iter().map(|(key, memory)| item(key, memory.as_ref())))
    }

    /// The size of each listed chunk as a get gives it. A listing may have its compressed size, which is always odd.
    pub fn original_sizes(&self, chunks: &[Entry]) -> Result<Vec<u64>> {
        let keys: Vec<_> = chunks.iter().filter(|chunk| chunk.size % 2 == 1).map(|chunk| &*chunk.name).collect();
        let mut found = if keys.is_empty() { Vec::new() } else { self.exists(&keys)?.items() }.into_iter();
        let size = |chunk: &Entry| (chunk.size % 2 == 1).then(|| found.next()?.ok()).flatten().unwrap_or(chunk.size);
        Ok(chunks.iter().map(size).collect())
    }

    /// The metrics of its runtime, as Prometheus's text.
    pub fn metrics(&self) -> Result<String> {
        let (mut text, mut len) = (vec![0u8; 1 << 20], 0);
        // SAFETY: the buffer has that capacity.
        check(unsafe { (api().runtime_metrics)(self.runtime.0, text.as_mut_ptr().cast(), text.len(), &raw mut len) })?;
        Ok(String::from_utf8_lossy(&text[..len]).into_owned())
    }

    /// The bytes of each listed chunk, or why it could not be read.
    pub fn read(&self, chunks: &[Entry]) -> Result<Vec<Result<Vec<u8>>>> {
        let mut buffers: Vec<_> = self.original_sizes(chunks)?.into_iter().map(allocate).collect::<Result<_>>()?;
        let keys = chunks.iter().map(|chunk| &*chunk.name);
        let items: Vec<_> = keys.zip(buffers.iter_mut().map(|buffer| Memory::host(buffer))).collect();
        Ok(self.get(&items)?.items().into_iter().zip(buffers).map(|(result, bytes)| result.map(|_| bytes)).collect())
    }

    pub fn put<'a>(&self, items: &[(&str, impl AsRef<[Memory<'a>]>)], flags: u32) -> Result<Request> {
        self.batch(api().kv_put, flags, items.iter().map(|(key, memory)| item(key, memory.as_ref())))
    }

    pub fn copy(&self, keys: &[&str], target: &Self) -> Result<Request> {
        let items: Vec<_> = keys.iter().map(|key| item(key, &[])).collect();
        // SAFETY: the arguments outlive the call.
        Request::run(0, None, |submit, out| unsafe {
            (api().kv_copy)(self.handle.0, items.as_ptr(), items.len(), target.handle.0, submit, out)
        })
    }

    pub fn exists(&self, keys: &[&str]) -> Result<Request> {
        self.batch(api().kv_exists, 0, keys.iter().map(|key| item(key, &[])))
    }

    /// A signal does not stop it, so what it reports is what happened.
    pub fn delete(&self, keys: &[&str]) -> Result<Request> {
        let items: Vec<_> = keys.iter().map(|key| item(key, &[])).collect();
        // SAFETY: the arguments outlive the call.
        Request::run_to_end(|submit, out| unsafe {
            (api().kv_delete)(self.handle.0, items.as_ptr(), items.len(), submit, out)
        })
    }

    pub fn flush(&self) -> Result<Request> {
        // SAFETY: the handle is live.
        Request::run_to_end(|submit, out| unsafe { (api().kv_flush)(self.handle.0, submit, out) })
    }

    fn batch(&self, call: BatchFn, flags: u32, items: impl Iterator<Item = ferry_item>) -> Result<Request> {
        let items: Vec<_> = items.collect();
        // SAFETY: the memory is borrowed until the request has completed.
        Request::run(flags, None, |submit, out| unsafe {
            let submit = ferry_submit { timeout_ms: self.timeout_ms, ..submit.read() };
            call(self.handle.0, items.as_ptr(), items.len(), &raw const submit, out)
        })
    }
}

fn item(key: &str, spans: &[Memory]) -> ferry_item {
    ferry_item { key: key.as_ptr().cast(), key_len: key.len(), spans: spans.as_ptr().cast(), span_count: spans.len() }
}
