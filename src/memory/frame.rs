//! A piece of a transfer, which may lie in memory that others are writing.

use bytes::Bytes;

use super::buffer::Lease;
use super::{Crc, Span, copy};

/// Unlike `Bytes`, it gives out no reference to what it holds, only copies.
#[derive(Clone)]
pub struct Frame(Place);

#[derive(Clone)]
enum Place {
    Bytes(Bytes),
    /// Host memory under this lease.
    Span(Span, Lease),
}

impl From<Bytes> for Frame {
    fn from(bytes: Bytes) -> Self {
        Self(Place::Bytes(bytes))
    }
}

impl Frame {
    pub(super) fn of(span: Span, lease: &Lease) -> Self {
        Self(Place::Span(span, lease.clone()))
    }

    pub fn len(&self) -> usize {
        match &self.0 {
            Place::Bytes(bytes) => bytes.len(),
            Place::Span(span, _) => span.len as usize,
        }
    }

    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    pub(super) fn as_ptr(&self) -> *const u8 {
        match &self.0 {
            Place::Bytes(bytes) => bytes.as_ptr(),
            Place::Span(span, _) => span.address as _,
        }
    }

    /// Takes the first `len` bytes.
    pub fn split_to(&mut self, len: usize) -> Self {
        match &mut self.0 {
            Place::Bytes(bytes) => bytes.split_to(len).into(),
            Place::Span(span, lease) => {
                let (front, rest) = (Span { len: len as u64, ..*span }, span.len.checked_sub(len as u64));
                (span.address, span.len) = (span.address + front.len, rest.expect("it has that many"));
                Self::of(front, lease)
            }
        }
    }

    fn may_change(&self) -> bool {
        matches!(&self.0, Place::Span(_, lease) if lease.may_change())
    }

    pub fn add_to(&self, crc: &mut Crc) {
        // SAFETY: the frame keeps its memory valid, and a slice is made only of what nobody writes.
        unsafe {
            match self.may_change() {
                true => copy::by_blocks(self.as_ptr(), self.len(), Some(crc), |_, _| {}),
                false => crc.update(std::slice::from_raw_parts(self.as_ptr(), self.len())),
            }
        }
    }

    /// It copies only what may change.
    pub fn into_bytes(self) -> Bytes {
        struct Lent(Frame);
        impl AsRef<[u8]> for Lent {
            fn as_ref(&self) -> &[u8] {
                // SAFETY: the frame keeps its memory valid, and nobody writes it.
                unsafe { std::slice::from_raw_parts(self.0.as_ptr(), self.0.len()) }
            }
        }
        match self.0 {
            Place::Bytes(bytes) => bytes,
            _ if self.may_change() => {
                let mut own = Vec::with_capacity(self.len());
                // SAFETY: the frame keeps its memory valid, and `own` has room for all of it.
                unsafe {
                    copy::to_cold(self.as_ptr(), own.as_mut_ptr(), self.len(), None, false);
                    own.set_len(self.len());
                }
                own.into()
            }
            _ => Bytes::from_owner(Lent(self)),
        }
    }
}
