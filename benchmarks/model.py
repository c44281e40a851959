"""Llama-3-8B's shapes in Q4_K_M, on random blocks: `python -m benchmarks.model [SECTION ...]`.

It writes the model to a temporary file of 5 GB. Times are by the host's clock, with each token read back.
"""

import atexit
import functools
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

import ptxgen
from benchmarks.gguf_writer import finer_format, random_matrix, write_gguf
from benchmarks.harness import Contender, Table, run_sections, time_interleaved
from benchmarks.llama_cpp_peer import LlamaCppDecoder
from ptxgen import llm

LAYERS, HIDDEN, FEED_FORWARD, KV, VOCABULARY = 32, 4096, 14336, 1024, 128256
NEW_TOKENS, PROMPT, LONG_PROMPT = 128, 512, 4096
CONTEXT = LONG_PROMPT + NEW_TOKENS + 1
CACHED_TOKEN_BYTES = LAYERS * 2 * KV * 2
TOKENS = np.random.default_rng(0).integers(VOCABULARY, size=CONTEXT).tolist()


@functools.cache
def model_file() -> Path:
    ones = llm.Tensor("f32", (HIDDEN,), np.ones(HIDDEN, np.float32))
    tensors = {
        "token_embd.weight": random_matrix("q4_k", VOCABULARY, HIDDEN),
        "output_norm.weight": ones,
        "output.weight": random_matrix("q6_k", VOCABULARY, HIDDEN),
    }
    for i in range(LAYERS):
        finer = finer_format(i, LAYERS)
        layer = {
            "attn_norm": ones,
            "attn_q": random_matrix("q4_k", HIDDEN, HIDDEN),
            "attn_k": random_matrix("q4_k", KV, HIDDEN),
            "attn_v": random_matrix(finer, KV, HIDDEN),
            "attn_output": random_matrix("q4_k", HIDDEN, HIDDEN),
            "ffn_norm": ones,
            "ffn_gate": random_matrix("q4_k", FEED_FORWARD, HIDDEN),
            "ffn_up": random_matrix("q4_k", FEED_FORWARD, HIDDEN),
            "ffn_down": random_matrix(finer, HIDDEN, FEED_FORWARD),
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
        "vocab_size": VOCABULARY,
    }
    metadata = {f"llama.{key}": size for key, size in sizes.items()}
    metadata |= {"general.architecture": "llama", "tokenizer.ggml.model": "none"}
    atexit.register(shutil.rmtree, folder := tempfile.mkdtemp())
    return write_gguf(Path(folder, "model.gguf"), metadata, tensors)


def _check(decoder: llm.Decoder, peer: LlamaCppDecoder | None) -> None:
    """Prefill and decode share no product or attention kernel, so each checks the other."""
    *prompt, last = tokens = TOKENS[:64]
    logits = [decoder.step(token) for token in tokens][-1]
    decoder.position = 0
    decoder.prefill(prompt)
    others = {"our prefill's": (decoder.step(last), 2e-2)}
    if peer:  # its int8 activations cost about 2% a layer
        others["llama.cpp's"] = peer.feed(tokens), 0.4
    for name, (other, limit) in others.items():
        error = np.linalg.norm(other - logits) / np.linalg.norm(logits)
        print(f"Our decoded logits differ from {name} by {error:.1e}.", flush=True)
        if not error < limit:
            raise ptxgen.PtxgenError("the logits disagree, so nothing was timed.")


def _ours(decoder: llm.Decoder, held: int, count: int) -> float:
    """Seconds for `count` tokens after the first, or with none for the prompt and its first token."""
    list(decoder.generate(TOKENS[:held], 1 + count))
    return decoder.times[-1] - decoder.times[1 if count else 0]


def _theirs(peer: LlamaCppDecoder, held: int, count: int) -> float:
    peer.keep(0)
    start = time.perf_counter()
    peer.feed(TOKENS[:held])
    if count:
        start = time.perf_counter()
    for token in TOKENS[held : held + count]:
        peer.feed([token])
    return time.perf_counter() - start


def speed() -> None:
    model = llm.load(model_file())
    decoder = llm.Decoder(model, CONTEXT, "cuda")
    peer = LlamaCppDecoder(model_file(), CONTEXT) if LlamaCppDecoder.is_installed() else None
    _check(decoder, peer)
    table = Table("Llama-3-8B's shapes in Q4_K_M")

    def compare(case: str, held: int, count: int, must: float, aim: float) -> float:
        def contender(seconds: Callable[..., float], runner: object) -> Contender:
            return Contender("", lambda: seconds(runner, held, count) * 1e6 / (count or held))

        times = time_interleaved(contender(_ours, decoder), *([contender(_theirs, peer)] if peer else []))
        us, them = 1e6 / times[0], 1e6 / times[1] if peer else float("nan")
        table.row(case, f"{us:.0f} tokens/s", f"llama.cpp {them:.0f} tokens/s", us / them, must, aim)
        return us

    weights = model.nbytes - model.tensors["token_embd.weight"].data.nbytes
    for held in (1, LONG_PROMPT):
        case = f"decode {NEW_TOKENS} after {held}"
        us = compare(case, held, NEW_TOKENS, 1.8, 2.25)
        max_rate = ptxgen.read_ceiling() / (weights + (held + NEW_TOKENS / 2) * CACHED_TOKEN_BYTES)
        table.row(
            case, f"{us:.0f} tokens/s", f"ceiling {max_rate:.0f} tokens/s", us / max_rate, style="{:.1%}"
        )
    compare(f"prefill {PROMPT}", PROMPT, 0, 2, 3)


def print_first_token(path: str) -> None:
    """Print when the first token came, and this process's MiB on the GPU, its context included."""
    decoder = llm.Decoder(llm.load(path), CONTEXT, "cuda")
    next(decoder.generate(TOKENS[:PROMPT], 1))
    now, query = time.time(), ["--query-compute-apps=pid,used_memory", "--format=csv,noheader,nounits"]
    rows = subprocess.check_output(["nvidia-smi", *query], text=True).splitlines()
    print(now, dict(row.split(",") for row in rows).get(str(os.getpid()), "nan"))


def start_up() -> None:
    """The time from the start of a process to its first token, with the file in the page cache."""
    table, path = Table("Starting Llama-3-8B's shapes"), str(model_file())
    script = f"from benchmarks.model import print_first_token; print_first_token({path!r})"
    with tempfile.TemporaryDirectory() as cache:
        for case, must, aim in (("first token, cold caches", 20, 5), ("first token, warm", 5, 2)):
            start, settings = time.time(), os.environ | {"CUDA_CACHE_PATH": cache}
            end, used = map(
                float, subprocess.check_output([sys.executable, "-c", script], env=settings).split()
            )
            table.row(case, f"{end - start:.1f} s", f"at most {must} s", must / (end - start), 1, must / aim)
    extra = (used * 2**20 - llm.load(path).nbytes - CONTEXT * CACHED_TOKEN_BYTES) / 1e9
    table.row("GPU memory beyond weights and cache", f"{extra:.2f} GB", "at most 1 GB", 1 / extra, 1)


if __name__ == "__main__":
    run_sections(speed, start_up)
