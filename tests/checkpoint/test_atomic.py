"""Saving, committing, loading and pruning checkpoints."""

import itertools
import json
import random
import re

import pytest

from support.abi import FerryError
from support.checkpoint import Checkpoint, Info, Tensor, share, sliced
from support.fs import Fs
from support.kv import KIB, MIB, noise
from support.proxy import Reply

MANIFEST = "ferry-checkpoint.json"


def whole(name, data):
    return Tensor(name, data, None, "U8", (len(data),))


def saved(checkpoint, data=b"data", **options):
    """A generation that is ready for its commit."""
    generation = checkpoint.begin()
    checkpoint.save(generation, [whole("w", data)], **options).ok()
    return generation


def committed(checkpoint, data=b"data", **options):
    generation = saved(checkpoint, data, **options)
    checkpoint.commit(generation).ok()
    return generation


def pruned(checkpoint, **options):
    return {entry.name.decode() for entry in checkpoint.prune(**options).ok().entries}


def test_any_number_of_ranks_loads_what_three_saved(fs):
    checkpoint, shape = Checkpoint(fs, "run 1"), (13, 50, 70)
    data = {f"cut{dim}": noise(13 * 50 * 70 * 2, dim) for dim in range(3)}
    generation = checkpoint.begin()
    for rank in range(3):
        parts = [share(shape, dim, rank, 3) for dim in range(3)]
        own = [Tensor(f"cut{p[0]}", sliced(data[f"cut{p[0]}"], shape, p), p, "BF16", shape) for p in parts]
        own.append(whole(f"only{rank}", bytes([rank])))
        checkpoint.save(generation, own, rank, 3, strategy="binary", block_size="4KiB", max_shard_size="64KiB").ok()
    with pytest.raises(FerryError, match="NOT_FOUND"):
        checkpoint.open()
    checkpoint.commit(generation, step=7, note="a=b é").ok()

    tensors = checkpoint.open()
    assert tensors.list()["cut1"] == Info("BF16", shape, len(data["cut1"]))
    assert [tensors.metadata(name) for name in ("step", "note", "ferry.generation")] == ["7", "a=b é", generation]
    assert tensors.read() == data | {f"only{rank}": bytes([rank]) for rank in range(3)}
    for dim, (rank, world_size) in itertools.product(range(3), [(0, 2), (1, 2), (2, 5), (0, 16)]):
        part = share(shape, dim, rank, world_size)
        assert tensors.read(dict.fromkeys(data, part)) == {name: sliced(data[name], shape, part) for name in data}
    shard = re.compile(rf"run 1/{generation}/0100000000/__2_[01]\.[0-9a-f]{{16}}\.safetensors")
    assert sum(bool(shard.fullmatch(name)) for name in fs.names()) == 2


def test_a_large_shard_from_many_spans_and_a_rank_with_nothing(fs):
    checkpoint, data = Checkpoint(fs), noise(11 * MIB + 1)
    generation, spans = checkpoint.begin(), [data[:5], data[5 : 6 * MIB], data[6 * MIB :]]
    save = checkpoint.save(generation, [Tensor("w", spans, None, "U8", (len(data),))], 0, 2, block_size="3MiB").ok()
    assert save.sizes == [save.progress().bytes_done] == [len(data)]
    checkpoint.save(generation, [], 1, 2).ok()
    checkpoint.commit(generation).ok()
    assert checkpoint.open().read() == {"w": data}


def test_of_racing_commits_one_wins_and_the_others_are_told(fs):
    checkpoint = Checkpoint(fs)
    for _ in range(3):
        generations = [saved(checkpoint, bytes([i])) for i in range(3)]
        commits = [checkpoint.commit(generation) for generation in generations]
        outcomes = [commit.wait() for commit in commits]
        assert sorted(outcomes) == ["CONFLICT", "CONFLICT", "OK"]
        winner = outcomes.index("OK")
        assert checkpoint.open().read() == {"w": bytes([winner])}
        assert generations[winner] in commits[winner - 1].errors[0]


@pytest.mark.parametrize("is_first", [True, False])
def test_the_write_itself_is_conditional(proxied, proxy, direct, is_first):
    if not is_first:
        committed(Checkpoint(direct))
    proxy.rule = lambda it: it.step == "PUT" and MANIFEST in it.path and it.hold()
    slow = Checkpoint(proxied).commit(saved(Checkpoint(direct), b"slow"))
    proxy.await_held()
    committed(Checkpoint(direct), b"quick")
    proxy.release()
    assert slow.wait() == "CONFLICT" and Checkpoint(direct).open().read() == {"w": b"quick"}


