"""`index_cache_append` and `index_block_scores`: each checks its arguments and launches once."""

from typing import NamedTuple

import torch
from torch import Tensor

import precast
from precast import ArgumentValueError
from precast_kernels._host.arithmetic import cdiv
from precast_kernels._host.binaries import library
from precast_kernels._host.devices import gpu_of
from precast_kernels._host.layout_cache import once_per_layout
from precast_kernels._host.replay import replayed
from precast_kernels._host.validation import (
    INT32_MAX,
    check_aligned,
    check_contiguous,
    check_dtype,
    check_offsets,
    check_one_device,
    check_shape,
    check_tensor,
    check_writable,
    integer,
)
from precast_kernels.fp4.formats import get_format
from precast_kernels.fp4_indexer.persistent import PersistentPlan, fill_tokens
from precast_kernels.fp4_indexer.problem import HEAD_DIM, PAGE, IndexerShape
from precast_kernels.index_cache.layout import CacheLayout
from precast_kernels.index_cache.plan import KERNEL, ScoresProblem, plan_for, shape_of

_BF16 = (torch.bfloat16,)
_INT32 = (torch.int32,)


@replayed
def index_cache_append(k: Tensor, cache: Tensor, slot_mapping: Tensor, *, fp4_format: str) -> None:
    """Quantizes new index keys to FP4, and writes each to its slot of a paged cache.

    The bytes are those of `quantize_mxfp4` or `quantize_nvfp4`, and no other byte changes.

    Args:
        k: bf16 `[T, Hk, 128]`, with any strides.
        cache: uint8 `[P, Hk, 128, 64 + S]`, or `[P, 128, 64 + S]` for one head. Despite that shape,
            one head's page is 8,192 bytes of codes and then 128·S scales. Its address and the
            strides between its pages and its heads are multiples of 16.
        slot_mapping: contiguous int32 or int64 `[T]`. Token t goes to page `slot // 128`, at place
            `slot % 128`. A slot of −1, or any other outside the cache, skips its token. No slot
            may be given twice.
        fp4_format: `"mxfp4"`, with S = 4 scales a token, or `"nvfp4"`, with S = 8.

    Raises:
        TypeError: An argument has the wrong type or dtype.
        ValueError: A shape, stride, alignment, device or the format is wrong.
        precast.NoArtifact: There is no binary for this GPU.
    """
    _append(k, cache, slot_mapping, get_format(fp4_format).name)


