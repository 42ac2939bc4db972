"""Sparse attention for Hopper, in the CuTe DSL: by query and by key on wgmma, and decode."""
