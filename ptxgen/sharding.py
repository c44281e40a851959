"""Cutting a weight matrix into one part for each GPU. No block is cut, so nothing is quantised again."""

import numbers
from typing import Any

from ptxgen.errors import UsageError
from ptxgen.formats.base import parse_format


def shard_range(size: int, rank: int, ranks: int, multiple_of: int = 1) -> slice:
    """A rank's part of `size` places. Parts are whole multiples, and as even as that allows."""
    if not all(isinstance(number, numbers.Integral) for number in (size, rank, ranks, multiple_of)):
        raise UsageError(f"sizes and ranks must be integers, not {(size, rank, ranks, multiple_of)!r:.80}.")
    if not 0 <= rank < ranks:
        raise UsageError(f"there is no rank {rank} among {ranks}: ranks count from 0.")
    if multiple_of < 1 or size % multiple_of or size // multiple_of < ranks:
        raise UsageError(f"{size} cannot be cut into {ranks} parts that are multiples of {multiple_of}.")
    units = size // multiple_of
    return slice(units * rank // ranks * multiple_of, units * (rank + 1) // ranks * multiple_of)


def shard_rows(w: Any, rank: int, ranks: int, multiple_of: int = 1) -> Any:
    """A copy of a rank's rows of `w`. It gives those columns of the product.

    Where they feed a matrix that is sharded by columns, `multiple_of` must be that matrix's block.
    """
    return _copy(w[shard_range(_shape(w)[0], rank, ranks, multiple_of)])


def shard_columns(w: Any, rank: int, ranks: int, format: str | None = None) -> Any:
    """A copy of a rank's columns of `w`, cut between blocks. The ranks' products add up to the whole.

    It multiplies the columns `shard_range(k, rank, ranks, block)` of x. Quantised weights need a `format`.
    """
    _, stored = _shape(w)
    element = str(w.dtype).removeprefix("torch.")
    if format is None:
        if "float" not in element:
            raise UsageError(f'w holds {element}, so say how it is quantised, as in format="q4_k".')
        return _copy(w[:, shard_range(stored, rank, ranks)])
    kind = parse_format(format)
    each = kind.block_bytes // kind.storage.bytes
    if element != kind.storage.numpy.name or stored % each:
        raise UsageError(
            f"w must be {kind.storage.numpy.name} rows of {kind} blocks of {kind.block_bytes} bytes, "
            f"but is {element} with shape {tuple(w.shape)}."
        )
    part = shard_range(stored // each * kind.block, rank, ranks, kind.block)
    return _copy(w[:, part.start // kind.block * each : part.stop // kind.block * each])


def _shape(w: Any) -> tuple[int, ...]:
    if len(getattr(w, "shape", ())) != 2 or not (hasattr(w, "copy") or hasattr(w, "clone")):
        raise UsageError(f"w must be a matrix of numpy, torch, CuPy or JAX, not {w!r:.60}.")
    return tuple(w.shape)


def _copy(part: Any) -> Any:
    """Dense, and with memory of its own, so that the whole matrix can be freed."""
    return part.new_empty(part.shape).copy_(part.detach()) if hasattr(part, "clone") else part.copy()
