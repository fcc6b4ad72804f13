"""Each refusal that ferry.h or docs/options.md promises is made. A new function is tested once `Calls` can call it."""

import re

import pytest

from support import checkpoint, cluster, fs, mq
from support.abi import NULL, FerryError, Runtime, c_options, ffi, lib
from support.calls import FUNCTIONS, Calls, http_request, item, paged_cache, struct, tensor
from support.kv import Kv
from support.tokens import Keys

FLAGS = {name: getattr(lib, name) for name in dir(lib) if name.startswith("FERRY_FLAG_")}
COUNTS = {"count", "span_count", "extra_count", "table_len", "key_len", "value_len", "prefix_len"}
# Besides those that every function allows.
MAY_BE_NULL = {
    "duration_parse": "microseconds",
    "set_log": "on_log",
    "runtime_set_credentials": "provide",
    "kv_list": "prefix token",
    "kv_restore": "on_layer",
    "fs_list": "folder token",
    **dict.fromkeys(["fs_download", "fs_upload", "fs_pull_model", "fs_push_model"], "folder"),
    **dict.fromkeys(["fs_model_identity", "tensors_open"], "path"),
    **dict.fromkeys(["checkpoint_begin", "checkpoint_save", "checkpoint_commit", "checkpoint_prune"], "path"),
    "object_cache_invalidate": "key",
    "reader_seek": "position",
    "tensors_find": "index",
    "tensors_load": "on_ready",
    "mq_server_add_handler": "pool",
    "msgpack_read": "count",
    "cluster_serve": "url",
}


@pytest.fixture
def call(tmp_path):
    with Calls(tmp_path) as calls:
        yield calls


def bad_arguments(call, function):
    """Yields an argument's name, a value that it may not have, and words of the error."""
    allowed = f"options submit user destroy len {MAY_BE_NULL.get(function, '')}".split()
    for name, kind in FUNCTIONS[function].parameters.items():
        if kind.endswith(("*", "_fn")) and name not in allowed:
            yield name, NULL, "NULL"
        if kind == "const char *":
            yield name, b"\xff", "not UTF-8"
        if kind == "size_t" and name in COUNTS:
            yield name, 2**62, "above the limit"
        if kind == "const ferry_item *":
            yield from ((name, item(key), why) for key, why in [(b"", "empty"), (b"k" * 1025, "limit of 1024")])
        if name == "options":
            yield name, c_options(call.options(function) | {"nonsense": 1}), "option 'nonsense'"
            yield name, c_options({"include": ["x"] * 4097}), "more than 4096 options"
        if name == "submit":
            named = re.findall(r"FERRY_FLAG_\w+", FUNCTIONS[function].comment)
            yield from ((name, struct("ferry_submit", flags=FLAGS[flag]), flag) for flag in FLAGS.keys() - named)
            yield name, struct("ferry_submit", flags=1 << 31), "0x80000000"
            yield name, struct("ferry_submit", priority=101), "at most 100"
            yield name, struct("ferry_submit", struct_size=0), "struct_size"


@pytest.mark.parametrize("function", FUNCTIONS)
def test_a_bad_argument_is_named_and_the_handle_still_works(call, function):
    for name, value, why in bad_arguments(call, function):
        assert re.match(f"INVALID: .*{why}", result := call(function, **{name: value})), (name, why, result)
    if "buffer" in FUNCTIONS[function].parameters:
        length = ffi.new("size_t *", 2**40)
        assert call(function, capacity=0, len=length).startswith("SIZE_MISMATCH") and length[0] < 2**40
    assert call(function) in ("OK", "PENDING")


@pytest.mark.parametrize("function", MAY_BE_NULL)
def test_a_null_is_taken_where_the_header_allows_it(call, function):
    assert call(function, **dict.fromkeys(MAY_BE_NULL[function].split(), NULL)) == "OK"


