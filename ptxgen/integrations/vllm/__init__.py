"""The vLLM plugin, which vLLM finds through its entry point. `docs/guides/vllm.md` describes it.

vLLM calls `register` in each of its processes, whatever the model, so nothing here may fail.
"""

import logging
from collections.abc import Callable
from importlib import metadata, util

__all__: list[str] = []

_RELEASES = {"vllm": ((0, 26), (0, 36)), "vllm-gguf-plugin": ((0, 0, 5), (0, 0, 5))}
"""The first and the last that we know. Another GGUF loader might reorder Llama's Q and K a second time."""


def register() -> None:
    """Offer `--quantization ptxgen`, and take over the layers of GGUF files."""
    if _tried("vllm", "every model", _register_checkpoints) and util.find_spec("vllm_gguf_plugin"):
        _tried("vllm-gguf-plugin", "GGUF files", _register_gguf)


def _tried(package: str, models: str, step: Callable[[], None]) -> bool:
    first, last = _RELEASES[package]
    try:
        version = metadata.version(package)
        if first <= tuple(map(int, version.partition("+")[0].split(".")[: len(first)])) <= last:
            step()
            return True
        known = " to ".join(dict.fromkeys(".".join(map(str, release)) for release in (first, last)))
        reason = f"it supports {package} {known}, not {version}"
    except Exception as error:
        reason = f"this {package} is not as it expects ({error!r})"
    logging.getLogger("vllm.ptxgen").warning("ptxgen leaves %s to vLLM: %s.", models, reason)
    return False


def _register_checkpoints() -> None:
    from vllm.model_executor.layers.quantization import register_quantization_config

    from ptxgen.integrations.vllm.checkpoints import CheckpointConfig

    register_quantization_config("ptxgen")(CheckpointConfig)


def _register_gguf() -> None:
    """The GGUF plugin keeps a loader that derives from its own, so either of us may be registered first."""
    from vllm.model_executor.model_loader import _LOAD_FORMAT_TO_MODEL_LOADER

    from ptxgen.integrations.vllm.gguf_files import GgufLoader

    _LOAD_FORMAT_TO_MODEL_LOADER["gguf"] = GgufLoader  # `register_model_loader` would warn of the change
