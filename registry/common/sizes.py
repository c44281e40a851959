"""Rounding sizes that are known when a kernel is built. `ptxgen.expr` has the same for run-time sizes."""


def cdiv(size: int, divisor: int) -> int:
    """Divide, and round the quotient up."""
    return -(-size // divisor)


def round_up(size: int, multiple: int) -> int:
    return size + -size % multiple


def next_power_of_two(size: int) -> int:
    """The smallest power of two that is at least `size`."""
    return 1 << max(size - 1, 0).bit_length()
