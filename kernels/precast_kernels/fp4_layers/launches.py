"""The launches of a linear layer and of an expert layer, by any of their plans."""

import torch
from torch import Tensor

from precast_kernels._host.arithmetic import cdiv
from precast_kernels._host.binaries import library
from precast_kernels._host.devices import gpu_of
from precast_kernels.fp4_gemm.plan import Plan
from precast_kernels.fp4_layers.layouts import LAYOUTS
from precast_kernels.fp4_layers.plan import (
    DequantizePlan,
    LinearPlan,
    MoePlan,
    best_linear_plan,
    best_moe_plan,
    most_tiles,
)
from precast_kernels.fp4_layers.problem import (
    ACTIVATIONS,
    LinearProblem,
    LinearSpec,
    MoeProblem,
    MoeSpec,
    Operand,
)


def launch_linear(problem: LinearProblem, plan: LinearPlan | None = None) -> Tensor:
    """Runs `problem` by one of its candidates, or else by the best, and returns its `out`."""
    spec, x, weight, out = problem
    lib, device, (m, n, k, _) = library(), gpu_of(out, "x"), spec.shape
    if m == 0 or n == 0:
        return out
    plan = plan or best_linear_plan(lib, device, spec)
    if isinstance(plan, DequantizePlan):
        codes, scales, row_scales, bias = weight
        scratch = x.new_empty(n, k)
        dequantize = lib.kernel("fp4_linear_dequantize")
        dequantize(codes=codes, scales=scales, row_scales=row_scales, out=scratch)
        if bias is None:
            return torch.mm(x, scratch.T, out=out)
        return torch.addmm(bias, x, scratch.T, out=out)
    partials = None
    if plan.needs_reduce_launch:
        partials = out.new_empty(plan.split_k, m * n, dtype=torch.float32)
    _gemm(spec, plan, x, weight, out, m_tiles=cdiv(m, plan.config.tile_m), partials=partials)
    if partials is not None:
        reduce = lib.kernel("fp4_split_k_reduce", dtype=spec.dtype)
        reduce(partials=partials, out=out, alpha_tensor=None, alpha=1.0)
    return out


def launch_moe(problem: MoeProblem, plan: MoePlan | None = None) -> Tensor:
    """Runs `problem` by one of its candidates, or else by the best, and returns its `out`."""
    spec, x, gate_up, down, topk_ids, topk_weights, out = problem
    lib, device = library(), gpu_of(out, "x")
    tokens, topk, experts, hidden, intermediate = spec.shape
    pairs = tokens * topk
    if pairs == 0:
        return out.zero_()
    plan = plan or best_moe_plan(lib, device, spec)
    tile_m = plan.gate_up.config.tile_m
    m_tiles = most_tiles(spec.shape, tile_m)
    # One row for each pair of a token and an expert, sorted by expert: first of x, then of results.
    rows, activated = x.new_empty(pairs, hidden), x.new_empty(pairs, intermediate)
    positions = x.new_empty(pairs, dtype=torch.int32)
    tiles = positions.new_empty(m_tiles, 4)
    ids_i32, ids_i64 = _by_dtype(topk_ids, torch.int32)
    lib.kernel("fp4_moe_route")(
        x=x.view(torch.int16),
        ids_i32=ids_i32,
        ids_i64=ids_i64,
        sorted=rows.view(torch.int16),
        positions=positions,
        tiles=tiles,
        experts=experts,
        topk=topk,
        tile_m=tile_m,
    )
    if spec.activation == "swiglu":
        gate_up = gate_up._replace(codes=LAYOUTS[spec.layout].view_for_swiglu(gate_up.codes))
    activation = ACTIVATIONS[spec.activation]
    _gemm(spec, plan.gate_up, rows, gate_up, activated, m_tiles, tiles, activation=activation)
    _gemm(spec, plan.down, activated, down, rows, m_tiles, tiles)
    weights, weights_f32 = _by_dtype(topk_weights, spec.dtype)
    combine = lib.kernel("fp4_moe_combine", dtype=spec.dtype)
    combine(
        rows=rows, positions=positions, weights=weights, weights_f32=weights_f32, out=out, topk=topk
    )
    return out


def _gemm(
    spec: LinearSpec | MoeSpec,
    plan: Plan,
    x: Tensor,
    weight: Operand,
    out: Tensor,
    m_tiles: int,
    tiles: Tensor | None = None,
    *,
    activation: int = 0,
    partials: Tensor | None = None,
) -> None:
    bias, bias_f32 = _by_dtype(weight.bias, spec.dtype)
    gemm = library().kernel(
        "fp4_linear", config=plan.config.name, fp4_format=spec.fp4_format, dtype=spec.dtype
    )
    gemm(
        x=x,
        codes=weight.codes,
        scales=weight.scales,
        row_scales=weight.row_scales,
        bias=bias,
        bias_f32=bias_f32,
        tiles=tiles,
        out=out,
        partials=partials,
        m_tiles=m_tiles,
        activation=activation,
        split_k=plan.split_k,
        sms=gpu_of(out, "x").sm_count,
    )


def _by_dtype(tensor: Tensor | None, dtype: torch.dtype) -> tuple[Tensor | None, Tensor | None]:
    """Returns two kernel arguments. The tensor is the first if it has `dtype`, or the second."""
    return (tensor, None) if tensor is None or tensor.dtype == dtype else (None, tensor)
