import torch
import triton
import triton.language as tl

DEVICE = triton.runtime.driver.active.get_active_torch_device()
LIMITS = {}
LIMITS["floor"] = 0.0
FLOOR = tl.constexpr(LIMITS["floor"])


def configs():
    return [triton.Config({"BLOCK": 8 * torch.cuda.get_device_properties(DEVICE).warp_size})]


@triton.autotune(configs=configs(), key=["n"])
@triton.heuristics({"IS_EVEN": lambda args: args["n"] % args["BLOCK"] == 0})
@triton.jit
def convert(
    x, y, n, BLOCK: tl.constexpr, IS_EVEN: tl.constexpr, TO: tl.constexpr, ACTIVATION: tl.constexpr
):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    value = tl.load(x + at, None if IS_EVEN else at < n)
    if ACTIVATION == "relu":
        value = tl.maximum(value, FLOOR)
    tl.store(y + at, value.to(TO), at < n)


@triton.jit
def multiply(a, b, c):
    at = tl.arange(0, 128)[:, None] * 128 + tl.arange(0, 128)[None, :]
    tl.store(c + at, tl.dot(tl.load(a + at), tl.load(b + at)))


x = torch.randn(1000, device=DEVICE)
raise SystemExit("as a script, this would now run its benchmarks")
