"""What every command does with terminals, pipes, signals and mistakes."""

import contextlib
import os
import pty
import re
import shlex
import signal
import subprocess

import pytest

from support import ROOT
from support.abi import lib, text
from support.cli import FERRY, ferry, flags, rows
from support.fs import Fs, write_tree
from support.kv import MIB, Kv, noise
from support.processes import free_port, run

COMMANDS = ["doctor", "ls", "du", "cp", "rm", "pull", "push", "verify", "gc", "bench", "llama", "completions"]


class Terminal:
    def __init__(self, *arguments):
        self.master, slave = pty.openpty()
        command, self.shown = ["setsid", "--ctty", "--wait", FERRY, *arguments], b""
        self.process = subprocess.Popen(
            command, stdin=slave, stdout=slave, stderr=slave, env=os.environ | {"TERM": "xterm"}
        )
        os.close(slave)

    def read_until(self, pattern):
        while not re.search(pattern, self.shown):
            self.shown += os.read(self.master, 4096)

    def finish(self):
        with contextlib.suppress(OSError):
            self.read_until(b"(?!)")
        os.close(self.master)
        return self.process.wait()


@pytest.mark.parametrize("command", COMMANDS)
def test_help_has_examples_whose_flags_exist(command):
    usage, examples = ferry(command, "--help").stdout.split("Examples:")
    assert f"ferry {command} " in examples
    assert all(re.search(rf" {flag}\b", usage) for flag in re.findall(r" (--?[a-zA-Z][\w-]*)", examples))


def test_the_version_is_the_librarys():
    assert ferry("--version").stdout == f"ferry {text(lib.ferry_version())}\n"


def test_completions_work_in_bash():
    script = f"source <({shlex.quote(str(FERRY))} completions bash); COMP_WORDS=(ferry gc --dr) COMP_CWORD=2"
    assert run("bash", "-c", f"{script}; _ferry ferry --dr gc; echo $COMPREPLY").stdout == "--dry-run\n"


def test_exit_codes(s3_store, tmp_path):
    options = s3_store.options
    ferry("gc", s3_store.url, code=2)
    assert "'endpoint'" in ferry("ls", s3_store.url, options={"endpiont": "x"}, code=2).stderr
    ferry("ls", tmp_path / "missing", code=3)
    ferry("ls", s3_store.url, options=options | {"secret_access_key": "wrong"}, code=4)
    nowhere = options | {"endpoint": f"http://127.0.0.1:{free_port()}", "max_attempts": 1}
    done = ferry("--json", "ls", s3_store.url, options=nowhere, code=5)
    assert done.stdout == "" and '"status":"UNAVAILABLE"' in done.stderr


def test_one_options_file_serves_every_command(s3_store, ram_folder, tmp_path):
    """It has every option of the runtime, and of KV handles and filesystems, that has a default."""
    page = (ROOT / "docs" / "options.md").read_text()
    tables = [page.split(f"## `{name}`")[1].split("\n#")[0] for name in ("runtime", "kv", "fs")]
    tables += [page.split(f"\n### {name}")[1].split("\n#")[0] for name in ("[GPU memory]", "Object stores")]
    defaults = dict(re.findall(r"^\| `(\w+)` \| `(?!none)([^`]*)` \|", "\n".join(tables), re.MULTILINE))
    tiers = {
        "tier.ram": f"cache://{ram_folder}",
        "tier.ram.max_bytes": "1MiB",
        "write": "behind",
        "max_backlog": "1MiB",
    }
    lines = [f"{name}={value}\n" for name, value in (defaults | s3_store.options | tiers).items()]
    (file := tmp_path / "kv.conf").write_text("".join(lines))
    ferry("cp", file, f"{s3_store.url}/", options={"options_file": file})
    for command in "ls", "du", "verify":
        ferry(command, s3_store.url, options={"options_file": file})
    said = ferry("doctor", s3_store.url, options={"options_file": file}, code=1).stdout
    assert said.count("FAIL") == 1 and f"{file}, line" in said
    assert len(defaults) > 15 and not ram_folder.exists()


