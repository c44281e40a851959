"""Our plugin beside vLLM's own GPTQ kernels: `python -m benchmarks.vllm_speed [FOLDER]`.

It writes four random models with real shapes, 47 GB in all, to a temporary folder, or to FOLDER unless they
are there. Five engines then share a card of 80 GB, and are timed in turn by the host's clock.
"""

import multiprocessing
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping
from concurrent.futures import Future, ProcessPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.harness import ROUNDS, Table
from benchmarks.vllm_models import LLAMA_3_8B, QWEN3_30B_A3B, write_gptq, write_q4_k_m
from ptxgen import PtxgenError

BATCHES, SHORT_PROMPT, NEW_TOKENS, LONG_PROMPT = (1, 8, 64), 32, 128, 4096
CASES = (*(f"decode, batch {batch}" for batch in BATCHES), f"prefill {LONG_PROMPT}")
MODELS = {
    "llama-q4_k_m": (write_q4_k_m, LLAMA_3_8B),
    "llama-gptq": (write_gptq, LLAMA_3_8B),
    "qwen-q4_k_m": (write_q4_k_m, QWEN3_30B_A3B),
    "qwen-gptq": (write_gptq, QWEN3_30B_A3B),
}
ENGINES = {  # the model, and whether it runs on our kernels
    "Llama-3-8B Q4_K_M": ("llama-q4_k_m/model.gguf", True),
    "Llama-3-8B GPTQ": ("llama-gptq", True),
    "Qwen3-30B-A3B Q4_K_M": ("qwen-q4_k_m/model.gguf", True),
    "vLLM's Llama": ("llama-gptq", False),
    "vLLM's Qwen": ("qwen-gptq", False),
}
TARGETS = {  # the peer, and the ratio that each case must reach
    "Llama-3-8B Q4_K_M": ("vLLM's Llama", (1.6, 1.3, 1.1, 1.0)),
    "Llama-3-8B GPTQ": ("vLLM's Llama", (1.15, 1.15, 1.0, 0.9)),
    "Qwen3-30B-A3B Q4_K_M": ("vLLM's Qwen", (1.15, 1.15, 1.0, 0.9)),
}
_MAX_ERROR = 0.05
"""The mean difference of two log-probabilities in bf16. Another model's differ by about 1."""


def _write(folder: Path, name: str) -> None:
    write, config = MODELS[name]
    if not (folder / name / "config.json").exists():  # it is written last
        write(folder / name, config)


def write_models(folder: Path) -> None:
    with ProcessPoolExecutor(len(MODELS)) as pool:
        list(pool.map(_write, [folder] * len(MODELS), MODELS))


# These run in an engine's own process.

_engine: Any = None


