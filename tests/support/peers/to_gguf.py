"""to_gguf.py FOLDER OUT converts SmolLM2, a Llama in bfloat16 safetensors, to 8-bit GGUF. It needs no PyTorch."""

import json
import sys
from pathlib import Path

import gguf
import numpy as np

NORMAL_TOKEN, CONTROL_TOKEN = 1, 3


def add_architecture(writer, config):
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(float(config["rope_theta"]))
    writer.add_rope_dimension_count(config["hidden_size"] // config["num_attention_heads"])


def add_tokenizer(writer, config, tokenizer):
    vocabulary, special = tokenizer["model"]["vocab"], {token["id"] for token in tokenizer["added_tokens"]}
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(sorted(vocabulary, key=vocabulary.get))
    writer.add_token_types([CONTROL_TOKEN if i in special else NORMAL_TOKEN for i in range(len(vocabulary))])
    writer.add_token_merges([m if isinstance(m, str) else " ".join(m) for m in tokenizer["model"]["merges"]])
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])
    writer.add_add_bos_token(False)


def add_tensors(writer, config, path):
    file = np.memmap(path, mode="r")
    data_start = 8 + int(file[:8].view("<u8")[0])
    header = json.loads(bytes(file[8:data_start]))
    header.pop("__metadata__", None)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    rotated_heads = {"q_proj": config["num_attention_heads"], "k_proj": config["num_key_value_heads"]}
    for name, entry in header.items():
        assert entry["dtype"] == "BF16"
        start, end = (data_start + offset for offset in entry["data_offsets"])
        values = (np.array(file[start:end]).view("<u2").astype("<u4") << 16).view("<f4").reshape(entry["shape"])
        if heads := rotated_heads.get(name.split(".")[-2]):
            # Hugging Face rotates the two halves of a head against each other, and llama.cpp neighbouring pairs.
            values = values.reshape(heads, 2, -1, values.shape[1]).swapaxes(1, 2).reshape(values.shape)
        kind = gguf.GGMLQuantizationType["F32" if values.ndim == 1 else "Q8_0"]
        writer.add_tensor(names.get_name(name, try_suffixes=(".weight",)), gguf.quantize(values, kind), raw_dtype=kind)


def main(folder, out):
    config, writer = json.loads((folder / "config.json").read_bytes()), gguf.GGUFWriter(out, "llama")
    add_architecture(writer, config)
    add_tokenizer(writer, config, json.loads((folder / "tokenizer.json").read_bytes()))
    add_tensors(writer, config, folder / "model.safetensors")
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
