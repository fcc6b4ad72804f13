"""Keeps deploy/ true: Prometheus scrapes a real runtime, and runs the alert rules and the dashboard's queries."""

import collections
import contextlib
import functools
import http.server
import json
import os
import re
import socket
import threading
import time
import urllib.error
import urllib.parse
import urllib.request

import pytest

from support import ROOT, cache, paged, tools
from support.abi import lib
from support.kv import KIB, Kv, noise
from support.processes import Server, eventually, free_port

ALERTS = ROOT / "deploy" / "prometheus-alerts.yml"
DASHBOARD = json.loads((ROOT / "deploy" / "grafana-dashboard.json").read_text())
TARGETS = [target for panel in DASHBOARD["panels"] for target in panel["targets"]]
VARIABLES = {variable["name"]: variable for variable in DASHBOARD["templating"]["list"]}


class Prometheus(Server):
    def __init__(self, folder, target_port):
        self.host = f"127.0.0.1:{free_port()}"
        settings = {
            "global": {"scrape_interval": "500ms", "evaluation_interval": "200ms"},
            "rule_files": [str(ALERTS)],
            "scrape_configs": [{"job_name": "server", "static_configs": [{"targets": [f"127.0.0.1:{target_port}"]}]}],
        }
        (folder / "settings.yml").write_text(json.dumps(settings))
        program = tools.conda("prometheus", "prometheus=2.34.0") / "bin" / "prometheus"
        flags = [f"--config.file={folder}/settings.yml", f"--storage.tsdb.path={folder}/data"]
        super().__init__([program, *flags, f"--web.listen-address={self.host}"], self._is_ready)

    def _is_ready(self):
        with contextlib.suppress(urllib.error.URLError):
            return self.rules()

    def await_scrape(self):
        now = time.time()
        eventually(lambda: self.query(f"timestamp(up) > {now} and up == 1"), 90)

    def ask(self, path, **parameters):
        url = f"http://{self.host}/api/v1/{path}?{urllib.parse.urlencode(parameters)}"
        with urllib.request.urlopen(url, timeout=60) as reply:
            return json.load(reply)["data"]

    def query(self, expression, handle=VARIABLES["handle"]["allValue"]):
        """The labels of each series that has a number, with Grafana's variables filled in."""
        values = {"__rate_interval": "5m", "instance": VARIABLES["instance"]["allValue"], "handle": handle}
        found = self.ask("query", query=re.sub(r"\$(\w+)", lambda name: values[name[1]], expression))["result"]
        return [series["metric"] for series in found if series["value"][1] != "NaN"]

    def rules(self):
        return [rule for group in self.ask("rules")["groups"] for rule in group["rules"]]


def as_in_an_engine(runtime):
    """What /metrics shows once the adapters have carried a runtime's metrics there."""
    import prometheus_client

    from ferry import _metrics

    def text():
        _metrics.record(json.loads(json.dumps(changes.take())), {"model_name": "llama", "engine": "0"})
        return prometheus_client.generate_latest().decode()

    changes = _metrics.Changes(runtime)
    return text


