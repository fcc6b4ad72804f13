"""Runs the llama.cpp example twice on a local MinIO, and prints both times to first token."""

import sys
import tempfile
from pathlib import Path

from support import llama
from support.minio import Minio

TARGET = 20


def main() -> None:
    print("Building the example. The first run also downloads llama.cpp, MinIO and a model (about 1.5 GB on disk).")
    program, model = llama.build(), llama.gguf()
    with tempfile.TemporaryDirectory() as name, Minio(Path(name) / "minio") as minio:
        folder, bucket = Path(name), minio.new_bucket()
        minio.s3.upload_file(str(model), bucket, "model/model.gguf")
        (folder / "text").write_text(llama.timetable(150))
        answers = []
        for process in ("first", "second"):
            urls, options = (f"s3://{bucket}/model", f"s3://{bucket}/cache"), {"model_dir": folder / process}
            answer = llama.ask(program, *urls, folder / "text", minio.client_env, **llama.LONG_PROMPT, **options)
            print(
                f"{process} process: first token after {answer.first_token_ms:,.0f} ms, "
                f"of which {answer.restore_ms:,.0f} ms lookup and fetch; "
                f"reused {answer.reused_tokens:,} of {answer.prompt_tokens:,} tokens, "
                f"stored {answer.stored_chunks} chunks\n  {answer.text!r}\n{answer.warnings}",
                end="",
                flush=True,
            )
            answers.append(answer)
    cold, warm = answers
    if cold.output != warm.output:
        sys.exit("The outputs differ.")
    ratio = cold.first_token_ms / warm.first_token_ms
    print(f"Identical output, and the first token came {ratio:.1f}x sooner.")
    if ratio < TARGET:
        sys.exit(f"That misses the target of {TARGET}x.")


if __name__ == "__main__":
    main()
