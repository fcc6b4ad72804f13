"""`ferry llama` beside the stock llama-server: the time to the first token, with SmolLM2-135M on one thread.

It uses the newer build, whose first use compiles it, and the default kind of store: a cache on disk.
"""

import contextlib
import itertools
import random
import statistics
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from harness import report
from support import BUILD, llama
from support.llama_server import Answer, Json, Llama, conversation, followed

ROUNDS, RESTARTS, SHORT_MISSES = 3, 5, 10
LONG_BOATS, SHORT_BOATS = 120, 12
# A user's pause before the next request.
PAUSE_S = 0.3
SEEDS = itertools.count()


@contextlib.contextmanager
def serving(store: Path | None) -> Iterator[Llama]:
    """The stock server keeps its default --cache-ram, of 8 GiB."""
    ferry = None if store is None else ["--store", f"cache://{store}", "-o", "max_bytes=2GiB"]
    with Llama("-m", llama.gguf(), "-t", 1, "-c", 8192, ferry=ferry, server=llama.newer_server()) as server:
        yield server
        server.terminate()


def ask(server: Llama, messages: list[Json]) -> Answer:
    time.sleep(PAUSE_S)
    return server.chat(messages, logprobs=False)


def milliseconds(answers: list[Answer]) -> float:
    return 1000 * statistics.median(answer.first_token_s for answer in answers)


def next_turn(messages: list[Json], seed: int) -> list[Json]:
    """A scripted reply, so that both servers get the same requests, and a new question."""
    return followed(messages, llama.timetable(1, seed), f"Is there an earlier one than {llama.timetable(1, -seed)}")


def misses_and_restarts(store: Path) -> None:
    missed, stock_missed, restored, kept, cold = ([] for _ in range(5))
    with serving(store) as ferry, serving(None) as stock:
        for _ in range(ROUNDS):
            messages = conversation(next(SEEDS), LONG_BOATS)
            missed.append(ask(ferry, messages))
            stock_missed.append(ask(stock, messages))
            reply = stock_missed[-1].text
            for turn in range(RESTARTS):
                # So short a turn leaves the restore the largest share of the time.
                messages = followed(messages, reply, f"How many seats are there on boat number {turn + 2}?")
                ferry.restart()
                restored.append(ask(ferry, messages))
                kept.append(ask(stock, messages))
                reply = kept[-1].text
                if turn == RESTARTS // 2:
                    with serving(None) as restarted:
                        cold.append(ask(restarted, messages))
            ferry.restart()
            stock.restart()
        assert all(answer.reused > 0.95 * answer.prompt_tokens for answer in restored + kept)
        case = f"first token after a restart, {cold[0].prompt_tokens:,} tokens"
        report(case, "ms", milliseconds(restored), "never restarted", milliseconds(kept), at_most=1.25)
        report(f"{case}, cold", "ms", milliseconds(restored), "restarted", milliseconds(cold), at_most=1 / 20)
        case = f"first token of a miss, {missed[0].prompt_tokens:,} tokens"
        report(case, "ms", milliseconds(missed), "stock", milliseconds(stock_missed), at_most=1.03)

        prompts = (conversation(next(SEEDS), SHORT_BOATS) for _ in range(SHORT_MISSES))
        ours, theirs = map(list, zip(*((ask(ferry, it), ask(stock, it)) for it in prompts), strict=True))
        case = f"first token of a miss, {ours[0].prompt_tokens:,} tokens"
        report(case, "ms", milliseconds(ours), "stock", milliseconds(theirs), at_most=1.03)


def mix(store: Path) -> None:
    """Eight conversations of four turns, in a random order, each request to a random one of two replicas."""
    rng, talks = random.Random(0), [conversation(next(SEEDS), boats) for boats in range(16, 40, 3)]
    ours, theirs = [], []
    with serving(store) as first, serving(store) as second, serving(None) as third, serving(None) as fourth:
        for talk in rng.sample(list(range(len(talks))) * 4, 4 * len(talks)):
            ferry, stock = rng.choice([(first, third), (second, fourth)])
            ours.append(ask(ferry, talks[talk]))
            theirs.append(ask(stock, talks[talk]))
            talks[talk] = next_turn(talks[talk], next(SEEDS))
    case, peer = "eight conversations on two replicas", "stock --cache-ram"
    waits = [1000 * statistics.mean(answer.first_token_s for answer in side) for side in (ours, theirs)]
    report(case, "mean ms to the first token", waits[0], peer, waits[1])
    computed = [sum(answer.prompt_tokens - answer.reused for answer in side) for side in (ours, theirs)]
    report(case, "prompt tokens computed", computed[0], peer, computed[1])


def main() -> None:
    for bench in misses_and_restarts, mix:
        with tempfile.TemporaryDirectory(dir=BUILD) as folder:
            bench(Path(folder) / "cache")
