"""Triton kernels for any NVIDIA or AMD GPU, and for Triton's interpreter."""
