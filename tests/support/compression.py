"""Real KV, and a decoder of compressed chunks that follows docs/formats.md."""

import struct
from pathlib import Path

import numpy as np

# K of layers 1 and 5, and then their V, from SmolLM2-135M on English text: [256 tokens, 3 heads of 64] of bf16 each.
SAMPLE = Path(__file__).with_name("smollm2-kv.bf16")
# A value's bytes, and the bits of its exponent.
TYPES = [(2, 8), (2, 5), (1, 4), (1, 5)]


def real_kv(size: int, dtype: str = "bf16", seed: int = 0) -> bytes:
    """The sample, rounded to that type and repeated. Each seed gives other bytes."""
    data = bf16 = np.fromfile(SAMPLE, "<u2")
    # Within half a step of what bf16 kept, as the model's own values were.
    values = (bf16.astype("<u4") << 16 | np.random.default_rng(0).integers(0, 1 << 16, len(bf16), "<u4")).view("<f4")
    if dtype == "fp16":
        data = values.astype("<f2")
    elif dtype == "e5m2":
        data = ((values.astype("<f2").view("<u2") + 128) >> 8).astype("u1")
    elif dtype == "e4m3":
        steps = np.array([(8 + code % 8) * 2.0 ** (code // 8 - 10) if code > 7 else code / 512 for code in range(127)])
        data = (np.searchsorted((steps[1:] + steps[:-1]) / 2, abs(values)) | bf16 >> 15 << 7).astype("u1")
    chunk, mark = np.resize(data.view("u1"), size), str(seed).encode()
    chunk[: 2 * len(mark) : 2] = list(mark)
    return chunk.tobytes()


def _fields(rows: np.ndarray) -> np.ndarray:
    blocks, bits, _ = rows.shape
    columns = sum((rows[:, row].astype("<u4") << 8 * row for row in range(bits)), np.zeros((blocks, 64), "<u4"))
    return np.stack([columns >> bits * row & (1 << bits) - 1 for row in range(8)], axis=1).ravel()


def _segment(stored: bytes, size: int) -> bytes:
    if len(stored) == size:
        return stored
    kind, base, escapes, rare = struct.unpack_from("<BBHH", stored)
    width, exponent_bits = TYPES[kind]
    (blocks, tail), rest_bits = divmod(size, 512 * width), 8 - exponent_bits
    end = 6 + blocks * 64 * (3 + rest_bits + 8 * (width - 1))
    rows = np.frombuffer(stored[6:end], "u1").reshape(blocks, -1, 64)
    packed = np.frombuffer(stored[end + tail : len(stored) - rare], "u1").astype(int)
    nibbles = np.stack([packed & 15, packed >> 4], axis=1).ravel()[:escapes]
    escaped = np.where(nibbles < 11, nibbles - 11, nibbles - 4)
    escaped[nibbles == 15] = list(stored[len(stored) - rare :])
    offsets = _fields(rows[:, :3]).astype(int)
    offsets[offsets == 7] = escaped
    rotated = (base + offsets) % 256 << rest_bits | _fields(rows[:, 3 : 3 + rest_bits])
    if width == 2:
        rotated = rotated << 8 | rows[:, 3 + rest_bits :].ravel()
    return (rotated >> 1 | (rotated & 1) << 8 * width - 1).astype(f"<u{width}").tobytes() + stored[end : end + tail]


def decode(stored: bytes) -> bytes:
    magic, size, slice_size = struct.unpack_from("<8sQQ", stored)
    sizes = [min(65536, slice_size - start) for start in range(0, slice_size, 65536)] * (size // slice_size)
    lengths = struct.unpack_from(f"<{len(sizes)}I", stored, 24)
    starts = np.cumsum([24 + 4 * len(sizes) + 1 - sum(lengths) % 2, *lengths])
    assert (magic, starts[-1]) == (b"FERRYKZ1", len(stored))
    return b"".join(_segment(stored[starts[at] : starts[at + 1]], size) for at, size in enumerate(sizes))
