"""Bytes on the wire, against frames captured from LMCache's own client, and the msgpack calls."""

import random

import pytest

from support.abi import NULL, FerryError, check, ffi, lib, status_name, string_from
from support.mq import Ext, answer, pack, unpack, write_key

KEY_HEAD = "aa6d6f64656c5f6e616d65a56f72672f6daa776f726c645f73697a6501a9776f726b65725f6964"
KEY_TAIL = "a5737461727400a3656e6403aa726571756573745f6964a27231aa63616368655f73616c74a0"
KEYS = {
    "0.4.4": f"88{KEY_HEAD}{{}}a9746f6b656e5f6964739301ccc8ce00011170{KEY_TAIL}",
    "0.5.7": f"8a{KEY_HEAD}{{}}ab746f6b656e5f6279746573c40c00000001000000c800011170{KEY_TAIL}"
    "af726571756573745f636f6e66696773c0ae6e756d5f6b765f7265616465727301",
}
PICKLE = bytes.fromhex(
    "8004954e000000000000008c246c6d63616368652e76312e6d756c746970726f636573732e637573746f6d5f7479706573948c0e"
    "43756461495043577261707065729493942981947d948c057368617065944b02859473622e"
)
RECORD = "9183a67265715f6964a27231ad6e65775f626c6f636b5f6964739101ad6e65775f746f6b656e5f6964739102"
GOLDEN = {
    "0.4.4": [
        "00 0e",
        "01 0b",
        "02 0c",
        f"03 05 {KEYS['0.4.4'].format('c0')} 01",
        f"04 03 {KEYS['0.4.4'].format('00')} 2a 920708 c402aabb",
        "05 06 a27231",
        f"06 01 2a 91c75901{PICKLE.hex()} a56f72672f6d 01 81a96b765f6c61796f7574a34e4844",
        f"07 0d 2a a16d {RECORD}",
    ],
    "0.5.7": [
        "00 18",
        "01 15",
        "02 16 c0",
        f"03 08 {KEYS['0.5.7'].format('c0')} 01",
        f"04 06 {KEYS['0.5.7'].format('00')} 2a 91920708 c402aabb",
        "05 09 a27231",
    ],
}
ERROR = (
    "b55f5f6c6d63616368655f7270635f6572726f725f5f "
    "83a4636f6465a8696e7465726e616ca96f7065726174696f6eae6765745f6368756e6b5f73697a65a76d657373616765a4626f6f6d"
)
FIELDS = {"model_name": b"org/m", "world_size": 1, "tokens": [1, 200, 70000], "end": 3, "request_id": b"r1"}


def frames(text):
    return [bytes.fromhex(word) for word in text.split()]


def tokens_of(value):
    match value:
        case None:
            return [{"kind": lib.FERRY_MSGPACK_NIL}]
        case bool():
            return [{"kind": lib.FERRY_MSGPACK_BOOL, "integer": value}]
        case int() if value >= 2**63:
            return [{"kind": lib.FERRY_MSGPACK_UINT, "integer": value - 2**64}]
        case int():
            return [{"kind": lib.FERRY_MSGPACK_INT, "integer": value}]
        case float():
            return [{"kind": lib.FERRY_MSGPACK_FLOAT, "real": value}]
        case str():
            return [{"kind": lib.FERRY_MSGPACK_STRING, "data": value.encode()}]
        case bytes():
            return [{"kind": lib.FERRY_MSGPACK_BYTES, "data": value}]
        case Ext():
            return [{"kind": lib.FERRY_MSGPACK_EXTENSION, "integer": value.code, "data": bytes(value.data)}]
        case dict():
            kind, children = lib.FERRY_MSGPACK_MAP, [part for pair in value.items() for part in pair]
        case _:
            kind, children = lib.FERRY_MSGPACK_LIST, value
    return [{"kind": kind, "len": len(value)}, *(token for child in children for token in tokens_of(child))]


def write_tokens(tokens):
    fields = [t | {"data": ffi.from_buffer(t["data"]), "len": len(t["data"])} if "data" in t else t for t in tokens]
    return string_from(lib.ferry_msgpack_write, ffi.new("ferry_msgpack_token[]", fields), len(fields))


