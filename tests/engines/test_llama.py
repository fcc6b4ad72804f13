"""`ferry llama` around a real llama-server, compared with a stock server that never restarts."""

import base64
import contextlib
import json
import os
import shlex
import shutil
import signal
import socket
import struct
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from pathlib import Path

import pytest

from support.cli import FERRY, ferry, flags, rows
from support.llama import timetable, tiny
from support.llama_server import CHAT, Llama, conversation, followed, is_newer, program
from support.minio import Minio
from support.processes import Server, accepts, eventually, free_port

pytestmark = pytest.mark.engines

ROUTES = [CHAT, "/v1/completions", "/completion", "/v1/messages", "/v1/responses"]
KINDS = ["dense", "window", "hybrid", "recurrent"]
# One thread, because llama.cpp's threads spin while they wait for one another on a busy machine. Without 16-bit floats,
# the result hardly depends on how a prompt was cut into batches.
USUAL = ["-t", "1", "-c", "8192", "-fa", "off", "-ctk", "f32", "-ctv", "f32"]
ENDLESS = {"messages": conversation(90), "max_tokens": -1, "ignore_eos": True, "stream": True}


@pytest.fixture
def store(tmp_path):
    return tmp_path / "store"


@pytest.fixture
def stock():
    with contextlib.ExitStack() as servers:

        def start(model="dense", *arguments, **settings):
            path = tiny(model) if isinstance(model, str) else model
            server = servers.enter_context(Llama("-m", path, *USUAL, *arguments, **settings))
            # pytest shows it if the test fails.
            servers.callback(lambda: print(server.output()))
            return server

        yield start


@pytest.fixture
def scratch(tmp_path_factory):
    """Its path is short enough for a socket."""
    return tmp_path_factory.mktemp("s")


@pytest.fixture
def cached(stock, store, scratch):
    def start(*arguments, ferry=("--store", store), env=None, **settings):
        return stock(*arguments, ferry=ferry, env={"TMPDIR": str(scratch)} | (env or {}), **settings)

    return start


def assert_same(answer, expected):
    assert answer.text == expected.text and len(answer.text) == 8
    assert answer.log_probabilities == pytest.approx(expected.log_probabilities, abs=0.01)
    assert len(answer.log_probabilities) == 24


def ask_both(server, reference, messages, **fields):
    answer = server.chat(messages, **fields)
    assert_same(answer, reference.chat(messages, **fields))
    return answer


def is_hit(answer):
    return answer.reused > 0.85 * answer.prompt_tokens


def child_of(server):
    return int(Path(f"/proc/{server.process.pid}/task/{server.process.pid}/children").read_text())


def is_running(pid):
    with contextlib.suppress(OSError):
        return Path(f"/proc/{pid}/stat").read_text().rsplit(")", 1)[1].split()[0] != "Z"
    return False


def busy_slots(server):
    return sum(slot["is_processing"] for slot in server.json("/slots"))


@pytest.mark.parametrize("kind", KINDS)
def test_a_conversation_resumes_after_a_restart_and_on_another_replica(cached, stock, kind):
    server, replica, reference, messages = cached(kind), cached(kind), stock(kind), conversation(1)
    first = ask_both(server, reference, messages)
    assert first.reused == 0
    server.restart()
    second = ask_both(server, reference, messages := followed(messages, first.text))
    assert is_hit(second) and server.count("restored_tokens") == second.reused
    assert f"reused {second.reused} of {second.prompt_tokens} prompt tokens, restored in" in server.output()
    server.await_saves(2)
    # A client may send back another reply than it got, as when it drops the reasoning.
    third = ask_both(replica, reference, followed(messages, "Something else."))
    assert is_hit(third) and third.reused > second.reused


