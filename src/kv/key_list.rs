//! The keys of one request, in one text. An allocation for each would cost as much as its lookup in RAM.

use std::ops::Index;

pub struct KeyList {
    text: String,
    /// Where each key starts, and then where the last one ends.
    edges: Vec<usize>,
}

impl KeyList {
    pub fn with_capacity(keys: usize, bytes: usize) -> Self {
        let mut edges = Vec::with_capacity(keys + 1);
        edges.push(0);
        Self { text: String::with_capacity(bytes), edges }
    }

    pub fn push(&mut self, key: &str) {
        self.text.push_str(key);
        self.edges.push(self.text.len());
    }

    pub fn len(&self) -> usize {
        self.edges.len() - 1
    }

    pub fn iter(&self) -> impl Iterator<Item = &str> {
        (0..self.len()).map(|index| &self[index])
    }
}

impl Index<usize> for KeyList {
    type Output = str;

    #[inline]
    fn index(&self, index: usize) -> &str {
        &self.text[self.edges[index]..self.edges[index + 1]]
    }
}

impl<'a> FromIterator<&'a str> for KeyList {
    fn from_iter<I: IntoIterator<Item = &'a str>>(keys: I) -> Self {
        let mut list = Self::with_capacity(0, 0);
        keys.into_iter().for_each(|key| list.push(key));
        list
    }
}
