"""8-bit copies of q, k and v, which both attention kernels read."""
