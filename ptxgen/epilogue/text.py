"""Epilogues as text. It is Python's syntax, read node by node from a fixed list and never evaluated."""

import ast
import inspect
import math
import operator
import warnings
from collections.abc import Callable, Mapping
from typing import Any

from ptxgen.epilogue.functions import FUNCTIONS, even, odd
from ptxgen.epilogue.graph import MAX_DEPTH, TermGraph
from ptxgen.epilogue.terms import (
    ACCUMULATOR,
    KINDS,
    REDUCTIONS,
    EpilogueError,
    Input,
    PerColumn,
    Scalar,
    Tensor,
    Term,
    apply,
    as_term,
    element_type,
)
from ptxgen.errors import UsageError
from ptxgen.utils.names import look_up

MAX_EXPRESSION_LENGTH = 32768
"""The limit in characters. Even the largest graph's text is shorter, so every epilogue can be read back."""

# The names that need no declaration.
_USUAL_KINDS = {"bias": PerColumn, "residual": Tensor, "alpha": Scalar, "beta": Scalar}
_ACCUMULATORS = {"acc": ACCUMULATOR, "gate": even(ACCUMULATOR), "up": odd(ACCUMULATOR)}

_OPERATORS: dict[type[ast.AST], Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.BitAnd: operator.and_,
    ast.BitOr: operator.or_,
    ast.USub: operator.neg,
    ast.Invert: operator.invert,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
}
# Each operator's symbol, and how tightly it binds.
_SYMBOLS = {
    "lt": ("<", 1),
    "le": ("<=", 1),
    "gt": (">", 1),
    "ge": (">=", 1),
    "eq": ("==", 1),
    "ne": ("!=", 1),
    "or": ("|", 2),
    "and": ("&", 3),
    "add": ("+", 4),
    "sub": ("-", 4),
    "mul": ("*", 5),
    "div": ("/", 5),
    "neg": ("-", 6),
    "not": ("~", 6),
}


def usual(name: str) -> Term | None:
    """What `name` means where it is not declared."""
    if name in _USUAL_KINDS:
        return apply("input", detail=Input(name, _USUAL_KINDS[name]))
    return _ACCUMULATORS.get(name)


def undeclared(name: str) -> EpilogueError:
    return EpilogueError(
        f"`{name:.40}` is not declared. Say what it is, as in `{name:.40}: PerRow`; "
        f"the kinds are {', '.join(KINDS)}."
    )


def declared_by(name: str, annotation: ast.expr) -> Input | None:
    """The input that `PerRow` or `ep.Tensor[f16]` declares. None if the annotation is no kind."""
    subscript = annotation if isinstance(annotation, ast.Subscript) else None
    kind = KINDS.get(_word(subscript.value if subscript else annotation))
    return kind and Input(name, kind, element_type(_word(subscript.slice)) if subscript else None)


def check_inputs(declared: Mapping[str, Term], graph: TermGraph) -> None:
    for name, term in declared.items():
        if term.op == "input" and term not in graph.uses:
            raise EpilogueError(f"the input `{name:.40}` is never used; remove it.")
        if term.op == "input" and term.detail.kind is Scalar and term.detail.dtype:
            raise EpilogueError(f"`{name}` is passed by value, always as f32; leave its type out.")


def parse(text: str) -> TermGraph:
    """Declarations and assignments, if any, then the result: `gain: PerRow; h = acc * gain; relu(h) + h`."""
    try:
        *statements, last = _statements(text)
        reader = _Reader()
        for statement in statements:
            reader.define(statement)
        graph = TermGraph(reader.results(last))
        check_inputs(reader.names, graph)
    except EpilogueError as error:
        shown = text if len(text) <= 60 else f"{text[:57]}..."
        raise EpilogueError(error.cause, f"in {shown!r}") from None
    return graph


def _statements(text: str) -> list[ast.stmt]:
    if len(text) > MAX_EXPRESSION_LENGTH:
        raise EpilogueError(f"an expression may have {MAX_EXPRESSION_LENGTH} characters at most.")
    try:
        with warnings.catch_warnings(action="ignore"):
            lines = text.removeprefix("\ufeff").splitlines()
            statements = ast.parse("\n".join(line.strip() for line in lines)).body
    except (SyntaxError, ValueError) as error:
        raise EpilogueError(f"this is not an expression: {error.args[0]}.") from None
    except (RecursionError, MemoryError):
        raise EpilogueError(f"an epilogue may nest {MAX_DEPTH} operations deep at most.") from None
    if not statements:
        raise EpilogueError("the expression is empty; `acc` leaves the result as it is.")
    return statements


