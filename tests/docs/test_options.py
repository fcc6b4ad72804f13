"""docs/options.md lists exactly the options that the library takes, with their defaults."""

import os
import re
from collections import defaultdict

from support import ROOT, checkpoint, cli, cluster, fs, mq
from support.abi import Runtime, captured_log
from support.kv import Kv
from support.processes import free_port
from support.tokens import Keys

# Which sections hold the options of an owner, besides its own.
ALSO = {"kv": ["store"], "fs": ["store"], "object_cache": ["fs", "store"]}


def documented():
    sections = defaultdict(set)
    for section in (ROOT / "docs" / "options.md").read_text().split("\n## `")[1:]:
        for table in section.split("\n\n"):
            rows = re.findall(r"^\| `(\w+)` \| `([^`]*)` \|", table, re.MULTILINE)
            assert sorted(rows) == sorted(set(rows))
            sections[section.split("`")[0]] |= set(rows)
    return {
        owner: sections[owner].union(*map(sections.get, ALSO.get(owner, []))) for owner in set(sections) - {"store"}
    }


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


def test_links_between_pages_lead_somewhere():
    pages = [*ROOT.glob("*.md"), *(ROOT / "docs").glob("*.md")]
    links = [(page, link) for page in pages for link in re.findall(r"\]\(([\w./-]+)(?:#[\w-]*)?\)", page.read_text())]
    assert links and [(page.name, link) for page, link in links if not (page.parent / link).exists()] == []
