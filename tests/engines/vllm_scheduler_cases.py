"""FerryConnector under vLLM's scheduler, as it runs on a GPU: with small blocks, and a step ahead of the ranks."""

import itertools
import random
import socket
import time

from cases import damage, documented, refused, run_all
from vllm_checking import GENERATED, Engine

MODELS = [("full",), ("window",), ("window", "full"), ("state", "full"), ("state", "window", "full")]
CHUNK = 64


def connector(url, role="kv_both", **options):
    settings = {"url": url, "chunk_tokens": CHUNK, "timeout": "60s", "lookup_timeout": "60s"} | options
    return documented("--kv-transfer-config", "FerryConnector") | {
        "kv_role": role,
        "kv_connector_extra_config": settings,
    }


def text(name, length):
    pick = random.Random(str(name))
    return [pick.randrange(500) for _ in range(length)]


def case_the_documented_tiers_serve_another_engine(folder):
    transfer = documented("--kv-transfer-config", "FerryConnector")
    settings = transfer["kv_connector_extra_config"]
    settings |= {"url": f"file://{folder}/far", "lookup_timeout": "60s"}
    settings["tier"]["ram"] |= {"url": f"cache://{folder}/near", "max_bytes": "8MiB"}
    for expected in 0, 256:
        with Engine(transfer) as engine:
            assert engine.cached(text(1, 300)) == expected


def case_prompts_answers_and_branches_are_reused(folder):
    # A pipeline's stages have unlike groups.
    for kinds, ranks in itertools.product(MODELS, [{"tensor_parallel_size": 2}, {"pipeline_parallel_size": 2}]):
        with Engine(connector(f"file://{folder}"), kinds, **ranks, max_num_batched_tokens=100) as engine:
            prompt = text(kinds, 200)
            assert [engine.cached(prompt, 70), engine.cached(prompt)] == [0, 192], kinds
            assert engine.cached(prompt + [GENERATED] * 69) == 256, kinds
            if "full" in kinds:
                branches = [engine.cached(prompt[:140] + text(name, 100)) for name in ("left", "right")]
                assert branches == [128 if len(kinds) == 1 else 0, 128], kinds


def case_salts_and_images_have_keys_of_their_own(folder):
    with Engine(connector(f"file://{folder}")) as engine:
        unlike = [{}, {"salt": "a"}, {"salt": "b"}, {"image": "cat"}, {"image": "dog"}]
        assert [engine.cached(text(1, 200), **each) for each in unlike * 2] == [0] * 5 + [192] * 5


def case_ranks_agree_on_a_boundary_that_all_have(folder):
    with Engine(connector(f"file://{folder}", hit_ttl="0s"), ("state", "full"), tensor_parallel_size=2) as engine:
        states = []
        for chunks in 1, 2, 3:
            before = set(folder.glob("*-0.0.0"))
            engine.cached(text(1, chunks * CHUNK + 1))
            states += (path.name.removesuffix("-0.0.0") for path in set(folder.glob("*-0.0.0")) - before)
        (folder / f"{states[2]}-0.0.0").unlink()
        (folder / f"{states[1]}-1.0.0").unlink()
        assert engine.cached(text(1, 3 * CHUNK + 1)) == CHUNK
        damage(folder, f"{states[2]}-1.0.0")
        assert [engine.cached(text(1, 3 * CHUNK + 1)) for _ in range(2)] == [CHUNK, 3 * CHUNK]


def case_a_busy_engine_reads_only_right_kv(folder):
    """Too few blocks, shared prefixes, aborts, and a store that loses and damages chunks."""
    for seed, kinds in enumerate(MODELS):
        pick, requests, store = random.Random(seed), [], folder / str(seed)
        layout = ["LBNHC", "LBHNC", "BLHNC"][seed % 3]
        settings = {"tensor_parallel_size": 2, "max_num_batched_tokens": 128, "scheduler_reserve_full_isl": False}
        with Engine(
            connector(f"file://{store}"), kinds, 24 * len(kinds) + 16 * ("full" in kinds), layout, **settings
        ) as engine:
            loaded, admit = [], engine.scheduler.connector.update_state_after_alloc
            engine.scheduler.connector.update_state_after_alloc = lambda *given, to=loaded, admit=admit: (
                to.append(given[2]) or admit(*given)
            )
            for _ in range(1500):
                if len(engine.scheduler.requests) < 8 and pick.random() < 0.2:
                    prompt = text(pick.randrange(4), pick.choice([48, 130, 200])) + text(pick.randrange(3), 100)
                    name = engine.start(prompt[: pick.randrange(60, 300)], pick.randrange(1, 70))
                    requests.append(engine.scheduler.requests[name])
                if pick.random() < 0.03 and requests:
                    engine.abort_requests([pick.choice(requests[-5:]).request_id])
                if pick.random() < 0.03 and (chunks := sorted(store.glob("llama*.0"))):
                    pick.choice([lambda path: path.unlink(), lambda path: damage(path.parent, path.name)])(
                        pick.choice(chunks)
                    )
                engine.step_fn()
            engine.finish()
            assert any(loaded) and any(request.num_preemptions for request in requests), kinds


def case_a_prompt_that_fills_the_pool_survives_a_failed_load(folder):
    with Engine(connector(f"file://{folder}"), blocks=34) as engine:
        engine.cached(text(1, 400))
        head = set(folder.glob("llama*.0"))
        engine.cached(text(1, 450))
        damage(folder, min(set(folder.glob("llama*.0")) - head).name)
        assert engine.cached(text(1, 450)) < 448 and engine.cached(text(1, 450)) == 448


def case_a_hung_store_holds_up_neither_lookups_nor_blocks(folder):
    with socket.create_server(("127.0.0.1", 0)) as store:
        hung = {"endpoint": f"http://127.0.0.1:{store.getsockname()[1]}", "region": "us-east-1", "timeout": "10m"}
        with Engine(connector("s3://anonymous@bucket", lookup_timeout="50ms", **hung), blocks=40) as engine:
            deadline = time.monotonic() + 60
            for name in range(3):
                # No two fit together.
                name = engine.start(text(name, 400))
                while name in engine.scheduler.requests:
                    assert time.monotonic() < deadline
                    engine.step_fn()
            engine.scheduler.connector.has_pending_block_frees()
            time.sleep(1)
            engine.finish()


def case_a_role_only_saves_or_only_loads(folder):
    found = []
    for role in "kv_consumer", "kv_producer", "kv_producer", "kv_consumer":
        with Engine(connector(f"file://{folder}", role)) as engine:
            found.append(engine.cached(text(1, 100)))
    assert found == [0, 0, 0, CHUNK]


def case_bad_settings_are_named(folder):
    url = f"file://{folder}"
    for cause, settings in [
        ('needs "url"', {"url": ""}),
        ("chunk_tokens is 0", {"url": url, "chunk_tokens": 0}),
        ("layerwise is 'perhaps'", {"url": url, "layerwise": "perhaps"}),
        ("only full attention", {"url": url, "layerwise": True}),
        ("no_such_option", {"url": url, "no_such_option": 1}),
    ]:
        with refused(cause, Exception):
            Engine(connector(**settings), ("window", "full"))


run_all(globals())
