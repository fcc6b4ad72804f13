#!/usr/bin/env python3
"""Stands in for llama-server with one slot. Beside its model, it saves the file `saved` and restores to `restored`."""

import json
import signal
import sys
from http.server import BaseHTTPRequestHandler
from pathlib import Path
from socketserver import ThreadingUnixStreamServer


def argument(flag):
    return Path(sys.argv[sys.argv.index(flag) + 1])


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.answer({"total_slots": 1, "model_path": str(argument("-m"))} if self.path == "/props" else {})

    def do_POST(self):
        request, saved = (
            json.loads(self.rfile.read(int(self.headers["Content-Length"]))),
            argument("-m").with_name("saved"),
        )
        slot = argument("--slot-save-path") / request.get("filename", "")
        if self.path.endswith("=save"):
            slot.write_bytes(saved.read_bytes())
        elif self.path.endswith("=restore"):
            saved.with_name("restored").write_bytes(slot.read_bytes())
        tokens = {"n_saved": 10, "n_restored": 10, "timings": {"cache_n": 9, "prompt_n": 1}}
        self.answer(tokens | {"n_written": saved.stat().st_size})

    def answer(self, reply):
        body = json.dumps(reply).encode()
        self.wfile.write(b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n%s" % (len(body), body))


signal.signal(signal.SIGTERM, lambda *_: sys.exit())
ThreadingUnixStreamServer(str(argument("--host")), Handler).serve_forever()
