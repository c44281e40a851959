"""Ops on weight matrices in any format."""

from typing import Any

from ptxgen.dtypes import f32, parse_dtype, s32, s64
from ptxgen.epilogue import Epilogue
from ptxgen.errors import UsageError
from ptxgen.formats import FORMATS, WeightFormat, parse_format
from ptxgen.registry.gemv.parameters import MOST_ROWS, PASS_ROWS
from ptxgen.registry.ops.call import Call, size_class
from ptxgen.registry.ops.dispatch import Choice, run
from ptxgen.runtime.devices import DeviceLike

_ROW_CLASSES = (1, 2, 4, 8, PASS_ROWS, MOST_ROWS)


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

    Quantised weights are uint8 rows as GGUF stores them, and need their `format`.
    """
    options = (format, constant_weights)
    return run(_choose_linear, options, device, x=x, w=w, bias=bias, residual=residual, out=out)


def _choose_linear(call: Call, named: str | None, constant_weights: bool) -> Choice:
    dtype, x = call.dtype("x"), call.rows("x")
    format, n, k = _weights(call, named)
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
    sizes = {"k": k, "n": n, "m": size_class(x.count, _ROW_CLASSES)}
    options = {"format": format, "dtype": dtype, "epilogue": epilogue, "constant_weights": constant_weights}
    return "QuantizedGemv", {**sizes, **options}


def embedding(
    ids: Any,
    w: Any,
    *,
    format: str | None = None,
    dtype: Any = None,
    out: Any = None,
    device: DeviceLike = "auto",
) -> Any:
    """The rows of `w` that int32 or int64 `ids` pick, decoded. An id out of range gives zeros.

    The result's type is `dtype`, or else that of `out`, or else that of `w` (f32 if it is quantised).
    """
    return run(_choose_embedding, (format, dtype), device, ids=ids, w=w, out=out)


def _choose_embedding(call: Call, named: str | None, wanted: Any) -> Choice:
    index_dtype, ids = call.dtype("ids", among=(s32, s64)), call.rows("ids", axes=0)
    format, n, k = _weights(call, named)
    natural = call.dtype("out") if "out" in call else format.storage if format.storage.is_float else f32
    call.result("out", "y", (*ids.leading, k))
    dtype = natural if wanted is None else parse_dtype(wanted)
    return "Embedding", {"k": k, "n": n, "format": format, "dtype": dtype, "index_dtype": index_dtype}


def _weights(call: Call, named: str | None) -> tuple[WeightFormat, int, int]:
    """The format of `w`, its rows, and the weights in each."""
    w = call.whole("w")
    if named is None and w.dtype.name not in FORMATS:
        raise UsageError(f'w holds {w.dtype.numpy.name}, so say how it is quantised, as in format="q4_k".')
    format = parse_format(named or w.dtype.name)
    call.dtype("w", among=(format.storage,))
    if len(w.shape) != 2 or w.shape[1] * w.dtype.bytes % format.block_bytes:
        raise UsageError(
            f"w must be rows of {format} blocks of {format.block_bytes} bytes, but has shape {w.shape}."
        )
    return format, w.shape[0], w.shape[1] * w.dtype.bytes // format.block_bytes * format.block
