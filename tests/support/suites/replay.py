"""A call that replays an earlier one gives what it would have given by itself."""

import pytest
import torch
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves, tree_map_only

import precast_kernels as pk
from precast_kernels._host import replay
from precast_kernels.fp4_gemm import samples as gemm
from precast_kernels.fp4_layers.samples import linear_sample
from precast_kernels.sol.samples import gaussian
from tests.support.poison import poisoned
from tests.support.suites.operators import OPERATIONS

# MiniMax's entry point fills a tensor with torch, and so has no recording.
REPLAYED = {name: operation for name, operation in OPERATIONS.items() if name != "minimax"}


def assert_same_bits(found, expected):
    assert_close(found, expected, rtol=0, atol=0, equal_nan=True, check_stride=True)


def elsewhere(arguments):
    """Returns copies of the tensors, and spoils the originals, which nothing may read any more."""

    def move(x):
        copy = x.new_empty_strided(x.shape, x.stride()).copy_(x)
        x.copy_(torch.zeros_like(x))
        return copy

    return tree_map_only(torch.Tensor, move, arguments)


class TestReplay:
    @pytest.fixture(autouse=True)
    def replays(self, monkeypatch):
        """Lists each call that is replayed, as the second of any two alike calls now is."""
        seen, real = [], replay._replay
        monkeypatch.setattr(replay, "CALLS_BEFORE_RECORDING", 1)
        monkeypatch.setattr(replay, "_replay", lambda *args: seen.append(args[0]) or real(*args))
        replay.library.cache_clear()  # calls with another library are not alike
        return seen

    @pytest.mark.parametrize(("function", "arguments"), REPLAYED.values(), ids=REPLAYED)
    def test_every_operation_follows_its_new_tensors(
        self, any_device, replays, function, arguments
    ):
        args = arguments(3, any_device)
        with poisoned():
            expected = tree_leaves(function(*args))
            function(*args)
            replays.clear()
            found = tree_leaves(function(*elsewhere(args)))
        assert replays
        assert_same_bits(found, expected)

    def test_one_tensor_in_three_places_may_later_be_three(self, any_device, replays):
        q, k, v = gaussian(70, (1, 1), any_device)
        expected = pk.sol_attn(q, k, v)
        pk.sol_attn(q, q, q)
        assert_same_bits(pk.sol_attn(q, k, v), expected)
        assert len(replays) == 2

    def test_an_out_is_written_and_returned(self, any_device, replays):
        args = gemm.nvfp4_arguments(3, 32, 64, 2, any_device)
        expected = pk.nvfp4_gemm(*args)
        for _ in range(3):
            out = torch.full_like(expected, torch.nan)
            assert pk.nvfp4_gemm(*args, out=out) is out
            assert_same_bits(out, expected)
        assert len(replays) == 2

    def test_a_schedule_keeps_its_class_and_its_numbers(self, any_device, replays):
        args = OPERATIONS["reverse index"][1](3, any_device)
        first, second = (
            pk.build_k2q_csr(*args, 16, total_k=512, return_schedule=True)[2] for _ in range(2)
        )
        assert replays and type(second) is type(first) and second[:3] == first[:3]

    def test_every_check_still_refuses(self, any_device, replays):
        a, *weight = gemm.fused_arguments(3, 32, 64, any_device)
        scores = torch.randn(1, 9, 2, device=any_device)
        for _ in range(2):
            pk.mxfp4_gemm(a, *weight)
            pk.sparse_topk_select(scores, 4)
        assert len(replays) == 2
        misaligned = a.new_empty(a.numel() + 1)[1:].view(a.shape)
        for wrong, words in [
            (misaligned, "multiple of 16 bytes"),
            (a.T.contiguous().T, "contiguous"),
            (a.half(), "dtype"),
            (a[:, :32], "shape"),
        ] * 2:
            with pytest.raises((TypeError, ValueError), match=words):
                pk.mxfp4_gemm(wrong, *weight)
        with pytest.raises(TypeError, match="topk must be an integer"):
            pk.sparse_topk_select(scores, 4.0)

    def test_a_number_counts_by_its_value_and_a_tensor_is_read_anew(self, any_device, replays):
        args = gemm.nvfp4_arguments(3, 32, 64, 1, any_device)
        expected = {alpha: pk.nvfp4_gemm(*args, alpha=alpha) for alpha in (1.0, 0.5, 0.25)}
        for alpha, result in expected.items():
            for form in (alpha, torch.tensor(alpha), torch.tensor(alpha, device=any_device)):
                assert_same_bits(pk.nvfp4_gemm(*args, alpha=form), result)
        assert replays

    def test_a_call_that_copies_with_torch_is_never_replayed(self, any_device, replays):
        x, weight, _ = linear_sample(3, 24, 96, any_device).arguments.values()
        for _ in range(3):
            x = torch.randn_like(x)
            strided = x.T.contiguous().T
            assert_same_bits(pk.fp4_linear(strided, weight), pk.fp4_linear(x, weight))
        assert len(replays) == 2  # those of the contiguous x

    def test_a_linear_layer_may_later_overwrite_its_input(self, any_device, replays):
        x, weight, _ = linear_sample(3, 288, 288, any_device).arguments.values()
        for _ in range(2):
            expected = pk.fp4_linear(x, weight, out=torch.empty_like(x))
        assert_same_bits(pk.fp4_linear(x, weight, out=x), expected)
        assert len(replays) == 1

    def test_a_gradient_is_still_refused(self, any_device, replays):
        a, *weight = gemm.fused_arguments(3, 32, 64, any_device)
        for _ in range(2):
            pk.mxfp4_gemm(a, *weight)
        with pytest.raises(Exception, match="has no gradient"):
            pk.mxfp4_gemm(a.requires_grad_(), *weight).sum().backward()
        assert len(replays) == 1

    def test_a_parameter_is_replayed_only_while_gradients_are_off(self, any_device, replays):
        a, *weight = gemm.fused_arguments(3, 32, 64, any_device)
        a = torch.nn.Parameter(a)
        for is_enabled in (False, False, True, True, True):
            with torch.set_grad_enabled(is_enabled):
                assert pk.mxfp4_gemm(a, *weight).requires_grad == is_enabled
        assert len(replays) == 1

    def test_three_tensors_may_later_be_one_in_three_places(self, any_device, replays):
        q, k, v = gaussian(70, (1, 1), any_device)
        expected = pk.sol_attn(q, q.clone(), q.clone())
        pk.sol_attn(q, k, v)
        assert_same_bits(pk.sol_attn(q, q, q), expected)
        assert len(replays) == 2

    def test_inference_mode_replays_too(self, any_device, replays):
        with torch.inference_mode():
            args = gemm.nvfp4_arguments(3, 32, 64, 2, any_device)
            assert_same_bits(pk.nvfp4_gemm(*args), pk.nvfp4_gemm(*args))
        assert replays
