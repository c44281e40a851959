"""`--quantization ptxgen`: GPTQ and AWQ checkpoints. vLLM's own configs say which layers are quantised."""

import itertools
import re
from typing import Any

from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.linear import LinearBase, RowParallelLinear, UnquantizedLinearMethod
from vllm.model_executor.layers.quantization.auto_awq import AutoAWQConfig
from vllm.model_executor.layers.quantization.auto_gptq import AutoGPTQConfig, get_moe_quant_method
from vllm.model_executor.layers.quantization.base_config import QuantizationConfig
from vllm.model_executor.layers.quantization.utils.gptq_utils import get_linear_quant_method

from ptxgen import UsageError
from ptxgen.integrations.vllm import support
from ptxgen.integrations.vllm.dense import DenseMethod
from ptxgen.integrations.vllm.experts import ExpertsMethod
from ptxgen.integrations.vllm.sources import QuantizedCheckpoint

_TELLING_KEYS = {"w_bit": "awq", "zero_point": "awq", "desc_act": "gptq"}
_COUNTS = {"bits", "w_bit", "group_size", "q_group_size"}


class GptqConfig(AutoGPTQConfig):  # type: ignore[misc]
    # vLLM's kernels take only symmetric weights of 4 and 8 bits.
    TYPE_MAP = dict.fromkeys(itertools.product((2, 3, 4, 8), (True, False))) | AutoGPTQConfig.TYPE_MAP

    def get_quant_method(self, layer: Any, prefix: str) -> Any:
        def choose(own: Any, *_: Any) -> Any:
            """`own` is this config, with the checkpoint's `dynamic` rules for the layer applied."""
            sizes = {"quant_method": "gptq", "bits": own.weight_bits, "group_size": own.group_size}
            if ours := _method(layer, QuantizedCheckpoint({**own.full_config, **sizes})):
                return ours
            if own.quant_type is None:
                raise UsageError(f"{prefix} was left to vLLM, which has no kernel for such GPTQ weights.")
            return AutoGPTQConfig.get_quant_method(self, layer, prefix)

        ask = get_moe_quant_method if isinstance(layer, RoutedExperts) else get_linear_quant_method
        return ask(self, layer, prefix, choose)


class AwqConfig(AutoAWQConfig):  # type: ignore[misc]
    def get_quant_method(self, layer: Any, prefix: str) -> Any:
        if isinstance(layer, RoutedExperts):  # vLLM's own answer would announce kernels that never run
            is_quantized = not any(name in prefix for name in self.modules_to_not_convert)
        else:
            theirs = super().get_quant_method(layer, prefix)
            is_quantized = theirs is not None and type(theirs) is not UnquantizedLinearMethod
        sizes = {"bits": self.weight_bits, "group_size": self.group_size}
        ours = is_quantized and _method(layer, QuantizedCheckpoint({**self.full_config, **sizes}))
        return ours or super().get_quant_method(layer, prefix)


class CheckpointConfig(QuantizationConfig):  # type: ignore[misc]
    """What vLLM finds under our name. It is never made: `from_config` gives one of the two above."""

    @classmethod
    def override_quantization_method(cls, hf_quant_cfg: Any, user_quant: Any, **_: Any) -> str | None:
        return "ptxgen" if user_quant == "ptxgen" else None

    @staticmethod
    def get_config_filenames() -> list[str]:
        return ["quantize_config.json", "quant_config.json"]

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Any:
        """The files of AutoGPTQ and AutoAWQ from before `quant_method` are told apart by their keys."""
        implied = next((method for key, method in _TELLING_KEYS.items() if key in config), None)
        method = str(config.get("quant_method", implied)).strip().lower()
        if method not in ("gptq", "awq"):
            raise UsageError(f"--quantization ptxgen is for GPTQ and AWQ, not {method:.40}. Leave it out.")
        counts = {key: _count(key, config[key]) for key in config.keys() & _COUNTS}
        read = (GptqConfig if method == "gptq" else AwqConfig).from_config
        return read(config | counts | {"quant_method": method})


def _count(key: str, value: Any) -> int:
    """vLLM would take "64" or 64.0 as it is, and fail far from the cause."""
    text = str(value).strip().removesuffix(".0")
    if not re.fullmatch("-?[0-9]{1,9}", text):
        raise UsageError(f"the quantization config's {key} must be a whole number, not {value!r:.40}.")
    return int(text)


def _method(layer: Any, source: QuantizedCheckpoint) -> Any:
    objection, group = None, source.config["group_size"]
    if not isinstance(layer, LinearBase | RoutedExperts):
        objection = "it takes a quantised head only from GGUF files"
    elif group != -1 and (group < 16 or group & group - 1):
        objection = f"its groups are powers of two from 16, not {group}"
    elif isinstance(layer, RowParallelLinear):
        own = layer.input_size_per_partition
        if own < layer.input_size and own % source.block({}):
            objection = "the ranks would cut through a group"
    if not support.takes(layer, objection):
        return None
    return (
        ExpertsMethod(source, layer.moe_config) if isinstance(layer, RoutedExperts) else DenseMethod(source)
    )
