"""The peers of `ops.linear`, each set up as a server would, so that it takes its fast path."""

import json
from typing import Any

import torch
from torch.nn import functional

from benchmarks.sweep.cases import Entrant
from benchmarks.sweep.products import PERIOD, QUANTIZED, LinearInputs, on_tensors, repeated
from ptxgen import ops
from ptxgen.mixed import Layer
from ptxgen.registry.quantize.weight import layer_in

_HUMMING_TYPES = {"e2m1": "float4e2m1", "e4m3": "float8e4m3", "e8m0": "float8e8m0", "bf16": "bfloat16"}
_HUMMING_TYPES["f32"] = "float32"
_FP8_BLOCK = 128
_SCALE_ALIGNMENT = 4
"""Both FP8 peers want each run of f32 scales to be a multiple of 16 bytes."""


def cublas(p: LinearInputs) -> Entrant:
    return on_tensors(lambda x, w: functional.linear(x, w), lambda y: p.check(y, p.limit), x=p.x, w=p.w.w)


def llama_cpp(p: LinearInputs) -> Entrant:
    from benchmarks.llama_cpp_peer import GgmlProducts, require_fast_build

    require_fast_build()
    return Entrant(
        lambda: p.check(GgmlProducts(p.kind, p.x, p.w.w, timed=False).result(), QUANTIZED),
        lambda: GgmlProducts(p.kind, p.x, p.w.w).microseconds,
    )


def humming_layer(ours: Layer, n: int, distinct: torch.Tensor, **more: Any) -> Any:
    """With our scheme, and as yet without weights."""
    from humming.layer import HummingLayer

    weights, scales, activations = (
        _HUMMING_TYPES.get(name, name)
        for name in (ours.weights, ours.scales, ours.activations if ours.scales_x else "bf16")
    )
    scheme = {"dtype": weights, "scale_dtype": scales, "group_size": ours.group}
    if ours.tensor_scale:
        scheme["scale_2_type"] = "tensor"
    if ours.block > 1:
        scheme["group_size_n"] = ours.block
    with distinct.device:
        return HummingLayer(
            shape_n=n,
            shape_k=distinct.shape[1],
            weight_config=scheme,
            input_config={"dtype": activations, "group_size": ours.x_group},
            pad_n_to_multiple=256,  # its tiles must divide n and k
            pad_k_to_multiple=128,
            torch_dtype=torch.bfloat16,
            **more,
        )


def humming(p: LinearInputs) -> Entrant:
    from humming.forward import humming_forward
    from humming.tune import get_heuristics_config

    layer, m = humming_layer(layer_in(p.w.scheme), p.n, p.distinct), len(p.x)
    schema = layer.weight_schema
    few = schema.quant_tensor(p.distinct, schema, p.x.dtype)
    distinct = schema.dequant_tensors(few)
    layer.load_from_tensors({name: repeated(t, p.n) if len(t) == PERIOD else t for name, t in few.items()})
    layer.transform()
    # Left alone, it would pick this same kernel, but only after compiling those for all other counts of rows.
    config, locks = layer.humming_config, layer.locks
    tuning = json.dumps(get_heuristics_config(config, shape_m=m))

    def product(x: torch.Tensor, **buffers: torch.Tensor) -> torch.Tensor:
        return humming_forward(config, x, locks=locks, tuning_config=tuning, **buffers)

    buffers = {name: parameter.data for name, parameter in layer.named_parameters()}
    return on_tensors(product, lambda y: p.check(y, p.limit, distinct), x=p.x, **buffers)


def _quantized(x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    return ops.quantize(x, "e4m3", group=_FP8_BLOCK)


def _padded(matrix: torch.Tensor) -> torch.Tensor:
    return functional.pad(matrix, (0, -matrix.shape[1] % _SCALE_ALIGNMENT)).contiguous()


def _x_scales(x: torch.Tensor) -> torch.Tensor:
    """As `[groups, padded m]`. A server's quantiser writes them so, so the transposing is not timed."""
    return _padded(_quantized(x)[1].T)


def _block_fp8(p: LinearInputs) -> tuple[torch.Tensor, torch.Tensor]:
    """The weights' codes, and their scales as `[n / 128, k / 128]`."""
    amax = p.distinct.view(PERIOD // _FP8_BLOCK, _FP8_BLOCK, -1, _FP8_BLOCK).abs().amax((1, 3))
    scales = amax / torch.finfo(torch.float8_e4m3fn).max
    each = scales.repeat_interleave(_FP8_BLOCK, 0)
    codes = (p.distinct / each.repeat_interleave(_FP8_BLOCK, 1)).to(torch.float8_e4m3fn)
    return repeated(codes, p.n), repeated(each, p.n)[::_FP8_BLOCK].contiguous()


def deep_gemm(p: LinearInputs) -> Entrant:
    import deep_gemm

    deep_gemm._C.set_pdl(True)
    (w, scales), m = _block_fp8(p), len(p.x)

    def product(
        x: torch.Tensor, x_scales: torch.Tensor, w: torch.Tensor, scales: torch.Tensor
    ) -> torch.Tensor:
        y = x.new_empty((m, p.n))
        # DeepGEMM's own default builds n and k into the kernel. This package of it must be told to.
        deep_gemm.fp8_gemm_nt((_quantized(x)[0], x_scales.T[:m]), (w, scales), y, compiled_dims="nk")
        return y

    return on_tensors(
        product, lambda y: p.check(y, p.limit), x=p.x, x_scales=_x_scales(p.x), w=w, scales=scales
    )


def cublaslt(p: LinearInputs) -> Entrant:
    (w, scales), m = _block_fp8(p), len(p.x)
    x = functional.pad(p.x, (0, 0, 0, -m % _SCALE_ALIGNMENT))  # it takes no other count of rows
    by_row, by_block = functional.ScalingType.BlockWise1x128, functional.ScalingType.BlockWise128x128

    def product(
        x: torch.Tensor, x_scales: torch.Tensor, w: torch.Tensor, scales: torch.Tensor
    ) -> torch.Tensor:
        return functional.scaled_mm(_quantized(x)[0], w.T, x_scales.T, by_row, scales.T, by_block)

    tensors = {"x": x, "x_scales": _x_scales(x), "w": w, "scales": _padded(scales)}
    return on_tensors(product, lambda y: p.check(y[:m], p.limit), **tensors)
