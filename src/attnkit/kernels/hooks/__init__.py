"""A variant's hooks as Triton functions, and the small kernels that serve them."""
