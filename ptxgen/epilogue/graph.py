"""An epilogue as a whole: its outputs, and all that follows from them."""

import keyword
import re
from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

from ptxgen.dtypes import DType, f32
from ptxgen.epilogue.terms import (
    ACCUMULATOR,
    CONDITIONS,
    HALVES,
    REDUCTIONS,
    EpilogueError,
    Input,
    Scalar,
    Term,
    as_term,
    in_order,
)

MAX_TERMS = 256
MAX_DEPTH = 64
MAX_BUFFERS = 16

_NAME = re.compile(r"[A-Za-z][A-Za-z0-9_]{0,39}")
_RESERVED = ("acc", "inf", "out", "device", "stream")


class GraphOutput(NamedTuple):
    name: str
    value: Term
    """What is stored, added or reduced."""
    dtype: DType | None
    """None stands for the type that the kernel gives its results."""
    adds: bool = False
    reduction: str = ""
    axis: int = 1

    @property
    def span(self) -> int:
        return self.value.span or 1


class TermGraph:
    def __init__(self, results: Mapping[str, object]) -> None:
        self.results = {name: as_term(result) for name, result in results.items()}
        if max((result.depth for result in self.results.values()), default=0) > MAX_DEPTH:
            raise EpilogueError(f"an epilogue may nest {MAX_DEPTH} operations deep at most.")
        self.terms = in_order(self.results.values())
        if len(self.terms) > MAX_TERMS:
            raise EpilogueError(f"an epilogue may have {MAX_TERMS} values at most, not {len(self.terms)}.")
        self.uses = Counter([*(o for term in self.terms for o in term.operands), *self.results.values()])
        declared: list[Input] = [term.detail for term in self.terms if term.op == "input"]
        _check_names([*(source.name for source in declared), *self.results])
        self.inputs = {source.name: source for source in declared}
        """The inputs, in the order of their first use, which is that of the kernel's arguments."""
        self.outputs = {name: _output(name, result) for name, result in self.results.items()}
        if not self.outputs:
            raise EpilogueError("an epilogue needs an output.")
        self.spans = self._input_spans()
        """For each input that runs along the columns, how many of the accumulator's make one of its own."""

    @property
    def reads_accumulator(self) -> bool:
        return ACCUMULATOR in self.uses

    @property
    def span(self) -> int:
        """How many neighbouring columns one thread must hold: 2 for a gated form, else 1."""
        return 2 if any(term.op in HALVES for term in self.terms) else 1

    def switch_of(self, name: str) -> str | None:
        """The scalar that is this input's factor in its only use, so that 0 there lets it go unread."""
        for term in self.terms:
            if term.op == "scaled" and all(operand.op == "input" for operand in term.operands):
                factor, source = term.operands
                if source.detail.name == name and self.uses[source] == 1 and factor.detail.kind is Scalar:
                    return str(factor.detail.name)
        return None

    def _input_spans(self) -> dict[str, int]:
        """An input has the columns of whatever it is combined with."""
        wanted: dict[Term, set[int]] = {term: set() for term in self.terms}
        for output in self.outputs.values():
            wanted[output.value].add(output.span)
        spans = {}
        for term in reversed(self.terms):
            for operand in term.operands:
                wanted[operand] |= {1} if term.op in HALVES else wanted[term]
            if term.op == "input" and "n" in term.detail.kind.axes:
                if len(wanted[term]) > 1:
                    raise EpilogueError(
                        f"`{term.detail.name}` is used both before and after the columns are paired, "
                        "where their number differs; make it two inputs."
                    )
                spans[term.detail.name] = wanted[term].pop()
        return spans


def _output(name: str, result: Term) -> GraphOutput:
    if result.op in CONDITIONS:
        raise EpilogueError(f"`{name}` is a comparison, not a number; write `select(condition, 1, 0)`.")
    if result.op in REDUCTIONS:
        return GraphOutput(name, result.operands[0], f32, reduction=result.op, axis=result.detail)
    if result.op in ("cast", "add_into"):
        return GraphOutput(name, result.operands[0], result.detail, adds=result.op == "add_into")
    return GraphOutput(name, result, None)


def _check_names(names: list[str]) -> None:
    if len(names) > MAX_BUFFERS:
        raise EpilogueError(f"an epilogue may have {MAX_BUFFERS} inputs and outputs at most.")
    for name in names:
        if not isinstance(name, str) or not _NAME.fullmatch(name):
            raise EpilogueError(
                f"{name!r:.60} cannot name an input or an output: "
                "use up to 40 ASCII letters, digits and `_`, a letter first."
            )
        if name in _RESERVED or keyword.iskeyword(name):
            raise EpilogueError(f"the name `{name}` is reserved; choose another.")
        if names.count(name) > 1:
            raise EpilogueError(
                f"`{name}` names two things. To work in place, give the output a name of its own and pass "
                "the same array for both, or use `add_into`."
            )
