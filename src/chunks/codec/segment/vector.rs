//! What the kernels ask of a processor, and the plain version, whose vector is one byte.

/// Each method checks the lengths of its slices. A type whose instructions a processor may lack is used only by `codec!`.
pub trait Vector: Copy {
    const LEN: usize;

    fn load(from: &[u8]) -> Self;
    fn store(self, to: &mut [u8]);
    fn splat(byte: u8) -> Self;
    fn and(self, other: Self) -> Self;
    fn or(self, other: Self) -> Self;
    fn add(self, other: Self) -> Self;
    fn sub(self, other: Self) -> Self;
    fn least(self, other: Self) -> Self;
    fn shl(self, bits: usize) -> Self;
    fn shr(self, bits: usize) -> Self;

    /// Takes them for little-endian pairs, rotates each left by a bit, and gives the low bytes and the high bytes.
    fn split(pairs: [Self; 2]) -> [Self; 2];

    /// Undoes `split`.
    fn join(halves: [Self; 2]) -> [Self; 2];

    /// Writes the bytes in whose places `keys` has `key`, and counts them. It may write `LEN` bytes.
    fn collect(self, keys: Self, key: u8, to: &mut [u8]) -> usize;

    /// Replaces each byte that is `key` with the next of `from`, and counts them. It may read `LEN` bytes.
    fn replace(self, key: u8, from: &[u8]) -> (Self, usize);

    /// It may be any address.
    fn prefetch(_address: *const u8) {}
}

/// For each mask, the places of its set bits, as a byte each.
pub static SET_BITS: [u64; 256] = {
    let (mut all, mut mask) = ([0; 256], 1usize);
    while mask < 256 {
        all[mask] = all[mask & (mask - 1)] << 8 | mask.trailing_zeros() as u64;
        mask += 1;
    }
    all
};

/// Methods that are one expression each.
macro_rules! methods {
    ($($name:ident($($parameters:tt)*) $(-> $result:ty)? = $body:expr;)*) => {$(
        #[inline(always)]
        #[allow(unused_unsafe)]
        fn $name($($parameters)*) $(-> $result)? {
            // SAFETY: the instructions are present, and each pointer is to a slice of the length that is accessed.
            unsafe { $body }
        }
    )*};
}
pub(crate) use methods;

impl Vector for u8 {
    const LEN: usize = 1;

    methods! {
        load(from: &[u8]) -> Self = from[0];
        store(self, to: &mut [u8]) = to[0] = self;
        splat(byte: u8) -> Self = byte;
        and(self, other: Self) -> Self = self & other;
        or(self, other: Self) -> Self = self | other;
        add(self, other: Self) -> Self = self.wrapping_add(other);
        sub(self, other: Self) -> Self = self.wrapping_sub(other);
        least(self, other: Self) -> Self = self.min(other);
        shl(self, bits: usize) -> Self = self << bits;
        shr(self, bits: usize) -> Self = self >> bits;
        split(pair: [Self; 2]) -> [Self; 2] = u16::from_le_bytes(pair).rotate_left(1).to_le_bytes();
        join(halves: [Self; 2]) -> [Self; 2] = u16::from_le_bytes(halves).rotate_right(1).to_le_bytes();
        replace(self, key: u8, from: &[u8]) -> (Self, usize) = if self == key { (from[0], 1) } else { (self, 0) };
        collect(self, keys: Self, key: u8, to: &mut [u8]) -> usize = {
            to[0] = self;
            usize::from(keys == key)
        };
    }
}
