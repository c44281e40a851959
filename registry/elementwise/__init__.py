"""Elementwise maps, and the cache write."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ptxgen import epilogue as ep
from ptxgen.epilogue.epilogue import activation_option
from ptxgen.options import choice, options_of
from ptxgen.registry.elementwise.maps import ROWS, VECTOR
from ptxgen.registry.elementwise.scatter import SCATTER
from ptxgen.variant import Variant

SWIGLU = "gate: Tensor; up: Tensor; silu(gate) * up"
_ADD = "a: Tensor; b: Tensor; a + b"

_VECTOR_SCHEDULE = "16 bytes of each array per thread"
_ROWS_SCHEDULE = "up to 16 bytes of each array per thread, as the rows' alignment allows"
_SCATTER = (
    ("num_kv_heads", "head_dim", "max_len", "dtype"),
    "cache[h, position, :] = x[h, :]",
    "a thread copies up to 16 bytes",
)


@dataclass(frozen=True)
class _Choices:
    activation: str = activation_option("gelu")
    form: str = choice("tanh", "GELU's form", ("tanh", "erf"))


_OPTIONS = options_of(_Choices)


def _vector(name: str, expression: str, *takes: str, maths: str = "", **preset: Any) -> Variant:
    """`expression` may name the variant's options in braces."""

    def epilogue(options: Mapping[str, Any]) -> ep.Epilogue:
        return ep.Epilogue(expression.format_map(options))

    options = [_OPTIONS.get(option, option) for option in ("n", *takes, "dtype")]
    maths = maths or _maths(expression)
    return Variant(name, VECTOR, options, maths, _VECTOR_SCHEDULE, {"epilogue": epilogue, **preset})


def _batched(name: str, expression: str) -> Variant:
    preset = {"batch_size": 8, "epilogue": lambda options: ep.Epilogue(expression)}
    return Variant(name, ROWS, ("n", "batch_size", "dtype"), _maths(expression), _ROWS_SCHEDULE, preset)


def _gelu(options: Mapping[str, Any]) -> ep.Epilogue:
    return ep.Epilogue("gelu_erf" if options["form"] == "erf" else "gelu").reading("x")


def _maths(expression: str) -> str:
    return f"y = {expression.split('; ')[-1]}"


VARIANTS = (
    _vector("Silu", "x: Tensor; silu(x)"),
    _vector("Gelu", "x: Tensor; gelu(x)", "form", epilogue=_gelu),
    _vector("ResidualAdd", _ADD),
    _vector("ElementwiseMul", "a: Tensor; b: Tensor; a * b"),
    _vector("FusedSwiglu", SWIGLU),
    _vector(
        "BiasActivation",
        "x: Tensor; {activation}(x + bias)",
        "bias_size",
        "activation",
        maths="y[i] = activation(x[i] + bias[i mod bias_size])",
        bias_size=4096,
    ),
    _batched("BatchedResidualAdd", _ADD),
    _batched("BatchedSwiglu", SWIGLU),
    Variant(
        "Elementwise",
        ROWS,
        ("n", "epilogue", "dtype", "strided", "align", "batched"),
        "any epilogue, of any number of rows",
        _ROWS_SCHEDULE,
    ),
    Variant("KvCacheScatter", SCATTER, *_SCATTER),
    Variant("KvCacheScatterIndirect", SCATTER, *_SCATTER, {"indirect": True}),
)
