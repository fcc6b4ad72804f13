"""What the scheduler asks of the workers in each step, and what they answer."""

from dataclasses import dataclass, field
from typing import NamedTuple

from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorMetadata, KVConnectorWorkerMetadata


class Chunks(NamedTuple):
    """A run of one group's chunks. Each rank adds its own ending to the keys."""

    group: int
    keys: list[str]
    blocks: list[int]


def key_ending(shard: int, group: int, part: int) -> str:
    return f"-{shard}.{group}.{part}"


class Job(NamedTuple):
    number: int
    request_id: str
    chunks: list[Chunks]


class Result(NamedTuple):
    """One rank's. Tokens count from the start of the job's keys."""

    job: int
    #: The boundary that a lookup found, or the furthest that is worth trying after a load that failed.
    tokens: int | None = None
    branch: int = 0


@dataclass
class Plan(KVConnectorMetadata):
    lookups: list[Job] = field(default_factory=list)
    loads: list[Job] = field(default_factory=list)
    saves: list[Job] = field(default_factory=list)
    cancels: list[int] = field(default_factory=list)
    #: The model has nothing to compute in this step.
    is_idle: bool = False
    #: The engine has no request left.
    may_be_last: bool = False


@dataclass
class Report(KVConnectorWorkerMetadata):
    results: list[Result]

    def aggregate(self, other: "Report") -> "Report":
        return Report(self.results + other.results)
