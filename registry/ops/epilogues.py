"""The keywords of an op that belong to its epilogue."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, NamedTuple

from ptxgen.dtypes import DType, parse_dtype
from ptxgen.epilogue import Epilogue, Scalar, Tensor
from ptxgen.epilogue.epilogue import EpilogueLike
from ptxgen.epilogue.graph import GraphOutput
from ptxgen.epilogue.terms import ELEMENT_TYPES, EpilogueError, Input
from ptxgen.errors import UsageError
from ptxgen.registry.ops.call import FLOATS, Call

_traced = lru_cache(maxsize=256)(Epilogue)


class Operands(NamedTuple):
    epilogue: Epilogue
    scalars: dict[str, Any]
    arrays: dict[str, Any]


NO_OPERANDS = Operands(Epilogue(), {}, {})


def traced(source: EpilogueLike) -> Epilogue:
    try:
        return _traced(source)
    except TypeError:  # it cannot be a key, so it is traced at each call
        return Epilogue(source)


def sort_operands(source: EpilogueLike, given: Mapping[str, Any]) -> Operands:
    """Sort an epilogue's keywords into scalars and arrays. `given` holds every input, and any outputs."""
    epilogue = traced(source)
    inputs, outputs = epilogue.inputs, epilogue.graph.outputs
    scalars: dict[str, Any] = {}
    arrays: dict[str, Any] = {}
    for name, value in given.items():
        if name not in inputs and name not in outputs:
            known = ", ".join([*inputs, *outputs])
            raise EpilogueError(f"`{name}` is not an option, nor a name of the epilogue ({known}).")
        (scalars if name in inputs and inputs[name].kind is Scalar else arrays)[name] = value
    for name, wanted in inputs.items():
        if given.get(name) is None:
            raise EpilogueError(f"the epilogue needs its {wanted.kind.__name__} input: pass `{name}=`.")
    return Operands(epilogue, scalars, arrays)


@dataclass(frozen=True)
class Accumulator:
    """The shape of a product as the caller sees it: `[*batch, *rows, columns]`."""

    rows: tuple[int, ...]
    columns: int
    batch: tuple[int, ...] | None = None
    groups: int = 0

    def shape(self, axes: str, span: int) -> tuple[int, ...]:
        """The shape of one matrix's buffer along these axes."""
        return self.rows * ("m" in axes) + (self.columns // span,) * ("n" in axes)


def hand_over(call: Call, epilogue: Epilogue, acc: Accumulator, dtype: DType, **renamed: str) -> Epilogue:
    """Pass the epilogue's arrays, and return it with their types where those are not the kernel's `dtype`.

    `renamed` has the outputs that the kernel knows by another name.
    """
    graph, types = epilogue.graph, {}
    try:
        if acc.columns % graph.span:
            raise UsageError(f"a gated epilogue pairs the columns, so {acc.columns} of them will not do.")
        for name, source in graph.inputs.items():
            if source.kind is not Scalar:
                types[name] = call.dtype(name, (source.dtype,) if source.dtype else ELEMENT_TYPES)
                _pass_input(call, source, acc, graph.spans.get(name, 1))
        for position, (name, output) in enumerate(graph.outputs.items()):
            keyword = "out" if position == 0 and name not in call else name
            if position == 0 and name in call and "out" in call:
                raise UsageError(f"`out` and `{name}` are the same output; pass one of them.")
            if keyword in call:  # the op has settled the type of `out`
                own = output.dtype or (dtype if keyword == "out" else None)
                types[name] = call.dtype(keyword, (own,) if own else ELEMENT_TYPES)
            _pass_output(call, keyword, renamed.get(name, name), output, acc)
    except UsageError as error:
        raise EpilogueError(str(error)) from None
    return epilogue.typed(**{name: own for name, own in types.items() if own != dtype})


def result_type(call: Call, epilogue: Epilogue, out_dtype: Any, usual: DType) -> DType:
    """Take `out_dtype`, or else the type of `out` if the epilogue leaves that open, or else `usual`."""
    if out_dtype is not None:
        if (dtype := parse_dtype(out_dtype)) not in FLOATS:
            raise UsageError(f"out_dtype is f32, f16 or bf16, not {dtype}. Use an epilogue's `cast`.")
        return dtype
    is_free = epilogue.graph.outputs[epilogue.outputs[0]].dtype is None
    return call.dtype("out") if "out" in call and is_free else usual


def typed_as(epilogue: Epilogue, result: DType) -> Epilogue:
    """Give this type to each array that states none. A kernel would otherwise give them the type of x."""
    arrays = [name for name, source in epilogue.inputs.items() if source.kind is not Scalar]
    return epilogue.typed(**dict.fromkeys((*arrays, *epilogue.outputs), result))


def tensors_of(call: Call, epilogue: Epilogue) -> list[str]:
    """The keywords of the epilogue's arrays in this call that have both rows and columns."""
    inputs = [name for name, source in epilogue.inputs.items() if source.kind is Tensor]
    outputs = {name: not output.reduction for name, output in epilogue.graph.outputs.items()}
    outputs["out"] = outputs[epilogue.outputs[0]]
    return inputs + [name for name, is_tensor in outputs.items() if is_tensor and name in call]


def _pass_input(call: Call, source: Input, acc: Accumulator, span: int) -> None:
    name, axes = source.name, source.kind.axes
    shape = (acc.groups,) * (acc.groups > 0 and "m" not in axes) + acc.shape(axes, span)
    view = call[name]
    if not shape and math.prod(view.shape) == 1:  # one number, whatever its array's shape
        view = replace(view, shape=(), strides=())
    if view.shape == shape and (acc.batch is not None or not shape):  # it serves the whole batch
        count = math.prod(acc.batch or ())
        call.views[name] = replace(view, shape=(count, *shape), strides=(0, *view.strides))
    elif acc.batch is not None:
        call.rows(name, shape=acc.batch + shape, axes=len(shape))
    elif "m" in axes:
        call.rows(name, shape=shape, axes=len(axes) - 1)
    else:
        call.whole(name, shape=shape or (1,))


def _pass_output(call: Call, keyword: str, buffer: str, output: GraphOutput, acc: Accumulator) -> None:
    if output.adds and keyword not in call:
        raise UsageError(f"the epilogue adds into `{output.name}`, so pass that array.")
    axes = "nm"[output.axis] if output.reduction else "mn"
    shape = acc.shape(axes, output.span)
    if acc.batch is not None:
        call.result(keyword, buffer, acc.batch + shape, axes=len(shape))
    elif "m" in axes:
        call.result(keyword, buffer, shape, axes=len(axes) - 1)
    elif keyword in call:
        call.whole(keyword, buffer, shape)
