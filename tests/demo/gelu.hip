#include <hip/hip_fp16.h>
#include <hip/hip_runtime.h>

extern "C" __global__ void gelu(const half2* x, half2* y, int pairs) {
  for (int i = blockIdx.x * blockDim.x + threadIdx.x; i < pairs; i += gridDim.x * blockDim.x) {
    const float2 v = __half22float2(x[i]);
    const half2 gate = __floats2half2_rn(1 + erff(v.x * rsqrtf(2)), 1 + erff(v.y * rsqrtf(2)));
    y[i] = __hmul2(x[i], gate) * __float2half2_rn(0.5f);
  }
}
