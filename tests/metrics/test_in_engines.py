"""The adapters carry metrics to an engine as changes, which must add up to what the runtimes say."""

import collections
import json
from unittest import mock

import prometheus_client
from prometheus_client.parser import text_string_to_metric_families

import ferry
from ferry import _metrics


def totals(text, **wanted):
    found = collections.Counter()
    for sample in (sample for family in text_string_to_metric_families(text) for sample in family.samples):
        if wanted.items() <= sample.labels.items() and not sample.name.endswith("_created"):
            labels = {(name, value) for name, value in sample.labels.items() if value and name not in wanted}
            labels = {(name, float(value) if name == "le" else value) for name, value in labels}
            found[sample.name, frozenset(labels)] += sample.value
    return found


def test_the_changes_of_two_workers_add_up_to_every_series_of_both():
    with ferry.Runtime() as first, ferry.Runtime() as second:
        handles = [ferry.Kv("mem://changes", runtime=first, tier={"near": "mem://near"})]
        handles += [ferry.Kv("mem://changes", runtime=runtime, label='a "b"\\\n') for runtime in (first, second)]
        workers = {runtime: _metrics.Changes(runtime) for runtime in (first, second)}
        for step in range(7):
            handles[step % 3].put({str(step): bytes(step)}).check()
            handles[step % 2].exists([str(step), "missing"]).wait()
            expected = collections.Counter()
            for runtime, changes in workers.items():
                # What the runtime said at one moment.
                runtime.metrics = mock.Mock(return_value=ferry.Runtime.metrics(runtime))
                _metrics.record(json.loads(json.dumps(changes.take())), {"model_name": "both", "engine": "0"})
                assert changes.take() == []
                expected.update(totals(runtime.metrics()))
            shown = totals(prometheus_client.generate_latest().decode(), model_name="both", engine="0")
            assert shown.keys() == expected.keys() and len(shown) > 50
            assert all(abs(shown[name] - value) < 1e-9 for name, value in expected.items())