@pytest.fixture
def prometheus(request, runtime, tmp_path):
    text = as_in_an_engine(runtime) if getattr(request, "param", None) else runtime.metrics

    class Metrics(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.end_headers()
            self.wfile.write(text().encode())

    with http.server.HTTPServer(("127.0.0.1", 0), Metrics) as target:
        threading.Thread(target=target.serve_forever, daemon=True).start()
        with Prometheus(tmp_path, target.server_port) as server:
            yield server
        target.shutdown()


class Workload:
    def __init__(self, runtime, folder, **options):
        self.open = functools.partial(Kv, runtime, **options)
        self.cache, self.silent = f"cache://{folder}/cache", socket.create_server(("127.0.0.1", 0))
        self.behind = {"write": "behind", "tier.disk": self.cache, "tier.disk.max_bytes": "1MiB"}

    def s3(self, port, **options):
        login = {"access_key_id": "id", "secret_access_key": "secret"}
        return self.open("s3://bucket", endpoint=f"http://127.0.0.1:{port}", max_attempts=1, **login, **options)

    def work(self):
        """Hits, misses, evictions, a conflict and a cancelled tail, none of which deserves an alert."""
        with self.open("mem://kv", **self.behind) as kv:
            for key in "abcdefgh":
                kv.put({key: noise(256 * KIB)}).ok()
                kv.flush().ok()
            for key in "hgfedcba":
                kv.read(key, 256 * KIB)
            kv.exists("a").ok()
            assert kv.put({"a": b"x"}, flags=lib.FERRY_FLAG_CREATE_ONLY).wait() == "CONFLICT"
        with self.open("mem://kv") as kv:
            assert kv.exists("missing", "later", flags=lib.FERRY_FLAG_PREFIX).statuses == ["NOT_FOUND", "CANCELLED"]
            paged.offload(kv, paged.PagedCache(seed=1)).ok()
            paged.restore(kv, paged.PagedCache()).ok()

    def fail(self):
        """A fault for each alert. Those that gauges show last until the next call."""
        with self.open(self.cache) as kv:
            kv.put({"damaged": (content := os.urandom(KIB))}).ok()
            cache.damage(self.cache, content)
            assert kv.get({"damaged": bytearray(KIB)}).wait() == "CORRUPT"
        with self.open("mem://kv", **{"tier.pool": f"valkey://127.0.0.1:{free_port()}"}) as kv:
            kv.exists("a").ok()
        with self.s3(free_port(), write="behind", **{"tier.unpinned": "mem://front"}) as kv:
            kv.put({"lost": b"x"}).ok()
        down = self.s3(free_port(), **self.behind)
        down.put({"stuck": b"x"}).ok()
        assert down.exists(*map(str, range(50))).wait() == "UNAVAILABLE"
        slow = self.s3(self.silent.getsockname()[1], max_connections=1, stall_timeout="60s")
        self.held = [down, slow.exists("a"), slow.exists("b")]


def repeat(prometheus, *actions):
    """A rate needs two scrapes that differ."""
    for _ in range(2):
        for action in actions:
            action()
        prometheus.await_scrape()


def test_the_queries_use_only_names_and_values_that_a_runtime_exposes(runtime, scraper, prometheus, tmp_path):
    workload = Workload(runtime, tmp_path)
    workload.work()
    workload.fail()
    exposed = collections.defaultdict(set)
    for sample in (sample for family in scraper.families() for sample in family.samples):
        exposed[sample.name] |= {*sample.labels, *sample.labels.items()}

    queries = [target["expr"] for target in TARGETS] + [rule["query"] for rule in prometheus.rules()]
    for query in [*queries, VARIABLES["instance"]["query"], VARIABLES["handle"]["query"]]:
        selectors = re.findall(r"(ferry_\w+)(\{.*?\})?", query)
        assert selectors, query
        grouped = set(re.findall(r"\w+", " ".join(re.findall(r"(?:by|on) ?\((.*?)\)", query))))
        for name, matchers in selectors:
            pairs = re.findall(r'(\w+)[=!~]+"(.*?)"', matchers)
            used = {(label, value) for label, values in pairs if label not in VARIABLES for value in values.split("|")}
            assert name in exposed and used | grouped - {"job", *VARIABLES} <= exposed[name], query


@pytest.mark.parametrize(
    ("options", "prometheus"),
    [({}, False), ({"label": "llama"}, False), ({}, True)],
    ids=["unlabelled", "labelled", "in an engine"],
    indirect=["prometheus"],
)
def test_every_panel_has_data(runtime, prometheus, tmp_path, options):
    workload = Workload(runtime, tmp_path, **options)
    repeat(prometheus, workload.work, workload.fail)
    for target in TARGETS:
        query, legend = target["expr"], set(re.findall(r"\{\{(\w+)\}\}", target["legendFormat"]))
        for found in prometheus.query(query), *(prometheus.query(query, handle) for handle in options.values()):
            assert found and all(set(labels) == legend for labels in found), query
        # Only the runtime's own budgets show under any handle.
        assert bool(prometheus.query(query, "another")) == ("ferry_resource_waiters" in query), query


def test_no_alert_is_raised_by_ordinary_work(runtime, prometheus, tmp_path):
    repeat(prometheus, Workload(runtime, tmp_path).work)
    assert [rule["name"] for rule in prometheus.rules() if prometheus.query(rule["query"])] == []


def test_every_alert_is_raised_by_a_fault(runtime, prometheus, tmp_path):
    """One with a `for` is pending, and would fire if the fault lasted that long."""
    workload = Workload(runtime, tmp_path)
    workload.work()
    repeat(prometheus, workload.fail)
    assert [rule["name"] for rule in prometheus.rules() if not prometheus.query(rule["query"])] == []
    eventually(lambda: all(rule["alerts"] for rule in prometheus.rules()))
    for alert in prometheus.ask("alerts")["alerts"]:
        # A template that is wrong, or names a missing label, leaves one of these.
        summary = alert["annotations"]["summary"]
        assert alert["labels"]["instance"] in summary and not re.search(r"<|  | \.", summary), summary