@pytest.mark.parametrize("kind", KINDS)
def test_conversations_take_turns_in_one_slot(cached, stock, kind):
    server, reference = cached(kind, "-np", "1"), stock(kind)
    talks = [conversation(seed, boats) for seed, boats in enumerate([20, 12, 30])]
    for turn in range(3):
        for index, messages in enumerate(talks):
            answer = ask_both(server, reference, messages)
            assert is_hit(answer) == (turn > 0)
            talks[index] = followed(messages, answer.text)
    # The last conversation's checkpoints must not be applied to this one, which parts from its stored state midway.
    edited = [{"role": "system", "content": talks[0][0]["content"][:-100]}, *talks[0][1:]]
    ask_both(server, reference, edited)


@pytest.mark.parametrize("kind", KINDS)
def test_a_new_conversation_reuses_a_known_system_prompt(cached, stock, kind):
    server = cached(kind)
    server.chat(conversation(1, 40, timetable(15, seed=2)))
    server.restart()
    answer = ask_both(server, stock(kind), conversation(1, 40, "Is there a boat to Malta?"))
    if kind == "dense" or is_newer():
        assert is_hit(answer)
    else:
        assert answer.reused == 0 and "this build cannot roll" in server.output()


@pytest.mark.parametrize("kind", KINDS)
def test_a_long_reply_that_the_client_drops_leaves_no_trace(cached, stock, kind):
    server = cached(kind)
    server.chat(conversation(1), max_tokens=700)
    server.restart()
    answer = ask_both(server, stock(kind), followed(conversation(1), "None."))
    assert is_hit(answer) or (kind == "window" and not is_newer() and "served uncached" in server.output())


def test_a_slot_that_has_the_prompt_is_used_as_it_is(cached):
    server, talks = cached(), [conversation(seed) for seed in range(4)]
    for turn in range(3):
        for index, messages in enumerate(talks):
            answer = server.chat(messages)
            assert is_hit(answer) == (turn > 0)
            talks[index] = followed(messages, answer.text)
    assert (server.count("restores"), server.count("restored_tokens"), server.count("requests")) == (0, 0, 12)
    assert server.count("reused_tokens") > server.count("prompt_tokens") / 2


def test_slots_work_in_parallel_and_a_client_that_leaves_cancels_its_work(cached):
    server = cached("dense", "-np", "2", "--context-shift")
    with server.open(CHAT, ENDLESS) as endless:
        assert endless.readline().startswith(b"data: ")
        assert len(server.chat(conversation(1)).text) == 8
        assert busy_slots(server) == 1
    eventually(lambda: busy_slots(server) == 0)
    with socket.create_connection(("127.0.0.1", server.port)) as client:
        body = json.dumps(ENDLESS | {"stream": False}).encode()
        client.sendall(
            f"POST {CHAT} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n\r\n".encode() + body
        )
        eventually(lambda: busy_slots(server) == 1)
    # The server looks for such a client only after a second without any other result.
    eventually(lambda: time.sleep(1.5) or busy_slots(server) == 0)
    assert len(server.chat(ENDLESS["messages"]).text) == 8


def test_a_client_that_stops_reading_holds_no_slot(cached):
    server = cached("dense", "-np", "1")
    # Far more than the sockets' buffers hold.
    with server.open(CHAT, ENDLESS | {"max_tokens": 1500, "logprobs": True, "top_logprobs": 200}) as stalled:
        assert len(server.chat(conversation(1)).text) == 8
        assert stalled.read().endswith(b"data: [DONE]\n\n")


def test_a_resumable_stream_goes_on_without_its_client(cached):
    server = cached()
    with server.open(CHAT, ENDLESS | {"max_tokens": 2000}, **{"X-Conversation-Id": "one"}) as stream:
        stream.readline()
    eventually(lambda: server.count("requests") == 1)
    assert "ended early" not in server.output()
    if is_newer():
        assert server.call("/v1/stream?conv_id=one&from=0")[1].endswith(b"data: [DONE]\n\n")


