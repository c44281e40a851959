"""Ops on weight matrices in any format."""

import math
from typing import Any

from ptxgen.blocks.vectors import VECTOR_BYTES
from ptxgen.dtypes import f32, parse_dtype, s32, s64
from ptxgen.epilogue import Epilogue
from ptxgen.errors import UsageError
from ptxgen.formats import FORMATS, QuantizedFormat, WeightFormat
from ptxgen.formats.base import parse_format
from ptxgen.options import options_of
from ptxgen.registry.gemv.parameters import MOST_ROWS, PASS_ROWS, Gemv
from ptxgen.registry.ops.call import Call, size_class
from ptxgen.registry.ops.dispatch import Choice, run
from ptxgen.registry.ops.gemm import with_config
from ptxgen.registry.ops.row_axes import output, pass_rows, rows_of
from ptxgen.runtime.devices import DeviceLike

_GEMV_ROWS = (1, 2, 4, 8, PASS_ROWS, MOST_ROWS)
_GEMM_ROWS = (32, 64, 96, 128, 192, 256, 384, 512, 768, 1024, 2048, MOST_ROWS)
"""So near each other that the tile which suits one wastes little on the rows just past the one before."""


def linear(
    x: Any,
    w: Any,
    bias: Any = None,
    *,
    format: str | None = None,
    residual: Any = None,
    constant_weights: bool = False,
    arithmetic: str = "fastest",
    out: Any = None,
    device: DeviceLike = "auto",
) -> Any:
    """x · wᵀ + bias + residual, for x `[..., k]` and `n` stored rows `w`. `out` may be `residual`.

    Quantised weights are uint8 rows as GGUF stores them, and need their `format`. Up to 16 rows of x take
    the GEMV, and more a GEMM. One or two rows are rounded to int16 unless `arithmetic` is "f16" or "f32".
    """
    options = (format, constant_weights, arithmetic)
    return run(_choose_linear, options, device, x=x, w=w, bias=bias, residual=residual, out=out)


def _choose_linear(call: Call, named: str | None, constant_weights: bool, arithmetic: str) -> Choice:
    dtype, x = call.dtype("x"), call.rows("x")
    format, n, k = stored_weights(call, named)
    if k != x.columns:
        raise UsageError(f"w has rows of {k} {format} weights, but x has rows of {x.columns}.")
    shape = (*x.leading, n)
    epilogue = Epilogue(" + ".join(["acc", *(name for name in ("bias", "residual") if name in call)]))
    if "bias" in call:
        call.whole("bias", shape=(n,))
        epilogue = epilogue.typed(bias=call.dtype("bias"))
    if "residual" in call:
        call.rows("residual", shape=shape)
    call.result("out", "y", shape)
    problem = {
        "k": k,
        "n": n,
        "dtype": dtype,
        "epilogue": epilogue,
        "strided": are_apart(call, "residual", "out"),
    }
    arithmetic = options_of(Gemv)["arithmetic"].read(arithmetic)
    if x.count > PASS_ROWS and _is_aligned(call):
        if isinstance(format, QuantizedFormat) and arithmetic != "f32":
            return "QuantizedGemm", problem | {"format": format, "m": size_class(x.count, _GEMM_ROWS)}
        if format.storage == dtype:
            return _dense_gemm(call, problem | {"m": x.count, "transpose_b": True, "batch": 0})
    problem |= {"m": size_class(x.count, _GEMV_ROWS), "constant_weights": constant_weights}
    return "QuantizedGemv", problem | {"format": format, "arithmetic": arithmetic}


def are_apart(call: Call, *names: str) -> bool:
    """Whether any of these arrays has gaps between its rows. The host's are made dense on their way."""
    return any(name in call and call[name].device and not call.views[name].dense for name in names)


def _is_aligned(call: Call) -> bool:
    """A GEMM moves its results in vectors. The GEMV takes them at any address."""
    starts = [call.address(name) for name in call.views if call[name].device]
    strides = [view.strides[0] for name, view in call.views.items() if are_apart(call, name)]
    return all(nbytes % VECTOR_BYTES == 0 for nbytes in (*starts, *strides))


def _dense_gemm(call: Call, problem: dict[str, Any]) -> Choice:
    renamed = {"x": "a", "w": "b", "y": "c"}
    call.buffers = {name: renamed.get(buffer, buffer) for name, buffer in call.buffers.items()}
    call.results = {renamed[buffer]: shape for buffer, shape in call.results.items()}
    if are_apart(call, *call.views):
        align = call.alignment("x", "w", "residual", "out")
        problem |= {"strided": True, "align": math.gcd(align, problem["n"] * problem["dtype"].bytes)}
    return "Gemm", with_config(call, problem, None)


def embedding(
    ids: Any,
    w: Any,
    *,
    format: str | None = None,
    out_dtype: Any = None,
    out: Any = None,
    device: DeviceLike = "auto",
) -> Any:
    """The rows of `w` that int32 or int64 `ids` pick, decoded. An id out of range gives zeros.

    The result's type is `out_dtype`, or else that of `out`, or else that of `w` (f32 if it is quantised).
    """
    return run(_choose_embedding, (format, out_dtype), device, ids=ids, w=w, out=out)


def _choose_embedding(call: Call, named: str | None, wanted: Any) -> Choice:
    index_dtype, ids = call.dtype("ids", among=(s32, s64)), rows_of(call, "ids", axes=0)
    format, n, k = stored_weights(call, named)
    natural = call.dtype("out") if "out" in call else format.storage if format.storage.is_float else f32
    output(call, "out", "y", (*ids.leading, k))
    dtype = natural if wanted is None else parse_dtype(wanted)
    problem = {"k": k, "n": n, "format": format, "dtype": dtype, "index_dtype": index_dtype}
    row_axes = pass_rows(call, ids, ("ids", "out"), unstrided=("ids", "out"))
    return "Embedding", problem | {"row_axes": row_axes, "alignment": call.alignment("out")}


def stored_weights(
    call: Call, named: str | None, name: str = "w", axes: int = 2
) -> tuple[WeightFormat, int, int]:
    """The format of an array of weights, the rows of a matrix, and the weights in each row."""
    w = call.whole(name)
    if named is None and w.dtype.name not in FORMATS:
        raise UsageError(
            f'{name} holds {w.dtype.numpy.name}, so say how it is quantised, as in format="q4_k".'
        )
    format = parse_format(named or w.dtype.name)
    call.dtype(name, among=(format.storage,))
    if len(w.shape) != axes or w.shape[-1] * w.dtype.bytes % format.block_bytes:
        raise UsageError(
            f"{name} must be rows of {format} blocks of {format.block_bytes} bytes, but has shape {w.shape}."
        )
    return format, w.shape[-2], w.shape[-1] * w.dtype.bytes // format.block_bytes * format.block
