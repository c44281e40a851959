"""The two layouts of Q4_K that `kernel.prepare` makes. Both decode to exactly the weights that went in."""

import numpy as np

from ptxgen.dtypes import Array, f32
from ptxgen.errors import UsageError
from ptxgen.formats import FORMATS
from ptxgen.formats.fetch import fetch_words
from ptxgen.formats.host import scaled
from ptxgen.formats.q4_k import Q4_K
from ptxgen.ptx import Pointer, Value
from ptxgen.registry.qgemm.problem import QuantizedGemm


class MultipliedOut(Q4_K):
    """Scales and offsets are f32, since offsets rounded to f16 are too coarse for real outliers."""

    layout = np.dtype([("factors", "<f4", (8, 2)), ("qs", "u1", 128)])
    has_wide_scales = False

    def decode_blocks(self, blocks: Array) -> Array:
        weights: Array = scaled(self.codes(blocks), blocks["factors"][..., 0]) + blocks["factors"][..., 1:]
        return weights

    def read_factors(self, block: Pointer, part: Value) -> list[tuple[Value, Value]]:
        factors = [word.view(f32) for word in fetch_words(block + 16 * part, 4)]
        return list(zip(factors[::2], factors[1::2], strict=True))


def prepare(p: QuantizedGemm, w: Array) -> Array:
    """From rows of Q4_K as GGUF stores them."""
    shape = FORMATS["q4_k"].shape(p.n, p.k)
    if not isinstance(w, np.ndarray) or w.dtype != np.uint8 or w.shape != shape:
        given = f"{w.dtype}{list(w.shape)}" if isinstance(w, np.ndarray) else type(w).__name__
        raise UsageError(f"prepare takes rows of Q4_K as a numpy uint8{list(shape)}, not {given}.")
    if p.interleaved:
        return np.ascontiguousarray(w.reshape(p.n, p.steps, -1).swapaxes(0, 1))
    blocks = np.ascontiguousarray(w).reshape(-1).view(Q4_K.layout)
    repacked = np.empty(len(blocks), MultipliedOut.layout)
    scales, minima = Q4_K.factors(blocks)
    repacked["factors"], repacked["qs"] = np.stack([scales, -minima], axis=-1), blocks["qs"]
    return repacked.view(np.uint8).reshape(p.n, -1)
