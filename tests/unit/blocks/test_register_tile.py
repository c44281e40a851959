"""Register tiles, on a small attention: two MMAs with a softmax between them."""

from dataclasses import dataclass

import numpy as np
import pytest

import ptxgen
from ptxgen.blocks.mma import largest_warp_atom
from ptxgen.blocks.register_tile import ColumnValues, FragmentReader, RegisterTile
from ptxgen.blocks.tile_copy import TileCopy, commit_copies, wait_for_copies
from ptxgen.blocks.tiles import SharedTile
from ptxgen.dtypes import f16, f32
from ptxgen.ptx import exp2, maximum
from ptxgen.testing import assert_correct

SIDE = 32


@dataclass(frozen=True)
class NoParameters:
    pass


def attend(b, _):
    buffers = [b.input(name, f16, (SIDE, SIDE), align=16) for name in "qkv"]
    gain, y = b.input("gain", f32, (SIDE,)), b.output("y", f32, (SIDE, SIDE))
    b.launch(1, 32)
    q, k, v = tiles = [SharedTile.declare(b, name, f16, SIDE, SIDE) for name in "qkv"]
    for buffer, tile in zip(buffers, tiles, strict=True):
        copy = TileCopy(b, tile, b.thread.x, 32)
        copy.start_rows(
            tile, [buffer[copy.row + row, copy.column] for row in copy.rows], copy.rows_within(None)
        )
    commit_copies(b)
    wait_for_copies(b)
    b.barrier()

    atom = largest_warp_atom(b.target, f16)
    scores, out = (RegisterTile.zeros(b, f32, SIDE, SIDE) for _ in range(2))
    queries, keys = FragmentReader(b, q, "a", SIDE), FragmentReader(b, k, "b", SIDE)
    values = FragmentReader(b, v, "b", SIDE, k_major=False)
    for column in range(0, SIDE, 16):
        scores.mma(atom, queries.read(q, column), keys.read(k, column))
    weights = scores.map(lambda score, top: exp2(score - top), scores.row_reduce(maximum))
    for key in range(0, SIDE, 16):
        out.mma(atom, weights.to_operand(f16, key), values.read(v, key))
    gains = ColumnValues({column: gain[b.lane % 4 * 2 + column].load() for column in out.columns})
    out.update(lambda x, total, factor: x / total * factor, weights.row_reduce(), gains)
    for (row, column), pair in out.transposed().blocks.items():
        for i, value in enumerate(pair):
            y[b.lane // 4 + row, b.lane % 4 * 2 + (column + i)].store(value)


def reference(_, q, k, v, gain):
    weights = np.exp2(q @ k.T - (q @ k.T).max(1, keepdims=True))
    return (weights @ v / weights.sum(1, keepdims=True) * gain).T


@pytest.mark.parametrize("target", ["sm_75", "sm_80"])
def test_tiles_multiply_broadcast_reduce_and_transpose(target, device):
    family = ptxgen.Family(NoParameters, attend, reference, limit=lambda _: 2e-3)
    assert_correct(ptxgen.build(ptxgen.Variant("Attend", family, [], "", ""), target=target), device=device)
