//! The reference model: what a read of a name may give, after all the writes that were begun on it.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;

use bytes::Bytes;

use crate::runtime::{Outcome, Status};

/// Orders events. No two have the same.
pub type Tick = u64;

#[derive(Debug)]
struct Write {
    /// `None` for a delete.
    value: Option<Bytes>,
    began: Tick,
    /// A write that was never acknowledged may take effect at any time, or never.
    acknowledged: Option<Tick>,
    /// It went only to the tiers that lacked the key, so it replaced nothing.
    is_fill: bool,
}

#[derive(Default)]
pub struct History {
    clock: Cell<Tick>,
    writes: RefCell<BTreeMap<String, Vec<Write>>>,
}

impl History {
    pub fn now(&self) -> Tick {
        self.clock.replace(self.clock.get() + 1) + 1
    }

    /// Returns what `acknowledge` needs.
    pub fn begin_write(&self, name: &str, value: Option<Bytes>) -> Tick {
        let began = self.now();
        self.writes.borrow_mut().entry(name.to_owned()).or_default().push(Write {
            value,
            began,
            acknowledged: None,
            is_fill: false,
        });
        began
    }

    pub fn acknowledge(&self, name: &str, began: Tick) {
        let mut writes = self.writes.borrow_mut();
        let write = writes.get_mut(name).unwrap().iter_mut().find(|write| write.began == began).unwrap();
        write.acknowledged = Some(self.now());
    }

    /// For an offload that found the key in some store.
    pub fn end_fill(&self, name: &str, began: Tick) {
        self.acknowledge(name, began);
        self.writes
            .borrow_mut()
            .get_mut(name)
            .unwrap()
            .iter_mut()
            .for_each(|write| write.is_fill |= write.began == began);
    }

    /// Fails unless a read that has just ended could have seen a value for which `explains` is true. It cannot have
    /// seen one that a later write had replaced, and been acknowledged for, before the read `began`.
    #[track_caller]
    pub fn check_read(&self, name: &str, began: Tick, explains: impl Fn(Option<&[u8]>) -> bool) {
        self.check_read_beside(name, began, 0, explains);
    }

    /// Like `check_read`, for the lookup of the write that began at `own`, which cannot explain it.
    #[track_caller]
    pub fn check_read_beside(&self, name: &str, began: Tick, own: Tick, explains: impl Fn(Option<&[u8]>) -> bool) {
        let all = self.writes.borrow();
        let writes: Vec<_> = all.get(name).into_iter().flatten().filter(|write| write.began != own).collect();
        let settled =
            writes.iter().filter(|write| !write.is_fill && write.acknowledged.is_some_and(|tick| tick < began));
        let newest = settled.map(|write| write.began).max();
        let mut possible = writes.iter().filter(|write| write.acknowledged.is_none_or(|tick| Some(tick) > newest));
        if (newest.is_none() && explains(None)) || possible.any(|write| explains(write.value.as_deref())) {
            return;
        }
        let was_ever_true = explains(None) || writes.iter().any(|write| explains(write.value.as_deref()));
        let fault = if was_ever_true { "an acknowledged write was lost" } else { "wrong bytes were called OK" };
        let writes: Vec<_> =
            writes.iter().map(|w| (w.began, w.acknowledged, w.value.as_ref().map(Bytes::len))).collect();
        panic!("{fault}: {name}, read from tick {began} to {}; (began, acknowledged, size): {writes:?}", self.now());
    }
}

/// Whether `value` explains how a read of all of it ended. With no `content`, only its size was asked for.
pub fn explains(outcome: Outcome, content: Option<&[u8]>, value: Option<&[u8]>) -> bool {
    let size = outcome.bytes as usize;
    match (outcome.status, content) {
        (Status::Ok, Some(content)) => value == Some(&content[..size]),
        (Status::Ok | Status::SizeMismatch, _) => value.is_some_and(|value| value.len() == size),
        (Status::NotFound, _) => value.is_none(),
        _ => true,
    }
}

pub fn says(outcome: Outcome, text: &str) -> bool {
    outcome.error.as_ref().is_some_and(|error| error.to_string_lossy().contains(text))
}
