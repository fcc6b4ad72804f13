"""Opening and loading safetensors files."""

import json
import math
import random
import struct
import threading

import pytest

from support.abi import FerryError
from support.checkpoint import WIDTHS, Info, Tensor, Tensors, safetensors_file, sliced, with_header
from support.kv import MIB, noise


def tensor(name, dtype, *shape):
    return Tensor(name, noise(math.prod(shape) * WIDTHS[dtype], name), None, dtype, shape)


MODEL = [
    tensor("embed", "BF16", 700, 500),
    tensor("conv é\n", "F32", 6, 5, 4, 3),
    tensor("scalar", "I64"),
    tensor("nothing", "U8", 4, 0),
    tensor("norm", "F16", 33),
]
BYTES = {each.name: each.buffers for each in MODEL}
SHARDS = {"m-00001-of-00002.safetensors": MODEL[:2], "m-00002-of-00002.safetensors": MODEL[2:]}
HOMES = {each.name: file for file, tensors in SHARDS.items() for each in tensors}


def put_shards(fs, folder):
    fs.put({f"{folder}{file}": safetensors_file(tensors) for file, tensors in SHARDS.items()})


def index(homes):
    return json.dumps({"metadata": {"total_size": 1}, "weight_map": homes}).encode()


def test_a_file_is_listed_and_loaded(fs):
    fs.put({"m.safetensors": safetensors_file(MODEL, note="hello")})
    with Tensors(fs, "m.safetensors") as tensors:
        listed = [(each.name, Info(each.dtype, each.shape, len(each.buffers))) for each in MODEL]
        assert list(tensors.list().items()) == sorted(listed)
        assert tensors.metadata("note") == "hello" and tensors.opened.sizes == [sum(map(len, BYTES.values()))]
        assert tensors.read() == BYTES


def test_a_folder_opens_with_or_without_its_index(fs):
    put_shards(fs, "m/")
    fs.put({"m/._junk.safetensors": b"x", "m/sub/other.safetensors": b"x", "m-2/other.safetensors": b"x"})
    assert Tensors(fs, "m").read() == BYTES
    fs.put({"m/copy.safetensors": safetensors_file(MODEL)})
    with pytest.raises(FerryError, match="CORRUPT.*is in both"):
        Tensors(fs, "m")
    for name in ("diffusion.safetensors.index.json", "model.safetensors.index.json"):
        fs.put({f"m/{name}": index(HOMES)})
        assert Tensors(fs, "m/").read() == Tensors(fs, f"m/{name}").read() == BYTES


def test_an_index_beside_an_unsharded_file_is_ambiguous_unless_it_names_it(mem):
    put_shards(mem, "")
    single = safetensors_file([tensor("extra", "U8", 3)])
    mem.put({"model.safetensors": single, "model.safetensors.index.json": b"\xef\xbb\xbf" + index(HOMES)})
    with pytest.raises(FerryError, match="CONFLICT.*open one of the two by name"):
        Tensors(mem)
    assert Tensors(mem, "model.safetensors.index.json").read() == BYTES
    mem.put({"model.safetensors.index.json": index(HOMES | {"extra": "model.safetensors"})})
    assert Tensors(mem).list().keys() == {*BYTES, "extra"}


def test_an_index_needs_no_right_to_list(proxied, proxy, direct):
    put_shards(direct, "")
    proxy.rule = lambda it: ("list-type" in it.path or it.fetch().status == 404) and it.fail(403, "AccessDenied")
    with pytest.raises(FerryError, match="DENIED"):
        Tensors(proxied)
    direct.put({"model.safetensors.index.json": index(HOMES)})
    assert Tensors(proxied).read() == BYTES


@pytest.mark.parametrize("absent", SHARDS)
def test_a_missing_shard_is_noticed_even_without_an_index(mem, absent):
    with pytest.raises(FerryError, match="NOT_FOUND.*no committed checkpoint and no .safetensors file"):
        Tensors(mem)
    put_shards(mem, "")
    mem.remove(absent).ok()
    for files in ({}, {"model.safetensors.index.json": index(HOMES)}):
        mem.put(files)
        with pytest.raises(FerryError, match=f"NOT_FOUND.*{absent}"):
            Tensors(mem)


def test_any_slices_along_any_dimension(fs):
    big, rng = tensor("big", "U8", 3, 2 * MIB + 77), random.Random(3)
    fs.put({"m.safetensors": safetensors_file([*MODEL, big])})
    wanted, expected = [], []
    for each in [big, *(each for each in MODEL * 6 if each.shape)]:
        for dim, length in enumerate(each.shape):
            part = (dim, *sorted(rng.randint(0, length) for _ in range(2)))
            expected.append(sliced(each.buffers, each.shape, part))
            cut = rng.randint(0, len(expected[-1]))
            wanted.append(Tensor(each.name, [bytearray(cut), bytearray(len(expected[-1]) - cut)], part))
    Tensors(fs, "m.safetensors").load(wanted).ok()
    assert [b"".join(each.buffers) for each in wanted] == expected


