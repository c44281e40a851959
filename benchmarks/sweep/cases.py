"""What a family of cases is, and the models that cases are drawn from."""

import itertools
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

OURS = "ptxgen"
ROWS = (1, 2, 4, 6, 8, 16, 24, 32, 64, 100, 256, 512, 2048, 4096)


class ModelShapes(NamedTuple):
    name: str
    hidden: int
    ffn: int
    """For a mixture of experts, that of one expert."""
    heads: int
    kv_heads: int
    """0 for latent attention (MLA), which has no heads of keys and values."""
    head_size: int
    vocabulary: int
    experts: int = 0
    top_k: int = 0

    def matrices(self) -> dict[str, tuple[int, int]]:
        """The n and k of each linear layer."""
        shapes = {
            "up": (self.ffn, self.hidden),
            "down": (self.hidden, self.ffn),
            "logits": (self.vocabulary, self.hidden),
        }
        if self.kv_heads:
            shapes["qkv"] = (self.heads + 2 * self.kv_heads) * self.head_size, self.hidden
            shapes["out"] = self.hidden, self.heads * self.head_size
        return shapes


MODELS = (
    ModelShapes("Llama-3-8B", 4096, 14336, 32, 8, 128, 128256),
    ModelShapes("Llama-3-70B", 8192, 28672, 64, 8, 128, 128256),
    ModelShapes("Qwen3-0.6B", 1024, 3072, 16, 8, 128, 151936),
    ModelShapes("Qwen3-4B", 2560, 9728, 32, 8, 128, 151936),
    ModelShapes("Qwen3-32B", 5120, 25600, 64, 8, 128, 151936),
    ModelShapes("Qwen2.5-7B", 3584, 18944, 28, 4, 128, 152064),
    ModelShapes("Phi-3-mini", 3072, 8192, 32, 32, 96, 32064),
    ModelShapes("Gemma-3-12B", 3840, 15360, 16, 8, 256, 262144),
    ModelShapes("gpt-oss-20b", 2880, 2880, 64, 8, 64, 201088, 32, 4),
    ModelShapes("Qwen3-30B-A3B", 2048, 768, 32, 4, 128, 151936, 128, 8),
    ModelShapes("Qwen3.5-35B-A3B", 2048, 512, 16, 2, 256, 248320, 256, 8),
    ModelShapes("GLM-4.7-Flash", 2048, 1536, 20, 0, 576, 154880, 64, 4),
    ModelShapes("DeepSeek-V3", 7168, 2048, 128, 0, 576, 129280, 256, 8),
)


@dataclass(frozen=True)
class SweepCase:
    kind: str
    """A format, a scheme, or whatever else tells a family's cases apart."""
    sizes: tuple[int, ...]
    """For a product, m, n and k."""
    origin: str = ""
    """The model and the layer that have this shape."""

    def __str__(self) -> str:
        return f"{self.kind}:{'x'.join(map(str, self.sizes))}"


class Entrant(NamedTuple):
    """Our op or a peer's, set up for one case."""

    check: Callable[[], None]
    """Runs it once, and raises if its numbers are wrong."""
    timer: Callable[[], Callable[[], float]]
    """Copies its buffers, and gives a function that times it afresh, in microseconds."""


@dataclass(frozen=True)
class SweepFamily:
    """Code that needs the GPU is named as "module:function", so that only the workers import it."""

    name: str
    terms: str
    """What each side's time includes."""
    kinds: Sequence[str]
    axes: Sequence[str]
    """The names of a case's sizes."""
    draw: Callable[[Sequence[str], random.Random], Iterator[SweepCase]]
    """Cases of these kinds, without end."""
    prepare: str
    """From a case and the command's options to the inputs that all entrants share."""
    entrants: Mapping[str, str]
    """From those inputs to an `Entrant`, for `OURS` and for each peer."""
    footprint: Callable[[SweepCase], float] | None = None
    """The bytes of GPU memory that checking a case takes, if that can be a large part of a card's."""

    def cases(self, seed: int, count: int) -> list[SweepCase]:
        """More cases of one seed begin with the same ones."""
        return list(itertools.islice(self.draw(self.kinds, random.Random(f"{self.name} {seed}")), count))


def dealt(values: Sequence[Any], rng: random.Random) -> Iterator[Any]:
    """Values without end, each once before any comes again, so that a short draw misses none."""
    while True:
        yield from rng.sample(values, len(values))
