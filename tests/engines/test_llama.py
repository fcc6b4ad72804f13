"""The llama.cpp example on MinIO with a real model. Each answer comes from a new process."""

import re
import shutil
import tempfile
import uuid
from pathlib import Path

import pytest

from support import llama
from support.kv import Kv
from support.processes import run

pytestmark = pytest.mark.engines

# Small chunks keep the prefills short. The text fills four.
CHUNK, TEXT_TOKENS = 32, 128
TEXT = llama.timetable(10)
PATIENT_MS, DEADLINE_MS = 120_000, 500


class Example:
    def __init__(self, minio, folder):
        self.program, self.minio, self.folder, self.bucket = llama.build(), minio, folder, minio.new_bucket()
        minio.s3.upload_file(str(llama.gguf()), self.bucket, "model/model.gguf")

    def ask(self, cache, text=TEXT, model="model", endpoint=None, **options):
        (self.folder / "text").write_text(text)
        env = self.minio.client_env | {"AWS_ENDPOINT_URL": endpoint or self.minio.endpoint}
        # One thread, because llama.cpp's threads spin while they wait for one another on a busy machine.
        usual = {"chunk_size": CHUNK, "text_tokens": TEXT_TOKENS, "generate": 8, "threads": 1}
        options = usual | {"deadline_ms": PATIENT_MS, "model_dir": self.folder / model} | options
        urls = (f"s3://{self.bucket}/{model}", f"s3://{self.bucket}/{cache}")
        return llama.ask(self.program, *urls, self.folder / "text", env, **options)

    def chunks(self, cache):
        """The keys of the cache's objects, in the order of the prompt."""
        rows = self.minio.s3.list_objects_v2(Bucket=self.bucket, Prefix=f"{cache}/").get("Contents", [])
        # A state starts with four words of header, and then its first token's position.
        return sorted((row["Key"] for row in rows), key=lambda key: int.from_bytes(self.read(key)[0][16:20], "little"))

    def read(self, key):
        found = self.minio.s3.get_object(Bucket=self.bucket, Key=key)
        return found["Body"].read(), found["Metadata"]

    def write(self, key, body, metadata):
        self.minio.s3.put_object(Bucket=self.bucket, Key=key, Body=body, Metadata=metadata)


@pytest.fixture(scope="module")
def example(minio, tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    yield Example(minio, folder)
    shutil.rmtree(folder)


@pytest.fixture(scope="module")
def cold(example):
    answer = example.ask("original")
    assert (answer.reused_tokens, answer.stored_chunks, answer.warnings) == (0, 4, "")
    return answer


@pytest.fixture
def cache(example, cold):
    """A copy of the chunks that `cold` stored."""
    name = uuid.uuid4().hex
    for key in example.chunks("original"):
        example.write(key.replace("original", name, 1), *example.read(key))
    return name


def test_a_long_prompt_is_restored_but_for_its_question(example):
    settings = {"text": llama.timetable(150), "chunk_size": 256, "generate": 16, **llama.LONG_PROMPT}
    first = example.ask("long", **settings)
    second = example.ask("long", model_dir=example.folder / "another machine", **settings)
    assert (first.reused_tokens, first.stored_chunks) == (0, 8)
    assert (second.reused_tokens, second.stored_chunks, second.warnings) == (2048, 0, "")
    assert 2048 < second.prompt_tokens < 2048 + 16
    assert second.output == first.output and len(first.output[0]) == 16


def test_chunks_are_named_by_the_models_identity_and_their_tokens(example, cold):
    names = "\n".join(example.chunks("original"))
    hashes = re.findall(r"^original/[0-9a-f]{32}@01000100@0@(\w{8})\w{56}$", names, re.MULTILINE)
    assert sorted(hashes) == ["4042c5ef", "65efffe8", "75c89720", "da7e8424"]


def test_a_prompt_that_diverges_reuses_only_the_shared_part(example, cold, cache):
    lines = TEXT.splitlines(keepends=True)
    text = "".join([*lines[:4], "No boat leaves on Sunday.\n", *lines[4:]])
    answer = example.ask(cache, text)
    assert (answer.reused_tokens, answer.stored_chunks) == (2 * CHUNK, 2)
    assert answer.output == example.ask(f"{cache}-empty", text).output != cold.output


def test_the_last_token_is_computed_even_at_the_end_of_a_chunk(example, cold, cache):
    whole_chunks = {"text_tokens": 2 * CHUNK - (cold.prompt_tokens - TEXT_TOKENS)}
    first, second = (example.ask(f"{cache}-empty", **whole_chunks) for _ in range(2))
    assert (second.prompt_tokens, second.reused_tokens, second.output) == (2 * CHUNK, CHUNK, first.output)


def flipped(body):
    middle = len(body) // 2
    return body[:middle] + bytes([body[middle] ^ 0x40]) + body[middle + 1 :]


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        pytest.param(lambda body, metadata: (flipped(body), metadata), "CRC-32C", id="a flipped bit"),
        pytest.param(lambda body, metadata: (flipped(body), {}), "no checksum", id="rewritten without its checksum"),
        pytest.param(lambda body, metadata: (body[:-1], metadata), "bytes", id="cut short"),
    ],
)
def test_a_corrupted_chunk_is_prefilled_and_stored_again(example, cold, cache, damage, cause):
    key = example.chunks(cache)[2]
    sound = example.read(key)
    example.write(key, *damage(*sound))
    answer = example.ask(cache)
    assert (answer.reused_tokens, answer.stored_chunks, answer.output) == (2 * CHUNK, 2, cold.output)
    assert cause in answer.warnings
    assert example.read(key) == sound


