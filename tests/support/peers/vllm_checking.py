"""vLLM's real engine core and scheduler, on ranks that compute nothing. Each writes a hash of the prompt so far where
a model writes its KV, and checks all that a model would read."""

import copy
import itertools
import zlib
from concurrent.futures import Future
from unittest import mock

import numpy as np
import torch
from vllm import EngineArgs, SamplingParams
from vllm.config import VllmConfig
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.distributed.kv_transfer.kv_connector.v1 import KVConnectorRole
from vllm.multimodal.inputs import MultiModalFeatureSpec, PlaceholderRange
from vllm.platforms import CpuArchEnum
from vllm.platforms.cpu import CpuPlatform
from vllm.v1.core import single_type_kv_cache_manager as managers
from vllm.v1.core.encoder_cache_manager import EncoderCacheManager
from vllm.v1.engine.core import EngineCore
from vllm.v1.executor.abstract import Executor
from vllm.v1.kv_cache_interface import AttentionSpec, KVCacheLayerConfig, MambaSpec
from vllm.v1.kv_cache_layout import KVCacheLayout
from vllm.v1.outputs import KVConnectorOutput, ModelRunnerOutput
from vllm.v1.request import Request
from vllm.v1.worker.utils import allocate_kv_cache
from vllm_driver import MODEL

