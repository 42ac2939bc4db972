"""Random Q, K and V for tests and benchmarks, and Sol-Attn's selftest."""

import functools

import torch
from torch import Tensor
from torch.nn.functional import interpolate

from precast_kernels._host.cases import Cases
from precast_kernels.sol import reference
from precast_kernels.sol.op import launch
from precast_kernels.sol.plan import SolPlan, SolProblem, candidates


def gaussian(
    tokens: int, heads: tuple[int, int], device: torch.device | str, batch: int = 1
) -> list[Tensor]:
    """Returns normal Q, K and V. `heads` are those of Q, and those of K and V."""
    generator = torch.Generator(device).manual_seed(tokens)
    return [
        torch.randn(batch, tokens, count, 128, generator=generator, device=device).bfloat16()
        for count in (heads[0], heads[1], heads[1])
    ]


def video(size: tuple[int, int, int], heads: int, device: torch.device | str) -> list[Tensor]:
    """Returns Q, K and V that are smooth over (frames, height, width), with some noise.

    Queries resemble the keys near them. Tokens go by patches of 8 × 8 pixels, so that a
    block is a patch.
    """
    generator = torch.Generator(device).manual_seed(0)
    frames, height, width = size

    def field() -> Tensor:
        shape = (1, heads * 128, frames // 4 + 1, height // 16 + 1, width // 16 + 1)
        coarse = torch.randn(shape, generator=generator, device=device)
        smooth = interpolate(coarse, size, mode="trilinear", align_corners=True)
        patches = smooth.view(heads, 128, frames, height // 8, 8, width // 8, 8)
        return patches.permute(2, 3, 5, 4, 6, 0, 1).reshape(1, -1, heads, 128) / smooth.std()

    def with_noise(smooth: Tensor) -> Tensor:
        noise = torch.randn(smooth.shape, generator=generator, device=device)
        return (0.8 * smooth + 0.3 * noise).bfloat16()

    shared = field()
    return [with_noise(shared), with_noise(shared), with_noise(field())]


def selftest_cases(device: str) -> Cases:
    """Yields a case for each plan and type of threshold, which between them run every binary."""
    q, k, v = gaussian(450, (2, 1), device)
    for thresh_type in ("diag", "exact"):
        problem = SolProblem(q, k, v, thresh_type=thresh_type, return_lse=True, return_routes=True)
        for plan in candidates(problem):
            name = f"sol_attn, {thresh_type}, aligned to {plan.alignment} bytes, {plan.config}"
            yield name, functools.partial(_check_plan, problem, plan)
        padded = problem._replace(kv_lens=torch.tensor([390], dtype=torch.int32, device=device))
        for plan in candidates(padded):
            name = f"sol_attn, {thresh_type}, with kv_lens, {plan.config}"
            yield name, functools.partial(_check_plan, padded, plan)


def _check_plan(problem: SolProblem, plan: SolPlan) -> None:
    # On so few SMs, a persistent CTA takes several work tiles.
    results = launch(problem, plan._replace(sms=2))
    q, k, v = problem.q, problem.k, problem.v
    try:
        reference.assert_agrees(
            results, q, k, v, thresh_type=problem.thresh_type, kv_lens=problem.kv_lens
        )
    finally:
        results[0].fill_(torch.nan)  # the next case may get this memory, with its right answer
