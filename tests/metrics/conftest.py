import sys

import pytest

from support import tools

sys.path.append(str(tools.pip("prometheus-client", "--no-deps", "prometheus_client==0.27.0")))
from prometheus_client.parser import text_string_to_metric_families  # noqa: E402


class Scraper:
    """Reads a runtime's metrics with Prometheus's own parser."""

    def __init__(self, runtime):
        self.runtime = runtime

    def families(self):
        return list(text_string_to_metric_families(self.runtime.metrics()))

    def by(self, label, name, **labels):
        """The values of a sample that are not zero, by one label, among those that have the other `labels`."""
        found = {}
        for sample in (sample for family in self.families() for sample in family.samples):
            if sample.name == f"ferry_{name}" and sample.value and labels.items() <= sample.labels.items():
                key = sample.labels.get(label)
                found[key] = found.get(key, 0) + sample.value
        return found

    def total(self, name, **labels):
        assert any(sample.name == f"ferry_{name}" for family in self.families() for sample in family.samples), name
        return sum(self.by(None, name, **labels).values())


@pytest.fixture
def scraper(runtime):
    return Scraper(runtime)
