"""Whole vLLM engines that share a store, and must answer as with an empty cache. test_adapters.py runs this."""

import shutil
from pathlib import Path
from unittest import mock

from cases import refused, run_all
from tiny_models import hub_model, lora, model
from vllm.lora.request import LoRARequest
from vllm_engine import BLOCK, serve

HIT, MISS = 2 * BLOCK, 0


def check(answers, *expected):
    """Another model's KV moves a log-probability by about 1, and rounding by a few hundredths."""
    answers = answers if isinstance(answers, list) else [answers]
    assert all(answer.error < 0.05 for answer in answers), answers
    assert [answer.cached for answer in answers] == list(expected), answers


def case_other_weights_at_the_same_path_miss_and_the_same_elsewhere_hit(folder):
    path, store = model(folder / "model"), folder / "kv"
    check(serve(path, store), MISS)
    copy = shutil.copytree(path, folder / "copy")
    check(serve(model(folder / "model", seed=2), store), MISS)
    (copy / "README.md").write_text("A copy.")
    unlike = {"served_model_name": "copy", "seed": 7, "max_num_seqs": 2, "kv_cache_memory_bytes": 32 << 20}
    check(serve(str(copy), store, **unlike), HIT)


def case_rope_scaling_through_overrides_misses(folder):
    path, store = model(folder / "model"), folder / "kv"
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128, "rope_theta": 10000.0}
    check(serve(path, store), MISS)
    check(serve(path, store, hf_overrides={"rope_parameters": yarn}), MISS)


def case_the_loaders_url_and_include_say_what_the_weights_are(folder):
    path, store = model(folder / "model"), folder / "kv"
    both = Path(model(folder / "both", seed=2))
    shutil.copy(f"{path}/model.safetensors", both / "first.safetensors")

    def loading(url, **extra):
        return serve(path, store, load_format="ferry", model_loader_extra_config={"url": f"file://{url}"} | extra)

    check(loading(both, include="first"), MISS)
    check(loading(model(folder / "other", seed=3)), MISS)
    check(loading(both, include="model"), MISS)
    check(loading(shutil.copytree(both, folder / "copy"), include="first", batch_bytes=50_000), HIT)


# Online, vLLM keeps the id. Offline, it would put the snapshot's path in its place.
@mock.patch("vllm.engine.arg_utils.get_model_path", lambda name, *_, **__: name)
def case_a_hub_models_new_revision_misses(folder):
    first = hub_model("org/tiny", seed=1)
    check(serve("org/tiny", folder), MISS)
    hub_model("org/tiny", seed=2)
    check(serve("org/tiny", folder), MISS)
    check(serve("org/tiny", folder, revision=first), HIT)


def case_reloaded_weights_get_keys_of_their_own(folder):
    path, other, store = model(folder / "model"), model(folder / "other", seed=2), folder / "kv"

    def reloading(engine):
        answers = [engine.ask()]
        engine.llm.collective_rpc("reload_weights", kwargs={"weights_path": other})
        for _ in range(2):
            engine.reset()
            answers.append(engine.ask())
        return answers

    check(serve(path, store, reloading), MISS, MISS, HIT)
    check(serve(path, store), HIT)


def case_weights_that_come_from_no_file_stop_the_cache(folder):
    def negating(engine):
        answers = [engine.ask()]
        engine.llm.apply_model(lambda model: model.model.embed_tokens.weight.data.neg_().numel())
        for _ in range(2):
            engine.reset()
            answers.append(engine.ask())
        return answers

    check(serve(model(folder / "model"), folder / "kv", negating), MISS, MISS, MISS)


def case_a_new_lora_under_the_same_name_and_path_misses(folder):
    path, store, adapter = model(folder / "model"), folder / "kv", lora(folder / "lora")
    request = LoRARequest("tuned", 1, adapter)

    def replacing(engine):
        answers = [engine.ask(request)]
        # The files change, but the engine still holds the second adapter.
        lora(folder / "lora", seed=1)
        engine.reset()
        answers.append(engine.ask(request))
        engine.llm.llm_engine.add_lora(LoRARequest("tuned", 1, adapter, load_inplace=True))
        engine.reset()
        return [*answers, engine.ask(request), engine.ask()]

    check(serve(path, store, lambda engine: [engine.ask(request), engine.ask()], enable_lora=True), MISS, MISS)
    lora(folder / "lora", seed=2)
    check(serve(path, store, replacing, enable_lora=True), MISS, MISS, HIT, HIT)


def case_dummy_weights_need_a_namespace(folder):
    path, store = model(folder / "model"), folder / "kv"
    check(serve(path, store), MISS)
    check(serve(path, store, load_format="dummy", namespace="random"), MISS)
    with refused("dummy.*namespace"):
        serve(path, store, load_format="dummy")


run_all(globals())
