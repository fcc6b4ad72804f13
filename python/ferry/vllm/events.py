"""Announces the chunks in this node's caches as vLLM's KV events, so that a router can send a prompt to them.

A connector makes `KvEvents` in the scheduler, and calls `follow` once for each request. A thread does the rest, and
publishes by itself, since vLLM asks for no events while it is idle and other engines evict all the same.
"""

import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from vllm.distributed.kv_events import MEDIUM_STORAGE, AllBlocksCleared, BlockRemoved, BlockStored, KVEventBatch
from vllm.v1.core import kv_cache_utils
from vllm.v1.core.sched.interface import SchedulerInterface

from .._engine import intercept
from ..kv import Kv
from ..runtime import logger
from .keys import from_callers

_SECONDS = 0.1
#: How long after a request's end its next chunk may still arrive.
_PATIENCE_SECONDS = 10
#: Routers match prompts against these. They cannot tell where a window or a state is of use.
_FULL_ATTENTION = ("full_attention", "mla_attention", "sink_full_attention")

#: Takes a group, and vLLM's hashes of the prompt up to each chunk's end. Gives the chunks' keys, or None for now.
Names = Callable[[int, list[bytes]], list[str] | None]


@dataclass
class _Prompt:
    request: Any
    names: Names
    #: The chunks before this one have been announced.
    next: int = 0
    expiry: float = float("inf")


