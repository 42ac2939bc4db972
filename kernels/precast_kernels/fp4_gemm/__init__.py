"""The MXFP4 and NVFP4 matrix products."""