@pytest.mark.parametrize("function", [name for name in FUNCTIONS if "submit" in FUNCTIONS[name].parameters])
def test_a_request_takes_the_flags_that_it_names_until_its_handle_is_closed(call, function):
    # That one needs a driver.
    for flag in set(re.findall(r"FERRY_FLAG_\w+", FUNCTIONS[function].comment)) - {"FERRY_FLAG_CUDA_STREAM"}:
        assert call(function, submit=struct("ferry_submit", flags=FLAGS[flag])) == "OK"
    arguments = call.arguments(function)
    call.handle(next(iter(FUNCTIONS[function].parameters.values())).removesuffix(" *")).close()
    assert call(function, **arguments).startswith("CLOSED")


def nested(depth):
    return {"data": b"\x91" * depth + b"\xc0", "len": depth + 1}


def key(length):
    return {"key": b"k" * length, "key_len": length}


def payloads(count):
    return {"payloads": ffi.new("ferry_mq_frame[]", count), "count": count}


# The function, what makes its arguments from a number, the last number that it takes, and the refusal of the next.
LIMITS = [
    ("kv_put", lambda n: {"items": item(b"k" * n)}, 1024, "INVALID"),
    ("kv_ping", lambda n: {"submit": struct("ferry_submit", priority=n)}, 100, "INVALID"),
    ("kv_restore", lambda n: {"cache": paged_cache(dtype=b"d" * n)}, 23, "INVALID"),
    ("kv_await_layer", lambda n: {"layer": n}, 3, "INVALID"),
    ("url_parse", lambda n: {"part": n}, lib.FERRY_URL_USER, "INVALID"),
    ("reader_seek", lambda n: {"whence": n}, lib.FERRY_SEEK_END, "INVALID"),
    ("tensors_info", lambda n: {"index": n}, 0, "INVALID"),
    ("checkpoint_save", lambda n: {"tensors": tensor(dim_count=n)}, 64, "INVALID"),
    ("checkpoint_save", lambda n: {"rank": n}, 0, "INVALID"),
    ("mq_client_call", payloads, 256, "INVALID"),
    ("mq_client_call", lambda n: {"request_type": b"t" * n}, 128, "INVALID"),
    ("mq_server_add_handler", lambda n: {"payload_count": n, "request_type": b"t%d" % n}, 256, "INVALID"),
    ("mq_server_add_pool", lambda n: {"threads": n, "name": b"p%d" % n}, 1024, "INVALID"),
    ("mq_server_add_pool", lambda n: {"kind": n, "name": b"p%d" % n}, lib.FERRY_MQ_POOL_AFFINITY, "INVALID"),
    ("msgpack_read", nested, 128, "CORRUPT"),
    *((f"cluster_{verb}", key, 16384, "INVALID") for verb in ("set", "get", "delete", "expire")),
    ("cluster_worker_open", lambda n: {"port": n}, 65535, "INVALID"),
    ("cluster_worker_open", lambda n: {"role": n}, lib.FERRY_ROLE_GENERATION, "INVALID"),
    ("cluster_router_event", lambda n: {"i": n}, 0, "NOT_FOUND: the batch has no event"),
]


@pytest.mark.parametrize(("function", "arguments", "most", "refusal"), LIMITS)
def test_a_limit_is_where_the_header_says(call, function, arguments, most, refusal):
    assert call(function, **arguments(most)) == "OK"
    assert call(function, **arguments(most + 1)).startswith(refusal)


def test_a_reserved_field_must_be_zero(call):
    for function, changes in {
        "fs_write": {"spans": struct("ferry_span", reserved=1)},
        "request_progress": {"progress": struct("ferry_progress", reserved=1)},
        "kv_offload": {"cache": paged_cache(reserved=1)},
        "msgpack_write": {"tokens": struct("ferry_msgpack_token", reserved=1)},
        "mq_key_write": {"key": struct("ferry_mq_key", reserved=1)},
        "mq_key_read": {"key": struct("ferry_mq_key", reserved=1)},
        "cluster_answer": {"http": http_request(reserved=1)},
    }.items():
        assert re.match("INVALID: .*reserved is 1", call(function, **changes)), function


