#pragma once

__device__ inline float wave_max(float value) {
  for (int step = warpSize / 2; step > 0; step /= 2)
    value = fmaxf(value, __shfl_xor_sync(0xffffffff, value, step));
  return value;
}
