"""llama.cpp's matrix product as a peer, through the ggml libraries of `llama-cpp-python` built with CUDA.

ggml records its own CUDA graph, so it is timed by the host's clock over several replays of that graph. As
for our kernels, the products follow each other on one stream, each on its own copy of the buffers.
"""

import ctypes
import functools
import importlib.util
import statistics
import time
from ctypes import c_bool, c_int, c_int64, c_size_t, c_void_p
from pathlib import Path
from types import SimpleNamespace

import gguf
import numpy as np

from benchmarks.harness import Contender
from ptxgen.runtime.timing import Timing, copies_needed

_PRODUCTS = 128
"""At least this many to a graph, so that the gap between replays does not count."""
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
    return ggml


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

    def measure() -> Timing:
        each = [replay(_REPLAYS) for _ in range(3)]
        return Timing(statistics.median(each), min(each), max(each), products, 3 * _REPLAYS)

    replay(3)  # ggml records its graph on the second call
    got = np.empty((m, n), np.float32)
    ggml.backend_tensor_get(results[-1], got.ctypes.data, 0, got.nbytes)
    if not np.linalg.norm(got - y) < 0.05 * np.linalg.norm(y):  # its int8 activations cost about 1%
        raise RuntimeError(f"llama.cpp's {format} product is wrong, so it was not timed.")
    return Contender("llama.cpp", measure, w.nbytes)
