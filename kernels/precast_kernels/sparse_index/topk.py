"""`sparse_topk_select`: checks its input, allocates, and launches its one kernel."""

import torch
from torch import Tensor

import precast
from precast import ArgumentValueError
from precast_kernels._host.binaries import library
from precast_kernels._host.layout_cache import once_per_layout
from precast_kernels._host.replay import replayed
from precast_kernels._host.validation import (
    check_choice,
    check_dtype,
    check_one_device,
    check_shape,
    check_writable,
    integer,
)

MAX_TOPK = 64

_INT32 = (torch.int32,)


@replayed
def sparse_topk_select(
    max_score: Tensor,
    topk: int,
    num_valid_pages: int | Tensor | None = None,
    output: Tensor | None = None,
    force_begin_blocks: int = 0,
    force_end_blocks: int = 0,
    max_score_layout: str = "HKT",
    block_table: Tensor | None = None,
) -> Tensor:
    """Returns each query's `topk` best valid pages, for each head.

    Ties go to the lower page, and NaN counts as -inf. The host never waits for the GPU.

    Args:
        max_score: The indexer's float32 scores, `[H, pages, Tq]`, with any strides.
        topk: How many pages to select, from 1 to 64.
        num_valid_pages: Only the pages below it are valid. It is an integer from 1 to `pages`, or
            for a causal mask an int32 or int64 tensor `[Tq]`. By default every page is valid.
        output: Where to write the result. It may have any strides.
        force_begin_blocks: So many first valid pages are always selected.
        force_end_blocks: So many last valid pages are too. The two sum to at most `topk`.
        max_score_layout: `"HKT"`, or `"THK"` for scores of shape `[Tq, H, pages]`.
        block_table: int32 `[Tq, H, pages]`. Each page is replaced by its entry, after sorting.

    Returns:
        int32 `[Tq, H, topk]`: the pages in ascending order, and then -1 if too few are valid.

    Raises:
        ArgumentTypeError: An argument has the wrong type or dtype.
        ArgumentValueError: An argument has the wrong shape, device or value.
        NoArtifact: No installed binaries serve the GPU.
    """
    check_choice("max_score_layout", max_score_layout, ("HKT", "THK"))
    check_dtype("max_score", max_score, (torch.float32,))
    by_head = max_score_layout == "HKT"
    check_shape("max_score", max_score, ("H", "pages", "Tq") if by_head else ("Tq", "H", "pages"))
    scores = max_score.permute(2, 0, 1) if by_head else max_score
    queries, heads, pages = scores.shape
    topk = integer("topk", topk, 1, MAX_TOPK)
    if output is None:
        output = scores.new_empty(queries, heads, topk, dtype=torch.int32)
    else:
        check_dtype("output", output, _INT32)
        check_shape("output", output, (queries, heads, topk))
    valid_pages = None
    if isinstance(num_valid_pages, Tensor):
        valid_pages = num_valid_pages
    elif num_valid_pages is not None:  # the same for every query, so the tensors are cut short
        count = integer("num_valid_pages", num_valid_pages, 1, pages)
        if block_table is not None:
            _check_block_table(block_table, scores)
            block_table = block_table[..., :count]
        scores = scores[..., :count]
    _select(scores, output, valid_pages, block_table, force_begin_blocks, force_end_blocks)
    return output


def _check_block_table(block_table: Tensor, scores: Tensor) -> None:
    check_dtype("block_table", block_table, _INT32)
    check_shape("block_table", block_table, scores.shape)


@once_per_layout
def _check_layouts(
    scores: Tensor, output: Tensor, valid_pages: Tensor | None, block_table: Tensor | None
) -> int:
    """Returns `topk`."""
    queries, heads, _ = scores.shape
    check_shape("output", output, (queries, heads, "topk"))
    check_writable("output", output)
    if valid_pages is not None:
        check_dtype("num_valid_pages", valid_pages, (torch.int32, torch.int64))
        check_shape("num_valid_pages", valid_pages, (queries,))
    if block_table is not None:
        _check_block_table(block_table, scores)
    check_one_device(
        max_score=scores, output=output, num_valid_pages=valid_pages, block_table=block_table
    )
    return integer("topk", output.shape[2], 1, MAX_TOPK)


@precast.operator("precast::sparse_topk_select", mutates=("output",))
def _select(
    max_score: Tensor,
    output: Tensor,
    num_valid_pages: Tensor | None,
    block_table: Tensor | None,
    force_begin_blocks: int,
    force_end_blocks: int,
) -> None:
    """Fills `output` from `max_score`, which is `[Tq, H, pages]` with any strides."""
    topk = _check_layouts(max_score, output, num_valid_pages, block_table)
    begin = integer("force_begin_blocks", force_begin_blocks)
    end = integer("force_end_blocks", force_end_blocks)
    if begin + end > topk:
        raise ArgumentValueError(
            f"force_begin_blocks and force_end_blocks sum to {begin + end}, past topk, {topk}"
        )
    valid_pages = None if num_valid_pages is None else num_valid_pages.contiguous()
    is_int64 = valid_pages is not None and valid_pages.dtype == torch.int64
    lib = library()
    if not max_score.is_cuda:
        lib.device(max_score, "max_score")  # refuses it by the caller's name for it
    lib.kernel("sparse_topk")(
        scores=max_score,
        topk_indices=output,
        valid_pages_i32=None if is_int64 else valid_pages,
        valid_pages_i64=valid_pages if is_int64 else None,
        block_table=block_table,
        force_begin=begin,
        force_end=end,
    )
