"""The Hopper GEMM of FP4 weights with 16-bit activations, dense or grouped by expert."""
