"""Which layers we take. Every other one is left to vLLM, with one warning for each reason."""

from typing import Any

import vllm.envs
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers import linear
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead, VocabParallelEmbedding

import ptxgen
from ptxgen.integrations.vllm.experts import ACTIVATIONS
from ptxgen.integrations.vllm.startup import logger

_LAYERS = (
    linear.ReplicatedLinear,
    linear.ColumnParallelLinear,
    linear.MergedColumnParallelLinear,
    linear.QKVParallelLinear,
    linear.RowParallelLinear,
    VocabParallelEmbedding,
    ParallelLMHead,
    RoutedExperts,
)
"""A subclass of these may lay out or cut its weights in a way of its own."""


def takes(layer: Any, objection: str | None = None) -> bool:
    """`objection` is the caller's own reason to leave the layer, if it has one."""
    if reason := _against_model(get_current_vllm_config()):
        logger.warning_once("ptxgen leaves this model to vLLM: %s.", reason)
    elif reason := objection or _against_layer(layer):
        logger.warning_once("ptxgen leaves some layers to vLLM: %s.", reason)
    return not reason


def _against_model(config: Any) -> str | None:
    offload = config.offload_config
    features = {
        "LoRA": config.lora_config,
        "offloading": offload.uva.cpu_offload_gb or offload.prefetch.offload_group_size,
        "sleep mode": config.model_config.enable_sleep_mode,
        "weight transfer": config.weight_transfer_config,
        "batch invariance": vllm.envs.VLLM_BATCH_INVARIANT,
        "dummy weights": config.load_config.load_format == "dummy",
        "sharded states": "sharded" in config.load_config.load_format,
    }
    return _first_used(features) or _against_device(config.device_config.device)


def _against_device(device: Any) -> str | None:
    if device.type != "cuda":
        return f"it needs an NVIDIA GPU, not the device {device}"
    try:
        ptxgen.native_target("cuda")
    except ptxgen.PtxgenError as error:
        return str(error).rstrip(".")
    return None


def _against_layer(layer: Any) -> str | None:
    if type(layer) not in _LAYERS:
        return f"it does not know {type(layer).__name__}"
    if not isinstance(layer, RoutedExperts):
        return None
    moe, parallel = layer.moe_config, layer.moe_config.moe_parallel_config
    features = {
        f"experts with {layer.activation.value}": layer.activation.value not in ACTIVATIONS,
        "experts with a clamped activation": layer.swiglu_limit is not None,
        "experts with biases": moe.has_bias,
        "experts whose inputs are weighted": layer.apply_router_weight_on_input,
        "experts behind an all-to-all": parallel.use_all2all_kernels,
        "experts under load balancing": parallel.enable_eplb,
    }
    return _first_used(features)


def _first_used(features: dict[str, Any]) -> str | None:
    return next((f"it does not support {name}" for name, is_used in features.items() if is_used), None)
