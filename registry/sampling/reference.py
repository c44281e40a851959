"""Sampling in numpy, by sorting, with the same random numbers as the kernel."""

import math
from typing import Any

import numpy as np

from ptxgen.dtypes import Array
from ptxgen.registry.common.sizes import cdiv
from ptxgen.registry.sampling.logits import PENALTIES
from ptxgen.registry.sampling.sample import Sample


def philox(counter: list[Any], key: int) -> Array:
    """Philox 4x32-10: the four words of each counter, along the last axis."""
    c0, c1, c2, c3 = np.broadcast_arrays(*(np.asarray(word, np.uint64) for word in counter))
    k0, k1, low = key & 0xFFFFFFFF, key >> 32 & 0xFFFFFFFF, 0xFFFFFFFF
    for _ in range(10):
        p0, p1 = c0 * 0xD2511F53, c2 * 0xCD9E8D57
        c0, c1, c2, c3 = p1 >> 32 ^ c1 ^ k0, p1 & low, p0 >> 32 ^ c3 ^ k1, p0 & low
        k0, k1 = k0 + 0x9E3779B9 & low, k1 + 0xBB67AE85 & low
    return np.stack([c0, c1, c2, c3], axis=-1)


def probabilities(logits: Array, temperature: float, top_k: int, top_p: float, min_p: float = 0.0) -> Array:
    """Give the distribution that one row's token is drawn from."""
    row_max = logits.max()
    if not (temperature > 0 and np.isfinite(row_max)):
        return np.where(np.arange(len(logits)) == logits.argmax(), 1.0, 0.0)
    descending = np.sort(logits)[::-1]
    larger = np.searchsorted(-descending, -logits)
    weights = np.nan_to_num(np.exp((logits - row_max) / temperature))
    weights[weights < min(min_p, 1)] = 0
    if top_k > 0:
        weights[larger >= top_k] = 0
    if top_p < 1:
        above = np.concatenate([[0], np.cumsum(np.sort(weights)[::-1])])
        weights[(above[larger] >= top_p * weights.sum()) & (larger > 0)] = 0
    result: Array = weights / weights.sum()
    return result


def penalised(logits: Array, counts: Array, repetition: float, presence: float, frequency: float) -> Array:
    logits = np.where(counts != 0, np.where(logits > 0, logits / repetition, logits * repetition), logits)
    return np.where(counts > 0, logits - frequency * counts - presence, logits)


def reference(p: Sample, logits: Array, **given: Any) -> dict[str, Array]:
    shape = logits.shape[:-1]
    tokens, results = np.empty(shape, np.int64), {}
    if p.counts_dtype:
        results["counts"] = counts = given["counts"].copy()
    for number, row in enumerate(np.ndindex(shape)):
        settings = {name: np.broadcast_to(given[name], shape)[row].item() for name in p.setting_types}
        temperature, top_k, top_p, seed, counter, *_ = settings.values()
        adjusted, allowed = logits[row], np.ones(p.vocab_size, bool)
        if p.counts_dtype:
            adjusted = penalised(adjusted, counts[row], *(settings[name] for name in PENALTIES))
        if p.bitmask:
            bits = np.unpackbits(given["bitmask"][row].astype("<i4").view(np.uint8), bitorder="little")
            allowed = bits[: p.vocab_size] == 1
        adjusted = np.where(allowed, adjusted, -np.inf)

        stream = number if "random_seed" in p.scalars else 0
        words = [np.arange(cdiv(p.vocab_size, 4)), stream, counter & 0xFFFFFFFF, counter >> 32 & 0xFFFFFFFF]
        uniform = (philox(words, seed).reshape(-1)[: p.vocab_size] + 0.5) / 2**32
        chances = probabilities(adjusted, temperature, top_k, top_p, settings.get("min_p", 0.0))
        tokens[row] = np.argmax(allowed if adjusted.max() == -np.inf else chances / -np.log1p(-uniform))
        if p.counts_dtype:
            counts[row][tokens[row]] = max(counts[row][tokens[row]], 0) + 1
    if "counter" not in p.scalars:
        results["counter"] = given["counter"] + 1
    return results | {"token": tokens}


def sample_inputs(p: Sample, rng: "np.random.Generator") -> dict[str, Any]:
    """The rows cycle through five cases: both filters, top-p alone, top-k alone, neither, and greedy."""
    cases = [(0.8, 40, 0.9), (1.3, 0, 0.3), (0.7, 5, 1.0), (1.0, 0, 1.0), (0.0, 40, 0.9)]
    shape = tuple(p.sample_sizes.values())
    filters = zip(*(cases[row % len(cases)] for row in range(math.prod(shape))), strict=True)
    columns = [*filters, *rng.integers(-(2**63), 2**63 - 1, (2, math.prod(shape)))]
    columns += [rng.uniform(0, 0.1, shape)] * p.min_p
    if p.counts_dtype:
        columns += [rng.uniform(low, low + 1, shape) for low in (0.8, -0.3, -0.3)]
    arrays = {
        name: np.array(values).astype(dtype.numpy).reshape(shape)
        for (name, dtype), values in zip(p.setting_types.items(), columns, strict=True)
    }
    if p.counts_dtype:
        seen = rng.random((*shape, p.vocab_size)) < 0.1
        arrays["counts"] = (seen * rng.integers(-1, 4, seen.shape)).astype(p.counts_dtype.numpy)
    return p.sample_sizes | {n: a.item(0) if n in p.scalars else a for n, a in arrays.items()}
