"""The code that computes. Modules at this level hold what the portable and Hopper kernels share."""
