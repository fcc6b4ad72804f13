//! What each of the server's slots holds, and who is using it.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::{Mutex, watch};

use super::prompt::{Completion, Prompt};
use super::uploads::Lineage;

/// A number that changes whenever a stray starts or ends. `None` while one runs.
///
/// A stray is a request whose slots the server chooses, such as an embedding. It can overwrite any idle slot.
pub type Epoch = Option<u64>;

#[derive(Clone)]
pub struct Held {
    pub prompt: Prompt,
    pub lineage: Lineage,
    /// From before the request that made it.
    pub epoch: Epoch,
    pub tokens: u64,
    /// That request, until the state is saved.
    pub unsaved: Option<Arc<Completion>>,
}

#[derive(Clone, Copy, Default, PartialEq)]
enum Use {
    #[default]
    Free,
    Serving,
    /// It will be free in a moment: its reply has ended, or it is being saved.
    Closing,
}

#[derive(Clone, Default)]
struct Slot {
    held: Option<Held>,
    state: Use,
    /// By the table's clock. 0 is never.
    last_used: u64,
}

#[derive(Default)]
struct Table {
    slots: Vec<Slot>,
    clock: u64,
    strays: usize,
    epoch: u64,
}

impl Table {
    fn free(&self) -> impl Iterator<Item = (usize, &Slot)> {
        self.slots.iter().enumerate().filter(|(_, slot)| slot.state == Use::Free)
    }

    fn choose(&self, prompt: &Prompt) -> Option<usize> {
        let worth = |slot: &Slot| {
            let held = slot.held.as_ref().filter(|_| slot.state != Use::Serving)?;
            let (shared, continues) = (prompt.shared_with(&held.prompt), prompt.continues(&held.prompt));
            // A prefix that is a small part of another conversation is better restored into another slot.
            let is_only_here = held.unsaved.is_some() && shared * 10 >= prompt.len;
            let suits = shared > 0 && (continues || is_only_here || shared * 2 >= held.prompt.len);
            (suits && (continues || slot.state == Use::Free)).then_some((shared, slot.state == Use::Free))
        };
        match self.slots.iter().enumerate().filter_map(|(id, slot)| Some((worth(slot)?, id))).max() {
            Some(((_, is_free), id)) => is_free.then_some(id),
            None => self.free().min_by_key(|(_, slot)| (slot.held.is_some(), slot.last_used)).map(|(id, _)| id),
        }
    }

    fn unsaved(&self) -> Option<usize> {
        self.free().find(|(_, slot)| slot.held.as_ref().is_some_and(|it| it.unsaved.is_some())).map(|(id, _)| id)
    }
}

pub struct Slots {
    table: watch::Sender<Table>,
    /// Requests get slots in the order of their arrival.
    queue: Mutex<()>,
}

impl Slots {
    pub fn new(count: usize) -> Self {
        let table = Table { slots: vec![Slot::default(); count], ..Table::default() };
        Self { table: watch::Sender::new(table), queue: Mutex::new(()) }
    }

    pub fn count(&self) -> usize {
        self.table.borrow().slots.len()
    }

    fn take(&self, state: Use, choose: impl FnOnce(&Table) -> Option<usize>) -> Option<Lease> {
        let mut chosen = None;
        self.table.send_if_modified(|table| {
            chosen = choose(table).filter(|id| table.slots[*id].state == Use::Free);
            chosen.inspect(|id| table.slots[*id].state = state).is_some()
        });
        chosen.map(|id| Lease { table: self.table.clone(), id })
    }

    /// Waits for the slot that the client named, or else for the best one.
    pub async fn lease(&self, prompt: &Prompt, named: Option<usize>) -> Lease {
        let _place = if named.is_none() { Some(self.queue.lock().await) } else { None };
        let mut changes = self.table.subscribe();
        loop {
            let choose = |table: &Table| named.map(|id| id % table.slots.len()).or_else(|| table.choose(prompt));
            if let Some(lease) = self.take(Use::Serving, choose) {
                return lease;
            }
            let _ = changes.changed().await;
        }
    }

