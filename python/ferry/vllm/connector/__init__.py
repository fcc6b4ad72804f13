"""FerryConnector moves KV between vLLM's own blocks and Ferry's tiers.

vLLM makes one in its scheduler, which decides what moves and holds the blocks meanwhile, and one in each worker, which
looks up and moves that rank's chunks.
"""

from typing import Any

from .. import fitting_vllm

with fitting_vllm():
    from vllm.distributed.kv_transfer.kv_connector.v1.base import (
        KVConnectorBase_V1,
        KVConnectorRole,
        KVConnectorTransferResults,
        SupportsHMA,
    )

    from ..metrics import FerryPromMetrics, FerryStats
    from .groups import Groups
    from .messages import Plan, Report
    from .scheduler import Scheduler
    from .worker import Worker


class FerryConnector(KVConnectorBase_V1, SupportsHMA):
    """Its extra config has the settings of FerryTier, and may have `chunk_tokens` and `layerwise`."""

    def __init__(self, vllm_config: Any, role: KVConnectorRole, kv_cache_config: Any):
        with fitting_vllm():
            super().__init__(vllm_config, role, kv_cache_config)
            options = dict(self._kv_transfer_config.kv_connector_extra_config)
            if not options.get("url"):
                raise ValueError('FerryConnector needs "url" in kv_connector_extra_config')
            namespace, is_layerwise = options.pop("namespace", ""), _take_layerwise(options)
            groups = Groups(vllm_config, kv_cache_config, _take_chunk_tokens(options), is_layerwise)
            if role == KVConnectorRole.SCHEDULER:
                self._scheduler = Scheduler(vllm_config, groups, namespace, options)
            else:
                self._worker = Worker(vllm_config, kv_cache_config, groups, options)

    @property
    def requires_kv_delivery(self) -> bool:
        return False

    @classmethod
    def requires_piecewise_for_cudagraph(cls, extra_config: dict[str, Any]) -> bool:
        return _take_layerwise(dict(extra_config))

    @classmethod
    def build_kv_connector_stats(cls, data: dict[str, Any] | None = None) -> FerryStats:
        return FerryStats(data or {})

    @classmethod
    def build_prom_metrics(cls, *arguments: Any, **named: Any) -> FerryPromMetrics:
        return FerryPromMetrics(*arguments, **named)

    def get_kv_connector_stats(self) -> FerryStats | None:
        return self._worker.stats() if self.role == KVConnectorRole.WORKER else None

    def shutdown(self) -> None:
        (self._scheduler if self.role == KVConnectorRole.SCHEDULER else self._worker).close()

    # In the scheduler.

    def bind_kv_cache_manager(self, kv_cache_manager: Any) -> None:
        self._scheduler.bind(kv_cache_manager)

    def on_new_request(self, request: Any) -> None:
        self._scheduler.begin(request)

    def get_num_new_matched_tokens(self, request: Any, num_computed_tokens: int) -> tuple[int | None, bool]:
        tokens = self._scheduler.match(request, num_computed_tokens)
        return tokens, bool(tokens) and not self._scheduler.groups.is_layerwise

    def update_state_after_alloc(self, request: Any, blocks: Any, num_external_tokens: int) -> None:
        self._scheduler.admit(request, num_external_tokens)

    def build_connector_meta(self, scheduler_output: Any) -> Plan:
        return self._scheduler.plan(scheduler_output)

    def update_connector_output(self, connector_output: Any) -> None:
        if report := connector_output.kv_connector_worker_meta:
            self._scheduler.take(report)

    def request_finished(self, request: Any, block_ids: Any) -> tuple[bool, None]:
        self._scheduler.end(request)
        return False, None

    request_finished_all_groups = request_finished

    def has_pending_block_frees(self) -> bool:
        return self._scheduler.saves.hurry()

    def has_pending_push_work(self) -> bool:
        return self._scheduler.saves.is_busy()

    # In each worker.

    def register_kv_caches(self, kv_caches: dict[str, Any]) -> None:
        with fitting_vllm():
            self._worker.register(kv_caches)

    def bind_connector_metadata(self, connector_metadata: Plan) -> None:
        super().bind_connector_metadata(connector_metadata)
        self._worker.begin_step(connector_metadata)

    def start_load_kv(self, forward_context: Any, **kwargs: Any) -> None:
        self._worker.start_loads()

    def wait_for_layer_load(self, layer_name: str) -> None:
        self._worker.await_layer(layer_name)

    def save_kv_layer(self, layer_name: str, kv_layer: Any, attn_metadata: Any, **kwargs: Any) -> None:
        """A chunk has every layer, so it is saved after the forward pass."""

    def wait_for_save(self) -> None:
        self._worker.start_saves(self._get_connector_metadata().saves)

    def get_transfer_results(self, finished_req_ids: set[str]) -> KVConnectorTransferResults:
        loaded, failed = self._worker.collect()
        return KVConnectorTransferResults(finished_recving=loaded, failed_recving=failed)

    def get_block_ids_with_load_errors(self) -> set[int]:
        return self._worker.take_bad_blocks()

    def build_connector_worker_meta(self) -> Report | None:
        return self._worker.take_report()


def _take_layerwise(options: dict[str, Any]) -> bool:
    if (text := str(given := options.pop("layerwise", False)).strip().lower()) not in ("true", "false"):
        raise ValueError(f"layerwise is {given!r}, but must be true or false")
    return text == "true"


def _take_chunk_tokens(options: dict[str, Any]) -> int:
    if not (text := str(given := options.pop("chunk_tokens", 256)).strip()).isdecimal() or not int(text):
        raise ValueError(f"chunk_tokens is {given!r}, but must be a whole number above 0")
    return int(text)
