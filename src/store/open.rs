//! From a URL to its store.

use std::path::PathBuf;
use std::sync::Arc;

use super::{Location, Role, Scheme, Store, cloud, file, mem, s3};
use crate::disk::{Access, check_new_folder, group_option};
use crate::runtime::{Env, Options, Result, Scope, Shared};

type Open = dyn Fn(&Arc<Scope>, &Location, &mut Options) -> Result<(Arc<dyn Store>, String)> + Send + Sync;

/// How a runtime's handles get their stores. It is `open`, unless the simulator puts its own in place.
pub struct Opener(pub Box<Open>);

pub fn set_up(runtime: &Shared, _: &mut Options) -> Result<()> {
    runtime.attachment(|| Opener(Box::new(open)));
    Ok(())
}

/// The store, and the prefix inside it that the URL names: empty, or ending in `/`. It uses no network.
pub fn open(scope: &Arc<Scope>, location: &Location, options: &mut Options) -> Result<(Arc<dyn Store>, String)> {
    let store: Arc<dyn Store> = match location.scheme {
        Scheme::File => {
            // A chunk gives its prompt away.
            let (role, access) = match scope.service() {
                "kv" => (Role::Chunk, Access::Private { group: group_option(options)? }),
                _ => (Role::Plain, Access::ByUmask),
            };
            let root = PathBuf::from(format!("/{}", location.path));
            check_new_folder(&root)?;
            let store = file::FileStore::new(scope.runtime(), root, role, access)?;
            return Ok((Arc::new(store), String::new()));
        }
        Scheme::Mem => Arc::new(mem::open(scope.runtime(), &location.bucket, options)?),
        Scheme::Gs => Arc::new(cloud::gcs(scope, location, options, &Env::capture())?),
        Scheme::Azure | Scheme::Abfss => Arc::new(cloud::azure(scope, location, options, &Env::capture())?),
        Scheme::S3 => Arc::new(s3::S3::new(scope, location, options, &Env::capture())?),
    };
    Ok((store, if location.path.is_empty() { String::new() } else { format!("{}/", location.path) }))
}
