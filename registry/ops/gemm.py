"""Dense matrix products."""

import math
from dataclasses import replace
from typing import Any

from ptxgen.blocks.vectors import VECTOR_BYTES
from ptxgen.dtypes import DType, parse_dtype, s32, s64
from ptxgen.epilogue import Epilogue
from ptxgen.epilogue.epilogue import EpilogueLike
from ptxgen.errors import UsageError
from ptxgen.registry.common.sizes import next_power_of_two
from ptxgen.registry.ops.call import Call
from ptxgen.registry.ops.configs import ROW_LIMITS, best_config, opt_in
from ptxgen.registry.ops.dispatch import Choice, run
from ptxgen.registry.ops.epilogues import NO_OPERANDS, Accumulator, hand_over, sort_operands, tensors_of
from ptxgen.runtime.devices import DeviceLike


def gemm(
    a: Any,
    b: Any,
    *,
    epilogue: EpilogueLike = None,
    out: Any = None,
    out_dtype: Any = None,
    offsets: Any = None,
    indices: Any = None,
    tf32: bool = False,
    batch_invariant: bool = False,
    fast_accumulation: bool = False,
    config: Any = None,
    device: DeviceLike = "auto",
    **operands: Any,
) -> Any:
    """`a[..., m, k] @ b[k, n]`, or with the same leading axes on both. Either may be a transposed view.

    With `offsets[groups + 1]`, rows `offsets[g]` to `offsets[g + 1]` are multiplied by `b[g]`.
    With `indices[m]`, row i of the result is made from `a[indices[i]]`. Both are int32, or both int64.
    `operands` are the epilogue's inputs, and any of its outputs, by name. `out` is its first output.
    `fast_accumulation` leaves FP8 products in Hopper's tensor cores, which drop low bits as they add.
    """
    fused, scalars, arrays = (
        sort_operands(epilogue, operands) if epilogue is not None or operands else NO_OPERANDS
    )
    options = (fused, out_dtype, tf32, batch_invariant, fast_accumulation, config)
    return run(
        _choose, options, device, scalars, a=a, b=b, out=out, offsets=offsets, indices=indices, **arrays
    )


def _choose(
    call: Call,
    epilogue: Epilogue,
    out_dtype: Any,
    tf32: bool,
    batch_invariant: bool,
    fast_accumulation: bool,
    config: Any,
) -> Choice:
    from ptxgen.registry.matmul.variants.gemm import OPERAND_TYPES, Gemm

    dtype = call.dtype("a", OPERAND_TYPES)
    call.dtype("b", (dtype,))
    sizes, shape = _sizes(call)
    usual = Gemm(dtype=dtype).result
    first = epilogue.graph.outputs[epilogue.outputs[0]]
    result = call["out"].dtype if "out" in call and first.dtype is None else usual
    result = result if out_dtype is None else parse_dtype(out_dtype)
    batch, rows = (shape[:-2], shape[-2:-1]) if sizes["batch"] else (None, shape[:-1])
    acc = Accumulator(rows, sizes["n"], batch, sizes["groups"])
    epilogue = hand_over(call, epilogue, acc, result, **({"y": "c"} if epilogue.outputs == ("y",) else {}))
    problem = {
        **sizes,
        "dtype": dtype,
        "index_dtype": _index_dtype(call),
        "out_dtype": None if result == usual else result,
        "transpose_a": "indices" not in call and _take_transposed(call, "a"),
        "transpose_b": _take_transposed(call, "b"),
        "epilogue": epilogue,
        "tf32": tf32,
        "batch_invariant": batch_invariant,
        "fast_accumulation": fast_accumulation,
    }
    problem |= _layout(call, epilogue, problem["transpose_a"], sizes["n"] // epilogue.span * result.bytes)
    return "Gemm", _with_config(call, problem, config)


def _with_config(call: Call, problem: dict[str, Any], config: Any) -> dict[str, Any]:
    """Add the given, tuned or estimated configuration, and raise `m` so that the kernel is reused."""
    from ptxgen.registry.tuning.winners import row_class

    typical = problem | {"m": min(row_class(problem["m"]), ROW_LIMITS[-1])}
    gpu = getattr(call.device, "name", "")
    if config is None:
        parameters = tuple(typical.items())
        config = opt_in(call, "Gemm", parameters) or best_config("Gemm", parameters, call.target, gpu)
    max_rows = next((limit for limit in ROW_LIMITS if problem["m"] <= limit), problem["m"])
    if problem["batch"]:  # the count of tiles must stay in range
        max_rows = typical["m"]
    return problem | {"m": max_rows, "config": config}


def _sizes(call: Call) -> tuple[dict[str, Any], tuple[int, ...]]:
    """The problem's sizes, and the result's shape."""
    a, b = call["a"].shape, call["b"].shape
    if not a or len(b) < 2 or a[-1] != b[-2]:
        raise UsageError(f"a {a} and b {b} cannot be multiplied: they must be [..., m, k] and [..., k, n].")
    k, n = b[-2:]
    groups = batch = 0
    if "offsets" in call:
        if len(b) != 3 or not b[0]:
            raise UsageError(f"with offsets, b must be [groups, k, n], not {b}.")
        groups = b[0]
        call.whole("offsets", shape=(groups + 1,))
    if len(b) > 2 and not groups:
        if len(a) != len(b) or a[:-2] != b[:-2]:
            raise UsageError(f"a {a} and b {b} must have the same leading axes, unless b has none.")
        call.rows("b", axes=2)
        batch = next_power_of_two(call.rows("a", axes=2).count)
        leading, m = a[:-1], a[-2]
    else:
        leading, m = a[:-1], call.rows("a").count
    if "indices" in call:
        indices = call.rows("indices", axes=0)
        leading, m = indices.leading, indices.count
    sizes = {"m": max(m, 1), "n": n, "k": k, "batch": batch, "groups": groups, "gather": "indices" in call}
    return sizes, (*leading, n)


def _index_dtype(call: Call) -> DType:
    among: tuple[DType, ...] = (s32, s64)
    for name in ("offsets", "indices"):
        if name in call:
            among = (call.dtype(name, among),)
    return among[0]


def _take_transposed(call: Call, name: str) -> bool:
    """If the array's columns are contiguous and its rows are not, pass it as it is stored."""
    view = call.views[name]
    (rows, columns), (row_stride, column_stride) = view.shape[-2:], view.strides[-2:]
    if min(rows, columns) <= 1 and not (name == "b" and rows > 1):
        return False
    if row_stride != view.dtype.bytes or (column_stride == view.dtype.bytes and columns > 1):
        return False
    shape, strides = (*view.shape[:-2], columns, rows), (*view.strides[:-2], column_stride, row_stride)
    call.views[name] = replace(view, shape=shape, strides=strides)
    return True


def _layout(call: Call, epilogue: Epilogue, transposes_a: bool, result_row_bytes: int) -> dict[str, Any]:
    """Choose `strided` and `align`. If all arrays are dense, the kernel takes no stride arguments."""
    names = ["a", "b", *tensors_of(call, epilogue)]
    views = [call.views[name] for name in names]
    strided = transposes_a or any(view.device and not view.dense for view in views)
    if strided:
        return {"strided": True, "align": math.gcd(call.alignment(*names), result_row_bytes)}
    addresses = (call.address(name) for name in names if call[name].device)
    return {"strided": False, "align": math.gcd(VECTOR_BYTES, *addresses)}
