"""Whole models with real shapes, on random blocks: `python -m benchmarks.model [SECTION ...]`.

llama.cpp and `start_up` need each model as a temporary file, of up to 21 GB. Times are by the host's clock,
with each token read back.
"""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

import ptxgen
from benchmarks.gguf_writer import random_matrix, write_gguf
from benchmarks.harness import Contender, Table, run_sections, time_interleaved
from benchmarks.llama_cpp_peer import LlamaCppDecoder
from benchmarks.shaped_models import SHAPED, shaped_model
from ptxgen import llm

NEW_TOKENS, PROMPT = 128, 4096
CONTEXT = PROMPT + NEW_TOKENS + 1
TOKENS = np.random.default_rng(0).integers(128000, size=CONTEXT).tolist()


@contextmanager
def model_file(model: llm.Model) -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as folder:
        yield write_gguf(Path(folder, "model.gguf"), model.metadata, model.tensors)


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


def _compare(table: Table, name: str) -> None:
    model, peer = shaped_model(name), None
    decoder = llm.Decoder(model, CONTEXT, "cuda")
    if LlamaCppDecoder.is_installed():
        with model_file(model) as path:
            peer = LlamaCppDecoder(path, CONTEXT)
    _check(decoder, peer)

    def row(case: str, held: int, count: int) -> None:
        def contender(seconds: Callable[..., float], runner: object) -> Contender:
            return Contender("", lambda: seconds(runner, held, count) * 1e6 / (count or held))

        times = time_interleaved(contender(_ours, decoder), *([contender(_theirs, peer)] if peer else []))
        us, them = 1e6 / times[0], 1e6 / times[1] if peer else float("nan")
        table.row(f"{name}, {case}", f"{us:.0f} tokens/s", f"llama.cpp {them:.0f} tokens/s", us / them)

    for held in (1, PROMPT):
        row(f"decode {NEW_TOKENS} after {held}", held, NEW_TOKENS)
    row(f"prefill {PROMPT}", PROMPT, 0)
    if peer:
        peer.close()


def speed() -> None:
    table = Table("Whole models")
    for name in SHAPED:
        _compare(table, name)
        random_matrix.cache_clear()


def print_first_token(path: str) -> None:
    """Print when the first token came, and this process's bytes on the GPU beyond the weights and caches."""
    model = llm.load(path)
    decoder = llm.Decoder(model, CONTEXT, "cuda")
    next(decoder.generate(TOKENS[:PROMPT], 1))
    now, query = time.time(), ["--query-compute-apps=pid,used_memory", "--format=csv,noheader,nounits"]
    rows = subprocess.check_output(["nvidia-smi", *query], text=True).splitlines()
    used = float(dict(row.split(",") for row in rows).get(str(os.getpid()), "nan")) * 2**20
    print(now, used - model.nbytes - decoder.plan.cache_bytes)


def start_up() -> None:
    """The time from the start of a process to its first token, with the file in the page cache."""
    table = Table("Starting a model")
    for name in SHAPED:
        with model_file(shaped_model(name)) as path, tempfile.TemporaryDirectory() as cache:
            script = f"from benchmarks.model import print_first_token; print_first_token({str(path)!r})"
            for case, must in (("cold caches", 20), ("warm", 5)):
                start, settings = time.time(), os.environ | {"CUDA_CACHE_PATH": cache}
                end, extra = map(
                    float, subprocess.check_output([sys.executable, "-c", script], env=settings).split()
                )
                table.row(
                    f"{name}, {case}", f"{end - start:.1f} s", f"at most {must} s", must / (end - start), 1
                )
        table.row(f"{name}, further memory", f"{extra / 1e9:.2f} GB", "at most 1 GB", 1e9 / extra, 1)
        random_matrix.cache_clear()


if __name__ == "__main__":
    run_sections(speed, start_up)
