"""Running a numpy reference on the arguments of a call, which are held to the same shapes and limits."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from ptxgen.dtypes import Array
from ptxgen.errors import UsageError
from ptxgen.runtime import Program, resolve_device
from ptxgen.runtime.layout import Layout, dense_strides
from ptxgen.runtime.manifest import Buffer, Manifest
from ptxgen.runtime.plan import check_complete
from ptxgen.runtime.shapes import Shapes


def expected_outputs(
    program: Program, reference: Callable[..., Array | Mapping[str, Array]], given: Mapping[str, Any]
) -> dict[str, Array]:
    """`reference` gets what `Family.reference` promises: float64 for floats, and every axis."""
    declared = program.declared
    arrays, scalars = _arguments(program, given)
    layouts = call_shapes(program, arrays | scalars).layouts

    inputs: dict[str, Any] = {n: s.default for n, s in declared.scalars.items() if s.default is not None}
    inputs |= scalars
    for name, array in arrays.items():
        buffer = declared.buffers[name]
        if buffer.direction != "out":
            wide = array.astype(np.float64, copy=buffer.written) if buffer.dtype.is_float else array
            inputs[name] = wide[None] if array.ndim < len(buffer.shape) else wide
    with np.errstate(all="ignore"):
        results = _by_name(declared, reference(**inputs))
    return {name: _fitted(declared, name, results[name], layouts[name].shape) for name in declared.outputs}


def call_shapes(program: Program, given: Mapping[str, Any]) -> Shapes:
    """The sizes of a call on these arguments, and the shapes of all its buffers."""
    declared = program.declared
    arrays, scalars = _arguments(program, given)
    checked = {name: declared.scalars[name].check(value) for name, value in scalars.items()}
    check_complete(declared, arrays, scalars)
    layouts = {name: _layout(declared.buffers[name], array) for name, array in arrays.items()}
    sizes = {name: checked[name] for name in declared.shaping & checked.keys()}
    return Shapes(declared, resolve_device("sim"), layouts, sizes)


def _arguments(program: Program, given: Mapping[str, Any]) -> tuple[dict[str, Array], dict[str, Any]]:
    buffers, given = program.declared.buffers, program.respell(given)
    arrays = {
        name: _numbers(buffer, given[name]) for name, buffer in buffers.items() if given.get(name) is not None
    }
    return arrays, {name: given[name] for name in program.declared.scalars if name in given}


def _by_name(declared: Manifest, results: Any) -> Mapping[str, Any]:
    outputs = declared.outputs
    if not isinstance(results, Mapping):
        if len(outputs) > 1:
            raise UsageError(
                f"the reference of {declared.kernel} must return a dict that holds {' and '.join(outputs)}, "
                f"but it returned one {type(results).__name__}."
            )
        return dict.fromkeys(outputs, results)
    if missing := [name for name in outputs if name not in results]:
        raise UsageError(
            f"the reference of {declared.kernel} must return a dict that holds {missing[0]}, but that output "
            f"is missing: it holds {', '.join(map(str, results)) or 'nothing'}."
        )
    return results


def _fitted(declared: Manifest, name: str, result: Any, shape: tuple[int, ...]) -> Array:
    """The reference's result in `shape`, which lacks the row axis if the caller left that out."""
    whose, buffer = f"the reference of {declared.kernel}", declared.buffers[name]
    try:
        array = np.asarray(result)
    except (TypeError, ValueError, RuntimeError):
        array = np.asarray(None)
    if not np.can_cast(array.dtype, np.float64, "same_kind"):
        found = f"an array of {result.dtype}" if isinstance(result, np.ndarray) else f"{result!r:.60}"
        raise UsageError(f"{whose} must return an array of real numbers for {name}, not {found}.")
    full = (1,) * (len(buffer.shape) - len(shape)) + shape
    if array.shape != full:
        raise UsageError(
            f"{whose} returned the wrong shape for {name}: {array.shape}, where the kernel's output has "
            f"{full}. A reference gets every axis of the inputs, and returns every axis of the outputs."
        )
    return array.reshape(shape)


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
