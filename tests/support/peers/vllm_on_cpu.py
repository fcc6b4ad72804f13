"""vLLM's offloading copies only from GPUs. This spec does the same copies for its CPU backend."""

import torch
from vllm.v1.kv_offload.base import OffloadingWorker, TransferResult
from vllm.v1.kv_offload.cpu.shared_offload_region import SharedOffloadRegion
from vllm.v1.kv_offload.tiering.spec import TieringOffloadingSpec


class CopyingWorker(OffloadingWorker):
    def __init__(self, caches, region):
        self.region, self.finished = region, []
        self.blocks = [each.tensor.view(torch.int8).view(-1, each.page_size_bytes) for each in caches.tensors]
        self.rows = [region.create_next_worker_view(each.page_size_bytes) for each in caches.tensors]

    def _copy(self, job_id, sources, source_ids, targets, target_ids):
        for source, target in zip(sources, targets, strict=True):
            for source_id, target_id in zip(source_ids.tolist(), target_ids.tolist(), strict=True):
                target[target_id].copy_(source[source_id])
        self.finished.append(TransferResult(job_id, True))
        return True

    def submit_store(self, job_id, src_spec, dst_spec):
        return self._copy(job_id, self.blocks, src_spec.block_ids, self.rows, dst_spec.chunk_ids)

    def submit_load(self, job_id, src_spec, dst_spec):
        return self._copy(job_id, self.rows, src_spec.chunk_ids, self.blocks, dst_spec.block_ids)

    def get_finished(self):
        finished, self.finished = self.finished, []
        return finished

    def wait(self, job_ids):
        """Each copy is over when its submit returns."""


class CopyingSpec(TieringOffloadingSpec):
    def get_worker(self, kv_caches):
        sizes = {"kv_bytes_per_chunk": self.kv_bytes_per_chunk, "cpu_page_size": self.cpu_page_size_per_worker}
        region = SharedOffloadRegion(engine_id=self._engine_id, num_chunks=self.num_chunks, rank=0, **sizes)
        return CopyingWorker(kv_caches, region)
