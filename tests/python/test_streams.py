"""Readers and writers, beside Python's own files."""

import csv
import gzip
import io
import json
import pickle
import random
import tarfile
import zipfile

import numpy as np
import pytest

import ferry


def test_a_reader_does_what_a_file_does(fs, tmp_path):
    chance = random.Random(1)
    fs.write("f", chance.randbytes(700_000)).check()

    def into_pieces(file, size):
        room = bytearray(size)
        halves = [memoryview(room)[: size // 2], memoryview(room)[size // 2 :]]
        return file.readinto(halves if isinstance(file, ferry.Reader) else room), room

    steps = [
        lambda file, size: file.read(size),
        lambda file, size: file.readline(size),
        lambda file, size: file.seek(size),
        lambda file, size: file.seek(size, io.SEEK_CUR),
        lambda file, size: file.seek(-size, io.SEEK_END),
        lambda file, size: file.seek(-min(size, file.tell()), io.SEEK_CUR),
        lambda file, size: (next(file, None), file.read() if size == 1 else None),
        into_pieces,
    ]
    with fs.reader("f", timeout="1min") as ours, open(tmp_path / "store" / "f", "rb") as theirs:
        for _ in range(1500):
            step, size = chance.choice(steps), chance.choice([0, 1, 10, 1000, 200_000, 700_000])
            assert (step(ours, size), ours.tell()) == (step(theirs, size), theirs.tell())
        with pytest.raises(OSError):
            ours.seek(-1)
    with pytest.raises(ValueError, match="closed file"):
        ours.read()
    with pytest.raises(FileNotFoundError):
        fs.reader("missing")


def test_libraries_that_want_files(fs):
    with io.TextIOWrapper(fs.writer("text", timeout=60), "utf-8", newline="") as file:
        csv.writer(file).writerows([["é", "1"]] * 2)
    assert list(io.TextIOWrapper(fs.reader("text"), "utf-8")) == ["é,1\n"] * 2
    with fs.writer("json") as file:
        json.dump([1], io.TextIOWrapper(file))
    assert json.load(fs.reader("json")) == [1]
    with fs.writer("npy") as file:
        np.save(file, np.arange(100_000))
    assert np.array_equal(np.load(fs.reader("npy")), np.arange(100_000))
    with io.BufferedWriter(fs.writer("pickle")) as file:
        pickle.dump("value", file)
    assert pickle.load(io.BufferedReader(fs.reader("pickle"))) == "value"
    with fs.writer("zip") as file, zipfile.ZipFile(file, "w") as archive:
        archive.writestr("a", "b")
    assert zipfile.ZipFile(fs.reader("zip")).read("a") == b"b"
    with fs.writer("tgz") as file, tarfile.open(fileobj=file, mode="w:gz") as archive:
        archive.addfile(tarfile.TarInfo("a"))
    with gzip.open(fs.reader("tgz")) as file, tarfile.open(fileobj=file) as archive:
        assert archive.getnames() == ["a"]


def test_close_publishes(fs):
    file = fs.writer("f")
    assert (file.write(b"a"), file.write([b"b", b"c"]), file.write(b"d"), file.tell()) == (1, 2, 1, 4)
    file.flush()
    assert fs.stat("f").wait() == ferry.Status.NOT_FOUND
    file.close(), file.close()
    assert fs.fetch("f").data == b"abcd"
    with pytest.raises(ValueError, match="closed file"):
        file.write(b"e")
    with pytest.raises(ferry.ConflictError):
        fs.writer("f", create_only=True).close()
    try:
        raise KeyError
    except KeyError:
        with io.TextIOWrapper(fs.writer("f")) as file:
            file.write("in a handler")
    assert fs.fetch("f").data == b"in a handler"


@pytest.mark.parametrize("wrap", [lambda file: file, io.BufferedWriter, io.TextIOWrapper])
def test_half_a_file_never_replaces_a_whole_one(fs, caplog, wrap):
    fs.write("f", b"whole").check()
    half = "half" if wrap is io.TextIOWrapper else b"half"
    wrap(fs.writer("f")).write(half)
    assert caplog.messages == ["f was not written, because its writer was never closed"]
    with pytest.raises(KeyError), wrap(fs.writer("f")) as file:
        file.write(half)
        raise KeyError
    assert fs.fetch("f").data == b"whole"
