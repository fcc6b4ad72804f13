"""A whole `vllm serve` on the CPU, as its clients, its operator and a router see it. It is forked, for speed."""

import contextlib
import itertools
import json
import multiprocessing
import os
import signal
import time
import urllib.request

import msgspec
import vllm.entrypoints.cli.main
import vllm.entrypoints.cli.serve
import vllm.model_executor.models.llama
import vllm.utils.system_utils
import vllm.v1.worker.cpu_worker
import zmq
from prometheus_client.parser import text_string_to_metric_families
from vllm.distributed.kv_events import AllBlocksCleared, BlockRemoved, KVEventBatch

BLOCK = 128
# The network namespace is this script's alone.
_ports = itertools.count(9000, 10)


def eventually(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.05)
    return value


def _serve(arguments, log):
    os.setsid()
    for stream in 1, 2:
        os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND), stream)
    os.environ["VLLM_SERVER_DEV_MODE"] = "1"
    vllm.envs.VLLM_WORKER_MULTIPROC_METHOD = "fork"
    vllm.entrypoints.cli.main.sys.argv = ["vllm", "serve", *arguments]
    vllm.entrypoints.cli.main.main()


class Server:
    def __init__(self, model, transfer, log, *flags):
        self.port, self.log = next(_ports), log
        events = {"enable_kv_cache_events": True, "endpoint": f"tcp://127.0.0.1:{self.port + 1}"}
        # vLLM connects to an endpoint that has no wildcard.
        self.router = Router(events["endpoint"])
        arguments = [model, "--host=127.0.0.1", f"--port={self.port}", "--served-model-name=tiny", *flags]
        arguments += ["--enforce-eager", "--skip-tokenizer-init", "--max-model-len=512", "--max-num-seqs=2"]
        arguments += [f"--block-size={BLOCK}", "--kv-cache-memory-bytes=16777216", "--gpu-memory-utilization=0.01"]
        arguments += ["--kv-transfer-config", json.dumps(transfer), "--kv-events-config", json.dumps(events)]
        self.process = multiprocessing.get_context("fork").Process(target=_serve, args=[arguments, log])
        self.process.start()

    def __enter__(self):
        def is_up():
            assert self.process.is_alive(), self.log.read_text()
            # A socket sends its subscription only while it is used.
            self.router.read()
            with contextlib.suppress(OSError):
                return self.call("health") is not None

        eventually(is_up, 400)
        return self

    def __exit__(self, kind, error, _):
        os.killpg(self.process.pid, signal.SIGKILL)
        self.process.join()
        self.router.socket.context.destroy(0)
        if error:
            error.add_note(self.log.read_text()[-3000:])

    def call(self, path, body=None):
        data, headers = None if body is None else json.dumps(body).encode(), {"Content-Type": "application/json"}
        with urllib.request.urlopen(
            urllib.request.Request(f"http://127.0.0.1:{self.port}/{path}", data, headers)
        ) as it:
            return it.read().decode()

    def ask(self, tokens, **extra):
        self.call("v1/completions", {"prompt": tokens, "max_tokens": 2} | extra)

    def samples(self):
        return [each for family in text_string_to_metric_families(self.call("metrics")) for each in family.samples]

    def metric(self, name, **labels):
        return sum(it.value for it in self.samples() if it.name == name and labels.items() <= it.labels.items())


class Router:
    """Keeps each medium's blocks, as llm-d and Dynamo do, and fails on an event that either would drop."""

    def __init__(self, endpoint):
        self.socket, self.blocks, self.events = zmq.Context().socket(zmq.SUB), {"GPU": {}, "STORAGE": {}}, []
        self.socket.subscribe(b"")
        self.socket.bind(endpoint)

    def read(self):
        while self.socket.poll(0):
            _, _, payload = self.socket.recv_multipart()
            for event in msgspec.msgpack.decode(payload, type=KVEventBatch).events:
                self.events.append(event)
                if isinstance(event, AllBlocksCleared):
                    self.blocks["GPU"].clear()
                elif event.medium in self.blocks:
                    self._apply(event, self.blocks[event.medium])
        return self

    def _apply(self, event, blocks):
        assert event.medium == "GPU" or event.locality == "LOCAL", event
        if isinstance(event, BlockRemoved):
            for each in event.block_hashes:
                del blocks[each]
            return
        assert event.block_size == BLOCK and len(event.token_ids) == BLOCK * len(event.block_hashes), event
        parent = event.parent_block_hash
        assert parent is None or parent in blocks, event
        for at, each in enumerate(event.block_hashes):
            assert event.medium == "GPU" or each not in blocks, event
            tokens = event.token_ids[at * BLOCK : (at + 1) * BLOCK]
            blocks[each] = parent, tokens, event.extra_keys[at], event.lora_name, event.kv_cache_spec_kind
            parent = each

    def match(self, tokens):
        """How many of the prompt's leading blocks are in the node's storage."""
        parent, blocks = None, self.read().blocks["STORAGE"]
        for count in itertools.count():
            wanted = parent, tokens[count * BLOCK : (count + 1) * BLOCK], None
            if (parent := next((each for each in blocks if blocks[each][:3] == wanted), None)) is None:
                return count