@pytest.mark.parametrize("kind", ["dense", "hybrid"])
def test_more_clients_than_slots_all_get_their_own_answers(cached, stock, kind):
    server, reference = cached(kind, "-np", "2"), stock(kind)

    def talk(seed):
        messages = conversation(seed)
        for turn in range(3):
            answer = ask_both(server, reference, messages)
            assert is_hit(answer) == (turn > 0)
            messages = followed(messages, answer.text)

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(talk, range(6)))


def test_a_restore_makes_room_in_a_context_that_the_slots_share(cached, stock):
    server, reference = cached("dense", "-c", "3072"), stock()
    for turn in range(2):
        for seed in range(4):
            answer = ask_both(server, reference, conversation(seed, question="Why?" * (1 + turn)))
            assert is_hit(answer) == (turn > 0)


def request_for(route, messages, nonce):
    """The request, in that API's form, with what clients change from one turn to the next."""
    system, rest = messages[0]["content"], messages[1:]
    if route == "/v1/messages":
        blocks = [f"x-anthropic-billing-header: cc_version=1; cch={nonce:05};", system]
        last = {"type": "text", "text": rest[-1]["content"], "cache_control": {"type": "ephemeral"}}
        rest = [*rest[:-1], {"role": "user", "content": [last]}]
        return {"system": [{"type": "text", "text": text} for text in blocks], "messages": rest, "max_tokens": 8}
    if route == "/v1/responses":
        items = [{"type": "message", **message} for message in rest]
        return {"instructions": system, "input": items, "max_output_tokens": 8}
    if route == CHAT:
        return {"messages": messages, "max_tokens": 8, "id_slot": -1}
    text = "\n".join(message["content"] for message in messages)
    prompt = {"input_prefix": text, "input_suffix": ""} if route == "/infill" else {"prompt": text}
    return prompt | {"n_predict": 8, "max_tokens": 8}


@pytest.mark.parametrize(("kind", "route"), [*product(["dense", "hybrid"], ROUTES), ("dense", "/infill")])
def test_each_api_is_cached_whether_streamed_or_not(cached, stock, kind, route):
    server, reference, talks = cached(kind), stock(kind), [conversation(seed) for seed in range(3)]
    text_of = {
        CHAT: lambda reply: reply["choices"][0]["message"]["content"],
        "/v1/completions": lambda reply: reply["choices"][0]["text"],
        "/completion": lambda reply: reply["content"],
        "/infill": lambda reply: reply["content"],
        "/v1/messages": lambda reply: reply["content"][0]["text"],
        "/v1/responses": lambda reply: reply["output"][0]["content"][0]["text"],
    }[route]
    for turn, is_streamed in enumerate([False, True, False]):
        requests = [request_for(route, talk, turn) | {"temperature": 0, "stream": is_streamed} for talk in talks]
        with ThreadPoolExecutor(3) as pool:
            replies = list(pool.map(lambda request: server.call(route, request), requests))
        for request, (status, reply) in zip(requests, replies, strict=True):
            assert status == 200
            assert is_streamed or text_of(json.loads(reply)) == text_of(reference.json(route, request))
        eventually(lambda: server.count("requests") == 3)
        assert server.count("prompt_tokens") > 3000
        assert (server.count("restored_tokens") > 0.85 * server.count("prompt_tokens")) == (turn > 0)
        talks = [followed(talk, "The first.") for talk in talks]
        server.restart()


def test_messages_are_cached_with_adapters_if_the_build_can_choose_their_slot(cached):
    server, request = cached("dense", "--lora", tiny("lora")), request_for("/v1/messages", conversation(1), 0)
    first = server.json("/v1/messages", request | {"temperature": 0})
    server.restart()
    second = server.json("/v1/messages", request | {"temperature": 0})
    assert first["content"] == second["content"]
    assert (second["usage"]["cache_read_input_tokens"] > 1000) == is_newer()
    assert ("are served uncached" in server.output()) != is_newer()


