//! Keys in order, where finding or removing one takes no search through the others.
//!
//! A tree of all keys would compare a removed key with more of them, and colder ones, the larger it grew. Here the rows
//! are a linked list in key order. A hash table finds a row, and a tree of a random few rows finds a place in the list.

use std::collections::{BTreeMap, HashMap};
use std::ops::{Bound, Index, IndexMut};
use std::sync::Arc;

use slab::Slab;

const ROWS_PER_LANDMARK: u8 = 12;

pub type Text = Arc<str>;
/// Names a row until it is removed.
pub type RowId = usize;

struct Row<V> {
    key: Text,
    value: V,
    previous: Option<RowId>,
    next: Option<RowId>,
    is_landmark: bool,
}

pub struct Table<V> {
    rows: Slab<Row<V>>,
    first: Option<RowId>,
    by_key: HashMap<Text, RowId>,
    landmarks: BTreeMap<Text, RowId>,
}

impl<V> Table<V> {
    pub fn new() -> Self {
        Self { rows: Slab::new(), first: None, by_key: HashMap::new(), landmarks: BTreeMap::new() }
    }

    pub fn len(&self) -> usize {
        self.rows.len()
    }

    pub fn find(&self, key: &str) -> Option<RowId> {
        self.by_key.get(key).copied()
    }

    pub fn key(&self, id: RowId) -> &Text {
        &self.rows[id].key
    }

    /// The key must be new.
    pub fn insert(&mut self, key: Text, value: V) -> RowId {
        let (previous, next) = self.around(&key);
        let is_landmark = fastrand::u8(..ROWS_PER_LANDMARK) == 0;
        let id = self.rows.insert(Row { key: key.clone(), value, previous, next, is_landmark });
        self.join(previous, Some(id));
        self.join(Some(id), next);
        if is_landmark {
            self.landmarks.insert(key.clone(), id);
        }
        self.by_key.insert(key, id);
        id
    }

    pub fn remove(&mut self, id: RowId) -> (Text, V) {
        let row = self.rows.remove(id);
        self.join(row.previous, row.next);
        if row.is_landmark {
            self.landmarks.remove(&row.key);
        }
        self.by_key.remove(&row.key);
        (row.key, row.value)
    }

    /// In key order.
    pub fn under<'a>(&'a self, prefix: &'a str) -> impl Iterator<Item = (&'a Text, &'a V)> {
        let row = |id: Option<RowId>| id.map(|id| &self.rows[id]);
        std::iter::successors(row(self.around(prefix).1), move |last| row(last.next))
            .take_while(move |row| row.key.starts_with(prefix))
            .map(|row| (&row.key, &row.value))
    }

    /// The last row before `key`, and the first that is not.
    fn around(&self, key: &str) -> (Option<RowId>, Option<RowId>) {
        let landmark = self.landmarks.range::<str, _>((Bound::Unbounded, Bound::Excluded(key))).next_back();
        let mut before = landmark.map(|(_, id)| *id);
        loop {
            match before.map_or(self.first, |id| self.rows[id].next) {
                Some(id) if *self.rows[id].key < *key => before = Some(id),
                after => return (before, after),
            }
        }
    }

    fn join(&mut self, before: Option<RowId>, after: Option<RowId>) {
        *before.map_or(&mut self.first, |id| &mut self.rows[id].next) = after;
        if let Some(id) = after {
            self.rows[id].previous = before;
        }
    }
}

impl<V> Index<RowId> for Table<V> {
    type Output = V;

    fn index(&self, id: RowId) -> &V {
        &self.rows[id].value
    }
}

impl<V> IndexMut<RowId> for Table<V> {
    fn index_mut(&mut self, id: RowId) -> &mut V {
        &mut self.rows[id].value
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_behaves_as_a_sorted_map() {
        fastrand::seed(21);
        let text = |longest| (0..fastrand::usize(..=longest)).map(|_| fastrand::choice(['a', 'b', '\0', 'é']).unwrap());
        let (mut table, mut model) = (Table::new(), BTreeMap::new());
        for step in 0..5000 {
            let (key, prefix): (String, String) = (text(5).collect(), text(3).collect());
            match table.find(&key) {
                Some(id) => assert_eq!(Some(table.remove(id).1), model.remove(&key)),
                None => {
                    table.insert(key.as_str().into(), step);
                    assert_eq!(model.insert(key, step), None);
                }
            }
            let expected = model.iter().filter(|(key, _)| key.starts_with(&prefix)).map(|(key, step)| (&**key, step));
            assert!(table.under(&prefix).map(|(key, step)| (&**key, step)).eq(expected));
            assert_eq!(table.len(), model.len());
        }
    }
}
