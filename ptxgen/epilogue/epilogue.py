"""An epilogue as a value: a kernel parameter that can be compared, spelt, declared and checked."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import Any, TypeAlias, Union

import numpy as np

from ptxgen.dtypes import Array, DType
from ptxgen.epilogue import reference, text
from ptxgen.epilogue.declarations import Frame
from ptxgen.epilogue.functions import ACTIVATIONS
from ptxgen.epilogue.graph import TermGraph
from ptxgen.epilogue.ready import READY_MADE
from ptxgen.epilogue.tail import Tail
from ptxgen.epilogue.terms import ACCUMULATOR, EpilogueError, Input, Scalar, Tensor, Term, apply, element_type
from ptxgen.epilogue.tracing import trace
from ptxgen.options import parsed
from ptxgen.ptx import Builder
from ptxgen.utils.names import look_up

EpilogueLike: TypeAlias = Union["Epilogue", str, Callable[..., Any], None]

_NUMBERED_ACTIVATIONS = {"0": "none", "1": "relu", "2": "gelu"}
_BYTE_LIMIT = 2e-2
"""An 8-bit result is compared with a rounded reference. This lets a rare near-tie round the other way."""


class Epilogue:
    """Made from a Python function, a ready-made one's name or an expression. `str` gives an expression."""

    def __init__(self, source: EpilogueLike | TermGraph = None) -> None:
        self.graph: TermGraph = _graph_of(source)
        self._text: str = source._text if isinstance(source, Epilogue) else text.spell(self.graph)

    @property
    def inputs(self) -> Mapping[str, Input]:
        return self.graph.inputs

    @property
    def outputs(self) -> tuple[str, ...]:
        return tuple(self.graph.outputs)

    @property
    def span(self) -> int:
        """How many of the accumulator's columns make one of the result: 2 for a gated form, else 1."""
        return self.graph.span

    def renamed(self, **names: str) -> Epilogue:
        """A copy with other names for inputs and outputs, as in `renamed(y="q", bias="bias_q")`."""
        return self._with(names, {})

    def typed(self, **dtypes: object) -> Epilogue:
        """A copy with these element types for the inputs and outputs that state none."""
        return self._with({}, {name: element_type(dtype) for name, dtype in dtypes.items()})

    def reading(self, name: str) -> Epilogue:
        """A copy that reads a tensor of this name instead of the accumulator."""
        return self._with({}, {}, apply("input", detail=Input(name, Tensor)))

    def after(self, first: EpilogueLike) -> Epilogue:
        """A copy that reads the one output of `first` instead of the accumulator."""
        (result,) = _graph_of(first).results.values()
        return self._with({}, {}, result)

    def declare(self, b: Builder, **frame: Any) -> Tail:
        """Add the inputs and outputs to a kernel's arguments. The keywords are the fields of `Frame`."""
        return Tail(b, self.graph, Frame(**frame))

    def reference(
        self, acc: Array, inputs: Mapping[str, Any], groups: Array | None = None
    ) -> dict[str, Array]:
        """Each output, in float64. `acc` is [n], [m, n] or [batch, m, n]; `groups` holds each row's group."""
        return reference.evaluate(self.graph, acc, inputs, groups)

    def sample(self, rng: np.random.Generator) -> dict[str, float]:
        """Seeded values of the scalars, in rising order, so that `low` lies below `high`."""
        names = [name for name, source in self.inputs.items() if source.kind is Scalar]
        values = np.sort(rng.uniform(0.25, 2, len(names)).astype(np.float32))
        return dict(zip(names, values.tolist(), strict=True))

    def limits(self, dtype: DType, at_least: float = 0.0) -> dict[str, float]:
        """The error to allow in each output, given the kernel's result type and its accumulator's error."""
        from ptxgen.checking import limit_for

        types = {name: output.dtype or dtype for name, output in self.graph.outputs.items()}
        return {
            name: max(at_least, _BYTE_LIMIT if t.bits == 8 else limit_for(t)) for name, t in types.items()
        }

    def _with(
        self, names: Mapping[str, str], dtypes: Mapping[str, DType], accumulator: Term = ACCUMULATOR
    ) -> Epilogue:
        terms: dict[Term, Term] = {}
        for term in self.graph.terms:
            detail = term.detail
            if term.op == "input":
                name, kind, dtype = detail
                detail = Input(names.get(name, name), kind, dtype or dtypes.get(name))
            rebuilt = apply(term.op, *(terms[operand] for operand in term.operands), detail=detail)
            terms[term] = accumulator if term is ACCUMULATOR else rebuilt
        results = {}
        for name, output in self.graph.outputs.items():
            result = terms[self.graph.results[name]]
            if name in dtypes and output.dtype is None:
                result = apply(
                    "add_into" if output.adds else "cast", terms[output.value], detail=dtypes[name]
                )
            results[names.get(name, name)] = result
        return Epilogue(TermGraph(results))

    def __str__(self) -> str:
        return self._text

    def __repr__(self) -> str:
        return f"Epilogue({self._text!r})"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Epilogue) and self._text == other._text

    def __hash__(self) -> int:
        return hash(self._text)

    def __reduce__(self) -> tuple[Any, ...]:
        return Epilogue, (self._text,)


def _graph_of(source: EpilogueLike | TermGraph) -> TermGraph:
    if isinstance(source, Epilogue):
        return source.graph
    if isinstance(source, TermGraph):
        return source
    if source is None or isinstance(source, str):
        return _read("acc" if source is None else source)
    return trace(source)


@lru_cache(maxsize=256)
def _read(spelling: str) -> TermGraph:
    word = spelling.strip().removeprefix("\ufeff")
    is_name = all(part.isidentifier() and part not in ("acc", "gate", "up") for part in word.split("-"))
    return text.parse(look_up("epilogue", word, READY_MADE) if is_name else spelling)


def option(default: str = "acc") -> Epilogue:
    """A dataclass field for the epilogue of a kernel that has an accumulator."""

    def parse(given: Any) -> Epilogue:
        epilogue = Epilogue(given)
        if not epilogue.graph.reads_accumulator:
            raise EpilogueError("the epilogue never uses the accumulator, `acc`.")
        return epilogue

    return parsed(
        Epilogue(default), "a ready-made epilogue's name, or an expression: gelu(acc + bias)", parse
    )


def activation_option(default: str) -> str:
    """A dataclass field for an activation, whose values are keys of `ACTIVATIONS`."""
    names = {"none": "identity", **{name: name for name in ACTIVATIONS}}

    def parse(given: Any) -> str:
        spelling = str(getattr(given, "__name__", given)).strip()
        return look_up("activation", _NUMBERED_ACTIVATIONS.get(spelling, spelling), names)

    return parsed(
        names[default], "applied to each result; 0, 1 and 2 mean none, relu and gelu", parse, [*names]
    )
