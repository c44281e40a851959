"""A mixture of experts."""

from typing import Any

from ptxgen.dtypes import DType, f16, f32, s32, s64
from ptxgen.epilogue import Epilogue
from ptxgen.errors import UsageError
from ptxgen.formats import QuantizedFormat
from ptxgen.formats.base import parse_format
from ptxgen.registry.gemv.parameters import MOST_ROWS
from ptxgen.registry.ops.call import Call, size_class
from ptxgen.registry.ops.dispatch import Choice, run
from ptxgen.registry.ops.weights import are_apart, stored_weights
from ptxgen.runtime.devices import DeviceLike
from ptxgen.runtime.layout import Layout
from ptxgen.runtime.plan import inspect

_PAIR_CLASSES = (*(2**power for power in range(4, 17)), MOST_ROWS)
_SHOWN = {"w": "w_down", "w_gate": "w_gate"}


def route(logits: Any, top_k: int, *, normalize: bool = True, device: DeviceLike = "auto") -> Any:
    """Each token's `top_k` best experts, best first: int32 `ids` and f32 `weights`, both `[..., top_k]`.

    The weights are a softmax over the chosen experts' logits or, without `normalize`, over all.
    """
    return run(_route, (top_k, normalize), device, logits=logits)


def moe(
    x: Any,
    ids: Any,
    weights: Any,
    w_gate: Any,
    w_up: Any,
    w_down: Any,
    *,
    format: str,
    down_format: str | None = None,
    out: Any = None,
    device: DeviceLike = "auto",
) -> Any:
    """The sum over each token's experts e of weight · (silu(x · w_gate[e]ᵀ) * (x · w_up[e]ᵀ)) · w_down[e]ᵀ.

    `ids` and `weights` are as `route` gives them, or with int64 ids. An id out of range adds nothing.
    """
    down_format = down_format or format
    layouts = _check_shapes(x=x, ids=ids, weights=weights, w_gate=w_gate, w_up=w_up, w_down=w_down)
    is_quantized = all(isinstance(parse_format(name), QuantizedFormat) for name in (format, down_format))
    if all(extent == 1 for extent in layouts["x"].shape[:-1]) or not is_quantized:
        hidden = run(_gemv, (format,), device, x=x, ids=ids, w_gate=w_gate, w_up=w_up)
        results, places = run(_gemv, (down_format,), device, x=hidden, ids=ids, w=w_down), None
    else:
        offsets, indices, places = run(_sort, (layouts["w_gate"].shape[0],), device, ids=ids)
        hidden = run(
            _gemm, (format,), device, x=x, offsets=offsets, indices=indices, w_gate=w_gate, w_up=w_up
        )
        results = run(_gemm, (down_format,), device, x=hidden, offsets=offsets, w=w_down)
    return run(_combine, (layouts["x"].dtype,), device, x=results, weights=weights, places=places, out=out)


def _check_shapes(**arrays: Any) -> dict[str, Layout]:
    """What no single launch of `moe` can see."""
    layouts = {name: inspect(name, array)[1] for name, array in arrays.items()}
    x, ids, weights, gate, up, down = (layout.shape for layout in layouts.values())
    if not x or not ids or ids[:-1] != x[:-1] or weights != ids:
        raise UsageError(f"ids {ids} and weights {weights} must both be [..., top_k] for x {x}.")
    if len(gate) != 3 or len(down) != 3 or up != gate or down[0] != gate[0]:
        raise UsageError(
            f"w_gate {gate}, w_up {up} and w_down {down} must be [experts, rows, bytes], the first two alike."
        )
    return layouts


def _route(call: Call, top_k: int, normalize: bool) -> Choice:
    dtype, logits = call.dtype("logits"), call.rows("logits")
    call.results = dict.fromkeys(("ids", "weights"), (*logits.leading, top_k))
    sizes = {"experts": logits.columns, "top_k": top_k}
    return "TopKRouting", sizes | {"normalize": normalize, "dtype": dtype, "strided": not logits.dense}


def _sort(call: Call, experts: int) -> Choice:
    index_dtype, ids = call.dtype("ids", (s32, s64)), call.rows("ids")
    call.results["places"] = ids.shape
    sizes = {"experts": experts, "top_k": ids.columns}
    return "ExpertSort", sizes | {"index_dtype": index_dtype, "strided": not ids.dense}


def _product(call: Call, named: str) -> dict[str, Any]:
    name, x = "w" if "w" in call else "w_gate", call.rows("x")
    format, n, k = stored_weights(call, named, name, axes=3)
    if k != x.columns:
        raise UsageError(
            f"{_SHOWN[name]} has rows of {k} {format} weights, but its input has rows of {x.columns}."
        )
    sizes = {"n": n, "k": k, "experts": call[name].shape[0]}
    dtype, epilogue = call.dtype("x"), Epilogue("acc" if name == "w" else "swiglu")
    # The hidden layer, or one expert's result, can overflow f16 where the weighted sum fits.
    epilogue = epilogue.typed(y=f32) if dtype == f16 else epilogue
    return sizes | {"format": format, "dtype": dtype, "epilogue": epilogue}


def _gemv(call: Call, named: str) -> Choice:
    problem = _product(call, named)
    index_dtype, ids = call.dtype("ids", (s32, s64)), call.rows("ids")
    return "ExpertGemv", problem | {
        "m": MOST_ROWS,
        "top_k": ids.columns,
        "index_dtype": index_dtype,
        "row_per_id": "w" in call,
        "strided_inputs": are_apart(call, "x", "ids"),
    }


def _gemm(call: Call, named: str) -> Choice:
    problem, indexed = _product(call, named), "indices" in call
    pairs = call["indices" if indexed else "x"].shape[0]
    return "ExpertGemm", problem | {
        "m": size_class(pairs, _PAIR_CLASSES),
        "routing": "indexed" if indexed else "contiguous",
    }


def _combine(call: Call, dtype: DType) -> Choice:
    call.dtype("weights", (f32,))
    x, weights = call.rows("x"), call.rows("weights")
    if "places" in call:
        call.rows("places")
    call.result("out", "y", (*weights.leading, x.columns))
    return "ExpertCombine", {
        "n": x.columns,
        "top_k": weights.columns,
        "sorted": "places" in call,
        "dtype": dtype,
        "f32_x": x.dtype != dtype,
        "strided": are_apart(call, "weights", "out"),
    }
