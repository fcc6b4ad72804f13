"""The storage backend among SGLang's real classes. test_adapters.py runs this."""

import json
import os
import random
import re
import shutil
import socket
import tempfile
import time
import unittest
from pathlib import Path
from unittest import mock

import prometheus_client
import torch
from cases import damage, documented, in_child, refused, run_all
from sglang.srt.managers import io_struct
from sglang.srt.managers.cache_controller import HiCacheController
from sglang.srt.managers.scheduler_components.weight_updater import SchedulerWeightUpdaterManager
from sglang.srt.mem_cache.hicache_storage import PoolHitPolicy, PoolTransfer
from sglang.srt.mem_cache.memory_pool_host import DeepSeekV4PagedHostPool, LogicalHostPool
from sglang.srt.model_executor.model_runner_components.weight_updater import WeightUpdater
from sglang_driver import PAGE, backend, launch, pool, states, tokens
from tiny_models import hub_model, lora, model

KEYS = [f"{index:064x}" for index in range(1, 5)]
PATIENT = {"timeout": "60s", "lookup_timeout": "60s"}


def ours(url, host_pool, options=None, extra=None, **changes):
    shown = documented("--hicache-storage-backend-extra-config")
    config = shown | {"ferry": {"url": url, "namespace": "random"} | PATIENT | (options or {})} | (extra or {})
    return backend("dynamic", config, host_pool, **changes)


def filled(*arguments, **options):
    made = pool(*arguments, **options)
    made.kv_buffer.normal_()
    return made


def pages(host_pool, numbers):
    """As SGLang's own copying path reads them."""
    return torch.stack([host_pool.get_data_page(number * PAGE, flat=True) for number in numbers])


def case_pages_move_between_pools_in_every_layout(folder):
    layouts = ["layer_first", "page_first", "page_first_direct"]
    for layout, is_mla in [*((each, mla) for each in layouts for mla in (False, True)), ("page_head", False)]:
        source, target = filled(layout, is_mla), pool(layout, is_mla)
        target.kv_buffer.zero_()
        writer, reader = (ours(f"cache://{folder}/c", each, {"max_bytes": "8MiB"}) for each in (source, target))
        assert reader.batch_exists(KEYS) == 0
        assert writer.batch_set_v1(KEYS[:3], tokens([5, 1, 2])) == [True] * 3
        assert reader.batch_exists(KEYS) == 3
        assert reader.batch_get_v1(KEYS, tokens([7, 0, 9, 3])) == [True, True, True, False]
        assert torch.equal(pages(target, [7, 0, 9]), pages(source, [5, 1, 2])), (layout, is_mla)
        assert target.kv_buffer.count_nonzero() == pages(source, [5, 1, 2]).count_nonzero()
        writer.close()
        reader.close()


def case_mla_pages_whose_two_parts_are_kept_apart(folder):
    for layout, dim in ("page_first_kv_split", 0), ("layer_first_kv_split", 1):
        storage = ours(f"file://{folder}", both := pool(layout, is_mla=True))
        parts = [both.k_buffer.normal_(), both.v_buffer.normal_()]
        assert storage.batch_set_v1(KEYS[:2], tokens([5, 1])) == [True] * 2
        assert storage.batch_get_v1(KEYS[:2], tokens([2, 7])) == [True] * 2
        for part in parts:
            assert torch.equal(*(part.index_select(dim, torch.tensor(at)) for at in ([5, 1], [2, 7])))


def case_deployments_never_mix_but_mla_ranks_share(folder):
    url = f"file://{folder}"
    for is_mla in False, True:
        ours(url, filled("page_first", is_mla)).batch_set_v1(KEYS, tokens(range(4)))
        same = pool("page_first", is_mla)
        others = [ours(url, same, pp_rank=1, pp_size=2), ours(url, same, attn_cp_rank=1, attn_cp_size=2)]
        others += [ours(url, same, {"namespace": "new"}), ours(url, same, extra={"interface_v1": 0})]
        others += [ours(url, pool("page_first", is_mla, torch.float16)), ours(url, pool("layer_first", is_mla))]
        assert [other.batch_exists(KEYS) for other in others] == [0] * len(others)
        others[0].clear()
        assert [ours(url, same, tp_rank=rank).batch_exists(KEYS) for rank in (0, 1)] == [4, 4 * is_mla]
    ours(url, same).clear()
    assert ours(url, same).batch_exists(KEYS) == 0


