"""What a module computes, found by running it.

transformers has a copy of each norm and each kind of layer for every model, and some differ by one line.
So a name proves nothing. A copy of the module runs on the CPU with small random weights, and must give the
numbers of a form that our kernels have. One that fails in any way is not recognised.
"""

import contextlib
import copy
import dis
import functools
import inspect
import itertools
import logging
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
from transformers import Cache, PreTrainedModel
from transformers.cache_utils import LinearAttentionLayer
from transformers.pytorch_utils import Conv1D

import ptxgen
from ptxgen.integrations.transformers.linear_attention import DeltaNetForm
from ptxgen.integrations.transformers.modules import ExpertsForm, FusedGatedRmsNorm, GatedNormForm, NormForm

Form = TypeVar("Form")

_MAGNITUDES = (1e-4, 1e-2, 1.0, 1e1, 1e3, 1e5)
"""Of the inputs: an eps shows at the smallest, and a clamp at the largest."""
_TOLERANCE = 2e-5
"""Above f32's rounding, and below the difference between GELU and its tanh form."""
_PROBE_HIDDEN_SIZE = 4
_GATES = {"silu": torch.nn.functional.silu, "sigmoid": torch.sigmoid}
_MAX_K_DIM, _MAX_V_DIM, _CONV_WIDTHS = 256, 1024, range(2, 9)
"""What `ops.gated_delta_rule` and `ops.causal_conv1d` take."""
_MIXER_ARGUMENTS = ["hidden_states", "cache", "attention_mask", "kwargs"]
_ACTIVATIONS = ("silu", "gelu", "gelu_erf", "squared_relu", "relu")
_ONE_PROTOCOL = ("auto", "grouped_mm", "batched_mm", "deepgemm", "sonicmoe")
"""transformers' own implementations of experts, which mean the same. `batched_mm` runs anywhere."""


def looks_like_rms_norm(module: torch.nn.Module) -> bool:
    return "rmsnorm" in type(module).__name__.lower() and type(module).__module__ != NormForm.__module__


def looks_like_experts(module: torch.nn.Module) -> bool:
    return type(module).__module__ != NormForm.__module__ and any(
        tensor.ndim == 3 and "proj" in name for name, tensor in module.named_parameters(recurse=False)
    )


def looks_like_delta_net(module: torch.nn.Module) -> bool:
    return "deltanet" in type(module).__name__.lower() and type(module).__module__ != DeltaNetForm.__module__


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


@contextlib.contextmanager
def _no_advice_on_kernels() -> Iterator[None]:
    """transformers would log that its slow code is running, which is true only of the probe."""
    logger: Any = logging.getLogger("transformers.integrations.hub_kernels")
    logger.warning_once = lambda *_, **__: None
    try:
        yield
    finally:
        vars(logger).pop("warning_once", None)


