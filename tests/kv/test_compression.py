"""Compressed chunks in every store, on their way between stores, and in the hands of the command."""

import os
import shutil
import threading

import pytest

from support import cache, cuda, stores
from support.abi import FerryError, Runtime, lib
from support.cli import ferry, flags, rows
from support.compression import decode, real_kv
from support.kv import KIB, MIB, Kv, noise
from support.paged import KEYS, TABLE, ForwardPass, PagedCache, offload
from support.processes import eventually

CHUNK = real_kv(1536 * KIB)
CHECKSUM = "user.ferry-crc"


def ratio(runtime, tier="store"):
    original, stored = (
        runtime.metric("ferry_kv_compression_bytes_total", tier=tier, form=form) for form in ("original", "stored")
    )
    return original / stored if stored else None


def fetched(kv, key):
    return kv.fetch(key).ok().entries[0].data


def paged(on_device=False, seed=None):
    """Its slices have 4 KiB, and its values are real if it has a seed."""
    own = PagedCache(on_device=on_device, head_bytes=256)
    if seed is not None and on_device:
        own.device.write(real_kv(own.size, seed=seed))
    elif seed is not None:
        own.host[:] = real_kv(own.size, seed=seed)
    return own


def test_every_store_gives_every_bit_back_with_no_option(runtime, kv_store):
    options = kv_store.options | ({"part_size": "5MiB"} if kv_store.kind in stores.kinds() else {})
    every_value = b"".join(value.to_bytes(2, "little") for value in range(1 << 16))
    chunks = {"parts": real_kv(15 * MIB + 77), "nans": CHUNK + every_value, "small": real_kv(3001), "noise": noise(MIB)}
    sizes = [*map(len, chunks.values()), 0]
    with Kv(runtime, kv_store.url, **options, compress="true") as kv:
        assert kv.put(chunks | {"empty": b""}).ok().sizes == sizes
    assert ratio(runtime) > 1.38
    kv, buffers = Kv(runtime, kv_store.url, **options), {key: bytearray(len(chunk)) for key, chunk in chunks.items()}
    assert kv.exists(*chunks, "empty").ok().sizes == sizes
    kv.get({key: [memoryview(own)[:999], memoryview(own)[999:]] for key, own in buffers.items()}).ok()
    assert buffers == chunks and runtime.metric("ferry_kv_reads_total", checksum="verified") == len(chunks)
    assert fetched(kv, "nans") == chunks["nans"]
    short = kv.get({"small": bytearray(2999)}, flags=lib.FERRY_FLAG_ALLOW_SHORT)
    assert (short.wait(), short.sizes) == ("SIZE_MISMATCH", [3001])


@pytest.mark.parametrize(("dtype", "least"), [("bf16", 1.40), ("fp16", 1.10), ("e4m3", 1.10), ("e5m2", 1.10)])
def test_real_kv_shrinks_with_no_dtype_and_is_stored_as_documented(runtime, tmp_path, dtype, least):
    chunk = real_kv(384 * KIB + 700, dtype)
    Kv(runtime, f"file://{tmp_path}", compress="true").put({"kv": chunk, "noise": noise(MIB)}).ok()
    stored = (tmp_path / "kv").read_bytes()
    assert len(chunk) / len(stored) >= least and len(stored) % 2 == 1 and decode(stored) == chunk
    assert (tmp_path / "noise").read_bytes() == noise(MIB)


def test_the_record_has_the_checksum_of_the_original_and_it_is_checked(runtime, tmp_path):
    Kv(runtime, f"file://{tmp_path}").put({"raw": CHUNK}).ok()
    (kv := Kv(runtime, f"file://{tmp_path}", compress="true", size_cache_entries=0)).put({"kv": CHUNK}).ok()
    crc, text = os.getxattr(tmp_path / "raw", CHECKSUM)[-8:], os.getxattr(tmp_path / "kv", CHECKSUM)
    assert text[17:] == b",codec=1,size=%d,crc=%s" % (len(CHUNK), crc)
    for old, new, status, cause in [
        (crc, b"00000000", "CORRUPT", "00000000 was stored"),
        (b"size=", b"size=99", "CORRUPT", "not the compressed chunk"),
        (b"codec=1", b"codec=2", "NOT_FOUND", "this version of Ferry"),
        (b"1:crc32c", b"2:crc32c", "NOT_FOUND", "this version of Ferry"),
    ]:
        os.setxattr(tmp_path / "kv", CHECKSUM, text.replace(old, new))
        request = kv.fetch("kv")
        assert request.wait() == status and cause in request.errors[0]