def case_a_damaged_page_is_a_miss_until_it_is_stored_again(folder):
    storage = ours(f"file://{folder}", source := filled("page_first"))
    storage.batch_set_v1(KEYS, tokens(range(4)))
    damage(folder, KEYS[2])
    assert storage.batch_get_v1(KEYS, tokens(range(4, 8)))[:3] == [True, True, False]
    assert storage.batch_set_v1(KEYS, tokens(range(4))) == storage.batch_get_v1(KEYS, tokens(range(4, 8))) == [True] * 4
    assert torch.equal(pages(source, range(4)), pages(source, range(4, 8)))


def case_a_hung_store_is_a_miss(_):
    with socket.create_server(("127.0.0.1", 0)) as hung:
        storage = ours(
            f"valkey://127.0.0.1:{hung.getsockname()[1]}",
            filled("page_first"),
            {"timeout": "200ms", "lookup_timeout": 0.2},
        )
        assert storage.batch_exists(KEYS) == 0
        for call in storage.batch_set_v1, storage.batch_get_v1:
            assert call(KEYS, tokens(range(4))) == [False] * 4


def trailing(name, keys, indices=None):
    return PoolTransfer(name, indices, keys=keys, hit_policy=PoolHitPolicy.TRAILING_PAGES)


def hybrid(folder, is_mla=False, has_side_states=False, **changes):
    others = {"swa": filled("layer_first"), "mamba": states(has_side_states), "draft": filled("page_first", layers=1)}
    return ours(f"file://{folder}", filled("page_first", is_mla), others=others, **changes)


def case_windows_states_and_drafts_move_between_servers(folder):
    def transfers(first):
        window, state = tokens([first + 1, first]), torch.tensor([first])
        draft = PoolTransfer("draft", tokens(range(first, first + 4)), keys=KEYS)
        return [trailing("swa", KEYS[2:], window), trailing("mamba", KEYS[3:], state), draft]

    def contents(storage, first):
        pools = storage.registered_pools
        return [
            pools[it.name].get_data_page(at, flat=True) for it in transfers(first) for at in it.host_indices[::PAGE]
        ]

    for has_side_states in False, True:
        writer, reader = (hybrid(folder / str(has_side_states), has_side_states=has_side_states) for _ in range(2))
        moved = {"swa": [True] * 2, "mamba": [True], "draft": [True] * 4}
        assert reader.batch_get_v2(transfers(5)) == {name: [False] * len(each) for name, each in moved.items()}
        assert writer.batch_set_v2(transfers(1)) == reader.batch_get_v2(transfers(5)) == moved
        assert all(map(torch.equal, contents(writer, 1), contents(reader, 5)))
    with refused("32 indices for 1 pages"):
        reader.batch_get_v2([trailing("swa", KEYS[:1], tokens([1, 2]))])


def case_the_boundaries_are_those_of_sglangs_own_backend(folder):
    rng, keys, ends = random.Random(1), [f"{index:064x}" for index in range(8)], set()
    for trial in range(40):
        storage = hybrid(folder / str(trial))
        others = {name: each for name, each in storage.registered_pools.items() if name != "kv"}
        with mock.patch.dict(os.environ, SGLANG_HICACHE_FILE_BACKEND_STORAGE_DIR=str(folder / f"theirs{trial}")):
            theirs = backend("file", {}, storage.mem_pool_host, others)
        for name, share in {"kv": 0.95, "draft": 0.95, "swa": 0.8, "mamba": 0.5}.items():
            for key in (key for key in keys if rng.random() < share):
                page = PoolTransfer(name, torch.tensor([0]) if name == "mamba" else tokens([0]), keys=[key])
                assert storage.batch_set_v2([page]) == theirs.batch_set_v2([page]) == {name: [True]}
        asked = [trailing("swa", keys[-3:]), trailing("mamba", keys[-1:]), PoolTransfer("draft")]
        got, right = (each.batch_exists_v2(keys, asked) for each in (storage, theirs))
        assert (got.kv_hit_pages, got.restorable_prefix_pages) == (right.kv_hit_pages, right.restorable_prefix_pages)
        assert right.extra_pool_hit_pages.items() <= got.extra_pool_hit_pages.items()
        ends.add(got.kv_hit_pages)
    assert len(ends) > 5


def case_a_damaged_state_gives_the_next_boundary_down(folder):
    storage, asked = hybrid(folder), [trailing("mamba", KEYS[-1:])]
    storage.batch_set_v1(KEYS, tokens(range(4)))
    storage.batch_set_v2([trailing("mamba", KEYS[1::2], torch.tensor([1, 2]))])
    assert storage.batch_exists_v2(KEYS, asked).restorable_prefix_pages == [2, 4]
    damage(folder, f"{KEYS[3]}.mamba")
    assert storage.batch_get_v2([trailing("mamba", KEYS[3:], torch.tensor([3]))]) == {"mamba": [False]}
    assert storage.batch_exists_v2(KEYS, asked).kv_hit_pages == 2


