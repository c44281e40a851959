"""`ptxgen.ops` as operators that torch's compiler can trace: a schema, the op and its result's shape."""

from collections.abc import Callable
from typing import Any

import torch

from ptxgen import ops
from ptxgen.blocks.vectors import VECTOR_BYTES
from ptxgen.errors import UsageError
from ptxgen.pytorch import weights
from ptxgen.registry.ops.activations import quantized_type
from ptxgen.registry.quantize.numbers import NUMBERS, SCALE_TYPES

OPERATORS = torch.ops.ptxgen
"""A module that imports this from here can count on the operators being registered."""

_LIBRARY = torch.library.Library("ptxgen", "DEF")
_GEMM_RESULTS = {
    torch.int8: torch.int32,
    torch.float8_e4m3fn: torch.bfloat16,
    torch.float8_e5m2: torch.bfloat16,
}


def _define(schema: str, op: Callable[..., Any], result: Callable[..., Any]) -> None:
    """`op` takes the arguments by name, and so does `result`, but for the first."""
    _LIBRARY.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
    name = schema.partition("(")[0]
    packet, _, overload = name.partition(".")
    arguments = getattr(getattr(OPERATORS, packet), overload or "default")._schema.arguments
    names = [argument.name for argument in arguments]
    written = {argument.name for argument in arguments if argument.alias_info}

    def run(*values: Any) -> Any:
        given = dict(zip(names, values, strict=False))
        try:
            return op(**given)
        except UsageError:  # the compiler chooses strides and offsets, and the op may not take them
            awkward = [key for key, value in given.items() if key not in written and _is_awkward(value)]
            if not awkward:
                raise
        return op(**given | {key: given[key].clone(memory_format=torch.contiguous_format) for key in awkward})

    def trace(first: Any, *values: Any) -> Any:
        return result(first, **dict(zip(names[1:], values, strict=False)))

    _LIBRARY.impl(name, run, "CompositeExplicitAutograd")
    _LIBRARY.impl(name, torch.library.fallthrough_kernel, "Autograd")
    torch.library.register_fake(f"ptxgen::{name}", trace, lib=_LIBRARY)


def _is_awkward(value: Any) -> bool:
    """A tensor whose storage was freed stays refused: copying it would read through a null pointer."""
    if not isinstance(value, torch.Tensor) or not value.untyped_storage().nbytes():
        return False
    return bool(not value.is_contiguous() or value.data_ptr() % VECTOR_BYTES)


def _alike(x: Any, /, **_: Any) -> Any:
    return x.new_empty(x.shape)


def _as_wide_as(q: Any, v: Any) -> Any:
    return q.new_empty((*q.shape[:-1], v.shape[-1]))


def _with_device_scales(op: Callable[..., Any]) -> Callable[..., Any]:
    """A schema's argument cannot be both a number and a tensor, so scales that are tensors have their own."""

    def run(k_scales: Any = None, v_scales: Any = None, **named: Any) -> Any:
        tensors = {"k_scale": k_scales, "v_scale": v_scales}
        return op(**named | {name: tensor for name, tensor in tensors.items() if tensor is not None})

    return run


def _indices(x: Any, /, **_: Any) -> Any:
    return x.new_empty(x.shape[:-1], dtype=torch.int64)


def _best(x: Any, k: int, **_: Any) -> Any:
    return x.new_empty((*x.shape[:-1], k)), x.new_empty((*x.shape[:-1], k), dtype=torch.int64)


