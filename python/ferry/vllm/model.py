"""What vLLM's configuration says about its KV: the files that it loaded, and its settings."""

from typing import Any

import torch
import vllm
from vllm import envs
from vllm.platforms import current_platform

from .._key_prefix import relevant, variables
from .._model_files import UnknownModelError, check_format, config_identity, locate, weights_identity
from .loader import source

_HARMLESS = (
    # They name files, which count by their contents, or are applied to the Hugging Face configuration, which counts.
    *("model", "model_weights", "revision", "download_dir", "model_loader_extra_config", "default_mm_loras"),
    *("hf_config_path", "hf_token", "hf_overrides", "quant_config", "target_*_config"),
    # What comes before and after the model.
    *("served_model_name", "tokenizer*", "skip_tokenizer_init", "allowed_*", "renderer_*", "mm_shm_*", "mm_ipc_*"),
    *("mm_processor_cache_*", "seed", "*generation_config", "*logprobs*", "logits_processors", "watermark_config"),
    *("structured_outputs_config", "reasoning_config"),
    # Speed and room.
    *("scheduler_config", "compilation_config", "optimization_level", "performance_mode", "enforce_eager"),
    *("gpu_memory_utilization", "num_?pu_blocks*", "kv_cache_memory_bytes", "kv_cache_size_tokens", "*sleep_*"),
    *("kv_cache_max_concurrency", "enable_extensible_kv_cache", "user_specified_block_size", "offload_config"),
    *("max_loras", "max_cpu_loras", "max_lora_rank", "safetensors_*", "use_tqdm_on_load", "eplb_config"),
    # Where it runs, and what it talks to.
    *("_*", "instance_id", "data_parallel_*", "master_*", "nnodes", "node_rank", "rank", "numa_*", "ray_*"),
    *("elastic_ep_*", "aux_output_config"),
    *("placement_group", "assigned_physical_gpu_ids", "distributed_executor_backend", "*timeout*", "*_save_*"),
    *("kv_offloading_*", "*_transfer_config", "*_events_config", "ec_manager_config", "model_share_config"),
    *("observability_config", "logging_config", "profiler_config", "watchdog_config", "fault_tolerance_config"),
)


def settings(config: Any) -> dict[str, object]:
    """The workers choose their kernels, and so the order of a block's bytes, by the kind of device."""
    ignored = envs.environment_variables.keys() - envs.compile_factors().keys()
    device: tuple[object, ...] = current_platform.device_name, current_platform.get_device_capability()
    if current_platform.is_cpu():
        device += torch.backends.cpu.get_cpu_capability(), torch.cpu._is_amx_tile_supported()
    facts = {"vllm": vllm.__version__, "device": device, "variables": variables("VLLM_", harmless=ignored)}
    return relevant({"config": config} | facts, _HARMLESS)


def files(config: Any) -> list[str]:
    """A draft model's layers are in the same blocks as its target's."""
    # vLLM's id is the time at which it made its configuration.
    since, draft = int(config.instance_id) / 1e9, config.speculative_config
    found = loaded(config.model_config, config.load_config, since)
    if draft and draft.draft_model_config not in (None, config.model_config):
        found += loaded(draft.draft_model_config, draft.draft_load_config or config.load_config, since)
    # A model such as Ultravox takes more weights from those that its configuration names.
    others = (value for name, value in vars(config.model_config.hf_config).items() if name.endswith("_model_id"))
    return found + [weights_identity(each, None, config.load_config.download_dir, since) for each in others if each]


def loaded(model: Any, load: Any, since: float) -> list[str]:
    """The identity of one model's weights, and what else says how its files were read."""
    if envs.VLLM_USE_MODELSCOPE and locate(model.model, model.revision) != model.model:
        raise UnknownModelError(f"{model.model} comes from ModelScope")
    if load.load_format == "ferry":
        url, include, _, options = source(load, model)
        return [
            weights_identity(url, since=since, **options),
            config_identity(model.model, model.revision),
            str(include),
        ]
    check_format(load.load_format)
    name = model.model_weights or model.model
    found = [weights_identity(name, model.revision, load.download_dir, since), str(load.model_loader_extra_config)]
    if locate(name, model.revision, load.download_dir) != locate(model.model, model.revision):
        found.append(config_identity(model.model, model.revision))
    return found
