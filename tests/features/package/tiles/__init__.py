"""Kernels on square tiles."""
