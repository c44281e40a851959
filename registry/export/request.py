"""A kernel that somebody asked for, in a spec or on the command line, before it is built."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from ptxgen.errors import PtxgenError
from ptxgen.kernel import Kernel
from ptxgen.options import spell
from ptxgen.registry.catalog import build
from ptxgen.variant import Variant


@dataclass(frozen=True)
class Request:
    variant: Variant
    options: Mapping[str, Any] = field(default_factory=dict)
    """The parameters that were given. The others take their defaults."""
    target: str = "sm_80"
    id: str = ""
    """The stem of its files' names."""
    where: str = field(default="", compare=False)
    """The file and line that asked for it."""

    def build(self) -> Kernel:
        with located(self.where):
            return build(self.variant, target=self.target, **self.options)

    def __str__(self) -> str:
        options = (f"{name}={spell(value)}" for name, value in self.options.items())
        return " ".join([self.variant.name, *options])


@contextmanager
def located(where: str) -> Iterator[None]:
    """Prefix the message of any `PtxgenError` with `where`, such as a spec's file and line."""
    try:
        yield
    except PtxgenError as error:
        if where:
            error.args = (f"{where}: {error}",)
        raise
