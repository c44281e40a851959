"""A layer's tensors under their checkpoint's own names, read as the model's `quantization_config` says.

Each `quant_method` has a reader here. A tensor that its reader does not take is refused, since it may change
the result.
"""

import re
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from ptxgen.dtypes import Array, e5m2
from ptxgen.errors import UsageError
from ptxgen.registry.common.sizes import cdiv
from ptxgen.registry.quantize.checkpoints import (
    Packed,
    from_awq,
    from_gptq,
    layer_of,
    scale_type,
    signed,
    unpack_words,
)
from ptxgen.registry.quantize.grouping import find_grouping, group_of
from ptxgen.registry.quantize.layer import Layer
from ptxgen.registry.quantize.numbers import INTEGERS
from ptxgen.registry.quantize.packing import numbers, pack, shaped
from ptxgen.registry.quantize.tensor_names import NOT_OF_WEIGHTS, by_own_names
from ptxgen.utils.names import fold, look_up

Config = Mapping[str, Any]

_NVFP4_GROUP, _MX_GROUP = 16, 32
_NUMBER_NAMES = {name: name for name in INTEGERS} | {"float4": "e2m1", "float8": "e4m3"}


def from_checkpoint(
    tensors: Mapping[str, Any], config: Config, *, sort_columns: bool = False, **settings: Any
) -> Packed:
    """Pack one layer's `tensors`, named like "qweight", as the model's `quantization_config` says.

    The keywords are as for `from_gptq`.
    """
    if not isinstance(tensors, Mapping) or not isinstance(config, Mapping):
        raise UsageError("from_checkpoint takes two dicts: a layer's tensors, and the quantization_config.")
    config = _tidied(config)
    read = look_up("quant_method", _setting(config, "quant_method"), _READERS)
    source = _Source(tensors, sort_columns, settings)
    packed = read(source, config)
    if unread := source.unread.keys() - NOT_OF_WEIGHTS:
        raise UsageError(f"the tensor {min(unread)!r:.80} has no meaning that ptxgen knows in this format.")
    return packed


def declared_activations(config: Config) -> dict[str, Any]:
    """Give the settings that quantise a layer's activations as the checkpoint says, if a kernel can.

    Otherwise there are none, and the activations keep their 16 bits, which is the more accurate way.
    """
    config = _tidied(config)
    read = look_up("quant_method", _setting(config, "quant_method"), _READERS)
    scheme = config.get("activation_scheme")
    if read is _compressed_tensors:
        weights, inputs = _weight_scheme(config), _input_scheme(config)
        if not inputs.get("symmetric", True):
            return {}
        x, w = (
            _NUMBER_NAMES.get(f"{s.get('type', 'int')}{s.get('num_bits')}".lower()) for s in (inputs, weights)
        )
        group, x_group = (_group_along_k(scheme) for scheme in (weights, inputs))
    elif (
        fold(config["quant_method"]) == fold("fbgemm_fp8")
        or (read is _fp8 and scheme and _one_of("activation_scheme", scheme, "dynamic", "static"))
        or (read is _modelopt and str(config.get("quant_algo")).lower().startswith("fp8"))
    ):
        x = w = "e4m3"
        group = x_group = _group_along_k({"block_structure": config.get("weight_block_size")})
    else:
        return {}
    try:
        layer = Layer.parse({"weights": w, "activations": x, "group": group, "x_group": x_group})
    except UsageError:
        return {}
    return {"activations": layer.activations, "x_group": layer.x_group}


