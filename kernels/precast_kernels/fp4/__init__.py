"""The FP4 formats, and the layouts of their values and scales."""
