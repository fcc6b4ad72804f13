"""vLLM's groups of layers, and the chunks that Ferry makes of each one's blocks."""

import math
from typing import Any, NamedTuple


class Group(NamedTuple):
    #: Its place among vLLM's groups.
    number: int
    block_tokens: int
    chunk_tokens: int
    #: As in a PagedCache.
    window_tokens: int = 0
    is_state: bool = False

    @property
    def entry_tokens(self) -> int:
        """For each entry in Ferry's block table. Of a chunk's states only the last counts."""
        return self.chunk_tokens if self.is_state else self.block_tokens


class _Kind(NamedTuple):
    #: Of its class and of that one's bases, such as SlidingWindow.
    names: set[str]
    settings: Any
    block_tokens: int

    @classmethod
    def of(cls, group: Any, context_ranks: int) -> "_Kind":
        """vLLM 0.32 says it all in a spec. Since then, a group names the manager of its blocks."""
        if hasattr(group, "manager_config"):
            kind, settings, sizes = group.manager_cls, group.manager_config.params, group
        else:
            sizes = settings = getattr(group.kv_cache_spec, "first_spec", group.kv_cache_spec)
            kind = type(settings)
        names = {each.__name__.removesuffix("Spec").removesuffix("Manager") for each in kind.__mro__}
        return cls(names, settings, sizes.block_size * (context_ranks if sizes.dcp_sharded else 1))


class Groups(list[Group]):
    """Those that vLLM's own prefix cache keeps. It rebuilds the others after a hit."""

    def __init__(self, config: Any, cache: Any, chunk_tokens: int, is_layerwise: bool):
        parallel, numbers = config.parallel_config, cache.prefix_cacheable_group_ids
        if parallel.distributed_executor_backend == "external_launcher" and parallel.world_size > 1:
            raise ValueError("FerryConnector needs one scheduler for all ranks, and external_launcher has one in each")
        if config.model_config.pooler_config and not config.model_config.is_prefix_caching_supported:
            raise ValueError("FerryConnector cannot skip a prefix for this model, whose pooling needs every token")
        kinds = [_Kind.of(cache.kv_cache_groups[each], parallel.decode_context_parallel_size) for each in numbers]
        block = math.lcm(*(kind.block_tokens for kind in kinds))
        #: The tokens from one boundary to the next.
        self.step = math.ceil(chunk_tokens / block) * block
        super().__init__(map(self._group, numbers, kinds))
        if not self:
            raise ValueError("FerryConnector finds no KV cache in this model that another request could reuse")
        self.full = [group for group in self if not group.window_tokens]
        self.windows = [group for group in self if group.window_tokens]
        self.has_states, self.is_layerwise = any(group.is_state for group in self), is_layerwise
        if is_layerwise and (self.windows or len(cache.kv_cache_groups) > 1):
            raise ValueError("layerwise needs a model with only full attention: vLLM cannot redo another's failed load")
        #: What decides a chunk's bytes, besides the engine's settings.
        self.layout = {"order": cache.kv_cache_layout, "groups": list(self)}

    def _group(self, number: int, kind: _Kind) -> Group:
        names, settings, block = kind
        if "Mamba" in names:
            if not getattr(settings, "enable_prefix_caching", getattr(settings, "mamba_cache_mode", "") == "align"):
                raise ValueError("FerryConnector needs --enable-prefix-caching for a model with recurrent layers")
            return Group(number, block, self.step, 1, is_state=True)
        if "SlidingWindow" in names:
            window = max(1, settings.sliding_window - 1 + settings.extra_retained_tokens)
            # vLLM drops the blocks before a window, so that must begin where a chunk does.
            return Group(number, block, math.gcd(math.ceil(window / block) * block, self.step), window)
        is_causal = not getattr(settings, "non_causal", False) and "RSWA" not in names
        if names & {"FullAttention", "ChunkedLocalAttention"} and is_causal:
            return Group(number, block, self.step)
        raise ValueError(f"FerryConnector cannot tell which tokens decide the KV of this model's layers: {settings}")
