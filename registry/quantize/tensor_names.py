"""Finding one layer's tensors under the names that checkpoints give them, and each expert's part of them."""

from collections.abc import Mapping
from typing import Any

from ptxgen.dtypes import Array
from ptxgen.errors import UsageError

NOT_OF_WEIGHTS = {"input_scale", "input_zero_point", "input_global_scale", "input_scale_ub"}
NOT_OF_WEIGHTS |= {"activation_scale", "output_scale", "q_scale", "k_scale", "v_scale"}
"""These tensors describe how activations and the KV cache may be quantised, so they are ignored here."""
_MATRIX_AXES = {"qweight": 2, "weight_packed": 2, "weight": 2, "blocks": 3}
"""The names that the codes may have, each with its number of axes in a layer without experts."""
_VECTORS = ("g_idx", "weight_g_idx", "weight_shape")
"""Stacked experts may share one of these tensors, which then has no axis of experts."""


def by_own_names(tensors: Mapping[str, Any]) -> dict[str, Any]:
    """Strip the layer's prefix, which ends in a dot or, as in `down_proj_blocks`, in an underscore."""
    named = {str(name).rpartition(".")[2]: t for name, t in tensors.items() if t is not None}
    if len(named) < sum(tensor is not None for tensor in tensors.values()):
        raise UsageError("these tensors belong to several layers. Pass those of one.")
    if named.keys() & _MATRIX_AXES:
        return named
    stems = {name.removesuffix(end) for name in named for end in _MATRIX_AXES if name.endswith(f"_{end}")}
    # transformers' FP8 experts are `down_proj` and `down_proj_scale_inv`.
    bare = {f"{name}_" for name in named if {f"{name}_scale", f"{name}_scale_inv"} & named.keys()}
    if len(stems or bare) > 1:
        raise UsageError(
            f"these tensors belong to several layers: {sorted(stems or bare)}. Pass those of one."
        )
    stem = min(stems or bare, default="")
    renamed = {} if stems else {"": "weight", "scale": "weight_scale", "scale_inv": "weight_scale_inv"}
    short = {("" if f"{name}_" == stem else name.removeprefix(stem)): t for name, t in named.items()}
    return {renamed.get(name, name): t for name, t in short.items()} if stem else named


def split_experts(tensors: Mapping[str, Array]) -> list[dict[str, Array]] | None:
    """Each expert's tensors, as views, or None if the codes have no leading axis of experts."""
    named = by_own_names(tensors)
    codes = next((name for name in _MATRIX_AXES if name in named), None)
    if codes is None or named[codes].ndim != _MATRIX_AXES[codes] + 1 or not len(named[codes]):
        return None
    experts: list[dict[str, Array]] = [{} for _ in named[codes]]
    for name, tensor in named.items():
        is_common = name in NOT_OF_WEIGHTS or (tensor.ndim == 1 and name in _VECTORS)
        is_common |= tensor.size == 1 and tensor.shape[:1] != (len(experts),)
        if not is_common and len(tensor) != len(experts):
            raise UsageError(f"{codes} has {len(experts)} experts, but {name} has the shape {tensor.shape}.")
        for index, expert in enumerate(experts):
            expert[name] = tensor if is_common else tensor[index, ...]
    return experts
