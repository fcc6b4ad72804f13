"""The tier and the loader among vLLM's real classes. test_adapters.py runs this."""

import itertools
import os
import random
import re
import shutil
import socket
import threading
import time
import unittest
from types import SimpleNamespace
from unittest import mock

import numpy as np
import torch
import vllm_checking
from cases import damage, documented, eventually, refused, run_all
from kv_routers import Router, dynamo
from safetensors.torch import save_file
from tiny_models import lora, model
from vllm import SamplingParams
from vllm.config import KVEventsConfig
from vllm.config.load import LoadConfig
from vllm.lora.request import LoRARequest
from vllm.model_executor.model_loader import get_model_loader
from vllm.model_executor.models.utils import AutoWeightsLoader
from vllm.v1.engine.core import EngineCore
from vllm.v1.kv_offload.base import LookupResult
from vllm.v1.request import Request
from vllm_driver import MODEL, Engine, prompt

import ferry
import ferry.vllm

KEYS, CHUNKS = prompt(8), np.random.default_rng(1).integers(0, 256, (8, 1 << 16), np.uint8)


def tier(url, **options):
    [shown] = documented("--kv-transfer-config", "FerryTier")["kv_connector_extra_config"]["secondary_tiers"]
    return (
        {name: shown[name] for name in ("type", "module_path")}
        | {"url": url, "timeout": "60s", "lookup_timeout": "60s"}
        | options
    )


def stored(config, count=8, **deployment):
    with Engine(config, **deployment) as engine:
        engine.store(KEYS[:count], CHUNKS)


def loaded(config, **deployment):
    """How many chunks a new engine gets, all of which must be right."""
    with Engine(config, **deployment) as engine:
        chunks = engine.load(KEYS)
    assert np.array_equal(chunks, CHUNKS[: len(chunks)])
    return len(chunks)


def case_the_documented_tiers_serve_another_engine(folder):
    [config] = documented("--kv-transfer-config", "FerryTier")["kv_connector_extra_config"]["secondary_tiers"]
    config["url"] = f"file://{folder}/far"
    config["tier"] = {"nvme": {"url": f"cache://{folder}/near", "max_bytes": "8MiB"}}
    assert loaded(config) == 0
    stored(config, 5)
    assert loaded(config) == 5 and loaded(tier(config["url"])) == 5
    assert len(list(ferry.Kv(f"cache://{folder}/near").list())) == 5


def case_deployments_never_mix(folder):
    stored(config := tier(f"file://{folder}"))
    others = [{"dtype": "float16"}, {"kv_cache_layout": "HND"}, {"canonical_layout": True}]
    settings = {"tensor_parallel_size": 2, "pipeline_parallel_size": 2, "kv_cache_dtype": "fp8", "max_model_len": 256}
    settings |= {"quantization": "fp8", "hf_overrides": {"rms_norm_eps": 0.1}, "disable_sliding_window": True}
    others += [{"parallel": {"rank": 2}}, *({"arguments": dict([each])} for each in settings.items())]
    assert [loaded(config, **other) for other in others] == [0] * len(others)
    assert loaded(config | {"namespace": "new weights"}) == 0
    with mock.patch.dict(os.environ, VLLM_PP_LAYER_PARTITION="1,1"):
        assert loaded(config, arguments={"pipeline_parallel_size": 2}) == 0
        stored(config, arguments={"pipeline_parallel_size": 2})
    with mock.patch.dict(os.environ, VLLM_PP_LAYER_PARTITION="2,0"):
        assert loaded(config, arguments={"pipeline_parallel_size": 2}) == 0


def case_replicas_share_wherever_they_run(folder):
    stored(config := tier(f"file://{folder}/kv"))
    unlike = {"model": str(shutil.copytree(MODEL, folder / "copy")), "served_model_name": "copy", "seed": 3}
    unlike |= {"data_parallel_size": 2, "master_port": 1234, "gpu_memory_utilization": 0.5, "max_num_seqs": 3}
    with mock.patch.dict(os.environ, VLLM_CACHE_ROOT=str(folder), VLLM_SERVICE_PORT="80", VLLM_SERVER_DEV_MODE="1"):
        assert loaded(config, arguments=unlike, parallel={"data_parallel_index": 1}) == 8


def case_keys_name_the_model_as_the_log_does(folder):
    with unittest.TestCase().assertLogs("ferry") as log:
        stored(tier(f"file://{folder}"), 1)
    [key] = [entry.name for entry in ferry.Kv(f"file://{folder}").list()]
    name = f"llama-{ferry.Fs(MODEL).model_identity().check().text[:16]}"
    assert re.fullmatch(f"{name}@vllm2-[0-9a-f]{{32}}@{KEYS[0].hex()}", key)
    assert sum(f"{MODEL} as {name}" in line for line in log.output) == 1


