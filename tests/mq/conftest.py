import threading
from contextlib import ExitStack

import pytest

from support import mq


class Stage:
    """Opens servers, clients and raw sockets, and closes them in the end. `gate` is opened first."""

    def __init__(self, runtime, stack):
        self.runtime, self.stack, self.gate = runtime, stack, threading.Event()

    def server(self, *arguments, **options):
        return self.stack.enter_context(mq.Server(self.runtime, *arguments, **options))

    def client(self, peer, *arguments, **options):
        options.setdefault("connect_timeout", "60s")
        return self.stack.enter_context(mq.Client(self.runtime, getattr(peer, "url", peer), *arguments, **options))

    def raw(self, peer=None, **options):
        return self.stack.enter_context(mq.Raw(peer and peer.url, **options))

    def stuck(self, entered):
        """A handler that notes its payloads in `entered`, and echoes them once the gate opens."""

        def handler(reply, *payloads):
            entered.append(payloads)
            self.gate.wait()
            mq.echo(reply, *payloads)

        return handler


@pytest.fixture
def stage(runtime):
    with ExitStack() as stack:
        stage = Stage(runtime, stack)
        yield stage
        stage.gate.set()