def _codes(x: Any, dtype: Any, group: int = 0) -> Any:
    number, (*leading, k) = NUMBERS[quantized_type(dtype)], x.shape
    element, scale = (getattr(torch, each.numpy.name) for each in (number.stored, SCALE_TYPES[number.scales]))
    group = group or number.block
    codes = x.new_empty((*leading, k // 2 if number.bits == 4 else k), dtype=element)
    return codes, x.new_empty((*leading, (k + group - 1) // group if group else 1), dtype=scale)


def _fused_codes(x: Any, quantize: Any, group: int = 0, **_: Any) -> Any:
    return _codes(x, quantize, group)


def _add_rms_norm_quantize(**arguments: Any) -> Any:
    pair, total = ops.rms_norm(**arguments)
    return *pair, total


def _product(a: Any, b: Any, out_dtype: Any = None, indices: Any = None, **_: Any) -> Any:
    leading = a.shape[:-1] if indices is None else indices.shape
    return a.new_empty((*leading, b.shape[-1]), dtype=out_dtype or _GEMM_RESULTS.get(a.dtype, a.dtype))


def _routes(logits: Any, top_k: int, **_: Any) -> Any:
    shape = (*logits.shape[:-1], top_k)
    return logits.new_empty(shape, dtype=torch.int32), logits.new_empty(shape, dtype=torch.float32)


_MASKS = "float? scale=None, int window=0, float soft_cap=0.0"
_ROUTING = (
    'int top_k, bool normalize=True, str scoring="softmax", Tensor? bias=None, int groups=1,'
    " int top_groups=1, float scale=1.0"
)
_SCALES = "float? k_scale=None, float? v_scale=None"
_DEVICE_SCALES = "Tensor? k_scales=None, Tensor? v_scales=None"
_SINKS_AND_STARTS = "Tensor? sinks=None, Tensor? key_start=None, int chunk=0"
_SEQUENCES = "Tensor? offsets=None, Tensor? slots=None"
_ROPE = (
    "int? rotary_size=None, Tensor? factors=None, float magnitude=1.0, int[]? sections=None,"
    " bool interleave_sections=False"
)
_NEW_TOKENS = (
    f'Tensor? positions=None, str rope="none", float theta=10000.0, {_ROPE}, Tensor? q_gamma=None,'
    " Tensor? k_gamma=None, float eps=1e-6"
)

_define("rms_norm(Tensor x, Tensor? weight=None, float eps=1e-5) -> Tensor", ops.rms_norm, _alike)
_define(
    "gated_rms_norm(Tensor x, Tensor gate, Tensor? weight=None, float eps=1e-5) -> Tensor",
    ops.rms_norm,
    _alike,
)
_define(
    "add_rms_norm(Tensor x, Tensor residual, Tensor? weight=None, float eps=1e-5) -> (Tensor, Tensor)",
    ops.rms_norm,
    lambda x, **_: (_alike(x), _alike(x)),
)
_define(
    "layer_norm(Tensor x, Tensor? weight=None, Tensor? bias=None, float eps=1e-5) -> Tensor",
    ops.layer_norm,
    _alike,
)
_define("softmax(Tensor x, int dim=-1) -> Tensor", ops.softmax, _alike)
_define("log_softmax(Tensor x, int dim=-1) -> Tensor", ops.log_softmax, _alike)
_define("top_k(Tensor x, int k, int dim=-1) -> (Tensor, Tensor)", ops.top_k, _best)
_define("argmax(Tensor x, int dim=-1) -> Tensor", ops.argmax, _indices)
_define(
    "sample(Tensor logits, Tensor temperature, Tensor top_k, Tensor top_p, Tensor seed, Tensor(a!) counter,"
    " Tensor? min_p=None, Tensor? bitmask=None, Tensor(b!)? counts=None, Tensor? repetition_penalty=None,"
    " Tensor? presence_penalty=None, Tensor? frequency_penalty=None) -> Tensor",
    ops.sample,
    _indices,
)
_define('swiglu(Tensor gate, Tensor up, str activation="swiglu") -> Tensor', ops.swiglu, _alike)
_define(
    "elementwise(Tensor x, str epilogue, Tensor? bias=None, Tensor? residual=None,"
    " ScalarType? out_dtype=None) -> Tensor",
    weights.elementwise,
    weights.elementwise_result,
)
_define(
    f"rope(Tensor x, Tensor positions, float theta=10000.0, bool neox=False, {_ROPE}) -> Tensor",
    ops.rope,
    _alike,
)
_define(
    "linear(Tensor x, Tensor w, Tensor? bias=None, str? format=None, Tensor? residual=None,"
    ' str arithmetic="fastest", ScalarType? out_dtype=None, bool batch_invariant=False, str? epilogue=None,'
    f" {weights.TABLES_SCHEMA}, Tensor? x_scales=None) -> Tensor",
    weights.linear,
    weights.linear_result,
)
_define(
    "embedding(Tensor ids, Tensor w, str? format=None, ScalarType? out_dtype=None,"
    f" {weights.TABLES_SCHEMA}) -> Tensor",
    weights.embedding,
    weights.embedding_result,
)
# torch has no dtype for int4, so each of these also takes a name.
for _overload, _type in (("", "ScalarType"), (".named", "str")):
    _define(
        f"quantize{_overload}(Tensor x, {_type} dtype, int group=0) -> (Tensor, Tensor)", ops.quantize, _codes
    )
    _define(
        f"rms_norm_quantize{_overload}(Tensor x, Tensor? weight, float eps, {_type} quantize, int group=0)"
        " -> (Tensor, Tensor)",
        ops.rms_norm,
        _fused_codes,
    )
    _define(
        f"add_rms_norm_quantize{_overload}(Tensor x, Tensor residual, Tensor? weight, float eps,"
        f" {_type} quantize, int group=0) -> (Tensor, Tensor, Tensor)",
        _add_rms_norm_quantize,
        lambda x, **arguments: (*_fused_codes(x, **arguments), _alike(x)),
    )
    _define(
        f"swiglu_quantize{_overload}(Tensor gate, Tensor up, {_type} quantize, int group=0,"
        ' str activation="swiglu") -> (Tensor, Tensor)',
        ops.swiglu,
        _fused_codes,
    )
_define(
    "gemm(Tensor a, Tensor b, ScalarType? out_dtype=None, Tensor? offsets=None, Tensor? indices=None,"
    " bool tf32=False, bool batch_invariant=False) -> Tensor",
    ops.gemm,
    _product,
)
_define(
    f"attention(Tensor q, Tensor k, Tensor v, bool causal=False, {_MASKS}, Tensor? q_offsets=None,"
    f" Tensor? kv_offsets=None, Tensor? seq_len=None, Tensor? block_table=None, {_SCALES},"
    f" {_SINKS_AND_STARTS}, Tensor? mask=None, {_DEVICE_SCALES}) -> Tensor",
    _with_device_scales(ops.attention),
    lambda q, v, **_: _as_wide_as(q, v),
)
_define(
    "decode_attention(Tensor q, Tensor k_cache, Tensor v_cache, Tensor seq_len, Tensor? block_table=None,"
    f" {_MASKS}, {_SCALES}, int splits=0, {_SINKS_AND_STARTS}, {_DEVICE_SCALES}) -> Tensor",
    _with_device_scales(ops.decode_attention),
    lambda q, v_cache, **_: _as_wide_as(q, v_cache),
)
_define(
    f"cache_write(Tensor k, Tensor? v, Tensor(a!) k_cache, Tensor(b!)? v_cache, Tensor slots, {_SCALES},"
    f" {_DEVICE_SCALES}) -> ()",
    _with_device_scales(ops.cache_write),
    lambda k, **_: None,
)
_define(
    "rope_cache_write(Tensor q, Tensor k, Tensor v, Tensor(a!) k_cache, Tensor(b!) v_cache, Tensor slots,"
    f" {_NEW_TOKENS}, {_SCALES}, {_DEVICE_SCALES}) -> Tensor",
    _with_device_scales(ops.cache_write),
    _alike,
)
_define(
    "append_attention(Tensor q, Tensor k, Tensor v, Tensor(a!) k_cache, Tensor(b!) v_cache, Tensor seq_len,"
    f" Tensor? block_table=None, {_NEW_TOKENS}, {_MASKS}, {_SCALES}, {_SINKS_AND_STARTS},"
    f" {_DEVICE_SCALES}) -> Tensor",
    _with_device_scales(ops.decode_attention),
    lambda q, v_cache, **_: _as_wide_as(q, v_cache),
)
_define(
    'causal_conv1d(Tensor x, Tensor weight, Tensor(a!) state, Tensor? bias=None, str? activation="silu",'
    f" {_SEQUENCES}) -> Tensor",
    ops.causal_conv1d,
    _alike,
)
_define(
    "gated_delta_rule(Tensor q, Tensor k, Tensor v, Tensor g, Tensor? beta, Tensor(a!) state,"
    f" {_SEQUENCES}, bool normalize_qk=False, float? scale=None, Tensor? a_log=None, Tensor? dt_bias=None,"
    " Tensor? conv_weight=None, Tensor(b!)? conv_state=None, Tensor? conv_bias=None, Tensor? gate=None,"
    ' Tensor? norm_weight=None, float eps=1e-6, str gate_activation="silu") -> Tensor',
    ops.gated_delta_rule,
    lambda q, v, **_: _alike(v),
)
_define(f"route(Tensor logits, {_ROUTING}) -> (Tensor, Tensor)", ops.route, _routes)
_define(
    f"linear_route(Tensor x, Tensor w, {_ROUTING}, Tensor? w_bias=None) -> (Tensor, Tensor)",
    ops.linear_route,
    _routes,
)
_define(
    f"rms_norm_linear_route(Tensor x, Tensor gamma, Tensor w, {_ROUTING}, Tensor? w_bias=None,"
    " float eps=1e-05) -> (Tensor, Tensor, Tensor)",
    ops.linear_route,
    lambda x, **named: (*_routes(x, **named), _alike(x)),
)
_define(
    "moe(Tensor x, Tensor ids, Tensor weights, Tensor w_gate, Tensor? w_up, Tensor w_down, str? format=None,"
    " str? down_format=None, str? up_format=None, Tensor?[]? tables=None,"
    ' str activation="swiglu", Tensor? gate_bias=None, Tensor? up_bias=None, Tensor? down_bias=None,'
    ' Tensor? residual=None, str arithmetic="fastest") -> Tensor',
    weights.moe,
    weights.moe_result,
)
