"""llama-server on loopback, alone or behind `ferry llama`, and a client for it."""

import contextlib
import http.client
import json
import os
import re
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from . import llama
from .cli import FERRY
from .processes import Server, eventually, free_port

CHAT = "/v1/chat/completions"
Json = dict[str, Any]


def is_newer() -> bool:
    return os.environ.get("LLAMA_BUILD") == "newer"


def program() -> Path:
    """conda-forge's build, unless LLAMA_BUILD=newer."""
    return llama.newer_server() if is_newer() else llama.conda_server()


@dataclass
class Answer:
    text: str
    log_probabilities: list[float]
    reused: int
    prompt_tokens: int
    first_token_s: float


class Llama(Server):
    """`ferry` holds the arguments of `ferry llama`, or is None for the stock server."""

    def __init__(
        self,
        *arguments: Any,
        ferry: Sequence[Any] | None = None,
        env: Mapping[str, str] | None = None,
        key: str | None = None,
        prefix: str = "",
        server: Path | None = None,
    ):
        self.port, self.key, self.prefix = free_port(), key, prefix
        front = [] if ferry is None else [FERRY, "llama", *ferry, "--"]
        super().__init__(
            [*front, server or program(), "--port", self.port, "--metrics", *arguments], self._is_healthy, env
        )

    def _is_healthy(self) -> bool:
        with contextlib.suppress(OSError):
            return self.call("/health")[0] == 200
        return False

    @contextlib.contextmanager
    def open(self, route: str, body: Json | bytes | None = None, **headers: str) -> Iterator[http.client.HTTPResponse]:
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=300)) as connection:
            usual = {"Content-Type": "application/json"} | ({"Authorization": f"Bearer {self.key}"} if self.key else {})
            data = json.dumps(body).encode() if isinstance(body, dict) else body
            connection.request("GET" if body is None else "POST", self.prefix + route, data, usual | headers)
            with connection.getresponse() as response:
                yield response

    def call(self, route: str, body: Json | bytes | None = None, **headers: str) -> tuple[int, bytes]:
        with self.open(route, body, **headers) as response:
            return response.status, response.read()

    def json(self, route: str, body: Json | bytes | None = None) -> Any:
        status, reply = self.call(route, body)
        assert status == 200, reply
        return json.loads(reply)

    def chat(self, messages: Sequence[Json], **fields: Any) -> Answer:
        """A streamed and greedy completion."""
        request = {"messages": messages, "max_tokens": 8, "temperature": 0, "stream": True, "logprobs": True} | fields
        start, text, log_probabilities, times = time.perf_counter(), "", [], []
        with self.open(CHAT, request) as response:
            assert response.status == 200, response.read()
            for event in (json.loads(line[6:]) for line in response if line.startswith(b"data: {")):
                times.append(time.perf_counter() - start)
                text += event["choices"][0]["delta"].get("content") or ""
                for token in (event["choices"][0].get("logprobs") or {}).get("content", []):
                    log_probabilities += [rival["logprob"] for rival in token["top_logprobs"][:3]]
        reused = event["timings"]["cache_n"]
        return Answer(text, log_probabilities, reused, reused + event["timings"]["prompt_n"], times[0])

    def count(self, name: str) -> int:
        """One of Ferry's counters."""
        return int(re.findall(rf"^ferry_llama_{name}_total (\d+)$", self.call("/metrics")[1].decode(), re.M)[0])

    def await_saves(self, count: int) -> None:
        eventually(lambda: self.output().count("ferry: saved a state") >= count, 90)

    def terminate(self) -> int:
        self.process.terminate()
        return self.process.wait(90)

    def restart(self) -> None:
        assert self.terminate() == 0, self.output()
        self.start()


def conversation(seed: int, boats: int = 20, question: str = "Which boat leaves first?") -> list[Json]:
    system = f"Timetable {seed}.\n{llama.timetable(boats, seed)}"
    return [{"role": "system", "content": system}, {"role": "user", "content": question}]


def followed(messages: Sequence[Json], reply: str, question: str = "And which one leaves last?") -> list[Json]:
    return [*messages, {"role": "assistant", "content": reply}, {"role": "user", "content": question}]
