//! One Prometheus registry for each runtime. Handles that ask for the same series share it, unless their
//! labels differ.

use std::any::Any;
use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use parking_lot::Mutex;
use prometheus::core::Collector;
pub use prometheus::{Histogram, IntCounter as Counter, IntGauge as Gauge};
use prometheus::{HistogramOpts, HistogramVec, IntCounterVec, IntGaugeVec, Opts, Registry, TextEncoder};

use super::{Error, Result, Status};

const MAX_LABELS: usize = 1024;

#[derive(Default)]
pub struct Metrics {
    registry: Registry,
    families: Mutex<HashMap<&'static str, Box<dyn Any + Send>>>,
    labelled: Mutex<BTreeMap<String, Arc<Metrics>>>,
}

impl Metrics {
    /// A registry whose series all carry `handle="label"`, and appear in this one's text.
    pub fn labelled(&self, label: &str) -> Result<Arc<Self>> {
        let mut all = self.labelled.lock();
        if !all.contains_key(label) {
            if !(1..=128).contains(&label.len()) || all.len() == MAX_LABELS {
                let limits = format!("1 to 128 bytes, and a runtime may have {MAX_LABELS} different ones");
                return Err(Error::option("label", format!("must have {limits}")));
            }
            let registry = Registry::new_custom(None, Some([("handle".to_owned(), label.to_owned())].into()));
            let registry = registry.expect("only a prefix can be wrong");
            all.insert(label.to_owned(), Arc::new(Self { registry, ..Self::default() }));
        }
        Ok(all[label].clone())
    }

    pub fn counter(&self, name: &'static str, help: &str, labels: &[(&str, &str)]) -> Counter {
        let (names, values): (Vec<_>, Vec<_>) = labels.iter().copied().unzip();
        self.counters(name, help, &names).with_label_values(&values)
    }

    pub fn counters(&self, name: &'static str, help: &str, labels: &[&str]) -> IntCounterVec {
        self.family(name, || IntCounterVec::new(Opts::new(name, help), labels))
    }

    /// Shared between handles, so add and subtract rather than set.
    pub fn gauge(&self, name: &'static str, help: &str, labels: &[(&str, &str)]) -> Gauge {
        let (names, values): (Vec<_>, Vec<_>) = labels.iter().copied().unzip();
        self.family(name, || IntGaugeVec::new(Opts::new(name, help), &names)).with_label_values(&values)
    }

    pub fn seconds(&self, name: &'static str, help: &str, labels: &[&str]) -> HistogramVec {
        let bounds = vec![1e-4, 2.5e-4, 1e-3, 2.5e-3, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 10.0, 60.0, 600.0];
        self.family(name, || HistogramVec::new(HistogramOpts::new(name, help).buckets(bounds), labels))
    }

    pub fn text(&self) -> Result<String> {
        let mut families = self.registry.gather();
        for mut family in self.labelled.lock().values().flat_map(|metrics| metrics.registry.gather()) {
            match families.binary_search_by(|other| other.name().cmp(family.name())) {
                Ok(at) => families[at].mut_metric().extend(family.take_metric()),
                Err(at) => families.insert(at, family),
            }
        }
        TextEncoder::new().encode_to_string(&families).map_err(|error| Status::Internal.error(error.to_string()))
    }

    fn family<T: Collector + Clone + 'static>(
        &self,
        name: &'static str,
        new: impl FnOnce() -> prometheus::Result<T>,
    ) -> T {
        let mut families = self.families.lock();
        let family = families.entry(name).or_insert_with(|| {
            let family = new().expect("metric names are literals");
            self.registry.register(Box::new(family.clone())).expect("each name is registered once");
            Box::new(family)
        });
        family.downcast_ref::<T>().expect("a name has one type").clone()
    }
}
