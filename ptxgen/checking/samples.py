"""Seeded inputs for a kernel, drawn from what its manifest declares."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from ptxgen.dtypes import Array, DType, parse_dtype
from ptxgen.expr import evaluate, from_json

_STATED_ROWS = 1 << 20
"""A size's limit up to this is the count that the kernel was built for; a larger one means "any"."""
_SOME_ROWS = 5


def random_array(rng: "np.random.Generator", dtype: DType, shape: tuple[int, ...]) -> Array:
    """Normal floats, or integers that are random in every bit."""
    if dtype.is_float:
        return rng.standard_normal(shape, np.float32).astype(dtype.numpy, copy=False)
    limits = np.iinfo(dtype.numpy)
    return rng.integers(limits.min, limits.max, shape, dtype.numpy, endpoint=True)


def complete_inputs(
    manifest: Mapping[str, Any], given: Mapping[str, Any], rng: "np.random.Generator"
) -> dict[str, Any]:
    """`given`, and a random array for each input that it lacks. `given` may set sizes, such as the rows."""
    buffers = _of_kind(manifest, "buffer")
    sizes = sample_sizes(manifest, given)
    read_off_arrays = {
        extent["arg"]
        for buffer in buffers
        for extent in (buffer["shape"] if buffer["direction"] != "out" else []) + buffer["strides"]
        if isinstance(extent, dict) and "arg" in extent
    }
    inputs = {name: value for name, value in {**given, **sizes}.items() if name not in read_off_arrays}
    for buffer in buffers:
        if buffer["direction"] != "out" and buffer["name"] not in inputs:
            shape = tuple(evaluate(from_json(extent), sizes) for extent in buffer["shape"])
            inputs[buffer["name"]] = random_array(rng, parse_dtype(buffer["type"]), shape)
    return inputs


def sample_sizes(manifest: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, int]:
    """The run-time sizes that `complete_inputs` draws for."""
    sizes = {size["name"]: given.get(size["name"], _some_size(size)) for size in _of_kind(manifest, "size")}
    for buffer in _of_kind(manifest, "buffer"):
        for extent, length in zip(buffer["shape"], _given_shape(buffer, given), strict=False):
            if isinstance(extent, dict) and "arg" in extent:
                sizes[extent["arg"]] = length
    return sizes


def _of_kind(manifest: Mapping[str, Any], kind: str) -> list[Mapping[str, Any]]:
    return [argument for argument in manifest["arguments"] if argument["kind"] == kind]


def _given_shape(buffer: Mapping[str, Any], given: Mapping[str, Any]) -> tuple[int, ...]:
    """An array that leaves out its row axis is one row. What is no array at all, the call will refuse."""
    shape = tuple(getattr(given.get(buffer["name"]), "shape", ()))
    return (1,) * (len(buffer["shape"]) - len(shape)) + shape[: len(buffer["shape"])] if shape else ()


def _some_size(size: Mapping[str, Any]) -> int:
    return int(size["max"] if size["max"] <= _STATED_ROWS else _SOME_ROWS * size.get("multiple_of", 1))
