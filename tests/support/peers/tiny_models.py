"""A tiny random Llama and LoRAs for it, as files. Each seed gives other weights."""

import json
import os
from pathlib import Path

import torch
from safetensors.torch import save_file

WIDTH, LAYERS, VOCABULARY, RANK = 128, 2, 512, 8
CONFIG = {
    **{"architectures": ["LlamaForCausalLM"], "model_type": "llama", "dtype": "bfloat16", "vocab_size": VOCABULARY},
    **{"hidden_size": WIDTH, "intermediate_size": WIDTH, "num_hidden_layers": LAYERS, "max_position_embeddings": 512},
    **{"num_attention_heads": 2, "num_key_value_heads": 2},
}


def _save(path, shapes, seed):
    random = torch.Generator().manual_seed(seed)
    tensors = {name: torch.randn(shape, generator=random) / 10 + (len(shape) == 1) for name, shape in shapes.items()}
    path.parent.mkdir(parents=True, exist_ok=True)
    save_file({name: tensor.bfloat16() for name, tensor in tensors.items()}, path)


def model(folder, seed=1):
    shapes = {"model.norm": [WIDTH], "model.embed_tokens": [VOCABULARY, WIDTH], "lm_head": [VOCABULARY, WIDTH]}
    for layer in (f"model.layers.{number}" for number in range(LAYERS)):
        shapes |= {f"{layer}.{name}_layernorm": [WIDTH] for name in ("input", "post_attention")}
        shapes |= {f"{layer}.self_attn.{name}_proj": [WIDTH, WIDTH] for name in "qkvo"}
        shapes |= {f"{layer}.mlp.{name}_proj": [WIDTH, WIDTH] for name in ("gate", "up", "down")}
    _save(folder / "model.safetensors", {f"{name}.weight": shape for name, shape in shapes.items()}, seed)
    (folder / "config.json").write_text(json.dumps(CONFIG))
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
