"""Putting our modules in the place of a model's own."""

import warnings
from collections.abc import Iterable
from typing import Any

import torch

import ptxgen
from ptxgen import FORMATS, UsageError, Weight
from ptxgen.integrations.transformers import mixer_recognition, recognition
from ptxgen.integrations.transformers.modules import (
    FusedExperts,
    FusedGatedRmsNorm,
    FusedRmsNorm,
    QuantizedExperts,
)

_HOOKS = [name for name in vars(torch.nn.Module()) if name.startswith("_forward")]
_FALLBACK_FORMAT = "q8_0"
"""For rows that are not whole blocks of the format that was asked for. No format is more accurate."""


def replace(model: torch.nn.Module, name: str, new: torch.nn.Module) -> None:
    """The new module gets the old one's hooks, and the settings that the model's code may read from it."""
    old = model.get_submodule(name)
    for key, value in vars(old).items():
        if key in _HOOKS or (type(value) in (int, float, bool) and key[0] != "_" and not hasattr(new, key)):
            vars(new)[key] = value
    if hasattr(old, "_hf_hook"):  # it brings the inputs to this module's GPU
        from accelerate.hooks import add_hook_to_module  # type: ignore

        add_hook_to_module(new, old._hf_hook)
    model.set_submodule(name, new.train(old.training))


def require_whole_weights(model: torch.nn.Module) -> None:
    for name, module in model.named_modules():
        are_whole = all(
            type(p.data) is torch.Tensor and not p.is_meta for p in module.parameters(recurse=False)
        )
        if not are_whole or getattr(getattr(module, "_hf_hook", None), "offload", False):
            raise UsageError(
                f"{name} is offloaded, sharded or not loaded. ptxgen needs each layer whole on a device."
            )


def fuse(model: torch.nn.Module) -> None:
    """Swap in our norms, linear attention and experts of floats. Children go before their parents."""
    left = []
    for name, module in reversed(list(model.named_modules(remove_duplicate=False))):
        if recognition.looks_like_rms_norm(module):
            if norm := recognition.norm_form(module):
                replace(model, name, FusedRmsNorm(module.weight, norm))
            elif gated := recognition.gated_norm_form(module):
                replace(model, name, FusedGatedRmsNorm(module.weight, gated))
            elif list(module.parameters()):
                left.append(module)
        elif recognition.looks_like_experts(module):
            if experts := recognition.experts_form(module):
                replace(model, name, FusedExperts(module, experts))
            else:
                left.append(module)
        elif mixer_recognition.looks_like_mixer(module):
            if mixer := mixer_recognition.fused_mixer(module):
                replace(model, name, mixer)
            else:
                left.append(module)
    warn_of(left, "compute something that ptxgen does not recognise, so they stay as they are")


def quantize(model: Any, scheme: Any) -> None:
    """Round the linear layers and the experts. If that fails for any, the model is as it was."""
    if getattr(model, "peft_config", None):
        raise UsageError("adapters read their weights as floats. Merge them into the model first.")
    rounder, spared, packed, left = _Rounder(scheme), _spared(model), {}, []
    for name, module in model.named_modules():
        is_linear = isinstance(module, torch.nn.Linear) or recognition.linear_matrix(module) is not None
        is_experts = isinstance(module, FusedExperts) or recognition.looks_like_experts(module)
        if module in spared or not (is_linear or is_experts):
            continue
        try:
            new = None if recognition.is_read_from_outside(model, name) else rounder.quantized(module)
        except UsageError as error:
            raise UsageError(f"{name}: {error}") from None
        if new is None:
            left.append(module)
        else:
            packed[name] = new
    for name, new in packed.items():  # one by one, so that a GPU never holds both kinds of the whole model
        replace(model, name, new.to(next(model.get_submodule(name).parameters()).device))
    warn_of(left, f"cannot be quantised to {scheme}, so they keep their floats")
    if rounder.odd_lengths:
        lengths = " or ".join(map(str, sorted(rounder.odd_lengths)))
        warnings.warn(
            f"rows of {lengths} weights are not whole {scheme} blocks, so they are {_FALLBACK_FORMAT}.",
            stacklevel=3,
        )


def warn_of(modules: Iterable[torch.nn.Module], what: str) -> None:
    if names := sorted({type(module).__name__ for module in modules}):
        warnings.warn(f"some modules of type {', '.join(names)} {what}.", stacklevel=4)


def _spared(model: Any) -> set[torch.nn.Module]:
    """The head and the routers, which rounding harms most, and layers whose weights are shared."""
    spared = {model.get_output_embeddings(), *(model.children() if model.base_model is not model else ())}
    owners: dict[int, torch.nn.Module] = {}
    for _, module in model.named_modules(remove_duplicate=False):
        if isinstance(getattr(module, "experts", None), torch.nn.Module):
            routers = (child for name, child in module.named_children() if name.endswith(("gate", "router")))
            spared.update(each for router in routers for each in router.modules())
        for parameter in module.parameters(recurse=False):
            if id(parameter) in owners:
                spared |= {module, owners[id(parameter)]}
            owners[id(parameter)] = module
    return spared


class _Rounder:
    """Quantises modules on the host, and notes the lengths of the rows that took the fallback format."""

    def __init__(self, scheme: Any) -> None:
        self.scheme, self.odd_lengths = scheme, set[int]()
        name = ptxgen.pytorch.WeightModule(Weight.quantize(torch.zeros(16, 256, device="cpu"), scheme)).format
        self.block = FORMATS[name].block if name in FORMATS else 1

    def quantized(self, module: Any) -> Any:
        if (matrix := recognition.linear_matrix(module)) is not None:
            if not self._fits(matrix):
                return None
            return self._rounded(ptxgen.pytorch.QuantizedLinear, matrix, module.bias)
        form = module.form if isinstance(module, FusedExperts) else recognition.experts_form(module)
        if form is None:
            return None
        matrices = dict(zip(("gate", "up", "down"), form.matrices(module), strict=True))
        matrices = {role: pair for role, pair in matrices.items() if pair[0] is not None}
        if not all(self._fits(w) for w, _ in matrices.values()):
            return None
        packed = {role: self._rounded(ptxgen.pytorch.WeightModule, *pair) for role, pair in matrices.items()}
        return QuantizedExperts(form, **packed)

    def _fits(self, matrix: torch.Tensor) -> bool:
        return bool(matrix.shape[-1] % min(self.block, FORMATS[_FALLBACK_FORMAT].block) == 0)

    def _rounded(self, holder: type, matrix: torch.Tensor, bias: torch.Tensor | None) -> Any:
        scheme, k = self.scheme, matrix.shape[-1]
        if k % self.block:
            scheme = _FALLBACK_FORMAT
            self.odd_lengths.add(k)
        bias = None if bias is None else bias.detach().cpu()
        return holder(Weight.quantize(matrix.detach().cpu(), scheme), bias=bias)
