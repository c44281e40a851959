"""What a norm, a linear layer, an embedding or a layer of experts computes. `probing` has the method."""

import copy
import dis
import functools
import inspect
import itertools
from collections.abc import Iterator
from typing import Any

import torch
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

import ptxgen
from ptxgen.integrations.transformers.modules import ExpertsForm, GatedNormForm, NormForm
from ptxgen.integrations.transformers.probing import (
    MAGNITUDES,
    PROBE_HIDDEN_SIZE,
    agree,
    is_patched,
    normal,
    probe,
    with_weights,
)

_GATES = {"silu": torch.nn.functional.silu, "sigmoid": torch.sigmoid}
_ACTIVATIONS = ("silu", "gelu", "gelu_erf", "squared_relu", "relu")
_ONE_PROTOCOL = ("auto", "grouped_mm", "batched_mm", "deepgemm", "sonicmoe")
"""transformers' own implementations of experts, which mean the same. `batched_mm` runs anywhere."""


def looks_like_rms_norm(module: torch.nn.Module) -> bool:
    return "rmsnorm" in type(module).__name__.lower() and type(module).__module__ != NormForm.__module__


def looks_like_experts(module: torch.nn.Module) -> bool:
    return type(module).__module__ != NormForm.__module__ and any(
        tensor.ndim == 3 and "proj" in name for name, tensor in module.named_parameters(recurse=False)
    )


def linear_matrix(module: torch.nn.Module) -> torch.Tensor | None:
    """The weights `[n, k]` of a plain linear layer. A subclass may compute anything."""
    if (
        type(module) not in (torch.nn.Linear, Conv1D)
        or is_patched(module)
        or _state(module) - {"bias"} != {"weight"}
    ):
        return None
    return module.weight.T if type(module) is Conv1D else module.weight


def is_read_from_outside(model: torch.nn.Module, name: str) -> bool:
    """Whether a module above uses the weights itself, as in `self.wo.weight.dtype`, and so needs floats."""
    *path, own = name.split(".")
    classes: list[type] = [
        type(model.get_submodule(".".join(path[:depth]))) for depth in range(len(path) + 1)
    ]
    matrices = ("weight", "gate_up_proj", "up_proj", "down_proj")
    return any((own, matrix) in _attribute_chains(each) for each in classes for matrix in matrices)


@functools.cache
def _attribute_chains(cls: type) -> set[tuple[str, str]]:
    """Each `.a.b` in a model's own methods, but for those that make its weights."""
    bases = (base for base in cls.__mro__ if base not in PreTrainedModel.__mro__)
    chains = set()
    for name, method in itertools.chain.from_iterable(vars(base).items() for base in bases):
        if inspect.isfunction(method) and not name.lstrip("_").startswith(("init", "resize", "tie")):
            code = (
                each for each in dis.get_instructions(inspect.unwrap(method)) if each.opname != "EXTENDED_ARG"
            )
            pairs = itertools.pairwise(code)
            chains |= {(a.argval, b.argval) for a, b in pairs if a.opname == b.opname == "LOAD_ATTR"}
    return chains


@probe
def norm_form(module: Any) -> NormForm | None:
    if _state(module) != {"weight"} or module.weight.ndim != 1 or _argument_count(module) != 1:
        return None
    size, weight = len(module.weight), normal(len(module.weight))
    norm = with_weights(module, weight=weight)
    # A norm may treat three or four axes as an image's, with the channels first.
    inputs = [(normal(*axes, size) + 0.5) * m for axes in ((2,), (2, 3), (2, 3, 2)) for m in MAGNITUDES]
    results = [norm.forward(x.clone()) for x in inputs]
    narrow_x = norm.forward(inputs[2].bfloat16()).dtype
    narrow_norm = with_weights(module, weight=weight.bfloat16())
    if any(
        narrow_norm.forward(inputs[2].to(dtype)).dtype != dtype for dtype in (torch.float32, torch.bfloat16)
    ):
        return None
    for eps, offset in itertools.product(_numbers(module, "eps"), (0, 1)):
        expected = (x * (x.square().mean(-1, keepdim=True) + eps).rsqrt() * (weight + offset) for x in inputs)
        if all(map(agree, results, expected)):
            return NormForm(eps, offset, promotes=narrow_x == torch.float32)
    return None


@probe
def gated_norm_form(module: Any) -> GatedNormForm | None:
    """A gate that may be left out is refused, since the probe would never try that."""
    _, _, gate = inspect.signature(type(module).forward).parameters.values()
    if _state(module) != {"weight"} or gate.name != "gate" or gate.default is not gate.empty:
        return None
    (size,), weight = module.weight.shape, normal(*module.weight.shape)
    norm = with_weights(module, weight=weight)
    shapes = (2, size), (2, 3, size), (2, 3, 2, size)
    inputs = [((normal(*shape) + 0.5) * m, normal(*shape) * m) for shape in shapes for m in MAGNITUDES]
    results = [norm.forward(x.clone(), z.clone()) for x, z in inputs]
    if norm.forward(*(each.bfloat16() for each in inputs[2])).dtype != torch.bfloat16:
        return None
    for form in itertools.starmap(GatedNormForm, itertools.product(_numbers(module, "eps"), _GATES)):
        if all(map(agree, results, (gated_norm(form, weight, *each) for each in inputs))):
            return form
    return None