def test_each_lora_scale_has_its_own_states(cached, stock):
    adapter = ["--lora", tiny("lora")]
    server, reference, messages = cached("dense", *adapter, "-np", "2"), stock("dense", *adapter), conversation(1)

    def ask(scale, **fields):
        answer = server.chat(messages, **fields)
        assert_same(answer, reference.chat(messages, lora=[{"id": 0, "scale": scale}], cache_prompt=False))
        return answer

    for turn in range(2):
        answers = [ask(scale, lora=[{"id": 0, "scale": scale}]) for scale in (0.0, 0.5, 2.0)] + [ask(1.0)]
        assert [is_hit(answer) for answer in answers] == [turn > 0] * 4
        assert len({answer.log_probabilities[0] for answer in answers}) == 4
        server.restart()
    assert is_hit(ask(1.0))
    server.json("/lora-adapters", b'[{"id": 0, "scale": 0.25}]')
    assert ask(0.25).reused == 0
    # The server chooses the slots of this one, and leaves another scale's state in both.
    server.json(CHAT, {"messages": messages, "max_tokens": 1, "n": 2, "lora": [{"id": 0, "scale": 3.0}]})
    assert is_hit(ask(0.25))


def picture(shade):
    pixels = bytes((shade * index) % 256 for index in range(3 * 32 * 32))
    header = struct.pack("<2sI4xIIiiHH24x", b"BM", 54 + len(pixels), 54, 40, 32, 32, 1, 24)
    url = "data:image/bmp;base64," + base64.b64encode(header + pixels).decode()
    return [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": timetable(10)}]


def test_images(cached, stock):
    projector = ["--mmproj", tiny("mmproj")]
    server, reference = cached("window", *projector), stock("window", *projector)
    messages = conversation(1, 1, picture(3))
    first = ask_both(server, reference, messages)
    server.restart()
    second = ask_both(server, reference, followed(messages, first.text))
    assert not is_hit(ask_both(server, reference, conversation(1, 1, picture(5))))
    if is_newer():
        assert is_hit(second)
        assert cached("window", "--mmproj", tiny("mmproj-other")).chat(messages).reused == 0
    else:
        # Once for each start.
        assert second.reused == 0 and server.output().count("prompts are not cached: the server says") == 2


def test_keys_cover_what_changes_a_state_and_nothing_else(cached, tmp_path):
    def reuses(*arguments, **settings):
        server = cached(*arguments, **settings)
        answer = server.chat(conversation(1))
        assert server.terminate() == 0
        return answer.reused > 0

    model, adapter, config = tmp_path / "model.gguf", tmp_path / "adapter.gguf", tmp_path / "llama.cpp" / "config.ini"
    assert not reuses("dense")
    shutil.copy(tiny("dense"), model)
    assert reuses(model, "--alias", "other", "--threads", "1", "--temp", "0.3", env={"LLAMA_ARG_TIMEOUT": "99"})
    shutil.copy(tiny("dense-other"), model)
    assert not reuses(model)
    assert not reuses("dense", "--rope-freq-base", "500")
    assert not reuses("dense", "--rope_freq_base", "600")
    assert not reuses("dense", env={"LLAMA_ARG_ROPE_FREQ_BASE": "700"})
    assert not reuses("dense", env={"GGML_NOT_YET_INVENTED": "1"})
    config.parent.mkdir()
    config.write_text("[*]\nrope-freq-base = 800\n")
    assert not reuses("dense", env={"XDG_CONFIG_HOME": str(tmp_path)})

    script = tmp_path / "serve"
    script.write_text(f'#!/bin/sh\nexec {shlex.quote(str(program()))} "$@" --rope-freq-base 900\n')
    script.chmod(0o755)
    assert not reuses("dense", server=script) and reuses("dense", "--rope-freq-base", "900")

    assert not reuses("dense", "--lora", tiny("lora"))
    shutil.copy(tiny("lora"), adapter)
    assert reuses("dense", "--lora", adapter)
    shutil.copy(tiny("lora-other"), adapter)
    assert not reuses("dense", "--lora", adapter)

    first, *_, last = (Path(shutil.copy(part, tmp_path)) for part in sorted(tiny("parts").parent.glob("parts-*")))
    assert not reuses(first) and reuses(first)
    last.write_bytes(last.read_bytes()[:-4] + struct.pack("<f", 2))
    assert not reuses(first)


def test_a_model_from_the_hub_is_known_by_its_contents(cached, scratch, store, tmp_path):
    server, repository = cached(), tmp_path / "models--org--tiny"
    server.chat(conversation(1))
    server.terminate()
    for folder in "blobs", "refs", f"snapshots/{'a' * 40}":
        (repository / folder).mkdir(parents=True)
    (repository / "refs" / "main").write_text("a" * 40)
    (repository / "snapshots" / ("a" * 40) / "tiny-F32.gguf").symlink_to("../../blobs/weights")
    env = {"TMPDIR": str(scratch), "LLAMA_CACHE": str(tmp_path), "HF_ENDPOINT": f"http://127.0.0.1:{free_port()}"}
    for name in "dense", "dense-other":
        shutil.copy(tiny(name), repository / "blobs" / "weights")
        with Llama("-hf", "org/tiny:F32", "--offline", *USUAL, ferry=["--store", store], env=env) as server:
            assert is_hit(server.chat(conversation(1))) == (name == "dense")


def test_keys_cover_the_build(cached, tmp_path):
    server = cached()
    server.chat(conversation(1))
    server.terminate()
    (tmp_path / "bin").mkdir()
    (tmp_path / "lib").symlink_to(program().parent.parent / "lib")
    copy = Path(shutil.copy(program(), tmp_path / "bin"))
    with cached(server=copy) as same:
        assert is_hit(same.chat(conversation(1)))
    rebuilt = copy.with_name("rebuilt")
    rebuilt.write_bytes(copy.read_bytes() + b"another build")
    rebuilt.chmod(0o755)
    rebuilt.rename(copy)
    assert cached(server=copy).chat(conversation(1)).reused == 0


def test_a_model_that_is_replaced_under_the_server_stops_the_cache(cached, store, tmp_path):
    server = cached(model := Path(shutil.copy(tiny("dense"), tmp_path)))
    Path(shutil.copy(tiny("dense-other"), tmp_path)).rename(model)
    server.chat(conversation(1))
    assert server.terminate() == 0
    assert "a file has changed" in server.output() and not list(store.glob("*"))


@pytest.mark.parametrize("harm", ["flip", "remove"])
@pytest.mark.parametrize("kind", ["hint", "manifest", "pack"])
def test_damage_is_a_miss_and_the_next_save_mends_it(cached, stock, store, kind, harm):
    server, reference = cached(), stock()
    server.chat(conversation(1))
    assert server.terminate() == 0
    for path in list(store.glob(f"*@{kind}-*")):
        data = bytearray(path.read_bytes())
        data[len(data) // 3] ^= 0x40
        # A new file has no checksum, as on a file system without extended attributes.
        path.unlink()
        if harm == "flip":
            path.write_bytes(data)
    server.start()
    assert ask_both(server, reference, conversation(1)).reused == 0
    assert server.count("failed_restores") == ((kind, harm) != ("hint", "remove"))
    server.restart()
    assert is_hit(ask_both(server, reference, conversation(1)))


def test_a_file_that_the_server_refuses_is_a_miss(cached, stock, store):
    def prefix_after_a_chat(server):
        before = set(store.glob("*"))
        server.chat(conversation(1))
        assert server.terminate() == 0
        return (set(store.glob("*")) - before).pop().name.rsplit("@", 1)[0]

    server = cached()
    ours, foreign = prefix_after_a_chat(server), prefix_after_a_chat(cached("dense", "-ctk", "f16"))
    for path in list(store.glob(f"{foreign}@*")):
        path.rename(store / path.name.replace(foreign, ours))
    server.start()
    assert ask_both(server, stock(), conversation(1)).reused == 0
    assert "a prompt was not restored: the server says" in server.output()


def test_replicas_share_a_bucket_and_outlive_it(cached, stock, tmp_path):
    with Minio(tmp_path / "minio") as minio:
        bucket = ["--store", f"s3://{minio.new_bucket()}/prompts", *flags(minio.options)]
        tier = flags({"tier.disk": f"cache://{tmp_path}/tier", "tier.disk.max_bytes": "64MiB"})
        server, replica, reference = cached(ferry=bucket + tier), cached(ferry=bucket), stock()
        for seed in 1, 2:
            server.chat(conversation(seed))
        server.await_saves(2)
        assert is_hit(ask_both(replica, reference, conversation(1)))
        replica.await_saves(1)

        minio.process.send_signal(signal.SIGSTOP)
        assert ask_both(replica, reference, conversation(2)).reused == 0
        assert replica.count("failed_restores") == 1
        # That conversation's upload is stuck, and holds up nothing.
        assert is_hit(ask_both(replica, reference, followed(conversation(2), "None.")))
        assert replica.count("saves") == 1
        minio.stop()
        assert ask_both(replica, reference, conversation(3)).reused == 0
        server.restart()
        assert is_hit(ask_both(server, reference, conversation(2)))


@pytest.mark.parametrize(("write", "said"), [("through", "only in its tiers"), ("behind", "the next start uploads")])
def test_a_tier_takes_saves_while_the_store_is_down(cached, tmp_path, write, said):
    options = {"endpoint": f"http://127.0.0.1:{free_port()}", "max_attempts": 1, "write": write}
    options |= {"tier.disk": f"cache://{tmp_path}/tier", "tier.disk.max_bytes": "64MiB"}
    server = cached(ferry=["--store", "s3://anonymous@bucket/prompts", *flags(options)])
    server.chat(conversation(1))
    server.restart()
    assert said in server.output() and "stopping before" not in server.output()
    assert is_hit(server.chat(conversation(1)))


def test_a_short_turn_stores_a_small_part_of_a_long_conversation(cached):
    server, messages = cached("dense", "-fa", "on", "-ctk", "f16", "-ctv", "f16"), conversation(1, 60)
    for turn in range(5):
        before = server.count("stored_bytes"), server.count("state_bytes")
        answer = server.chat(messages)
        eventually(lambda: server.count("saves") == 1)
        stored, state = server.count("stored_bytes") - before[0], server.count("state_bytes") - before[1]
        assert stored > state if turn == 0 else 0 < stored < state / 5 and is_hit(answer)
        messages = followed(messages, answer.text)
        server.restart()


def test_a_large_state_takes_little_memory(cached):
    def peak_bytes():
        return int(Path(f"/proc/{server.process.pid}/status").read_text().split("VmHWM:")[1].split()[0]) << 10

    server, messages = cached("wide", "-c", "512", "-np", "1"), conversation(1, 5)
    before = peak_bytes()
    server.chat(messages, max_tokens=1)
    server.await_saves(1)
    state = server.count("state_bytes")
    assert state > 250e6 and peak_bytes() - before < state / 2
    server.restart()
    assert is_hit(server.chat(messages, max_tokens=1)) and peak_bytes() - before < state / 2


def test_the_default_store_is_a_bounded_cache_in_the_users_folder(cached, tmp_path):
    server, folder = cached(ferry=[], env={"XDG_CACHE_HOME": str(tmp_path)}), tmp_path / "ferry" / "llama"
    try:
        server.chat(conversation(1))
        server.restart()
        assert is_hit(server.chat(conversation(1)))
        usage = {row["type"]: row for row in rows("du", folder)}
        assert usage["group"]["model"] == "gguf-" + ferry("identity", tiny("dense")).stdout[:16]
        assert 0 < usage["cache"]["max_bytes"] <= min(32 << 30, shutil.disk_usage(folder).total / 10)
    finally:
        shutil.rmtree(folder)


def test_a_state_that_would_empty_the_cache_is_not_stored(cached, tmp_path):
    server = cached(ferry=["--store", f"cache://{tmp_path}/small", "-o", "max_bytes=6MiB"])
    server.chat(conversation(1, 8))
    server.chat(conversation(2, 40))
    server.restart()
    assert "at most half of it; ferry gc" in server.output() and is_hit(server.chat(conversation(1, 8)))


def test_other_routes_and_errors_are_the_servers_own(cached, stock, tmp_path):
    (tmp_path / "page").mkdir()
    (tmp_path / "page" / "index.html").write_text("<p>The page</p>")
    arguments = ["dense", "--api-prefix", "/llm", "--path", tmp_path / "page"]
    server, reference = cached(*arguments, prefix="/llm"), stock(*arguments, prefix="/llm")
    too_long = {"messages": conversation(1, 200)}
    calls = [("/", None), ("/health", None), ("/nothing", None), ("/nothing", {}), ("/tokenize", {"content": "é"})]
    calls += [(CHAT, b"{"), (CHAT, {}), (CHAT, too_long), ("/v1/embeddings", {"input": "a"}), ("/lora-adapters", None)]
    for route, body in calls:
        replies = []
        for each in server, reference:
            with each.open(route, body, Origin="http://localhost") as reply:
                headers = {
                    name: value for name, value in reply.getheaders() if name not in ("Keep-Alive", "Connection")
                }
                replies.append((reply.status, headers, reply.read()))
        assert replies[0] == replies[1], route
    assert server.call("/") == (200, b"<p>The page</p>")
    assert b"\nllamacpp:" in server.call("/metrics")[1]
    assert len(server.json(CHAT, {"messages": conversation(1), "max_tokens": 1, "n": 2})["choices"]) == 2
    assert len(server.json("/completion", {"prompt": ["one", "two"], "n_predict": 1})) == 2
    assert server.json("/completion", {"prompt": "one", "n_predict": 1, "id_slot": 2})["id_slot"] == 2
    for route in "/slots/0?action=save", "/%73lots/0?action=restore", "/%u0073lots/0?action=erase":
        assert server.call(route, {"filename": "state"})[0] == 501
    assert server.call(CHAT, b"", **{"Content-Length": str(101 << 20)})[0] == 413


@pytest.mark.parametrize("source", ["flag", "file", "variable"])
def test_nothing_is_read_restored_or_evicted_without_the_key(cached, tmp_path, source):
    (tmp_path / "keys").write_text("secret\nsecond\n")
    arguments = {"flag": ["--api-key", "secret,second"], "file": ["--api-key-file", tmp_path / "keys"]}.get(source, [])
    env = {"LLAMA_API_KEY": "secret,second"} if source == "variable" else {}
    server = cached("dense", "-np", "1", *arguments, env=env, key="second")
    for seed in 1, 2:
        server.chat(conversation(seed))
    for key in "", "Bearer wrong":
        for route, body in (CHAT, {"messages": conversation(1)}), ("/slots/0?action=erase", {}), ("/metrics", None):
            status, reply = server.call(route, body, Authorization=key)
            assert status == 401 and b"Invalid API Key" in reply
    assert is_hit(server.chat(conversation(2))) and server.count("restores") == 0
    request = {"messages": conversation(1), "max_tokens": 1}
    assert server.call(CHAT, request, **{"Authorization": "", "X-Api-Key": "secret"})[0] == 200
    assert server.count("restores") == 1 and "secret" not in server.output()


def test_it_listens_on_a_unix_socket(store, scratch):
    path, command = scratch / "front.sock", [FERRY, "llama", "--store", store, "--", program(), "-m", tiny("dense")]

    def is_healthy():
        with socket.socket(socket.AF_UNIX) as client, contextlib.suppress(OSError):
            client.connect(str(path))
            client.sendall(b"GET /health HTTP/1.1\r\nHost: localhost\r\n\r\n")
            return client.recv(12) == b"HTTP/1.1 200"

    with Server([*command, *USUAL], is_healthy, {"LLAMA_ARG_HOST": str(path), "TMPDIR": str(scratch)}) as server:
        server.process.terminate()
        assert server.process.wait(60) == 0 and not list(scratch.iterdir())


def test_a_server_that_has_slept_is_restored(cached):
    server = cached("dense", "--sleep-idle-seconds", "1")
    server.chat(conversation(1))
    server.await_saves(1)
    eventually(lambda: server.json("/props")["is_sleeping"])
    assert is_hit(server.chat(conversation(1)))


@pytest.mark.parametrize("victim", ["ferry", "server"])
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_neither_process_outlives_the_other_and_no_slot_file_is_left(cached, scratch, victim, number):
    server = cached()
    child = child_of(server)
    server.chat(conversation(1))
    server.await_saves(1)
    (folder,) = scratch.iterdir()
    assert folder.stat().st_mode & 0o777 == 0o700 and "model" in server.output().replace("ferry: ", "")
    os.kill(child if victim == "server" else server.process.pid, number)
    code = server.process.wait(60)
    eventually(lambda: not is_running(child))
    assert not accepts(server.port)
    if (victim, number) == ("ferry", signal.SIGKILL):
        assert [path.name for path in folder.iterdir()] == ["s.sock"]
    else:
        assert code == (0 if number == signal.SIGINT else 137) and not folder.exists()


def test_other_signals_and_the_exit_code_are_passed_on(store):
    script = "import os, signal as s, time; s.signal(s.SIGUSR1, lambda *_: os._exit(42)); print('out', flush=True); "
    script += "os.kill(os.getppid(), s.SIGUSR1); time.sleep(60)"
    command = ["llama", "--store", store, "--"]
    assert ferry(*command, sys.executable, "-c", script, "-m", "model", "--port", 0, code=42).stdout == "out\n"
    assert "absent.gguf" in ferry(*command, program(), "-m", "absent.gguf", "--port", 0, code=1).stderr
    assert "no-such-server" in ferry(*command, "no-such-server", "-m", "model", "--port", 0, code=3).stderr


def test_a_websocket_passes_through_and_nohup_is_respected(store):
    """llama-server's only WebSocket needs a speech model, so this server is a stand-in."""
    port, echo = free_port(), Path(__file__).with_name("llama_echo_server.py")
    command = ["nohup", FERRY, "llama", "--store", store, "--", sys.executable, echo, "-m", "none", "--port", port]
    with Server(command, lambda: accepts(port)) as server, socket.create_connection(("127.0.0.1", port)) as client:
        eventually(lambda: "prompts are not cached" in server.output())
        server.process.send_signal(signal.SIGHUP)
        client.sendall(b"GET /v1/realtime HTTP/1.1\r\nHost: a\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n\r\n")
        assert client.recv(4096).startswith(b"HTTP/1.1 101")
        client.sendall(b"frame\n")
        assert client.recv(4096) == b"FRAME\n"
        assert server.process.poll() is None
        server.process.terminate()
        assert server.process.wait(60) == 128 + signal.SIGTERM


def test_what_cannot_be_honoured_is_refused_by_name(store):
    def refusal(*arguments, code=2, options=(), **settings):
        return ferry("llama", "--store", store, *options, "--", program(), *arguments, code=code, **settings).stderr

    model = ["-m", tiny("dense")]
    assert "router mode" in refusal()
    assert "'models-dir'" in refusal(*model, "--models-dir", store)
    assert "TLS" in refusal(*model, "--ssl-key-file", "key.pem")
    assert "TLS" in refusal(*model, env={"LLAMA_ARG_SSL_CERT_FILE": "cert.pem"})
    assert "'slot-save-path'" in refusal(*model, "--slot-save-path", store)
    assert "--api-key" in refusal(*model, "--tools", "all")
    assert "--port" in refusal(*model, "--port", "high")
    assert "no_such" in refusal(*model, "--port", 0, options=["-o", "no_such=1"])
    with socket.create_server(("127.0.0.1", port := free_port())):
        assert f"cannot listen on 127.0.0.1:{port}" in refusal(*model, "--port", port, code=1)