def case_a_draft_models_weights_count(folder):
    def drafted(seed):
        draft = {"method": "draft_model", "model": model(folder / f"draft{next(copies)}", seed)}
        return {"arguments": {"speculative_config": draft | {"num_speculative_tokens": 2}}}

    config, copies = tier(f"file://{folder}/kv"), itertools.count()
    stored(config, **drafted(2))
    assert [loaded(config, **drafted(seed)) for seed in (3, 2)] == [0, 8]


def case_weights_in_one_file_count_without_their_neighbours(folder):
    config, named = tier(f"file://{folder}/kv"), {"model_weights": str(file := folder / "model.gguf")}
    file.write_bytes(b"first")
    stored(config, arguments=named)
    (folder / "other.gguf").write_bytes(b"other")
    assert loaded(config, arguments=named) == 8
    file.write_bytes(b"later")
    assert loaded(config, arguments=named) == 0


def case_weights_that_the_configuration_names_count(folder):
    config, named = tier(f"file://{folder}/kv"), {"hf_overrides": {"audio_model_id": model(folder / "audio", seed=2)}}
    stored(config, arguments=named)
    assert loaded(config, arguments=named) == 8
    model(folder / "audio", seed=3)
    assert loaded(config, arguments=named) == 0


def case_a_model_that_cannot_be_told_is_refused(folder):
    config, path = tier(f"file://{folder}/kv"), model(folder / "model")
    with refused("load format tensorizer.*namespace"):
        Engine(config, arguments={"load_format": "tensorizer"})
    (folder / "model" / "model.safetensors").unlink()
    with refused("holds no weights.*namespace"):
        Engine(config, arguments={"model": path})


def case_files_that_were_replaced_during_the_start_are_refused(folder):
    def rewrite():
        model(folder / "first", seed=2)

    def push():
        store.write("model.safetensors", b"weights").check()

    def relink():
        link.unlink()
        link.symlink_to("second")

    def move():
        (folder / "second").rename(folder / "old")
        (folder / "third").rename(folder / "second")

    for seed, name in enumerate(["first", "second", "third"]):
        model(folder / name, seed)
    (link := folder / "current").symlink_to("first")
    for change in rewrite, relink, move:
        with refused("changed after the engine started"):
            Engine(tier(f"file://{folder}/kv"), arguments={"model": str(link)}, while_loading=change)
    store = ferry.Fs("mem://weights")
    loading = {"load_format": "ferry", "model_loader_extra_config": {"url": "mem://weights"}}
    with refused("model.safetensors changed after the engine started"):
        Engine(tier(f"file://{folder}/kv"), arguments=loading, while_loading=push)


def count(folder):
    return len(list(ferry.Kv(f"file://{folder}").list()))


def case_nothing_is_stored_on_top_of_the_old_weights_kv(folder):
    with Engine(tier(f"file://{folder}/kv")) as engine:
        engine.store(KEYS[:2], CHUNKS)
        engine.core.collective_rpc("reload_weights", kwargs={"weights_path": model(folder / "new", seed=2)})
        engine.store(KEYS[2:4], CHUNKS)
        assert count(folder / "kv") == 2
        engine.forget()
        assert len(engine.load(KEYS)) == 0
        engine.store(KEYS, CHUNKS)
        assert count(folder / "kv") == 10


def case_discarded_weights_are_cached_again_once_they_are_reloaded(folder):
    stored(config := tier(f"file://{folder}"))
    with Engine(config) as engine:
        engine.core.sleep(1)
        assert len(engine.load(KEYS)) == 8
        engine.core.sleep(2)
        engine.forget()
        assert len(engine.load(KEYS)) == 0
        engine.forget()
        engine.core.collective_rpc("reload_weights")
        engine.core.set_weight_version("2")
        assert len(engine.load(KEYS)) == 8


def case_an_update_from_a_trainer_stops_the_cache_and_says_so(folder):
    stored(config := tier(f"file://{folder}"), 4)
    for name, argument in ("collective_rpc", "update_weights"), ("set_weight_version", "2"):
        with Engine(config) as engine:
            engine.core.collective_rpc("get_model_inspection")
            assert len(engine.load(KEYS)) == 4
            with unittest.TestCase().assertLogs("ferry", "WARNING"):
                getattr(engine.core, name)(argument)
            engine.forget()
            assert len(engine.load(KEYS)) == 0
            engine.store(KEYS, CHUNKS)
        assert count(folder) == 4


