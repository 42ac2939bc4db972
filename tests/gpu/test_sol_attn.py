import math

import pytest
import torch

from precast_kernels import sol_attn
from precast_kernels.sol import reference
from precast_kernels.sol.op import launch
from precast_kernels.sol.plan import SolProblem, candidates
from precast_kernels.sol.samples import gaussian, video
from tests.support.poison import poisoned
from tests.support.suites.sol_attn import (
    ALL,
    TestAgreement,
    TestCalls,
    TestEveryBinary,
    TestPaddedBatch,
    check,
    padded_batch,
)

__all__ = ["TestAgreement", "TestCalls", "TestEveryBinary", "TestPaddedBatch"]


def check_on_few_sms(q, k, v, *, sms, **options):
    """The result must agree with the reference, and have the same bits as on all the SMs."""
    problem = SolProblem(q, k, v, **ALL, **options)
    plan = candidates(problem)[0]
    with poisoned():
        results = launch(problem, plan._replace(sms=sms))
    reference.assert_agrees(results, q, k, v, **options)
    torch.testing.assert_close(results, launch(problem, plan), rtol=0, atol=0)


@pytest.mark.parametrize("tau", [0.0, 1.5])
def test_several_rounds_of_summaries(device, tau):
    q, k, v = gaussian(70_001, (2, 1), device)
    check(q[:, 32_640:33_100], k, v, q_offset=32_640, tau=tau, sink_tokens=100)


@pytest.mark.parametrize("sms", [1, 3])
@pytest.mark.parametrize(
    ("queries", "keys"),
    [(1, 1), (64, 4096), (200, 200), (270, 9000), (250, 32_768), (449, 41_001)],
)
def test_a_cta_takes_one_work_tile_after_another(device, sms, queries, keys):
    """Some tiles leave consumers idle, and some end in a round of fewer groups than the others."""
    q, k, v = gaussian(keys, (4, 2), device, batch=2)
    check_on_few_sms(q[:, :queries], k, v, sms=sms, q_offset=0)


@pytest.mark.parametrize("sms", [1, 3])
def test_a_cta_takes_tiles_of_samples_with_different_lengths(device, sms):
    """Some tiles are all padding, and in others only the last one or two query blocks are."""
    lengths = [700, 0, 63, 64, 65, 192, 193, 1, 4097, 4300]
    (q, k, v), kv_lens = padded_batch(lengths, 4300, device, heads=(2, 1))
    check_on_few_sms(q, k, v, sms=sms, kv_lens=kv_lens)


def test_samples_that_end_in_different_rounds_of_summaries(device):
    (q, k, v), kv_lens = padded_batch([70_001, 32_769, 32_768, 100], 70_100, device)
    check(q[:, 32_640:33_100], k, v, q_offset=32_640, kv_lens=kv_lens, sink_tokens=100)


def test_a_short_sample_has_no_routes_in_hundreds_of_groups(device):
    (q, k, v), kv_lens = padded_batch([100], 600_000, device)
    check(q[:, :200], k, v, q_offset=0, kv_lens=kv_lens)


@pytest.mark.parametrize("key", [64, 200, 383])
def test_one_key_that_scores_far_above_its_blocks_mean(device, key):
    """The maxima that the summaries left would make its probability infinite, for a few rows."""
    q, k, v = gaussian(384, (1, 1), device)
    k[:, key] = 16 * q[:, 150]
    check(q, k, v, tau=-math.inf)


def test_smooth_inputs_agree(device):
    check(*video((5, 32, 48), 2, device))


def test_every_run_gives_the_same_bits(device):
    tensors = gaussian(9000, (16, 4), device)
    first = sol_attn(*tensors, **ALL)
    for _ in range(5):
        torch.testing.assert_close(sol_attn(*tensors, **ALL), first, rtol=0, atol=0)


def test_scratch_is_under_a_twentieth_of_the_inputs(device):
    tensors = torch.stack(gaussian(4096, (8, 8), device), 2).unbind(2)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    out = sol_attn(*tensors, thresh_type="exact")
    assert torch.cuda.max_memory_allocated() - before - out.nbytes < 0.05 * 3 * out.nbytes


def test_huge_tensors_past_2_to_the_31(device):
    x = torch.empty(2, 4200, 2048, 128, dtype=torch.bfloat16, device=device).normal_()
    results = [result[1:, :, -1:] for result in sol_attn(x, x, x, **ALL)]
    reference.assert_agrees(results, *[x[1:, :, -1:]] * 3)
