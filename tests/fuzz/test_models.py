"""Model ids, `hash` objects and the variables in a directory's name."""

import os
from pathlib import Path

import pytest

from support.abi import c_options, c_text, lib, string_from
from support.fs import Fs
from support.fuzz import check_all, mutants

UNSYNCED = {"durable": "false"}


@pytest.fixture
def fs(runtime):
    fs = Fs(runtime, "mem://fuzz")
    fs.put({"m/config.json": b"{}", "extra/file": b"x"})
    return fs


def test_each_id_has_a_folder_of_its_own_inside_the_cache(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    options, owners = c_options({"cache": tmp_path}), {}

    def check(name, folder):
        folder = Path(os.path.normpath(folder.decode()))
        assert tmp_path in folder.parents and owners.setdefault(folder, name) == name

    def model(name):
        # A path that exists is its own folder.
        if not os.path.exists(name):
            check(name, string_from(lib.ferry_model_folder, c_text(name), options))

    def adapter(name):
        check(name, string_from(lib.ferry_lora_folder, b"s3://b/loras", c_text(name), options))

    check_all(mutants(1500, "org/model-1.5", "org-model"), model, {"INVALID"})
    check_all(mutants(1500, "org/base:team/adapter"), adapter, {"INVALID"})


def test_a_hash_object_names_one_folder_among_the_snapshots(fs, tmp_path):
    def attempt(content):
        fs.put({"m/hash": content})
        pull = fs.pull_model("m", tmp_path, **UNSYNCED)
        assert pull.wait() != "OK" or Path(pull.data.decode()).resolve().parent == tmp_path.resolve() / "snapshots"
        return pull.wait()

    check_all(mutants(300, b"0123abcd\n", b"../up"), attempt, {"CORRUPT"})


def test_variables_are_expanded_as_python_expands_them(fs, tmp_path, monkeypatch):
    monkeypatch.setenv("FUZZ_A", "value")
    for name in mutants(200, "$FUZZ_A/x", "${FUZZ_A}y$FUZZ_UNSET", "$$FUZZ_A"):
        if ".." not in name and len(name) < 100:
            directory = f"{tmp_path}/extras/{name}"
            pull = fs.pull_model("m", tmp_path / "model", [(fs, "extra", directory)], **UNSYNCED)
            assert pull.wait() == "OK", (name, pull.errors)
            assert Path(pull.entries[0].name.decode()) == Path(os.path.expandvars(directory)), name