def case_a_loras_files_are_read_while_the_scheduler_goes_on(folder):
    def slowly(*arguments, **options):
        assert may_read.wait(60)
        return read(*arguments, **options)

    stored(config := tier(f"file://{folder}/kv"))
    may_read, read = threading.Event(), ferry.Fs.model_identity
    with Engine(config) as engine, mock.patch.object(ferry.Fs, "model_identity", slowly):
        engine.core.add_lora(request := LoRARequest("tuned", 1, lora(folder / "lora")))
        engine.lora = request
        waiting = engine.begin()
        assert engine.manager.lookup(prompt(1, "tuned")[0], waiting) is LookupResult.RETRY
        engine.lora = None
        assert len(engine.load(KEYS)) == 8
        assert engine.manager.lookup(prompt(1, "tuned")[0], waiting) is LookupResult.RETRY
        may_read.set()
        while (answer := engine.manager.lookup(prompt(1, "tuned")[0], waiting)) is LookupResult.RETRY:
            engine.step()
        assert answer is LookupResult.MISS


def case_a_replaced_lora_is_not_stored_on_top_of_the_old_ones_kv(folder):
    def store(keys):
        engine.store(keys, CHUNKS)
        return count(folder / "kv")

    with Engine(tier(f"file://{folder}/kv")) as engine:
        engine.lora = LoRARequest("tuned", 1, lora(folder / "lora"))
        assert store(KEYS[:2]) == 2
        engine.lora = LoRARequest("tuned", 2, lora(folder / "lora", seed=2))
        with unittest.TestCase().assertLogs("ferry", "WARNING"):
            assert store(KEYS[2:4]) == 2
        engine.forget()
        assert store(KEYS[:4]) == 6


def case_a_load_that_finds_no_room_is_a_miss(folder):
    stored(config := tier(f"file://{folder}"))
    with Engine(config) as engine, mock.patch.object(engine.manager, "_promotion_allocation", return_value=None):
        assert len(engine.load(KEYS)) == 0


def case_an_untested_version_that_does_not_fit_is_named(folder):
    named = refused("does not fit vLLM 0.99.0, and is tested with 0.32 and 0.36", RuntimeError)
    with mock.patch.object(EngineCore, "add_lora", None), mock.patch("vllm.__version__", "0.99.0"), named:
        Engine(tier(f"file://{folder}"))


def case_a_damaged_chunk_is_a_miss_until_it_is_computed_again(folder):
    stored(config := tier(f"file://{folder}"))
    damage(folder, KEYS[3].hex())
    with Engine(config) as engine:
        assert np.array_equal(engine.load(KEYS), CHUNKS[:3])
        engine.store(KEYS, CHUNKS)
    assert loaded(config) == 8


def case_a_dead_or_hung_store_is_a_miss(_):
    with socket.create_server(("127.0.0.1", 0)) as hung, socket.socket() as dead:
        dead.bind(("127.0.0.1", 0))
        for each in hung, dead:
            config = tier(f"valkey://127.0.0.1:{each.getsockname()[1]}", timeout="300ms", lookup_timeout=0.3)
            stored(config)
            assert loaded(config) == 0


def case_a_lookup_gives_up_long_before_a_load_would(_):
    with socket.create_server(("127.0.0.1", 0)) as hung:
        config = tier(f"valkey://127.0.0.1:{hung.getsockname()[1]}")
        del config["lookup_timeout"]
        with Engine(config) as engine, unittest.TestCase().assertLogs("ferry", "WARNING") as log:
            assert len(engine.load(KEYS)) == 0
    assert re.search(r"Ferry: .*\b500 ?ms", "".join(log.output)), log.output


def case_a_conversation_that_vllm_serves_keeps_its_start_in_a_small_cache(folder):
    config = tier(f"cache://{folder}/c", max_bytes=12 << 16)
    with Engine(config) as engine:
        for turn in range(1, 5):
            engine.store(prompt(4, f"other {turn}"), CHUNKS)
            engine.store(KEYS[: 2 * turn], CHUNKS)
        [ours] = engine.manager.secondary_tiers
        assert 'operation="put",service="kv",status="OK"} 24' in ours._cache.kv.runtime.metrics()
    assert loaded(config) == 8


def case_a_reset_and_a_shutdown_wait_for_stores(folder):
    with Engine(config := tier(f"file://{folder}")) as engine:
        engine.manager.has_pending_work = lambda: False
        engine.store(KEYS[:4], CHUNKS)
        engine.manager.reset_cache()
        engine.store(KEYS[4:], CHUNKS[4:])
    assert loaded(config) == 8


