"""A Q4_K MLP whose hidden units are shared among ranks, compared with the same MLP in one piece.

    torchrun --standalone --nproc-per-node 2 examples/tensor_parallel_mlp.py

With a GPU for each rank it uses NCCL. Otherwise the ranks talk through gloo, and a machine with no GPU runs
the kernels in the simulator.
"""

import os
import sys

import numpy as np
import torch
import torch.distributed as dist

import ptxgen
from ptxgen.pytorch import QuantizedLinear

FORMAT = ptxgen.FORMATS["q4_k"]
WIDTH, HIDDEN, TOKENS = 256, 1280, 3
LIMIT = 2e-3
"""The error limit of a quantised matmul. The shards round their activations differently from the whole."""


class Mlp(torch.nn.Module):
    def __init__(self, gate: np.ndarray, up: np.ndarray, down: np.ndarray) -> None:
        super().__init__()
        self.gate, self.up, self.down = (QuantizedLinear(w, FORMAT.name) for w in (gate, up, down))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.down(torch.ops.ptxgen.swiglu(self.gate(x), self.up(x)))


def main() -> int:
    on_gpus = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if on_gpus else "cpu")
    dist.init_process_group("nccl" if on_gpus else "gloo", device_id=device if on_gpus else None)
    rank, ranks = dist.get_rank(), dist.get_world_size()

    rng = np.random.default_rng(0)  # every rank makes the same model and the same input
    gate, up, down = (FORMAT.random(rng, *shape) for shape in [(HIDDEN, WIDTH)] * 2 + [(WIDTH, HIDDEN)])
    x = torch.from_numpy(rng.standard_normal((TOKENS, WIDTH), np.float32)).to(device)

    # A rank makes some of the hidden units, and holds the columns of `down` that read them.
    part = Mlp(
        ptxgen.shard_rows(gate, rank, ranks, multiple_of=FORMAT.block),
        ptxgen.shard_rows(up, rank, ranks, multiple_of=FORMAT.block),
        ptxgen.shard_columns(down, rank, ranks, FORMAT.name),
    ).to(device)
    y = part(x)
    dist.all_reduce(y)

    whole = Mlp(gate, up, down).to(device)(x)
    comparison = ptxgen.compare(y.cpu().numpy(), whole.cpu().numpy(), limit=LIMIT)
    print(
        f"rank {rank} of {ranks}, {dist.get_backend()}, {part.down.in_features} hidden units: {comparison}\n",
        end="",
    )
    dist.destroy_process_group()
    return 0 if comparison else 1


if __name__ == "__main__":
    sys.exit(main())
