"""Choosing a token from each row of logits."""

import secrets
from collections.abc import Hashable
from typing import Any

import numpy as np

from ptxgen.dtypes import f32, s32, s64
from ptxgen.registry.ops.call import Call, FlatRows
from ptxgen.registry.ops.dispatch import Choice, run
from ptxgen.registry.ops.norms import last_axis, row_layout
from ptxgen.registry.sampling.sample import INTEGER_SETTINGS, SETTINGS
from ptxgen.runtime.devices import DeviceLike


def argmax(x: Any, dim: int = -1, *, out: Any = None, device: DeviceLike = "auto") -> Any:
    """The index of each row's largest element, as numpy gives it: int64, unless `out` is int32."""
    return run(_argmax, (dim,), device, x=x, out=out)


def sample(
    logits: Any,
    temperature: Any = 1.0,
    top_k: Any = 0,
    top_p: Any = 1.0,
    *,
    seed: Any = None,
    counter: Any = 0,
    out: Any = None,
    device: DeviceLike = "auto",
) -> Any:
    """A token from softmax(logits / temperature), cut to `top_k` and then to `top_p`, for each row.

    Each setting is a number, or an array with one for each row. The same seed and counter give the same
    token. An array of counters goes up by one, so that a replayed graph draws afresh.
    """
    settings = {
        "temperature": temperature,
        "top_k": 0 if top_k is None else top_k,
        "top_p": 1.0 if top_p is None else top_p,
        "random_seed": secrets.randbits(63) if seed is None else seed,
        "counter": counter,
    }
    numbers = {name: value for name, value in settings.items() if isinstance(value, _NUMBERS)}
    arrays = {name: value for name, value in settings.items() if name not in numbers}
    result = run(_sample, tuple(numbers), device, numbers, logits=logits, out=out, **arrays)
    return result if "counter" in numbers else result.token


_NUMBERS = (int, float, np.number)


def _indices(call: Call, name: str, buffer: str, x: FlatRows) -> dict[str, Hashable]:
    call.result("out", buffer, x.leading, axes=0)
    return {"index_dtype": call.dtype("out", (s32, s64)) if "out" in call else s64} | row_layout(
        call, x, name
    )


def _argmax(call: Call, dim: int) -> Choice:
    x = last_axis(call, "x", dim)
    return "BatchedArgMax", {"length": x.columns, **_indices(call, "x", "index", x)}


def _sample(call: Call, *numbers: str) -> Choice:
    logits = last_axis(call, "logits")
    types = {}
    for name in SETTINGS:
        if name not in numbers:
            if name in INTEGER_SETTINGS:
                types[INTEGER_SETTINGS[name]] = call.dtype(name, (s32, s64))
            else:
                call.dtype(name, (f32,))
            lone = not logits.leading and call[name].shape == (1,)
            call.rows(name, shape=None if lone else logits.leading, axes=0)
    return "Sample", {
        "vocab_size": logits.columns,
        "scalars": numbers,
        **types,
        **_indices(call, "logits", "token", logits),
    }
