"""The architectures, by their names in GGUF. Each is one function, which gives both prefill and decode."""

from collections.abc import Callable
from typing import NamedTuple

from ptxgen.llm.layers import Layers
from ptxgen.llm.models import deepseek2, gemma3, gpt_oss, llama, qwen35


class Architecture(NamedTuple):
    forward: Callable[[Layers], None]
    rope: str = "neox"
    """NeoX style pairs element i with i + size / 2. For "plain", the converter made each pair neighbours."""
    has_draft_layers: bool = False
    """Whether the file may end with layers for multi-token prediction, which plain decoding leaves out."""


ARCHITECTURES = {
    "llama": Architecture(llama.forward, "plain"),
    **dict.fromkeys(("qwen2", "qwen3", "qwen3moe", "phi3"), Architecture(llama.forward)),
    **dict.fromkeys(("qwen35", "qwen35moe"), Architecture(qwen35.forward, has_draft_layers=True)),
    "gemma3": Architecture(gemma3.forward),
    "gpt-oss": Architecture(gpt_oss.forward),
    "deepseek2": Architecture(deepseek2.forward, "plain", has_draft_layers=True),
}
