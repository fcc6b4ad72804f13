"""Servers on loopback, and the programs that the build made."""

import ctypes
import fcntl
import os
import random
import re
import signal
import socket
import subprocess
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Self, TypeVar

from . import BUILD

T = TypeVar("T")

_PR_SET_PDEATHSIG = 1
_prctl = ctypes.CDLL(None).prctl
_ports_given: set[int] = set()
# A process locks byte N of this file when it takes port N, so that parallel tests never get the same one.
_port_locks = os.open(Path(tempfile.gettempdir(), f"ferry-test-ports-{os.getuid()}"), os.O_RDWR | os.O_CREAT, 0o600)


def free_port() -> int:
    """A port below the kernel's range for outgoing connections, so that it stays free while its server is down."""
    while True:
        port = random.SystemRandom().randrange(10000, 32000)
        with socket.socket() as probe:
            try:
                # First, since the probe itself would be in the way of the port's owner.
                fcntl.lockf(_port_locks, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, port)
                probe.bind(("127.0.0.1", port))
            except OSError:
                continue
        if port not in _ports_given:
            _ports_given.add(port)
            return port


def accepts(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def eventually(condition: Callable[[], T], seconds: float = 30) -> T:
    """Polls until condition() is true, and returns its value. The limit only turns a hang into a failure."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.01)
    return value


class Server:
    """A child process that can be stopped and started again, and that dies with the thread that started it."""

    inherited_fds: Sequence[int] = ()

    def __init__(self, command: Sequence[Any], ready: Callable[[], object], env: Mapping[str, str] | None = None):
        self.command, self.ready, self.env = [str(word) for word in command], ready, dict(env or {})
        self.log = tempfile.TemporaryFile()  # noqa: SIM115
        self.start()

    def start(self) -> None:
        self.process = subprocess.Popen(
            self.command,
            env=os.environ | self.env,
            stdin=subprocess.DEVNULL,
            stdout=self.log,
            stderr=self.log,
            start_new_session=True,
            pass_fds=self.inherited_fds,
            preexec_fn=lambda: _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL),
        )
        eventually(lambda: self.process.poll() is not None or self.ready(), 90)
        assert self.process.poll() is None, f"{self.command[0]} exited:\n{self.output()}"

    def output(self) -> str:
        return os.pread(self.log.fileno(), 1 << 24, 0).decode(errors="replace")

    def stop(self) -> None:
        if self.process.poll() is None:
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()


def first_quick_result(attempt: Callable[[], Any], seconds: float) -> Any:
    """For a result that holds only until a timeout of the library's. It fails if the machine is never that quick."""
    for _ in range(30):
        began, result = time.monotonic(), attempt()
        if time.monotonic() - began < seconds:
            return result
    raise AssertionError(f"no attempt took less than {seconds} s")


def example(name: str) -> Path:
    return BUILD / "examples" / name


def run(*command: Any, env: Mapping[str, Any] | None = None, code: int | None = 0, timeout: float = 120) -> Any:
    """Runs a program, checks its exit code unless that is None, and returns the finished process."""
    full_env = os.environ | {name: str(value) for name, value in (env or {}).items()}
    words = [str(word) for word in command]
    done = subprocess.run(words, env=full_env, capture_output=True, text=True, errors="replace", timeout=timeout)
    assert code in (None, done.returncode), f"{words} gave {done.returncode}:\n{done.stdout}\n{done.stderr}"
    return done


def cpp_cases(source: Path) -> list[str]:
    """The names of the TEST cases in a C++ file."""
    cases = re.findall(r"^TEST\((\w+)\)", source.read_text(), re.MULTILINE)
    assert cases, f"{source} has no cases"
    return cases


def run_cpp_case(name: str, **env: Any) -> None:
    done = run(BUILD / "tests" / "ferry_tests", name, env=env)
    assert (done.stdout, done.stderr) == ("case passed\n", "")
