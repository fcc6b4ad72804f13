"""What SGLang's arguments say about its KV, and whether its weights are still the ones that they name."""

from collections.abc import Callable, Mapping
from typing import Any

import psutil
import sglang
from sglang.srt import runtime_context
from sglang.srt.arg_groups.arg_utils import namespace_of
from sglang.srt.managers.scheduler_components.weight_updater import SchedulerWeightUpdaterManager
from sglang.srt.model_executor.model_runner_components.weight_updater import WeightUpdater

from ._engine import intercept
from ._key_prefix import key_prefix, relevant, variables
from ._model_files import UnknownModelError, check_format, config_identity, identity, weights_identity
from .runtime import logger

_HARMLESS_GROUPS = {
    "serving",
    "schedule",
    "disagg",
    "observability",
    "device",
    "exec.graph",
    "exec.comm",
    "exec.overlap",
}
_EXCEPTIONS = {"device", "forward_hooks", "enable_quant_communications", "prefill_only_disable_kv_cache"}
_FOLDERS = ("uno_lora_path", "kt_weight_path", "modelopt_checkpoint_restore_path")
_HARMLESS = (
    # They name files, which count by their contents.
    *("model_path", "speculative_draft_model_path", "*revision", "download_dir", "lora_paths", *_FOLDERS),
    # What comes before and after the model.
    *("allow*_media_*", "media_url_*", "mm_*_worker_num", "*watermark*", "sampling_*", "grammar_backend"),
    # Speed and room. The host pool gives its own layout.
    *("hicache_*", "radix_eviction_*", "*_size_mb", "max_*_loras", "max_lora_*", "*weight_loader_*", "*offload_*"),
    *("pp_max_micro_batch_size", "*eplb*", "expert_distribution_*", "deepep_config", "*_cpu_backup"),
    # Where it runs, and what it talks to.
    *("_*", "*_port", "*_addr", "*_dir", "*_socket", "*timeout", "*_ib_device", "*_save_path", "*_export_path"),
    *("nnodes", "node_rank", "dp_size", "load_balance_method", "ep_join_*"),
)


class _Weights:
    """SGLang tells a backend of no update. Its own check before each one, of any kind, is the sign."""

    have_changed = False

    def __init__(self) -> None:
        intercept(WeightUpdater, "load_rejection", self._on_update)
        intercept(SchedulerWeightUpdaterManager, "release_memory_occupation", self._on_release)

    def _on_update(self, call: Callable[[], str | None], /, op: str, **_: object) -> str | None:
        if (rejection := call()) is None:
            self._stop(op)
        return rejection

    def _on_release(self, call: Callable[[], Any], /, recv_req: Any, **_: object) -> Any:
        features = runtime_context.get_exec().features
        is_lost = features.enable_memory_saver and not features.enable_weights_cpu_backup
        if is_lost and "weights" in (recv_req.tags or ["weights"]):
            self._stop("release_memory_occupation")
        return call()

    def _stop(self, cause: str) -> None:
        if not self.have_changed:
            logger.warning(
                "Ferry caches nothing until SGLang restarts, since it cannot tell the weights after %s", cause
            )
        self.have_changed = True


weights = _Weights()


def prefix_of(layout: Mapping[str, object], storage_name: str, namespace: str) -> str:
    context, hf_config = runtime_context.get_context(), runtime_context.process_model_config().hf_config
    arguments, groups = context.resolved_server_args_dict(), namespace_of(type(context.server_args))
    kept = {name for name in arguments if name in _EXCEPTIONS or groups.get(name) not in _HARMLESS_GROUPS}
    facts = {name: arguments[name] for name in kept} | {
        "sglang": sglang.__version__,
        "hf_config": hf_config,
        "variables": variables("SGLANG_", "SGL_"),
        "layout": layout,
        # SGLang adds the resolved type of the KV, which the pool may hold as plain bytes.
        "format": storage_name.removeprefix(arguments["served_model_name"]),
    }
    settings = relevant(facts, _HARMLESS)
    return key_prefix(
        "sglang", arguments["model_path"], hf_config.model_type, lambda: _files(arguments), settings, namespace
    )


def _files(arguments: Mapping[str, Any]) -> list[str]:
    if runtime_context.get_server_args().hicache_storage_backend != "dynamic":
        raise UnknownModelError("the backend was attached to a running server, whose weights may have been updated")
    if arguments["weight_cache_mode"] != "off":
        raise UnknownModelError("the weights come from another process")
    # The process's start is rounded down by up to a second, and its imports take longer than that.
    since, cache = psutil.Process().create_time() + 2, arguments["download_dir"]

    def model(path: str, revision: str | None, load_format: str) -> list[str]:
        check_format(load_format)
        return [weights_identity(path, revision, cache, since), *([config_identity(path, revision)] if cache else [])]

    found = model(arguments["model_path"], arguments["revision"], arguments["load_format"])
    if draft := arguments["speculative_draft_model_path"]:
        load_format = arguments["speculative_draft_load_format"] or arguments["load_format"]
        found += model(draft, arguments["speculative_draft_model_revision"], load_format)
    # A page's hash covers its LoRA's id: for these a digest of the name and path, and for later ones a random number.
    loras = runtime_context.get_lora().lora_paths or ()
    found += sorted(f"{lora.lora_id} {weights_identity(lora.lora_path, since=since)}" for lora in loras)
    return found + [f"{name} {identity(arguments[name])}" for name in _FOLDERS if arguments[name]]
