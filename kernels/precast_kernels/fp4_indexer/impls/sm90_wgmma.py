"""The indexer on Hopper for 64 rows and more, where the tensor cores set the pace.

The producer warpgroup reads pages, dequantizes them to bf16 and fills a pipeline in shared memory.
Each consumer warpgroup keeps its queries dequantized in registers, as M tiles of 64 rows. For each
page and M tile it runs eight wgmmas and then takes each row's maximum, while the tensor cores work
for another warpgroup.
"""

from collections.abc import Sequence

import cutlass
from cutlass import Float32, Int32, Int64, Uint32, cute

from precast_kernels.device import memory, softmax, tma
from precast_kernels.device.attention_mma import WgmmaAttention
from precast_kernels.device.dequantize import dequantize_pair, dequantize_words, fragment_factors
from precast_kernels.device.pipeline import Pipeline, PipelineState
from precast_kernels.device.registers import RegisterBudget, Role
from precast_kernels.fp4_indexer.impls.sm90_base import (
    HEAD_DIM,
    PAGE_BYTES,
    Sm90Indexer,
    maximum,
    store_row_maxima,
)
from precast_kernels.fp4_indexer.impls.sm90_scheduler import (
    PAGE,
    AnyParams,
    Params,
    QueryRow,
    WorkTile,
    pool_index,
    query_row,
)

_PREFETCH_DISTANCE = 4  # pages


