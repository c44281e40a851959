"""Cutting a weight matrix into one part for each GPU. No block is cut, so nothing is quantised again."""

import numbers
from dataclasses import replace
from typing import Any

import numpy as np

from ptxgen.dtypes import Array
from ptxgen.errors import UsageError
from ptxgen.formats.base import parse_format
from ptxgen.registry.quantize.grouping import SHARE_GROUP, inverse_order, padded_shares
from ptxgen.registry.quantize.layer import Layer
from ptxgen.registry.quantize.packing import pack
from ptxgen.registry.quantize.placement import placement_of
from ptxgen.registry.quantize.reference import dequantize
from ptxgen.registry.quantize.weight import (
    Stored,
    Weight,
    layer_in,
    scheme_of,
    stacked,
    stored_in,
    unstacked,
    weight_of,
)

_MIN_COLUMNS = 32


def shard_range(size: int, rank: int, ranks: int, multiple_of: int = 1) -> slice:
    """A rank's part of `size` rows or columns. Parts are whole multiples, and as even as that allows."""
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
    if isinstance(w, Weight):
        return _beside(
            w, _rows_of(stored_in(w).to_host(), shard_range(w.shape[-2], rank, ranks, multiple_of))
        )
    return _copy(w[shard_range(_shape(w)[0], rank, ranks, multiple_of)])


def shard_columns(w: Any, rank: int, ranks: int, format: str | None = None) -> Any:
    """A copy of a rank's columns of `w`, cut between blocks. The ranks' products add up to the whole.

    It multiplies the columns `shard_range(k, rank, ranks, block)` of x. Quantised rows need a `format`.
    For a `Weight` with separate scales, the block is the largest of its group, its x_group and 32;
    and of 64 for weights of 2 or 6 bits, or 128 for an odd number.
    """
    if isinstance(w, Weight):
        return _beside(w, _columns_of(stored_in(w, format).to_host(), w.shape[-1], rank, ranks))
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


def _beside(whole: Weight, part: Stored) -> Weight:
    """Copy a shard to wherever the whole weight lies."""
    return weight_of(part.map(_copy)).to(placement_of(stored_in(whole).w))


def _rows_of(stored: Stored, rows: slice) -> Stored:
    stored = stored._replace(w=stored.w[..., rows, :])
    if (layer := layer_in(stored.scheme)) is None:
        return stored
    # The tables hold an entry for every row, so a cut may go through a block.
    layer = replace(layer, n=rows.stop - rows.start, block=1 if rows.start % layer.block else layer.block)

    def cut(table: Array | None, length: int) -> Array | None:
        if table is None:
            return None
        return np.pad(table[..., rows], [*[(0, 0)] * (table.ndim - 1), (0, length - layer.n)])

    tables = {name: cut(getattr(stored, name), layer.padded_n) for name in ("scales", "zeros")}
    return stored._replace(scheme=scheme_of(layer), bias=cut(stored.bias, layer.n), **tables)


def _columns_of(stored: Stored, k: int, rank: int, ranks: int) -> Stored:
    if (layer := layer_in(stored.scheme)) is None:
        part = shard_columns(stored.w.reshape(-1, stored.w.shape[-1]), rank, ranks, stored.scheme)
        return stored._replace(w=part.reshape(*stored.w.shape[:-1], -1))
    columns = shard_range(k, rank, ranks, max(layer.group, layer.x_group, layer.w.run, _MIN_COLUMNS))
    stored = stored._replace(bias=None) if rank else stored  # the ranks' sum must hold it once
    if stored.order is not None:
        return _scattered_columns(stored, layer, columns)
    groups = slice(columns.start // layer.group, columns.stop // layer.group) if layer.group else slice(None)
    return _with_groups(stored, groups)._replace(
        scheme=scheme_of(replace(layer, k=columns.stop - columns.start)),
        w=stored.w[..., columns.start * layer.w.bits // 8 : columns.stop * layer.w.bits // 8],
    )


def _scattered_columns(stored: Stored, layer: Layer, columns: slice) -> Stored:
    """Shard an act-order layer, in which a rank has an uneven share of every group.

    Each share is padded to whole smaller groups, which repeat its scales. Padding meets zeros in place of x.
    """
    size, span = min(layer.group or SHARE_GROUP, max(layer.mma_k, SHARE_GROUP)), layer.group or layer.k
    bare = replace(layer, scales="none", zeros="none", group=0, block=1, tensor_scale=False, experts=0)

    def share(expert: Stored) -> Stored:
        own = np.flatnonzero((expert.order >= columns.start) & (expert.order < columns.stop))
        picks = padded_shares(own, own // span, size)
        order = np.where(picks < 0, -1, expert.order[picks] - columns.start).astype(np.int32)
        return _with_groups(expert, picks[::size] // span)._replace(
            scheme=scheme_of(replace(layer, k=len(picks), group=size, experts=0)),
            w=pack(replace(bare, k=len(picks)), dequantize(bare, {"w": expert.w})[:, picks])["w"],
            order=order,
            places=inverse_order(order),
        )

    return stacked([share(expert) for expert in unstacked(stored)]) if layer.experts else share(stored)


def _with_groups(stored: Stored, groups: slice | Array) -> Stored:
    scales, zeros = (None if t is None else t[..., groups, :] for t in (stored.scales, stored.zeros))
    return stored._replace(scales=scales, zeros=zeros)


def _shape(w: Any) -> tuple[int, ...]:
    if len(getattr(w, "shape", ())) != 2 or not (hasattr(w, "copy") or hasattr(w, "clone")):
        raise UsageError(f"w must be a matrix of numpy, torch, CuPy or JAX, or a Weight, not {w!r:.60}.")
    return tuple(w.shape)


def _copy(part: Any) -> Any:
    """A dense copy with memory of its own, so that the whole matrix can be freed."""
    return part.new_empty(part.shape).copy_(part.detach()) if hasattr(part, "clone") else part.copy()