class _Reader:
    def __init__(self) -> None:
        self.names: dict[str, Term] = {}

    def define(self, statement: ast.stmt) -> None:
        match statement:
            case ast.AnnAssign(target=ast.Name(name), value=None):
                source = declared_by(name, statement.annotation)
                if source is None:
                    raise undeclared(name)
                term = apply("input", detail=source)
            case ast.Assign(targets=[ast.Name(name)]):
                term = self.term(statement.value, 0)
            case _:
                raise EpilogueError("only `name: Kind` and `name = value` may come before the result.")
        if name in self.names:
            raise EpilogueError(f"`{name:.40}` is defined twice.")
        self.names[name] = term

    def results(self, statement: ast.stmt) -> dict[str, Term]:
        match statement:
            case ast.Expr(ast.Call(func=ast.Name("dict"), args=[], keywords=keywords)):
                named = [(keyword.arg or "", keyword.value) for keyword in keywords]
            case ast.Expr(ast.Dict(keys=keys, values=values)):
                named = [(_word(key), value) for key, value in zip(keys, values, strict=True)]
            case ast.Expr(value):
                named = [("y", value)]
            case _:
                raise EpilogueError("the text must end with its result: a value, or `dict(y=..., z=...)`.")
        if len(dict(named)) < len(named):
            raise EpilogueError("two outputs have one name.")
        return {name: self.term(value, 0) for name, value in named}

    def term(self, node: ast.expr, depth: int) -> Term:
        if depth > MAX_DEPTH:
            raise EpilogueError(f"an epilogue may nest {MAX_DEPTH} operations deep at most.")
        match node:
            case ast.Constant(int() | float() as number):
                return as_term(number)
            case ast.Name("inf"):
                return as_term(math.inf)
            case ast.Name(name):
                if (term := self.names.get(name, usual(name))) is None:
                    raise undeclared(name)
                return term
            case ast.BinOp(left, ast.Pow(), right):
                power: Any = _number(self.term(right, depth + 1))
                return self.term(left, depth + 1).__pow__(power)
            case ast.BinOp(a, op, b) | ast.Compare(a, [op], [b]) if type(op) in _OPERATORS:
                return as_term(_OPERATORS[type(op)](self.term(a, depth + 1), self.term(b, depth + 1)))
            case ast.UnaryOp(sign, operand) if type(sign) in _OPERATORS:
                return as_term(_OPERATORS[type(sign)](self.term(operand, depth + 1)))
            case ast.Call(ast.Name(name), arguments, keywords):
                return self.call(name, arguments, keywords, depth + 1)
        raise EpilogueError(
            "an expression holds only numbers, names, + - * / **, single comparisons, & | ~, "
            "and calls such as `gelu(acc)`."
        )

    def call(self, name: str, arguments: list[ast.expr], keywords: list[ast.keyword], depth: int) -> Term:
        try:
            function = look_up("function", name, FUNCTIONS)
        except UsageError as error:
            raise EpilogueError(str(error)) from None
        signature = inspect.signature(function)
        try:
            given = signature.bind(*arguments, **{keyword.arg or "": keyword.value for keyword in keywords})
        except TypeError:
            raise EpilogueError(f"`{name}` takes {', '.join(signature.parameters)}.") from None
        readers: dict[str, Callable[[ast.expr], Any]] = {
            "dtype": _word,
            "axis": lambda node: _number(self.term(node, depth)),
        }
        values = {
            key: readers[key](node) if key in readers else self.term(node, depth)
            for key, node in given.arguments.items()
        }
        return as_term(function(**values))


def _number(term: Term) -> float | None:
    return term.detail if term.op == "constant" else None


def _word(node: ast.expr | None) -> str:
    match node:
        case ast.Name(word) | ast.Attribute(attr=word) | ast.Constant(str(word)):
            return word
    return ""


def spell(graph: TermGraph) -> str:
    """The one text of this graph, which `parse` reads back."""
    statements = []
    known = {term: name for name, term in _ACCUMULATORS.items() if name not in graph.inputs}
    for term in graph.terms:
        if term.op == "input":
            name, kind, dtype = term.detail
            known[term] = name
            if term is not usual(name):
                statements.append(f"{name}: {kind.__name__}" + (f"[{dtype}]" if dtype else ""))
    shared = [term for term in graph.terms if graph.uses[term] > 1 and term.operands and term not in known]
    for number, term in enumerate(shared, 1):
        statements.append(f"_{number} = {_spell(term, known)}")
        known[term] = f"_{number}"
    results = {name: _spell(result, known) for name, result in graph.results.items()}
    named = ", ".join(f"{name}={result}" for name, result in results.items())
    return "; ".join([*statements, results["y"] if list(results) == ["y"] else f"dict({named})"])


def _spell(term: Term, known: Mapping[Term, str], around: int = 0) -> str:
    """`around` says how tightly the operator around `term` binds."""
    if term in known:
        return known[term]
    if term.op == "constant":
        return repr(term.detail).removesuffix(".0")
    if term.op not in _SYMBOLS:
        details = [] if term.detail is None else [f"{'axis=' * (term.op in REDUCTIONS)}{term.detail}"]
        return f"{term.op}({', '.join([*(_spell(operand, known) for operand in term.operands), *details])})"
    symbol, binds = _SYMBOLS[term.op]
    *left, right = term.operands
    text = f"{_spell(left[0], known, binds)} {symbol} " if left else symbol
    text += _spell(right, known, binds + 1)
    return f"({text})" if binds < around else text