def write(value):
    return write_tokens(tokens_of(value))


def rewrite(frame):
    """Reads a frame and writes its tokens again."""
    count, data = ffi.new("size_t *"), ffi.from_buffer(frame)
    status = lib.ferry_msgpack_read(data, len(frame), NULL, 0, count)
    if status != lib.FERRY_SIZE_MISMATCH:
        raise FerryError(status)
    tokens = ffi.new("ferry_msgpack_token[]", count[0])
    check(lib.ferry_msgpack_read(data, len(frame), tokens, len(tokens), NULL))
    return string_from(lib.ferry_msgpack_write, tokens, len(tokens))


@pytest.mark.parametrize("dialect", GOLDEN)
def test_requests_match_the_golden_frames(stage, dialect):
    old, server = dialect == "0.4.4", stage.raw()
    client = stage.client(server, dialect)
    record = {"req_id": "r1", "new_block_ids": [1], "new_token_ids": [2]}
    blocks = [7, 8] if old else [[7, 8]]
    calls = [
        ["NOOP"],
        ["GET_CHUNK_SIZE"],
        ["PING"] if old else ["PING", write(None)],
        ["LOOKUP", write_key(dialect, **FIELDS), write(1)],
        ["STORE", write_key(dialect, worker_id=0, **FIELDS), *map(write, [42, blocks, b"\xaa\xbb"])],
        ["QUERY_PREFETCH_STATUS", write("r1")],
        ["REGISTER_KV_CACHE", *map(write, [42, [Ext(1, PICKLE)], "org/m", 1, {"kv_layout": "NHD"}])],
        ["REPORT_BLOCK_ALLOCATION", *map(write, [42, "m", [record]])],
    ]
    for call, golden in zip(calls, GOLDEN[dialect], strict=False):
        _pending = client.call(*call)
        assert server.receive()[1:] == frames(golden)


@pytest.mark.parametrize(("dialect", "size", "query"), [("0.4.4", "0b", "06"), ("0.5.7", "15", "09")])
def test_replies_match_the_golden_frames(stage, dialect, size, query):
    server = stage.server(dialect=dialect).on("GET_CHUNK_SIZE", 0, answer(256))
    client = stage.raw(server.on("QUERY_PREFETCH_STATUS", 1, answer(None)).start())
    for request, reply in [
        (f"cd012c {size}", f"cd012c {size} cd0100"),
        (f"cd012c {query} a27231", f"cd012c {query}"),
        # Wider forms are read, and echoed as they came.
        (f"ce00000001 cd00{size}", f"ce00000001 cd00{size} cd0100"),
    ]:
        client.send(*frames(request))
        assert client.receive() == frames(reply)


def test_the_error_reply_matches_the_golden_frames_also_when_called_by_name(stage):
    server = stage.server(dialect="0.5.7").on("get_chunk_size", 0, lambda reply: reply.fail("INTERNAL", "boom"))
    client = stage.raw(server.start())
    for kind in (21, "get_chunk_size"):
        client.send(pack(1), pack(kind))
        assert client.receive() == frames(f"01 {ERROR}")


def test_an_ipc_wrapper_passes_through_unread(stage):
    got = []
    server = stage.server(dialect="0.4.4")
    server.on("REGISTER_KV_CACHE", 5, lambda reply, *payloads: (got.append(payloads[1]), reply.send())).start()
    wrappers = pack([Ext(1, PICKLE), Ext(1, b"not a pickle at all")])
    stage.client(server, "0.4.4").call("REGISTER_KV_CACHE", pack(1), wrappers, pack("m"), pack(1), pack({})).ok()
    assert got == [wrappers]


