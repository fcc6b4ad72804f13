"""vllm_whole.py MODEL FOLDER: FerryConnector in whole engines on the CPU, which take turns with their peers."""

import contextlib
import itertools
import json
import multiprocessing
import os
import random
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import tiny_models
import torch
from vllm import SamplingParams
from vllm.distributed.kv_transfer import kv_transfer_state
from vllm_engine import Engine

# With the KV of an 8B model, 128 KiB a token, and little to compute.
WIDE = {"num_hidden_layers": 32, "num_attention_heads": 8, "num_key_value_heads": 8, "head_dim": 128}
HIT_TOKENS = 2048
NAMES = map(str, itertools.count())


def direct(url: str) -> dict[str, object]:
    transfer = {"kv_connector": "FerryConnector", "kv_connector_module_path": "ferry.vllm.connector"}
    return transfer | {"kv_role": "kv_both", "kv_connector_extra_config": {"url": url, "max_bytes": "512MiB"}}


def offloading(folder: str) -> dict[str, object]:
    extra = {"spec_name": "CopyingSpec", "spec_module_path": "vllm_on_cpu", "cpu_bytes_to_use": 512 << 20}
    extra["secondary_tiers"] = [{"type": "fs", "root_dir": folder}]
    return {"kv_connector": "OffloadingConnector", "kv_role": "kv_both", "kv_connector_extra_config": extra}


def start(engine: Any, length: int, count: int, seed: str = "") -> None:
    pick, sampling = random.Random(seed or next(NAMES)), SamplingParams(max_tokens=count, ignore_eos=True)
    prompt = {"prompt_token_ids": [pick.randrange(500) for _ in range(length)]}
    engine.llm.llm_engine.add_request(next(NAMES), prompt, sampling)


def finish(engine: Any) -> list[tuple[float, int]]:
    """Steps as the server's loop does, until all saves have ended too. Gives when each step began, and its tokens."""
    scheduler, steps = engine.core.scheduler, []

    def schedule(*arguments: object) -> object:
        output = type(scheduler).schedule(scheduler, *arguments)
        steps.append((time.perf_counter(), output.total_num_scheduled_tokens))
        return output

    scheduler.schedule = schedule
    while scheduler.has_requests():
        engine.llm.llm_engine.step()
        if not steps[-1][1] and scheduler.has_requests():
            time.sleep(0.001)
    return steps


def hit_ms(engine: Any) -> float:
    """From a request's arrival until it can run, with all but its last token in place. The first round stores it."""
    engine.reset()
    began = time.perf_counter()
    start(engine, HIT_TOKENS + 1, 1, "hit")
    ready, tokens = next(step for step in finish(engine) if step[1])
    return (ready - began) * 1000 if tokens == 1 else float("nan")


def tokens_a_second(engine: Any, has_connector: bool) -> float:
    """In one engine, since two processes of the same one differ by a tenth. vLLM finds its connector in two places."""
    with contextlib.ExitStack() as stack:
        if not has_connector:
            stack.enter_context(mock.patch.object(engine.core.scheduler, "connector", None))
            stack.enter_context(mock.patch.object(kv_transfer_state, "_KV_CONNECTOR_AGENT", None))
        began = time.perf_counter()
        for _ in range(4):
            start(engine, 260, 16)
        return sum(tokens for _, tokens in finish(engine)) / (time.perf_counter() - began)


@contextlib.contextmanager
def serving(model: str, transfer: object) -> Iterator[Callable[..., float]]:
    """Gives a function that runs measure(engine, ...) in an engine's own process."""

    def serve() -> None:
        # vLLM disables this function.
        set_threads, cores = torch.set_num_threads, len(os.sched_getaffinity(0))
        roomy = {"max_model_len": 2304, "max_num_seqs": 4, "kv_cache_memory_bytes": 512 << 20}
        engine = Engine(model, None, kv_transfer_config=transfer, **roomy)
        set_threads(cores)
        assert torch.get_num_threads() == cores
        for measure, *arguments in iter(theirs.recv, None):
            theirs.send(measure(engine, *arguments))
        engine.core.shutdown()

    def run(*call: object) -> float:
        ours.send(call)
        return ours.recv()

    ours, theirs = multiprocessing.Pipe()
    (process := multiprocessing.get_context("fork").Process(target=serve)).start()
    theirs.close()
    try:
        yield run
    finally:
        with contextlib.suppress(OSError):
            ours.send(None)
        process.join()


def compare(rounds: int, *runs: Callable[[], float]) -> list[float]:
    """Each goes first in every other round. Two more rounds before those store, and warm up."""
    samples = [[run() for run in runs[::way]][::way] for way in [1, -1] * (1 + rounds // 2)][2:]
    assert all(each > 0 for sample in samples for each in sample), "a prompt was not a full hit"
    return [statistics.median(own) for own in zip(*samples, strict=True)]


def main(real_model: str, folder: str) -> None:
    wide = tiny_models.model(Path(folder, "model"), **WIDE)
    with serving(wide, direct(f"cache://{folder}/hit")) as ours, serving(wide, offloading(f"{folder}/fs")) as theirs:
        hit = compare(10, lambda: ours(hit_ms), lambda: theirs(hit_ms))
    with serving(real_model, direct(f"cache://{folder}/cold")) as run:
        cold = compare(24, lambda: run(tokens_a_second, True), lambda: run(tokens_a_second, False))
    print(json.dumps({"hit_ms": hit, "tokens_a_second": cold}))


main(*sys.argv[1:])
