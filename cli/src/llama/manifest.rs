//! The stored format, version 1. Numbers are little-endian, and an id is the start of a BLAKE3 hash.
//!
//! A slot file is cut into pieces where its content says, so a file that has grown keeps most of them. Pieces are stored
//! together in packs. A manifest lists a file's pieces, and a hint leads from a prompt's mark to a manifest.

use bytes::{Buf, BufMut};

const MANIFEST_MAGIC: &[u8] = b"FLM1";
const HINT_MAGIC: &[u8] = b"FLH1";
pub const HINT_BYTES: usize = 48;
/// Of a pack or a manifest.
const MAX_BLOB_BYTES: u32 = 64 << 20;

pub type Id = u128;

pub fn id_of(hash: blake3::Hash) -> Id {
    hash.as_bytes().as_slice().get_u128_le()
}

/// A pack or a manifest, which is named by its content.
#[derive(Clone, Copy, Default)]
pub struct Blob {
    pub id: Id,
    pub len: u32,
}

impl Blob {
    pub fn of(bytes: &[u8]) -> Self {
        Self { id: id_of(blake3::hash(bytes)), len: bytes.len() as u32 }
    }

    fn write(&self, bytes: &mut Vec<u8>) {
        bytes.put_u128_le(self.id);
        bytes.put_u32_le(self.len);
    }

    fn read(bytes: &mut &[u8]) -> Option<Self> {
        let (id, len) = (bytes.try_get_u128_le().ok()?, bytes.try_get_u32_le().ok()?);
        (len <= MAX_BLOB_BYTES).then_some(Self { id, len })
    }
}

#[derive(Clone, Copy)]
pub struct Piece {
    pub content: Blob,
    pub pack: u32,
    pub offset: u32,
}

#[derive(Default)]
pub struct Manifest {
    /// The average that the pieces were cut for.
    pub piece_bytes: u32,
    pub packs: Vec<Blob>,
    /// In the file's order.
    pub pieces: Vec<Piece>,
}

impl Manifest {
    pub fn file_bytes(&self) -> u64 {
        self.pieces.iter().map(|piece| u64::from(piece.content.len)).sum()
    }

    pub fn encode(&self) -> Vec<u8> {
        let mut bytes = MANIFEST_MAGIC.to_vec();
        bytes.put_u32_le(self.piece_bytes);
        bytes.put_u32_le(self.packs.len() as u32);
        self.packs.iter().for_each(|pack| pack.write(&mut bytes));
        for piece in &self.pieces {
            piece.content.write(&mut bytes);
            bytes.put_u32_le(piece.pack);
            bytes.put_u32_le(piece.offset);
        }
        bytes
    }

    pub fn decode(bytes: &[u8]) -> Option<Self> {
        let bytes = &mut bytes.strip_prefix(MANIFEST_MAGIC)?;
        let (piece_bytes, count) = (bytes.try_get_u32_le().ok()?, bytes.try_get_u32_le().ok()?);
        let packs: Vec<_> = (0..count).map(|_| Blob::read(bytes)).collect::<Option<_>>()?;
        let mut pieces = Vec::new();
        while bytes.has_remaining() {
            let (content, pack, offset) =
                (Blob::read(bytes)?, bytes.try_get_u32_le().ok()?, bytes.try_get_u32_le().ok()?);
            let fits = offset.checked_add(content.len)? <= packs.get(pack as usize)?.len;
            pieces.push(fits.then_some(Piece { content, pack, offset })?);
        }
        Some(Self { piece_bytes, packs, pieces })
    }
}

pub struct Hint {
    pub manifest: Blob,
    /// The length of the text whose state that is.
    pub prompt_len: usize,
}

impl Hint {
    /// It names its mark, so that it is of no use under another key.
    pub fn encode(&self, mark: Id) -> Vec<u8> {
        let mut bytes = HINT_MAGIC.to_vec();
        bytes.put_u128_le(mark);
        self.manifest.write(&mut bytes);
        bytes.put_u64_le(self.prompt_len as u64);
        bytes
    }

    pub fn decode(bytes: &[u8], mark: Id) -> Option<Self> {
        let bytes = &mut bytes.strip_prefix(HINT_MAGIC)?.strip_prefix(&mark.to_le_bytes())?;
        Some(Self { manifest: Blob::read(bytes)?, prompt_len: bytes.try_get_u64_le().ok()? as usize })
    }
}
