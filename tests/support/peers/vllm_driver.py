"""vLLM's real tiering manager and CPU tier, called as its scheduler calls them. The test plays the GPU's copies."""

import dataclasses
import hashlib
import itertools
import tempfile
import time
import uuid
from pathlib import Path
from unittest import mock

import numpy as np
import tiny_models
from vllm import EngineArgs, SamplingParams
from vllm.config import VllmConfig
from vllm.platforms import CpuArchEnum
from vllm.platforms.cpu import CpuPlatform
from vllm.v1.engine.core import CheckpointState, EngineCore
from vllm.v1.kv_offload import config
from vllm.v1.kv_offload.base import LookupResult, ReqContext, ScheduleEndContext, StoreTrigger, make_offload_key
from vllm.v1.kv_offload.tiering.spec import TieringOffloadingSpec
from vllm.v1.request import Request

_requests, _folder = itertools.count(), tempfile.TemporaryDirectory()
MODEL = tiny_models.model(Path(_folder.name))


def prompt(count, name="a"):
    return [make_offload_key(hashlib.sha256(f"{name}{index}".encode()).digest(), 0) for index in range(count)]


class Core(EngineCore):
    """With vLLM's resolved configuration, and no workers. It calls the manager where the real one's scheduler does."""

    def __init__(self, arguments, spec, while_loading):
        given = EngineArgs(**{"model": MODEL, "skip_tokenizer_init": True} | arguments)
        # Only workers need Triton, without which vLLM refuses x86 and drafts.
        not_x86 = mock.patch.object(CpuPlatform, "get_cpu_architecture", return_value=CpuArchEnum.ARM)
        with not_x86, mock.patch.object(VllmConfig, "_validate_model_runner"):
            self.vllm_config = given.create_engine_config()
        self.model_executor, self.scheduler = mock.Mock(), mock.Mock(has_unfinished_requests=lambda: False)
        self._checkpoint_state, self._kv_cache_reclaimable = CheckpointState.RUNNING, False
        self.mm_receiver_cache = None
        if while_loading:
            # A file's time is that of the last tick.
            time.sleep(0.02)
            while_loading()
        self.manager = spec.get_manager()

    def add_request(self, request):
        self.manager.on_new_request(context := ReqContext(request.request_id))
        return context


class Engine:
    def __init__(
        self,
        tier,
        size=1 << 16,
        rows=32,
        arguments=None,
        dtype="bfloat16",
        parallel=None,
        while_loading=None,
        **changes,
    ):
        one = config.OffloadingParallelConfig(0, 1, 1, 1, 1, 1, 1, 0, 1, None, False)
        settings = config.OffloadingConfig(
            groups=(config.OffloadingGroupConfig(16, ("layer.0", "layer.1"), 0),),
            worker_kv_bytes_per_block=size,
            enable_kv_cache_events=False,
            extra_config={"cpu_bytes_to_use": rows * size, "secondary_tiers": [tier]},
            engine_id=uuid.uuid4().hex,
            model=config.OffloadingModelConfig("org/model", dtype),
            cache=config.OffloadingCacheConfig(16, 1),
            parallel=dataclasses.replace(one, **parallel or {}),
        )
        self.core = Core(
            arguments or {}, TieringOffloadingSpec(dataclasses.replace(settings, **changes)), while_loading
        )
        self.manager, self.lora = self.core.manager, None

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.manager.shutdown()

    def _rows(self):
        view = self.manager.primary_tier.get_kv_memoryview()
        return np.frombuffer(view, np.uint8).reshape(len(view), -1)

    def begin(self):
        request = Request(str(next(_requests)), [0], SamplingParams(max_tokens=1), None, lora_request=self.lora)
        return self.core.add_request(request)

    def step(self, *live):
        self.manager.on_schedule_end(ScheduleEndContext((), (), live))
        time.sleep(0.0005)

    def store(self, keys, chunks):
        context, trigger = self.begin(), StoreTrigger.ON_COMPUTE
        while self.manager.lookup(keys[0], context) is LookupResult.RETRY:
            self.step()
        plan = self.manager.prepare_store(keys, context, trigger=trigger)
        for key, row in zip(plan.keys_to_store, plan.store_spec.chunk_ids, strict=True):
            self._rows()[row] = chunks[keys.index(key)]
        self.manager.complete_store(plan.keys_to_store, context, trigger=trigger)
        self.manager.on_request_finished(context)
        while self.manager.has_pending_work():
            self.step()

    def forget(self):
        """Empties the CPU tier."""
        self.core.reset_prefix_cache(reset_connector=True)
        self.manager.reset_cache()
        self.manager.on_reset_flushed()
        self._rows()[:] = 0

    def load(self, keys):
        """The leading chunks that reach the CPU tier. `seconds` is how long that took."""
        context, start = self.begin(), time.perf_counter()
        while True:
            answers = (self.manager.lookup(key, context) for key in keys)
            leading = list(itertools.takewhile(lambda answer: answer is not LookupResult.MISS, answers))
            if leading and LookupResult.RETRY not in leading:
                self.manager.commit_hits(keys[: len(leading)], context)
            if set(leading) <= {LookupResult.HIT}:
                break
            self.step(context.req_id)
        self.seconds, hits = time.perf_counter() - start, keys[: len(leading)]
        chunks = self._rows()[self.manager.prepare_load(hits, context).chunk_ids]
        self.manager.complete_load(hits, context)
        self.manager.on_request_finished(context)
        self.step()
        return chunks
