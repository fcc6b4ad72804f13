use indicatif::ProgressBar;

use super::request::pages;
use super::{Entry, Memory, Owned, Request, Texts, allocate, batches, c, check};
use crate::codes::FERRY_FLAG_RECURSIVE;
use crate::error::Result;
use crate::ffi::{self, Handle, Text, api, ferry_extra_files, ferry_tensor, ferry_tensor_info};
use crate::output;

type TreeFn = unsafe extern "C" fn(Handle, Text, Text, *const Text, *const ffi::ferry_submit, *mut Handle) -> i32;

/// The root of a filesystem.
const TOP: Text = std::ptr::null();

pub struct Fs {
    handle: Owned,
    _runtime: Owned,
}

pub struct Reader(Owned);
pub struct Writer(Owned);

// Each unsafe block here passes live handles, and arguments that outlive the request.
#[expect(clippy::undocumented_unsafe_blocks)]
impl Fs {
    pub fn open(runtime_options: &[String], url: &str, options: &[String]) -> Result<Self> {
        let (runtime, url, options) = (Owned::runtime(runtime_options)?, c(url)?, Texts::new(options)?);
        let open = |out| unsafe { (api().fs_open)(runtime.0, url.as_ptr(), options.get(), out) };
        Ok(Self { handle: Owned::new(api().fs_release, open)?, _runtime: runtime })
    }

    pub fn stat(&self, path: &str) -> Result<Entry> {
        let name = c(path)?;
        let stat = |submit, out| unsafe { (api().fs_stat)(self.handle.0, name.as_ptr(), submit, out) };
        Ok(Entry { name: path.to_owned(), ..Request::run(0, None, stat)?.ok()?.entries().remove(0) })
    }

    pub fn remove(&self, path: &str) -> Result<()> {
        let path = c(path)?;
        let remove = |submit, out| unsafe { (api().fs_remove)(self.handle.0, path.as_ptr(), submit, out) };
        Request::run_to_end(remove)?.ok().map(drop)
    }

    /// Gives the size.
    pub fn copy(&self, path: &str, target: &Self, new_path: &str, bar: Option<&ProgressBar>) -> Result<u64> {
        let (path, new_path, copy) = (c(path)?, c(new_path)?, api().fs_copy);
        let copy = |submit, out| unsafe {
            copy(self.handle.0, path.as_ptr(), target.handle.0, new_path.as_ptr(), submit, out)
        };
        Ok(Request::run(0, bar, copy)?.ok()?.bytes())
    }

    pub fn list(&self, flags: u32, each: impl FnMut(Vec<Entry>) -> Result<()>) -> Result<()> {
        let list = |token, submit, out| unsafe { (api().fs_list)(self.handle.0, TOP, token, submit, out) };
        pages(|token| Request::run(flags, None, |submit, out| list(token, submit, out)), each)
    }

    /// Of all the files under the root.
    pub fn first_page(&self) -> Result<Vec<Entry>> {
        let list = |submit, out| unsafe { (api().fs_list)(self.handle.0, TOP, Text::default(), submit, out) };
        Ok(Request::run(FERRY_FLAG_RECURSIVE, None, list)?.ok()?.entries())
    }

    pub fn download(&self, directory: &str, options: &[String]) -> Result<Request> {
        self.tree(api().fs_download, TOP, c(directory)?.as_ptr(), options)
    }

    pub fn upload(&self, directory: &str, options: &[String]) -> Result<Request> {
        self.tree(api().fs_upload, c(directory)?.as_ptr(), TOP, options)
    }

    pub fn push(&self, directory: &str, options: &[String]) -> Result<Request> {
        self.tree(api().fs_push_model, c(directory)?.as_ptr(), TOP, options)
    }

    fn tree(&self, call: TreeFn, from: Text, to: Text, options: &[String]) -> Result<Request> {
        self.long(options, |options, submit, out| unsafe { call(self.handle.0, from, to, options, submit, out) })
    }

    /// Each extra is a filesystem, and the directory for its files.
    pub fn pull(&self, directory: &str, extras: &[(Self, String)], options: &[String]) -> Result<Request> {
        let (directory, places) = (c(directory)?, extras.iter().map(|extra| c(&extra.1)).collect::<Result<Vec<_>>>()?);
        let extra = |((fs, _), place): (&(Self, _), &std::ffi::CString)| ferry_extra_files {
            fs: fs.handle.0,
            folder: TOP,
            directory: place.as_ptr(),
        };
        let (extras, pull): (Vec<_>, _) = (extras.iter().zip(&places).map(extra).collect(), api().fs_pull_model);
        self.long(options, |options, submit, out| unsafe {
            pull(self.handle.0, TOP, directory.as_ptr(), extras.as_ptr(), extras.len(), options, submit, out)
        })
    }

    pub fn pull_lora(&self, id: &str, options: &[String]) -> Result<Request> {
        let (id, pull) = (c(id)?, api().fs_pull_lora);
        self.long(options, |options, submit, out| unsafe { pull(self.handle.0, id.as_ptr(), options, submit, out) })
    }

