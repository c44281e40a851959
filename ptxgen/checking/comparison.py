"""Comparing a kernel's outputs with a reference, row by row and element by element."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from ptxgen.dtypes import Array, parse_dtype
from ptxgen.errors import UsageError

EXACT = 0.0
F16_LIMIT = 2e-3
"""The limit for quantised weights, for operands narrowed to f16 or tf32, and for an f16 result."""
BF16_LIMIT = 8e-3
"""The limit for operands narrowed to bf16, a bf16 result, FP8 MMAs and f16 accumulators."""
ELEMENT_FACTOR = 20
"""How many times the limit a single element may be off."""

_CHUNK_ELEMENTS = 1 << 20


def f32_limit(k: int = 0) -> float:
    """The limit for f32 accumulation over `k` operands that are not narrowed."""
    return 1e-5 * math.sqrt(max(k, 4096) / 4096)


def limit_for(dtype: object, k: int = 0) -> float:
    """The limit for a result of this type, accumulated in f32 over `k` operands."""
    element = parse_dtype(dtype)
    if element.is_integer:
        return EXACT
    if element.bits < 16:
        raise UsageError(
            f"a result in {element} has no general limit: compare it exactly with a rounded reference."
        )
    return {"f16": F16_LIMIT, "bf16": BF16_LIMIT}.get(element.name, f32_limit(k))


@dataclass(frozen=True)
class Comparison:
    error: float
    """The worst row's norm of (out − ref) over the norm of ref. Infinite if a NaN or infinity differs."""
    element_error: float
    """The worst element's error, relative to the larger of its reference and that row's root mean square."""
    limit: float
    fault: str = ""
    """Where and how the output is wrong, if it is."""

    @property
    def ok(self) -> bool:
        return not self.fault

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        if self.limit == EXACT:
            return self.fault or "exact"
        summary = f"error {self.error:.1e} (limit {self.limit:.1e})"
        return f"{summary}, {self.fault}" if self.fault else summary

    def to_json(self) -> dict[str, Any]:
        errors = {"error": self.error, "element_error": self.element_error}
        finite = {key: value if math.isfinite(value) else None for key, value in errors.items()}
        return {"ok": self.ok, **finite, "limit": self.limit, "fault": self.fault or None}


def compare(out: Array, ref: Array, limit: float) -> Comparison:
    """Rows run along the last axis. With the limit `EXACT`, `out` must equal `ref` rounded to its type."""
    out, ref = np.asarray(out), np.asarray(ref)
    if out.shape != ref.shape:
        raise UsageError(f"the output has shape {out.shape}, but its reference has {ref.shape}.")
    if not 0 <= limit < math.inf:
        raise UsageError(f"a limit is a finite number, 0 or more, not {limit}.")
    if not out.size:
        return Comparison(0.0, 0.0, limit)
    width = out.shape[-1] if out.ndim else 1
    outs, refs = out.reshape(-1, width), ref.reshape(-1, width)
    step = max(1, _CHUNK_ELEMENTS // width)
    with np.errstate(all="ignore"):
        chunks = [_errors(outs[i : i + step], refs[i : i + step], limit) for i in range(0, len(outs), step)]
    rows, elements, columns = (np.concatenate(part) for part in zip(*chunks, strict=True))

    error, element_error, fault = float(rows.max()), float(elements.max()), ""
    if error > limit or element_error > ELEMENT_FACTOR * limit:
        row = int((rows if error > limit else elements).argmax())
        index = np.unravel_index(row * width + int(columns[row]), out.shape)
        wrong = np.count_nonzero((rows > limit) | (elements > ELEMENT_FACTOR * limit))
        worst = f"{[int(i) for i in index]} is {out[index].item():.9g}, not {ref[index].item():.9g}"
        fault = f"{wrong} of {len(rows)} rows wrong: {worst}"
    return Comparison(error, element_error, limit, fault)


def _errors(out: Array, ref: Array, limit: float) -> tuple[Array, Array, Array]:
    """For each row: its error, its worst element's error, and that element's column."""
    wide = ref.astype(np.float64)
    if out.dtype.kind in "iub":
        same = out == ref
    else:  # a reference that is past the type's range is met by infinity
        rounded, got = ref.astype(out.dtype).astype(np.float64), out.astype(np.float64)
        same = (got == (rounded if limit == EXACT else np.where(np.isinf(rounded), rounded, wide))) | (
            np.isnan(got) & np.isnan(wide)
        )
    difference = np.where(same, 0.0, np.abs(out.astype(np.float64) - wide))
    difference[np.isnan(difference)] = np.inf
    size = np.where(np.isfinite(wide), np.abs(wide), 0.0)

    scale = size.max(axis=1, keepdims=True)  # so that squares neither overflow nor vanish
    scale[scale == 0] = 1.0
    size, difference = size / scale, difference / scale
    if limit == EXACT:  # float64 cannot tell all 64-bit integers apart
        difference[~same & (difference == 0)] = np.finfo(np.float64).eps
    norm = np.linalg.norm(size, axis=1)
    rows = _ratio(np.linalg.norm(difference, axis=1), norm)
    elements = _ratio(difference, np.maximum(size, norm[:, None] / math.sqrt(out.shape[1])))
    return rows, elements.max(axis=1), elements.argmax(axis=1)


def _ratio(difference: Array, size: Array) -> Array:
    return np.where(difference == 0, 0.0, difference / size)


@dataclass(frozen=True)
class Report:
    kernel: str
    target: str
    device: str
    outputs: dict[str, Comparison]
    faults: tuple[str, ...] = ()
    """What the kernel did besides: changing an input, or writing outside an output."""

    @property
    def ok(self) -> bool:
        return not self.faults and all(self.outputs.values())

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        details = [*(f"{name} {comparison}" for name, comparison in self.outputs.items()), *self.faults]
        verdict = "ok" if self.ok else "FAILED"
        return f"{self.kernel} for {self.target} on {self.device}: {verdict}; {'; '.join(details)}"

    def to_json(self) -> dict[str, Any]:
        return {
            "kernel": self.kernel,
            "target": self.target,
            "device": self.device,
            "ok": self.ok,
            "outputs": {name: comparison.to_json() for name, comparison in self.outputs.items()},
            "faults": list(self.faults),
        }