    pub fn lease_if_free(&self, id: usize) -> Option<Lease> {
        self.take(Use::Serving, |table| (id < table.slots.len()).then_some(id))
    }

    /// A slot to save, if there is one once the replies that have ended are gone.
    pub async fn lease_unsaved(&self) -> Option<Lease> {
        let _ = self.table.subscribe().wait_for(|table| table.slots.iter().all(|it| it.state != Use::Closing)).await;
        self.take(Use::Closing, Table::unsaved)
    }

    /// Waits until there is a slot to save, and nothing has happened for `pause`.
    pub async fn lease_unsaved_when_idle(&self, pause: Duration) -> Lease {
        let if_idle =
            |table: &Table| table.unsaved().filter(|_| table.strays == 0 && table.free().count() == table.slots.len());
        let mut changes = self.table.subscribe();
        loop {
            let _ = changes.wait_for(|table| if_idle(table).is_some()).await;
            if tokio::time::timeout(pause, changes.changed()).await.is_err()
                && let Some(lease) = self.take(Use::Closing, if_idle)
            {
                return lease;
            }
        }
    }

    pub fn forget_all(&self) {
        self.table.send_modify(|table| table.slots.iter_mut().for_each(|slot| slot.held = None));
    }

    /// At most, but for replies: a prompt that is being served may have a token for each byte.
    pub fn tokens(&self) -> u64 {
        let tokens = |slot: &Slot| {
            let held = slot.held.as_ref()?;
            Some(if slot.state == Use::Serving { held.prompt.len as u64 } else { held.tokens })
        };
        self.table.borrow().slots.iter().filter_map(tokens).sum()
    }

    /// When a shared context is full, the server empties idle slots, the lowest first.
    pub fn forget_beyond(&self, context_tokens: u64) {
        self.table.send_modify(|table| {
            let mut total: u64 = table.slots.iter().filter_map(|slot| Some(slot.held.as_ref()?.tokens)).sum();
            for slot in table.slots.iter_mut().filter(|slot| slot.state == Use::Free) {
                total -= slot.held.take_if(|_| total > context_tokens).map_or(0, |held| held.tokens);
            }
        });
    }

    pub fn epoch(&self) -> Epoch {
        let table = self.table.borrow();
        (table.strays == 0).then_some(table.epoch)
    }

    /// Whether no stray has run since.
    pub fn is_current(&self, epoch: Epoch) -> bool {
        epoch.is_some() && epoch == self.epoch()
    }

    pub fn stray(&self) -> Stray {
        self.table.send_modify(|table| table.strays += 1);
        Stray(self.table.clone())
    }
}

pub struct Stray(watch::Sender<Table>);

impl Stray {
    /// For a closure that is to own it.
    pub fn keep(&self) {}
}

impl Drop for Stray {
    fn drop(&mut self) {
        self.0.send_modify(|table| (table.strays, table.epoch) = (table.strays - 1, table.epoch + 1));
    }
}

/// The sole use of a slot.
pub struct Lease {
    table: watch::Sender<Table>,
    pub id: usize,
}

impl Lease {
    pub fn held(&self) -> Option<Held> {
        self.table.borrow().slots[self.id].held.clone()
    }

    pub fn hold(&self, held: Option<Held>) {
        self.table.send_modify(|table| table.slots[self.id].held = held);
    }

    /// Whether nothing has ever run in the slot.
    pub fn is_fresh(&self) -> bool {
        let table = self.table.borrow();
        table.slots[self.id].last_used == 0 && table.epoch == 0 && table.strays == 0
    }

    pub fn mark_used(&self) {
        self.table.send_modify(|table| {
            table.clock += 1;
            table.slots[self.id].last_used = table.clock;
        });
    }

    pub fn close(&self) {
        self.table.send_modify(|table| table.slots[self.id].state = Use::Closing);
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.table.send_modify(|table| table.slots[self.id].state = Use::Free);
    }
}
