"""Moves a conversation from one llama-server to another, with and without `ferry llama`, and prints the times."""

import sys
import tempfile
from pathlib import Path

from support import llama
from support.cli import flags
from support.llama_server import Answer, Llama, conversation, followed
from support.minio import Minio

# conda-forge's build has no vector code for 16-bit floats, which makes the tokens after a long prompt very slow.
ARGUMENTS = ["-c", "4096", "-fa", "off", "-ctk", "f32", "-ctv", "f32"]


def show(title: str, answer: Answer) -> Answer:
    reuse = f"reused {answer.reused:,} of {answer.prompt_tokens:,} tokens"
    print(f"{title}: first token after {answer.first_token_s * 1000:,.0f} ms, {reuse}\n  {answer.text!r}", flush=True)
    return answer


def main() -> None:
    print("The first run downloads llama.cpp, MinIO and a model (about 1.5 GB on disk).", flush=True)
    arguments, messages = ["-m", llama.gguf(), *ARGUMENTS], conversation(0, boats=100)
    with tempfile.TemporaryDirectory() as folder, Minio(Path(folder)) as minio:
        ferry = ["--store", f"s3://{minio.new_bucket()}/prompts", *flags(minio.options)]
        with Llama(*arguments, ferry=ferry) as first:
            messages = followed(messages, show("Turn 1, on one replica", first.chat(messages)).text)
            first.terminate()
        with Llama(*arguments, ferry=ferry) as second:
            cached = show("Turn 2, on another", second.chat(messages))
            second.terminate()
    with Llama(*arguments) as stock:
        uncached = show("Turn 2, on another without Ferry", stock.chat(messages))
    if cached.reused == 0:
        sys.exit("The second replica reused nothing.")
    print(f"The first token came {uncached.first_token_s / cached.first_token_s:.1f}x sooner.")


if __name__ == "__main__":
    main()
