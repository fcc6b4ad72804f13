"""A TCP relay on loopback that can cut its clients off from a server."""

import contextlib
import socket
import threading

from .processes import free_port


class Relay:
    """If `inspect` is set, it is called with each piece that a client sends and the socket to the server, first."""

    def __init__(self, target_port):
        self.inspect = None
        self.port, self._target = free_port(), target_port
        self._listener = socket.create_server(("127.0.0.1", self.port))
        self._lock, self._sockets, self._is_cut, self._muted = threading.Lock(), [], False, set()
        threading.Thread(target=self._accept, daemon=True).start()

    def cut(self):
        """Closes every connection, and each new one until `restore`."""
        with self._lock:
            self._is_cut = True
            for end in self._sockets:
                _hang_up(end)

    def restore(self):
        self._is_cut = False

    def mute(self):
        """The connections that are open now lose all that is sent on them, and stay open. New ones work."""
        with self._lock:
            self._muted.update(self._sockets)

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                client, _ = self._listener.accept()
                with self._lock:
                    server = socket.socket()
                    self._sockets += [client, server]
                    if self._is_cut or server.connect_ex(("127.0.0.1", self._target)):
                        _hang_up(client)
                        continue
                for ends in (client, server, True), (server, client, False):
                    threading.Thread(target=self._copy, args=ends, daemon=True).start()

    def _copy(self, source, sink, from_client):
        with contextlib.suppress(OSError):
            sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while data := source.recv(1 << 16):
                if from_client and (inspect := self.inspect):
                    inspect(data, sink)
                if source not in self._muted:
                    sink.sendall(data)
        if source not in self._muted:
            _hang_up(sink)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        _hang_up(self._listener)
        self.cut()
        for end in self._listener, *self._sockets:
            end.close()


def _hang_up(end):
    with contextlib.suppress(OSError):
        end.shutdown(socket.SHUT_RDWR)
