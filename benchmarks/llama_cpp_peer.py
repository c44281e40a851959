"""llama.cpp as a peer, through the libraries of `llama-cpp-python` built with CUDA.

For products alone, `GGML_LIBRARIES` may name another folder that holds `libggml-cuda.so`.

ggml records its own CUDA graph, so it is timed by the host's clock over several replays of that graph. As
for our kernels, the products follow each other on one stream, each on its own copy of the buffers.
"""

import ctypes
import functools
import importlib.util
import itertools
import os
import statistics
import time
import weakref
from collections.abc import Sequence
from ctypes import POINTER, c_bool, c_char_p, c_int, c_int64, c_size_t, c_void_p
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import gguf
import numpy as np

from benchmarks.harness import Contender, to_torch
from ptxgen.runtime.timing import copies_needed

_MAX_PRODUCTS = 512
_GRAPH_SECONDS = 0.002
"""A graph takes at least about this long, so that the gap between replays does not count."""
_BYTES_A_SECOND, _FLOPS_A_SECOND, _LAUNCH_SECONDS = 3e12, 2e14, 4e-6
"""Rough figures, from which only the size of a graph is chosen."""
_REPLAYS = 4
_USAGE_WEIGHTS = 1
_LOG_ERROR = 4


class _InitParams(ctypes.Structure):
    _fields_ = (("mem_size", c_size_t), ("mem_buffer", c_void_p), ("no_alloc", c_bool))


class _BuildFeature(ctypes.Structure):
    _fields_ = (("name", c_char_p), ("value", c_char_p))


_SIGNATURES = {
    "init": (_InitParams,),
    "free": (c_void_p,),
    "new_tensor_2d": (c_void_p, c_int, c_int64, c_int64),
    "get_data": (c_void_p,),
    "mul_mat": (c_void_p, c_void_p, c_void_p),
    "new_graph": (c_void_p,),
    "build_forward_expand": (c_void_p, c_void_p),
    "backend_cuda_init": (c_int,),
    "backend_cuda_reg": (),
    "backend_reg_get_proc_address": (c_void_p, c_char_p),
    "backend_supports_op": (c_void_p, c_void_p),
    "backend_alloc_ctx_tensors": (c_void_p, c_void_p),
    "backend_buffer_set_usage": (c_void_p, c_int),
    "backend_buffer_free": (c_void_p,),
    "backend_graph_compute_async": (c_void_p, c_void_p),
    "backend_synchronize": (c_void_p,),
    "log_set": (c_void_p, c_void_p),
}


@ctypes.CFUNCTYPE(None, c_int, c_char_p, c_void_p)
def _log_errors(level, text, data):
    if level == _LOG_ERROR:
        os.write(2, text)


def _packaged_libraries() -> Path | None:
    package = importlib.util.find_spec("llama_cpp")
    return package and Path(package.origin).parent / "lib"


@functools.cache
def _ggml() -> SimpleNamespace | None:
    folder = os.environ.get("GGML_LIBRARIES") or _packaged_libraries()
    library = folder and Path(folder, "libggml-cuda.so").absolute()
    if not library or not library.exists():
        return None
    loaded, ggml = ctypes.CDLL(str(library)), SimpleNamespace()
    for name, arguments in _SIGNATURES.items():
        function = getattr(loaded, f"ggml_{name}")
        function.argtypes, function.restype = arguments, c_void_p
        setattr(ggml, name, function)
    ggml.backend_supports_op.restype = c_bool
    ggml.log_set(_log_errors, None)
    ggml.backend = ggml.backend_cuda_init(0)
    return ggml if ggml.backend else None


def require_fast_build() -> None:
    """Refuse a build that would make a slow peer."""
    import torch

    if (ggml := _ggml()) is None:
        raise RuntimeError("neither GGML_LIBRARIES nor llama-cpp-python has a libggml-cuda.so that starts.")
    registry = ggml.backend_cuda_reg()
    address = ggml.backend_reg_get_proc_address(registry, b"ggml_backend_get_features")
    listed = ctypes.CFUNCTYPE(POINTER(_BuildFeature), c_void_p)(address)(registry)
    features = {f.name.decode(): f.value.decode() for f in itertools.takewhile(lambda f: f.name, listed)}
    architecture = "{}{}0".format(*torch.cuda.get_device_capability())
    if architecture not in features["ARCHS"].split(","):
        raise RuntimeError(f"llama.cpp was built for {features['ARCHS']}, but this GPU is {architecture}.")
    if "USE_GRAPHS" not in features or "GGML_CUDA_DISABLE_GRAPHS" in os.environ:
        raise RuntimeError("llama.cpp's CUDA graphs are off.")
    if "FORCE_CUBLAS" in features:
        raise RuntimeError("llama.cpp was built without its quantised GEMM.")


def _view(tensor: int, shape: Sequence[int], typestr: str) -> Any:
    """A ggml tensor's memory on the GPU, as torch's."""
    import torch

    data = _ggml().get_data(tensor), False
    interface = {"shape": tuple(shape), "typestr": typestr, "data": data, "version": 2}
    return torch.as_tensor(SimpleNamespace(__cuda_array_interface__=interface), device="cuda")


