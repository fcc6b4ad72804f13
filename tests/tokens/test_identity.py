"""Adapters, images and salts in keys, and keys that grow with a conversation."""

import random

import pytest

from support.abi import NULL, FerryError, check, ffi, lib
from support.tokens import Keys, names

HASHES = ["blake3", "sha256_cbor", "sha256_cbor_64", "sha256_cbor_mp", "builtin"]


@pytest.fixture(params=HASHES)
def keys_of(request):
    """The names of four chunks of four tokens."""
    return lambda **options: names(range(17), model="m", chunk_size=4, hash=request.param, **options)


def test_an_adapter_changes_every_key_and_an_empty_one_is_the_base_model(keys_of):
    assert len({*keys_of(), *keys_of(adapter="sql"), *keys_of(adapter="sql2")}) == 12
    assert keys_of(adapter="") == keys_of()


@pytest.mark.parametrize(("position", "shared"), [(0, 0), (3, 0), (4, 1), (15, 3), (16, 4)])
def test_an_image_changes_the_keys_from_its_chunk_on(keys_of, position, shared):
    plain, cat, dog = keys_of(), keys_of(image=f"{position}:cat"), keys_of(image=f"{position}:dog")
    assert plain[:shared] == cat[:shared] == dog[:shared]
    assert len({*plain[shared:], *cat[shared:], *dog[shared:]}) == 3 * (4 - shared)


def test_the_places_of_images_count_but_not_the_order_of_the_options(keys_of):
    assert keys_of(image=["4:a", "6:b"]) == keys_of(image=["6:b", "4:a"])
    different = [["4:a", "6:b"], ["4:b", "6:a"], ["5:a", "6:b"], ["4:a6:b"], ["4:a"], ["0:a"]]
    assert len({keys_of(image=images)[-1] for images in different} | {keys_of(adapter="a")[-1]}) == 7


def test_the_names_with_an_adapter_and_an_image_never_change():
    """Computed from the description in docs/formats.md, with the blake3 package."""
    assert names([1, 2, 3, 4], format="hash", chunk_size=2, adapter="sql", image="3:cat") == [
        "b722d94bed6e78b615dd4ef7fc0a494a4566b69c6b79677e26f4d3e2f2c81e48",
        "270044539fecd7b47782fc1187cf8eb557fc9cac7c1a32470b1d5f3a2119b310",
    ]


def test_requiring_a_salt_does_not_change_the_names():
    salted = {"model": "m", "chunk_size": 2, "salt": "tenant"}
    assert names(range(4), require_salt=True, **salted) == names(range(4), **salted)


@pytest.mark.parametrize("algorithm", HASHES)
def test_turn_by_turn_gives_the_keys_of_the_whole_prompt(algorithm):
    rng = random.Random(algorithm)
    options = {"model": "m", "hash": algorithm, "chunk_size": 8, "adapter": "a", "world_size": 2, "worker_id": "all"}
    keys, prompt, images = Keys([], **options), [], []
    for _ in range(40):
        turn = [rng.randrange(200_000) for _ in range(rng.choice([0, 1, 3, 8, 21]))]
        new = [f"{len(prompt) + at}:{rng.random()}" for at in range(len(turn)) if rng.random() < 0.1]
        keys, prompt, images = Keys(turn, before=keys, image=new), prompt + turn, images + new
        assert keys.names == names(prompt, image=images, **options)
        assert keys.tokens(keys.count) == len(prompt) // 8 * 8


def test_a_prompt_can_branch_and_outlives_its_source():
    trunk = Keys([1, 2, 3], model="m", chunk_size=2)
    left, right = Keys([4], before=trunk), Keys([5], before=trunk)
    assert trunk.count == 1
    trunk.release()
    assert [left.names, right.names] == [names([1, 2, 3, last], model="m", chunk_size=2) for last in (4, 5)]


@pytest.mark.parametrize(
    ("tokens", "options", "cause"),
    [
        ([4], {"salt": "s"}, "takes only the option image.*'salt'"),
        ([4], {"image": "2:a"}, "token 2, outside the 1 tokens from 3"),
        ([4, 5, 6], {}, "3 keys.*max_keys"),
    ],
)
def test_a_bad_extension_is_refused(tokens, options, cause):
    with pytest.raises(FerryError, match=f"INVALID.*{cause}"):
        Keys(tokens, before=Keys([1, 2, 3], model="m", chunk_size=2, max_keys=2), **options)


def test_there_must_be_keys_to_extend():
    with pytest.raises(FerryError, match="ferry_keys is NULL"):
        check(lib.ferry_keys_extend(NULL, NULL, 0, NULL, ffi.new("ferry_keys **")))