def start(model: Path, is_ours: bool, options: Mapping[str, Any]) -> None:
    global _engine
    os.environ |= {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1"}
    os.environ["VLLM_PLUGINS"] = "gguf,ptxgen" if is_ours else ""
    import vllm

    _engine = vllm.LLM(
        str(model),
        quantization="ptxgen" if is_ours and model.is_dir() else None,
        skip_tokenizer_init=True,
        enable_prefix_caching=False,
        max_model_len=LONG_PROMPT + 16,
        max_num_batched_tokens=LONG_PROMPT,
        max_num_seqs=max(BATCHES),
        compilation_config={"cudagraph_capture_sizes": list(BATCHES)},
        kv_cache_memory_bytes=3 << 29,
        gpu_memory_utilization=0.01,  # only the check of free memory reads it, beside a cache of a given size
        **options,
    )


def stop() -> None:
    if _engine:
        _engine.llm_engine.engine_core.shutdown()


def _prompts(batch: int, length: int) -> list[list[int]]:
    return np.random.default_rng([batch, length]).integers(100_000, size=(batch, length)).tolist()


def generate(prompts: list[list[int]], count: int, **options: Any) -> Any:
    import vllm

    settings = vllm.SamplingParams(
        temperature=0, max_tokens=count, ignore_eos=True, detokenize=False, **options
    )
    return _engine.generate([{"prompt_token_ids": ids} for ids in prompts], settings, use_tqdm=False)


def _seconds(prompts: list[list[int]], count: int) -> float:
    started = time.perf_counter()
    generate(prompts, count)
    return time.perf_counter() - started


def tokens_per_second() -> list[float]:
    """For each of the `CASES`. Decoding is what the tokens after the first add to a request's time."""
    rates = []
    for batch in BATCHES:
        prompts = _prompts(batch, SHORT_PROMPT)
        rates.append(batch * NEW_TOKENS / (_seconds(prompts, 1 + NEW_TOKENS) - _seconds(prompts, 1)))
    return [*rates, LONG_PROMPT / _seconds(_prompts(1, LONG_PROMPT), 1)]


def _chosen(steps: list[Any], ids: list[int]) -> list[float]:
    return [step[token].logprob for step, token in zip(steps, ids, strict=True)]


def log_probabilities(prompt: list[int]) -> list[float]:
    return _chosen(generate([prompt], 1, prompt_logprobs=0)[0].prompt_logprobs[1:], prompt[1:])


def decode_error() -> float:
    """Prefill and decode share no product kernel, so each checks the other."""
    errors = []
    for batch in BATCHES:
        request = generate(_prompts(batch, SHORT_PROMPT), 16, logprobs=0)[-1]
        ids, steps = list(request.outputs[0].token_ids), request.outputs[0].logprobs
        again = log_probabilities(request.prompt_token_ids + ids)[-len(ids) :]
        errors.append(np.abs(np.subtract(_chosen(steps, ids), again)).mean())
    return float(np.max(errors))


# These run in the parent.


@contextmanager
def engine(model: Path, is_ours: bool, **options: Any) -> Iterator[tuple[ProcessPoolExecutor, Future[None]]]:
    """A process, and the start of the engine in it."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        try:
            yield process, process.submit(start, model, is_ours, options)
        finally:
            process.submit(stop)


def check(processes: Mapping[str, ProcessPoolExecutor]) -> None:
    errors = {f"{name}, decode and prefill": each.submit(decode_error) for name, each in processes.items()}
    found = {name: error.result() for name, error in errors.items()}
    ours, theirs = (
        processes[name].submit(log_probabilities, _prompts(1, 256)[0]).result()
        for name in ("Llama-3-8B GPTQ", "vLLM's Llama")
    )
    found["GPTQ, ours and vLLM's"] = np.abs(np.subtract(ours, theirs)).mean()
    for name, error in found.items():
        print(f"{name}: log-probabilities differ by {error:.1e}.", flush=True)
    if not all(error < _MAX_ERROR for error in found.values()):
        raise PtxgenError("the log-probabilities disagree, so nothing was timed.")


def compare(processes: Mapping[str, ProcessPoolExecutor]) -> None:
    for warming in [each.submit(tokens_per_second) for each in processes.values()]:
        warming.result()
    rounds: dict[str, list[list[float]]] = {name: [] for name in processes}
    for _ in range(ROUNDS):
        for name, process in processes.items():
            rounds[name].append(process.submit(tokens_per_second).result())
    rates = {
        name: [statistics.median(case) for case in zip(*each, strict=True)] for name, each in rounds.items()
    }
    table = Table("Tokens/s inside vLLM")
    for name, (peer, musts) in TARGETS.items():
        for case, us, them, must in zip(CASES, rates[name], rates[peer], musts, strict=True):
            table.row(f"{name}, {case}", f"{us:,.0f}", f"vLLM's GPTQ {them:,.0f}", us / them, must)


def main() -> None:
    with ExitStack() as stack:
        folder = Path(
            sys.argv[1] if len(sys.argv) > 1 else stack.enter_context(tempfile.TemporaryDirectory())
        )
        write_models(folder)
        engines = {
            name: stack.enter_context(engine(folder / model, ours)) for name, (model, ours) in ENGINES.items()
        }
        for _, started in engines.values():
            started.result()
        processes = {name: process for name, (process, _) in engines.items()}
        check(processes)
        compare(processes)


if __name__ == "__main__":
    main()