def test_a_store_that_ignores_conditions_is_refused_before_any_shard(proxied, proxy):
    def rule(it):
        if it.step == "PUT":
            _ = it.body
            it.send(Reply(200, {"etag": '"1"'}, b""))

    proxy.rule, checkpoint = rule, Checkpoint(proxied)
    save = checkpoint.save(checkpoint.begin(), [whole("w", b"data")])
    assert save.wait() == "UNSUPPORTED" and "which this store ignores" in save.errors[0]
    assert not any(".safetensors" in seen.path for seen in proxy.seen)


@pytest.mark.parametrize("then", ["nothing", "retries fail", "another commit"])
def test_a_commit_whose_reply_is_lost_knows_that_it_won(proxied, proxy, direct, then):
    def rule(it):
        if it.step == "PUT" and MANIFEST in it.path and (not lost or then == "retries fail"):
            lost.append(it.fetch())
            if then == "another commit":
                committed(Checkpoint(direct), b"later")
            it.reset()

    committed(Checkpoint(direct))
    generation, lost, proxy.rule = saved(Checkpoint(direct), b"ours"), [], rule
    Checkpoint(proxied).commit(generation).ok()
    assert lost and Checkpoint(direct).open(generation=generation).read() == {"w": b"ours"}


@pytest.mark.parametrize("step", ["complete", "PUT"])
def test_a_save_survives_a_lost_reply(proxied, proxy, direct, step):
    proxy.rule = lambda it: it.step == step and it.number == 0 and it.fetch() and it.reset()
    committed(Checkpoint(proxied), noise(10 * MIB))
    assert Checkpoint(direct).open().read() == {"w": noise(10 * MIB)}


def test_a_repeated_commit_or_save_changes_nothing(mem):
    checkpoint = Checkpoint(mem)
    generation = committed(checkpoint, b"first")
    checkpoint.commit(generation).ok()
    assert checkpoint.commit(generation, step=2).wait() == "CONFLICT"
    again = checkpoint.save(generation, [whole("w", b"other")])
    assert again.wait() == "CONFLICT" and "saved this generation already" in again.errors[0]
    assert checkpoint.open().read() == {"w": b"first"}


def part(start, stop, dim=0, dtype="U8"):
    return Tensor("w", bytes((stop - start) * 4), (dim, start, stop), dtype, (4, 4))


@pytest.mark.parametrize(
    ("second", "world_size", "status", "cause"),
    [
        (None, 2, "NOT_FOUND", "rank 1 has not finished"),
        (part(2, 4), 3, "INVALID", "rank 1 with 3"),
        (part(3, 4), 2, "INVALID", "lacks positions 2:3"),
        (part(2, 3), 2, "INVALID", "lacks positions 3:4"),
        (part(1, 4), 2, "INVALID", "overlap"),
        (part(2, 4, dim=1), 2, "INVALID", "one dimension"),
        (part(2, 4, dtype="I8"), 2, "INVALID", "one dtype or shape"),
        (Tensor("w", bytes(16), None, "U8", (4, 4)), 2, "INVALID", "is in both"),
    ],
)
def test_a_save_that_does_not_add_up_is_not_published(mem, second, world_size, status, cause):
    checkpoint = Checkpoint(mem)
    committed(checkpoint, b"old")
    generation = checkpoint.begin()
    checkpoint.save(generation, [part(0, 2)], 0, 2).ok()
    if second:
        checkpoint.save(generation, [second], 1, world_size).ok()
    commit = checkpoint.commit(generation)
    assert commit.wait() == status and cause in commit.errors[0]
    assert checkpoint.open().read() == {"w": b"old"}


@pytest.mark.parametrize(
    ("tensors", "arguments", "cause"),
    [
        ([whole("w", b"a")] * 2, {}, "INVALID.*given twice"),
        ([whole("__metadata__", b"a")], {}, "INVALID.*reserves"),
        ([Tensor("w", b"a", None, "float32", (1,))], {}, "INVALID.*tensors.0.*float32.*BF16"),
        ([Tensor("w", b"a", None, None, (1,))], {}, "INVALID.*dtype is NULL"),
        ([Tensor("w", b"a", None, "F32", (1,))], {}, "SIZE_MISMATCH.*'w'.*4 bytes"),
        ([Tensor("w", b"a", None, "U8", (2**40, 2**40))], {}, "INVALID.*overflows"),
        ([Tensor("w", b"a", None, "U8", (1,) * 65)], {}, "INVALID.*64 dimensions"),
        ([part(3, 5)], {}, "INVALID.*3:5"),
        ([], {"rank": 2, "world_size": 2}, "INVALID.*rank is 2"),
        ([], {"world_size": 0}, "INVALID.*world_size is 0"),
        ([], {"strategy": "round_robin", "prefix": "../up"}, "INVALID.*prefix"),
        ([], {"generation": "../gen-00000001-0000000000000000"}, "INVALID.*not a generation"),
    ],
)
def test_a_bad_save_is_refused_at_once(mem, tensors, arguments, cause):
    with pytest.raises(FerryError, match=cause):
        Checkpoint(mem).save(tensors=tensors, **{"generation": Checkpoint(mem).begin()} | arguments)
    assert mem.names() == []