BLOCK, WINDOW, GENERATED = 16, 40, 7
_ATTENTION = AttentionSpec(block_size=BLOCK, num_kv_heads=2, head_size=2, dtype=torch.bfloat16)
_STATE = MambaSpec(block_size=BLOCK, shapes=((_ATTENTION.page_size_bytes // 4,),), dtypes=(torch.float32,))
KINDS = {
    "full": KVCacheLayerConfig(managers.FullAttentionManager.config(), _ATTENTION),
    "window": KVCacheLayerConfig(managers.SlidingWindowManager.config(sliding_window=WINDOW), _ATTENTION),
    "state": KVCacheLayerConfig(managers.MambaManager.config(enable_prefix_caching=True), _STATE),
}


class Rank:
    def __init__(self, config, number, cache, layout):
        config = copy.copy(config)
        config.parallel_config = copy.copy(config.parallel_config)
        config.parallel_config.rank = self.number = number
        self.cache, tensors = cache, allocate_kv_cache(cache, torch.device("cpu"), KVCacheLayout[layout])
        self.connector = KVConnectorFactory.create_connector(config, KVConnectorRole.WORKER, cache)
        self.connector.register_kv_caches(tensors)
        self.tensors = {name: tensor.view(torch.int32).numpy() for name, tensor in tensors.items()}

    def step(self, output, work):
        connector = self.connector
        connector.bind_connector_metadata(output.kv_connector_metadata)
        connector.start_load_kv(None)
        for number, group in enumerate(self.cache.kv_cache_groups):
            for name in group.layer_names:
                for hashes, begin, tables in work:
                    self._layer(name, hashes ^ zlib.crc32(f"{name} {self.number}".encode()) >> 1, begin, tables[number])
        connector.wait_for_save()
        results = connector.get_transfer_results(output.finished_req_ids)
        return KVConnectorOutput(
            finished_recving=results.finished_recving,
            failed_recving=results.failed_recving,
            kv_connector_worker_meta=connector.build_connector_worker_meta(),
        )

    def _layer(self, name, hashes, begin, table):
        tensor, places, table = self.tensors[name], np.arange(len(hashes)), np.array(table)
        if name.endswith("state"):
            assert not begin or (tensor[table[(begin - 1) // BLOCK]] == hashes[begin - 1]).all(), f"{name} at {begin}"
            tensor[table[places[-1] // BLOCK]] = hashes[-1]
            return
        read, written = places[max(0, begin - WINDOW + 1) if name.endswith("window") else 0 :], places[begin:]
        tensor[table[written // BLOCK], :, written % BLOCK] = hashes[written, None, None]
        assert (tensor[table[read // BLOCK], :, read % BLOCK] == hashes[read, None, None]).all(), f"{name} at {begin}"


class Ranks(Executor):
    def _init_executor(self):
        self.engine, self.ranks = self.vllm_config.additional_config.pop("engine"), []

    def collective_rpc(self, method, timeout=None, args=(), kwargs=None, **_):
        engine, count = self.engine, self.parallel_config.world_size
        if callable(method):
            # It finds every rank of this process.
            return [method(None, *args)]
        if method == "initialize_from_config":
            self.ranks = [Rank(self.vllm_config, *each, engine.layout) for each in enumerate(args[0])]
        if method == "get_kv_cache_layer_configs":
            layers = [(f"layers.{number}.{kind}", KINDS[kind]) for kind in engine.kinds for number in range(2)]
            size, width = (whole // self.parallel_config.pipeline_parallel_size for whole in (len(layers), count))
            return [dict(layers[rank // width * size :][:size]) for rank in range(count)]
        answers = {"get_supported_kv_cache_layouts": [engine.layout]}
        answers |= {"determine_available_memory": 2 * engine.blocks * _ATTENTION.page_size_bytes}
        return [] if method == "compile_or_warm_up_model" else [answers.get(method)] * count

    def execute_model(self, output, non_block=False):
        scheduler, work, sampled = self.engine.scheduler, [], []
        for name, count in output.num_scheduled_tokens.items():
            request = scheduler.requests[name]
            end, tables = request.num_computed_tokens, scheduler.kv_cache_manager.get_block_ids(name)
            work.append((self.engine.hashes[name][:end], end - count, tables))
            sampled.append([] if request.is_prefill_chunk else [GENERATED])
            self.engine.computed += count
        names, self.result = list(output.num_scheduled_tokens), Future()
        fields = {"req_ids": names, "sampled_token_ids": sampled}
        if "req_id_to_index" in ModelRunnerOutput.__dataclass_fields__:
            fields["req_id_to_index"] = {name: index for index, name in enumerate(names)}
        outputs = [ModelRunnerOutput(**fields, kv_connector_output=rank.step(output, work)) for rank in self.ranks]
        self.result.set_result(self.kv_output_aggregator.aggregate(outputs))
        return self.result

    def sample_tokens(self, grammar_output, non_block=False):
        return self.result

    def check_health(self):
        pass

    def shutdown(self):
        for rank in self.ranks:
            rank.connector.shutdown()


class Engine(EngineCore):
    def __init__(self, transfer, kinds=("full",), blocks=200, layout="LBNHC", **arguments):
        self.kinds, self.blocks, self.layout = kinds, blocks, layout
        self.hashes, self.computed, self._names = {}, 0, map(str, itertools.count())
        small = {"skip_tokenizer_init": True, "max_model_len": 512, "max_num_seqs": 8, "enable_prefix_caching": True}
        given = EngineArgs(MODEL, kv_transfer_config=transfer, block_size=BLOCK, **small | arguments)
        # Only real workers need Triton, without which vLLM refuses x86.
        not_x86 = mock.patch.object(CpuPlatform, "get_cpu_architecture", return_value=CpuArchEnum.ARM)
        with not_x86, mock.patch.object(VllmConfig, "_validate_model_runner"):
            config = given.create_engine_config()
        # As on a GPU.
        config.scheduler_config.async_scheduling, config.additional_config = True, {"engine": self}
        super().__init__(config, Ranks, False)
        self.scheduler.max_num_encoder_input_tokens = 1000
        self.scheduler.encoder_cache_manager = EncoderCacheManager(1000)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.shutdown()

    def start(self, tokens, count=1, salt=None, image=None):
        """An image is a name, and takes the places of tokens 20 to 90."""
        name, sampling = next(self._names), SamplingParams(max_tokens=count, ignore_eos=True)
        texts = [f"{salt} {token} {image if 20 <= at < 90 else ''}" for at, token in enumerate(tokens)]
        texts += [f"{salt} {GENERATED} "] * (count + 2)
        sums = itertools.accumulate(texts, lambda before, text: zlib.crc32(text.encode(), before), initial=0)
        self.hashes[name] = np.array([each >> 1 for each in sums][1:], np.int32)
        images = [MultiModalFeatureSpec(mock.MagicMock(), "image", image, PlaceholderRange(20, 70))] if image else None
        extra = {"cache_salt": salt, "mm_features": images, "block_hasher": self.request_block_hasher}
        self.add_request(Request(name, list(tokens), sampling, None, **extra))
        return name

    def finish(self):
        for _ in range(20_000):
            if not (self.scheduler.has_requests() or self.batch_queue):
                pool = self.scheduler.kv_cache_manager.block_pool
                assert pool.get_num_free_blocks() == pool.num_gpu_blocks - 1, "blocks are still held"
                return
            self.step_fn()
        stuck = [(each.status, each.num_computed_tokens, each.num_tokens) for each in self.scheduler.requests.values()]
        raise AssertionError(f"the engine never finishes: {stuck}")

    def cached(self, tokens, count=1, **settings):
        """How many of the prompt's tokens come from Ferry."""
        assert self.reset_prefix_cache()
        before = self.computed
        self.start(tokens, count, **settings)
        self.finish()
        return len(tokens) + count - 1 - (self.computed - before)
