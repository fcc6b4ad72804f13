"""Loading 1 GiB of safetensors into host memory, beside Run:ai Model Streamer. Both have their default settings."""

import functools
import json
import math
import random
from collections.abc import Callable

import origin
from harness import Figures, compile_program, figures, report, take_turns
from origin import CLIENT_CPU, Arguments, Files, words
from support import tools
from support.checkpoint import Tensor, safetensors_file

PEER = "Run:ai Model Streamer"
SHARDS, LAYERS_PER_SHARD = 4, 2
# 128 MiB of BF16, in the proportions of a Llama layer.
LAYER = {
    "input_layernorm": (2048,),
    **{f"self_attn.{name}_proj": (2048, 2048) for name in "qkvo"},
    **{f"mlp.{name}_proj": (8192, 2048) for name in ("gate", "up", "down")},
    "post_attention_layernorm": (2048,),
}


def write_model(files: Files) -> Arguments:
    """Writes the shards and their index, and returns the arguments that load them."""
    rng, homes, plan = random.Random(0), {}, []
    for shard in range(SHARDS):
        file = f"model-{shard + 1:05}-of-{SHARDS:05}.safetensors"
        tensors = [
            Tensor(f"layers.{layer}.{name}.weight", rng.randbytes(2 * math.prod(shape)), None, "BF16", shape)
            for layer in range(shard * LAYERS_PER_SHARD, (shard + 1) * LAYERS_PER_SHARD)
            for name, shape in LAYER.items()
        ]
        offset = (files.bucket / file).write_bytes(safetensors_file(tensors)) - sum(len(t.buffers) for t in tensors)
        for tensor in tensors:
            homes[tensor.name] = file
            plan.append(f"{tensor.name} {file} {offset} {len(tensor.buffers)}\n")
            offset += len(tensor.buffers)
    (files.bucket / "model.safetensors.index.json").write_text(json.dumps({"weight_map": homes}))
    (files.root / "plan").write_text("".join(plan))
    return {"plan": files.root / "plan", "expect": files.bucket}


def ferry(arguments: Arguments) -> Callable[[], Figures]:
    return functools.partial(figures, compile_program("tensors/ferry_loader.cpp"), *words(arguments))


def runai(arguments: Arguments) -> Callable[[], Figures]:
    wheels = ["runai-model-streamer==0.18.0", "runai-model-streamer-s3==0.18.0"]
    packages = tools.pip("runai-streamer", "--no-deps", "--only-binary=:all:", *wheels)
    libraries = packages / "runai_model_streamer" / "libstreamer" / "lib"
    program = compile_program("tensors/runai_loader.cpp", f"-L{libraries}", "-lstreamer")
    env = {
        "LD_LIBRARY_PATH": libraries,
        "AWS_ENDPOINT_URL": arguments["endpoint"],
        "AWS_ACCESS_KEY_ID": arguments["access_key_id"],
        "AWS_SECRET_ACCESS_KEY": arguments["secret_access_key"],
        "AWS_REGION": "us-east-1",
        "RUNAI_STREAMER_S3_USE_VIRTUAL_ADDRESSING": 0,
    }
    return functools.partial(figures, program, *words(arguments), env=env)


def compare(case: str, arguments: Arguments, at_least: float) -> None:
    ours, peer = take_turns(ferry(arguments), runai(arguments))
    report(case, "GiB/s", ours["gib_per_s"], PEER, peer["gib_per_s"], at_least=at_least)
    report(case, "CPU s/GiB", ours["cpu_per_gib"], PEER, peer["cpu_per_gib"])


def main() -> None:
    with origin.files() as files:
        model = write_model(files)
        with origin.nginx(files) as access:
            compare("Load 1 GiB of safetensors, one core", model | access | {"cpu": CLIENT_CPU}, at_least=1.5)
            compare("Load 1 GiB of safetensors, every core", model | access, at_least=1.5)
        with origin.like_s3(files) as access:
            compare("Load 1 GiB of safetensors at 50 MB/s per connection", model | access, at_least=1)
