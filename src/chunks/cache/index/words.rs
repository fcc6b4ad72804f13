//! A region of the index. Other processes change its words, and they may be damaged: no value read from one is trusted.

use std::ops::Range;

use super::{Fault, Step};
use crate::chunks::cache::index_file::IndexFile;

#[derive(Clone, Copy)]
pub struct Words<'a> {
    file: &'a IndexFile,
    start: usize,
    len: usize,
}

impl<'a> Words<'a> {
    pub fn new(file: &'a IndexFile, range: Range<usize>) -> Self {
        Self { file, start: range.start, len: range.len() }
    }

    pub fn len(self) -> usize {
        self.len
    }

    /// Row `number`, if these are rows of `width` words. It is the way to follow a number that came from the index.
    pub fn row(self, number: impl Into<u64>, width: usize) -> Step<Self> {
        let number = Some(number.into()).filter(|number| *number < (self.len / width) as u64).ok_or(Fault::Damaged)?;
        Ok(Self { file: self.file, start: self.start + number as usize * width, len: width })
    }

    fn place(self, at: usize, count: usize) -> usize {
        assert!(at + count <= self.len);
        self.start + at
    }

    pub fn read<const N: usize>(self, at: usize) -> [u64; N] {
        self.file.read(self.place(at, N))
    }

    pub fn write<const N: usize>(self, at: usize, values: [u64; N]) {
        self.file.write(self.place(at, N), values);
    }

    pub fn get(self, at: usize) -> u64 {
        self.read::<1>(at)[0]
    }

    pub fn set(self, at: usize, value: u64) {
        self.write(at, [value]);
    }

    /// In one step, unless `change` gives `None`. Gives what it held.
    pub fn update(self, at: usize, change: impl Fn(u64) -> Option<u64>) -> u64 {
        self.file.update(self.place(at, 1), change)
    }

    /// Gives what it held.
    pub fn add(self, at: usize, amount: u64) -> u64 {
        self.update(at, |old| Some(old.wrapping_add(amount)))
    }

    /// Gives what it held, and leaves 0.
    pub fn take(self, at: usize) -> u64 {
        if self.get(at) == 0 { 0 } else { self.update(at, |_| Some(0)) }
    }

    pub fn replace(self, at: usize, expected: u64, value: u64) {
        self.update(at, |old| (old == expected).then_some(value));
    }
}