@pytest.mark.parametrize("dialect", KEYS)
def test_a_key_reads_back(dialect):
    frame = ffi.from_buffer(bytes.fromhex(KEYS[dialect].format("c0")))
    key, ids = ffi.new("ferry_mq_key *", {"struct_size": ffi.sizeof("ferry_mq_key")}), ffi.new("uint32_t[]", 3)
    assert status_name(lib.ferry_mq_key_read(frame, len(frame), key, ids, 2)) == "SIZE_MISMATCH"
    assert (key.token_count, list(ids)) == (3, [0, 0, 0])
    check(lib.ferry_mq_key_read(frame, len(frame), key, ids, 3))
    assert (ffi.unpack(key.model_name, key.model_name_len), key.worker_id, key.end) == (b"org/m", -1, 3)
    assert ffi.unpack(key.tokens, 3) == [1, 200, 70000]
    assert status_name(lib.ferry_mq_key_read(frame, len(frame) - 1, key, ids, 3)) == "CORRUPT"


@pytest.mark.parametrize(
    ("dialect", "fields", "cause"),
    [
        *(("0.4.4", {"cache_salt": salt}, "cache_salt") for salt in (b"a@b", b"a/b", b"a\\b", b"a\0b", b"x" * 129)),
        ("0.4.4", {"num_kv_readers": 2}, "cannot carry"),
        ("0.5.7", {"request_configs": pack([1])}, "request_configs: expected a map"),
        ("0.5.7", {"model_name": b"\xff"}, "model_name is not UTF-8"),
        ("0.5.7", {"worker_id": -2}, "worker_id"),
        ("plain", {}, "dialect"),
    ],
)
def test_a_key_that_lmcache_would_reject_is_refused(dialect, fields, cause):
    with pytest.raises(FerryError, match=f"INVALID: .*{cause}"):
        write_key(dialect, **fields)


def test_a_salt_is_measured_in_characters():
    assert unpack(write_key("0.5.7", cache_salt=("é" * 128).encode()))["cache_salt"] == "é" * 128


def test_values_are_encoded_exactly_as_msgspec_does():
    edges = [sign * 2**bits + step for bits in (0, 5, 7, 8, 15, 16, 31, 32) for sign in (1, -1) for step in (-1, 0, 1)]
    values = [None, True, False, 0.1, -(2**63), 2**63 - 1, 2**63, 2**64 - 1, "é\0", *edges]
    for size in (0, 1, 2, 3, 4, 8, 15, 16, 31, 32, 255, 256, 65535, 65536):
        values += ["s" * size, b"b" * size, Ext(1, b"e" * size)]
    values += [*([None] * size for size in (0, 15, 16, 65536)), *(dict.fromkeys(range(size)) for size in (0, 15, 16))]
    for value in values:
        assert write(value) == pack(value) == rewrite(pack(value))


def test_damaged_values_are_judged_as_msgspec_judges_them():
    rng, verdicts = random.Random(1), set()
    for _ in range(5000):
        frame = bytearray(pack([1, -200, "é text", b"\1\2", None, [True, 70000, []], "k", 2**40]))
        frame[rng.randrange(len(frame))] = rng.choice([*range(0x80), *range(0x90, 0xC7), *range(0xCC, 0xD4)])
        try:
            expected = pack(unpack(frame))
        except ValueError:
            expected = "CORRUPT"
        try:
            assert pack(unpack(rewrite(frame))) == expected
        except FerryError as error:
            assert error.status == expected
        verdicts.add(expected == "CORRUPT")
    assert verdicts == {True, False}


@pytest.mark.parametrize(
    ("tokens", "cause"),
    [
        ([], "not one value"),
        (tokens_of([1, 2])[:2], "not one value"),
        (tokens_of(1) * 2, "not one value"),
        ([{"kind": 99}], "token 0: kind is 99"),
        ([{"reserved": 1}], "reserved"),
        ([{"kind": lib.FERRY_MSGPACK_STRING, "data": b"\xff"}], "not UTF-8"),
        ([{"kind": lib.FERRY_MSGPACK_BYTES, "len": 1}], "NULL"),
        ([{"kind": lib.FERRY_MSGPACK_LIST, "len": 2**32}], "too large"),
        ([{"kind": lib.FERRY_MSGPACK_EXTENSION, "integer": 128}], "extension type"),
    ],
)
def test_bad_tokens_are_refused(tokens, cause):
    with pytest.raises(FerryError, match=f"INVALID: .*{cause}"):
        write_tokens(tokens)
