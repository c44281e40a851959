"""Where a layer's tensors come from, and how they are cut by columns."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import ptxgen
from ptxgen import Weight

Tensors = Mapping[str, Any]


class RankColumns(NamedTuple):
    """A rank's columns of a matrix."""

    weight: Weight
    padding: tuple[int, int] = (0, 0)
    """The columns at each end that are other ranks', where a block lies across a cut."""


class WeightSource(Protocol):
    @property
    def names(self) -> tuple[str, ...]:
        """The names of the tensors that make up one matrix."""

    def read(self, tensors: Tensors | Sequence[Tensors]) -> Weight:
        """Make a matrix on the host from its tensors. A list of them gives one matrix for each expert."""

    def block(self, tensors: Tensors) -> int:
        """The columns between two places where `ptxgen.shard_columns` may cut."""

    def share(self, tensors: Tensors, rank: int, ranks: int) -> RankColumns:
        """Give the columns that multiply this rank's equal part of x."""


class QuantizedCheckpoint(NamedTuple):
    """GPTQ or AWQ, as the layer's own `quantization_config` describes it."""

    config: Mapping[str, Any]

    @property
    def names(self) -> tuple[str, ...]:
        return "qweight", "qzeros", "scales", "g_idx"

    def read(self, tensors: Tensors | Sequence[Tensors]) -> Weight:
        return Weight.from_checkpoint(tensors, self.config).to("cpu")

    def block(self, tensors: Tensors) -> int:
        return max(int(self.config["group_size"]), {2: 64, 3: 128}.get(self.config["bits"], 32))

    def share(self, tensors: Tensors, rank: int, ranks: int) -> RankColumns:
        return RankColumns(ptxgen.shard_columns(self.read(tensors), rank, ranks))
