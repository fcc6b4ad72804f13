"""Keeps the metrics in docs/operations.md true."""

import re

from support import ROOT, mq
from support.checkpoint import Checkpoint, Reader, Tensor, Writer
from support.cluster import Cluster, Router, Worker
from support.cuda import DeviceMemory
from support.fs import Fs, ObjectCache
from support.kv import Kv
from support.processes import free_port

PAGE = (ROOT / "docs" / "operations.md").read_text()
ROWS = re.findall(r"^\| `(ferry_\w+)` \| (\w+) \|(.*?)\| (.*) \|$", PAGE, re.MULTILINE)


def use_everything(runtime, folder):
    nowhere = f"127.0.0.1:{free_port()}"
    memory = DeviceMemory(10)
    Kv(runtime, "mem://kv").put({"k": memory.span()}).ok()
    Kv(runtime, "s3://bucket", endpoint=f"http://{nowhere}")
    Kv(runtime, "gs://bucket", endpoint=f"http://{nowhere}")
    Kv(runtime, f"valkey://{nowhere}")
    Kv(runtime, "mem://kv", write="behind", **{"tier.disk": f"cache://{folder}/cache", "tier.disk.max_bytes": "1MiB"})

    fs = Fs(runtime, "mem://fs")
    Writer(fs, "stream").finish().ok()
    Reader(fs, "stream").read(1)
    ObjectCache(runtime, "mem://fs")
    checkpoint = Checkpoint(fs, "run")
    generation = checkpoint.begin()
    checkpoint.save(generation, [Tensor("w", b"data", None, "U8", (4,))]).ok()
    checkpoint.commit(generation).ok()
    checkpoint.open().read()

    with mq.Server(runtime).on("echo", 1, mq.echo).start() as server, mq.Client(runtime, server.url) as client:
        assert client.call("unknown").wait() == "UNSUPPORTED"

    cluster = Cluster.serve(runtime)
    Worker(cluster, "c")
    Router(cluster, "c").batch()
    Cluster(runtime, f"etcd://{nowhere}")


def test_the_table_has_every_metric_with_its_type_and_labels(runtime, scraper, tmp_path):
    use_everything(runtime, tmp_path)
    actual = {}
    for family in scraper.families():
        assert family.documentation.endswith(".")
        labels = {label for sample in family.samples for label in sample.labels} - {"le"}
        actual[family.name + "_total" * (family.type == "counter")] = (family.type, labels)
    assert actual == {name: (kind, set(re.findall(r"\w+", labels))) for name, kind, labels, _ in ROWS}

    for name, _, _, meaning in ROWS:
        samples = [sample for family in scraper.families() for sample in family.samples if sample.name == name]
        for label, value in (pair for sample in samples for pair in sample.labels.items()):
            if label not in ("operation", "status", "tier"):
                assert f"`{value}`" in (PAGE if label == "service" else meaning), name


def test_the_source_and_the_queries_name_no_other_metric():
    sources = [path for path in (ROOT / "src").rglob("*.rs") if "ffi" not in path.relative_to(ROOT).parts]
    listed = {row[0] for row in ROWS}
    assert {name for path in sources for name in re.findall(r'"(ferry_\w+)"', path.read_text())} == listed
    assert {name.removesuffix("_bucket") for name in re.findall(r"rate\((\w+)", PAGE)} <= listed
