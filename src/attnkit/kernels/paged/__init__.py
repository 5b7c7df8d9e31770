"""Triton kernels for a paged cache, for any GPU."""
