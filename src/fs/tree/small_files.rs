//! Downloads small files through memory, so that each takes no trips of its own to the file threads.

use std::io::Write;
use std::sync::Arc;

use super::Transfer;
use super::download::{Wanted, read_listed};
use crate::disk::{Disk, TempFile};
use crate::memory::VecSink;
use crate::runtime::Result;

pub const SMALL_FILE: u64 = 256 << 10;
const LARGEST_GROUP: usize = 64;

impl Transfer {
    /// From a local folder, small files go in groups, unless that would leave threads idle. All others go alone.
    pub(super) fn in_groups(&self, files: Vec<Wanted>) -> Vec<Vec<Wanted>> {
        let (engine, mut groups, mut bytes) = (&self.fs.engine, Vec::<Vec<_>>::new(), 0u64);
        let most = engine.capabilities().local_root.as_ref().map_or(1, |_| files.len() / engine.window());
        for file in files {
            bytes = bytes.saturating_add(file.meta.size);
            match groups.last_mut() {
                Some(last) if last.len() < most.min(LARGEST_GROUP) && bytes <= SMALL_FILE => last.push(file),
                _ => _ = (bytes = file.meta.size, groups.push(vec![file])),
            }
        }
        groups
    }

    pub(super) async fn download_small(&self, files: Vec<Wanted>) -> Result<()> {
        let objects = files.iter().map(|file| self.object(&file.name)).collect::<Result<Vec<_>>>()?;
        // It holds nothing of the request's, which can then end while the store hangs.
        let (verify, mut all) = (self.fs.verify, Vec::with_capacity(files.len()));
        let read = async move {
            for (file, object) in files.into_iter().zip(objects) {
                let bytes = VecSink::zeroed(file.meta.size)?;
                let read = match file.meta.size {
                    0 => file.meta.clone(),
                    _ => read_listed(&object, &file.meta, verify, Arc::new(bytes.clone())).await?,
                };
                all.push((file, read, bytes.take()));
            }
            Ok(all)
        };
        let all = match &self.fs.engine.capabilities().local_root {
            Some(root) => Disk::of(self.fs.scope.runtime(), root)?.begin_here(read).await?,
            None => read.await?,
        };
        let this = self.clone();
        self.on_disk(move || {
            all.into_iter().try_for_each(|(file, read, bytes)| {
                this.job.stopped().map_or(Ok(()), |status| Err(status.error("stopped")))?;
                let write = || {
                    let temp = TempFile::new(file.target.clone(), file.meta.access)?;
                    temp.file().as_ref().write_all(&bytes)?;
                    this.label(&temp, &file.meta, &read)?;
                    if let Some(batch) = &this.batch { batch.add(temp) } else { temp.publish(this.durable) }
                };
                write().map(|()| this.advance(file.meta.size, 1)).map_err(|error| error.context(file.target.display()))
            })
        })
        .await
    }
}