def _probe(recognise: Callable[[Any], Form | None]) -> Callable[[Any], Form | None]:
    @functools.wraps(recognise)
    def guarded(module: torch.nn.Module) -> Form | None:
        with (
            torch.no_grad(),
            torch.device("cpu"),
            torch.autocast("cpu", enabled=False),
            torch.random.fork_rng([]),
            _no_advice_on_kernels(),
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
def gated_norm_form(module: Any) -> GatedNormForm | None:
    """A gate that may be left out is refused, since the probe would never try that."""
    _, _, gate = inspect.signature(type(module).forward).parameters.values()
    if _state(module) != {"weight"} or gate.name != "gate" or gate.default is not gate.empty:
        return None
    (size,), weight = module.weight.shape, _normal(*module.weight.shape)
    norm = _with_weights(module, weight=weight)
    shapes = (2, size), (2, 3, size), (2, 3, 2, size)
    inputs = [((_normal(*shape) + 0.5) * m, _normal(*shape) * m) for shape in shapes for m in _MAGNITUDES]
    results = [norm.forward(x.clone(), z.clone()) for x, z in inputs]
    if norm.forward(*(each.bfloat16() for each in inputs[2])).dtype != torch.bfloat16:
        return None
    for form in itertools.starmap(GatedNormForm, itertools.product(_numbers(module, "eps"), _GATES)):
        if all(map(_agree, results, (_gated_norm(form, weight, *each) for each in inputs))):
            return form
    return None


def _gated_norm(form: GatedNormForm, weight: torch.Tensor, x: torch.Tensor, gate: torch.Tensor) -> Any:
    return x * (x.square().mean(-1, keepdim=True) + form.eps).rsqrt() * weight * _GATES[form.activation](gate)


@_probe
def delta_net_form(module: Any) -> DeltaNetForm | None:
    """Its norm must be ours already. The projections may be any modules, since they are still called."""
    sizes = module.num_k_heads, module.head_k_dim, module.num_v_heads, module.head_v_dim
    form = DeltaNetForm(*sizes, is_grouped=hasattr(module, "in_proj_qkvz"))
    members = {*module._parameters, *module._buffers, *module._modules}
    if (
        members != {*form.projections, "conv1d", "A_log", "dt_bias", "norm", "out_proj"}
        or not isinstance(module.norm, FusedGatedRmsNorm)
        or form.k_dim > _MAX_K_DIM
        or form.v_dim > _MAX_V_DIM
    ):
        return None
    layer = _with_small_projections(module, form.projections, conv1d=module.conv1d)
    layer.A_log, layer.dt_bias = _normal(form.v_heads) - 1, _normal(form.v_heads)
    layer.norm = functools.partial(_gated_norm, module.norm.form, _normal(form.v_dim))
    layer.out_proj = torch.neg  # any function shows that it is called, and on what
    return form if _mixes_tokens_as(layer, functools.partial(_delta_net, form, layer)) else None


def _delta_net(form: DeltaNetForm, layer: Any, x: torch.Tensor) -> torch.Tensor:
    qkv, z, b, a = form.project(layer, x)
    q, k, v = form.heads(torch.nn.functional.silu(_convolved(layer.conv1d, qkv)))
    q, k = (each * (each.square().sum(-1, keepdim=True) + 1e-6).rsqrt() for each in (q, k))
    q, k = (each.repeat_interleave(form.v_heads // form.k_heads, 2)[..., None, :] for each in (q, k))
    decay = (-layer.A_log.exp() * torch.nn.functional.softplus(a + layer.dt_bias)).exp()[..., None, None]
    beta, v = b.sigmoid()[..., None, None], v[..., None, :]
    state, y = torch.zeros(len(x), form.v_heads, form.k_dim, form.v_dim), []
    for t in range(x.shape[1]):
        state *= decay[:, t]
        state.addcmul_(k[:, t].mT, beta[:, t] * (v[:, t] - k[:, t] @ state))
        y.append(q[:, t] @ state * form.k_dim**-0.5)
    heads = torch.cat(y, 2).transpose(1, 2)
    return layer.out_proj(layer.norm(heads, z.view(heads.shape)).flatten(2))


def _convolved(conv: Any, x: torch.Tensor) -> torch.Tensor:
    width = conv.weight.shape[-1]
    windows = torch.nn.functional.pad(x, (0, 0, width - 1, 0)).unfold(1, width, 1)
    return (windows * conv.weight[:, 0]).sum(-1) + (0 if conv.bias is None else conv.bias)


def _with_small_projections(module: Any, widths: dict[str, int], **convolutions: Any) -> Any:
    """A copy with a tiny hidden size, random projections and convolutions, and no other weights."""
    layer = copy.copy(module)
    vars(layer).pop("forward", None)
    vars(layer).update(training=False, layer_idx=0, _parameters={}, _modules={})
    for name, width in widths.items():
        setattr(layer, name, torch.nn.Linear(_PROBE_HIDDEN_SIZE, width, bias=False, dtype=torch.float32))
    for name, conv in convolutions.items():
        drawn = {key: _normal(*parameter.shape) for key, parameter in conv.named_parameters()}
        setattr(layer, name, _with_weights(conv, **drawn))
        if conv.weight.shape[-1] not in _CONV_WIDTHS:
            raise ValueError("our convolution does not take this width")
    return layer


def _mixes_tokens_as(layer: Any, formula: Callable[[torch.Tensor], torch.Tensor]) -> bool:
    """Through a cache go a padded prompt, two more tokens, and then one token of each magnitude."""
    if list(inspect.signature(type(layer).forward).parameters)[1:] != _MIXER_ARGUMENTS:
        return False
    prompt, mask = _normal(1, 5, _PROBE_HIDDEN_SIZE), torch.tensor([[0, 1, 1, 1, 1]])
    later = [_normal(1, 2, _PROBE_HIDDEN_SIZE), *(_normal(1, 1, _PROBE_HIDDEN_SIZE) * m for m in _MAGNITUDES)]
    cache = Cache(layers=[LinearAttentionLayer()])
    results = [layer.forward(prompt.clone(), cache, mask), *(layer.forward(x.clone(), cache) for x in later)]
    expected = formula(torch.cat([prompt * mask[..., None], *later], 1))
    return all(map(_agree, results, expected.split([each.shape[1] for each in results], 1)))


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