    pub fn model_identity(&self, path: &str, options: &[String]) -> Result<Request> {
        let (path, identify) = (c(path)?, api().fs_model_identity);
        self.long(options, |options, submit, out| unsafe {
            identify(self.handle.0, path.as_ptr(), options, submit, out)
        })
    }

    pub fn prune(&self, options: &[String]) -> Result<Request> {
        let prune = api().checkpoint_prune;
        self.long(options, |options, submit, out| unsafe { prune(self.handle.0, TOP, options, submit, out) })
    }

    fn long(
        &self,
        options: &[String],
        call: impl FnOnce(*const Text, *const ffi::ferry_submit, *mut Handle) -> i32,
    ) -> Result<Request> {
        let options = Texts::new(options)?;
        Request::run(0, Some(&output::byte_bar()), |submit, out| call(options.get(), submit, out))?.ok()
    }

    pub fn reader(&self, path: &str) -> Result<Reader> {
        let (api, path) = (api(), c(path)?);
        let open = |submit, out| unsafe { (api.reader_open)(self.handle.0, path.as_ptr(), &TOP, submit, out) };
        let opened = Request::run(0, None, open)?.ok()?;
        Owned::new(api.reader_release, |out| unsafe { (api.reader_take)(opened.0.0, out) }).map(Reader)
    }

    pub fn writer(&self, path: &str, options: &[String]) -> Result<Writer> {
        let (api, path, options) = (api(), c(path)?, Texts::new(options)?);
        let open = |out| unsafe { (api.writer_open)(self.handle.0, path.as_ptr(), options.get(), out) };
        Owned::new(api.writer_release, open).map(Writer)
    }

    /// Reads every tensor of the checkpoint at the root, and tells `each` its name and outcome.
    pub fn read_tensors(&self, mut each: impl FnMut(&str, Result<u64>) -> Result<()>) -> Result<()> {
        let api = api();
        let open = |submit, out| unsafe { (api.tensors_open)(self.handle.0, TOP, &TOP, submit, out) };
        let (opened, bar) = (Request::run(0, None, open)?.ok()?, output::byte_bar());
        bar.set_length(opened.bytes());
        let tensors = Owned::new(api.tensors_release, |out| unsafe { (api.tensors_take)(opened.0.0, out) })?;
        let info = |index| {
            let mut info = ferry_tensor_info {
                struct_size: size_of::<ferry_tensor_info>() as u32,
                ..ferry_tensor_info::default()
            };
            check(unsafe { (api.tensors_info)(tensors.0, index, &raw mut info) }).map(|()| info)
        };
        let infos: Vec<_> = (0..unsafe { (api.tensors_count)(tensors.0) }).map(info).collect::<Result<_>>()?;
        for batch in batches(&infos, |info| info.size) {
            let mut buffers: Vec<_> = batch.iter().map(|info| allocate(info.size)).collect::<Result<_>>()?;
            let spans: Vec<_> = buffers.iter_mut().map(|buffer| Memory::host(buffer).0).collect();
            let item = |(info, spans): (&ferry_tensor_info, &ffi::ferry_span)| ferry_tensor {
                name: info.name,
                spans,
                span_count: 1,
                ..Default::default()
            };
            let items: Vec<_> = batch.iter().zip(&spans).map(item).collect();
            let loaded = Request::run(0, None, |submit, out| unsafe {
                (api.tensors_load)(tensors.0, items.as_ptr(), items.len(), None, Handle::default(), None, submit, out)
            })?;
            for (info, result) in batch.iter().zip(loaded.items()) {
                bar.inc(info.size);
                each(&unsafe { ffi::text(info.name) }, result)?;
            }
        }
        Ok(())
    }
}

impl Reader {
    /// Fills less than the buffer only at the end of the file.
    pub fn read(&self, buffer: &mut [u8]) -> Result<usize> {
        let span = Memory::host(buffer).0;
        // SAFETY: the buffer is borrowed until the request has completed.
        let read = |submit, out| unsafe { (api().reader_read)(self.0.0, &raw const span, 1, submit, out) };
        Ok(Request::run(0, None, read)?.ok()?.bytes() as usize)
    }
}

impl Writer {
    pub fn write(&self, bytes: &mut [u8]) -> Result<()> {
        let span = Memory::host(bytes).0;
        // SAFETY: the bytes are borrowed until the request has completed.
        let write = |submit, out| unsafe { (api().writer_write)(self.0.0, &raw const span, 1, submit, out) };
        Request::run(0, None, write)?.ok().map(drop)
    }

    pub fn finish(self) -> Result<()> {
        // SAFETY: the handle is live.
        Request::run(0, None, |submit, out| unsafe { (api().writer_finish)(self.0.0, submit, out) })?.ok().map(drop)
    }
}

/// The folder of a model id, such as org/name, in the Hugging Face cache.
pub fn model_folder(id: &str, options: &[String]) -> Result<String> {
    let (id, options, mut path, mut len) = (c(id)?, Texts::new(options)?, [0; 8192], 0);
    // SAFETY: the buffer has that capacity.
    check(unsafe {
        (api().model_folder)(id.as_ptr(), options.get(), path.as_mut_ptr().cast(), path.len(), &raw mut len)
    })?;
    Ok(String::from_utf8_lossy(&path[..len]).into_owned())
}
