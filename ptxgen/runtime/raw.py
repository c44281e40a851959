"""Launching any PTX, with no manifest: we make one up from the entry's parameters and the arguments."""

import functools
import operator
import struct
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ptxgen.device import TENSOR_MAP_BYTES, Dim3, Launch
from ptxgen.dtypes import ELEMENT_TYPES
from ptxgen.errors import UsageError
from ptxgen.runtime.calls import Bound, Staged
from ptxgen.runtime.devices import DeviceLike
from ptxgen.runtime.frameworks import framework_of
from ptxgen.runtime.layout import dense_strides
from ptxgen.runtime.manifest import (
    Argument,
    Buffer,
    Constant,
    Manifest,
    ScalarArgument,
    Step,
    Tiling,
    scalar_range,
)
from ptxgen.runtime.module import Module, Parameter
from ptxgen.runtime.plan import CallPlan, inspect
from ptxgen.runtime.workspaces import Workspaces
from ptxgen.utils.dynamo import graph_break

_recent_module = functools.lru_cache(32)(Module)


@dataclass(frozen=True)
class TensorMapOf:
    """An argument of `launch` that passes an array as a tensor map. `box` is in the array's order of axes."""

    array: Any
    box: Sequence[int]
    swizzle: int = 0


@graph_break
def launch(
    ptx: str,
    entry: str,
    *,
    grid: int | Sequence[int],
    block: int | Sequence[int],
    args: Sequence[Any] = (),
    device: DeviceLike = "auto",
    stream: Any = None,
    shared_bytes: int = 0,
    cluster: int | Sequence[int] | None = None,
    dependent: bool = False,
    cooperative: bool = False,
    origins: Mapping[int, str] | None = None,
) -> None:
    """Launch an entry of any PTX, with one of `args` for each of its parameters.

    An array passes its address. One on the host is copied to the device, dense, and back again unless it
    is read-only; the simulator takes a read-only one for constant. A Python number takes the parameter's
    type; a numpy scalar or `bytes` must have its size; None is a null pointer.
    """
    module = _recent_module(ptx) if origins is None and isinstance(ptx, str) else Module(ptx, origins)
    parameters = module.parameters(entry)
    if not isinstance(args, list | tuple) or len(args) != len(parameters):
        names = ", ".join(parameter.name for parameter in parameters)
        raise UsageError(f"{entry} takes a list of {len(parameters)} arguments: [{names}].")
    if type(shared_bytes) is not int or not 0 <= shared_bytes < 2**31:
        raise UsageError(f"shared_bytes must be a count of bytes, not {shared_bytes!r:.80}.")

    arrays: dict[str, Any] = {}
    arguments: list[Argument] = []
    for parameter, value in zip(parameters, args, strict=True):
        arguments += _declare(parameter, value, arrays)
    arguments = [replace(a, may_alias=tuple(arrays)) if isinstance(a, Buffer) else a for a in arguments]
    clusters = None if cluster is None else _dim3("cluster", cluster)
    shape = Launch(
        clusters or (1, 1, 1), _dim3("block", block), shared_bytes, clusters, dependent, cooperative
    )
    end = max((parameter.offset + parameter.size for parameter in parameters), default=0)
    manifest = Manifest(entry, None, tuple(arguments), end, (Step(entry, _dim3("grid", grid), shape),))

    plan = CallPlan(module, manifest, device, arrays, {})
    addresses = {name: inspect(name, array)[0].peek(array)[1] for name, array in arrays.items()}
    (Staged if plan.on_host else Bound)(plan, Workspaces(), arrays, addresses, stream, lambda arrays: None)()


def _dim3(what: str, extents: int | Sequence[int]) -> Dim3:
    try:
        given = [
            operator.index(extent) for extent in (extents if isinstance(extents, Sequence) else [extents])
        ]
    except TypeError:
        given = []
    if not 1 <= len(given) <= 3:
        raise UsageError(f"{what} must be one to three integers, not {extents!r:.80}.")
    x, y, z, *_ = (*given, 1, 1)
    return x, y, z


def _declare(parameter: Parameter, value: Any, arrays: dict[str, Any]) -> list[Argument]:
    name = parameter.name
    if isinstance(value, TensorMapOf):
        _check_size(parameter, TENSOR_MAP_BYTES, "a tensor map")
        mapped = f"{name}'s array"
        arrays[mapped] = value.array
        buffer = _buffer(mapped, None, value.array)
        return [buffer, _tiling(parameter, value, buffer)]
    if not isinstance(value, np.generic) and framework_of(value):
        _check_size(parameter, 8, "an array's address")
        arrays[name] = value
        return [_buffer(name, parameter.offset, value)]
    return [Constant(name, parameter.offset, _scalar_bytes(parameter, value))]


def _buffer(name: str, offset: int | None, array: Any) -> Buffer:
    _, layout = inspect(name, array)
    if layout.device:  # "in", as there is nothing to copy back and any overlap is the caller's business
        strides = tuple(stride // layout.dtype.bytes for stride in layout.strides)
        return Buffer(name, offset, layout.dtype, layout.shape, strides, "in")
    direction, strides = "inout" if layout.writable else "in", dense_strides(layout.shape, 1)
    return Buffer(
        name, offset, layout.dtype, layout.shape, strides, direction, read_early=not layout.writable
    )


def _tiling(parameter: Parameter, mapped: TensorMapOf, buffer: Buffer) -> Tiling:
    name, box = parameter.name, tuple(mapped.box)[::-1]
    if not buffer.shape or len(box) != len(buffer.shape) or buffer.strides[-1] != 1:
        raise UsageError(
            f"{name} needs a box with an extent for each axis, and an array whose last axis is dense."
        )
    if mapped.swizzle not in (0, 32, 64, 128):
        raise UsageError(f"{name} has the swizzle {mapped.swizzle!r:.80}. Choose from: 0, 32, 64, 128.")
    strides = tuple(stride * buffer.dtype.bytes for stride in buffer.strides[-2::-1])
    return Tiling(
        name, parameter.offset, buffer.name, buffer.dtype, buffer.shape[::-1], strides, box, mapped.swizzle
    )


def _scalar_bytes(parameter: Parameter, value: Any) -> bytes:
    if value is None:
        _check_size(parameter, 8, "a null pointer")
        return bytes(8)
    if isinstance(value, np.generic | bytes):
        data = value.tobytes() if isinstance(value, np.generic) else value
        _check_size(parameter, len(data), type(value).__name__)
        if parameter.type.startswith("f") and isinstance(value, np.integer):
            raise UsageError(f"{parameter.name} is {parameter.type}, but was given {type(value).__name__}.")
        return data
    # Compilers declare signed integers as unsigned, or as plain bits.
    kind = "f" if parameter.type[0] == "f" else "s" if isinstance(value, int) and value < 0 else "u"
    dtype = ELEMENT_TYPES.get(kind + parameter.type[1:])
    if dtype is None or not isinstance(value, int | float):
        raise UsageError(
            f"{parameter.name} is {parameter.type}, but was given {type(value).__name__}. "
            "Pass an array, a number, a numpy scalar, bytes or a TensorMapOf."
        )
    scalar = ScalarArgument(parameter.name, None, dtype, *scalar_range(dtype))
    return struct.pack(f"<{scalar.code}", scalar.check(value))


def _check_size(parameter: Parameter, size: int, given: str) -> None:
    if parameter.size != size:
        raise UsageError(
            f"{parameter.name} is {parameter.type}, of {parameter.size} bytes, but got {given}, of {size}."
        )
