"""From a process with torch's CUDA up to a first result: our indexer, and a Triton JIT kernel.

Our time includes our imports. Triton's doesn't include its own, and its kernel is a trivial one.
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time

import torch

RUNS = 3


def ours() -> float:
    def on_gpu(*shape: int, value: int) -> torch.Tensor:
        return torch.full(shape, value, dtype=torch.uint8, device="cuda")

    q, k = on_gpu(128, 4, 64, value=0x22), on_gpu(1, 1, 128, 64, value=0x22)
    scales = on_gpu(4, 1, 1, 32, 4, 4, value=127), on_gpu(1, 1, 1, 32, 4, 4, value=127)
    tokens, pages = (torch.tensor([0, n], dtype=torch.int32, device="cuda") for n in (128, 1))
    options = {"max_seqlen_q": 128, "max_seqlen_k": 128, "kv_indices": pages[:1]}
    torch.cuda.synchronize()
    start = time.perf_counter()
    from precast_kernels import fp4_indexer_block_scores

    scores = fp4_indexer_block_scores(
        q, k, *scales, tokens, tokens, pages, **options, fp4_format="mxfp4"
    )
    torch.cuda.synchronize()
    seconds = time.perf_counter() - start
    assert (scores == 128).all()
    return seconds


def jit() -> float:
    from axpy.kernel import axpy

    x = torch.ones(1024, device="cuda")
    torch.cuda.synchronize()
    start = time.perf_counter()
    axpy[(1,)](x, x, 2.0, 1024, BLOCK=1024)
    torch.cuda.synchronize()
    return time.perf_counter() - start


def in_a_new_process(which: str) -> float:
    with tempfile.TemporaryDirectory() as cache:
        environment = {**os.environ, "TRITON_CACHE_DIR": cache}
        return float(subprocess.check_output([sys.executable, __file__, which], env=environment))


if __name__ == "__main__":
    if sys.argv[1:]:
        print({"ours": ours, "jit": jit}[sys.argv[1]]())
    else:
        first, second = (
            statistics.median(in_a_new_process(which) for _ in range(RUNS))
            for which in ("ours", "jit")
        )
        print(f"{torch.cuda.get_device_name()}: ours {first * 1e3:.0f} ms, ", end="")
        print(f"Triton's JIT {second * 1e3:.0f} ms, {second / first:.1f} × sooner")
