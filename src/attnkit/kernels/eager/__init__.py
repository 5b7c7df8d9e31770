"""Attention in torch operations, for the CPU and any other device."""
