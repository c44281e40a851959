"""Running a numpy reference on the arguments of a call, which are held to the same shapes and limits."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from ptxgen.dtypes import Array
from ptxgen.errors import UsageError
from ptxgen.runtime import Program, resolve_device
from ptxgen.runtime.layout import Layout, dense_strides
from ptxgen.runtime.manifest import Buffer
from ptxgen.runtime.plan import check_complete
from ptxgen.runtime.shapes import Shapes


def expected_outputs(
    program: Program, reference: Callable[..., Array | Mapping[str, Array]], given: Mapping[str, Any]
) -> dict[str, Array]:
    """`reference` gets what `Family.reference` promises: float64 for floats, and every axis."""
    declared, given = program.declared, program.respell(given)
    buffers = declared.buffers
    arrays = {
        name: _numbers(buffer, given[name]) for name, buffer in buffers.items() if given.get(name) is not None
    }
    scalars = {name: given[name] for name in declared.scalars if name in given}
    checked = {name: declared.scalars[name].check(value) for name, value in scalars.items()}
    check_complete(declared, arrays, scalars)
    layouts = {name: _layout(buffers[name], array) for name, array in arrays.items()}
    sizes = {name: checked[name] for name in declared.shaping & checked.keys()}
    layouts = Shapes(declared, resolve_device("sim"), layouts, sizes).layouts

    inputs: dict[str, Any] = {n: s.default for n, s in declared.scalars.items() if s.default is not None}
    inputs |= scalars
    for name, array in arrays.items():
        buffer = buffers[name]
        if buffer.direction != "out":
            wide = array.astype(np.float64, copy=buffer.written) if buffer.dtype.is_float else array
            inputs[name] = wide[None] if array.ndim < len(buffer.shape) else wide
    with np.errstate(all="ignore"):
        results = reference(**inputs)
    named = results if isinstance(results, Mapping) else {declared.outputs[0]: results}
    if missing := [name for name in declared.outputs if name not in named]:
        raise UsageError(f"the reference of {declared.kernel} must return a dict that holds {missing[0]}.")
    return {
        name: named[name][0] if len(layouts[name].shape) < len(buffers[name].shape) else named[name]
        for name in declared.outputs
    }


def _numbers(buffer: Buffer, value: Any) -> Array:
    """Floats of any width will do for a float buffer, and integers of any width for an integer one."""
    try:
        array = np.asarray(value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise UsageError(f"a reference needs {buffer.name} as a numpy array: {error}") from None
    if buffer.dtype.is_float:
        fits = np.can_cast(array.dtype, np.float64, "same_kind")
    else:
        fits = array.dtype.kind in "iu"
    if not fits:
        raise UsageError(f"{buffer.name} must hold {buffer.dtype.numpy.name}, not {array.dtype.name}.")
    return array


def _layout(buffer: Buffer, array: Array) -> Layout:
    return Layout(buffer.dtype, array.shape, dense_strides(array.shape, buffer.dtype.bytes), None)
