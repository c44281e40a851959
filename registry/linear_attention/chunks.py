"""The chunked form of the gated delta rule, and the record that its first launch leaves for its second.

Take a chunk of tokens that starts from the state S. Let D_ij be the decay from token j to token i, D_i that
from the chunk's start, and D that over all of it. The rows of U are the tokens' updates, and then

    T = (I + tril(beta_i D_ij k_i.k_j, -1))^-1 diag(beta)         P = tril(D_ij q_i.k_j)
    U = T (V - D_i K S)         Y = D_i Q S + P U         S' = D S + (D_end,j K)^T U

T and P do not depend on S, so `prepare.py` works them out for all chunks at once. `scan.py` then walks along
each sequence with S in registers. Every decay is one from an earlier token to a later, so none overflows.

q and k enter the MMAs as they were given. Their norms go into T, P and the factors, in f32.
"""

from ptxgen.blocks.tiles import SharedTile
from ptxgen.dtypes import f32, u8
from ptxgen.ptx import Builder, Pointer, Value
from ptxgen.registry.linear_attention.buffers import DeltaBuffers
from ptxgen.registry.linear_attention.parameters import ChunkedDeltaRule

BLOCK = 16
"""T and P are made of square blocks of this size. Those above the diagonal are zeros, and are not stored."""
TRIANGLES = ("p", "t")
TOKEN_FACTORS = ("k_read", "q_read", "write")
"""For each token, what multiplies its row of K S, its row of Q S, and its row of U in the update of S."""

_MAX_STAGES = 4
_SPARE_SHARED_BYTES = 2048


class ChunkRecords:
    """A record for each chunk and value head. Its tiles are swizzled as in the scan's shared memory."""

    def __init__(self, b: Builder, p: ChunkedDeltaRule, buffers: DeltaBuffers, tile_v: int) -> None:
        self.p, room = p, b.target.shared_bytes - _SPARE_SHARED_BYTES
        self.size = 2 * BLOCK
        """The tokens of a chunk. With 64, the first launch loses more than the second gains."""
        if 2 * self._stage_bytes(tile_v) > room:
            self.size = BLOCK
        self.stages = min(room // self._stage_bytes(tile_v), _MAX_STAGES)
        shape = buffers.sequences.tile_count(self.size), p.v_heads, self.nbytes
        self.memory = b.workspace("chunks", u8, shape)

    @property
    def tiles(self) -> dict[str, int]:
        """The columns of each. A decay for each channel is no factor of a row, so it goes into Q and K."""
        triangles = dict.fromkeys(TRIANGLES if self.p.beta_dtype else ["p"], self.size)
        decayed = ["q_read", "k_write", *["k_read"] * bool(self.p.beta_dtype)] if self.p.per_channel else []
        return triangles | dict.fromkeys(decayed, self.p.k_dim)

    @property
    def factor_count(self) -> int:
        """`TOKEN_FACTORS`, and then the chunk's whole decay, for the head or for each channel."""
        return len(TOKEN_FACTORS) * self.size + (self.p.k_dim if self.p.per_channel else 8)

    @property
    def nbytes(self) -> int:
        unpadded = 2 * self.size * sum(self.tiles.values()) + 4 * self.factor_count
        return unpadded + -unpadded % 128

    def _stage_bytes(self, tile_v: int) -> int:
        return self.nbytes + 2 * self.size * (tile_v + 2 * self.p.k_dim * (not self.p.per_channel))

    def record(self, chunk: Value, head: Value) -> Pointer:
        return self.memory[chunk, head]

    def tile(self, record: Pointer, name: str) -> SharedTile:
        before = list(self.tiles.values())[: list(self.tiles).index(name)]
        start = record + 2 * self.size * sum(before)
        return SharedTile.over(start, self.p.dtype, self.size, self.tiles[name], panel_bytes(name))

    def factors(self, record: Pointer) -> Pointer:
        return (record + 2 * self.size * sum(self.tiles.values())).cast(f32)

    def factor(self, factors: Pointer, name: str) -> Pointer:
        """One of `TOKEN_FACTORS`, or the "decay", in a record's factors or in a copy of them."""
        return factors + (*TOKEN_FACTORS, "decay").index(name) * self.size


def panel_bytes(name: str) -> int:
    """A triangle's panel is a column of blocks, so that a block's bytes lie together."""
    return 2 * BLOCK if name in TRIANGLES else 128