def test_row_slices_fetch_only_their_own_bytes(proxied, proxy, direct):
    file = safetensors_file(MODEL)
    direct.put({"m.safetensors": file})
    tensors = Tensors(proxied, "m.safetensors")
    assert len(proxy.seen) == 1
    loaded = tensors.read({"embed": (0, 690, 699), "conv é\n": (0, 1, 2)})
    own = {f"bytes={file.index(data)}-{file.index(data) + len(data) - 1}" for data in loaded.values()}
    assert {seen.headers["Range"] for seen in proxy.seen[1:]} == own


def test_early_tensors_are_ready_while_later_ones_are_on_their_way(proxied, proxy, direct):
    put_shards(direct, "")
    tensors, ready, arrived = Tensors(proxied), {}, threading.Event()
    wanted = [Tensor(name, bytearray(len(BYTES[name]))) for name in ("embed", "norm")] + [Tensor("none", [])]

    def on_ready(i):
        ready.setdefault(i, []).append(bytes(wanted[i].buffers))
        arrived.set()

    proxy.rule = lambda it: "00002-of" in it.path and it.hold()
    load = tensors.load(wanted, on_ready)
    assert arrived.wait(60) and ready == {0: [BYTES["embed"]]} and load.wait(0) == "PENDING"
    proxy.release()
    assert load.statuses == ["OK", "OK", "NOT_FOUND"] and ready == {0: [BYTES["embed"]], 1: [BYTES["norm"]]}


def test_a_bad_item_fails_alone(mem):
    packed = Tensor("packed", b"\x21\x43\x65\x87", None, "F4", (2, 4))
    mem.put({"m.safetensors": safetensors_file([*MODEL, packed])})
    tensors, good = Tensors(mem, "m.safetensors"), bytearray(2)
    cases = [
        (Tensor("none", []), "NOT_FOUND", "no tensor 'none'"),
        (Tensor("norm", bytearray(65)), "SIZE_MISMATCH", "66 bytes"),
        (Tensor("norm", [], (1, 0, 0)), "INVALID", "dimension 1"),
        (Tensor("norm", [], (0, 5, 4)), "INVALID", "5:4"),
        (Tensor("norm", [], (0, 0, 2**64 - 1)), "INVALID", "does not fit"),
        (Tensor("scalar", [], (0, 0, 0)), "INVALID", "dimension 0"),
        (Tensor("packed", bytearray(2), (1, 1, 3)), "INVALID", "split a byte"),
        (Tensor("packed", good, (1, 2, 4)), "OK", ""),
    ]
    load = tensors.load([item for item, _, _ in cases])
    assert load.statuses == [status for _, status, _ in cases] and good == b"\x43\x87"
    assert all(cause in error for (_, _, cause), error in zip(cases, load.errors, strict=True))


def test_a_file_that_is_replaced_after_the_open_is_refused(fs):
    fs.put({"m.safetensors": safetensors_file([tensor("a", "U8", 9)])})
    tensors = Tensors(fs, "m.safetensors")
    fs.put({"m.safetensors": safetensors_file([tensor("b", "U8", 9)])})
    assert tensors.load([Tensor("a", bytearray(9))]).wait() == "CONFLICT"


@pytest.fixture
def flip(minio, bucket, direct):
    """Stores the shards, and gives a function that flips a bit of the first, under the checksum that it had."""
    put_shards(direct, "")

    def change(content):
        stored = minio.s3.get_object(Bucket=bucket, Key=min(SHARDS))
        file = bytearray(stored["Body"].read())
        file[file.index(content) + len(content) - 1] ^= 1
        minio.s3.put_object(Bucket=bucket, Key=min(SHARDS), Body=bytes(file), Metadata=stored["Metadata"])

    return change


def whole(*names):
    return [Tensor(name, bytearray(len(BYTES[name]))) for name in names]


@pytest.mark.parametrize("content", [BYTES["embed"][:999], b'"embed'], ids=["data", "header"])
def test_a_load_of_all_of_a_damaged_file_fails_and_announces_none_of_it(direct, flip, content):
    flip(content)
    tensors, ready = Tensors(direct), []
    wanted = [Tensor(name, bytearray(info.size)) for name, info in tensors.list().items() if info.size]
    load = tensors.load(wanted, ready.append)
    assert load.statuses == ["CORRUPT", "CORRUPT", "OK", "OK"] and sorted(ready) == [2, 3]
    assert min(SHARDS) in load.errors[0] and "CRC-32C" in load.errors[0]
    Tensors(direct, verify=False).load(wanted).ok()


def test_the_load_that_completes_a_damaged_file_fails_and_so_do_later_ones(direct, flip):
    flip(BYTES["embed"][:999])
    tensors = Tensors(direct)
    tensors.load(whole("embed", "norm", "embed")).ok()
    all_rows = Tensor("conv é\n", bytearray(len(BYTES["conv é\n"])), (0, 0, 6))
    assert tensors.load([all_rows, *whole("scalar")]).statuses == ["CORRUPT", "OK"]
    assert tensors.load(whole("embed")).wait() == "CORRUPT"


