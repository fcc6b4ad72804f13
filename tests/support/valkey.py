"""Real Valkey and Redis servers on loopback, alone or as a cluster, and a plain client to inspect them with."""

import contextlib
import itertools
import signal
import socket

from . import tools
from .processes import Server, accepts, eventually, free_port

PACKAGES = {"valkey": "valkey-server=9.1.0", "redis": "redis-server=8.8.0"}
SLOTS = 16384


def program(name, product="valkey"):
    return tools.conda(product, PACKAGES[product]) / "bin" / f"{product}-{name}"


class Refusal(Exception):
    """An error reply."""


def _read(replies):
    line = replies.readline()
    kind, text = line[:1], line[1:-2].decode()
    if kind == b"-":
        raise Refusal(text)
    if kind == b"+":
        return text
    if kind == b":":
        return int(text)
    if int(text) < 0:
        return None
    return replies.read(int(text) + 2)[:-2] if kind == b"$" else [_read(replies) for _ in range(int(text))]


class Valkey(Server):
    """`settings` are the server's, with _ for -. With an `authority`, `tls_port` wants a client certificate."""

    def __init__(self, folder, product="valkey", authority=None, **settings):
        folder.mkdir(parents=True, exist_ok=True)
        self.port, self.password = free_port(), settings.get("requirepass")
        self.host = f"127.0.0.1:{self.port}"
        self.url = f"{product}://{self.host}"
        settings |= {"bind": "127.0.0.1", "port": self.port, "dir": folder, "save": "", "repl_diskless_sync_delay": 0}
        if authority:
            self.tls_port, (certificate, key) = free_port(), authority.issue(f"valkey-{self.port}")
            settings |= {"tls_port": self.tls_port, "tls_ca_cert_file": authority.bundle}
            settings = {"tls_cert_file": certificate, "tls_key_file": key} | settings
        words = [word for name, value in settings.items() for word in (f"--{name.replace('_', '-')}", value)]
        super().__init__([program("server", product), *words], lambda: accepts(self.port))

    def call(self, *command):
        with socket.create_connection(("127.0.0.1", self.port), 60) as link, link.makefile("rb") as replies:
            for each in [("AUTH", self.password), command] if self.password else [command]:
                words = [word if isinstance(word, bytes) else str(word).encode() for word in each]
                link.sendall(b"*%d\r\n" % len(words) + b"".join(b"$%d\r\n%s\r\n" % (len(w), w) for w in words))
                reply = _read(replies)
        return reply

    def info(self, name, section="everything"):
        return dict(line.split(":", 1) for line in self.call("INFO", section).decode().split() if ":" in line).get(name)

    def record_of(self, key):
        """The name of the key that holds a chunk's checksum."""
        [name] = self.call("KEYS", f"{key}#ferry-crc*")
        return name

    @contextlib.contextmanager
    def frozen(self):
        self.process.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self.process.send_signal(signal.SIGCONT)


class ValkeyCluster(contextlib.ExitStack):
    """Three primaries, each with a replica if asked. It fails over only when told to, however slow the machine is."""

    def __init__(self, folder, has_replicas=True, **settings):
        super().__init__()
        settings |= {"cluster_enabled": "yes", "cluster_require_full_coverage": "no", "cluster_node_timeout": 600_000}
        settings |= {"cluster_allow_replica_migration": "no", "cluster_ping_interval": 100}
        self.nodes, bus_ports = [], [free_port() for _ in range(6 if has_replicas else 3)]
        for number, bus_port in enumerate(bus_ports):
            node = self.enter_context(Valkey(folder / str(number), cluster_port=bus_port, **settings))
            node.id, node.bus_port = node.call("CLUSTER", "MYID").decode(), bus_port
            node.call("CLUSTER", "SET-CONFIG-EPOCH", number + 1)
            self.nodes.append(node)
        self.primaries, self.replicas = self.nodes[:3], self.nodes[3:]
        for number, node in enumerate(self.primaries):
            node.call("CLUSTER", "ADDSLOTSRANGE", SLOTS * number // 3, SLOTS * (number + 1) // 3 - 1)
        for node, other in itertools.combinations(self.nodes, 2):
            node.call("CLUSTER", "MEET", "127.0.0.1", other.port, other.bus_port)
        eventually(lambda: all(self._is_ready(node) for node in self.nodes), 90)
        for primary, replica in zip(self.primaries, self.replicas, strict=False):
            replica.call("CLUSTER", "REPLICATE", primary.id)
        eventually(lambda: all(replica.info("master_link_status") == "up" for replica in self.replicas), 90)
        eventually(
            lambda: all(n.call("CLUSTER", "NODES").count(b"slave") == len(self.replicas) for n in self.nodes), 90
        )
        self.url = "valkey://" + ",".join(node.host for node in self.primaries[:2])

    def _is_ready(self, node):
        known = node.call("CLUSTER", "NODES").decode()
        has_all = all(other.id in known for other in self.nodes) and len(node.call("CLUSTER", "SLOTS")) == 3
        return has_all and b"cluster_state:ok" in node.call("CLUSTER", "INFO")

    def slot(self, key):
        return self.primaries[0].call("CLUSTER", "KEYSLOT", key)

    def shard(self, key):
        """Which of the primaries had the key's slot at first."""
        return sum(self.slot(key) >= SLOTS * number // 3 for number in (1, 2))

    def begin_move(self, slot, source, target):
        target.call("CLUSTER", "SETSLOT", slot, "IMPORTING", source.id)
        source.call("CLUSTER", "SETSLOT", slot, "MIGRATING", target.id)

    def move_keys(self, source, target, *keys):
        source.call("MIGRATE", "127.0.0.1", target.port, "", 0, 60_000, "REPLACE", "KEYS", *keys)

    def finish_move(self, slot, source, target):
        """One key at a time, so that a chunk and its checksum are apart for a while."""
        while keys := source.call("CLUSTER", "GETKEYSINSLOT", slot, 1):
            self.move_keys(source, target, *keys)
        for node in target, source:
            node.call("CLUSTER", "SETSLOT", slot, "NODE", target.id)
