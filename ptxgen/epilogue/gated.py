"""Gated activations, such as SwiGLU, whose gate and up need not be the accumulator's alternate columns."""

from typing import Any

from ptxgen.epilogue.epilogue import Epilogue
from ptxgen.epilogue.graph import TermGraph
from ptxgen.epilogue.terms import ACCUMULATOR, HALVES, Input, Tensor, Term, apply
from ptxgen.errors import UsageError

GATED_INPUTS = ("gate", "up")


def parse_gated(given: Any) -> Epilogue:
    """A gated epilogue that gives one value from `gate` and `up` alone."""
    epilogue = Epilogue(given)
    if not is_activation(epilogue, span=2):
        raise UsageError(
            "an activation gives one value from gate and up alone, as swiglu, geglu and relu(gate) * up do. "
            f"`{epilogue!s:.80}` does not."
        )
    return epilogue


def is_activation(epilogue: Epilogue, span: int) -> bool:
    """Whether it gives one plain value from `span` columns of the accumulator, and from nothing else."""
    first, *others = epilogue.graph.outputs.values()
    return first.span == span and not (
        others or epilogue.inputs or first.dtype or first.adds or first.reduction
    )


def applied_to(gated: Epilogue, gate: Term, up: Term) -> Epilogue:
    """The activation with these terms in the place of the accumulator's even and odd columns."""
    halves = {ACCUMULATOR: [gate, up]}
    for term in gated.graph.terms:
        if term.op in HALVES:
            halves[term] = 2 * [halves[term.operands[0]][HALVES.index(term.op)]]
        elif term is not ACCUMULATOR:
            halves[term] = [
                apply(term.op, *(halves[operand][half] for operand in term.operands), detail=term.detail)
                for half in (0, 1)
            ]
    (result,) = gated.graph.results.values()
    return Epilogue(TermGraph({"y": halves[result][0]}))


def of_two_tensors(gated: Epilogue) -> Epilogue:
    """The activation of the tensors `gate` and `up`."""
    rewritten = applied_to(gated, *(apply("input", detail=Input(name, Tensor)) for name in GATED_INPUTS))
    if len(rewritten.inputs) < len(GATED_INPUTS):
        raise UsageError(f"an activation must use both gate and up, but `{gated!s:.80}` does not.")
    return rewritten