def test_a_chunk_above_max_fetch_bytes_is_not_copied(runtime):
    source, target = Kv(runtime, "mem://source", max_fetch_bytes=3), Kv(runtime, "mem://target")
    source.put({"fits": b"abc", "large": b"abcd"}).ok()
    assert source.copy("fits", "large", target=target).statuses == ["OK", "SIZE_MISMATCH"]
    assert target.keys() == ["fits"]


def test_an_object_above_1_gib_is_refused_unread(runtime):
    statuses = []
    cache = fs.ObjectCache(
        runtime, lambda _, fetch: statuses.append(lib.ferry_object_fetch_finish(fetch, lib.FERRY_OK, b"", 2**30 + 1))
    )
    assert "above the limit of 1073741824" in cache.get("k").errors[0]
    cache.close()
    assert statuses == [lib.FERRY_INVALID]


def test_a_failed_call_carries_800_bytes_and_only_a_failures_status(runtime):
    results = []

    def handler(reply):
        results.extend(reply.fail(status, "") for status in ("OK", "PENDING", "PARTIAL", "WOULD_DEADLOCK", "FORKED"))
        reply.fail("DENIED", "x" * 801)

    server = mq.Server(runtime).on("t", 0, handler).start()
    client = mq.Client(runtime, server.url)
    request = client.call("t")
    assert (request.wait(), results) == ("DENIED", ["INVALID"] * 5)
    assert "x" * 800 in request.errors[0] and "x" * 801 not in request.errors[0]


def tiers(count):
    return {f"tier.t{number}": f"mem://t{number}" for number in range(count)}


OPENERS = {
    "runtime": lambda _, **options: Runtime(**options),
    "kv": lambda call, **options: Kv(call.handle("ferry_runtime"), "mem://options", **options),
    "cache": lambda call, **options: Kv(call.handle("ferry_runtime"), f"cache://{call.folder}/cache", **options),
    "keys": lambda _, **options: Keys([], model="m", **options),
    "prefix": lambda _, **options: checkpoint.prefix(0, 1, strategy="hex", **options),
    "save": lambda call, **options: (saved := checkpoint.Checkpoint(call.fs)).save(saved.begin(), [], **options),
    "mq": lambda call, **options: mq.Client(call.handle("ferry_runtime"), "inproc://absent", **options),
    "worker": lambda call, **options: cluster.Worker(call.store, "c", host="127.0.0.1", **options),
}


@pytest.mark.parametrize(
    ("opener", "taken", "refused"),
    [
        ("runtime", {"cuda_batch": "32_768"}, {"cuda_batch": 32769}),
        ("runtime", {"max_descriptors": "1e3"}, {"max_descriptors": "1,000"}),
        ("kv", {"part_size": "5MiB"}, {"part_size": 5 * 2**20 - 1}),
        ("kv", {"timeout": "none"}, {"timeout": "0s"}),
        ("kv", {"label": "x" * 128}, {"label": "x" * 129}),
        ("kv", tiers(16), tiers(17)),
        ("cache", {"max_bytes": "16KiB"}, {"max_bytes": 2**14 - 1}),
        ("cache", {"max_bytes": "16KiB"}, {"max_bytes": 2**44 + 2**14}),
        ("cache", {"max_bytes": "16KiB", "ttl": "none"}, {"ttl": "0s", "max_bytes": "16KiB"}),
        ("keys", {"world_size": 2, "worker_id": "1.0"}, {"worker_id": 2, "world_size": 2}),
        ("prefix", {"prefix_count": "1e3"}, {"prefix_count": 0}),
        ("save", {"block_size": "4KiB"}, {"block_size": 2**12 - 1}),
        ("save", {"block_size": "4MiB"}, {"block_size": 2**22 + 1}),
        ("mq", {"spin": "1ms"}, {"spin": "1001us"}),
        ("worker", {"heartbeat_interval": "9999ms"}, {"heartbeat_interval": "10s"}),
    ],
)
def test_an_options_limit_is_where_its_page_says(call, opener, taken, refused):
    OPENERS[opener](call, **taken)
    with pytest.raises(FerryError, match=f"INVALID: .*{next(iter(refused)).split('.')[0]}"):
        OPENERS[opener](call, **refused)
