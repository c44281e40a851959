"""Passing arrays that share their leading axes to a kernel that has the parameter `row_axes`."""

from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import replace

from ptxgen.errors import UsageError
from ptxgen.options import LARGEST_COUNT
from ptxgen.registry.common.row_axes import MAX_ROW_AXES
from ptxgen.registry.common.row_options import BATCH_CLASSES
from ptxgen.registry.ops.call import Call, FlatRows, flattened, size_class, split_axes
from ptxgen.runtime.layout import Layout


def rows_of(call: Call, name: str, axes: int = 1) -> FlatRows:
    """Like `Call.rows`, but this leaves it to `pass_rows` to decide how the kernel sees the array."""
    return split_axes(name, call[name], axes)


def output(call: Call, name: str, buffer: str, shape: tuple[int, ...]) -> None:
    """Pass an output of this shape: the array `name` if the caller gave one, else a new one."""
    if name in call:
        call.whole(name, buffer, shape)
    else:
        call.results[buffer] = shape


def pass_rows(
    call: Call,
    rows: FlatRows,
    names: Sequence[str],
    unstrided: Collection[str] = (),
    max_axes: int = MAX_ROW_AXES,
    stacked: Collection[str] = (),
) -> int:
    """Pass those of these arrays that the call has, whose shapes have been checked, and give `row_axes`.

    That is 0 wherever it can be: the rows of each array are then evenly spaced, and those that the kernel
    takes `unstrided` are dense. A `stacked` array has one more axis in front, which it keeps.
    """
    stacked = [name for name in stacked if name in call]
    layouts = {name: call[name] for name in names if name in call}
    for name in stacked:
        layouts[name] = replace(call[name], shape=call[name].shape[1:], strides=call[name].strides[1:])
    row_axes = _pass_layouts(call, rows, layouts, unstrided, max_axes)
    for name in stacked:
        whole, view = call[name], call.views[name]
        shape, strides = (whole.shape[0], *view.shape), (whole.strides[0], *view.strides)
        call.views[name] = replace(view, shape=shape, strides=strides)
    return row_axes


def _pass_layouts(
    call: Call, rows: FlatRows, layouts: Mapping[str, Layout], unstrided: Collection[str], max_axes: int
) -> int:
    split = len(rows.leading)
    axes: list[tuple[int, list[int]]] = []  # an extent, and each array's stride along it
    for axis, extent in enumerate(rows.leading):
        strides = [layout.strides[axis] for layout in layouts.values()]
        if extent > 1 and axes and axes[-1][1] == [extent * stride for stride in strides]:
            axes[-1] = axes[-1][0] * extent, strides
        elif extent > 1:
            axes.append((extent, strides))
    has_gaps = any(layouts[name].device and not layouts[name].dense for name in unstrided if name in layouts)
    if not rows.count or (len(axes) <= 1 and not has_gaps):
        for name, layout in layouts.items():
            call.views[name] = flattened(name, layout, split)
        return 0
    if len(axes) > max_axes:
        raise UsageError(
            f"the rows of {', '.join(layouts)} lie along {len(axes)} axes with strides of their own, "
            f"and this op takes {max_axes}. Pass a contiguous copy."
        )
    if rows.count > LARGEST_COUNT:
        raise UsageError(f"an op takes at most {LARGEST_COUNT:,} rows, not {rows.count:,}.")
    axes = axes or [(1, [0] * len(layouts))]
    for i, (name, layout) in enumerate(layouts.items()):
        call.views[name] = replace(
            layout,
            shape=(*(extent for extent, _ in axes), *layout.shape[split:]),
            strides=(*(strides[i] for _, strides in axes), *layout.strides[split:]),
        )
    return len(axes)


def last_axis(call: Call, name: str, dim: object = -1) -> FlatRows:
    """Check the input of an op along the last axis: it must hold floats, in rows that are not empty."""
    rows = rows_of(call, name)
    call.dtype(name)
    if dim not in (-1, len(rows.leading)):
        raise UsageError(f"this op works along the last axis, not dim={dim!r:.40}. Move that axis last.")
    if not rows.columns:
        raise UsageError(f"{name} has shape {rows.shape}, but each row needs at least one element.")
    return rows


def row_layout(call: Call, x: FlatRows, *vectorised: str) -> dict[str, Hashable]:
    """Pass the call's rows, and give the parameters that every kernel over rows takes.

    An array that is not `vectorised` has one number for each row.
    """
    matrices = [name for name in vectorised if name not in ("weight", "bias")]
    per_row = [name for name in call.buffers if name not in vectorised and x.leading]
    row_axes = pass_rows(call, x, matrices + per_row, unstrided=per_row)
    return {
        "batch_size": size_class(x.count, BATCH_CLASSES),
        "dtype": x.dtype,
        "strided": True,
        "row_axes": row_axes,
        "alignment": max(call.alignment(*vectorised), 2),
    }
