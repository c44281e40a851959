"""Turning a Python function into a graph, by calling it once on symbolic values."""

import ast
import inspect
import traceback
from collections.abc import Callable, Mapping
from typing import Any

from ptxgen.epilogue.graph import TermGraph
from ptxgen.epilogue.terms import ACCUMULATOR, KINDS, EpilogueError, Input, Term, apply, users_line
from ptxgen.epilogue.text import check_inputs, declared_by, undeclared, usual


def trace(function: Callable[..., Any]) -> TermGraph:
    """An error in one step is reported at that step's line, and any other at the function's first line."""
    code = getattr(function, "__code__", None)
    definition = f"{code.co_filename}:{code.co_firstlineno}" if code else users_line()
    try:
        signature = inspect.signature(function)
        arguments = _arguments(signature)
    except EpilogueError as error:
        raise EpilogueError(error.cause, definition) from None
    except (TypeError, ValueError):
        raise EpilogueError("an epilogue is a Python function, a name or an expression.") from None
    call = inspect.BoundArguments(signature, arguments)
    try:
        results = function(*call.args, **call.kwargs)
    except (TypeError, AttributeError) as error:  # such as `math.exp(acc)`, `acc[0]` or `acc.sum()`
        frames = traceback.extract_tb(error.__traceback__)
        locations = [f"{f.filename}:{f.lineno}" for f in frames if code and f.filename == code.co_filename]
        raise EpilogueError(
            f"this cannot be fused ({error}); use operators and the functions of `ptxgen.epilogue`.",
            locations[-1] if locations else definition,
        ) from error
    try:
        if not isinstance(results, Term | Mapping):
            raise EpilogueError("an epilogue returns a value, or a dict of values by output name.")
        graph = TermGraph(results if isinstance(results, Mapping) else {"y": results})
        check_inputs(arguments, graph)
    except EpilogueError as error:
        raise EpilogueError(error.cause, definition) from None
    return graph


def _arguments(signature: inspect.Signature) -> dict[str, Term]:
    arguments = {}
    for position, (name, parameter) in enumerate(signature.parameters.items()):
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            raise EpilogueError("an epilogue names each of its inputs, and takes no `*` or `**` parameter.")
        if source := _declared(name, parameter.annotation):
            arguments[name] = apply("input", detail=source)
        elif parameter.default is not parameter.empty:
            continue
        elif (term := usual(name)) is not None:
            arguments[name] = term
        elif position == 0:
            arguments[name] = ACCUMULATOR
        else:
            raise undeclared(name)
    return arguments


def _declared(name: str, annotation: object) -> Input | None:
    if isinstance(annotation, str):  # as under `from __future__ import annotations`
        try:
            return declared_by(name, ast.parse(annotation, mode="eval").body)
        except SyntaxError:
            return None
    if isinstance(annotation, Input):
        return annotation._replace(name=name)
    return next((Input(name, kind) for kind in KINDS.values() if annotation is kind), None)