class KvEvents:
    """Make it while vLLM makes its scheduler. Without --kv-events-config it does nothing, and does not call `open_kv`.

    `chunk_tokens` has the size of a chunk in each KV cache group that is stored, by the group's number.
    """

    def __init__(self, open_kv: Callable[[], Kv], chunk_tokens: Mapping[int, int]):
        self._scheduler, self._sizes = from_callers(SchedulerInterface), chunk_tokens
        config = self._scheduler and self._scheduler.vllm_config.kv_events_config
        self._is_on = bool(config and config.enable_kv_cache_events)
        if self._is_on:
            self._kv = open_kv()
        self._prompts: list[_Prompt] = []
        #: The hashes of each announced chunk's blocks. Prompts that part within a chunk share some of them.
        self._announced, self._holders = dict[str, list[Any]](), Counter[Any]()
        self._is_closed, self._is_cleared = threading.Event(), False
        self._thread = threading.Thread(target=self._run, name="ferry-events", daemon=True)

    def follow(self, request: Any, names: Names) -> None:
        """Announces the request's leading chunks as they appear on this node. Another thread calls `names`."""
        if self._is_on and not self._thread.ident:
            self._start()
        if self._is_on:
            self._prompts.append(_Prompt(request, names))

    def close(self) -> None:
        """Before the Kv is closed."""
        self._is_closed.set()
        if self._thread.ident:
            self._thread.join()

    def _start(self) -> None:
        # The scheduler makes these after its connector.
        manager, publisher = self._scheduler.kv_cache_manager, self._scheduler.kv_event_publisher
        kinds = {number: manager.kv_cache_event_metadata[number][0] for number in self._sizes}
        full = [(number, kind) for number, kind in kinds.items() if kind in _FULL_ATTENTION]
        if not full:
            logger.warning("Ferry sends no KV events, since this model has no layer of full attention")
            self._is_on = False
            return
        (self._group, self._kind), self._hash_tokens = full[0], manager.block_pool.hash_block_size
        self._block_tokens = manager.coordinator.single_type_managers[self._group].block_size
        self._chunk_tokens = self._sizes[self._group]
        intercept(publisher, "publish", self._on_publish)
        self._thread.start()

    def _on_publish(self, call: Callable[[], None], events: Any) -> None:
        call()
        if any(isinstance(event, AllBlocksCleared) for event in events.events):
            self._is_cleared = True

    def _run(self) -> None:
        is_failing = False
        while not self._is_closed.wait(_SECONDS):
            events: list[Any] = []
            try:
                try:
                    events.extend(self._changes())
                finally:
                    if events:
                        self._scheduler.kv_event_publisher.publish(KVEventBatch(time.time(), events))
                is_failing = False
            except Exception:
                # vLLM stops its publisher just before its connector.
                if not is_failing and not self._is_closed.wait(1):
                    logger.exception("Ferry could not send its KV events")
                is_failing = True

    def _changes(self) -> Iterator[Any]:
        # The scheduler may append meanwhile.
        count = len(self._prompts)
        self._prompts[:count] = prompts = [prompt for prompt in self._prompts[:count] if self._is_live(prompt)]
        if self._is_cleared:
            # Some routers have just forgotten these and others have not, and the weights may be new.
            self._is_cleared = False
            yield from self._removed(set(self._announced))
            for prompt in prompts:
                prompt.next = 0
        # One chunk of each first, so that a long prompt that is not cached yet costs little.
        for most in 1, None:
            chunks = [(prompt, self._next_chunks(prompt, most)) for prompt in prompts]
            asked = [key for _, keys in chunks for key in keys]
            gone = {entry.name for entry in self._kv.watch(asked, timeout=None).check().entries}
            yield from self._removed(gone)
            prompts = [prompt for prompt, keys in chunks if keys and keys[0] not in gone]
            for prompt, keys in chunks:
                yield from self._stored(prompt, keys, gone)
            if not prompts:
                break

    def _is_live(self, prompt: _Prompt) -> bool:
        if not prompt.request.is_finished():
            return True
        prompt.expiry = min(prompt.expiry, time.monotonic() + _PATIENCE_SECONDS)
        return prompt.next < self._chunk_count(prompt) and time.monotonic() < prompt.expiry

    def _chunk_count(self, prompt: _Prompt) -> int:
        return len(prompt.request.block_hashes) * self._hash_tokens // self._chunk_tokens

    def _hash_at(self, prompt: _Prompt, tokens: int) -> bytes:
        return prompt.request.block_hashes[tokens // self._hash_tokens - 1]

    def _next_chunks(self, prompt: _Prompt, most: int | None) -> list[str]:
        numbers = range(prompt.next, self._chunk_count(prompt))[:most]
        hashes = [self._hash_at(prompt, (number + 1) * self._chunk_tokens) for number in numbers]
        return hashes and prompt.names(self._group, hashes) or []

    def _stored(self, prompt: _Prompt, keys: list[str], gone: set[str]) -> Iterator[BlockStored]:
        """Stops at a gap, since a router drops a block whose parent it does not know."""
        size, runs = self._block_tokens, list[list[int]]()
        for key in keys:
            if key in gone:
                break
            starts = range(prompt.next * self._chunk_tokens, (prompt.next + 1) * self._chunk_tokens, size)
            prompt.next += 1
            if key in self._announced:
                continue
            self._announced[key] = hashes = [self._event_hash(prompt, start + size) for start in starts]
            for start in (start for start, each in zip(starts, hashes, strict=True) if each not in self._holders):
                if not runs or runs[-1][-1] != start - size:
                    runs.append([])
                runs[-1].append(start)
            self._holders.update(hashes)
        return (self._block_stored(prompt, starts) for starts in runs)

    def _event_hash(self, prompt: _Prompt, tokens: int) -> Any:
        return kv_cache_utils.maybe_convert_block_hash(self._hash_at(prompt, tokens)) if tokens else None

    def _block_stored(self, prompt: _Prompt, starts: list[int]) -> BlockStored:
        request, size, extra_keys, image = prompt.request, self._block_tokens, [], 0
        for start in starts:
            keys, image = kv_cache_utils.generate_block_hash_extra_keys(request, start, start + size, image)
            extra_keys.append(keys)
        return BlockStored(
            block_hashes=[self._event_hash(prompt, start + size) for start in starts],
            parent_block_hash=self._event_hash(prompt, starts[0]),
            token_ids=request.all_token_ids[starts[0] : starts[-1] + size],
            block_size=size,
            lora_id=request.lora_request and request.lora_request.adapter_id,
            lora_name=request.lora_request and request.lora_request.name,
            extra_keys=kv_cache_utils.to_event_extra_keys(extra_keys),
            kv_cache_spec_kind=self._kind,
            **self._place(),
        )

    def _removed(self, keys: set[str]) -> Iterator[BlockRemoved]:
        hashes = [each for key in keys for each in self._announced.pop(key, ())]
        self._holders.subtract(hashes)
        if unheld := [each for each in dict.fromkeys(hashes) if not self._holders[each]]:
            for each in unheld:
                del self._holders[each]
            yield BlockRemoved(block_hashes=unheld, **self._place())

    def _place(self) -> dict[str, Any]:
        return {"medium": MEDIUM_STORAGE, "locality": "LOCAL", "group_idx": self._group}
