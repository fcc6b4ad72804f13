//! From a URL to its store.

use std::sync::Arc;

use super::{Location, Scheme, Store, cloud, file, mem, s3};
use crate::runtime::{Env, Options, Result, Scope};

/// The store, and the prefix inside it that the URL names: empty, or ending in `/`. It uses no network.
pub fn open(scope: &Arc<Scope>, location: &Location, options: &mut Options) -> Result<(Arc<dyn Store>, String)> {
    let store: Arc<dyn Store> = match location.scheme {
        Scheme::File => {
            return Ok((Arc::new(file::FileStore::new(format!("/{}", location.path).into())?), String::new()));
        }
        Scheme::Mem => Arc::new(mem::open(scope.runtime(), &location.bucket, options)?),
        Scheme::Gs => Arc::new(cloud::gcs(location, options, &Env::capture())?),
        Scheme::Azure | Scheme::Abfss => Arc::new(cloud::azure(location, options, &Env::capture())?),
        Scheme::S3 => Arc::new(s3::S3::new(scope, location, options, &Env::capture())?),
    };
    Ok((store, if location.path.is_empty() { String::new() } else { format!("{}/", location.path) }))
}