def test_a_rank_beyond_rank_0s_world_size_is_not_dropped(mem):
    checkpoint = Checkpoint(mem)
    generation = saved(checkpoint)
    checkpoint.save(generation, [whole("other", b"a")], 1, 2).ok()
    commit = checkpoint.commit(generation)
    assert commit.wait() == "INVALID" and "rank 1 has saved too" in commit.errors[0]


def test_a_prefix_that_starts_with_a_slash_stays_in_the_checkpoint(mem):
    generation = committed(Checkpoint(mem, "run"), strategy="round_robin", prefix="/abs")
    assert len(mem.names(f"run/{generation}/abs")) == 1


def shard_of(fs):
    (name,) = (name for name in fs.names() if name.endswith(".safetensors"))
    return name


def flip(fs, name, at):
    data = bytearray(fs.get(name))
    data[at] ^= 1
    fs.put({name: data})


def test_a_flipped_bit_fails_just_the_slices_that_share_its_block(runtime, fs):
    checkpoint, data = Checkpoint(fs), noise(100 * KIB)
    committed(checkpoint, data, block_size="4KiB")
    flip(fs, shard_of(fs), -50 * KIB)
    parts = [
        None,
        (0, 50 * KIB, 50 * KIB + 1),
        (0, 50 * KIB + 1, 50 * KIB + 9),
        (0, 0, 40 * KIB),
        (0, 60 * KIB, len(data)),
    ]
    wanted = [Tensor("w", bytearray(len(sliced(data, (len(data),), part))), part) for part in parts]
    ready = []
    load = checkpoint.open().load(wanted, ready.append)
    assert load.statuses == ["CORRUPT"] * 3 + ["OK"] * 2 and sorted(ready) == [3, 4]
    assert "49152 to 53248 fail their checksum" in load.errors[0] and shard_of(fs) in load.errors[0]
    assert runtime.metric("ferry_checkpoint_damaged_blocks_total") == 1
    assert checkpoint.open(verify=False).read()["w"] != data


def test_every_byte_of_a_shard_is_covered(mem):
    checkpoint = Checkpoint(mem)
    committed(checkpoint, noise(9000), block_size="4KiB")
    name = shard_of(mem)
    sound = mem.get(name)
    for at in [0, 7, 8, len(sound) - 1, *range(9, 130, 5), *random.Random(4).sample(range(len(sound)), 20)]:
        flip(mem, name, at)
        try:
            assert checkpoint.open().load([Tensor("w", bytearray(9000))]).wait() == "CORRUPT"
        except FerryError as error:
            assert error.status == "CORRUPT"
        mem.put({name: sound})
    mem.put({name: sound[:-1]})
    with pytest.raises(FerryError, match=f"CORRUPT.*{len(sound)} were saved"):
        checkpoint.open()


def test_a_row_slice_fetches_only_its_blocks(proxied, proxy, direct):
    committed(Checkpoint(direct), noise(MIB), block_size="64KiB")
    tensors = Checkpoint(proxied).open()
    proxy.seen.clear()
    assert tensors.read({"w": (0, 100 * KIB, 130 * KIB)}) == {"w": noise(MIB)[100 * KIB : 130 * KIB]}
    assert [seen.headers["Range"] for seen in proxy.seen] == [f"bytes={64 * KIB}-{192 * KIB - 1}"]


