"""Hashes and names against recorded values, and what the options refuse."""

import re
from pathlib import Path

import pytest

from support.abi import NULL, FerryError, Request, c_options, check, ffi, lib
from support.kv import Kv
from support.processes import cpp_cases, example, run, run_cpp_case
from support.proxy import Proxy
from support.tokens import Keys, names

TOKENS = [1, 2, 3, 4, 500, 70000, 7, 8, 9]
# From LMCache's own classes, with the hashing code of vLLM 0.19.1 and 0.35.0, for chunks of 4 and PYTHONHASHSEED=0.
VECTORS = {
    "blake3": [
        "6309ed506b8721905753f5c73c070bb21c3aafbd9b474b1e231f41368b71123c",
        "660368f025fb19b8691c4fd94aceb1d307a111376c117b8df58a2ceb58972d73",
    ],
    "sha256_cbor": [
        "bae5db69900b9c9fe229202e9e5a92f8a5418022ef3db7014bdbbc01eb190a92",
        "24bf623494422c6b62698a1fd8f229299a7ec2b4495bdd20c08b8d49ba5b2d90",
    ],
    "sha256_cbor_64": ["29d42bf4f9a3b4b6", "d790965bdc906535"],
    "sha256_cbor_mp": [
        "c9d58ba695280d69b243e1e0df813136ca9196b286fb1a021e0b2e028ef071cb",
        "08584afef298439ea1db8ef9781cf5821a1197f551f4842fa4cb0f7381b59cc3",
    ],
    "builtin": ["44ea817d9387da2c", "-6d343bcbde9c7f49"],
}
BLAKE3, BUILTIN = VECTORS["blake3"], VECTORS["builtin"]
CONNECTOR = {"format": "connector", "hash": "builtin", "dtype": "half"}


def chunk_keys(*arguments, code=0):
    return run(example("chunk_keys"), *arguments, code=code)


@pytest.mark.parametrize("algorithm", VECTORS)
def test_hashes_match_lmcache(algorithm):
    assert names(TOKENS, format="hash", hash=algorithm, chunk_size=4) == VECTORS[algorithm]
    assert chunk_keys("--hash", algorithm, "--chunk-size", 4, *TOKENS).stdout.splitlines() == VECTORS[algorithm]


def test_the_defaults_are_those_of_lmcaches_server():
    assert names(range(512), model="org/m") == [
        "org/m@01000100@0@084547b6c40ed5b05ba8cd0305db5bf74d5617673948d9ed193ab7d6cbc484d4",
        "org/m@01000100@0@e5ffee45c2b9db326814c9692dc594369887ba3b0df5761817820b60f864c8e0",
    ]


def test_the_builtin_hash_starts_from_vllms_root():
    hashes = names(TOKENS, format="hash", hash="builtin", root=5313149338359954478, chunk_size=4)
    assert hashes == ["6cc7d6490d8a0e18", "-4c0b9343f7cd3e96"]


@pytest.mark.parametrize(
    ("options", "second"),
    [
        ({"world_size": 2, "worker_id": 1, "salt": "s", "group": 26}, f"org/m@02010201@1a@{BLAKE3[1]}@s"),
        ({"format": "l2_0.4.7"}, f"org_m@01000100@0@{BLAKE3[1]}"),
        ({"format": "l2_0.4.5", "salt": "s"}, f"org_m@01000100@{BLAKE3[1]}@s"),
        ({"hash": "builtin"}, "org/m@01000100@0@92cbc434216380b7"),
        (CONNECTOR, f"org_m@1@0@{BUILTIN[1]}@half"),
        (CONNECTOR | {"dtype": " torch.Float16 ", "format": "Connector"}, f"org_m@1@0@{BUILTIN[1]}@half"),
        (CONNECTOR | {"layers": 4, "tag": "u=v"}, f"org_m@1@0@{BUILTIN[0]}@half@1@u%v"),
        (CONNECTOR | {"tag": ["user=a/b c+é=", "lora=7"]}, f"org_m@1@0@{BUILTIN[1]}@half@user%a_b c+é=@lora%7"),
    ],
)
def test_names(options, second):
    assert names(TOKENS, model="org/m", chunk_size=4, **options)[1] == second


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"model": []}, "model is required"),
        ({"model": ""}, "model is required"),
        ({"model": [], "modle": "m"}, "unknown keys option 'modle'.*'model'"),
        ({"model": "a@b"}, "model holds '@'"),
        ({"model": "m" * 1000}, "above the limit of 1024"),
        ({"hash": "sha256"}, "hash is 'sha256', but must be one of blake3, sha256_cbor"),
        ({"chunk_size": 0}, "chunk_size is '0'"),
        ({"chunk_size": 1, "max_keys": 8}, "9 keys.*max_keys"),
        ({"world_size": 2, "worker_id": 2}, "worker_id is '2', but must be a whole number below world_size"),
        ({"world_size": 8}, "worker_id is required"),
        (CONNECTOR | {"world_size": 2}, "worker_id is required"),
        ({"salt": "a/b"}, "salt must have"),
        ({"salt": "é" * 129}, "salt must have"),
        ({"seed": "1"}, "seed applies only"),
        ({"root": "1"}, "root applies only"),
        ({"hash": "builtin", "root": "0x10"}, "root is '0x10'"),
        ({"dtype": "half"}, "dtype applies only to format=connector"),
        ({"layers": 2}, "layers applies only"),
        ({"tag": "a=b"}, "tag applies only"),
        ({"format": "hash"}, "model applies only"),
        ({"format": "l2_0.4.5", "group": 1}, "group applies only"),
        ({"format": "connector"}, "dtype is required"),
        (CONNECTOR | {"dtype": "fp16"}, "dtype is 'fp16', but must be one of half"),
        (CONNECTOR | {"salt": "s"}, "salt applies only"),
        ({"require_salt": True}, "salt is missing or empty"),
        ({"require_salt": True, "salt": ""}, "salt is missing or empty"),
        (CONNECTOR | {"require_salt": True}, "require_salt applies only"),
        ({"image": "abc"}, "must be POSITION:DIGEST"),
        ({"image": "3:"}, "must be POSITION:DIGEST"),
        ({"image": "-1:abc"}, "must be POSITION:DIGEST"),
        ({"image": "9:abc"}, "token 9, outside the 9 tokens from 0"),
        ({"image": ["2:a", "2:b"]}, "two images are at token 2"),
        (CONNECTOR | {"tag": "user"}, "tag=name=value"),
    ],
)
def test_options_that_would_give_the_wrong_keys_are_refused(options, cause):
    with pytest.raises(FerryError, match=f"INVALID.*{cause}"):
        Keys(TOKENS, **{"model": "m"} | options)


