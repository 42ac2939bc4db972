"""Its kernels import each other by relative names."""
