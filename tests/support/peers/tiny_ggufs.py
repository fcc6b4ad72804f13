"""tiny_ggufs.py FOLDER: small models with random weights, one of each kind of state, a LoRA adapter and a projector.

A token is one byte, and the models write only small letters, so that every reply is valid text.
"""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import gguf
import numpy as np

WIDTH, INNER, LAYERS = 64, 128, 6
TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
SPECIAL = ["<|endoftext|>", "<|im_start|>", "<|im_end|>", "<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"]
# Byte-level BPE spells the bytes that are not printable with the characters from 256 on.
PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
TOKENS = [*SPECIAL, *map(chr, [*PRINTABLE, *range(256, 512 - len(PRINTABLE))]), "~~"]


class Writer(gguf.GGUFWriter):
    rng: Any

    def random(self, name: str, *shape: int, scale: float | None = None) -> None:
        self.add_tensor(name, (self.rng.standard_normal(shape) * (scale or shape[-1] ** -0.5)).astype("f4"))

    def ones(self, name: str, size: int = WIDTH) -> None:
        self.add_tensor(name, np.ones(size, "f4"))


@contextmanager
def writing(name: str, architecture: str, seed: int = 0) -> Iterator[Writer]:
    file = Writer(f"{sys.argv[1]}/{name}.gguf", architecture, split_max_tensors=20 if name == "parts" else 0)
    file.rng = np.random.default_rng(seed)
    yield file
    file.write_header_to_file()
    file.write_kv_data_to_file()
    file.write_tensors_to_file()
    file.close()


def describe(file: Writer, architecture: str, heads: int) -> None:
    is_recurrent = architecture == "mamba"
    file.add_block_count(LAYERS)
    file.add_context_length(32768)
    file.add_embedding_length(WIDTH)
    file.add_layer_norm_rms_eps(1e-5)
    file.add_feed_forward_length(0 if is_recurrent else INNER)
    file.add_head_count(0 if is_recurrent else heads)
    file.add_tokenizer_model("gpt2")
    file.add_tokenizer_pre("smollm")
    file.add_token_list(TOKENS)
    file.add_token_types([3 if token in SPECIAL else 1 for token in TOKENS])
    file.add_token_merges(["~ ~"])
    file.add_bos_token_id(1)
    file.add_eos_token_id(2)
    file.add_add_bos_token(False)
    file.add_chat_template(TEMPLATE)
    if is_recurrent:
        file.add_ssm_conv_kernel(4)
        file.add_ssm_inner_size(INNER)
        file.add_ssm_state_size(16)
        file.add_ssm_time_step_rank(4)
    elif architecture == "lfm2":
        file.add_head_count_kv([layer % 2 for layer in range(LAYERS)])
        file.add_uint32("lfm2.shortconv.l_cache", 3)
    else:
        file.add_head_count_kv(heads)
        file.add_key_length(WIDTH)
        file.add_value_length(WIDTH)
    if architecture == "gemma3":
        file.add_sliding_window(128)


def add_layer(file: Writer, architecture: str, layer: int, heads: int) -> None:
    norms = ["attn_norm"]
    if architecture == "mamba":
        shapes = {"ssm_in": (2 * INNER, WIDTH), "ssm_conv1d": (INNER, 4), "ssm_x": (36, INNER), "ssm_dt": (INNER, 4)}
        shapes["ssm_out"] = (WIDTH, INNER)
        file.random(f"blk.{layer}.ssm_conv1d.bias", INNER)
        file.random(f"blk.{layer}.ssm_dt.bias", INNER)
        # It forgets slowly, so that a wrong state shows.
        file.add_tensor(f"blk.{layer}.ssm_a", np.full((INNER, 16), -0.01, "f4"))
        file.ones(f"blk.{layer}.ssm_d", INNER)
    else:
        shapes = {"ffn_gate": (INNER, WIDTH), "ffn_up": (INNER, WIDTH), "ffn_down": (WIDTH, INNER)}
        norms.append("ffn_norm")
        if architecture == "lfm2" and layer % 2 == 0:
            shapes |= {"shortconv.conv": (WIDTH, 3), "shortconv.in_proj": (3 * WIDTH, WIDTH)}
            shapes["shortconv.out_proj"] = (WIDTH, WIDTH)
        else:
            shapes |= {f"attn_{name}": (heads * WIDTH, WIDTH) for name in "qkv"}
            shapes["attn_output"] = (WIDTH, heads * WIDTH)
            norms += ["attn_q_norm", "attn_k_norm"] if architecture != "llama" else []
            norms += ["post_attention_norm", "post_ffw_norm"] if architecture == "gemma3" else []
    for name, shape in shapes.items():
        file.random(f"blk.{layer}.{name}.weight", *shape, scale=0.2 if name.startswith("attn") else None)
    for name in norms:
        file.ones(f"blk.{layer}.{name}.weight")