def announcing(folder, port, kinds, blocks):
    """FerryConnector under vLLM's scheduler, with four blocks in a chunk."""
    settings = {"url": f"cache://{folder}/c", "max_bytes": "8MiB", "chunk_tokens": 64, "lookup_timeout": "60s"}
    transfer = documented("--kv-transfer-config", "FerryConnector") | {"kv_connector_extra_config": settings}
    events = KVEventsConfig(enable_kv_cache_events=True, endpoint=f"tcp://*:{port}")
    return vllm_checking.Engine(transfer, kinds, blocks, kv_events_config=events), ferry.Kv(settings["url"])


def tokens(seed, count):
    return random.Random(seed).choices(range(500), k=count)


def ask(engine, *prompt, **settings):
    engine.start(*prompt, **settings)
    engine.finish()


def case_a_block_that_chunks_share_is_announced_once_and_stays_until_the_last_has_gone(folder):
    engine, cache = announcing(folder, 9000, ("window", "full"), 400)
    with engine:
        router = Router(9000, 16, ignored_group=0)
        # Until it has subscribed.
        eventually(lambda: engine.reset_prefix_cache() and ask(engine, [1]) or router.read().events)
        first, second = tokens(1, 129), tokens(1, 96) + tokens(2, 33)
        ask(engine, first)
        eventually(lambda: router.match(first) == 8)
        known = {entry.name for entry in cache.list()}
        ask(engine, second)
        ask(engine, first, image="cat")
        ask(engine, first[:60], 70, salt="generated")
        eventually(lambda: len(router.read().blocks["STORAGE"]) == 8 + 2 + 7 + 8)
        assert router.blocks["STORAGE"] == router.blocks["GPU"]
        [head] = [key for key in known if key.endswith(".1.0") and engine_hash(engine, first, 64) in key]
        # The second chunk of `first` goes, whose first two blocks `second` has too.
        cache.delete(known - {head}).check()
        eventually(lambda: router.match(first) == 6)
        assert router.match(second) == 8
        cache.delete([entry.name for entry in cache.list()]).check()
        eventually(lambda: not router.read().blocks["STORAGE"])


def engine_hash(engine, prompt, end):
    request = Request("", prompt, SamplingParams(), None, block_hasher=engine.request_block_hasher)
    return request.block_hashes[end // 16 - 1].hex()


def case_dynamo_finds_on_the_node_what_has_left_the_gpu(folder):
    engine, cache = announcing(folder, 9010, ("full",), 40)
    with engine, dynamo(9010, 16) as match:
        # Until it has subscribed.
        seeds = itertools.count(10)
        eventually(lambda: ask(engine, probe := tokens(next(seeds), 17)) or time.sleep(0.1) or match(probe)[0])
        for seed in 1, 2, 3, 4:
            ask(engine, tokens(seed, 300))
        eventually(lambda: match(tokens(1, 300)) == (0, 256))
        cache.delete([entry.name for entry in cache.list()]).check()
        eventually(lambda: match(tokens(1, 300)) == (0, 0))


class Model(torch.nn.Sequential):
    def __init__(self, layers):
        super().__init__(*(torch.nn.Linear(64, 64, dtype=torch.bfloat16) for _ in range(layers)))

    def load_weights(self, weights):
        return AutoWeightsLoader(self).load_weights(weights)


def case_the_loader_fills_a_model_in_batches_and_names_what_is_missing(folder):
    source, target = Model(12), Model(12)
    save_file(source.state_dict(), folder / "model.safetensors")
    ferry.vllm.register()
    extra = documented("--model-loader-extra-config") | {"url": f"file://{folder}", "batch_bytes": 20_000}
    loader = get_model_loader(LoadConfig(load_format="ferry", model_loader_extra_config=extra))
    model_config = SimpleNamespace(model="org/model", quantization=None)
    loader.load_weights(target, model_config)
    assert all(map(torch.equal, source.parameters(), target.parameters()))
    with refused("12.bias, 12.weight"):
        loader.load_weights(Model(13), model_config)
    with refused("give org/draft a draft_load_config"):
        loader.load_weights(target, SimpleNamespace(model="org/draft", quantization=None))


def case_pytorchs_tensors_are_buffers(_):
    kv, source = ferry.Kv("mem://tensors"), torch.randn(4, 8).bfloat16().requires_grad_()
    kv.put({"a": source[1:3]}).check()
    kv.get({"a": (room := torch.zeros(3, 8, dtype=torch.bfloat16))[1:]}).check()
    assert torch.equal(room[1:], source[1:3]) and not room[0].any()
    with refused("not contiguous"):
        kv.put({"a": source.T})
    with refused("no memory"):
        kv.put({"a": torch.empty(4, device="meta")})


run_all(globals())
