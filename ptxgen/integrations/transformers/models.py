"""`accelerate` and `from_pretrained`, which put a transformers model on our kernels."""

import copy
import functools
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoConfig, AutoModelForCausalLM, PreTrainedModel
from transformers.utils import cached_file

from ptxgen import UsageError
from ptxgen.integrations.transformers import quantizer, swapping
from ptxgen.integrations.transformers.checkpoints import SafetensorsCheckpoint
from ptxgen.integrations.transformers.gguf_checkpoint import GgufCheckpoint

_HUB_OPTIONS = (
    "cache_dir",
    "force_download",
    "local_files_only",
    "proxies",
    "revision",
    "subfolder",
    "token",
)


def accelerate(model: Any, weights: Any = None) -> Any:
    """Swap in our attention, linear attention, norms and experts, in place, and give the model back.

    With `weights`, a format or a scheme that `Weight.quantize` takes, the linear layers and the experts are
    quantised too, but for the head and the routers. A module that is not recognised stays, with a warning.
    """
    if not isinstance(model, PreTrainedModel):
        raise UsageError(f"accelerate takes a transformers model, not a {type(model).__name__}.")
    loader = getattr(model, "hf_quantizer", None)
    is_decoded_gguf = getattr(loader, "packed_modules", None) == {}
    if not (isinstance(loader, quantizer.PtxgenQuantizer | None) or is_decoded_gguf):
        raise UsageError(
            "another library holds this model's quantised weights. "
            "Load it with ptxgen.integrations.transformers.from_pretrained instead."
        )
    swapping.require_whole_weights(model)
    if weights is not None:
        swapping.quantize(model, weights)
    quantizer.adopt(model)
    swapping.fuse(model)
    model.set_attn_implementation("ptxgen")
    return model


def from_pretrained(
    name_or_path: str | os.PathLike[str],
    *,
    gguf_file: str | None = None,
    model_class: Any = None,
    activations: str | None = None,
    **options: Any,
) -> Any:
    """An accelerated model, with the weights of a GGUF, GPTQ, AWQ or FP8 checkpoint kept packed.

    `name_or_path` is a repository, a folder or a GGUF file. `model_class` defaults to `AutoModelForCausalLM`.
    `activations="f16"` keeps them at 16 bits where the checkpoint would quantise them. The other options are
    those of transformers' `from_pretrained`.
    """
    if "quantization_config" in options:
        raise UsageError("the checkpoint says how it is quantised. To quantise floats, call `accelerate`.")
    path, hub = os.fspath(name_or_path), _taken(options, _HUB_OPTIONS)
    config = copy.deepcopy(options.pop("config", None))
    if gguf_file is not None:
        return _from_gguf(GgufCheckpoint(cached_file(path, gguf_file, **hub), config), model_class, options)
    if path.lower().endswith(".gguf") and not Path(path).is_dir():
        return _from_gguf(GgufCheckpoint(path, config), model_class, options)
    hub |= _taken(options, ["trust_remote_code"])
    if config is None:  # it would keep these for itself, and a text model's own config would not get them
        kept = _taken(options, ["dtype", "attn_implementation"])
        config, options = AutoConfig.from_pretrained(path, return_unused_kwargs=True, **hub, **options)
        options |= kept
    load = functools.partial(
        (model_class or AutoModelForCausalLM).from_pretrained, path, config=config, **hub
    )
    if (written := _foreign_quantization(config)) is not None:
        settings = {} if activations is None else {"activations": activations}
        source = functools.partial(SafetensorsCheckpoint, config=written, settings=settings)
        return load(quantization_config=quantizer.PtxgenConfig.reading(source), **options)
    loaded = load(**options)
    model = accelerate(loaded[0] if options.get("output_loading_info") else loaded)
    model.set_attn_implementation(options.get("attn_implementation") or "ptxgen")
    return loaded


def _from_gguf(checkpoint: GgufCheckpoint, model_class: Any, options: dict[str, Any]) -> Any:
    """transformers gives a `gguf_file` only to its own quantizer, so the floats go in as a `state_dict`."""
    wants_report = options.pop("output_loading_info", False)
    if model_class not in (None, AutoModelForCausalLM):
        raise UsageError("a GGUF file holds a causal language model, so leave model_class out.")
    model, report = MODEL_FOR_CAUSAL_LM_MAPPING[type(checkpoint.config)].from_pretrained(
        None,
        config=checkpoint.config,
        state_dict=checkpoint.floats(),
        quantization_config=quantizer.PtxgenConfig.reading(lambda _: checkpoint),
        output_loading_info=True,
        **options,
    )
    if keys := report["missing_keys"] or report["unexpected_keys"]:
        raise UsageError(
            f"the file {'lacks' if report['missing_keys'] else 'has an unexpected'} {min(keys)}."
        )
    return (model, report) if wants_report else model


def _foreign_quantization(config: Any) -> dict[str, Any] | None:
    """Take out another tool's `quantization_config`, which would make transformers look for that tool."""
    found = None
    for each in (config.get_text_config(decoder=True), config):
        if written := getattr(each, "quantization_config", None):
            written = written if isinstance(written, dict) else written.to_dict()
            if written.get("quant_method") != "ptxgen":
                found = written
                del each.quantization_config
    return found


def _taken(options: dict[str, Any], names: Iterable[str]) -> dict[str, Any]:
    return {name: options.pop(name) for name in names if name in options}
