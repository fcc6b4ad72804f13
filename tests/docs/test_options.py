"""docs/options.md lists exactly the options that the library takes, with their defaults."""

import os
import re
from collections import defaultdict

from support import ROOT, checkpoint, cli, cluster, fs, mq
from support.abi import Runtime, captured_log
from support.kv import Kv
from support.processes import free_port
from support.tokens import Keys

PAGE = (ROOT / "docs" / "options.md").read_text()
# Sections that are for no call, and that others include.
SHARED = {"store", "mq"}


def rows(text):
    """(name, default) of each option in the tables. A tier's own options are logged without `tier.NAME`."""
    found = re.findall(r"^\| (`.*?`) \|(?: `([^`]*)`)? \|", text.replace("`tier.NAME.t", "`t"), re.MULTILINE)
    return [(name, default or "none") for names, default in found for name in re.findall(r"`(\w+)`", names)]


def documented():
    """A paragraph that starts with "Also takes" names other sections, and options that mean what they first did."""
    parts = re.split(r"^#+ `(\w+)`: ", PAGE, flags=re.MULTILINE)
    sections, first = dict(zip(parts[1::2], parts[2::2], strict=True)), dict(reversed(rows("".join(parts[1:]))))

    def options(name):
        if name not in sections:
            return {(name, first[name])}
        paragraphs = sections[name].split("\n\n")
        assert all(len(rows(table)) == len(set(rows(table))) for table in paragraphs)
        others = re.findall(r"`(\w+)`", "".join(text for text in paragraphs if text.startswith("Also takes")))
        return set(rows(sections[name])).union(*map(options, others))

    return {owner: options(owner) for owner in sections.keys() - SHARED}


def use_everything(folder):
    """Makes every call that takes options, in each form that changes which it takes. Only the parsing matters."""
    runtime, nowhere = Runtime(), f"127.0.0.1:{free_port()}"
    remote = {"endpoint": f"http://{nowhere}"}
    stores = {"s3://anonymous@b": remote, "gs://anonymous@b": remote, "mem://b": {}}
    stores["azure://c@account.blob.core.windows.net"] = remote | {"sas_token": "sig=x"}
    for url, options in stores.items():
        for kind in (Kv, fs.Fs, fs.ObjectCache):
            kind(runtime, url, **options)
    Kv(runtime, f"valkey://{nowhere}")
    Kv(runtime, f"cache://{folder}/cache", max_bytes="1MiB", **{"tier.front": "mem://front"})
    for options in ({"hash": "builtin"}, {"hash": "sha256_cbor"}, {"format": "connector", "dtype": "half"}):
        Keys([], model="m", **options)

    files = fs.Fs(runtime, "mem://b")
    files.write("f", b"").ok()
    files.download("", folder / "tree").wait()
    files.pull_model("", folder / "model").wait()
    files.model_identity().wait()
    files.pull_lora("base:adapter", cache=folder).wait()
    fs.model_folder("org/m", cache=folder)
    fs.lora_folder("mem://b", "base:adapter", cache=folder)
    checkpoint.Writer(files, "w")
    checkpoint.Reader(files, "f")
    checkpoint.read_ranges(files, [])
    saved = checkpoint.Checkpoint(files, "saved")
    for strategy in ({"strategy": "hex"}, {"strategy": "round_robin", "prefix": "p"}):
        checkpoint.prefix(0, 1, **strategy)
        generation = saved.begin()
        saved.save(generation, [], **strategy).ok()
    saved.commit(generation).ok()
    saved.open()
    saved.prune().ok()

    mq.Server(runtime)
    mq.Client(runtime, f"tcp://{nowhere}")
    for scheme in ("http", "etcd"):
        cluster.Cluster(runtime, f"{scheme}://{nowhere}")
    server = cluster.Cluster.serve(runtime)
    for kind in (cluster.Watch, cluster.Router, cluster.Worker):
        kind(server, "name")


def test_the_options_page_is_true(tmp_path):
    with captured_log() as log:
        use_everything(tmp_path)
    taken = defaultdict(set)
    for owner, name, default in re.findall(r"^(\w+) option (\w+) defaults to (.*)$", "\n".join(log), re.MULTILINE):
        taken[owner].add((name, default))
    source = "".join(path.read_text() for path in (ROOT / "src" / "ffi").rglob("*.rs"))
    pages = documented()
    assert set(taken) == set(re.findall(r'options\("(\w+)"', source)) == set(pages)
    assert {owner: taken[owner] ^ pages[owner] for owner in taken if taken[owner] != pages[owner]} == {}


def test_the_common_options_are_where_their_table_says():
    pages, common = documented(), re.findall(r"^\| (`.*`) \| \[`(\w+)`\]", PAGE, re.MULTILINE)
    assert len(common) > 10
    for names, owner in common:
        known = {name for name, _ in pages["fs" if owner == "store" else owner]}
        assert set(re.findall(r"`(\w+)`", names)) <= known


def test_the_command_gives_each_option_to_the_handle_that_takes_it(tmp_path):
    pages, store = documented(), fs.write_tree(tmp_path / "store", {"f": b"x"})
    names = {name for name, _ in pages["runtime"] | (pages["fs"] ^ pages["kv"])}
    with captured_log() as log:
        Kv(runtime := Runtime(), store), fs.Fs(runtime, store)
    taken = dict(re.findall(r"option (\w+) defaults to (.*)", "\n".join(log)))
    values = {"max_descriptors": 100, "max_backlog": "1MiB", "group": os.getegid(), "bulk_rate": "1GiB"}
    options = {name: values.get(name, taken[name]) for name in names & set(taken) - {"timeout"}}
    assert len(options) > 20
    for command in "ls", "doctor":
        cli.ferry(command, store, options=options)
