"""How a kernel is described: a family holds the code, and a variant is one named preset of it."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Generic, TypeVar

import numpy as np

from ptxgen.dtypes import Array
from ptxgen.errors import UsageError
from ptxgen.options import Option, options_of
from ptxgen.ptx import Builder
from ptxgen.targets import Target
from ptxgen.utils.names import look_up

P = TypeVar("P")


@dataclass(frozen=True)
class Family(Generic[P]):
    parameters: type[P]
    """A frozen dataclass with fields from `ptxgen.options`. Its `__post_init__` refuses bad combinations."""
    build: Callable[[Builder, P], None]
    reference: Callable[..., Array | Mapping[str, Array]]
    """`reference(p, **inputs)` gives the one output, or all by name. Float inputs arrive as float64, with
    their row axis even if the caller left it out."""
    sample: Callable[[P, "np.random.Generator"], Mapping[str, Any]] | None = None
    """Inputs and run-time sizes for `verify`. Buffers that it leaves out are drawn at random."""
    limit: Callable[[P], float | Mapping[str, float]] | None = None
    """The error that `verify` allows, for all outputs or by name. By default it follows the output's type."""
    flops: Callable[[P], int] | None = None
    """The floating-point operations of a launch, which `bench` reports for a compute-bound kernel."""
    configurations: Callable[[P, Target], Sequence[Any]] | None = None
    """For `tune`: the values that its `config` parameter may take, the most promising first."""
    prepare: Callable[[P, Array], Array] | None = None
    """For a kernel that wants its weights in a layout of its own: makes that from the stored rows."""


@dataclass(frozen=True)
class Variant:
    name: str
    """The variant's name in CamelCase, as `KernelType` has it."""
    family: Family[Any]
    takes: Sequence[str | Option]
    """The family's parameters that users may set, and any options of the variant's own."""
    maths: str
    schedule: str
    """Variants of one family that give the same words here share a schedule, and `list` says so."""
    preset: Mapping[str, Any] = field(default_factory=dict)
    """Values of the family's parameters: fixed ones, other defaults for those in `takes`, or functions that
    work one out from the dict of the user's options."""

    @cached_property
    def slug(self) -> str:
        """The name in snake case, which is also the PTX entry's."""
        return re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=[^_])(?=[A-Z][a-z]|Q\d)", "_", self.name).lower()

    @cached_property
    def options(self) -> dict[str, Option]:
        declared = options_of(self.family.parameters)
        if unknown := [taken for taken in self.takes if isinstance(taken, str) and taken not in declared]:
            raise UsageError(
                f"{self.name} takes `{unknown[0]}`, but its family has no such option. "
                "Declare the field with a function of `ptxgen.options`, such as `count`."
            )
        options = [
            replace(declared[taken], default=self.preset.get(taken, declared[taken].default))
            if isinstance(taken, str)
            else taken
            for taken in self.takes
        ]
        return {option.name: option for option in options}

    def read_options(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """A value for every option, from those given and the defaults."""
        chosen: dict[str, Any] = {}
        for spelling, value in given.items():
            option = look_up(f"{self.name} parameter", spelling, self.options)
            if option.name in chosen:
                raise UsageError(f"{option.name} is given twice.")
            chosen[option.name] = option.read(value)
        return {name: chosen.get(name, option.default) for name, option in self.options.items()}

    def parameters(self, options: Mapping[str, Any]) -> Any:
        """The family's parameters for the result of `read_options`."""
        preset = {name: value(options) if callable(value) else value for name, value in self.preset.items()}
        chosen = {name: options[name] for name in self.takes if isinstance(name, str)}
        return self.family.parameters(**{**preset, **chosen})
