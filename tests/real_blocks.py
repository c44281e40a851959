"""Real weights and activations, with their products. `data/README.md` says where they come from."""

from pathlib import Path

import gguf
import numpy as np

REAL = {
    tensor.name: np.array(tensor.data)
    for tensor in gguf.GGUFReader(Path(__file__).parent / "data" / "real_blocks.gguf").tensors
}
