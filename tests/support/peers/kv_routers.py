"""Subscribers to an engine's KV events: a strict one that decodes with vLLM's classes, and Dynamo's own."""

import contextlib
import itertools
import json
import subprocess
import sys
import urllib.request

import msgspec
import zmq
from cases import eventually
from vllm.distributed.kv_events import AllBlocksCleared, BlockRemoved, KVEventBatch


class Router:
    """Keeps each medium's blocks, as llm-d and Dynamo do, and fails on an event that either would drop."""

    def __init__(self, port, block, ignored_group=None):
        self.socket, self.blocks, self.events = zmq.Context().socket(zmq.SUB), {"GPU": {}, "STORAGE": {}}, []
        self.socket.subscribe(b"")
        self.socket.connect(f"tcp://127.0.0.1:{port}")
        self.size, self.ignored_group = block, ignored_group

    def read(self):
        while self.socket.poll(0):
            _, _, payload = self.socket.recv_multipart()
            for event in msgspec.msgpack.decode(payload, type=KVEventBatch).events:
                self.events.append(event)
                if isinstance(event, AllBlocksCleared):
                    self.blocks["GPU"].clear()
                elif event.medium in self.blocks and (event.medium, event.group_idx) != ("GPU", self.ignored_group):
                    self._apply(event, self.blocks[event.medium])
        return self

    def _apply(self, event, blocks):
        assert event.medium == "GPU" or event.locality == "LOCAL", event
        if isinstance(event, BlockRemoved):
            for each in event.block_hashes:
                del blocks[each]
            return
        assert event.block_size == self.size and len(event.token_ids) == self.size * len(event.block_hashes), event
        parent = event.parent_block_hash
        assert parent is None or parent in blocks, event
        for at, each in enumerate(event.block_hashes):
            assert event.medium == "GPU" or each not in blocks, event
            tokens = event.token_ids[at * self.size : (at + 1) * self.size]
            blocks[each] = parent, tokens, event.extra_keys[at], event.lora_name, event.kv_cache_spec_kind
            parent = each

    def match(self, tokens):
        """How many of the prompt's leading blocks are in the node's storage."""
        parent, blocks = None, self.read().blocks["STORAGE"]
        for count in itertools.count():
            wanted = parent, tokens[count * self.size : (count + 1) * self.size], None
            if (parent := next((each for each in blocks if blocks[each][:3] == wanted), None)) is None:
                return count


@contextlib.contextmanager
def dynamo(port, block):
    """Gives a function that says how many of a prompt's tokens Dynamo's indexer finds on the GPU, and on disk."""

    def call(path, body=None):
        data, headers = body and json.dumps(body).encode(), {"Content-Type": "application/json"}
        with contextlib.suppress(OSError):
            url = f"http://127.0.0.1:{port + 1}/{path}"
            return json.load(urllib.request.urlopen(urllib.request.Request(url, data, headers)))

    def match(tokens):
        found = call("query", {"token_ids": tokens, "model_name": "tiny"})["instances"].get("1", {})
        return found.get("gpu", 0), found.get("disk", 0)

    flags = [f"--port={port + 1}", f"--block-size={block}", "--model-name=tiny", f"--workers=1=tcp://127.0.0.1:{port}"]
    with subprocess.Popen([sys.executable, "-m", "dynamo.indexer", *flags], stdout=sys.stderr) as indexer:
        try:
            eventually(lambda: "active" in str(call("workers")))
            yield match
        finally:
            indexer.kill()