def test_of_loads_that_run_together_one_finds_the_damage(proxied, proxy, flip):
    flip(BYTES["embed"][:999])
    tensors = Tensors(proxied)
    proxy.rule = lambda it: it.hold()
    loads = [tensors.load(whole(name)) for name in ("embed", "conv é\n")]
    proxy.await_held(2)
    proxy.release()
    assert sorted(load.wait() for load in loads) == ["CORRUPT", "OK"]


def test_a_sound_file_passes_its_checksum_however_it_is_loaded(fs):
    model = [tensor("big", "U8", 11 * MIB + 5), *MODEL]
    fs.put({"m.safetensors": safetensors_file(model)})
    tensors = Tensors(fs, "m.safetensors", max_gap="1MiB")
    for each in [*reversed(model), *model]:
        assert tensors.read({each.name: None}) == {each.name: each.buffers}
    tensors.read({"embed": (1, 3, 9), "big": (0, 1, 7)})
    assert tensors.read() == {each.name: each.buffers for each in model}


def test_a_header_longer_than_the_first_read(mem):
    many = [tensor(f"layers.{i}.weight", "U8", 3) for i in range(3000)]
    mem.put({"m.safetensors": safetensors_file(many)})
    assert Tensors(mem, "m.safetensors").read() == {each.name: each.buffers for each in many}
    with pytest.raises(FerryError, match="CORRUPT.*max_header_size"):
        Tensors(mem, "m.safetensors", max_header_size="100KiB")


def entry(start, end, shape=None, dtype="U8"):
    return {"dtype": dtype, "shape": [end - start] if shape is None else shape, "data_offsets": [start, end]}


DAMAGED = {
    "too few for a safetensors file": b"1234567",
    "0 bytes": b"",
    "above the limit": struct.pack("<Q", 2**64 - 1) + b"{}",
    "runs past the end of the file": struct.pack("<Q", 99_000_000) + b"{}",
    "Git LFS pointer": b"version https://git-lfs.github.com/spec/v1\n",
    "malformed: EOF": with_header(b'{"a":'),
    "malformed: trailing": with_header(b"{}x"),
    "malformed: invalid type": with_header(b"[" * 100_000),
    "malformed: invalid unicode": with_header(b'{"\xff":1}'),
    "unknown variant `F99`": with_header({"a": entry(0, 1, dtype="F99")}, b"x"),
    "invalid value: integer `-1`": with_header({"a": entry(0, 1, [-1])}, b"x"),
    "appears twice": with_header(b'{"a":%s,"a":%s}' % ((json.dumps(entry(0, 1)).encode(),) * 2), b"x"),
    "holds a NUL": with_header({"a\0b": entry(0, 1)}, b"x"),
    "'b': it overlaps 'a'": with_header({"a": entry(0, 4), "b": entry(2, 6)}, bytes(6)),
    "past the end of the data": with_header({"a": entry(0, 2**60)}, bytes(6)),
    "are reversed": with_header({"a": entry(4, 2, [2])}, bytes(6)),
    "needs 12 bytes": with_header({"a": entry(0, 6, [3], "F32")}, bytes(6)),
    "overflows": with_header({"a": entry(0, 0, [2**40, 2**40])}),
    "more than 64 dimensions": with_header({"a": entry(0, 1, [1] * 65)}, b"x"),
    "not whole bytes": with_header({"a": entry(0, 1, [3], "F4")}, b"x"),
    "2 bytes before it": with_header({"a": entry(2, 6)}, bytes(6)),
    "last 2 bytes": with_header({"a": entry(0, 4)}, bytes(6)),
}


@pytest.mark.parametrize("cause", DAMAGED)
def test_a_damaged_header_is_named(mem, cause):
    mem.put({"m.safetensors": DAMAGED[cause]})
    with pytest.raises(FerryError, match=f"CORRUPT.*/m.safetensors: .*{cause}"):
        Tensors(mem)


@pytest.mark.parametrize(
    ("document", "cause"),
    [
        *((index({"a": file}), "not inside the index's folder") for file in ["../x.safetensors", "/x", "s3://b/x", ""]),
        (index({"none": "m-00001-of-00002.safetensors"}), "'none' is not in"),
        (index({}), "names no tensors"),
        (b'{"weight_map": 3}', "index is malformed"),
    ],
)
def test_a_damaged_index_is_named(mem, document, cause):
    put_shards(mem, "m/")
    mem.put({"m/model.safetensors.index.json": document, "x.safetensors": safetensors_file([tensor("a", "U8", 1)])})
    with pytest.raises(FerryError, match=f"CORRUPT.*index.json: .*{cause}"):
        Tensors(mem, "m")
