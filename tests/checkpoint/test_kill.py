"""Four processes save one checkpoint, and one of them gets SIGKILL. Readers see one whole step, whatever the moment."""

import contextlib
import itertools
import json
import os
import re
import runpy
import subprocess
import sys
import threading
from pathlib import Path

from support import ROOT
from support.checkpoint import Checkpoint
from support.fs import Fs
from support.processes import eventually, example, run

RANK = Path(__file__).with_name("rank.py")
state = runpy.run_path(str(RANK))["state"]


class Save:
    """The processes of one save. `before_start` sees it before any of them has sent anything."""

    def __init__(self, store, checkpoint, step, before_start=lambda _: None):
        self.generation, self.ranks, self.started = checkpoint.begin(), [], threading.Event()
        before_start(self)
        env = os.environ | {"PYTHONPATH": str(ROOT / "tests")}
        for rank in range(4):
            command = [
                sys.executable,
                RANK,
                store.url,
                json.dumps(store.options),
                self.generation,
                str(step),
                str(rank),
            ]
            self.ranks.append(subprocess.Popen(command, env=env, stdin=subprocess.PIPE, stdout=subprocess.PIPE))
        self.started.set()

    def kill(self, rank):
        self.started.wait()
        self.ranks[rank].kill()
        self.ranks[rank].wait()

    def finish(self):
        """Rank 0 tries to commit even if another has died, as a careless job would. Returns what it was told."""
        for process in self.ranks[1:]:
            process.communicate(b"", timeout=120)
        with contextlib.suppress(BrokenPipeError):
            return self.ranks[0].communicate(b"commit\n", timeout=120)[0].split()[1:]
        return []


def whole_step(checkpoint):
    tensors = checkpoint.open()
    step = int(tensors.metadata("step"))
    assert tensors.read() == state(step)
    return step


# The victim, the request at which it dies, whether the store has acted on it, and whether the new step is then visible.
STAGES = [
    (1, "create", "", True, False),
    (1, "part", "", True, False),
    (1, "complete", "", True, False),
    (2, "PUT", "/__2_", False, False),
    (3, "PUT", "rank-00003", False, False),
    (3, "PUT", "rank-00003", True, True),
    (0, "PUT", "/__0_", True, False),
    (0, "GET", "rank-00002", False, False),
    (0, "PUT", "committed.json", True, False),
    (0, "PUT", "ferry-checkpoint.json", False, False),
    (0, "PUT", "ferry-checkpoint.json", True, True),
    (0, "DELETE", "safetensors", True, True),
]


def test_on_s3_at_each_kind_of_request(proxied_store, proxy, direct):
    checkpoint, visible = Checkpoint(direct), 1
    assert Save(proxied_store, checkpoint, 1).finish() == [b"OK"]
    for step, (victim, kind, name, is_delivered, becomes_visible) in enumerate(STAGES, 2):

        def arm(save, victim=victim, kind=kind, name=name, is_delivered=is_delivered):
            def rule(it):
                if it.step == kind and name in it.path:
                    if is_delivered:
                        it.fetch()
                    save.kill(victim)
                    it.reset()

            proxy.rule = rule

        save = Save(proxied_store, checkpoint, step, arm)
        save.finish()
        assert save.ranks[victim].returncode == -9
        visible = step if becomes_visible else visible
        assert whole_step(checkpoint) == visible, (victim, kind, name)

    proxy.rule = None
    last = Save(proxied_store, checkpoint, 99)
    assert last.finish() == [b"OK"] and whole_step(checkpoint) == 99
    assert {name.split("/")[0] for name in direct.names()} == {"ferry-checkpoint.json", last.generation}


def test_on_files_while_a_rank_is_writing(runtime, file_store, tmp_path):
    checkpoint, root = Checkpoint(Fs(runtime, file_store.url)), tmp_path / "root"
    assert Save(file_store, checkpoint, 1).finish() == [b"OK"]
    for step, (victim, folder) in enumerate([(1, "1000000000"), (0, "0000000000")], 2):
        before, save = whole_step(checkpoint), Save(file_store, checkpoint, step)
        eventually((root / save.generation / folder).exists)
        save.kill(victim)
        assert whole_step(checkpoint) == before
        told = save.finish()
        assert whole_step(checkpoint) == (step if told == [b"OK"] else before)
        (root / save.generation / ".ferry-tmp-unfinished").touch()
    last = Save(file_store, checkpoint, 9)
    assert last.finish() == [b"OK"] and whole_step(checkpoint) == 9
    assert sorted(os.listdir(root)) == ["ferry-checkpoint.json", last.generation]


def test_the_example_loads_the_last_whole_step(file_store, tmp_path):
    program, root = example("checkpoint"), tmp_path / "root"
    assert "NOT_FOUND" in run(program, "load", file_store.url, code=1).stderr
    assert re.fullmatch(r"saved step 5 as gen-\S+\n", run(program, "save", file_store.url, 5).stdout)
    with subprocess.Popen([program, "save", file_store.url, "6"], stdout=subprocess.DEVNULL) as save:
        eventually(lambda: list(root.glob("gen-00000002-*")))
        save.kill()
    step = 6 if '"step":"6"' in (root / "ferry-checkpoint.json").read_text() else 5
    assert run(program, "load", file_store.url).stdout == f"step {step}\n"

    for shard in root.glob("*/0000000000/*.safetensors"):
        with shard.open("r+b") as file:
            file.seek(1 << 20)
            file.write(b"damage")
    assert "fail their checksum" in run(program, "load", file_store.url, code=1).stderr
    for wrong in itertools.chain([[], ["load"]], (["save", file_store.url, step] for step in ("-1", "1x", ""))):
        assert run(program, *wrong, code=2).stderr.startswith("usage")
