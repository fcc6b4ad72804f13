"""FerryConnector in whole vLLM engines, which must answer as with an empty cache. test_adapters.py runs this."""

import functools
import random
import socket
import uuid
from pathlib import Path

import vllm_engine
from cases import damage, documented, in_child, run_all
from tiny_models import VOCABULARY, hybrid, lora, model
from vllm import SamplingParams
from vllm.lora.request import LoRARequest
from vllm_engine import BLOCK, Engine

import ferry

#: Rounding moves a log-probability by a few hundredths.
TOLERANCE = 0.1


class Direct(Engine):
    def __init__(self, path, options, **settings):
        transfer = documented("--kv-transfer-config", "FerryConnector")
        transfer["kv_connector_extra_config"] = {"timeout": "60s", "lookup_timeout": "60s"} | options
        roomy = {"max_model_len": 2048, "max_num_seqs": 4, "kv_cache_memory_bytes": 64 << 20}
        # With vLLM's CPU kernel for it, LFM2's answer depends on how its prompt is split.
        roomy["compilation_config"] = {"custom_ops": ["all", "-rotary_embedding"]}
        super().__init__(path, None, kv_transfer_config=transfer, **roomy | {"enable_prefix_caching": True} | settings)
        self.pool, self.folder = self.core.scheduler.kv_cache_manager.block_pool, Path(options["url"][len("file://") :])
        self.side = self.core.scheduler.connector._scheduler
        self.step = self.side.groups.step

    def prompt(self, name, steps=3, more=2):
        """It ends just after a boundary, where the KV that was loaded matters most. One name gives one text."""
        pick = random.Random(name)
        return [pick.randrange(VOCABULARY) for _ in range(int(steps * self.step) + more)]

    def start(self, prompt, count=1, lora=None, **extra):
        sampling = SamplingParams(max_tokens=count, logprobs=-1, allowed_token_ids=[7], ignore_eos=True)
        name, prompt = uuid.uuid4().hex, {"prompt_token_ids": prompt} | extra
        self.llm.llm_engine.add_request(name, prompt, sampling, lora_request=lora)
        return name

    def finish(self):
        """Steps until every request and every save has ended."""
        done = {}
        while self.core.scheduler.has_requests():
            done |= {each.request_id: each for each in self.llm.llm_engine.step() if each.finished}
        assert self.pool.get_num_free_blocks() == self.pool.num_gpu_blocks - 1, "blocks are still held"
        return done

    def run(self, prompt, **settings):
        name = self.start(prompt, **settings)
        return self.finish()[name]

    def error(self, output, **settings):
        """How far its last log-probabilities are from those of an empty cache, which a new salt gives."""
        tokens = output.prompt_token_ids + list(output.outputs[0].token_ids[:-1])
        right = self.run(tokens, **settings | {"cache_salt": uuid.uuid4().hex}).outputs[0].logprobs[0]
        got = output.outputs[0].logprobs[-1]
        return max(abs(got[token].logprob - right[token].logprob) for token in right)

    def cached(self, prompt, is_fresh=True, **settings):
        """How many chunks' worth of the prompt were not computed. The answer must be right."""
        if is_fresh:
            self.reset()
        output = self.run(prompt, **settings)
        assert (error := self.error(output, **settings)) < TOLERANCE, error
        return output.num_cached_tokens / self.step

    def last_chunks(self, prompt):
        """The keys of each group's and each rank's chunk that ends at the prompt's last boundary."""
        self.start(prompt[: len(prompt) // self.step * self.step])
        [request] = self.core.scheduler.requests.values()
        self.core.abort_requests([request.request_id])
        self.finish()
        return sorted(path.name for path in self.folder.glob(f"*@{request.block_hashes[-1].hex()}-*"))


serve = functools.partial(vllm_engine.serve, kind=Direct)


def tiny(folder, kind):
    return model(folder / "model") if kind == "llama" else in_child(lambda: hybrid(folder / "model", kind))


def fill(engine):
    """Two turns of one conversation, another prompt, and an answer that passes a boundary."""
    assert [engine.cached(engine.prompt("turns", steps)) for steps in (2, 3)] == [0, 2]
    assert engine.cached(engine.prompt("other")) == 0
    engine.run(engine.prompt("answered", 2, -3), count=6)


def survives_each_groups_loss(engine):
    turns, kv = engine.prompt("turns"), ferry.Kv(f"file://{engine.folder}")
    for key in engine.last_chunks(turns):
        for spoil in functools.partial(damage, engine.folder), lambda key: kv.delete([key]).check():
            spoil(key)
            assert [engine.cached(turns), engine.cached(turns)] == [2, 3], (key, spoil)


def notices_each_groups_bytes(engine):
    """These checks can fail: another prompt's chunk, with a checksum that is right, changes the answer."""
    turns, other, kv = engine.prompt("turns"), engine.prompt("other"), ferry.Kv(f"file://{engine.folder}")
    keys = engine.last_chunks(turns)
    assert len(keys) == len(engine.side.groups)
    for key, others in zip(keys, engine.last_chunks(other), strict=True):
        right, wrong = (entry.data for entry in kv.fetch([key, others]).entries)
        kv.put({key: wrong}).check()
        engine.reset()
        assert engine.error(engine.run(turns)) > TOLERANCE, key
        kv.put({key: right}).check()


def survives_preemption(engine):
    """Another user takes every free block, until a request has lost its own."""
    engine.reset()
    names = [engine.start(engine.prompt(name, 2, -3), count=8) for name in ("first", "second")]
    requests = list(engine.core.scheduler.requests.values())
    while not all(request.num_output_tokens for request in requests) or engine.side.saves.is_busy():
        engine.llm.llm_engine.step()
        for request in requests:
            # Neither may go on before the other has begun.
            request.next_decode_eligible_step = engine.core.scheduler.current_step + 2 * bool(request.num_output_tokens)
    taken = []
    while not any(request.num_preemptions for request in requests):
        taken += engine.pool.get_new_blocks(engine.pool.get_num_free_blocks())
        engine.llm.llm_engine.step()
    taken += engine.pool.get_new_blocks(engine.pool.get_num_free_blocks())
    engine.pool.free_blocks(taken)
    steps, schedule = [], engine.core.scheduler.schedule
    engine.core.scheduler.schedule = lambda *given: steps.append(schedule(*given)) or steps[-1]
    done = engine.finish()
    assert sum(step.total_num_scheduled_tokens for step in steps) < engine.step + 32, "nothing was loaded"
    assert max(engine.error(done[name]) for name in names) < TOLERANCE


def survives_aborts(engine):
    for steps in range(1, 5):
        engine.reset()
        name = engine.start(engine.prompt("turns"), count=9)
        for _ in range(steps):
            engine.llm.llm_engine.step()
        engine.llm.llm_engine.abort_request([name])
        engine.finish()
    assert engine.cached(engine.prompt("turns"), is_fresh=False) == 3


def reuses(engine):
    turns = engine.prompt("turns")
    assert engine.cached(turns) == 3 and engine.cached(turns, cache_salt="another tenant") == 0
    assert engine.cached(engine.prompt("answered", 2, -3) + [7] * 5) == 2
    # The first prompt to branch from a stored one leaves its windows and states there for the next.
    branches = [engine.cached(turns[: engine.step] + engine.prompt(name, 1)) for name in ("left", "right")]
    assert branches == [0 if engine.side.groups.windows else 1, 1]
    # vLLM has the first block itself.
    engine.reset()
    engine.run(turns[: BLOCK + 1])
    assert engine.cached(turns, is_fresh=False) == 3
    for check in notices_each_groups_bytes, survives_each_groups_loss, survives_preemption, survives_aborts:
        check(engine)


def survives_a_dead_store(path):
    def steps(engine):
        assert engine.cached(engine.prompt("refused", 1)) == 0
        store.listen()
        assert engine.cached(engine.prompt("hung", 1)) == 0
        store.close()

    with socket.socket() as store:
        store.bind(("127.0.0.1", 0))
        endpoint = f"http://127.0.0.1:{store.getsockname()[1]}"
        options = {"url": "s3://anonymous@bucket", "endpoint": endpoint, "region": "us-east-1"}
        serve(path, options | {"lookup_timeout": "100ms", "timeout": "1s"}, steps)


def prove(folder, kind):
    path, options = tiny(folder, kind), {"url": f"file://{folder}/kv"}
    serve(path, options, fill, max_num_batched_tokens=200)
    serve(path, options, reuses)
    survives_a_dead_store(path)


def case_a_dense_model(folder):
    prove(folder, "llama")


def case_a_sliding_window_model(folder):
    prove(folder, "gemma3_text")


def case_a_convolutional_model(folder):
    prove(folder, "lfm2")


def case_a_linear_attention_model(folder):
    prove(folder, "qwen3_next")


def case_layer_wise_loads(folder):
    def steps(engine):
        fill(engine)
        notices_each_groups_bytes(engine)
        turns = engine.prompt("turns")
        # The second request shares the blocks that the first one loads.
        damage(engine.folder, engine.last_chunks(turns[: engine.step])[0])
        engine.reset()
        longer = turns + engine.prompt("more", 1)
        names = engine.start(turns, count=2), engine.start(longer, count=2)
        done = engine.finish()
        assert max(engine.error(done[name]) for name in names) < TOLERANCE
        assert engine.cached(turns) == 3 and engine.cached(longer) >= 3

    serve(model(folder / "model"), {"url": f"file://{folder}/kv", "layerwise": True}, steps)


def case_two_ranks_that_disagree(folder):
    def steps(engine):
        fill(engine)
        assert len(engine.last_chunks(engine.prompt("turns"))) == 2 * len(engine.side.groups)
        survives_each_groups_loss(engine)

    serve(tiny(folder, "gemma3_text"), {"url": f"file://{folder}/kv"}, steps, tensor_parallel_size=2)


def case_vllms_own_hits_keep_a_prompt_in_a_small_cache(folder):
    def steps(engine):
        for turn in range(5):
            engine.run(engine.prompt("conversation", 2 + turn / 4))
            engine.run(engine.prompt(turn, 4))
        assert engine.cached(engine.prompt("conversation", 3)) == 3

    # For 12 chunks.
    serve(model(folder / "model"), {"url": f"cache://{folder}/kv", "max_bytes": "3MiB"}, steps)


def case_loras_and_reloaded_weights_have_keys_of_their_own(folder):
    path, other, options = model(folder / "model"), model(folder / "other", seed=2), {"url": f"file://{folder}/kv"}
    tuned = LoRARequest("tuned", 1, lora(folder / "lora"))

    def adapters(engine):
        return [engine.cached(engine.prompt("text", 1), lora=each) for each in (None, tuned, tuned)]

    def reloading(engine):
        before = engine.cached(engine.prompt("text", 1))
        engine.llm.collective_rpc("reload_weights", kwargs={"weights_path": other})
        return [before, engine.cached(engine.prompt("text", 1)), engine.cached(engine.prompt("text", 1))]

    assert serve(path, options, adapters, enable_lora=True) == [0, 0, 1]
    lora(folder / "lora", seed=2)
    assert serve(path, options, adapters, enable_lora=True) == [1, 0, 1]
    assert serve(path, options, reloading) == [0, 0, 1]


# Ranks are spawned, and import this again.
if __name__ == "__main__":
    run_all(globals())
