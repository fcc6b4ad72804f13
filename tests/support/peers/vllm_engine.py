"""Whole vLLM engines on the CPU. Each is forked from this process, which has imported vLLM, so it starts in seconds."""

import faulthandler
import os
import uuid
from typing import NamedTuple

import vllm.model_executor.models.llama
import vllm.v1.worker.cpu_worker  # noqa: F401
from cases import in_child
from vllm import LLM, SamplingParams

os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"

BLOCK = 128
PROMPT = [7 * position % 500 for position in range(2 * BLOCK + 9)]


class Answer(NamedTuple):
    cached: int
    #: The most that a log-probability differs from that of an empty cache.
    error: float


class Engine:
    def __init__(self, model, store, namespace="", **settings):
        tier = {"type": "FerryTier", "module_path": "ferry.vllm.tier", "url": f"file://{store}", "namespace": namespace}
        extra = {"spec_name": "CopyingSpec", "spec_module_path": "vllm_on_cpu", "cpu_bytes_to_use": 16 << 20}
        transfer = {"kv_connector": "OffloadingConnector", "kv_role": "kv_both"}
        transfer["kv_connector_extra_config"] = extra | {
            "secondary_tiers": [tier | {"timeout": "60s", "lookup_timeout": "60s"}]
        }
        small = {"max_model_len": 512, "max_num_seqs": 1, "block_size": BLOCK, "kv_cache_memory_bytes": 16 << 20}
        small |= {
            "enforce_eager": True,
            "skip_tokenizer_init": True,
            "max_logprobs": -1,
            "gpu_memory_utilization": 0.01,
        }
        self.llm = LLM(model, **small | {"kv_transfer_config": transfer} | settings)
        self.core = self.llm.llm_engine.engine_core.engine_core

    def ask(self, lora=None):
        """A salt that nothing has used gives the answer of an empty cache."""
        cached, got = self._generate({}, lora)
        _, right = self._generate({"cache_salt": uuid.uuid4().hex}, lora)
        return Answer(cached, max(abs(got[token].logprob - right[token].logprob) for token in right))

    def reset(self):
        """Empties vLLM's own caches."""
        assert self.llm.reset_prefix_cache(reset_connector=True)

    def _generate(self, extra, lora):
        prompt, sampling = {"prompt_token_ids": PROMPT} | extra, SamplingParams(max_tokens=2, logprobs=-1)
        [done] = self.llm.generate(prompt, sampling, lora_request=lora, use_tqdm=False)
        while self.core.scheduler.has_requests():
            self.llm.llm_engine.step()
        return done.num_cached_tokens, done.outputs[0].logprobs[0]


def serve(model, store, steps=Engine.ask, kind=Engine, **settings):
    """What steps(engine) returns in a new engine."""

    def run():
        # An engine that never finishes ends its own case, and says where it was.
        faulthandler.dump_traceback_later(240, exit=True)
        engine = kind(model, store, **settings)
        try:
            return steps(engine)
        finally:
            engine.core.shutdown()

    return in_child(run)
