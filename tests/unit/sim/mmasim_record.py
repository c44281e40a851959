"""Records what MMA-Sim, a bit-accurate model of tensor cores, makes of random operands on Blackwell.

To refresh mmasim.npz, install `mmasim` 2.1 and run `python -m tests.unit.sim.mmasim_record`.
"""

from itertools import product
from pathlib import Path

import ml_dtypes
import numpy as np

RECORD = Path(__file__).with_name("mmasim.npz")
TYPES = {
    "f32": np.float32,
    "tf32": np.float32,
    "f16": np.float16,
    "bf16": ml_dtypes.bfloat16,
    "e4m3": ml_dtypes.float8_e4m3fn,
    "e5m2": ml_dtypes.float8_e5m2,
    "e3m2": ml_dtypes.float6_e3m2fn,
    "e2m3": ml_dtypes.float6_e2m3fn,
    "e2m1": ml_dtypes.float4_e2m1fn,
    "ue4m3": ml_dtypes.float8_e4m3fn,
    "ue8m0": ml_dtypes.float8_e8m0fnu,
}
_NARROW = ("e4m3", "e5m2", "e3m2", "e2m3", "e2m1")
_FP4 = (
    ("mxf4", 32, "ue8m0"),
    ("mxf4nvf4", 32, "ue8m0"),
    ("mxf4nvf4", 16, "ue8m0"),
    ("mxf4nvf4", 16, "ue4m3"),
)
FORMS = [
    # Each has m, k, the kind, the types of D, A and B, and any block size and type of scales.
    *((16, 32, "mxf8f6f4", "f32", a, b, 32, "ue8m0") for a, b in product(_NARROW, _NARROW)),
    *((16, 32, "f8f6f4", d, "e2m1", "e3m2", 0, "") for d in ("f32", "f16")),
    *((m, 64, kind, "f32", "e2m1", "e2m1", *scales) for m in (16, 128) for kind, *scales in _FP4),
    (128, 32, "mxf8f6f4", "f32", "e4m3", "e5m2", 32, "ue8m0"),
    (128, 32, "f8f6f4", "f32", "e5m2", "e4m3", 0, ""),
    (128, 16, "f16", "f32", "f16", "f16", 0, ""),
    (128, 16, "f16", "f16", "f16", "f16", 0, ""),
    (128, 16, "f16", "f32", "bf16", "bf16", 0, ""),
    (128, 8, "tf32", "f32", "tf32", "tf32", 0, ""),
]


def name_of(form):
    return "-".join(map(str, form))


def operands(form):
    """A[m, k], B[8, k], C[m, 8], and the scales of A and B. Narrow types take any finite code."""
    m, k, _, d, a, b, block, scale = form
    rng = np.random.RandomState(m + k)  # Its streams never change.

    def draw(kind, *shape):
        if kind == "ue8m0":
            return rng.randint(117, 138, shape).astype(np.uint8).view(TYPES[kind])
        if np.dtype(TYPES[kind]).itemsize > 1:
            return rng.standard_normal(shape).astype(TYPES[kind])
        every = np.arange(1 << ml_dtypes.finfo(TYPES[kind]).bits - (kind == "ue4m3"), dtype=np.uint8)
        return rng.choice(every[np.isfinite(every.view(TYPES[kind]))], shape).view(TYPES[kind])

    scales = [draw(scale, rows, k // block) for rows in (m, 8)] if block else []
    return draw(a, m, k), draw(b, 8, k), draw(d, m, 8), *scales


def stored(values, k):
    """Each row's 32 bytes. FP4 comes two a byte where k is 64, and else in the middle of a byte."""
    codes = values.view(np.uint8)
    if values.dtype != TYPES["e2m1"]:
        return codes
    return codes[:, ::2] | codes[:, 1::2] << 4 if k == 64 else codes << 2


def _answer(form):
    import torch
    from mmasim.nv_ptx import sim

    m, k, kind, d, a, b, block, scale = form
    name = ".".join(filter(None, (f"m{m}n8k{k}", f"kind::{kind}", block and f"block{block}", d, a, b)))
    if m == 16:
        mma = (sim.MMABlockScale if block else sim.MMA)("RTX Blackwell", f"{name}.{d}.{scale}".rstrip("."))
    else:
        mma = (sim.TCGen05MMABlockScale if block else sim.TCGen05MMA)(
            "Blackwell", f"{name}.{scale}".rstrip(".")
        )
    left, right, c, *scales = operands(form)
    tensors = [torch.from_numpy(stored(x, k)).view(t) for x, t in ((left, mma.a_type), (right, mma.b_type))]
    tables = [torch.from_numpy(x.view(np.uint8)).view(mma.s_type) for x in scales]
    return mma(tensors[0], tensors[1].T, torch.from_numpy(c), *tables[:1], *(x.T for x in tables[1:])).numpy()


if __name__ == "__main__":
    np.savez_compressed(RECORD, **{name_of(form): _answer(form) for form in FORMS})