def write_model(name: str, architecture: str, seed: int = 0, heads: int = 1) -> None:
    with writing(name, architecture, seed) as file:
        describe(file, architecture, heads)
        file.random("token_embd.weight", len(TOKENS), WIDTH, scale=0.3)
        file.ones("token_embd_norm.weight" if architecture == "lfm2" else "output_norm.weight")
        is_letter = np.array([[len(token) == 1 and "a" <= token <= "z"] for token in TOKENS])
        file.add_tensor("output.weight", (file.rng.standard_normal((len(TOKENS), WIDTH)) * is_letter).astype("f4"))
        for layer in range(LAYERS):
            add_layer(file, architecture, layer, heads)


def write_adapter(name: str, seed: int) -> None:
    with writing(name, "llama", seed) as file:
        file.add_type("adapter")
        file.add_string("adapter.type", "lora")
        file.add_float32("adapter.lora.alpha", 8)
        for target in (f"blk.{layer}.attn_{name}.weight" for layer in range(LAYERS) for name in "kv"):
            file.random(f"{target}.lora_a", 8, WIDTH, scale=0.2)
            file.random(f"{target}.lora_b", WIDTH, 8, scale=0.2)


def write_projector(name: str, seed: int) -> None:
    with writing(name, "clip", seed) as file:
        file.add_bool("clip.has_vision_encoder", True)
        file.add_string("clip.projector_type", "gemma3")
        file.add_bool("clip.use_gelu", True)
        sizes = {"image_size": 224, "patch_size": 14, "embedding_length": 32, "feed_forward_length": 64}
        for key, size in (sizes | {"block_count": 1, "projection_dim": WIDTH, "attention.head_count": 1}).items():
            file.add_uint32(f"clip.vision.{key}", size)
        file.add_float32("clip.vision.attention.layer_norm_epsilon", 1e-6)
        file.add_array("clip.vision.image_mean", [0.5] * 3)
        file.add_array("clip.vision.image_std", [0.5] * 3)
        shapes = {"v.patch_embd": (32, 3, 14, 14), "v.position_embd": (256, 32), "mm.input_projection": (32, WIDTH)}
        shapes |= {f"v.blk.0.attn_{part}": (32, 32) for part in ("q", "k", "v", "out")}
        for tensor, shape in (shapes | {"v.blk.0.ffn_up": (64, 32), "v.blk.0.ffn_down": (32, 64)}).items():
            file.random(f"{tensor}.weight", *shape, scale=0.1)
        for norm in "v.blk.0.ln1", "v.blk.0.ln2", "v.post_ln", "mm.soft_emb_norm":
            file.ones(f"{norm}.weight", 32)
        for bias in "v.blk.0.ln1", "v.blk.0.ln2", "v.post_ln", "v.patch_embd":
            file.random(f"{bias}.bias", 32, scale=0.1)


for kind, family in {"dense": "llama", "window": "gemma3", "hybrid": "lfm2", "recurrent": "mamba"}.items():
    write_model(kind, family)
write_model("dense-other", "llama", seed=1)
write_model("parts", "llama")
# Its state takes 768 KiB for each token.
write_model("wide", "llama", heads=256)
for number, suffix in enumerate(["", "-other"]):
    write_adapter(f"lora{suffix}", 5 + number)
    write_projector(f"mmproj{suffix}", 7 + number)
