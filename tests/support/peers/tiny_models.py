"""A tiny random Llama, LoRAs for it, and hybrid models, as files. Each seed gives other weights."""

import json
import os
from pathlib import Path

import torch
from safetensors.torch import save_file

WIDTH, LAYERS, VOCABULARY, RANK = 128, 2, 512, 8
CONFIG = {
    **{"architectures": ["LlamaForCausalLM"], "model_type": "llama", "dtype": "bfloat16", "vocab_size": VOCABULARY},
    **{"hidden_size": WIDTH, "intermediate_size": WIDTH, "num_hidden_layers": LAYERS, "max_position_embeddings": 4096},
    **{"num_attention_heads": 2, "num_key_value_heads": 2},
}

HYBRIDS = {
    "gemma3_text": {"layer_types": ["sliding_attention", "full_attention"] * 2, "sliding_window": 200},
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2, "block_auto_adjust_ff_dim": False}
    | {"conv_dim": WIDTH, "block_dim": WIDTH},
    "qwen3_next": {"layer_types": ["linear_attention", "full_attention"] * 2, "num_experts": 2}
    | {"num_experts_per_tok": 2, "moe_intermediate_size": WIDTH, "shared_expert_intermediate_size": WIDTH}
    | {f"linear_{name}_head_dim": 128 for name in ("key", "value")}
    | {f"linear_num_{name}_heads": 2 for name in ("key", "value")},
}


def _save(path, shapes, seed):
    random = torch.Generator().manual_seed(seed)
    tensors = {name: torch.randn(shape, generator=random) / 10 + (len(shape) == 1) for name, shape in shapes.items()}
    path.parent.mkdir(parents=True, exist_ok=True)
    save_file({name: tensor.bfloat16() for name, tensor in tensors.items()}, path)


def model(folder, seed=1, **changes):
    config = CONFIG | changes
    heads = config["num_attention_heads"] * config.get("head_dim", WIDTH // 2)
    shapes = {"model.norm": [WIDTH], "model.embed_tokens": [VOCABULARY, WIDTH], "lm_head": [VOCABULARY, WIDTH]}
    for layer in (f"model.layers.{number}" for number in range(config["num_hidden_layers"])):
        shapes |= {f"{layer}.{name}_layernorm": [WIDTH] for name in ("input", "post_attention")}
        shapes |= {f"{layer}.self_attn.{name}_proj": [heads, WIDTH] for name in "qkv"}
        shapes[f"{layer}.self_attn.o_proj"] = [WIDTH, heads]
        shapes |= {f"{layer}.mlp.{name}_proj": [WIDTH, WIDTH] for name in ("gate", "up", "down")}
    _save(folder / "model.safetensors", {f"{name}.weight": shape for name, shape in shapes.items()}, seed)
    (folder / "config.json").write_text(json.dumps(config))
    return str(folder)


def hybrid(folder, kind):
    import transformers

    sizes = {name: value for name, value in CONFIG.items() if name not in ("architectures", "model_type")}
    sizes |= {"num_hidden_layers": 4, "head_dim": 64, "initializer_range": 0.1}
    torch.manual_seed(1)
    config = transformers.AutoConfig.for_model(kind, **sizes | HYBRIDS[kind])
    transformers.AutoModelForCausalLM.from_config(config).bfloat16().save_pretrained(folder)
    return str(folder)


def lora(folder, seed=1):
    name = "base_model.model.model.layers.0.self_attn.v_proj.lora_{}.weight".format
    _save(folder / "adapter_model.safetensors", {name("A"): [RANK, WIDTH], name("B"): [WIDTH, RANK]}, seed)
    config = {"peft_type": "LORA", "r": RANK, "lora_alpha": 4 * RANK, "target_modules": ["v_proj"]}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return str(folder)


def hub_model(name, seed):
    """Puts a model in the Hugging Face cache as the branch main, and returns its commit."""
    cached, commit = Path(os.environ["HF_HOME"], "hub", f"models--{name.replace('/', '--')}"), f"{seed:040x}"
    model(cached / "snapshots" / commit, seed)
    (cached / "refs").mkdir(exist_ok=True)
    (cached / "refs" / "main").write_text(commit)
    return commit
