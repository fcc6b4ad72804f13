//! CRC-32C, and its stored form `1:crc32c:<8 hex digits>`, where 1 is the version of the format.

use crc_fast::CrcAlgorithm::Crc32Iscsi;

use crate::runtime::{Result, Status};

const STORED_PREFIX: &str = "1:crc32c:";

/// The checksum of a run of bytes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Crc {
    pub value: u32,
    pub len: u64,
}

impl Crc {
    pub fn of_bytes(bytes: &[u8]) -> Self {
        Self { value: crc_fast::crc32_iscsi(bytes), len: bytes.len() as u64 }
    }

    pub fn update(&mut self, bytes: &[u8]) {
        let mut digest = crc_fast::Digest::new_with_init_state(Crc32Iscsi, (!self.value).into());
        digest.update(bytes);
        *self = Self { value: digest.finalize() as u32, len: self.len + bytes.len() as u64 };
    }

    /// The checksum of these bytes followed by those of `next`.
    pub fn then(self, next: Self) -> Self {
        if self.len == 0 || next.len == 0 {
            return if self.len == 0 { next } else { self };
        }
        let value = Shift::by(next.len).apply(self.value) ^ next.value;
        Self { value, len: self.len + next.len }
    }

    pub fn check(self, stored: u32) -> Result<()> {
        if self.value == stored {
            return Ok(());
        }
        Err(Status::Corrupt.error(format!("its bytes have CRC-32C {:08x}, but {stored:08x} was stored", self.value)))
    }

    pub fn stored(self) -> String {
        format!("{STORED_PREFIX}{:08x}", self.value)
    }

    /// `None` for a later version or another algorithm, which this one cannot check. A comma may start other fields.
    pub fn parse_stored(text: &str) -> Result<Option<u32>> {
        let Some(digits) = text.strip_prefix(STORED_PREFIX).and_then(|rest| rest.split(',').next()) else {
            return Ok(None);
        };
        let is_sound = digits.len() == 8 && digits.bytes().all(|digit| digit.is_ascii_hexdigit());
        let value = u32::from_str_radix(digits, 16).ok().filter(|_| is_sound);
        value.map(Some).ok_or_else(|| Status::Corrupt.error(format!("its stored checksum '{text:.40}' is malformed")))
    }
}

/// What so many bytes after some others do to those ones' share of the checksum: a multiplication by x to the power of
/// their bits. `crc_fast::checksum_combine` builds matrices for each call, which is too slow for every slice of a chunk.
#[derive(Clone, Copy)]
pub struct Shift(u32);

impl Shift {
    /// Polynomials are reflected, so this bit is 1.
    const ONE: u32 = 1 << 31;
    const POLYNOMIAL: u32 = 0x82f6_3b78;
    /// By 1, 2, 4 and so on bytes.
    const POWERS: [Self; 64] = {
        let (mut powers, mut bit) = ([Self(Self::ONE >> 8); 64], 1);
        while bit < 64 {
            powers[bit] = Self(powers[bit - 1].apply(powers[bit - 1].0));
            bit += 1;
        }
        powers
    };

    pub fn by(bytes: u64) -> Self {
        Self((0..64).filter(|bit| bytes >> bit & 1 != 0).fold(Self::ONE, |power, bit| Self::POWERS[bit].apply(power)))
    }

    pub const fn apply(self, mut crc: u32) -> u32 {
        let (mut product, mut terms) = (0, self.0);
        while terms != 0 {
            product ^= crc * (terms >> 31);
            (crc, terms) = ((crc >> 1) ^ (Self::POLYNOMIAL * (crc & 1)), terms << 1);
        }
        product
    }
}

#[cfg(test)]
mod tests {
    use super::Crc;

    #[test]
    fn it_is_crc32c() {
        assert_eq!(Crc::of_bytes(b"123456789").stored(), "1:crc32c:e3069283");
        assert_eq!(Crc::parse_stored("1:crc32c:E3069283").unwrap(), Some(0xe306_9283));
        assert_eq!(Crc::parse_stored("2:other:1").unwrap(), None);
        assert!(Crc::parse_stored("1:crc32c:+3069283").is_err());
    }

    #[test]
    fn pieces_add_up_to_the_whole() {
        let mut random = fastrand::Rng::with_seed(9);
        let data: Vec<u8> = (0..5000).map(|_| random.u8(..)).collect();
        for cut in (0..100).map(|_| random.usize(..data.len())).chain([0, data.len()]) {
            let (mut running, after) = (Crc::of_bytes(&data[..cut]), &data[cut..]);
            assert_eq!(running.then(Crc::of_bytes(after)), Crc::of_bytes(&data));
            running.update(after);
            assert_eq!(running, Crc::of_bytes(&data));
        }
    }
}