def test_names_never_reach_a_terminal_as_control_codes(runtime, ram_cache_store):
    model = "a\x1b]0;title\x07\x9b2J\r\n\x7f\u202ez"
    Kv(runtime, url := ram_cache_store.url, max_bytes="1MiB").put({(key := f"{model}@1@0@ab@half"): b"1"}).ok()
    for command in ["ls"], ["du"], ["rm", "-r", "-n"], ["ls", "--json"], ["rm", "--key", f"{model}?"]:
        done = ferry(*command, url, code=None)
        assert "]0;title\\u" in done.stdout + done.stderr
        assert all(line.isprintable() for line in (done.stdout + done.stderr).split("\n"))
    assert rows("ls", url)[0]["name"] == key


def test_a_closed_pipe_ends_it_quietly(tmp_path):
    write_tree(tmp_path, {f"{index:0200}": b"" for index in range(1500)})
    with subprocess.Popen([FERRY, "ls", tmp_path], stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.readline()
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", 128 + signal.SIGPIPE)


def test_a_bar_shows_only_on_a_terminal_and_ctrl_c_leaves_no_part(runtime, s3_store, proxied_store, proxy, tmp_path):
    Fs(runtime, proxied_store.url, **proxied_store.options).put({"m/weights": noise(MIB)})
    command = ["cp", "-r", f"{proxied_store.url}/m", *flags(proxied_store.options)]
    assert ferry(*command, tmp_path / "quiet").stderr == ""
    proxy.rule = lambda exchange: "weights" in exchange.path and exchange.stall()
    terminal = Terminal(*command, tmp_path / "out")
    terminal.read_until(rb"0 B/1\.00 MiB")
    os.write(terminal.master, b"\x03")
    assert terminal.finish() == 128 + signal.SIGINT
    assert [path.name for path in (tmp_path / "out").rglob("*") if path.is_file() and "lock" not in path.name] == []


def test_an_interrupted_upload_is_aborted(minio, bucket, proxied_store, proxy):
    """While it waits for more input."""
    command = [FERRY, "cp", "-", f"{proxied_store.url}/file", *flags(proxied_store.options)]
    proxy.rule = lambda exchange: exchange.step == "part" and exchange.hold()
    with subprocess.Popen(command, stdin=subprocess.PIPE) as process:
        process.stdin.write(noise(17 * MIB))
        process.stdin.flush()
        proxy.await_held()
        proxy.release()
        process.terminate()
        assert process.wait(60) == 128 + signal.SIGTERM
    assert minio.unfinished_uploads(bucket, "file") == []
    assert minio.s3.list_objects_v2(Bucket=bucket)["KeyCount"] == 0


def test_an_interrupted_bench_removes_its_chunks(minio, bucket, proxied_store, proxy):
    proxy.rule = lambda exchange: exchange.method == "GET" and "bench" in exchange.path and exchange.stall()
    terminal = Terminal("bench", proxied_store.url, "--size", "1KiB", "--count", "20", *flags(proxied_store.options))
    proxy.await_held()
    os.write(terminal.master, b"\x03")
    assert terminal.finish() == 128 + signal.SIGINT
    assert proxy.count("PUT") == 20 and minio.s3.list_objects_v2(Bucket=bucket)["KeyCount"] == 0


def test_an_interrupted_push_says_to_push_again(proxied_store, proxy, tmp_path):
    write_tree(tmp_path, {"config.json": b"{}", "weights": b"1"})
    proxy.rule = lambda exchange: "weights" in exchange.path and exchange.stall()
    terminal = Terminal("push", tmp_path, proxied_store.url, *flags(proxied_store.options))
    proxy.await_held()
    os.write(terminal.master, b"\x03")
    assert terminal.finish() == 128 + signal.SIGINT and b"push again" in terminal.shown


def test_a_mistake_is_told_the_way_round(s3_store, ram_folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert "Hugging Face Hub" in ferry("pull", "org/llama", "out", code=3).stderr
    assert "options_file=PATH" in ferry("ls", "-o", "kv.conf", code=2).stderr
    options = s3_store.options | {"max_bytes": "1MiB"}
    assert "-O the dest" in ferry("cp", "-r", s3_store.url, f"cache://{ram_folder}", options=options, code=2).stderr
    said = ferry("llama", "--store", "store", "no-such-server", "-m", "model", "-o", "its-own", code=3).stderr
    assert said.startswith("ferry: no-such-server is not on PATH") and not list(tmp_path.iterdir())
    said = ferry("llama", "--store", f"cache://{ram_folder}", "true", "-m", "model", "--port", 0, code=2).stderr
    assert "needs the option max_bytes" in said
