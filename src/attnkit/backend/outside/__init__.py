"""Other libraries' kernels behind our contract. Each is imported when a call first needs it."""
