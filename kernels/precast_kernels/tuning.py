"""The hook of `precast tune`: each operation's problems, default shapes and torch baseline."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from precast import Library, Tunable, TuningProblem
from precast_kernels._host.binaries import library
from precast_kernels._host.poison import poisoned
from precast_kernels._host.validation import check_choice
from precast_kernels.fp4_gemm import op as gemm_op
from precast_kernels.fp4_gemm import plan as gemm_plan
from precast_kernels.fp4_gemm import problem as gemm_problem
from precast_kernels.fp4_gemm import reference as gemm_reference
from precast_kernels.fp4_gemm import samples as gemm_samples
from precast_kernels.fp4_indexer import op as indexer_op
from precast_kernels.fp4_indexer import plan as indexer_plan
from precast_kernels.fp4_indexer import reference as indexer_reference
from precast_kernels.fp4_indexer import samples as indexer_samples
from precast_kernels.fp4_indexer.problem import HEAD_DIM, PAGE, PRECISIONS, IndexerShape
from precast_kernels.fp4_layers import launches as layer_launches
from precast_kernels.fp4_layers import plan as layer_plan
from precast_kernels.fp4_layers import samples as layer_samples
from precast_kernels.index_cache import op as cache_op
from precast_kernels.index_cache import plan as cache_plan
from precast_kernels.index_cache import reference as cache_reference
from precast_kernels.index_cache import samples as cache_samples
from precast_kernels.sol import op as sol_op
from precast_kernels.sol import plan as sol_plan
from precast_kernels.sol import reference as sol_reference
from precast_kernels.sol import samples as sol_samples
from precast_kernels.sparse_attn import op as attention_op
from precast_kernels.sparse_attn import plan as attention_plan
from precast_kernels.sparse_attn import reference as attention_reference
from precast_kernels.sparse_attn import samples as attention_samples
from precast_kernels.sparse_attn.problem import KV_DTYPES
from precast_kernels.sparse_index import op as csr_op
from precast_kernels.sparse_index import plan as csr_plan
from precast_kernels.sparse_index import reference as index_reference
from precast_kernels.sparse_index import samples as csr_samples
from precast_kernels.sparse_index.topk import sparse_topk_select

_GEMM_SHAPES = [
    {"m": m, "n": n, "k": k}
    for n, k in ((4096, 4096), (7168, 2048), (2112, 7168))
    for m in (1, 16, 64, 256, 2048)
]
_MOE_SHAPES = [
    {"tokens": tokens, "topk": 4, "experts": 32, "hidden": 2880, "intermediate": 2880}
    for tokens in (1, 16, 128, 2048)
]
_INDEXER_SHAPES = [
    {"batch": batch, "queries": queries, "keys": keys, "fp4_format": fp4_format}
    for batch, queries, keys in ((32, 1, 65536), (32, 4, 65536), (1, 8192, 8192))
    for fp4_format in ("mxfp4", "nvfp4")
]
_FP8_INDEXER_SHAPES = [
    {"batch": 1, "queries": 8192, "keys": keys, "precision": "fp8"} for keys in (8192, 65536)
]
# No prefill: its best plan follows the picks, and an entry would hold for picks of any kind.
_ATTENTION_SHAPES = [
    {"batch": batch, "queries": 1, "keys": 8192, "kv_dtype": name}
    for batch in (1, 4, 32)
    for name in KV_DTYPES.values()
]
_CSR_SHAPES = [
    {"heads": heads, "queries": queries, "keys": queries}
    for heads, queries in ((4, 8192), (4, 65536), (1, 393216))
]


def operations(_: Library, device: str) -> Iterator[Tunable]:
    """Yields each operation. A shape's keys are the keyword arguments of its function below."""
    problems: dict[str, tuple[Callable[..., TuningProblem], list[Any]]] = {
        "mxfp4_gemm": (_mxfp4_gemm, _GEMM_SHAPES),
        "mxfp4_gemm_prequant": (_mxfp4_gemm_prequant, _GEMM_SHAPES),
        "nvfp4_gemm": (_nvfp4_gemm, _GEMM_SHAPES),
        "fp4_linear": (_fp4_linear, _GEMM_SHAPES),
        "fp4_moe": (_fp4_moe, _MOE_SHAPES),
        "fp4_indexer_block_scores": (_indexer, _INDEXER_SHAPES + _FP8_INDEXER_SHAPES),
        "index_block_scores": (_index_cache, _INDEXER_SHAPES),
        "sparse_topk_select": (_topk, [{"heads": 4, "pages": 512, "queries": 8192}]),
        "build_k2q_csr": (_csr, _CSR_SHAPES),
        "sparse_attention": (_sparse_attention, _ATTENTION_SHAPES),
        "sol_attn": (_sol_attn, [{"tokens": 16384, "heads": 8}]),
    }
    for name, (problem, shapes) in problems.items():
        yield Tunable(name, functools.partial(problem, device), shapes)


