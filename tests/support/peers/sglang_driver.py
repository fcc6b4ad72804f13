"""SGLang's real arguments, host pools and storage factory, with no device."""

import torch
from sglang.srt import runtime_context
from sglang.srt.mem_cache import device_pool_info as info
from sglang.srt.mem_cache.hicache_storage import HiCacheStorageConfig
from sglang.srt.mem_cache.pool_host.mamba import MambaPoolHost
from sglang.srt.mem_cache.pool_host.mha import MHATokenToKVPoolHost
from sglang.srt.mem_cache.pool_host.mla import MLATokenToKVPoolHost
from sglang.srt.mem_cache.storage.backend_factory import StorageBackendFactory
from sglang.srt.server_args import ServerArgs

PAGE = 16


def launch(model, **arguments):
    """Resolves the server's arguments, and makes them this process's, as a scheduler does first."""
    fixed = {"device": "cpu", "attention_backend": "torch_native", "hicache_storage_backend": "dynamic"}
    (resolved := ServerArgs(model_path=model, **fixed | arguments)).resolve_once()
    resolved.check_server_args()
    runtime_context.publish(resolved, role="scheduler")


def pool(layout, is_mla=False, dtype=torch.bfloat16, layers=3, heads=2, width=64, pages=16):
    def buffers(*shape):
        return tuple(torch.zeros(PAGE, *shape, dtype=dtype) for _ in range(layers))

    pointers, cpu = torch.zeros(layers, dtype=torch.uint64), torch.device("cpu")
    sizes = {"device_capacity_tokens": PAGE * pages // 2, "start_layer": 0, "end_layer": layers, "pin_memory": False}
    common = {"page_size": PAGE, "dtype": dtype, "device": cpu}
    if is_mla:
        k, v = (torch.zeros(layers, 1, PAGE, 1, each, dtype=dtype) for each in (width, 16))
        no_index = {"index_k": None, "index_scales": None, "index_layer_indices": (), "index_width": 0}
        split = info.MLASplitBuffers(k=k, v=v, k_width=width, v_width=16, **no_index)
        device = info.MLABufferInfo(
            buffers=split if "kv_split" in layout else buffers(1, width + 16),
            data_ptrs=pointers,
            layer_indices=tuple(range(layers)),
            device_layer_num=layers,
            kv_lora_rank=width,
            qk_rope_head_dim=16,
            kv_cache_dim=width + 16,
            **common,
        )
        return MLATokenToKVPoolHost(device, 2, 0, PAGE, layout, target_layer_num=layers, **sizes)
    k, v = buffers(heads, width), buffers(heads, width)
    both = info.KVBuffers(k=k, v=v, k_data_ptrs=pointers, v_data_ptrs=pointers, layout=info.KVBufferLayout.NHD)
    device = info.MHABufferInfo(buffers=both, head_num=heads, head_dim=width, v_head_dim=width, **common)
    return MHATokenToKVPoolHost(device, 2, 0, PAGE, layout, **sizes)


def states(has_side_states=False):
    """The host pool of recurrent layers, filled at random."""
    sides = (torch.zeros(8, 6, dtype=torch.float64),) * has_side_states
    conv = (torch.zeros(2, 8, 16, 3, dtype=torch.bfloat16),)
    device = info.MambaStateBufferInfo(temporal=torch.zeros(2, 8, 4, 8), conv=conv, extra_checkpoint_buffers=sides)
    made = MambaPoolHost(device, 2, 0, device_capacity=8, pin_memory=False, layout="page_first")
    for buffer in made.temporal_buffer, *made.conv_buffer, *made.slot_state_buffers:
        buffer.normal_()
    return made


def backend(name, extra, host_pool, others=None, **changes):
    ranks = {"tp_rank": 0, "tp_size": 2, "pp_rank": 0, "pp_size": 1, "attn_cp_rank": 0, "attn_cp_size": 1}
    config = HiCacheStorageConfig(
        is_mla_model=isinstance(host_pool, MLATokenToKVPoolHost),
        is_page_first_layout=host_pool.layout == "page_first",
        extra_config=extra,
        **ranks
        | {"model_name": runtime_context.get_serving().served_model_name, "enable_storage_metrics": False}
        | changes,
    )
    made = StorageBackendFactory.create_backend(name, config, host_pool)
    made.register_mem_pool_host(host_pool)
    for pool_name, each in ({"kv": host_pool} | others if others else {}).items():
        made.register_mem_host_pool_v2(each, pool_name)
    return made


def tokens(pages):
    """The host indices of these pages."""
    return torch.cat([torch.arange(page * PAGE, (page + 1) * PAGE) for page in pages])