def case_mla_ranks_share_their_kv_but_not_their_states_or_drafts(folder):
    first, second = (hybrid(folder, is_mla=True, tp_rank=rank) for rank in (0, 1))
    own = [trailing("mamba", KEYS[3:], torch.tensor([1])), PoolTransfer("draft", tokens(range(4)), keys=KEYS)]
    first.batch_set_v1(KEYS, tokens(range(4)))
    first.batch_set_v2(own)
    assert first.batch_exists_v2(KEYS, own).kv_hit_pages == 4 and second.rank_keyed_mha_drafts
    assert second.batch_exists_v2(KEYS, own).extra_pool_hit_pages == {"kv": 4, "mamba": 0, "draft": 0}


def case_a_model_whose_kv_is_all_in_compressed_pools(folder):
    packed = DeepSeekV4PagedHostPool(
        "c4", [torch.zeros(8, 96, dtype=torch.uint8)] * 2, 96, 16, PAGE, "page_first", pin_memory=False
    )
    packed.kv_buffer.random_()
    storage = ours(
        f"cache://{folder}/c", LogicalHostPool(16 * PAGE, PAGE), {"max_bytes": "1MiB"}, others={"c4": packed}
    )
    assert storage.batch_set_v1(KEYS, tokens(range(4))) == storage.batch_get_v1(KEYS, tokens(range(4))) == [True] * 4
    storage.batch_set_v2([PoolTransfer("c4", tokens([3, 1, 2]), keys=KEYS[:3])])
    assert storage.batch_exists_v2(KEYS, [PoolTransfer("c4")]).kv_hit_pages == 3
    in_pairs = PoolTransfer("c4", hit_policy=PoolHitPolicy.BLOCK_GROUPS, block_pages=2)
    assert storage.batch_exists_v2(KEYS, [in_pairs]).restorable_prefix_pages == [2]
    assert storage.batch_get_v2([PoolTransfer("c4", tokens([7, 8]), keys=KEYS[:2])]) == {"c4": [True] * 2}
    assert torch.equal(pages(packed, [3, 1]), pages(packed, [7, 8]))


def case_every_mla_rank_writes_if_other_nodes_cannot_read_the_store(folder):
    def skips(url, nnodes):
        launch(path, tp_size=2, nnodes=nnodes, dist_init_addr="127.0.0.1:1")
        storage = ours(url, pool("page_first", is_mla=True), tp_rank=1)
        return HiCacheController.backup_skip.fget(mock.Mock(storage_backend=storage, storage_config=storage._config))

    path, shared = model(folder / "model"), "valkey://127.0.0.1:1"
    cases = [(f"file://{folder}/kv", 1), (f"file://{folder}/kv", 2), (shared, 2), ("mem://own", 1)]
    assert [in_child(lambda each=each: skips(*each)) for each in cases] == [True, False, True, False]


def case_small_pages_get_a_warning_that_names_a_better_size(folder):
    with unittest.TestCase().assertLogs("ferry", "WARNING") as log:
        ours(f"file://{folder}", pool("page_first"))
        ours(f"file://{folder}", pool("page_first", heads=8))
        ours("s3://bucket", pool("page_first", heads=8), {"endpoint": "http://127.0.0.1:1"})
    assert re.findall(r"Use --page-size (\d+)", "".join(log.output)) == ["64", "256"]


def case_metrics_reach_sglangs_registry(folder):
    storage = ours(f"file://{folder}", source := filled("page_first"), enable_storage_metrics=True)
    storage.batch_set_v1(KEYS, tokens(range(4)))
    storage.close()
    labels = {"model_name": storage._config.model_name, "service": "kv", "operation": "put", "handle": ""}
    assert (
        prometheus_client.REGISTRY.get_sample_value("ferry_item_bytes_total", labels) == pages(source, range(4)).nbytes
    )


def case_the_copying_path_works_too(folder):
    storage = ours(f"file://{folder}", source := filled("layer_first"), extra={"interface_v1": 0})
    assert storage.batch_set(KEYS[:2], list(pages(source, [3, 4]))) and storage.exists(KEYS[1])
    *found, missing = storage.batch_get(KEYS[:3], [source.get_dummy_flat_data_page() for _ in range(3)])
    assert torch.equal(torch.stack(found), pages(source, [3, 4])) and missing is None


def serve(folder, path, then=None, namespace="", env=None, **arguments):
    """How many pages a new server finds. It then stores them all. `then` comes before both."""

    def run():
        os.environ.update(env or {})
        launch(str(path), **{"served_model_name": "org/model"} | arguments)
        storage = ours(f"file://{folder}/kv", filled("page_first"), {"namespace": namespace})
        if then:
            then()
        found = storage.batch_exists(KEYS)
        assert storage.batch_get_v1(KEYS, tokens(range(4, 8))).count(True) == found
        storage.batch_set_v1(KEYS, tokens(range(4)))
        return found

    return in_child(run)