def _mxfp4_gemm(device: str, m: int, n: int, k: int) -> TuningProblem:
    arguments = gemm_samples.fused_arguments(m, n, k, device)
    return _gemm(gemm_problem.fused_problem(*arguments), gemm_reference.mxfp4_gemm(*arguments))


def _mxfp4_gemm_prequant(device: str, m: int, n: int, k: int) -> TuningProblem:
    arguments = gemm_samples.prequant_arguments(m, n, k, device)
    exact = gemm_reference.mxfp4_gemm_prequant(*arguments)
    return _swappable_gemm(gemm_problem.prequant_problem(*arguments), exact)


def _nvfp4_gemm(
    device: str, m: int, n: int, k: int, batch: int = 1, dtype: str = "float16"
) -> TuningProblem:
    a, b, sfa, sfb = gemm_samples.nvfp4_arguments(m, n, k, batch, device)
    out = torch.empty(batch, m, n, dtype=getattr(torch, dtype), device=device).permute(1, 2, 0)
    exact = gemm_reference.nvfp4_gemm(a, b, sfa, sfb).permute(2, 0, 1)
    return _swappable_gemm(gemm_problem.nvfp4_problem(a, b, sfa, sfb, out), exact)


def _swappable_gemm(problem: gemm_problem.GemmProblem, exact: Tensor) -> TuningProblem:
    """Returns the problem as its operation would run it, with A and B swapped if N is small."""
    planned = gemm_plan.with_small_side_as_m(problem)
    return _gemm(planned, exact if planned is problem else exact.mT)


def _gemm(problem: gemm_problem.GemmProblem, exact: Tensor) -> TuningProblem:
    """Returns a GEMM to tune, beside a bf16 GEMM of the same shape."""
    m, n, k, batch = problem.spec.shape
    a, b = (_bf16(batch, rows, k, device=problem.out.device).squeeze(0) for rows in (m, n))
    default = gemm_plan.best_plan(library(), library().device(problem.out), problem.spec)
    return TuningProblem(
        shape=gemm_plan.tuning_shape(problem.spec),
        candidates=sorted(gemm_plan.candidates(problem), key=lambda plan: plan != default),
        launch=functools.partial(gemm_op.launch, problem),
        check=lambda plan: gemm_samples.check_plan(problem, plan, exact),
        baseline=lambda: a @ b.mT,
    )


def _fp4_linear(
    device: str, m: int, n: int, k: int, fp4_format: str = "mxfp4", dtype: str = "bfloat16"
) -> TuningProblem:
    """Returns a layer to tune, beside a 16-bit one of the same shape."""
    sample = layer_samples.linear_sample(m, n, k, device, fp4_format, getattr(torch, dtype))
    problem, exact = layer_samples.linear_problem(**sample.arguments), sample.exact()
    default = layer_plan.best_linear_plan(library(), library().device(problem.out), problem.spec)
    weight = sample.arguments["weight"].dequantize(problem.x.dtype)
    return TuningProblem(
        shape=layer_plan.tuning_shape(problem.spec),
        candidates=sorted(layer_plan.linear_candidates(problem), key=lambda plan: plan != default),
        launch=functools.partial(layer_launches.launch_linear, problem),
        check=lambda plan: layer_samples.check_linear_plan(problem, plan, exact),
        baseline=lambda: torch.nn.functional.linear(problem.x, weight, problem.weight.bias),
    )


