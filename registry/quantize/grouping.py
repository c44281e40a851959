"""Bringing each group's columns together, where a checkpoint's `g_idx` scatters them (act-order)."""

from typing import Any, NamedTuple

import numpy as np

from ptxgen.dtypes import Array
from ptxgen.errors import UsageError
from ptxgen.registry.common.sizes import cdiv
from ptxgen.registry.quantize.packing import numbers, shaped

SHARE_GROUP = 32
"""Under act-order a rank has an uneven share of every group. Each is padded to whole groups of this size."""


class Grouping(NamedTuple):
    """How a checkpoint's columns and tables become a layer's."""

    given: int
    stored: int
    """`given` is the checkpoint's group size, or 0 for a whole row. Its tables have `stored` groups."""
    size: int
    """The layer's group size."""
    order: Array | None = None
    """The checkpoint's column for each of the layer's, or -1 for padding."""
    groups: Array | None = None
    """The checkpoint's group for each of the layer's."""

    def apply(self, values: Array, scales: Array, zeros: Array | None) -> tuple[Array, Array, Array | None]:
        """Reorder `values[n, k]` and the tables `[n, stored]`. The padding's weights decode to 0."""
        if self.groups is not None:
            scales, zeros = scales[:, self.groups], None if zeros is None else zeros[:, self.groups]
        if self.order is not None:
            values, padding = values.take(self.order, axis=1), np.flatnonzero(self.order < 0)
            values[:, padding] = 0 if zeros is None else zeros[:, padding // (self.size or 1)]
        return values, scales, zeros


def group_of(size: object, k: int) -> int:
    """Turn a checkpoint's group size into a layer's `group`. There, -1 or k means a whole row."""
    if not isinstance(size, int | np.integer):
        raise UsageError(f"group_size must be a whole number, not {size!r:.20}.")
    return 0 if size in (-1, k) else int(size)


def find_grouping(
    k: int, size: Any, g_idx: Any = None, stored: int = 0, sort_columns: bool = False
) -> Grouping:
    """Work out the layer's groups and column order from a checkpoint's `group_size` and `g_idx`.

    `stored` is how many groups the tables have. If k does not fill them, the layer is one rank's shard.
    """
    group = group_of(size, k)
    plain = Grouping(group, cdiv(k, group) if group > 0 else 1, group)
    if g_idx is None:
        return plain
    index = shaped("g_idx", numbers("g_idx", g_idx), (k,))
    order = np.argsort(index, kind="stable") if (index[1:] < index[:-1]).any() else None
    in_order, even = index if order is None else index[order], np.arange(k) // (group or k)
    is_share = size > 0 and stored > plain.stored and np.isin(index, np.arange(stored)).all()
    if order is not None and not sort_columns:
        raise UsageError(
            "this checkpoint uses act-order. Pass sort_columns=True, and give the kernel x[:, order]."
        )
    if not is_share and (in_order == even).all():
        return plain._replace(order=order)
    if not is_share or np.unique(index, return_counts=True)[1].max() > size:
        raise UsageError(f"g_idx does not make groups of {group or k}; check group_size.")
    in_order = in_order.astype(np.int64)
    if order is None and (in_order - in_order[0] == even).all():
        return Grouping(size, stored, group, None, in_order[:: group or k])
    if not sort_columns:
        raise UsageError("these columns cut through groups. Pass sort_columns=True, and give x[:, order].")
    small = min(size, SHARE_GROUP)
    picks = padded_shares(np.arange(k) if order is None else order, in_order, small)
    return Grouping(size, stored, small, picks, index[picks[::small]].astype(np.int64))


def padded_shares(columns: Array, groups: Array, size: int) -> Array:
    """Pad each group's `columns` with -1 to a multiple of `size`. `groups` must be in ascending order."""
    shares = np.split(columns, np.flatnonzero(np.diff(groups)) + 1)
    return np.concatenate([np.pad(share, (0, -len(share) % size), constant_values=-1) for share in shares])


def inverse_order(order: Array) -> Array:
    """Invert an order: find where each of the matrix's own columns is stored."""
    return np.argsort(order)[np.count_nonzero(order < 0) :].astype(np.int32)