def test_a_copy_that_lost_its_metadata_is_not_taken_for_a_raw_chunk(runtime, tmp_path):
    (kv := Kv(runtime, f"file://{tmp_path}", compress="true")).put({"kv": CHUNK}).ok()
    shutil.copyfile(tmp_path / "kv", tmp_path / "copy")
    (tmp_path / "bare").write_bytes(noise(999))
    request = kv.fetch("copy", "bare")
    assert request.statuses == ["CORRUPT", "OK"] and "it is compressed" in request.errors[0]


@pytest.mark.parametrize(
    ("kind", "as_last", "as_tier"),
    [("ram_cache", 0, 0), ("mem", 0, 0), ("disk_cache", 1, 1), ("file", 0, 1), ("valkey", 0, 1), ("s3", 0, 1)],
)
def test_the_defaults(request, runtime, kind, as_last, as_tier):
    store = request.getfixturevalue(f"{kind}_store")
    in_tier = {f"tier.t.{name}": value for name, value in store.options.items()} | {"tier.t": store.url}
    Kv(runtime, store.url, **store.options).put({"kv": CHUNK}).ok()
    assert bool(ratio(runtime)) == as_last
    Kv(runtime, "mem://last", **in_tier, **{"tier.t.compress": "false"}).put({"kv": CHUNK}).ok()
    assert not ratio(runtime, "t")
    Kv(runtime, "mem://last", **in_tier).put({"kv": CHUNK}).ok()
    assert bool(ratio(runtime, "t")) == as_tier
    with pytest.raises(FerryError, match="compress is 'zstd', but must be true, false or auto"):
        Kv(runtime, store.url, **store.options, compress="zstd")


@pytest.mark.parametrize("kind", ["ram_cache", "disk_cache"])
def test_a_cache_holds_that_many_more(request, runtime, kind):
    url = request.getfixturevalue(f"{kind}_store").url
    kv = Kv(runtime, url, max_bytes=50 * len(CHUNK), compress="true")
    for number in range(80):
        kv.put({f"{number}": CHUNK}).ok()
    assert len(kv.keys()) >= 70 and {entry.size for entry in kv.list().ok().entries} == {len(CHUNK)}
    [compression] = [row for row in rows("du", url) if row["type"] == "compression"]
    assert 1.40 <= compression["ratio"] < 1.43


@pytest.mark.parametrize("on_device", [False, True])
@pytest.mark.parametrize("kind", ["ram_cache", "disk_cache", "valkey", "s3"])
def test_a_prompt_is_offloaded_and_restored(request, runtime, kind, on_device):
    store, source, violations = request.getfixturevalue(f"{kind}_store"), paged(on_device, 1), cuda.count("violations")
    kv = Kv(runtime, store.url, **store.options, compress="true")
    sizes = offload(kv, source).ok().sizes
    assert ratio(runtime) > 1.38 and offload(kv, source).ok().sizes == [0] * 3
    assert runtime.metric("ferry_cuda_bytes_total", direction="to_host") == on_device * (sum(sizes) + 3 * 4096)
    assert [kv.read(key, sizes[0]) for key in KEYS] == source.chunks(TABLE)
    assert ForwardPass(kv, paged(on_device)).finish(source) == [3] * 4
    assert cuda.count("violations") == violations


def test_device_chunks_share_the_smallest_pinned_pool_in_one_pipeline(valkey_store):
    chunks = {f"{number}": real_kv(96 * KIB) if number % 3 == 2 else noise(96 * KIB, number) for number in range(9)}
    memory = {key: cuda.DeviceMemory(chunk) for key, chunk in chunks.items()}
    with Runtime(pinned_pool="256KiB", host_copy_budget=0) as runtime:
        kv = Kv(runtime, valkey_store.url, **valkey_store.options, compress="true", timeout="20s")
        kv.put({key: own.span() for key, own in memory.items()}).ok()
        assert {key: fetched(kv, key) for key in chunks} == chunks and ratio(runtime) > 1.1