def _fp4_moe(
    device: str,
    tokens: int,
    topk: int,
    experts: int,
    hidden: int,
    intermediate: int,
    fp4_format: str = "mxfp4",
    dtype: str = "bfloat16",
) -> TuningProblem:
    """Returns a layer to tune, beside two batched bf16 GEMMs whose experts have equal rows."""
    sizes = tokens, topk, experts, hidden, intermediate
    sample = layer_samples.moe_sample(*sizes, device, fp4_format, getattr(torch, dtype))
    problem, exact = layer_samples.moe_problem(**sample.arguments), sample.exact()
    default = layer_plan.best_moe_plan(library(), library().device(problem.out), problem.spec)
    busy = len(problem.topk_ids.unique())
    x = _bf16(busy, round(tokens * topk / busy), hidden, device=device)
    gate_up = _bf16(busy, 2 * intermediate, hidden, device=device)
    down = _bf16(busy, hidden, intermediate, device=device)
    return TuningProblem(
        shape=layer_plan.tuning_shape(problem.spec),
        candidates=sorted(layer_plan.moe_candidates(problem), key=lambda plan: plan != default),
        launch=functools.partial(layer_launches.launch_moe, problem),
        check=lambda plan: layer_samples.check_moe_plan(problem, plan, exact),
        baseline=lambda: (x @ gate_up.mT)[:, :, :intermediate] @ down.mT,
    )


def _indexer(
    device: str,
    batch: int,
    queries: int,
    keys: int,
    heads_q: int = 4,
    heads_k: int = 1,
    fp4_format: str = "mxfp4",
    causal: bool = True,
    precision: str = "default",
) -> TuningProblem:
    """Returns equal requests to tune."""
    call = indexer_samples.sample_call(
        [(queries, keys)] * batch,
        heads=(heads_q, heads_k),
        fp4_format=fp4_format,
        causal=causal,
        device=device,
    )
    check_choice("precision", precision, PRECISIONS)
    problem = indexer_samples.problem_of(call | {"precision": precision})
    shape = IndexerShape.of(problem)
    expected = indexer_reference.fp4_indexer_block_scores(**call)
    return TuningProblem(
        shape=shape.for_tuning(),
        candidates=indexer_plan.candidates(problem),
        launch=functools.partial(indexer_op.launch, problem),
        check=lambda plan: indexer_samples.check_plan(problem, plan, expected),
        baseline=_dense_scores(shape, device),
    )


def _index_cache(
    device: str,
    batch: int,
    queries: int,
    keys: int,
    heads_q: int = 4,
    heads_k: int = 1,
    fp4_format: str = "mxfp4",
    causal: bool = True,
    max_seqlen_k: int | None = None,
) -> TuningProblem:
    """Returns equal requests to tune, which may be shorter than a graph's `max_seqlen_k`."""
    call = cache_samples.sample_call(
        [(queries, keys)] * batch,
        heads=(heads_q, heads_k),
        fp4_format=fp4_format,
        causal=causal,
        max_seqlen_k=max_seqlen_k,
        device=device,
    )
    problem, expected = cache_samples.problem_of(call), cache_reference.index_block_scores(**call)
    shape = cache_plan.shape_of(problem)
    return TuningProblem(
        shape=shape.for_tuning(),
        candidates=cache_plan.candidates(problem),
        launch=functools.partial(cache_op.launch, problem),
        check=lambda plan: cache_samples.check_plan(problem, plan, expected),
        baseline=_dense_scores(shape._replace(max_seqlen_k=keys), device),
    )


def _dense_scores(shape: IndexerShape, device: str) -> Callable[[], Tensor]:
    """Returns an indexer's baseline: an unmasked bf16 GEMM, and each page's maximum."""
    rows, keys = shape.max_seqlen_q * shape.group_size, shape.max_pages * PAGE
    q, k = (_bf16(shape.batch, shape.heads_k, n, HEAD_DIM, device=device) for n in (rows, keys))
    return lambda: (q @ k.mT).unflatten(3, (-1, PAGE)).amax(4)


