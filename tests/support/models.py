"""A made-up model, and a real small one that is downloaded from the Hugging Face hub into .tools."""

import sys
from pathlib import Path

from . import tools

TOKENIZER_FILES = {
    name: name.encode()
    for name in [
        *["config.json", "generation_config.json", "tokenizer.json", "special_tokens_map.json", "vocab.json"],
        *["merges.txt", "spiece.model", "chat_template.jinja", "templates/tools.jinja", "tokenization_custom.py"],
    ]
}
OTHER_FILES = {"README.md": b"", "model.safetensors.index.json": b"{}", "tokenizer/notes.txt": b"notes"}
MODEL = TOKENIZER_FILES | OTHER_FILES | {"model.safetensors": b"w" * 400_000, "tokenizer/pytorch_model.bin": b"w"}

MODEL_ID = "HuggingFaceTB/SmolLM2-135M-Instruct"

_DOWNLOAD = """
import sys
sys.path.insert(0, sys.argv[1])
from huggingface_hub import snapshot_download
snapshot_download(sys.argv[2], cache_dir=sys.argv[3], allow_patterns=sys.argv[4:])
"""
_FILES = ["config.json", "generation_config.json", "model.safetensors", "*token*.json", "vocab.json", "merges.txt"]


def hub_package() -> Path:
    """A folder for PYTHONPATH that holds huggingface_hub."""
    return tools.pip("huggingface-hub", "huggingface_hub==2.8.0")


def cached_model() -> Path:
    """The model's folder as huggingface_hub makes it: refs/, blobs/, and snapshots/ full of links."""

    def download(cache: Path) -> None:
        tools.run(sys.executable, "-c", _DOWNLOAD, hub_package(), MODEL_ID, cache, *_FILES)

    cache = tools.installed("model", " ".join([MODEL_ID, *_FILES]), download)
    return cache / f"models--{MODEL_ID.replace('/', '--')}"


def snapshot(model: Path | None = None) -> Path:
    """The folder that refs/main names, which holds config.json, model.safetensors and the tokenizer."""
    model = model or cached_model()
    return model / "snapshots" / (model / "refs" / "main").read_text()