@replayed
def index_block_scores(
    q: Tensor,
    cache: Tensor,
    *,
    cu_seqlens_q: Tensor,
    seq_lens: Tensor,
    block_table: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    fp4_format: str,
    causal: bool = True,
    out: Tensor | None = None,
) -> Tensor:
    """Scores each page of an index cache for each bf16 query, by its largest dot product.

    The GPU divides the work by the true lengths, so a CUDA graph may be captured with the longest
    context that it will see. The host never reads the index tensors, so it trusts them.

    Args:
        q: bf16 `[Tq, Hq, 128]` with any strides: the queries of all B requests, end to end.
        cache: what `index_cache_append` fills. Its Hk heads divide Hq.
        cu_seqlens_q: int32 `[B + 1]`, the prefix sums of the requests' numbers of queries.
        seq_lens: int32 `[B]`, each request's number of keys, the new ones included.
        block_table: int32 `[B, any]`, with contiguous rows. Page j of request b is
            `cache[block_table[b, j]]`. Entries past a request's keys are never read.
        max_seqlen_q: at least the largest number of queries in a request.
        max_seqlen_k: at least the largest number of keys in a request.
        fp4_format: `"mxfp4"` or `"nvfp4"`.
        causal: whether query i, of Lq queries and Lk keys, sees only the keys up to i + Lk − Lq.
        out: where to write the result. It may have any strides.

    Returns:
        float32 `[Hq, cdiv(max_seqlen_k, 128), Tq]`, with no softmax scale. A score is −inf where
        the query sees no key of the page, and for a token past `cu_seqlens_q[-1]`. Otherwise it is
        NaN if the query holds a NaN, or a key that it sees there has a NaN scale.

    Raises:
        TypeError: An argument has the wrong type or dtype.
        ValueError: A shape, stride, alignment, device or option is wrong.
        precast.NoArtifact: There is no binary for this GPU.
    """
    check_dtype("q", q, _BF16)
    if q.dim() != 3:
        check_shape("q", q, ("Tq", "Hq", HEAD_DIM))
    total_q, heads_q, _ = q.shape
    max_seqlen_q = integer("max_seqlen_q", max_seqlen_q)
    max_pages = cdiv(integer("max_seqlen_k", max_seqlen_k, most=INT32_MAX // 2), PAGE)
    if out is None:
        out = q.new_empty(heads_q, max_pages, total_q, dtype=torch.float32)
    else:
        check_dtype("out", out, (torch.float32,))
        check_shape("out", out, (heads_q, max_pages, total_q))
    fp4_format = get_format(fp4_format).name
    _block_scores(
        q, cache, cu_seqlens_q, seq_lens, block_table, out, max_seqlen_q, fp4_format, bool(causal)
    )
    return out


def launch(problem: ScoresProblem, plan: PersistentPlan | None = None) -> Tensor:
    """Runs `problem` by one of its `candidates`, or else by the best, and returns its `out`."""
    q, cache, cu_seqlens_q, seq_lens, block_table, out, _, fp4_format, causal = problem
    checked = _check_scores(*problem)
    lib, device = library(), gpu_of(q, "q")
    check_aligned(cache=cache)
    if not checked.has_work:
        return out.fill_(-torch.inf)
    plan = plan or plan_for(lib, device, checked.shape)
    lib.kernel(KERNEL, config=plan.config, fp4_format=fp4_format)(
        q=_in_vectors(q, checked.q_has_vectors),
        codes=checked.layout.codes(cache),
        cache=cache,
        scores=out,
        cu_seqlens_q=cu_seqlens_q,
        seq_lens=seq_lens,
        block_table=block_table,
        causal=int(causal),
        tile_queries=plan.tiling.tile_queries,
        tile_heads=plan.tiling.tile_heads,
        start_cost=plan.start_cost,
        fill_tokens=checked.fill_tokens,
        ctas=plan.ctas,
    )
    return out


@precast.operator("precast::index_cache_append", mutates=("cache",))
def _append(k: Tensor, cache: Tensor, slot_mapping: Tensor, fp4_format: str) -> None:
    layout, k_has_vectors = _check_append(k, cache, slot_mapping, fp4_format)
    gpu_of(k, "k")  # refuses a tensor that is on no GPU, by the caller's name for it
    check_aligned(cache=cache)
    is_int64 = slot_mapping.dtype == torch.int64
    library().kernel("index_cache_append", fp4_format=fp4_format)(
        k=_in_vectors(k, k_has_vectors),
        cache=cache,
        slots_i32=None if is_int64 else slot_mapping,
        slots_i64=slot_mapping if is_int64 else None,
        pool_pages=layout.pages,
        stride_cp=layout.page_stride,
        stride_ch=layout.head_stride,
    )


@precast.operator("precast::index_block_scores", mutates=("out",))
def _block_scores(
    q: Tensor,
    cache: Tensor,
    cu_seqlens_q: Tensor,
    seq_lens: Tensor,
    block_table: Tensor,
    out: Tensor,
    max_seqlen_q: int,
    fp4_format: str,
    causal: bool,
) -> None:
    launch(
        ScoresProblem(
            q, cache, cu_seqlens_q, seq_lens, block_table, out, max_seqlen_q, fp4_format, causal
        )
    )


@once_per_layout
def _check_append(
    k: Tensor, cache: Tensor, slot_mapping: Tensor, fp4_format: str
) -> tuple[CacheLayout, bool]:
    """Returns the cache's layout, and `_has_vectors(k)`."""
    layout = CacheLayout.of(cache, fp4_format)
    check_writable("cache", cache)
    check_dtype("k", k, _BF16)
    check_shape("k", k, ("T", layout.heads, HEAD_DIM))
    check_tensor("slot_mapping", slot_mapping, (torch.int32, torch.int64), (k.shape[0],))
    check_one_device(k=k, cache=cache, slot_mapping=slot_mapping)
    return layout, _has_vectors(k)


class _CheckedScores(NamedTuple):
    """What a launch needs to know of its tensors' layouts."""

    shape: IndexerShape
    layout: CacheLayout
    has_work: bool
    q_has_vectors: bool
    fill_tokens: int


@once_per_layout
def _check_scores(
    q: Tensor,
    cache: Tensor,
    cu_seqlens_q: Tensor,
    seq_lens: Tensor,
    block_table: Tensor,
    out: Tensor,
    max_seqlen_q: int,
    fp4_format: str,
    causal: bool,
) -> _CheckedScores:
    check_dtype("q", q, _BF16)
    check_shape("q", q, ("Tq", "Hq", HEAD_DIM))
    total_q, heads_q, _ = q.shape
    layout = CacheLayout.of(cache, fp4_format)
    if layout.heads == 0 or heads_q % layout.heads:
        raise ArgumentValueError(
            f"the {layout.heads} heads of cache must divide the {heads_q} heads of q"
        )
    _check_requests(cu_seqlens_q, seq_lens, block_table)
    check_dtype("out", out, (torch.float32,))
    check_shape("out", out, (heads_q, "pages", total_q))
    check_writable("out", out)
    check_one_device(
        q=q,
        cache=cache,
        cu_seqlens_q=cu_seqlens_q,
        seq_lens=seq_lens,
        block_table=block_table,
        out=out,
    )
    problem = ScoresProblem(
        q, cache, cu_seqlens_q, seq_lens, block_table, out, max_seqlen_q, fp4_format, causal
    )
    is_by_page = out.shape[1] > 1 and out.stride(1) < out.stride(2)
    return _CheckedScores(
        shape=shape_of(problem),
        layout=layout,
        has_work=all(tensor.numel() for tensor in (cache, block_table, out)),
        q_has_vectors=_has_vectors(q),
        fill_tokens=fill_tokens(total_q, is_by_page=is_by_page),
    )


def _check_requests(cu_seqlens_q: Tensor, seq_lens: Tensor, block_table: Tensor) -> None:
    batch = check_offsets("cu_seqlens_q", cu_seqlens_q)
    check_contiguous("cu_seqlens_q", cu_seqlens_q)
    check_tensor("seq_lens", seq_lens, _INT32, (batch,))
    check_dtype("block_table", block_table, _INT32)
    check_shape("block_table", block_table, (batch, "max_pages"))
    if block_table.shape[1] > 1 and block_table.stride(1) != 1:
        raise ArgumentValueError(
            f"block_table must have contiguous rows, and has strides {block_table.stride()}"
        )


def _has_vectors(x: Tensor) -> bool:
    """Returns whether the strides of bf16 `[tokens, heads, 128]` allow 16-byte loads."""
    return x.stride(2) == 1 and x.stride(0) % 8 == 0 and x.stride(1) % 8 == 0


def _in_vectors(x: Tensor, has_vectors: bool) -> Tensor:
    """Returns `x` if the kernels can read it as it is, and otherwise a contiguous copy."""
    if has_vectors and x.data_ptr() % 16 == 0:
        return x
    return x.clone(memory_format=torch.contiguous_format)
