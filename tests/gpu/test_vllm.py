"""The real `vllm serve` on loopback, against transformers on the same dequantised weights.

ptxgen must be installed, for vLLM to find the plugin. `SMOLLM2_GGUF` names SmolLM2-135M-Instruct as a GGUF
file (docs/guides/generate.md says how to make it), with the model's config.json and tokenizer beside it.
"""

import json
import os
import re
import signal
import socket
import subprocess
import sys
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from importlib import util
from pathlib import Path

import numpy as np
import pytest

if not (util.find_spec("vllm") and util.find_spec("vllm_gguf_plugin")):
    pytest.skip("the vllm extra is not installed", allow_module_level=True)

import tokenizers
import transformers

from benchmarks.vllm_models import write_q4_k_m
from tests.unit.integrations import vllm_references as references

pytestmark = pytest.mark.slow

NEW_TOKENS, MAX_LOGPROBS, CONCURRENT = 12, 512, 32
MOE = references.MOE | {
    "num_hidden_layers": 2,
    "num_experts": 16,
    "num_experts_per_tok": 4,
    "vocab_size": 500,
}
TEXT = (
    "The river rises in the hills to the north of the town, and for most of the year it is shallow enough to "
    "cross on foot. In spring, when the snow melts, it fills the whole valley. The first bridge was built of "
    "wood in 1420, and was carried away three times before the council agreed to pay for one of stone. Today "
    "it carries a road, a railway and 2 water pipes, and visitors come from far away to walk across it. "
)
LOOPBACK = urllib.request.build_opener(urllib.request.ProxyHandler({}))


class Server:
    def __init__(self, port, log, reference):
        self.url, self.log, self.reference = f"http://127.0.0.1:{port}", log, reference

    def post(self, path, **body):
        request = urllib.request.Request(self.url + path, json.dumps(body).encode())
        request.add_header("Content-Type", "application/json")
        with LOOPBACK.open(request, timeout=120) as response:
            return json.load(response)["choices"][0]

    def is_up(self):
        with suppress(OSError), LOOPBACK.open(f"{self.url}/health", timeout=5):
            return True
        return False

    def complete(self, prompt):
        settings = {"max_tokens": NEW_TOKENS, "temperature": 0, "ignore_eos": True}
        logprobs = min(MAX_LOGPROBS, self.reference.config.vocab_size)
        named = {"logprobs": logprobs, "return_tokens_as_token_ids": True}
        return self.post("/v1/completions", prompt=prompt, **settings, **named)["logprobs"]

    def divergence(self, prompts, at_once):
        """The mean KL divergence of the generated steps. Tokens beyond the likeliest count as one."""
        with ThreadPoolExecutor(at_once) as pool:
            answers = list(pool.map(self.complete, prompts))
        divergences = []
        for prompt, answer in zip(prompts, answers, strict=True):
            logits = references.logits_of(self.reference, prompt + ids_of(answer["tokens"]))
            rows = logits[len(prompt) - 1 : -1].double().softmax(-1).numpy()
            for expected, step in zip(rows, answer["top_logprobs"], strict=True):
                shares = expected[ids_of(step)], np.exp(list(step.values()))
                p, q = (np.append(each, 1 - each.sum()).clip(1e-6) for each in shares)
                divergences.append((p * np.log(p / q)).sum())
        assert len(divergences) == NEW_TOKENS * len(prompts)
        return np.mean(divergences)


def ids_of(tokens):
    return [int(token.removeprefix("token_id:")) for token in tokens]


@contextmanager
def serving(model, make_reference, folder, *options):
    """With vLLM's compilation and CUDA graphs. bf16 logits alone would use up the allowed divergence."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", model, "--host=127.0.0.1"]
    command += [f"--port={port}", "--dtype=float16", f"--max-logprobs={MAX_LOGPROBS}", "--max-model-len=512"]
    command += ["--max-num-seqs=32", "--max-num-batched-tokens=1024", "--no-enable-prefix-caching"]
    command += ["--kv-cache-memory-bytes=200000000", "--gpu-memory-utilization=0.01", *options]
    settings = os.environ | {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1", "HF_HUB_OFFLINE": "1"}
    settings["CUDA_CACHE_PATH"] = str(folder / "jit")
    with (folder / "server.log").open("w") as log:
        process = subprocess.Popen(command, env=settings, stdout=log, stderr=log, process_group=0)
    try:
        server = Server(port, Path(log.name), make_reference())
        deadline = time.monotonic() + 600
        while not server.is_up():
            assert process.poll() is None and time.monotonic() < deadline, server.log.read_text()[-6000:]
            time.sleep(0.5)
        yield server
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def assert_matches(server, prompts):
    """The driver's cache gains a file for each kernel that it compiles."""
    cache = server.log.with_name("jit")
    before = set(cache.rglob("*"))
    alone, together = server.divergence(prompts[::8], 1), server.divergence(prompts, CONCURRENT)
    print(f"Mean KL divergence: {alone:.1e} alone, {together:.1e} among {CONCURRENT} requests.")
    assert alone < 1e-3 and together < 1e-3
    assert before and set(cache.rglob("*")) == before


def lines_of(server):
    return re.findall(r"\] ptxgen (?:\S+ )??((?:runs|leaves) [^:]*)", server.log.read_text())


def random_prompts():
    rng = np.random.default_rng(0)
    return [rng.integers(3, MOE["vocab_size"], 1 + 3 * i).tolist() for i in range(CONCURRENT)]


def with_tokenizer(folder):
    words = tokenizers.models.WordLevel({f"w{i}": i for i in range(MOE["vocab_size"])}, "w0")
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizers.Tokenizer(words)).save_pretrained(folder)


def test_smollm2(tmp_path):
    if "SMOLLM2_GGUF" not in os.environ:
        pytest.skip("SMOLLM2_GGUF is not set")
    path = Path(os.environ["SMOLLM2_GGUF"])
    ids = tokenizers.Tokenizer.from_file(str(path.with_name("tokenizer.json"))).encode(TEXT * 2).ids
    with serving(path, lambda: references.from_gguf(path), tmp_path) as server:
        assert lines_of(server) == ["runs 1 embedding, 120 linear layers, 1 head"]
        question = [{"role": "user", "content": "What is the capital of France?"}]
        answer = server.post("/v1/chat/completions", messages=question, temperature=0, max_tokens=24)
        print(answer["message"]["content"])
        assert "Paris" in answer["message"]["content"]
        assert_matches(server, [ids[i : 3 * i + 1] for i in range(CONCURRENT)])


def test_a_random_moe(tmp_path):
    path = write_q4_k_m(tmp_path / "model", MOE, repeat=False)
    with_tokenizer(path.parent)
    with serving(path, lambda: references.from_gguf(path), tmp_path) as server:
        assert lines_of(server) == ["runs 1 embedding, 4 linear layers, 2 MoE layers, 1 head"]
        assert_matches(server, random_prompts())


@pytest.mark.parametrize("quantization", [references.ACT_ORDER, references.AWQ], ids=["gptq", "awq"])
def test_a_random_moe_checkpoint(quantization, tmp_path):
    reference = references.write_checkpoint(path := tmp_path / "model", MOE, quantization)
    with_tokenizer(path)
    with serving(path, lambda: reference, tmp_path, "--quantization=ptxgen") as server:
        assert lines_of(server) == ["runs 4 linear layers, 2 MoE layers"]
        assert_matches(server, random_prompts())
