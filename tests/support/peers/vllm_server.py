"""A whole `vllm serve` on the CPU, as its clients, its operator and a router see it. It is forked, for speed."""

import contextlib
import itertools
import json
import multiprocessing
import os
import signal
import urllib.request

import vllm.entrypoints.cli.main
import vllm.entrypoints.cli.serve
import vllm.model_executor.models.llama
import vllm.utils.system_utils
import vllm.v1.worker.cpu_worker
from cases import eventually
from kv_routers import Router
from prometheus_client.parser import text_string_to_metric_families

BLOCK = 128
# The network namespace is this script's alone.
_ports = itertools.count(9000, 10)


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
        events = {"enable_kv_cache_events": True, "endpoint": f"tcp://*:{self.port + 1}"}
        self.router = Router(self.port + 1, BLOCK)
        arguments = [model, "--host=127.0.0.1", f"--port={self.port}", "--served-model-name=tiny", *flags]
        arguments += ["--enforce-eager", "--skip-tokenizer-init", "--max-model-len=512", "--max-num-seqs=2"]
        arguments += [f"--block-size={BLOCK}", "--kv-cache-memory-bytes=16777216", "--gpu-memory-utilization=0.01"]
        arguments += ["--kv-transfer-config", json.dumps(transfer), "--kv-events-config", json.dumps(events)]
        self.process = multiprocessing.get_context("fork").Process(target=_serve, args=[arguments, log])
        self.process.start()

    def __enter__(self):
        def is_up():
            assert self.process.is_alive(), self.log.read_text()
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