class GgmlProducts:
    """A graph of x · wᵀ on copies of torch's f32 `x` and stored rows `w`: many if `timed`, or else one."""

    def __init__(self, format: str, x: Any, w: Any, timed: bool = True) -> None:
        import torch

        ggml, types, (m, k), n = _ggml(), gguf.GGMLQuantizationType, x.shape, len(w)
        nbytes = w.nbytes + x.nbytes + 4 * m * n
        seconds = max(nbytes / _BYTES_A_SECOND, 2 * m * n * k / _FLOPS_A_SECOND, _LAUNCH_SECONDS)
        copies = copies_needed(nbytes) if timed else 1
        rounds = max(1, min(int(_GRAPH_SECONDS / seconds), _MAX_PRODUCTS) // copies) if timed else 1

        constants, context = self._context(), self._context()
        weights = [ggml.new_tensor_2d(constants, types[format.upper()], k, n) for _ in range(copies)]
        rows = [ggml.new_tensor_2d(context, types.F32, k, m) for _ in range(copies * rounds)]
        self._results = [ggml.mul_mat(context, weights[i % copies], row) for i, row in enumerate(rows)]
        if not ggml.backend_supports_op(ggml.backend, self._results[0]):
            raise RuntimeError(f"llama.cpp has no CUDA kernel for {format}.")
        self._graph, self._shape = ggml.new_graph(context), (m, n)
        for result in self._results:
            ggml.build_forward_expand(self._graph, result)
        # As in a model. Its small-M kernels start to read such a buffer before the last launch has ended.
        ggml.backend_buffer_set_usage(self._allocate(constants), _USAGE_WEIGHTS)
        self._allocate(context)
        for tensors, source in (weights, w.view(torch.uint8)), (rows, x.view(torch.uint8)):
            for tensor in tensors:
                _view(tensor, source.shape, "|u1").copy_(source)
        torch.cuda.synchronize()
        self._replay(3 if timed else 1)  # ggml records its graph on the second call

    def _context(self) -> int:
        context = _ggml().init(_InitParams(1 << 22, None, True))
        weakref.finalize(self, _ggml().free, context).atexit = False
        return context

    def _allocate(self, context: int) -> int:
        if not (buffer := _ggml().backend_alloc_ctx_tensors(context, _ggml().backend)):
            raise MemoryError("llama.cpp found too little memory on the GPU.")
        weakref.finalize(self, _ggml().backend_buffer_free, buffer).atexit = False
        return buffer

    def _replay(self, times: int) -> float:
        ggml, start = _ggml(), time.perf_counter()
        for _ in range(times):
            ggml.backend_graph_compute_async(ggml.backend, self._graph)
        ggml.backend_synchronize(ggml.backend)
        return (time.perf_counter() - start) * 1e6 / (times * len(self._results))

    def result(self) -> Any:
        import torch

        y = _view(self._results[-1], self._shape, "<f4").clone()
        torch.cuda.synchronize()  # the graph's memory may be freed next
        return y

    def microseconds(self) -> float:
        return statistics.median(self._replay(_REPLAYS) for _ in range(3))


def llama_cpp_peer(format: str, x: np.ndarray, w: np.ndarray, y: np.ndarray) -> Contender | None:
    """x · wᵀ, once its result is near `y`; or None if llama.cpp is not installed with CUDA."""
    if _ggml() is None:
        return None
    products = GgmlProducts(format, to_torch(np.atleast_2d(x).astype(np.float32)), to_torch(w))
    got = products.result().cpu().numpy()
    if not np.linalg.norm(got - y) < 0.05 * np.linalg.norm(y):  # its int8 activations cost about 1%
        raise RuntimeError(f"llama.cpp's {format} product is wrong, so it was not timed.")
    return Contender("llama.cpp", products.microseconds, w.nbytes)


class LlamaCppDecoder:
    """A whole model with llama.cpp's defaults, which are flash attention and an f16 cache."""

    def __init__(self, path: Path, context: int) -> None:
        import llama_cpp

        self._api = api = llama_cpp
        api.llama_backend_init()
        placement, settings = api.llama_model_default_params(), api.llama_context_default_params()
        placement.n_gpu_layers, settings.n_ctx, settings.n_batch = 999, context, context
        self._model = model = api.llama_model_load_from_file(bytes(path), placement)
        self._context = api.llama_init_from_model(model, settings)
        self._vocabulary = api.llama_vocab_n_tokens(api.llama_model_get_vocab(model))

    @staticmethod
    def is_installed() -> bool:
        return _packaged_libraries() is not None and _ggml() is not None

    def close(self) -> None:
        self._api.llama_free(self._context)
        self._api.llama_model_free(self._model)

    def keep(self, tokens: int) -> None:
        """Forget all but the first of the cached tokens."""
        self._api.llama_memory_seq_rm(self._api.llama_get_memory(self._context), 0, tokens, -1)

    def feed(self, tokens: Sequence[int]) -> np.ndarray:
        """The logits after them. Like `llama-bench`, it spends no time on sampling."""
        api, ids = self._api, (ctypes.c_int32 * len(tokens))(*tokens)
        if api.llama_decode(self._context, api.llama_batch_get_one(ids, len(ids))):
            raise RuntimeError("llama.cpp failed to decode.")
        return np.ctypeslib.as_array(api.llama_get_logits_ith(self._context, -1), (self._vocabulary,))
