"""Ops on weight matrices in any format."""

from typing import Any

from ptxgen.blocks.vectors import VECTOR_BYTES
from ptxgen.dtypes import f32, parse_dtype, s32, s64
from ptxgen.epilogue import Epilogue
from ptxgen.errors import UsageError
from ptxgen.formats import FORMATS, QuantizedFormat, WeightFormat
from ptxgen.formats.base import parse_format
from ptxgen.registry.gemv.parameters import MOST_ROWS, PASS_ROWS
from ptxgen.registry.ops.call import Call, size_class
from ptxgen.registry.ops.dispatch import Choice, run
from ptxgen.registry.ops.gemm import with_config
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
    out: Any = None,
    device: DeviceLike = "auto",
) -> Any:
    """x · wᵀ + bias + residual, for x `[..., k]` and `n` stored rows `w`. `out` may be `residual`.

    Quantised weights are uint8 rows as GGUF stores them, and need their `format`. Up to 16 rows of x take
    the GEMV, and more a GEMM.
    """
    options = (format, constant_weights)
    return run(_choose_linear, options, device, x=x, w=w, bias=bias, residual=residual, out=out)


def _choose_linear(call: Call, named: str | None, constant_weights: bool) -> Choice:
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
    problem = {"k": k, "n": n, "dtype": dtype, "epilogue": epilogue}
    if x.count > PASS_ROWS and _is_aligned(call):
        if isinstance(format, QuantizedFormat):
            return "QuantizedGemm", problem | {"format": format, "m": size_class(x.count, _GEMM_ROWS)}
        if format.storage == dtype and x.dense:
            return _dense_gemm(call, problem | {"m": x.count, "transpose_b": True, "batch": 0})
    rows = size_class(x.count, _GEMV_ROWS)
    return "QuantizedGemv", problem | {"format": format, "m": rows, "constant_weights": constant_weights}


def _is_aligned(call: Call) -> bool:
    """A GEMM moves its results in vectors. The GEMV takes them at any address."""
    return all(call.address(name) % VECTOR_BYTES == 0 for name in call.views if call[name].device)


def _dense_gemm(call: Call, problem: dict[str, Any]) -> Choice:
    renamed = {"x": "a", "w": "b", "y": "c"}
    call.buffers = {name: renamed.get(buffer, buffer) for name, buffer in call.buffers.items()}
    call.results = {renamed[buffer]: shape for buffer, shape in call.results.items()}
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
    index_dtype, ids = call.dtype("ids", among=(s32, s64)), call.rows("ids", axes=0)
    format, n, k = stored_weights(call, named)
    natural = call.dtype("out") if "out" in call else format.storage if format.storage.is_float else f32
    call.result("out", "y", (*ids.leading, k))
    dtype = natural if wanted is None else parse_dtype(wanted)
    return "Embedding", {"k": k, "n": n, "format": format, "dtype": dtype, "index_dtype": index_dtype}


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