def _topk(device: str, heads: int, pages: int, queries: int, topk: int = 16) -> TuningProblem:
    """Returns a call to check and report. It has one config, and so nothing to tune."""
    scores = torch.randn(heads, pages, queries, device=device)
    expected = index_reference.sparse_topk_select(scores, topk)

    def launch(_: str) -> Tensor:
        return sparse_topk_select(scores, topk)

    return TuningProblem(
        shape={"heads": heads, "pages": pages, "queries": queries, "topk": topk},
        candidates=["default"],
        launch=launch,
        check=lambda plan: torch.testing.assert_close(_on_poison(launch, plan), expected),
        baseline=lambda: scores.permute(2, 0, 1).topk(min(topk, pages)).indices.sort(),
    )


def _csr(
    device: str,
    heads: int,
    queries: int,
    keys: int,
    topk: int = 16,
    kv_block_size: int = 128,
    return_schedule: bool = False,
) -> TuningProblem:
    """Returns one request to tune, beside only a stable sort of its indices."""
    call = csr_samples.sample_call(
        [(queries, keys)],
        heads=heads,
        topk=topk,
        block_size=kv_block_size,
        with_invalid=False,
        device=device,
    )
    problem = csr_samples.sample_problem(call, item_queries=1024 if return_schedule else 0)
    return TuningProblem(
        shape=csr_plan.CsrShape.of(problem)._asdict(),
        candidates=csr_plan.candidates(problem),
        launch=functools.partial(csr_op.launch, problem),
        check=functools.partial(csr_samples.check_plan, problem),
        baseline=lambda: problem.q2k_indices.flatten(1).sort(stable=True),
    )


def _sparse_attention(
    device: str,
    batch: int,
    queries: int,
    keys: int,
    heads_q: int = 64,
    heads_k: int = 4,
    topk: int = 16,
    kv_dtype: str = "bf16",
    picks: str = "mixed",
) -> TuningProblem:
    """Returns equal requests to tune, beside dense attention with no mask."""
    dtypes = {name: dtype for dtype, name in KV_DTYPES.items()}
    check_choice("kv_dtype", kv_dtype, tuple(dtypes))
    check_choice("picks", picks, tuple(attention_samples.PICKS))
    call = attention_samples.sample_call(
        [(queries, keys)] * batch,
        heads=(heads_q, heads_k),
        topk=topk,
        picks=picks,
        dtype=dtypes[kv_dtype],
        device=device,
    )
    problem = attention_samples.problem_of(call)
    expected = attention_reference.sparse_attention(**call)
    q = _bf16(batch, heads_q, queries, HEAD_DIM, device=device)
    k, v = _bf16(2, batch, heads_k, keys, HEAD_DIM, device=device)
    return TuningProblem(
        shape=attention_plan.AttentionShape.of(problem)._asdict(),
        candidates=attention_plan.candidates(problem),
        launch=functools.partial(attention_op.launch, problem),
        check=lambda plan: attention_samples.check_plan(problem, plan, expected),
        baseline=lambda: scaled_dot_product_attention(q, k, v, enable_gqa=True),
    )


def _sol_attn(device: str, tokens: int, heads: int) -> TuningProblem:
    """Returns a call to check and report beside dense attention. Alignment chooses its binary."""
    q, k, v = sol_samples.gaussian(tokens, (heads, heads), device)
    problem = sol_plan.SolProblem(q, k, v)
    in_full = problem._replace(return_lse=True, return_routes=True)
    default = sol_plan.candidates(problem)[0]
    dense_q, dense_k, dense_v = (x.transpose(1, 2) for x in (q, k, v))
    return TuningProblem(
        shape={"tokens": tokens, "heads": heads},
        candidates=[default.config],
        launch=lambda _: sol_op.launch(problem, default),
        check=lambda _: sol_reference.assert_agrees(sol_op.launch(in_full, default), q, k, v),
        baseline=lambda: scaled_dot_product_attention(dense_q, dense_k, dense_v),
    )


def _bf16(*shape: int, device: torch.device | str) -> Tensor:
    return torch.randn(shape, dtype=torch.bfloat16, device=device)


def _on_poison(launch: Callable[[Any], Tensor], plan: Any) -> Tensor:
    """Launches into memory that can't hold the right answer of an earlier candidate."""
    with poisoned():
        return launch(plan)
