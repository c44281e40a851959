"""The families of `ops.linear`. A case's sizes are m, n and k."""

import random
from collections.abc import Iterator, Mapping, Sequence

from benchmarks.sweep.cases import MODELS, OURS, ROWS, SweepCase, SweepFamily, dealt
from ptxgen.formats import FORMATS, QuantizedFormat
from ptxgen.mixed import Layer

SCALED = {
    "int4-g32": "weights=int4,group=32,scales=bf16",
    "int4-g128": "weights=int4,group=128,scales=bf16",
    "w4a16-mxfp4": "weights=e2m1,group=32,scales=e8m0",
    "w4a16-nvfp4": "weights=e2m1,group=16,scales=e4m3,tensor_scale",
    "w8a16": "weights=int8,scales=bf16",
    "w4a8-fp8": "weights=int4,group=128,scales=bf16,activations=e4m3",
    "w4a8-int8": "weights=int4,group=128,scales=bf16,activations=int8",
}
SCHEMES = SCALED | {"block-fp8": "weights=e4m3,activations=e4m3,scales=f32,group=128,block=128,x_group=128"}

_WITHOUT_PEER = ("tq1_0", "tq2_0")
"""llama.cpp has no CUDA kernel for these."""
_GGUF = [
    name for name, kind in FORMATS.items() if isinstance(kind, QuantizedFormat) and name not in _WITHOUT_PEER
]

MAX_LOGITS_ROWS = 256
"""A server takes the logits of one token for each sequence, never those of a whole prefill."""


def k_multiple(kind: str) -> int:
    """Checkpoints hold whole blocks and groups."""
    return (Layer.parse(SCHEMES[kind]).group or 1) if kind in SCHEMES else FORMATS[kind].block


def _draw(kinds: Sequence[str], rng: random.Random) -> Iterator[SweepCase]:
    for kind, m in zip(dealt(kinds, rng), dealt(ROWS, rng), strict=True):
        multiple = k_multiple(kind)
        yield rng.choice(
            [
                SweepCase(kind, (m, n, k), f"{model.name} {layer}")
                for model in MODELS
                for layer, (n, k) in model.matrices().items()
                if k % multiple == 0 and (layer != "logits" or m <= MAX_LOGITS_ROWS)
            ]
        )


def _family(name: str, terms: str, kinds: Sequence[str], peers: Mapping[str, str]) -> SweepFamily:
    entrants = {OURS: "benchmarks.sweep.products:linear"}
    entrants |= {peer: f"benchmarks.sweep.matmul_peers:{function}" for peer, function in peers.items()}
    return SweepFamily(name, terms, kinds, "mnk", _draw, "benchmarks.sweep.products:prepare", entrants)


MATMUL_FAMILIES = (
    _family(
        "gguf",
        "x and y are f32, and each side's time includes narrowing or quantising x.",
        _GGUF,
        {"llama.cpp": "llama_cpp"},
    ),
    _family(
        "scaled",
        "x and y are bf16. For W4A8, each side's time includes its own quantising of x.",
        list(SCALED),
        {"humming": "humming"},
    ),
    _family(
        "fp8",
        "x and y are bf16. The peers have no kernel that quantises x, so their times include `ops.quantize`.",
        ["block-fp8"],
        {"DeepGEMM": "deep_gemm", "cuBLASLt": "cublaslt"},
    ),
    _family("bf16", "x, w and y are bf16.", ["bf16"], {"cuBLAS": "cublas"}),
)
