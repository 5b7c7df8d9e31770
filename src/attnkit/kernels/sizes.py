"""Rounding on the host. Triton's own helpers cost microseconds a call, which every new length would pay."""


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def power_of_two(n: int) -> int:
    """The smallest that is at least n."""
    return 1 << (n - 1).bit_length()
