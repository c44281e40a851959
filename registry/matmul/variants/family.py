"""What every variant's parameters have in common: they describe a `Matmul`."""

from typing import Any, Protocol, TypeVar

from ptxgen.options import flag, parsed
from ptxgen.registry.matmul import reference as host
from ptxgen.registry.matmul.build import matmul
from ptxgen.registry.matmul.config import GemmConfig
from ptxgen.registry.matmul.heuristics import ranked
from ptxgen.registry.matmul.problem import Matmul
from ptxgen.variant import Family


class FrontEnd(Protocol):
    @property
    def matmul(self) -> Matmul: ...


P = TypeVar("P", bound=FrontEnd)


def matmul_family(parameters: type[P], *, counts_flops: bool = True, is_tunable: bool = True) -> Family[P]:
    """Make the family of a front end. Where memory sets the speed, `bench` should not count FLOPs."""
    return Family(
        parameters,
        lambda b, p: matmul(b, p.matmul),
        lambda p, /, **inputs: host.reference(p.matmul, **inputs),
        lambda p, rng: host.sample(p.matmul, rng),
        lambda p: host.limit(p.matmul),
        (lambda p: p.matmul.flops) if counts_flops else None,
        (lambda p, target: ranked(p.matmul, target)) if is_tunable else None,
    )


def fast_accumulation_option() -> bool:
    help = "let FP8 products add up in Hopper's tensor cores, which is quicker but drops low bits"
    return flag(False, help)


def is_auto(given: object) -> bool:
    return given is None or str(given).strip().lower() == "auto"


def config_option(example: str) -> GemmConfig | None:
    """Declare a kernel's parameter `config`."""

    def parse(given: Any) -> GemmConfig | None:
        return None if is_auto(given) else GemmConfig.parse(given)

    return parsed(None, f"such as {example}; by default the cost model's pick", parse)
