"""Random serving steps, and their results by the definition, one query at a time."""

from dataclasses import dataclass, replace

import ml_dtypes
import numpy as np

import ptxgen
from ptxgen import compare, ops
from ptxgen.checking import BF16_LIMIT, F16_LIMIT

BF16, FP8 = ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn


@dataclass(frozen=True)
class Step:
    sequences: tuple = ((1, 300), (3, 70), (40, 50), (0, 9), (1, 1))
    """The queries and the keys of each."""
    layout: str = "cache"
    heads: tuple = (6, 2)
    sizes: tuple = (32, 32)
    latent: bool = False
    dtype: type = np.float16
    fp8: str = ""
    page: int = 0
    causal: bool = True
    window: int = 0
    chunk: int = 0
    soft_cap: float = 0.0
    key_start: bool = False
    mask: bool = False
    sinks: bool = False

    def run(self, device, on_device=False):
        """Call the op, and compare it with the definition. Whatever no query sees holds NaN."""
        rng, (heads, kv_heads) = np.random.default_rng(0), self.heads
        sequences = self.sequences
        if self.layout in ("dense", "decode"):
            queries = 1 if self.layout == "decode" else sequences[0][0]
            sequences = [(queries, keys) for _, keys in sequences]
        new, lengths = np.int32(sequences).T
        q = rng.standard_normal((new.sum(), heads, self.sizes[0])).astype(self.dtype)
        k, v = (rng.standard_normal((len(new), lengths.max(), kv_heads, size)) for size in self.sizes)
        k, v = (each.astype(FP8 if self.fp8 else self.dtype) for each in (k, v))
        options = {"window": self.window, "chunk": self.chunk, "soft_cap": self.soft_cap, "lse": True}
        extras = {
            "key_start": rng.integers(0, lengths + 2).astype(np.int32) if self.key_start else None,
            "mask": (rng.random((len(q), 5)) < 0.6).view(np.uint8 if on_device else bool)
            if self.mask
            else None,
            "sinks": rng.standard_normal(heads).astype(np.float32) + 3 if self.sinks else None,
        }
        scales = {"": [], "numbers": [0.5, 2.0], "one": np.float32([[0.5], [2]])}.get(self.fp8)
        scales = rng.uniform(0.5, 2, (2, kv_heads)).astype(np.float32) if scales is None else scales
        extras |= dict(zip(("k_scale", "v_scale")[: 2 - self.latent], scales, strict=False))
        expected, seen = self._by_definition(sequences, q, k, v, extras)
        k[~seen] = v[~seen] = np.nan
        arrays = self._arrange(rng, new, lengths, q, k, v, extras)
        if on_device:
            arrays = {
                n: ptxgen.to_device(a, device) if isinstance(a, np.ndarray) else a for n, a in arrays.items()
            }
        q, k, v = (arrays.pop(name) for name in "qkv")
        v = k[..., : self.sizes[1]] if self.latent else v
        if self.layout == "decode":
            results = ops.decode_attention(q, k, v, **arrays, **options, device=device)
        else:
            results = ops.attention(q, k, v, causal=self.causal, **arrays, **options, device=device)
        y, lse = (np.asarray(each.numpy() if on_device else each) for each in results)
        if self.layout == "dense":
            y, lse = (
                each.swapaxes(1, 2).reshape(like.shape) for each, like in zip((y, lse), expected, strict=True)
            )
        assert compare(y, expected[0], BF16_LIMIT if self.dtype == BF16 else F16_LIMIT)
        np.testing.assert_allclose(lse, expected[1], atol=0.02)
        return y

    def _by_definition(self, sequences, q, k, v, extras):
        (heads, kv_heads), token = self.heads, 0
        k = k.astype(float) * np.reshape(extras.get("k_scale", 1), (-1, 1))
        v = (
            k[..., : self.sizes[1]]
            if self.latent
            else v.astype(float) * np.reshape(extras.get("v_scale", 1), (-1, 1))
        )
        y, lse, seen = (
            np.zeros((len(q), heads, self.sizes[1])),
            np.zeros(q.shape[:2]),
            np.zeros(k.shape[:2], bool),
        )
        for i, (queries, keys) in enumerate(sequences):
            start = extras["key_start"][i] if self.key_start else 0
            for position in range(keys - queries, keys):
                visible = [j for j in range(start, keys) if self._may_see(position, j, start)]
                seen[i, visible] = True
                if self.mask:
                    listed, first = extras["mask"][token], keys - queries
                    visible = [j for j in visible if not 0 <= j - first < len(listed) or listed[j - first]]
                own_k, own_v = (each[i, visible].repeat(heads // kv_heads, 1) for each in (k, v))
                scores = np.einsum("hd,jhd->jh", q[token].astype(float), own_k) / self.sizes[0] ** 0.5
                powers = np.exp(self.soft_cap * np.tanh(scores / self.soft_cap) if self.soft_cap else scores)
                total = powers.sum(0) + (np.exp(extras["sinks"]) if self.sinks else 0)
                y[token] = np.einsum("jh,jhd->hd", powers / np.maximum(total, 1e-300), own_v)
                lse[token] = np.log(total, out=np.full(heads, -np.inf), where=total > 0)
                token += 1
        return (y, lse), seen

    def _may_see(self, position, key, start):
        if self.chunk and (key - start) // self.chunk != (position - start) // self.chunk:
            return False
        return not self.causal or position - (self.window or np.inf) < key <= position

    def _arrange(self, rng, new, lengths, q, k, v, extras):
        arrays = {name: array for name, array in extras.items() if array is not None}
        if self.layout == "dense":
            q = q.reshape(len(new), -1, *q.shape[1:])
            if self.mask:
                arrays["mask"] = arrays["mask"].reshape(*q.shape[:2], -1)
            heads_first = {
                name: np.ascontiguousarray(a.swapaxes(1, 2)) for name, a in (("q", q), ("k", k), ("v", v))
            }
            return arrays | heads_first | {"seq_len": lengths}
        if self.layout != "decode":
            arrays["q_offsets"] = np.cumsum([0, *new], dtype=np.int32)
        if self.layout == "packed":
            k, v = (
                np.concatenate([rows[:count] for rows, count in zip(a, lengths, strict=True)]) for a in (k, v)
            )
            return arrays | {"q": q, "k": k, "v": v, "kv_offsets": np.cumsum([0, *lengths], dtype=np.int64)}
        if self.page:
            k, v = (np.pad(a, [(0, 0), (0, -a.shape[1] % self.page), (0, 0), (0, 0)], "edge") for a in (k, v))
            table = rng.permutation(k.shape[0] * k.shape[1] // self.page)
            k, v = (a.reshape(len(table), self.page, *a.shape[2:])[np.argsort(table)] for a in (k, v))
            arrays["block_table"] = table.reshape(len(new), -1).astype(np.int32)
        k, v = (np.ascontiguousarray(a.swapaxes(1, 2)) for a in (k, v))
        return arrays | {"q": q, "k": k, "v": v, "seq_len": lengths}


def random_step(seed):
    """Each option is on in about a third of them."""
    rng = np.random.default_rng(seed)

    def pick(*choices):
        return choices[rng.integers(len(choices))]

    layout = pick("cache", "cache", "decode", "packed", "dense")
    has_caches, causal = layout in ("cache", "decode"), layout == "decode" or pick(True, True, False)
    queries = [pick(1, 1, 4, int(rng.integers(1, 70))) for _ in range(rng.integers(1, 5))]
    sizes, latent = pick(((32, 32), False), ((64, 64), False), ((48, 16), False), ((72, 64), True))
    step = Step(
        sequences=tuple((n, max(queries) + int(rng.lognormal(4, 1.2)) % 700) for n in queries),
        layout=layout,
        heads=pick((2, 2), (4, 1), (14, 2), (6, 3)),
        sizes=sizes,
        latent=latent,
        dtype=pick(np.float16, BF16, np.float16, np.float32),
        causal=causal,
        soft_cap=pick(0.0, 0.0, 2.0),
        key_start=pick(False, False, True),
        mask=layout != "decode" and pick(False, False, True),
        sinks=pick(False, False, True),
    )
    if causal:
        step = replace(
            step, window=pick(0, 0, int(rng.integers(1, 200))), chunk=pick(0, 0, int(rng.integers(1, 200)))
        )
    if has_caches:
        step = replace(
            step, page=pick(0, 1, 4, 8, 16, 48), fp8=pick("", "", "", "", "numbers", "one", "per_head")
        )
    return step