@pytest.mark.parametrize("content", ["another chunk", "zeros"])
def test_a_sound_object_that_is_not_this_chunk_is_refused(runtime, example, cold, cache, content):
    keys = example.chunks(cache)
    other = example.read(keys[3])[0]
    kv = Kv(runtime, f"s3://{example.bucket}", **example.minio.options)
    sound = example.read(keys[1])
    kv.put({keys[1]: other if content == "another chunk" else bytes(len(other))}).ok()
    answer = example.ask(cache)
    assert (answer.reused_tokens, answer.stored_chunks, answer.output) == (CHUNK, 3, cold.output)
    assert "llama.cpp refused" in answer.warnings
    assert example.read(keys[1]) == sound


def test_a_store_that_refuses_connections_falls_back_to_prefill(example, cold, cache, proxy):
    example.ask("original", endpoint=proxy.endpoint)
    proxy.stop()
    answer = example.ask(cache, endpoint=proxy.endpoint, deadline_ms=DEADLINE_MS)
    proxy.start()
    assert (answer.reused_tokens, answer.stored_chunks, answer.output) == (0, 0, cold.output)
    assert "may be out of date" in answer.warnings


@pytest.mark.parametrize("silent_from", ["the start", "the first chunk", "the third chunk"])
def test_a_silent_store_costs_only_the_deadline(example, cold, cache, proxy, silent_from):
    third = example.chunks(cache)[2].rsplit("@", 1)[1]

    def rule(exchange):
        if silent_from == "the third chunk" and exchange.method == "GET" and third in exchange.path:
            exchange.send(exchange.fetch(), upto=1000)
            exchange.stall()
        elif silent_from == "the start" or (silent_from == "the first chunk" and cache in exchange.path):
            exchange.stall()

    example.ask("original", endpoint=proxy.endpoint)
    proxy.rule = rule
    answer = example.ask(cache, endpoint=proxy.endpoint, deadline_ms=2000)
    assert answer.reused_tokens <= (2 * CHUNK if silent_from == "the third chunk" else 0)
    assert (answer.stored_chunks, answer.output) == (0, cold.output)
    # Without the deadline, it would wait for the connector's timeout of 60 s.
    assert 2000 <= answer.restore_ms < 9000


def test_a_store_that_refuses_writes_does_not_change_the_answer(example, cold, cache, proxy):
    proxy.rule = lambda exchange: exchange.method == "PUT" and exchange.fail(403, "AccessDenied")
    answer = example.ask(f"{cache}-empty", endpoint=proxy.endpoint)
    assert (answer.stored_chunks, answer.output) == (0, cold.output)
    assert "AccessDenied" in answer.warnings


@pytest.fixture
def tier_folders(tmp_path):
    with tempfile.TemporaryDirectory(dir="/dev/shm") as ram:
        yield {"ram": Path(ram, "cache"), "disk": tmp_path / "cache"}


def tier_options(folders):
    settings = ((f"tier.{name}=cache://{folder}", f"tier.{name}.max_bytes=8MiB") for name, folder in folders.items())
    return [option for pair in settings for option in pair]


@pytest.mark.parametrize("write", ["through", "behind"])
def test_ram_and_disk_tiers_serve_later_processes_without_the_store(example, cold, proxy, tier_folders, write):
    cache = uuid.uuid4().hex

    def reused(*tiers):
        options = tier_options({name: tier_folders[name] for name in tiers})
        answer = example.ask(cache, endpoint=proxy.endpoint, option=options)
        assert (answer.stored_chunks, answer.output) == (0, cold.output)
        return answer.reused_tokens

    first = example.ask(cache, endpoint=proxy.endpoint, option=[*tier_options(tier_folders), f"write={write}"])
    assert (first.reused_tokens, first.stored_chunks, first.warnings, len(example.chunks(cache))) == (0, 4, "", 4)

    proxy.rule = lambda exchange: cache in exchange.path and exchange.fail(403, "AccessDenied")
    assert (reused(), reused("ram")) == (0, TEXT_TOKENS)
    # As after a reboot. The disk serves the prompt, and fills the RAM again.
    shutil.rmtree(tier_folders["ram"])
    assert (reused("ram"), reused("ram", "disk"), reused("ram")) == (0, TEXT_TOKENS, TEXT_TOKENS)


@pytest.mark.parametrize("setting", [{"kv_type": "bf16"}, {"kv_type": "q8_0"}, {"attention": "plain"}], ids=str)
def test_another_kv_type_or_layout_never_hits(example, cache, setting):
    first, second = (example.ask(cache, **setting) for _ in range(2))
    assert (first.reused_tokens, first.warnings, len(example.chunks(cache))) == (0, "", 8)
    assert (second.reused_tokens, second.output) == (TEXT_TOKENS, first.output)


def test_another_model_never_hits_even_if_only_one_weight_differs(example, cache):
    example.write("tuned/model.gguf", flipped(llama.gguf().read_bytes()), {})
    answer = example.ask(cache, model="tuned")
    assert (answer.reused_tokens, answer.warnings, len(example.chunks(cache))) == (0, "", 8)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--kv-type", "half"], "--kv-type is 'half'"),
        (["--generate", "1e3"], "--generate is '1e3'"),
        (["--treads", "1"], "--treads is unknown"),
        ([], "missing.txt is empty or cannot be read"),
    ],
)
def test_bad_arguments_are_named(example, arguments, cause):
    assert cause in run(example.program, *arguments, "mem://m", "mem://c", "missing.txt", "?", code=1).stderr
