"""SGLang's server, with plain copies in place of the GPU kernels that HiCache needs. Its arguments are the server's."""

import sys
from unittest import mock

import torch
from sglang.launch_server import run_server
from sglang.srt.layers.attention.torch_native_backend import IdSpaceKind, TorchNativeAttnBackend
from sglang.srt.mem_cache.pool_host import common
from sglang.srt.mem_cache.pool_host.mha import MHATokenToKVPoolHost
from sglang.srt.server_args import prepare_server_args


def _pairs(pool, layer):
    """The layer's K and V, on the host and on the device. The layout must be page_first."""
    return (pool.k_buffer[:, layer], pool.device_k_buffers[layer]), (
        pool.v_buffer[:, layer],
        pool.device_v_buffers[layer],
    )


def _load(pool, _device_pool, host_indices, device_indices, layer_id, *_, **__):
    for host, device in _pairs(pool, layer_id):
        device[device_indices] = host[host_indices]


def _back_up(pool, _device_pool, host_indices, device_indices, *_, **__):
    for host, device in (pair for layer in range(pool.layer_num) for pair in _pairs(pool, layer)):
        host[host_indices] = device[device_indices]


def _reading_windows(attend):
    """This backend writes a window's KV to the window pool's slots, but reads it at the full pool's."""

    def mended(backend, query, output, k, v, slots, *arguments, **options):
        if backend.use_sliding_window_kv_pool and options["sliding_window_size"] is not None:
            slots = backend.runner_ids.ids_in(IdSpaceKind.SLIDING_WINDOW, slots.flatten().long()).view(slots.shape)
        return attend(backend, query, output, k, v, slots, *arguments, **options)

    return mended


# Each of the server's processes imports this file.
MHATokenToKVPoolHost.load_to_device_per_layer, MHATokenToKVPoolHost.backup_from_device_all_layer = _load, _back_up
for name in "_run_sdpa_forward_extend", "_run_sdpa_forward_decode":
    setattr(TorchNativeAttnBackend, name, _reading_windows(getattr(TorchNativeAttnBackend, name)))
common._cuda_host_register = mock.Mock()
torch.cpu.Event.__init__ = lambda *_, **__: None
torch.cpu.Event.elapsed_time = lambda *_: 0.0

if __name__ == "__main__":
    run_server(prepare_server_args(sys.argv[1:]))
