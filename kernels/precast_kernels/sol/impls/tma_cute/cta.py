"""What the warps of a Sol-Attn CTA share: its parameters, its work tiles and its shared memory."""

from typing import NamedTuple

import cutlass
from cutlass import Float32, Int32, Int64, Uint32, cute

from precast_kernels.device import softmax
from precast_kernels.device.pipeline import Pipeline
from precast_kernels.device.tma import TensorMap

BLOCK = 64  # tokens in a block, and also summaries in a group
HEAD_DIM = 128
K_PART, V_PART = 0, 1  # of a stage: keys and values, or key means and value sums

ROUND = 8  # groups that are routed before any of their exact blocks is loaded
QUEUE_DEPTH = 8  # entries in a consumer's queue: one for every stage, and the last


class Params(NamedTuple):
    """The arguments of `sol_attention` that the device needs. The strides are in bytes."""

    q: cute.Pointer
    thresholds: cute.Pointer
    out: cute.Pointer
    lse: cute.Pointer
    routes: cute.Pointer
    tiles_claimed: cute.Pointer
    work_tiles: Int32
    seqlen_q: Int32
    seqlen_k: Int32
    heads_q: Int32
    heads_k: Int32
    stride_qb: Int64
    stride_qs: Int64
    stride_qh: Int64
    softmax_scale_log2: Float32
    q_block_offset: Int32
    sink_block_begin: Int32
    sink_block_end: Int32
    bounds: cute.Pointer | None  # only in the kernel for padded batches

    @property
    def is_padded(self) -> bool:
        """Whether samples may end before their tensors do. It is known at compile time."""
        return self.bounds is not None


class KeyValueMaps(NamedTuple):
    """What TMA loads into the two parts of a stage."""

    k: TensorMap
    v: TensorMap


class Sample(NamedTuple):
    """What counts of one batch item. The fields are in the order of the columns of `bounds`."""

    keys: Int32
    queries: Int32
    sink_block_begin: Int32
    sink_block_end: Int32


class WorkTile(NamedTuple):
    """Neighbouring query blocks of one head: one for each consumer, or fewer at the end."""

    batch_index: Int32
    head: Int32
    first_q_block: Int32
    q_blocks: Int32  # those of padding too, since their zeros must be written
    sample: Sample


class SharedStorage(NamedTuple):
    """Addresses in shared memory, and pointers to arrays of mbarriers."""

    pipeline: Int32
    queued: cute.Pointer  # [consumer, QUEUE_DEPTH]: that entry of the queue is written
    routed: cute.Pointer  # [ROUND]: every consumer has routed that group
    queues: Int32  # bytes [consumer, QUEUE_DEPTH]
    labels: Int32  # words [stage, 2]
    exact_bits: Int32  # words [consumer, ROUND, 2]
    column_sums: Int32  # floats [consumer, 3, BLOCK], from a consumer's last three warps


def count_blocks(tokens: Int32) -> Int32:
    """Returns how many blocks hold that many tokens."""
    return (tokens + BLOCK - 1) >> 6


def count_groups(keys: Int32) -> Int32:
    """Returns how many groups hold the summaries of that many keys."""
    return count_blocks(count_blocks(keys))


def count_queries(tile: WorkTile, consumer: Int32) -> Int32:
    """Returns how many queries a consumer's block has. For a block of padding, it is 0 or less."""
    return cutlass.min(tile.sample.queries - BLOCK * (tile.first_q_block + consumer), BLOCK)


def positive_scale(params: Params) -> Float32:
    """Returns the size of `softmax_scale_log2`, whose sign the queries carry."""
    return softmax.positive_scale(params.softmax_scale_log2)


def count_tiles_per_head(seqlen_q: Int32, consumers: int) -> Uint32:
    """Returns how many work tiles hold one head's queries."""
    return Uint32(count_blocks(seqlen_q) + consumers - 1) // consumers


def work_tile_at(params: Params, consumers: int, number: Int32) -> WorkTile:
    """Returns a tile. A head's tiles have neighbouring numbers, and so share its keys in L2."""
    tiles_per_head = count_tiles_per_head(params.seqlen_q, consumers)
    batch_and_head = Uint32(number) // tiles_per_head
    first_q_block = Int32(Uint32(number) % tiles_per_head) * consumers
    batch_index = Int32(batch_and_head // Uint32(params.heads_q))
    return WorkTile(
        batch_index=batch_index,
        head=Int32(batch_and_head % Uint32(params.heads_q)),
        first_q_block=first_q_block,
        q_blocks=cutlass.min(count_blocks(params.seqlen_q) - first_q_block, consumers),
        sample=_sample_of(params, batch_index, first_q_block),
    )


def _sample_of(params: Params, batch_index: Int32, first_q_block: Int32) -> Sample:
    if params.bounds is None:
        return Sample(
            keys=params.seqlen_k,
            queries=params.seqlen_q,
            sink_block_begin=params.sink_block_begin,
            sink_block_end=params.sink_block_end,
        )
    columns = len(Sample._fields)
    row = cute.make_tensor(params.bounds + columns * batch_index, columns)
    sample = Sample(*(cute.arch.make_warp_uniform(row[column]) for column in range(columns)))
    # Consumers learn of a tile from its first stage. So a tile that is all padding gets one key,
    # which costs one stage of summaries, and its result is thrown away.
    has_queries = BLOCK * first_q_block < sample.queries
    return sample._replace(keys=Int32(cutlass.select_(has_queries, sample.keys, Int32(1))))


def first_key_of(params: Params, tile: WorkTile, block: Int32) -> Int32:
    """Returns the key from which a block's 64 rows are loaded.

    TMA fills rows outside the tensor with zeros, but padding may be NaN, which a weight of zero
    would not remove. So in a padded batch a short block is loaded to end with the sample's last
    key, and the surplus rows come first.
    """
    if params.is_padded:
        return cutlass.min(BLOCK * block, tile.sample.keys - BLOCK)
    return BLOCK * block


def allocate_shared(pipeline: Pipeline, consumers: int) -> SharedStorage:
    """Lays out the CTA's shared memory."""
    allocator = cutlass.memory.SmemAllocator()

    def allocate(size: int, alignment: int = 8) -> Int32:
        return Int32(allocator.allocate(size, alignment).toint())

    return SharedStorage(
        pipeline=allocate(pipeline.size, alignment=1024),
        queued=allocator.allocate_array(Int64, consumers * QUEUE_DEPTH),
        routed=allocator.allocate_array(Int64, ROUND),
        queues=allocate(consumers * QUEUE_DEPTH),
        labels=allocate(4 * pipeline.stages * 2),
        exact_bits=allocate(4 * consumers * ROUND * 2),
        column_sums=allocate(4 * consumers * 3 * BLOCK),
    )