def _tidied(value: Any) -> Any:
    """Normalise a config's values: strip spaces from names, and read 128.0 or "128" as 128."""
    if isinstance(value, Mapping):
        return {key: _tidied(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [_tidied(each) for each in value]
    if isinstance(value, str):
        text = value.strip()
        return int(text) if re.fullmatch("-?[0-9]{1,18}", text) else text
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _input_scheme(config: Config) -> Config:
    """Give the activations' scheme, if all the groups that quantise weights agree on one."""
    groups = [g for g in config["config_groups"].values() if isinstance(g, Mapping) and g.get("weights")]
    first, *others = (group.get("input_activations") for group in groups)
    return first if isinstance(first, Mapping) and all(other == first for other in others) else {}


def _group_along_k(scheme: Config) -> object:
    block = scheme.get("block_structure")
    size = block[-1] if isinstance(block, list | tuple) and block else scheme.get("group_size")
    return 0 if size in (None, -1) else size


class _Source:
    """The tensors that no reader has taken yet, and the caller's keywords."""

    def __init__(self, tensors: Mapping[str, Any], sort_columns: bool, settings: dict[str, Any]) -> None:
        self.sort_columns, self.settings = sort_columns, settings
        self.unread = by_own_names(tensors)

    def optional(self, name: str) -> Array | None:
        return numbers(name, self.unread.pop(name)) if name in self.unread else None

    def take(self, name: str, axes: int | None = None) -> Array:
        if (tensor := self.optional(name)) is None:
            raise UsageError(f"this format needs the tensor {name!r}, which the layer lacks.")
        if axes is not None and tensor.ndim != axes:
            raise UsageError(f"{name} must have {axes} axes, not the shape {tensor.shape}.")
        return tensor

    def pack(
        self,
        weights: Array,
        scales: Array,
        read: Config,
        zeros: Array | None = None,
        tensor_scale: Array | None = None,
    ) -> Packed:
        """Pack a layer. `read` holds those of its settings that do not follow from the arrays."""
        bias = self.optional("bias")
        *experts, n, columns = weights.shape
        implied = {
            "n": n,
            "k": columns * (2 if read["weights"] == "e2m1" else 1),
            "experts": experts[0] if experts else 0,
            "scales": scale_type(scales),
            "zeros": "none" if zeros is None else "int8",
            "tensor_scale": tensor_scale is not None,
            "bias": bias is not None,
        }
        layer = layer_of({"group": 0, "block": 1, **implied, **read}, self.settings)
        return Packed(layer, pack(layer, weights, scales, zeros, tensor_scale, bias))


def _setting(config: Config, name: str) -> Any:
    if config.get(name) is None:
        raise UsageError(f"the quantization_config has no {name!r}.")
    return config[name]


def _one_of(name: str, given: object, *known: object) -> Any:
    value = given.lower() if isinstance(given, str) else given
    if value not in known:
        raise UsageError(
            f"ptxgen reads checkpoints whose {name} is {' or '.join(map(str, known))}, not {given!r:.40}."
        )
    return value


def _gptq(source: _Source, config: Config) -> Packed:
    stored = config.get("checkpoint_format") or config.get("format") or "gptq"
    return from_gptq(
        source.take("qweight"),
        source.take("qzeros"),
        source.take("scales"),
        source.optional("g_idx"),
        source.optional("bias"),
        bits=_setting(config, "bits"),
        group_size=_setting(config, "group_size"),
        v2=_one_of("checkpoint_format", stored, "gptq", "gptq_v2") == "gptq_v2",
        sort_columns=source.sort_columns,
        **source.settings,
    )


def _awq(source: _Source, config: Config) -> Packed:
    _one_of("version", config.get("version") or config.get("format") or "gemm", "gemm")
    _one_of("bits", _setting(config, "bits"), 4)
    return from_awq(
        source.take("qweight"),
        source.take("qzeros"),
        source.take("scales"),
        source.optional("bias"),
        group_size=_setting(config, "group_size"),
        **source.settings,
    )


def _fp8(source: _Source, config: Config) -> Packed:
    """Despite its name, `weight_scale_inv` multiplies the weights."""
    weights = source.take("weight", axes=2)
    scales = source.take("weight_scale_inv" if "weight_scale_inv" in source.unread else "weight_scale")
    return _scaled(source, weights, scales, _fp8_type(weights), config.get("weight_block_size"))


def _mxfp4(source: _Source, config: Config) -> Packed:
    """gpt-oss stores its codes as, for example, `down_proj_blocks[experts, n, k / 32, 16]`."""
    blocks = source.take("blocks")
    if blocks.ndim not in (3, 4):
        raise UsageError(f"blocks must be [n, k / 32, 16], with experts before that, not {blocks.shape}.")
    return _fp4(source, blocks.reshape(*blocks.shape[:-2], -1), source.take("scales"), _MX_GROUP)


def _modelopt(source: _Source, config: Config) -> Packed:
    """ModelOpt's `weight_scale_2` multiplies the groups' scales."""
    known = ("nvfp4", "w4a16_nvfp4", "fp8", "fp8_per_channel_per_token")
    if _one_of("quant_algo", _setting(config, "quant_algo"), *known).startswith("fp8"):
        return _fp8(source, {})
    weights, scales = source.take("weight", axes=2), source.take("weight_scale")
    return _fp4(source, weights, scales, _NVFP4_GROUP, source.take("weight_scale_2"))


def _compressed_tensors(source: _Source, config: Config) -> Packed:
    scheme = _weight_scheme(config)
    kind = _one_of("weights' type", scheme.get("type", "int"), "int", "float")
    bits = _one_of("num_bits", _setting(scheme, "num_bits"), *(range(1, 9) if kind == "int" else (4, 8)))
    scales, size = source.take("weight_scale"), scheme.get("group_size")
    if (kind, bits) == ("float", 4):
        weights = source.take("weight_packed", axes=2)
        if _one_of("group_size for FP4", size, _NVFP4_GROUP, _MX_GROUP) == _MX_GROUP:
            return _fp4(source, weights, scales, _MX_GROUP)
        divisor = source.take("weight_global_scale").astype(np.float64)  # the reciprocal of ModelOpt's
        if not divisor.all():
            raise UsageError("weight_global_scale divides the weights, so it cannot be 0.")
        return _fp4(source, weights, scales, _NVFP4_GROUP, 1 / divisor)
    weights, zeros = _compressed_values(source, bits)
    if zeros is None and not scheme.get("symmetric", True):
        raise UsageError("the weights are not symmetric, so the layer needs its 'weight_zero_point'.")
    g_idx, stored = source.optional("weight_g_idx"), scales.shape[1] if scales.ndim == 2 else 0
    grouping = find_grouping(weights.shape[1], size or -1, g_idx, stored, source.sort_columns)
    if zeros is not None and g_idx is not None:
        shaped("weight_zero_point, once unpacked,", zeros, (len(weights), grouping.stored))
    weights, scales, zeros = grouping.apply(weights, scales, zeros)
    name = f"int{bits}" if kind == "int" else _fp8_type(weights)
    block = scheme.get("block_structure") or ((1, grouping.size) if grouping.size else None)
    return _scaled(source, weights, scales, name, block, zeros)._replace(order=grouping.order)


def _weight_scheme(config: Config) -> Config:
    if config.get("transform_config"):
        raise UsageError(
            "this checkpoint's transform_config rotates its weights, which ptxgen does not undo."
        )
    groups = _setting(config, "config_groups")
    described = groups.values() if isinstance(groups, Mapping) else ()
    schemes = [group["weights"] for group in described if isinstance(group, Mapping) and group.get("weights")]
    if not schemes or not isinstance(schemes[0], Mapping) or any(other != schemes[0] for other in schemes):
        raise UsageError("config_groups must describe one kind of `weights`. Pass only this layer's group.")
    return schemes[0]


def _compressed_values(source: _Source, bits: int) -> tuple[Array, Array | None]:
    """Unpack the weights, which are packed along k, and any zero points, which are packed along n."""
    if "weight_packed" in source.unread:
        n, k = shaped("weight_shape", source.take("weight_shape"), (2,)).astype(int).tolist()
        words = shaped("weight_packed", source.take("weight_packed"), (n, cdiv(k * bits, 32)))
        weights = signed(unpack_words("weight_packed", words, bits)[:, :k], bits)
    else:
        weights = source.take("weight", axes=2)
    zeros = source.optional("weight_zero_point")
    if zeros is not None and zeros.dtype == np.int32:
        zeros = signed(unpack_words("weight_zero_point", zeros.T, bits).T[: len(weights)], bits)
    return weights, zeros


def _fp8_type(weights: Array) -> str:
    if weights.dtype.itemsize > 1:
        raise UsageError(f"weight holds {weights.dtype}, not FP8: this layer was left unquantised.")
    return "e5m2" if weights.dtype == e5m2.numpy else "e4m3"


def _fp4(source: _Source, weights: Array, scales: Array, group: int, factor: Array | None = None) -> Packed:
    if weights.dtype != np.uint8:
        raise UsageError(f"FP4 weights come two to a uint8, not as {weights.dtype}.")
    read = {"weights": "e2m1", "scales": "e8m0" if group == _MX_GROUP else "e4m3", "group": group}
    return source.pack(weights, scales, read, tensor_scale=None if factor is None else factor.reshape(-1))


def _scaled(
    source: _Source, weights: Array, scales: Array, kind: str, block: Any, zeros: Array | None = None
) -> Packed:
    """Pack weights with a scale for each `block`, or without one for each row or the whole matrix."""
    (n, k), read = weights.shape, dict[str, Any](weights=kind)
    if scales.dtype == np.uint8 or scales.dtype.name == "float8_e8m0fnu":
        read["scales"] = "e8m0"
    if zeros is not None and not zeros.any():
        zeros = None
    if block is None:
        read["block"] = n if scales.size == 1 else 1
        scales, zeros = scales.reshape(-1, 1), None if zeros is None else zeros.reshape(-1, 1)
    elif isinstance(block, list | tuple) and len(block) == 2:
        read |= {"block": block[0], "group": group_of(block[1], k)}
    else:
        raise UsageError(f"a block of scales is [rows, columns], not {block!r:.40}.")
    return source.pack(weights, scales, read, zeros)


_READERS: dict[str, Callable[[_Source, Config], Packed]] = {
    "gptq": _gptq,
    "awq": _awq,
    "compressed-tensors": _compressed_tensors,
    "modelopt": _modelopt,
    "fp8": _fp8,
    "fbgemm_fp8": _fp8,
    "mxfp4": _mxfp4,
}
