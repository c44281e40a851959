"""A whole model: Llama-3-8B's shapes in Q4_K_M, on random blocks. `python -m benchmarks.model`"""

import functools
import statistics
import time

import numpy as np

import ptxgen
from benchmarks.harness import Table
from ptxgen import llm

LAYERS, HIDDEN, FEED_FORWARD, KV, VOCABULARY = 32, 4096, 14336, 1024, 128256
NEW_TOKENS, PROMPT, LONG_PROMPT = 128, 512, 4096
_DISTINCT_BLOCKS = 4096


@functools.cache
def _matrix(name: str, n: int, k: int) -> llm.Tensor:
    """Layers share it on the host. On the GPU each has a copy."""
    rng, format = np.random.default_rng([n, k]), ptxgen.FORMATS[name]
    blocks = format.encode(rng.standard_normal((_DISTINCT_BLOCKS, format.block)) / np.sqrt(k))
    picks = rng.integers(_DISTINCT_BLOCKS, size=n * k // format.block)
    return llm.Tensor(name, (n, k), blocks.take(picks, axis=0).reshape(n, -1))


def llama3_8b() -> llm.Model:
    ones = llm.Tensor("f32", (HIDDEN,), np.ones(HIDDEN, np.float32))
    tensors = {
        "token_embd.weight": _matrix("q4_k", VOCABULARY, HIDDEN),
        "output_norm.weight": ones,
        "output.weight": _matrix("q6_k", VOCABULARY, HIDDEN),
    }
    eighth = LAYERS // 8
    for i in range(LAYERS):
        # Q4_K_M spends more bits on the first and last eighth of the layers, and on every third between.
        finer = "q6_k" if not eighth <= i < LAYERS - eighth or (i - eighth) % 3 == 2 else "q4_k"
        layer = {
            "attn_norm": ones,
            "attn_q": _matrix("q4_k", HIDDEN, HIDDEN),
            "attn_k": _matrix("q4_k", KV, HIDDEN),
            "attn_v": _matrix(finer, KV, HIDDEN),
            "attn_output": _matrix("q4_k", HIDDEN, HIDDEN),
            "ffn_norm": ones,
            "ffn_gate": _matrix("q4_k", FEED_FORWARD, HIDDEN),
            "ffn_up": _matrix("q4_k", FEED_FORWARD, HIDDEN),
            "ffn_down": _matrix(finer, HIDDEN, FEED_FORWARD),
        }
        tensors |= {f"blk.{i}.{name}.weight": tensor for name, tensor in layer.items()}
    sizes = {
        "block_count": LAYERS,
        "context_length": 8192,
        "embedding_length": HIDDEN,
        "feed_forward_length": FEED_FORWARD,
        "attention.head_count": 32,
        "attention.head_count_kv": 8,
        "attention.layer_norm_rms_epsilon": 1e-5,
        "rope.freq_base": 500000.0,
    }
    return llm.Model({"general.architecture": "llama"} | {f"llama.{k}": v for k, v in sizes.items()}, tensors)


def _free_bytes() -> int:
    return ptxgen.resolve_device("cuda").call("cuMemGetInfo")[0]


def _check(decoder: llm.Decoder, tokens: list[int]) -> float:
    """Prefill and decode share no product or attention kernel, so each checks the other."""
    decoder.position = 0
    by_decoding = [decoder.step(token) for token in tokens][-1]
    decoder.position = 0
    decoder.prefill(tokens[:-1])
    return float(np.linalg.norm(decoder.step(tokens[-1]) - by_decoding) / np.linalg.norm(by_decoding))


def _seconds(decoder: llm.Decoder, prompt: list[int], count: int) -> tuple[float, float]:
    """To the first token, and for each after it: by the host's clock, with each token read back."""
    firsts, laters = [], []
    for _ in range(3):
        list(decoder.generate(prompt, 1 + count))
        start, first, *later = decoder.times
        firsts.append(first - start)
        laters.append((later[-1] - first) / count)
    return statistics.median(firsts), statistics.median(laters)


def main() -> None:
    model, free = llama3_8b(), _free_bytes()
    tokens = np.random.default_rng(0).integers(VOCABULARY, size=LONG_PROMPT).tolist()
    start = time.perf_counter()
    decoder = llm.Decoder(model, LONG_PROMPT + NEW_TOKENS, "cuda")
    next(decoder.generate(tokens[:PROMPT], 1))
    print(f"From the weights on the host to the first token: {time.perf_counter() - start:.1f} s", flush=True)
    print(
        f"Prefill's logits differ from decode's by {(error := _check(decoder, tokens[:64])):.1e}", flush=True
    )
    if not error < 2e-2:
        raise ptxgen.PtxgenError("prefill and decode disagree, so neither was timed.")

    table, ceiling = Table("Llama-3-8B's shapes in Q4_K_M"), ptxgen.read_ceiling()
    weights = model.nbytes - model.tensors["token_embd.weight"].data.nbytes
    cached_token = LAYERS * 2 * KV * 2
    for held in (1, LONG_PROMPT):
        seconds = _seconds(decoder, tokens[:held], NEW_TOKENS)[1]
        least = (weights + (held + NEW_TOKENS / 2) * cached_token) / ceiling
        speeds = f"{1 / seconds:.0f} tokens/s", f"ceiling {1 / least:.0f} tokens/s"
        table.row(f"decode {NEW_TOKENS} after {held}", *speeds, least / seconds, style="{:.1%}")
    first = _seconds(decoder, tokens[:PROMPT], 1)[0]
    print(f"\nPrefill {PROMPT}, to the first token: {first * 1e3:.1f} ms, {PROMPT / first:.0f} tokens/s")
    extra = free - _free_bytes() - model.nbytes - decoder.context * cached_token
    print(f"GPU memory beyond the weights and caches: {extra / 1e9:.2f} GB")


if __name__ == "__main__":
    main()
