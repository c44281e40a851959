"""Building a layer's kernels ahead, by dry runs of `ops.linear` itself, so that the two cannot disagree."""

from dataclasses import replace
from typing import Any

from ptxgen.errors import UsageError
from ptxgen.registry.common.row_options import BATCH_CLASSES
from ptxgen.registry.ops.call import Call
from ptxgen.registry.ops.configs import MAX_ROWS, ROW_CLASSES
from ptxgen.registry.ops.epilogues import traced
from ptxgen.registry.ops.placeholders import Placeholder
from ptxgen.registry.ops.weights import linear
from ptxgen.runtime.devices import DeviceLike
from ptxgen.runtime.plan import inspect
from ptxgen.utils.dynamo import graph_break


@graph_break
def warm_up(x: Any, w: Any, bias: Any = None, *, max_rows: int, **options: Any) -> None:
    """Build and load every kernel that `linear(x, w, bias, **options)` needs for up to `max_rows` rows.

    x, and any other array that has its rows, is only an example of a type, an alignment and a row stride.
    It may have any count of rows. Nothing is launched, and no array is read, written or allocated.
    """
    if isinstance(max_rows, bool) or not hasattr(max_rows, "__index__") or not 1 <= max_rows <= MAX_ROWS:
        raise UsageError(f"max_rows must be a whole number from 1 to {MAX_ROWS:,}, not {max_rows!r:.40}.")
    parts = x if isinstance(x, tuple) and x else (x,)
    leading, device = inspect("x", parts[0])[1].shape[:-1], options.get("device", "auto")
    xs = [_as_rows("x", part, leading, device) for part in parts]
    others = {name: _as_rows(name, options[name], leading, device) for name in _with_rows(options)}
    # One row is a class of its own, since it has no stride.
    for rows in sorted({min(count, int(max_rows)) for count in (1, *BATCH_CLASSES, *ROW_CLASSES, MAX_ROWS)}):
        resized = tuple(_resized(part, rows) for part in xs)
        arrays: dict[str, Any] = {name: _resized(array, rows) for name, array in others.items()}
        linear(resized if isinstance(x, tuple) else resized[0], w, bias, **options | arrays)


def _with_rows(options: dict[str, Any]) -> list[str]:
    """The keywords whose arrays have a row for each row of x."""
    graph = traced(options.get("epilogue")).graph
    has_rows = {"residual": True} | {name: "m" in source.kind.axes for name, source in graph.inputs.items()}
    has_rows |= {name: not output.reduction or output.axis == 1 for name, output in graph.outputs.items()}
    has_rows["out"] = has_rows[next(iter(graph.outputs))]
    return [name for name, value in options.items() if has_rows.get(name) and value is not None]


def _as_rows(name: str, array: Any, leading: tuple[int, ...], device: DeviceLike) -> Placeholder:
    """The array with its `leading` axes as one."""
    call = Call({name: array}, device)
    shape = call[name].shape
    if shape[: len(leading)] != leading:
        raise UsageError(f"{name} has shape {shape}, but must have the leading axes of x, {leading}.")
    call.rows(name, axes=len(shape) - len(leading))
    return Placeholder(call.views[name], call.address(name))


def _resized(array: Placeholder, rows: int) -> Placeholder:
    return replace(array, layout=replace(array.layout, shape=(rows, *array.layout.shape[1:])))
