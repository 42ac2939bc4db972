"""What the two prefill kernels share: a persistent CTA for each SM, and the roles of its warps.

A CTA has consumer warpgroups of 64 rows each, and a last warpgroup that feeds them through a
`KeyValueStream`. Its first warp is the producer. The other three dequantize an e4m3 cache.
"""

from abc import ABC, abstractmethod
from typing import Generic, TypeVar

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Int32, cute

from precast_kernels.device import tma
from precast_kernels.device.attention_mma import WgmmaAttention
from precast_kernels.device.registers import RegisterBudget, Role
from precast_kernels.sparse_attn.impls.sm90_cute.arguments import HEAD_DIM
from precast_kernels.sparse_attn.impls.sm90_cute.row_buffer import BUFFER_BYTES
from precast_kernels.sparse_attn.impls.sm90_cute.stream import Cache, KeyValueStream

CONSUMER_ROWS = 64

Params = TypeVar("Params")


class Prefill(ABC, Generic[Params]):
    """A kernel that says what its producer loads, and what its consumers do with that."""

    def __init__(
        self, *, kv_dtype: type[cutlass.Numeric], consumers: int, tile_n: int, stages: int
    ) -> None:
        self.consumers, self.consumer_warps = consumers, 4 * consumers
        self.mma = WgmmaAttention(tile_n=tile_n, head_dim=HEAD_DIM)
        self.stream = KeyValueStream(self.mma, stages=stages, element_bytes=kv_dtype.width // 8)
        self.budget = RegisterBudget(
            producer=Role(warps=4, registers=32),
            consumer=Role(warps=self.consumer_warps),
        )

    @abstractmethod
    def produce(self, params: Params, cache: Cache, smem: Int32) -> None:
        """Fills the stream at `smem`, and ends it. One warp runs this."""

    @abstractmethod
    def consume(self, params: Params, smem: Int32, warp: Int32, buffer: Int32) -> None:
        """Attends to the stream at `smem`. `buffer` is the warp's own, for row_buffer.py."""

    def launch(self, params: Params, cache: Cache, ctas: Int32, stream: CUstream) -> None:
        """Starts the kernel, in host code."""
        self.kernel(params, cache).launch(
            grid=[ctas],
            block=[self.budget.threads],
            stream=stream,
            min_blocks_per_mp=1,
        )

    @cute.kernel
    def kernel(self, params: Params, cache: Cache) -> None:
        allocator = cutlass.memory.SmemAllocator()
        smem = Int32(allocator.allocate(self.stream.size, 1024).toint())
        buffers = Int32(allocator.allocate(self.consumer_warps * BUFFER_BYTES, 128).toint())
        if cute.arch.thread_idx()[0] == 0:
            self.stream.init_barriers(smem, consumer_threads=32 * self.consumer_warps)
            tma.prefetch_tensor_map(cache.k)
            tma.prefetch_tensor_map(cache.v)
        cute.arch.mbarrier_init_fence()
        cute.arch.sync_threads()

        warp = cute.arch.make_warp_uniform(cute.arch.thread_idx()[0] // 32)
        if warp >= self.consumer_warps:
            self.budget.set_max_registers("producer")
            if warp == self.consumer_warps:
                self.produce(params, cache, smem)
            elif cutlass.const_expr(self.stream.dequantizes):
                self.stream.dequantize(smem, warp - self.consumer_warps - 1)
        else:
            self.budget.set_max_registers("consumer")
            self.consume(params, smem, warp, buffers + warp * BUFFER_BYTES)
