"""What a module computes, found by running it.

transformers has a copy of each norm and each layer of experts for every model, and some differ by one line.
So a name proves nothing. A copy of the module runs on the CPU with small random weights, and must give the
numbers of a form that our kernels have. One that fails in any way is not recognised.
"""

import contextlib
import copy
import dis
import functools
import inspect
import itertools
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

import ptxgen
from ptxgen.integrations.transformers.modules import ExpertsForm, NormForm

Form = TypeVar("Form")

_MAGNITUDES = (1e-4, 1e-2, 1.0, 1e1, 1e3, 1e5)
"""Of the inputs: an eps shows at the smallest, and a clamp at the largest."""
_TOLERANCE = 2e-5
"""Above f32's rounding, and below the difference between GELU and its tanh form."""
_PROBE_HIDDEN_SIZE = 4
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
        or _is_patched(module)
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


def _probe(recognise: Callable[[Any], Form | None]) -> Callable[[Any], Form | None]:
    @functools.wraps(recognise)
    def guarded(module: torch.nn.Module) -> Form | None:
        with (
            torch.no_grad(),
            torch.device("cpu"),
            torch.autocast("cpu", enabled=False),
            torch.random.fork_rng([]),
        ):
            torch.default_generator.manual_seed(0)
            with contextlib.suppress(Exception):  # it is the model's code, on inputs that it may not expect
                return None if any(map(_is_patched, module.modules())) else recognise(module)
        return None

    return guarded


@_probe
def norm_form(module: Any) -> NormForm | None:
    if _state(module) != {"weight"} or module.weight.ndim != 1 or _argument_count(module) != 1:
        return None
    size, weight = len(module.weight), _normal(len(module.weight))
    norm = _with_weights(module, weight=weight)
    # A norm may treat three or four axes as an image's, with the channels first.
    inputs = [(_normal(*axes, size) + 0.5) * m for axes in ((2,), (2, 3), (2, 3, 2)) for m in _MAGNITUDES]
    results = [norm.forward(x.clone()) for x in inputs]
    narrow_x = norm.forward(inputs[2].bfloat16()).dtype
    narrow_norm = _with_weights(module, weight=weight.bfloat16())
    if any(
        narrow_norm.forward(inputs[2].to(dtype)).dtype != dtype for dtype in (torch.float32, torch.bfloat16)
    ):
        return None
    for eps, offset in itertools.product(_numbers(module, "eps"), (0, 1)):
        expected = (x * (x.square().mean(-1, keepdim=True) + eps).rsqrt() * (weight + offset) for x in inputs)
        if all(map(_agree, results, expected)):
            return NormForm(eps, offset, promotes=narrow_x == torch.float32)
    return None


@_probe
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
    width, hidden = module.down_proj.shape[2 - is_transposed], _PROBE_HIDDEN_SIZE
    w, w_down = _normal(count, rows, hidden), _normal(count, hidden, width)
    drawn = {
        first: w.mT if is_transposed else w,
        "down_proj": w_down.mT if is_transposed else w_down,
        f"{first}_bias": _normal(count, rows),
        "down_proj_bias": _normal(count, hidden),
    }
    drawn = {name: tensor for name, tensor in drawn.items() if name in _state(module)}
    experts = _with_weights(module, **drawn)
    if getattr(getattr(module, "config", None), "_experts_implementation", None) in _ONE_PROTOCOL:
        experts.config = copy.copy(module.config)
        experts.config._experts_implementation_internal = "batched_mm"

    ids = torch.arange(count + count % 2).view(-1, 2) % count
    shares, inputs = _normal(*ids.shape), [_normal(len(ids), hidden) * m for m in _MAGNITUDES]
    results = [experts.forward(x.clone(), ids.clone(), shares.clone()) for x in inputs]
    bias, down_bias = (drawn[n][ids] if n in drawn else 0 for n in (f"{first}_bias", "down_proj_bias"))
    products = [(torch.einsum("tenk,tk->ten", w[ids], x) + bias).flatten(0, 1) for x in inputs]

    def expected(form: ExpertsForm, product: torch.Tensor) -> torch.Tensor:
        acc = product if form.rows == "ungated" else torch.stack(form.split(product), -1).flatten(1)
        (activated,) = ptxgen.epilogue.Epilogue(form.activation).reference(acc.numpy(), {}).values()
        activated = torch.from_numpy(activated).float().view(*ids.shape, width)
        return ((torch.einsum("tenk,tek->ten", w_down[ids], activated) + down_bias) * shares[..., None]).sum(
            1
        )

    for form in _experts_forms(module, first, is_transposed):
        if all(_agree(result, expected(form, each)) for result, each in zip(results, products, strict=True)):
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


@_probe
def embedding_scale(module: Any) -> float | None:
    """The number by which an embedding multiplies its rows, as Gemma's does, if that is all that it does."""
    if not isinstance(module, torch.nn.Embedding) or _argument_count(module) != 1:
        return None
    table, ids = _normal(6, module.embedding_dim) * 100, torch.tensor([[3, 1, 4], [0, 5, 2]])
    embedding = _with_weights(module, weight=table)
    embedding.padding_idx = None  # it matters only to gradients, and may lie beyond this table
    rows = embedding.forward(ids)
    scale = float((rows / table[ids]).median())
    return scale if _agree(rows, table[ids] * scale) else None


def _is_patched(module: torch.nn.Module) -> bool:
    """Whether this instance has a `forward` of its own, other than a hub kernel or accelerate's hook."""
    own = vars(module)
    forward = own.get("_old_forward" if "_hf_hook" in own else "forward")
    is_unchanged = forward is None or getattr(forward, "__func__", None) is type(module).forward
    return not (is_unchanged or "_kernel_repo" in own)


def _with_weights(module: torch.nn.Module, **parameters: torch.Tensor) -> Any:
    """A shallow copy on the CPU that runs its class's `forward`, for inference."""
    twin = copy.copy(module)
    vars(twin).pop("forward", None)
    vars(twin).update(
        parameters,
        training=False,
        _buffers={name: buffer.cpu() for name, buffer in module.named_buffers(recurse=False)},
        _modules={name: _with_weights(child) for name, child in module.named_children()},
    )
    return twin


def _state(module: torch.nn.Module) -> set[str]:
    return {name for name, _ in itertools.chain(module.named_parameters(), module.named_buffers())}


def _argument_count(module: torch.nn.Module) -> int:
    """An optional argument, such as a norm's gate, is one that a probe would never try."""
    return len(inspect.signature(type(module).forward).parameters) - 1


def _numbers(module: torch.nn.Module, word: str) -> list[float]:
    """The values of the attributes with this word in their names."""
    values = (value for each in module.modules() for name, value in vars(each).items() if word in name)
    return [float(value) for value in values if type(value) in (int, float) and 0 <= value < float("inf")]


def _normal(*shape: int) -> torch.Tensor:
    return torch.randn(shape, dtype=torch.float32)


def _agree(got: torch.Tensor, expected: torch.Tensor) -> bool:
    alike = got.shape == expected.shape and got.dtype == expected.dtype
    return bool(alike and (got - expected).double().norm() <= _TOLERANCE * expected.double().norm())
