"""Choosing a token, or the best few, from each row of logits."""

import secrets
from collections.abc import Hashable
from typing import Any

import numpy as np

from ptxgen.dtypes import DType, f32, s32, s64
from ptxgen.errors import UsageError
from ptxgen.options import options_of
from ptxgen.registry.common.sizes import cdiv
from ptxgen.registry.ops.call import Call
from ptxgen.registry.ops.dispatch import Choice, run
from ptxgen.registry.ops.row_axes import last_axis, output, row_layout
from ptxgen.registry.sampling.logits import PENALTIES
from ptxgen.registry.sampling.sample import INTEGER_SETTINGS, SETTINGS
from ptxgen.registry.sampling.top_k import TopK
from ptxgen.runtime.devices import DeviceLike

_NUMBERS = (int, float, np.number)


def argmax(x: Any, dim: int = -1, *, out: Any = None, device: DeviceLike = "auto") -> Any:
    """The index of each row's largest element, as numpy gives it: int64, unless `out` is int32."""
    return run(_argmax, (dim,), device, x=x, out=out)


def top_k(x: Any, k: int, dim: int = -1, *, out: Any = None, device: DeviceLike = "auto") -> Any:
    """`(values, indices)` of each row's `k` largest elements, best first. The first of equals comes first.

    A NaN beats every number. `out` is such a pair. The indices are int64, unless those of `out` are int32.
    """
    if out is not None and not (isinstance(out, tuple | list) and len(out) == 2):
        raise UsageError("out must be a pair of arrays: the values and the indices.")
    values, indices = out or (None, None)
    return run(_top_k, (k, dim), device, x=x, values=values, indices=indices)


def sample(
    logits: Any,
    temperature: Any = 1.0,
    top_k: Any = 0,
    top_p: Any = 1.0,
    *,
    seed: Any = None,
    counter: Any = 0,
    min_p: Any = None,
    bitmask: Any = None,
    counts: Any = None,
    repetition_penalty: Any = None,
    presence_penalty: Any = None,
    frequency_penalty: Any = None,
    out: Any = None,
    device: DeviceLike = "auto",
) -> Any:
    """A token from softmax(logits / temperature), cut to `min_p`, `top_k` and then `top_p`, for each row.

    Each setting is a number, or an array with one for each row. The same seed and counter give the same
    token. An array of counters goes up by one, so that a replayed graph draws afresh.

    Only the tokens whose bits are set in the int32 `bitmask[rows, ceil(vocab / 32)]` are drawn. The penalties
    act on `counts[rows, vocab]`, to which the drawn token is added.
    """
    settings = {
        "temperature": temperature,
        "top_k": 0 if top_k is None else top_k,
        "top_p": 1.0 if top_p is None else top_p,
        "random_seed": secrets.randbits(63) if seed is None else seed,
        "counter": counter,
    }
    if min_p is not None:
        settings["min_p"] = min_p
    penalties = repetition_penalty, presence_penalty, frequency_penalty
    for name, penalty, neutral in zip(PENALTIES, penalties, (1.0, 0.0, 0.0), strict=True):
        if counts is not None:
            settings[name] = neutral if penalty is None else penalty
        elif penalty is not None and not (isinstance(penalty, _NUMBERS) and penalty == neutral):
            raise UsageError(f"{name} needs counts, an array of how often each token has occurred.")
    numbers = {name: value for name, value in settings.items() if isinstance(value, _NUMBERS)}
    arrays = {name: value for name, value in settings.items() if name not in numbers}
    result = run(
        _sample,
        tuple(numbers),
        device,
        numbers,
        logits=logits,
        out=out,
        bitmask=bitmask,
        counts=counts,
        **arrays,
    )
    return result if "counter" in numbers and counts is None else result.token


def _index_type(call: Call, name: str) -> DType:
    return call.dtype(name, (s32, s64)) if name in call else s64


def _argmax(call: Call, dim: int) -> Choice:
    x = last_axis(call, "x", dim)
    call.result("out", "index", x.leading, axes=0)
    return "BatchedArgMax", {
        "length": x.columns,
        "index_dtype": _index_type(call, "out"),
        **row_layout(call, x, "x"),
    }


def _top_k(call: Call, k: int, dim: int) -> Choice:
    x, k = last_axis(call, "x", dim), options_of(TopK)["k"].read(k)
    for name in ("values", "indices"):
        output(call, name, name, (*x.leading, k))
    layout = row_layout(call, x, "x", "values", "indices") | {"alignment": max(call.alignment("x"), 2)}
    return "TopK", {"length": x.columns, "k": k, "index_dtype": _index_type(call, "indices"), **layout}


def _sample(call: Call, *numbers: str) -> Choice:
    logits = last_axis(call, "logits")
    parameters: dict[str, Hashable] = {"vocab_size": logits.columns, "scalars": numbers}
    for name in SETTINGS:
        if name not in numbers and (name in call or name not in ("min_p", *PENALTIES)):
            if name in INTEGER_SETTINGS:
                parameters[INTEGER_SETTINGS[name]] = call.dtype(name, (s32, s64))
            else:
                call.dtype(name, (f32,))
            lone = not logits.leading and call[name].shape == (1,)
            call.rows(name, shape=None if lone else logits.leading, axes=0)
    if "bitmask" in call:
        call.dtype("bitmask", (s32,))
        call.whole("bitmask", shape=(*logits.leading, cdiv(logits.columns, 32)))
    if "counts" in call:
        parameters["counts_dtype"] = call.dtype("counts", (s32, s64))
        call.whole("counts", shape=logits.shape)
    call.result("out", "token", logits.leading, axes=0)
    return "Sample", {
        **parameters,
        **row_layout(call, logits, "logits", "counts", "bitmask"),
        "alignment": max(call.alignment("logits", "counts"), 2),
        "index_dtype": _index_type(call, "out"),
        "min_p": "min_p" in call or "min_p" in numbers,
        "bitmask": "bitmask" in call,
    }
