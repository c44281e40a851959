"""llama.cpp as a peer, through the libraries of `llama-cpp-python` built with CUDA.

ggml records its own CUDA graph, so it is timed by the host's clock over several replays of that graph. As
for our kernels, the products follow each other on one stream, each on its own copy of the buffers.
"""

import ctypes
import functools
import importlib.util
import statistics
import time
from collections.abc import Sequence
from ctypes import c_bool, c_int, c_int64, c_size_t, c_void_p
from pathlib import Path
from types import SimpleNamespace

import gguf
import numpy as np

from benchmarks.harness import Contender
from ptxgen.runtime.timing import copies_needed

_PRODUCTS = 128
"""A graph holds at least this many products, so that the gap between replays does not count."""
_REPLAYS = 4


class _InitParams(ctypes.Structure):
    _fields_ = (("mem_size", c_size_t), ("mem_buffer", c_void_p), ("no_alloc", c_bool))


_SIGNATURES = {
    "init": (_InitParams,),
    "new_tensor_2d": (c_void_p, c_int, c_int64, c_int64),
    "mul_mat": (c_void_p, c_void_p, c_void_p),
    "new_graph": (c_void_p,),
    "build_forward_expand": (c_void_p, c_void_p),
    "backend_cuda_init": (c_int,),
    "backend_alloc_ctx_tensors": (c_void_p, c_void_p),
    "backend_tensor_set": (c_void_p, c_void_p, c_size_t, c_size_t),
    "backend_tensor_get": (c_void_p, c_void_p, c_size_t, c_size_t),
    "backend_tensor_copy": (c_void_p, c_void_p),
    "backend_graph_compute_async": (c_void_p, c_void_p),
    "backend_synchronize": (c_void_p,),
    "log_set": (c_void_p, c_void_p),
}


@ctypes.CFUNCTYPE(None, c_int, c_void_p, c_void_p)
def _silence(level, text, data):
    pass


@functools.cache
def _ggml() -> SimpleNamespace | None:
    package = importlib.util.find_spec("llama_cpp")
    library = package and Path(package.origin).parent / "lib" / "libggml-cuda.so"
    if not library or not library.exists():
        return None
    loaded, ggml = ctypes.CDLL(str(library)), SimpleNamespace()
    for name, arguments in _SIGNATURES.items():
        function = getattr(loaded, f"ggml_{name}")
        function.argtypes, function.restype = arguments, c_void_p
        setattr(ggml, name, function)
    ggml.log_set(_silence, None)
    ggml.backend = ggml.backend_cuda_init(0)
    return ggml if ggml.backend else None


def llama_cpp_peer(format: str, x: np.ndarray, w: np.ndarray, y: np.ndarray) -> Contender | None:
    """x · wᵀ, once its result is near `y`; or None if llama.cpp is not installed with CUDA."""
    if (ggml := _ggml()) is None:
        return None
    x = np.ascontiguousarray(np.atleast_2d(x), np.float32)
    (m, k), n, copies = x.shape, len(w), copies_needed(w.nbytes + x.nbytes)
    context = ggml.init(_InitParams(1 << 22, None, True))
    graph = ggml.new_graph(context)
    weights = [
        ggml.new_tensor_2d(context, gguf.GGMLQuantizationType[format.upper()], k, n) for _ in range(copies)
    ]
    products = copies * max(1, _PRODUCTS // copies if w.nbytes < 1e8 else 8)
    rows = [ggml.new_tensor_2d(context, gguf.GGMLQuantizationType.F32, k, m) for _ in range(products)]
    results = [ggml.mul_mat(context, weights[i % copies], row) for i, row in enumerate(rows)]
    for result in results:
        ggml.build_forward_expand(graph, result)
    ggml.backend_alloc_ctx_tensors(context, ggml.backend)
    for (first, *others), array in ((weights, w), (rows, x)):
        ggml.backend_tensor_set(first, array.ctypes.data, 0, array.nbytes)
        for other in others:
            ggml.backend_tensor_copy(first, other)

    def replay(times: int) -> float:
        start = time.perf_counter()
        for _ in range(times):
            ggml.backend_graph_compute_async(ggml.backend, graph)
        ggml.backend_synchronize(ggml.backend)
        return (time.perf_counter() - start) * 1e6 / (times * products)

    replay(3)  # ggml records its graph on the second call
    got = np.empty((m, n), np.float32)
    ggml.backend_tensor_get(results[-1], got.ctypes.data, 0, got.nbytes)
    if not np.linalg.norm(got - y) < 0.05 * np.linalg.norm(y):  # its int8 activations cost about 1%
        raise RuntimeError(f"llama.cpp's {format} product is wrong, so it was not timed.")
    return Contender("llama.cpp", lambda: statistics.median(replay(_REPLAYS) for _ in range(3)), w.nbytes)


class LlamaCppDecoder:
    """A whole model with llama.cpp's defaults, which are flash attention and an f16 cache."""

    def __init__(self, path: Path, context: int) -> None:
        import llama_cpp

        self._api = api = llama_cpp
        api.llama_backend_init()
        placement, settings = api.llama_model_default_params(), api.llama_context_default_params()
        placement.n_gpu_layers, settings.n_ctx, settings.n_batch = 999, context, context
        model = api.llama_model_load_from_file(bytes(path), placement)
        self._context = api.llama_init_from_model(model, settings)
        self._vocabulary = api.llama_vocab_n_tokens(api.llama_model_get_vocab(model))

    @staticmethod
    def is_installed() -> bool:
        return _ggml() is not None

    def keep(self, tokens: int) -> None:
        """Forget all but the first of the cached tokens."""
        self._api.llama_memory_seq_rm(self._api.llama_get_memory(self._context), 0, tokens, -1)

    def feed(self, tokens: Sequence[int]) -> np.ndarray:
        """The logits after them. Like `llama-bench`, it spends no time on sampling."""
        api, ids = self._api, (ctypes.c_int32 * len(tokens))(*tokens)
        if api.llama_decode(self._context, api.llama_batch_get_one(ids, len(ids))):
            raise RuntimeError("llama.cpp failed to decode.")
        return np.ctypeslib.as_array(api.llama_get_logits_ith(self._context, -1), (self._vocabulary,))