def case_another_model_under_the_same_name_misses_and_the_same_elsewhere_hits(folder):
    assert serve(folder, path := model(folder / "model")) == 0
    copy = shutil.copytree(path, folder / "copy")
    assert serve(folder, model(folder / "model", seed=2)) == 0
    unlike = {"served_model_name": "copy", "port": 1234, "base_gpu_id": 2, "mem_fraction_static": 0.5}
    env = {"SGLANG_RUN_ID": "2", "SGLANG_HOST_IP": "127.0.0.2", "SGLANG_PORT_80_TCP_PROTO": "tcp"}
    assert serve(folder, copy, env=env, hicache_ratio=3, log_level="debug", **unlike) == 4


def case_another_pipeline_partition_misses(folder):
    path = model(folder / "model")
    found = [serve(folder, path, env={"SGLANG_PP_LAYER_PARTITION": each}) for each in ("3,3,2", "2,3,3", "3,3,2")]
    assert found == [0, 0, 4]


def case_each_setting_that_changes_kv_misses(folder):
    path, scales, draft = model(folder / "model"), folder / "scales.json", folder / "draft"
    rope = json.dumps({"rope_parameters": {"rope_type": "default", "rope_theta": 500.0}})
    others = [{}, {"json_model_override_args": rope}, {"kv_cache_dtype": "fp8_e4m3"}, {"dtype": "float16"}]
    assert [serve(folder, path, **other) for other in others] == [0] * len(others)
    for seed, found in (2, 0), (3, 0), (2, 4):
        scales.write_text(str(seed))
        assert serve(folder, path, quantization_param_path=str(scales)) == found
        assert serve(folder, path, speculative_draft_model_path=model(draft, seed)) == found


def case_a_new_lora_under_the_same_name_and_path_misses(folder):
    path = model(folder / "model")
    found = [serve(folder, path, lora_paths=[f"tuned={lora(folder / 'lora', seed)}"]) for seed in (1, 2, 1)]
    assert found == [0, 0, 4]


def case_a_hub_models_new_revision_misses(folder):
    first = hub_model("org/tiny", seed=1)
    assert serve(folder, "org/tiny") == 0
    hub_model("org/tiny", seed=2)
    assert [serve(folder, "org/tiny"), serve(folder, "org/tiny", revision=first)] == [0, 4]


def manager_of_weights():
    """The real one and the real check that precedes each update, with no model behind them."""
    updater = mock.Mock(spec=WeightUpdater, get_model=torch.nn.Identity)
    updater.load_rejection = lambda name: WeightUpdater.load_rejection(updater, name)
    updater.update_weights_from_disk.return_value = updater.update_weights_from_ipc.return_value = True, ""
    worker = mock.Mock(weight_update_runners=lambda: [("target", mock.Mock(weight_updater=updater))])
    parts = {name: mock.Mock() for name in ("memory_saver_adapter", "flush_cache", "is_fully_idle", "scheduler")}
    with mock.patch.object(SchedulerWeightUpdaterManager, "__post_init__"):
        return SchedulerWeightUpdaterManager(tp_worker=worker, draft_worker=None, **parts)


def case_a_weight_update_stops_the_cache(folder):
    def update():
        request = io_struct.UpdateWeightFromDiskReqInput(model_path=path)
        with unittest.TestCase().assertLogs("ferry", "WARNING"):
            assert manager_of_weights().update_weights_from_disk(request).success

    path = model(folder / "model")
    assert [serve(folder, path, then) for then in (update, None, None, update)] == [0, 0, 4, 0]


def case_weights_that_cannot_be_told_need_a_namespace(folder):
    path = model(folder / "model")
    assert serve(folder, path) == 0
    for cause, arguments in ("dummy", {"load_format": "dummy"}), ("attached", {"hicache_storage_backend": None}):
        with refused(f"{cause}.*namespace"):
            serve(folder, path, **arguments)
        assert [serve(folder, path, namespace=name + cause, **arguments) for name in "aba"] == [0, 0, 4]


def case_files_that_were_replaced_during_the_start_are_refused(folder):
    def run():
        launch(path)
        time.sleep(2.1)
        model(folder / "model", seed=2)
        ours(f"file://{folder}/kv", pool("page_first"))

    path = model(folder / "model")
    with refused("model.safetensors changed"):
        in_child(run)


with tempfile.TemporaryDirectory() as name:
    launch(model(Path(name)), load_format="dummy")
    run_all(globals())
