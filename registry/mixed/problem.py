"""What a mixed-precision GEMM is asked to work out, and how: the layer, the computation and the tuning."""

from dataclasses import dataclass
from typing import Any

from ptxgen import epilogue as ep
from ptxgen.errors import UsageError
from ptxgen.names import fold
from ptxgen.options import choice, count, flag, parsed
from ptxgen.registry.gemm.config import GemmConfig
from ptxgen.registry.quantize.layer import Layer
from ptxgen.registry.quantize.settings import Settings


@dataclass(frozen=True)
class Computation(Settings):
    """Which rows meet which weights, and what is promised of the sums."""

    form: str = choice(
        "dense",
        "how the rows of x are laid out",
        ("dense", "indexed", "contiguous", "masked"),
    )
    f16_sums: bool = flag(False, "sum in f16 for a step at a time, which is quicker on consumer cards")
    batch_invariant: bool = flag(False, "a row's bits do not depend on how many rows there are")


@dataclass(frozen=True)
class MixedConfig(Settings):
    """The tuning, spelt as the dense GEMM's is: `mma,tile=64x128x128,stages=3,part=64x32,blocks=2`."""

    schedule: GemmConfig = parsed(
        GemmConfig("mma", 64, 64, 128, 3, 32, 32), "the dense GEMM's configuration", GemmConfig.parse
    )
    blocks: int = count(1, "the blocks that a multiprocessor must have room for", at_most=16)

    @classmethod
    def _pairs(cls, text: str) -> list[tuple[str, Any]]:
        pairs = super()._pairs(text)
        own = [pair for pair in pairs if fold(pair[0]) == "blocks"]
        shared = [
            name if value is True else f"{name}={value}" for name, value in pairs if (name, value) not in own
        ]
        return [("schedule", ",".join(shared)), *own]

    def __str__(self) -> str:
        return super().__str__().removeprefix("schedule=")


def is_for_few_rows(c: GemmConfig) -> bool:
    """On `mma`, the weights are the 16-row operand only in `few_rows/`."""
    return c.engine == "mma" and c.swap


def _parse_config(given: object) -> MixedConfig | None:
    if given is None or str(given).strip().lower() == "auto":
        return None
    return MixedConfig(given) if isinstance(given, GemmConfig) else MixedConfig.parse(given)


@dataclass(frozen=True)
class MixedGemm:
    m: int = count(128, "the most rows of x and y; any fewer will do at run time")
    layer: Layer = parsed(Layer(group=128), "such as n=4096,k=4096,weights=int4,group=128", Layer.parse)
    computation: Computation = parsed(
        Computation(), "such as form=indexed,batch_invariant", Computation.parse
    )
    epilogue: ep.Epilogue = ep.option()
    constant_weights: bool = flag(
        False, "no kernel in flight writes the weights, scales or zeros, so they may be read early"
    )
    config: MixedConfig | None = parsed(
        None, "such as mma,tile=64x128x128,part=64x32; by default the cost model's pick", _parse_config
    )

    def __post_init__(self) -> None:
        layer, form, outputs = self.layer, self.computation.form, self.tail.graph.outputs.values()
        refusals = {
            "a layer with experts needs the form indexed, contiguous or masked.": layer.experts
            and form == "dense",
            f"the form {form} needs a layer with experts.": form in ("contiguous", "masked")
            and not layer.experts,
            "f16_sums is for f16 activations.": self.computation.f16_sums and layer.activations != "f16",
            "the layer has a bias, so an epilogue must read `bias`, as gelu(acc + bias) does.": layer.bias
            and "bias" not in self.tail.inputs,
            "a reduction would take in the rows that belong to no expert.": layer.experts
            and any(output.reduction for output in outputs),
        }
        for reason, broken in refusals.items():
            if broken:
                raise UsageError(reason)

    @property
    def tail(self) -> ep.Epilogue:
        return (
            ep.Epilogue("acc + bias") if self.layer.bias and self.epilogue == ep.Epilogue() else self.epilogue
        )

    @property
    def is_masked(self) -> bool:
        return self.computation.form == "masked"

    @property
    def gathers(self) -> bool:
        return self.computation.form == "indexed"

    @property
    def groups(self) -> int:
        """How many experts share out the rows by `offsets`."""
        return 0 if self.is_masked else self.layer.experts

    @property
    def batch(self) -> tuple[int, ...]:
        """The leading axis of x and y."""
        return self.layer.matrices if self.is_masked else ()

    @property
    def folds_each_step(self) -> bool:
        """Whether the matrix instructions' sums have to be scaled into f32 ones before k is through."""
        return bool(self.layer.group or self.layer.x_group or self.computation.f16_sums)

    def span(self, tile_k: int) -> int:
        """How much of k is summed between two folds."""
        return min(size for size in (self.layer.group, self.layer.x_group, tile_k) if size)

    @property
    def flops(self) -> int:
        return 2 * self.m * self.layer.n * self.layer.k * (self.layer.experts if self.is_masked else 1)