@pytest.mark.parametrize(
    ("top", "shard", "cause"),
    [
        ({"version": 2, "shards": 5}, {}, "UNSUPPORTED.*version 2"),
        ({"format": "other"}, {}, "CORRUPT.*its format is 'other'"),
        ({"generation": "../x"}, {}, "CORRUPT.*not a generation"),
        ({}, {"path": "../../x"}, "CORRUPT.*not inside its generation"),
        ({}, {"block_size": 0}, "CORRUPT.*block size"),
        ({}, {"block_crc32c": ""}, "CORRUPT.*malformed checksums"),
        ({}, {"header_crc32c": "+1234567"}, "CORRUPT.*malformed checksums"),
        ({}, {"size": 2**64 - 1}, "CORRUPT.*malformed checksums"),
    ],
)
def test_a_damaged_manifest_is_named(mem, top, shard, cause):
    committed(Checkpoint(mem))
    manifest = json.loads(mem.get(MANIFEST))
    manifest["shards"][0] |= shard
    mem.put({MANIFEST: json.dumps(manifest | {"added later": 1} | top).encode()})
    with pytest.raises(FerryError, match=cause):
        Checkpoint(mem).open()


def test_prune_keeps_the_newest_and_any_save_that_can_still_win(fs):
    checkpoint = Checkpoint(fs, "run")
    assert checkpoint.prune().wait() == "NOT_FOUND"
    with pytest.raises(FerryError, match="INVALID.*keep is for a checkpoint"):
        checkpoint.prune(keep=1, snapshots_unused_for="1d")
    old = [committed(checkpoint, bytes([i]), strategy="hex") for i in range(2)]
    loser, current = saved(checkpoint), committed(checkpoint, b"current")
    under_way = saved(checkpoint, b"next")
    committed(Checkpoint(fs, "run/nested"), b"nested")
    fs.put({"run/gen-notes/a": b"mine"})

    assert pruned(checkpoint) == {old[0], loser}
    assert checkpoint.open(generation=old[1]).read() == {"w": b"\1"}
    for generation in (old[0], loser, under_way):
        with pytest.raises(FerryError, match="NOT_FOUND.*never committed, or has been pruned"):
            checkpoint.open(generation=generation)
    assert pruned(checkpoint, keep=1) == {old[1]}
    assert {name.split("/")[0] for name in fs.names("run")} == {MANIFEST, current, under_way, "nested", "gen-notes"}
    assert checkpoint.commit(loser).wait() == "CONFLICT"
    checkpoint.commit(under_way).ok()
    assert checkpoint.open().read() == {"w": b"next"}
    assert Checkpoint(fs, "run/nested").open().read() == {"w": b"nested"}


def test_a_slow_prune_spares_what_is_committed_meanwhile(proxied, proxy, direct):
    first = committed(Checkpoint(direct))
    committed(Checkpoint(direct))
    proxy.rule = lambda it: "list-type" in it.path and it.hold()
    prune = Checkpoint(proxied).prune(keep=1)
    proxy.await_held()
    committed(Checkpoint(direct), b"newest")
    proxy.release()
    assert [entry.name.decode() for entry in prune.ok().entries] == [first]
    assert Checkpoint(direct).open().read() == {"w": b"newest"}


def test_a_reader_that_a_prune_overtakes_moves_on_or_is_told(proxied, proxy, direct):
    def replace(data):
        committed(Checkpoint(direct), data)
        Checkpoint(direct).prune(keep=1).ok()

    first = committed(Checkpoint(direct), b"1")
    proxy.rule = lambda it: first in it.path and replace(b"2")
    tensors = Checkpoint(proxied).open()
    assert tensors.read() == {"w": b"2"}
    replace(b"3")
    assert tensors.load([Tensor("w", bytearray(1))]).wait() == "NOT_FOUND"


def test_a_role_that_may_not_list_can_replace_a_checkpoint(proxied, proxy, direct):
    committed(Checkpoint(direct), b"old")
    proxy.rule = lambda it: it.step in ("GET", "HEAD") and it.fetch().status == 404 and it.fail(403, "AccessDenied")
    generation = committed(Checkpoint(proxied), b"new")
    assert generation.encode() in direct.get(MANIFEST)


def test_a_denial_is_never_taken_for_an_absence_or_a_success(runtime, proxied, proxied_store, proxy, direct):
    proxy.rule = lambda it: it.step == "GET" and it.fail(403, "AccessDenied")
    with pytest.raises(AssertionError, match="DENIED"):
        Checkpoint(proxied).begin()
    lenient = Fs(runtime, proxied_store.url, **proxied_store.options, forbidden_is_missing=True)
    assert Checkpoint(lenient).begin().startswith("gen-00000001-")

    committed(Checkpoint(direct))
    committed(Checkpoint(direct))
    proxy.rule = lambda it: it.step == "DELETE" and it.fail(403, "AccessDenied")
    assert Checkpoint(proxied).prune(keep=1).wait() == "DENIED"
