"""What happens once a model's tensors have been read: packing every layer, and building every kernel."""

import hashlib
import os
import time
import weakref
from collections import Counter
from collections.abc import Callable, Hashable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from vllm.config import get_current_vllm_config
from vllm.logger import init_logger

import ptxgen

logger = init_logger("vllm.ptxgen")

_MAX_THREADS = 8
"""The most threads that pack layers, since each holds a few copies of one on the host."""

Inbox = dict[Hashable, dict[str, Any]]
"""The tensors that a layer has been given, whole and on the host: by vLLM's shard id, and then by name."""


class PackedMethod:
    """What our quantisation methods share. Each serves one layer.

    Their parameters are empty, and only catch the tensors that vLLM's loader hands them. When vLLM asks the
    first layer to process its weights, all of them do, so that threads can share the work.
    """

    noun: str
    """What the line in the log calls such a layer."""
    nbytes = 0
    """The size of the layer's weights on the device."""

    def enlist(self, layer: Any, dtype: Any) -> None:
        self.vllm_config, self.dtype, self.is_packed = get_current_vllm_config(), dtype, False
        self.max_rows: int = self.vllm_config.scheduler_config.max_num_batched_tokens
        self.inbox: Inbox = {}
        self.parent: Callable[[], Any] = lambda: None
        layer.register_buffer("ptxgen_handle", torch.zeros(1, dtype=torch.int32), persistent=False)
        _waiting[layer] = None
        if not _hooks:
            _hooks.append(torch.nn.modules.module.register_module_module_registration_hook(_note_parent))

    def catch(self, layer: Any, name: str, receive: Callable[..., Any]) -> None:
        parameter = torch.nn.Parameter(torch.empty(0, dtype=self.dtype), requires_grad=False)
        parameter.weight_loader = receive
        layer.register_parameter(name, parameter)

    def process_weights_after_loading(self, layer: Any) -> None:
        if layer in _waiting:
            _start(self.vllm_config)
        if not self.is_packed:
            raise ptxgen.UsageError(f"the model's files hold no weights for {name_of(layer)}.")
        if self.inbox:
            raise ptxgen.UsageError("ptxgen's layers cannot load other weights. Restart the server instead.")

    def pack(self, layer: Any) -> None:
        """Turn the inbox into this rank's Weights on the device. Other layers do so at the same time."""
        raise NotImplementedError

    def warm_ups(self, layer: Any) -> dict[Hashable, Callable[[], object]]:
        """Calls that build all its kernels, under keys that layers with the same kernels share."""
        raise NotImplementedError

    def row_counts(self) -> list[int]:
        """Give row counts that reach every kernel. Ops change kernels only between two powers of two."""
        powers = (2**power for power in range(self.max_rows.bit_length() + 1))
        return sorted({min(count, self.max_rows) for power in powers for count in (power, power + 1)})


_waiting: weakref.WeakKeyDictionary[Any, None] = weakref.WeakKeyDictionary()
"""The layers that are not packed yet, in order."""
_hooks: list[Any] = []


def name_of(layer: Any) -> str:
    return getattr(layer, "prefix", "") or getattr(layer, "layer_name", type(layer).__name__)


def _note_parent(parent: Any, name: str, child: Any) -> None:
    """vLLM shows a method only its own layer, but fusing an activation needs the module around it."""
    if child is not None and child in _waiting:
        child.quant_method.parent = weakref.ref(parent)


def _start(vllm_config: Any) -> None:
    started, enlisted = time.perf_counter(), list(_waiting)
    _waiting.clear()
    _hooks.pop().remove()
    # Kernels keep their workspaces by stream, so the threads launch on the one that will serve.
    stream = torch.cuda.current_stream() if enlisted[0].ptxgen_handle.is_cuda else None
    threads = min(os.cpu_count() or 1, _MAX_THREADS)
    with ThreadPoolExecutor(threads, initializer=torch.cuda.set_stream, initargs=(stream,)) as pool:
        list(pool.map(_pack, [layer for layer in enlisted if layer.quant_method.inbox]))
        for layer in enlisted:
            if tie := getattr(layer.quant_method, "tie", None):
                tie(layer)
        layers, packed = [layer for layer in enlisted if layer.quant_method.is_packed], time.perf_counter()
        jobs = {key: job for layer in layers for key, job in layer.quant_method.warm_ups(layer).items()}
        list(pool.map(lambda job: job(), jobs.values()))
    _adjust(vllm_config, layers)
    counts = Counter(layer.quant_method.noun for layer in layers)
    logger.info(
        "ptxgen %s runs %s: %.2f GiB of weights, packed in %.1f s, with kernels built in %.1f s.",
        ptxgen.__version__,
        ", ".join(f"{count} {noun}{'s' * (count > 1)}" for noun, count in counts.items()),
        sum(layer.quant_method.nbytes for layer in layers) / 2**30,
        packed - started,
        time.perf_counter() - packed,
    )


def _pack(layer: Any) -> None:
    method = layer.quant_method
    try:
        method.pack(layer)
    except ptxgen.PtxgenError as error:
        raise type(error)(f"{name_of(layer)}: {error}") from None
    method.inbox.clear()
    method.is_packed = True


def _adjust(vllm_config: Any, layers: list[Any]) -> None:
    # vLLM caches compiled graphs by its config, which knows neither of this plugin nor of fused activations.
    traced = [(name_of(layer), getattr(layer.quant_method, "width", 0)) for layer in layers]
    digest = hashlib.sha256(repr(traced).encode()).hexdigest()[:16]
    vllm_config.additional_config["ptxgen"] = f"{ptxgen.__version__}-{digest}"