def test_layers_are_announced_while_the_rest_arrives(runtime, proxied_store, proxy):
    def pause_in_the_third_v(exchange):
        reply = exchange.fetch()
        exchange.send(reply, upto=(cut := len(reply.body) * 13 // 16))
        exchange.hold()
        exchange.wfile.write(reply.body[cut:])

    kv, source = Kv(runtime, proxied_store.url, **proxied_store.options, compress="true"), paged(seed=1)
    offload(kv, source).ok()
    proxy.rule = lambda exchange: exchange.path.endswith(KEYS[1]) and pause_in_the_third_v(exchange)
    forward = ForwardPass(kv, paged())
    forward.await_layers(2)
    assert (forward.request.wait(0), forward.good) == ("PENDING", [3, 3])
    proxy.release()
    assert forward.finish(source) == [3] * 4


def test_a_ram_cache_announces_the_layers_before_a_damaged_one(runtime, ram_cache_store):
    kv, source = Kv(runtime, ram_cache_store.url, max_bytes="1MiB", compress="true"), paged(seed=1)
    offload(kv, source, KEYS[:1], TABLE[:2]).ok()
    arena = cache.file_of(ram_cache_store.url)
    # Among the mantissas of the last layer's V.
    cache.overwrite(arena, arena.read_bytes().index(b"FERRYKZ1") + 22_000, b"damage")
    forward = ForwardPass(kv, paged(), KEYS[:1], TABLE[:2])
    assert (forward.finish(source, TABLE[:2]), forward.request.wait()) == ([1, 1, 1, 0], "CORRUPT")


@pytest.fixture
def tiers(ram_folder, tmp_path, valkey_store):
    caches = {"tier.ram": f"cache://{ram_folder}", "tier.disk": f"cache://{tmp_path}/cache"}
    return caches | {"tier.ram.max_bytes": "64MiB", "tier.disk.max_bytes": "64MiB", "tier.pool": valkey_store.url}


@pytest.mark.parametrize("compress", ["false", "true"])
@pytest.mark.parametrize("verify", ["true", "false"])
def test_a_get_fills_each_tier_in_its_own_form(runtime, s3_store, tiers, compress, verify):
    options, chunk = s3_store.options | {"part_size": "5MiB", "verify": verify}, real_kv(15 * MIB)
    Kv(runtime, s3_store.url, **options, compress=compress).put({"kv": chunk}).ok()
    kv = Kv(runtime, s3_store.url, **options | tiers)
    assert kv.read("kv", len(chunk)) == chunk
    eventually(lambda: runtime.metric("ferry_kv_tier_items_total", operation="fill", result="ok") == 3)
    assert ratio(runtime, "disk") > 1.4 and ratio(runtime, "pool") > 1.4
    Kv(runtime, s3_store.url, **options).delete("kv").ok()
    for name in "ram", "disk", "pool":
        alone = {option: value for option, value in tiers.items() if name in option}
        assert Kv(runtime, s3_store.url, **options | alone).read("kv", len(chunk)) == chunk


def test_a_chunk_moves_between_compressed_stores_without_being_decoded(runtime, tmp_path):
    """Its record has a wrong checksum of the original, which only a decoder would notice."""
    Kv(runtime, first := f"file://{tmp_path}/first", compress="true").put({"m@1@0@ff@half": CHUNK}).ok()
    [path] = (tmp_path / "first").iterdir()
    os.setxattr(path, CHECKSUM, text := os.getxattr(path, CHECKSUM)[:-8] + b"00000000")
    ferry("cp", "-r", first, disk := f"cache://{tmp_path}/cache", "-O", "max_bytes=8MiB")
    ferry("cp", "-r", disk, f"file://{tmp_path}/last", "-O", "compress=true")
    copy = tmp_path / "last" / path.name
    assert (copy.read_bytes(), os.getxattr(copy, CHECKSUM)) == (path.read_bytes(), text)
    assert "00000000 was stored" in ferry("cp", "-r", disk, f"file://{tmp_path}/raw", code=1).stderr

    tiered = Kv(runtime, first, **{"tier.disk": f"cache://{tmp_path}/tier", "tier.disk.max_bytes": "8MiB"})
    tiered.exists(path.name, flags=lib.FERRY_FLAG_PREFETCH).ok()
    eventually(lambda: ratio(runtime, "disk"))
    assert tiered.fetch(path.name).wait() == "CORRUPT"


@pytest.mark.parametrize("front", ["ram", "disk", "pool"])
@pytest.mark.parametrize("compress", ["false", "true"])
def test_write_behind_uploads_what_the_last_store_wants(runtime, minio, bucket, tiers, front, compress):
    tier, chunk = {option: value for option, value in tiers.items() if front in option}, real_kv(15 * MIB)
    kv = Kv(runtime, f"s3://{bucket}", **minio.options | tier, part_size="5MiB", write="behind", compress=compress)
    kv.put({"kv": chunk}).ok()
    kv.flush().ok()
    stored = minio.s3.get_object(Bucket=bucket, Key="kv")["Body"].read()
    assert (decode(stored) if compress == "true" else stored) == chunk
    assert Kv(runtime, f"s3://{bucket}", **minio.options, require_checksum="true").read("kv", len(chunk)) == chunk


@pytest.mark.parametrize("kind", ["ram_cache", "disk_cache"])
@pytest.mark.parametrize("place", [0, 30, 127, 130, 400, 900_000, "size"])
def test_a_damaged_chunk_in_a_cache_is_refused_once_and_removed(request, runtime, kind, place):
    url = request.getfixturevalue(f"{kind}_store").url
    (kv := Kv(runtime, url, max_bytes="4MiB", compress="true")).put({"kv": CHUNK}).ok()
    path, mark, offset = (
        (cache.index_of(url), b"size=", 6) if place == "size" else (cache.file_of(url), b"FERRYKZ", place)
    )
    offset += (content := path.read_bytes()).index(mark)
    cache.overwrite(path, offset, bytes([content[offset] ^ 1]))
    assert [kv.fetch("kv").wait() for _ in range(2)] == ["CORRUPT", "NOT_FOUND"]


@pytest.mark.parametrize("place", [0, 30, 130, 900_000])
def test_valkey_tells_damage_from_another_programs_chunk(runtime, valkey, place):
    (kv := Kv(runtime, valkey.url, compress="true")).put({"damaged": CHUNK, "replaced": CHUNK}).ok()
    valkey.call("SETRANGE", "damaged", place, b"damage")
    valkey.call("SET", "replaced", noise(len(CHUNK)))
    assert [kv.fetch("damaged").wait() for _ in range(2)] == ["CORRUPT", "NOT_FOUND"]
    assert kv.exists("replaced").ok().sizes == [len(CHUNK)] and fetched(kv, "replaced") == noise(len(CHUNK))


def test_a_chunk_that_is_replaced_under_its_decoder_is_never_called_damaged(runtime, ram_cache_store):
    kv, done = Kv(runtime, ram_cache_store.url, max_bytes="3MiB", compress="true"), threading.Event()
    chunks = [CHUNK, real_kv(len(CHUNK), "e5m2")]

    def replace():
        while not done.is_set():
            for chunk in chunks:
                kv.put({"kv": chunk}).ok()

    kv.put({"kv": CHUNK}).ok()
    (writer := threading.Thread(target=replace)).start()
    try:
        for _ in range(200):
            status = kv.get({"kv": (buffer := bytearray(len(CHUNK)))}).wait()
            assert status == "CONFLICT" or (status == "OK" and buffer in chunks)
    finally:
        done.set()
        writer.join()


@pytest.mark.parametrize("kind", ["s3", "valkey", "disk_cache"])
def test_the_command_shows_the_ratio_and_verifies(request, runtime, kind):
    store = request.getfixturevalue(f"{kind}_store")
    options = store.options | {"compress": "true"}
    Kv(runtime, store.url, **options).put({f"{number}": CHUNK for number in range(3)}).ok()
    [usage] = [row for row in rows("du", store.url, options=store.options) if row["type"] == "compression"]
    assert 1.40 < usage["ratio"] < 1.44 and abs(usage["original_bytes"] - 3 * len(CHUNK)) < 2
    assert rows("verify", store.url, options=store.options)[-1]["sound"] == 3
    assert (
        "Compression in the store: 1.4" in ferry("bench", store.url, "--size=1MiB", "--count=4", *flags(options)).stdout
    )