def gated_norm(form: GatedNormForm, weight: torch.Tensor, x: torch.Tensor, gate: torch.Tensor) -> Any:
    return x * (x.square().mean(-1, keepdim=True) + form.eps).rsqrt() * weight * _GATES[form.activation](gate)


@probe
def experts_form(module: Any) -> ExpertsForm | None:
    """The copy has as many experts, and as wide, but a tiny hidden size. Each expert gets a token."""
    first = "gate_up_proj" if "gate_up_proj" in _state(module) else "up_proj"
    if (
        _state(module) - {f"{first}_bias", "down_proj_bias"} != {first, "down_proj"}
        or _argument_count(module) != 3
    ):
        return None
    is_transposed = getattr(module, "is_transposed", False)
    count, rows = (module.get_parameter(first).shape[axis] for axis in (0, 1 + is_transposed))
    width, hidden = module.down_proj.shape[2 - is_transposed], PROBE_HIDDEN_SIZE
    w, w_down = normal(count, rows, hidden), normal(count, hidden, width)
    drawn = {
        first: w.mT if is_transposed else w,
        "down_proj": w_down.mT if is_transposed else w_down,
        f"{first}_bias": normal(count, rows),
        "down_proj_bias": normal(count, hidden),
    }
    drawn = {name: tensor for name, tensor in drawn.items() if name in _state(module)}
    experts = with_weights(module, **drawn)
    if getattr(getattr(module, "config", None), "_experts_implementation", None) in _ONE_PROTOCOL:
        experts.config = copy.copy(module.config)
        experts.config._experts_implementation_internal = "batched_mm"

    ids = torch.arange(count + count % 2).view(-1, 2) % count
    shares, inputs = normal(*ids.shape), [normal(len(ids), hidden) * m for m in MAGNITUDES]
    results = [experts.forward(x.clone(), ids.clone(), shares.clone()) for x in inputs]
    bias, down_bias = (drawn[n][ids] if n in drawn else 0 for n in (f"{first}_bias", "down_proj_bias"))
    products = [(torch.einsum("tenk,tk->ten", w[ids], x) + bias).flatten(0, 1) for x in inputs]

    def expected(form: ExpertsForm, product: torch.Tensor) -> torch.Tensor:
        acc = product if form.rows == "ungated" else torch.stack(form.split(product), -1).flatten(1)
        (activated,) = ptxgen.epilogue.Epilogue(form.activation).reference(acc.numpy(), {}).values()
        activated = torch.from_numpy(activated).float().view(*ids.shape, width)
        by_expert = torch.einsum("tenk,tek->ten", w_down[ids], activated) + down_bias
        return (by_expert * shares[..., None]).sum(1)

    for form in _experts_forms(module, first, is_transposed):
        if all(agree(result, expected(form, each)) for result, each in zip(results, products, strict=True)):
            return form
    return None


def _experts_forms(module: Any, first: str, is_transposed: bool) -> Iterator[ExpertsForm]:
    if first == "up_proj":
        yield from (ExpertsForm(f"{name}(acc)", "ungated", is_transposed) for name in _ACTIVATIONS)
        return
    activations = [f"{name}(gate) * up" for name in _ACTIVATIONS]
    for limit in _numbers(module, "limit"):
        gate, up = f"minimum(gate, {limit})", f"clamp(up, {-limit}, {limit})"
        activations += [f"silu({gate}) * {up}", f"minimum(silu(gate), {limit}) * {up}"]
        activations += [
            f"{gate} * sigmoid({alpha} * {gate}) * ({up} + 1)" for alpha in _numbers(module, "alpha")
        ]
    for activation in activations:
        yield ExpertsForm(activation, "halves", is_transposed)
        yield ExpertsForm(activation, "alternate", is_transposed)


@probe
def embedding_scale(module: Any) -> float | None:
    """The number by which an embedding multiplies its rows, as Gemma's does, if that is all that it does."""
    if not isinstance(module, torch.nn.Embedding) or _argument_count(module) != 1:
        return None
    table, ids = normal(6, module.embedding_dim) * 100, torch.tensor([[3, 1, 4], [0, 5, 2]])
    embedding = with_weights(module, weight=table)
    embedding.padding_idx = None  # it matters only to gradients, and may lie beyond this table
    rows = embedding.forward(ids)
    scale = float((rows / table[ids]).median())
    return scale if agree(rows, table[ids] * scale) else None


def _state(module: torch.nn.Module) -> set[str]:
    return {name for name, _ in itertools.chain(module.named_parameters(), module.named_buffers())}


def _argument_count(module: torch.nn.Module) -> int:
    """An optional argument, such as a norm's gate, is one that a probe would never try."""
    return len(inspect.signature(type(module).forward).parameters) - 1


def _numbers(module: torch.nn.Module, word: str) -> list[float]:
    """The values of the attributes with this word in their names."""
    values = (value for each in module.modules() for name, value in vars(each).items() if word in name)
    return [float(value) for value in values if type(value) in (int, float) and 0 <= value < float("inf")]
