"""The functions that an epilogue may call, in Python and in an expression alike."""

from collections.abc import Callable
from typing import Any, TypeVar

from ptxgen.epilogue.terms import EpilogueError, Operand, Term, apply, as_term, element_type

F = TypeVar("F", bound=Callable[..., Any])

FUNCTIONS: dict[str, Callable[..., Any]] = {"abs": lambda x: abs(as_term(x))}
ACTIVATIONS: dict[str, Callable[..., Term]] = {}


def _function(function: F) -> F:
    FUNCTIONS[function.__name__] = function
    return function


def _activation(function: F) -> F:
    ACTIVATIONS[function.__name__] = function
    return _function(function)


@_function
def minimum(a: Operand, b: Operand) -> Term:
    """The smaller of the two, or NaN if either is NaN."""
    return apply("minimum", a, b)


@_function
def maximum(a: Operand, b: Operand) -> Term:
    """The larger of the two, or NaN if either is NaN."""
    return apply("maximum", a, b)


@_function
def clamp(x: Operand, low: Operand, high: Operand) -> Term:
    return minimum(maximum(x, low), high)


@_function
def select(condition: Term, a: Operand, b: Operand) -> Term:
    """`a` where the comparison holds, else `b`."""
    return apply("select", condition, a, b)


@_function
def exp(x: Operand) -> Term:
    return apply("exp", x)


@_function
def log(x: Operand) -> Term:
    """The natural logarithm."""
    return apply("log", x)


@_function
def softplus(x: Operand) -> Term:
    """log(1 + exp(x)), which neither overflows for a large x nor loses its digits for a very negative one."""
    return apply("softplus", x)


@_function
def sqrt(x: Operand) -> Term:
    return apply("sqrt", x)


@_function
def rsqrt(x: Operand) -> Term:
    return apply("rsqrt", x)


@_function
def scaled(factor: Operand, x: Operand) -> Term:
    """factor * x, but 0 where `factor` is 0. A tensor that a `Scalar` of 0 scales is never read."""
    return apply("scaled", factor, x)


@_function
def cast(x: Operand, dtype: object) -> Term:
    """Round to nearest even; int8 and FP8 saturate. As an output's last step, it sets that output's type."""
    return apply("cast", x, detail=element_type(dtype))


@_function
def add_into(x: Operand, dtype: object = None) -> Term:
    """Add to what the output holds already. The caller must then pass that output."""
    return apply("add_into", x, detail=None if dtype is None else element_type(dtype))


@_activation
def identity(x: Operand) -> Term:
    return as_term(x)


@_activation
def relu(x: Operand) -> Term:
    return apply("relu", x)


@_activation
def leaky_relu(x: Operand, slope: Operand = 0.01) -> Term:
    return apply("leaky_relu", x, slope)


@_activation
def squared_relu(x: Operand) -> Term:
    return apply("squared_relu", x)


@_activation
def tanh(x: Operand) -> Term:
    return apply("tanh", x)


@_activation
def sigmoid(x: Operand) -> Term:
    return apply("sigmoid", x)


@_activation
def silu(x: Operand) -> Term:
    return apply("silu", x)


@_activation
def hardswish(x: Operand) -> Term:
    return apply("hardswish", x)


@_activation
def gelu(x: Operand) -> Term:
    """GELU in its tanh approximation. `gelu_erf` is the exact form."""
    return apply("gelu", x)


@_activation
def gelu_erf(x: Operand) -> Term:
    return apply("gelu_erf", x)


@_function
def derivative(activated: Term) -> Term:
    """The slope of an activation at its argument, as in `derivative(gelu(x))`. The two share their work."""
    if not isinstance(activated, Term) or activated.op not in ACTIVATIONS:
        raise EpilogueError("`derivative` takes a call of an activation, as in `derivative(gelu(x))`.")
    return apply("derivative", activated)


def backward(activation: Callable[[Operand], Term], x: Operand, grad: Operand) -> tuple[Term, Term]:
    """The gradient of the activation's input, given that of its output; and the activation's value."""
    value = activation(x)
    if activation is identity:
        return as_term(grad), value
    if not isinstance(value, Term) or not value.operands or value.operands[0] is not as_term(x):
        raise EpilogueError(f"`backward` knows these activations: {', '.join(ACTIVATIONS)}.")
    return grad * derivative(value), value


@_function
def even(x: Operand) -> Term:
    """Columns 0, 2, 4 and so on: the gates of a gated form."""
    return apply("even", x)


@_function
def odd(x: Operand) -> Term:
    """Columns 1, 3, 5 and so on: what the gates multiply."""
    return apply("odd", x)


@_function
def swiglu(x: Operand) -> Term:
    """silu(gate) * up, of neighbouring columns. The result has half as many."""
    return silu(even(x)) * odd(x)


@_function
def geglu(x: Operand) -> Term:
    """gelu(gate) * up, of neighbouring columns. The result has half as many."""
    return gelu(even(x)) * odd(x)


def _reduction(name: str, summary: str) -> Callable[..., Term]:
    def reduce(x: Operand, axis: int = 1) -> Term:
        if not isinstance(axis, int | float) or axis not in (0, 1, -1):
            raise EpilogueError("`axis` is 1 for a value for each row, or 0 for one for each column.")
        return apply(name, x, detail=abs(int(axis)))

    reduce.__name__, reduce.__doc__ = name, f"{summary} of each row (axis 1) or column (axis 0), in f32."
    return _function(reduce)


sum = _reduction("sum", "The sum")
amax = _reduction("amax", "The largest value")
amin = _reduction("amin", "The smallest value")
logsumexp = _reduction("logsumexp", "The logarithm of the sum of the exponentials")
mean = _reduction("mean", "The mean")
variance = _reduction("variance", "The biased variance")