def test_a_prompt_shorter_than_a_chunk_has_no_keys(runtime):
    for tokens in ([], range(255)):
        keys = Keys(tokens, model="m")
        kv = Kv(runtime, "mem://short")
        lookup = Request(lib.ferry_kv_exists, kv.c, keys.items, keys.count).ok()
        assert (keys.names, keys.tokens(lookup.ok_prefix)) == ([], 0)


def test_null_arguments_are_refused():
    out = ffi.new("ferry_keys **")
    with pytest.raises(FerryError, match="tokens is NULL"):
        check(lib.ferry_keys_new(NULL, 3, c_options({"model": "m"}), out))
    assert out[0] == NULL
    assert (lib.ferry_keys_count(NULL), lib.ferry_keys_items(NULL), lib.ferry_keys_tokens(NULL, 1)) == (0, NULL, 0)
    lib.ferry_keys_release(NULL)


def test_two_calls_give_the_cached_tokens(runtime, store):
    kv = Kv(runtime, store.url, **store.options)
    kv.put({key: b"chunk" for key in names(range(1024), model="org/m")}).ok()

    def cached(tokens, model="org/m"):
        keys = Keys(tokens, model=model)
        return keys.tokens(Request(lib.ferry_kv_exists, kv.c, keys.items, keys.count).ok_prefix)

    assert cached(range(2000)) == 1024
    assert cached(range(1023)) == 768
    assert cached([*range(600), 0, *range(601, 1024)]) == 512
    assert cached(range(1024), model="org_m") == 0


def test_a_chunk_counts_only_with_all_its_workers_and_layers():
    keys = Keys(TOKENS, model="m", chunk_size=4, world_size=2, worker_id="all", layers=2, **CONNECTOR)
    assert keys.names == [f"m@2@{w}@{hash}@half@{layer}" for hash in BUILTIN for w in (0, 1) for layer in (0, 1)]
    assert [keys.tokens(count) for count in (0, 3, 4, 7, 8, 2**64 - 1)] == [0, 0, 4, 4, 8, 8]


def test_the_example_takes_lists_and_prints_names():
    assert chunk_keys("--chunk-size=4", f"{TOKENS}\r\n").stdout.splitlines() == BLAKE3
    assert chunk_keys(1, 2, 3, 4, "--chunk-size", 4, "--model", "a-b").stdout == f"a-b@01000100@0@{BLAKE3[0]}\n"
    assert "do not fill one chunk" in chunk_keys(1).stderr


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["-1"], "'-1' is not a token"),
        (["4294967296"], "is not a token"),
        (["1.5"], "is not a token"),
        (["1", "--hash"], "--hash needs a value"),
        (["--chunksize", "4", "1"], "nearest valid one is 'chunk_size'"),
    ],
)
def test_the_example_refuses_bad_input(arguments, cause):
    done = chunk_keys(*arguments, code=1)
    assert re.search(cause, done.stderr) and done.stdout == ""


@pytest.mark.parametrize("case", cpp_cases(Path(__file__).with_name("keys_test.cpp")))
def test_cpp(case):
    with Proxy(rule=lambda exchange: exchange.stall()) as silent:
        run_cpp_case(case, SILENT=silent.endpoint)