class WgmmaIndexer(Sm90Indexer):
    """The kernel on wgmma. CONSUMERS warpgroups share the TILE_M rows."""

    def __init__(
        self,
        FORMAT: str,
        CAUSAL: bool,
        COMPACT: bool,
        DECODE: bool,
        TILE_M: int,
        CTAS_PER_SM: int,
        CONSUMERS: int,
        STAGES: int,
        PRODUCER_REGISTERS: int,
    ) -> None:
        super().__init__(FORMAT, CAUSAL, COMPACT, DECODE, TILE_M, CTAS_PER_SM)
        self.consumers, self.m_tiles = CONSUMERS, TILE_M // (64 * CONSUMERS)
        self.mma = WgmmaAttention(tile_n=PAGE, head_dim=HEAD_DIM)
        self.pipeline = Pipeline(STAGES, self.mma.tile_bytes, spin=True)
        self.budget = RegisterBudget(
            ctas_per_sm=CTAS_PER_SM,
            producer=Role(warps=4, registers=PRODUCER_REGISTERS),
            consumer=Role(warps=4 * CONSUMERS),
        )
        self.threads = self.budget.threads

    @cute.kernel
    def kernel(self, params: Params) -> None:
        thread = cute.arch.thread_idx()[0]
        smem = self.start_pipeline(thread)
        tile = self.scheduler.work_tile(params)
        cute.arch.sync_threads()
        warpgroup = cute.arch.make_warp_uniform(thread // 128)
        if warpgroup == 0:
            self.budget.set_max_registers("producer")
            if tile.begin < tile.masked_end:
                self.produce(params, tile, smem, 0)
            self.fill_unseen(params, tile, thread)
        else:
            self.budget.set_max_registers("consumer")
            if tile.begin < tile.masked_end:
                self.consume(params, tile, smem, 0, warpgroup - 1)

    @cute.jit
    def start_pipeline(self, thread: Int32) -> Int32:
        """Returns the address of the pipeline, which is ready for use once the CTA has synced."""
        smem = Int32(cutlass.memory.SmemAllocator().allocate(self.pipeline.size, 1024).toint())
        if thread == 0:
            self.pipeline.init_barriers(smem, producers=128, consumers=128 * self.consumers)
        return smem

    @cute.jit
    def produce(self, params: AnyParams, tile: WorkTile, smem: Int32, pages_done: Int32) -> None:
        """Dequantizes each page into a stage, while the next is on its way to registers.

        `pages_done` is how many pages the pipeline has had before this tile.
        """
        thread = cute.arch.thread_idx()[0]
        key, fragment = thread // 4, thread % 4
        loading = cute.make_rmem_tensor((4, 5), Uint32)
        loaded = cute.make_rmem_tensor((4, 5), Uint32)
        self.load_keys(params, pool_index(params, tile, tile.begin), key, fragment, loading)
        next_index = pool_index(params, tile, tile.begin + 1)
        prefetch_index = pool_index(params, tile, tile.begin + _PREFETCH_DISTANCE)
        for page in cutlass.range(tile.begin, tile.masked_end, unroll=1):
            loaded.store(loading.load())
            self.load_keys(params, next_index, key, fragment, loading)
            if thread == 0:
                self.prefetch_page(params, prefetch_index)
            next_index = pool_index(params, tile, page + 2)
            prefetch_index = pool_index(params, tile, page + 1 + _PREFETCH_DISTANCE)
            state = self.pipeline.state_at(pages_done + page - tile.begin)
            self.pipeline.producer_acquire(smem, state)
            self.store_keys(loaded, self.pipeline.buffer(smem, state), tile.keys_seen - page * PAGE)
            cute.arch.fence_view_async_shared()  # wgmma reads through the async proxy
            self.pipeline.producer_commit(smem, state)

    def load_keys(
        self, params: AnyParams, index: Int64, key: Int32, fragment: Int32, registers: cute.Tensor
    ) -> None:
        """Loads this thread's four fragments of a page, and then their scales, as five columns."""
        values, scales = self.page_addresses(params, index)
        offsets = self.key_offsets(key, fragment)
        addresses, scales = [values + offset for offset in offsets.values], scales + offsets.scales
        columns = [*map(memory.load_global_v4, addresses), self.load_key_scales(scales)]
        for column, words in enumerate(columns):
            for i, word in enumerate(words):
                registers[i, column] = word

    def prefetch_page(self, params: AnyParams, index: Int64) -> None:
        """Starts bringing a page into L2."""
        values, scales = self.page_addresses(params, index)
        tma.prefetch_bulk(values, PAGE_BYTES)
        tma.prefetch_bulk(scales, self.page_scale_bytes)

    def store_keys(self, registers: cute.Tensor, stage: Int32, keys_seen: Int32) -> None:
        """Dequantizes what `load_keys` loaded into a stage, as the K tile of attention_mma.py.

        Word w of fragment f goes to slab w // 2, as its 16-byte vector 2f + w % 2. The eight lanes
        that store together then hit eight different vectors. No row sees past `keys_seen`.
        """
        thread = cute.arch.thread_idx()[0]
        key, fragment = thread // 4, thread % 4
        for quarter in range(4):
            factors = fragment_factors(self.format, registers[quarter, 4], fragment)
            pairs = dequantize_words([registers[word, quarter] for word in range(4)], factors)
            for word in range(4):
                address = stage + self.mma.smem_offset(key, word // 2 * 8 + word % 2, 2 * fragment)
                address += quarter * 32 * tma.SWIZZLE_BYTES
                memory.store_shared_v4(address, pairs[4 * word : 4 * word + 4])

    @cute.jit
    def consume(
        self, params: AnyParams, tile: WorkTile, smem: Int32, pages_done: Int32, consumer: Int32
    ) -> None:
        """Scores every page for this warpgroup's rows. A lane has two rows of each M tile."""
        thread = cute.arch.thread_idx()[0] % 128
        first_row = 64 * self.m_tiles * consumer + thread // 32 * 16 + thread % 32 // 4
        rows = [
            [query_row(params, tile, first_row + 64 * m_tile + 8 * i) for i in range(2)]
            for m_tile in range(self.m_tiles)
        ]
        queries = [self.load_queries(params, two_rows) for two_rows in rows]
        for page in cutlass.range(tile.begin, tile.unmasked_end, unroll=1):
            state = self.pipeline.state_at(pages_done + page - tile.begin)
            self.score_page(params, page, smem, state, rows, queries, is_masked=False)
        for page in cutlass.range(tile.unmasked_end, tile.masked_end, unroll=1):
            state = self.pipeline.state_at(pages_done + page - tile.begin)
            self.score_page(params, page, smem, state, rows, queries, is_masked=True)

    def load_queries(self, params: AnyParams, rows: Sequence[QueryRow]) -> cute.Tensor:
        """Returns wgmma's A operand, with K as `store_keys` orders it.

        Lane t of a row's four holds pair t of every word.
        """
        q = cute.make_rmem_tensor(HEAD_DIM // 4, Uint32)
        for i, row in enumerate(rows):
            for fragment in range(4):
                words, scales = self.load_query_fragment(params, row, fragment)
                factors = fragment_factors(self.format, scales, fragment)
                for word in range(4):
                    pair = dequantize_pair(words[word], cute.arch.lane_idx() % 4, factors[word])
                    q[self.operand_register(i, fragment, word)] = pair
        return q

    @staticmethod
    def operand_register(row: int, fragment: int, word: int) -> int:
        """Returns which register of the A operand has the lane's pair of a word, in row 0 or 1."""
        k_step = word // 2 * 4 + fragment
        return 4 * k_step + 2 * (word % 2) + row

    def score_page(
        self,
        params: AnyParams,
        page: Int32,
        smem: Int32,
        state: PipelineState,
        rows: Sequence[Sequence[QueryRow]],
        queries: Sequence[cute.Tensor],
        *,
        is_masked: bool,
    ) -> None:
        """Stores one page's scores. Unless `is_masked`, every row sees all of its keys."""
        self.pipeline.consumer_wait(smem, state)
        for m_tile in range(self.m_tiles):
            dots = self.mma.qk_gemm(queries[m_tile], self.pipeline.buffer(smem, state))
            if m_tile == self.m_tiles - 1:
                self.pipeline.consumer_release(smem, state)
            max_0, max_1 = (
                softmax.reduce_tree(seen_dots(dots, i, row, page, is_masked), maximum)
                for i, row in enumerate(rows[m_tile])
            )
            store_row_maxima(params, rows[m_tile], page, max_0, max_1)


def seen_dots(
    dots: cute.Tensor, i: int, row: QueryRow, page: Int32, is_masked: bool
) -> list[Float32]:
    """Returns a lane's part of its row i. If `is_masked`, a key that it doesn't see has −inf."""
    keys_seen = row.keys_seen - (page * PAGE + cute.arch.lane_idx() % 4 * 2)
    values = []
    for element in softmax.row_elements(dots, i):
        value = dots[element]
        if is_masked:
            is_seen = softmax.column_of(element) < keys_seen
            value = Float32(cutlass.select_(is_seen, value, Float32(-Float32.inf)))
        values.append(value)
    return values
