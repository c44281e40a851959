"""Writing a made-up model as a GGUF file that llama.cpp loads too. The tests share this."""

import functools
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import gguf
import numpy as np

from ptxgen import FORMATS
from ptxgen.llm import Tensor

_DISTINCT_BLOCKS = 4096


@functools.cache
def random_matrix(name: str, *shape: int, gain: float = 1.0, seed: int = 0) -> Tensor:
    """Normal weights whose rows have the norm `gain`. Blocks repeat, since encoding them all is slow."""
    rng, format = np.random.default_rng([seed, *shape]), FORMATS[name]
    blocks = format.encode(rng.standard_normal((_DISTINCT_BLOCKS, format.block)) * gain / np.sqrt(shape[-1]))
    picks = rng.integers(_DISTINCT_BLOCKS, size=math.prod(shape) // format.block)
    return Tensor(name, shape, blocks.take(picks, axis=0).reshape(*shape[:-1], -1))


def finer_format(layer: int, layers: int) -> str:
    """That of V and down in Q4_K_M, which is finer in the first and last eighth and every third between."""
    start, stop = layers // 8, 7 * layers // 8
    return "q6_k" if not start <= layer < stop or (layer - start) % 3 == 2 else "q4_k"


def write_gguf(path: Path, metadata: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> Path:
    writer = gguf.GGUFWriter(path, metadata["general.architecture"])
    for key, value in metadata.items():
        if key != "general.architecture":
            is_count = type(value) is int and value >= 0  # llama.cpp reads no signed ones
            kind = gguf.GGUFValueType.UINT32 if is_count else gguf.GGUFValueType.get_type(value)
            writer.add_key_value(key, value, kind)
    for name, tensor in tensors.items():
        writer.add_tensor(name, tensor.data, raw_dtype=gguf.GGMLQuantizationType[tensor.format.upper()])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
