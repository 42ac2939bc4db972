"""Host time of each operation outside a CUDA graph, beside `torch.matmul`'s.

The inputs are small, so that the GPU keeps up and only the host is timed. A shared host's speed
can change from one moment to the next, so a ratio is taken within each short round.
"""

import operator
import statistics
from collections.abc import Callable

import torch
from timing import card, host_times_us

import precast_kernels as pk
from precast_kernels.fp4_layers.samples import moe_sample
from precast_kernels.index_cache.samples import sample_call as cache_call
from precast_kernels.sparse_attn.samples import sample_call as attention_call


def lengths(*ends: int) -> torch.Tensor:
    return torch.tensor([0, *ends], dtype=torch.int32, device="cuda")


def operations() -> dict[str, Callable[[], object]]:
    a, b = torch.randn(16, 512, device="cuda").bfloat16(), torch.randn(256, 512).cuda().bfloat16()
    a_mx, b_mx = pk.quantize_mxfp4(a), pk.quantize_mxfp4(b)
    shuffled = pk.shuffle_mxfp4_weight(b_mx[0]), pk.shuffle_mxfp4_scales(b_mx[1])
    (a_nv, a_scales), (b_nv, b_scales) = pk.quantize_nvfp4(a), pk.quantize_nvfp4(b)
    nvfp4 = [tensor[..., None] for tensor in (a_nv, b_nv, a_scales, b_scales)]
    q, q_scale = pk.quantize_mxfp4(torch.randn(4, 4, 128, device="cuda"))
    k, k_scale = pk.quantize_mxfp4(torch.randn(8, 1, 128, 128, device="cuda"))
    q_blocked, k_blocked = pk.fp4_indexer_reorder_scales_for_mma_cute(
        q_scale, k_scale, fp4_format="mxfp4"
    )
    cu_seqlens_q, cu_seqlens_k, cu_pages = lengths(4), lengths(1024), lengths(8)
    page_table = torch.arange(8, dtype=torch.int32, device="cuda")
    scores = torch.randn(1, 8, 4, device="cuda")
    topk = torch.arange(4, dtype=torch.int32, device="cuda").repeat(1, 4, 1)
    video = torch.randn(1, 256, 2, 128, device="cuda").bfloat16()
    b_transposed, weight = b.T, pk.pack_fp4_weight(*b_mx, fp4_format="mxfp4")
    experts = moe_sample(
        tokens=4, topk=2, experts=4, hidden=256, intermediate=128, device="cuda"
    ).arguments
    scoring, attending = (
        cache_call([(1, 1024)], device="cuda"),
        attention_call([(1, 1024)], device="cuda"),
    )
    return {
        "torch.matmul": lambda: torch.matmul(a, b_transposed),
        "quantize_mxfp4": lambda: pk.quantize_mxfp4(a),
        "dequantize_fp4": lambda: pk.dequantize_fp4(*a_mx, fp4_format="mxfp4"),
        "to_blocked": lambda: pk.to_blocked(b_scales),
        "mxfp4_gemm": lambda: pk.mxfp4_gemm(a, *shuffled),
        "mxfp4_gemm_prequant": lambda: pk.mxfp4_gemm_prequant(*a_mx, *b_mx),
        "nvfp4_gemm": lambda: pk.nvfp4_gemm(*nvfp4),
        "fp4_linear": lambda: pk.fp4_linear(a, weight),
        "fp4_moe": lambda: pk.fp4_moe(**experts),
        "fp4_indexer_block_scores": lambda: pk.fp4_indexer_block_scores(
            q,
            k,
            q_blocked,
            k_blocked,
            cu_seqlens_q,
            cu_seqlens_k,
            cu_pages,
            max_seqlen_q=4,
            max_seqlen_k=1024,
            kv_indices=page_table,
            fp4_format="mxfp4",
        ),
        "index_block_scores": lambda: pk.index_block_scores(**scoring),
        "sparse_topk_select": lambda: pk.sparse_topk_select(scores, 4),
        "build_k2q_csr": lambda: pk.build_k2q_csr(
            topk, cu_seqlens_q, cu_seqlens_k, 128, total_k=1024, max_seqlen_k=1024, total_rows=8
        ),
        "sparse_attention": lambda: pk.sparse_attention(**attending),
        "sol_attn": lambda: pk.sol_attn(video, video, video),
    }


def main() -> None:
    times = host_times_us(operations(), calls=50, rounds=201)
    print(f"{card()}\noperation | µs | × torch.matmul")
    for name, rounds in times.items():
        ratio = statistics.median(map(operator.truediv, rounds, times["torch.matmul"]))
        print(f"{name} | {statistics.median(rounds):.1f} | {ratio:.2f}")


if __name__ == "__main__":
    main()
