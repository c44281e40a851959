"""A reduction group's reductions share their scratch, and still never race: the simulator would say so."""

from dataclasses import dataclass

import numpy as np
import pytest

import ptxgen
from ptxgen.blocks.reduction_group import ReductionGroup, merge_each
from ptxgen.dtypes import f32
from ptxgen.ptx import maximum

ROUNDS = 5


@dataclass(frozen=True)
class Shape:
    threads: int
    blocks: int


def reductions_in_a_row(b, p):
    """A loop of one reduction, then two straight after it, with states of both sizes."""
    x, y = (
        declare(name, f32, (p.threads * p.blocks,)) for declare, name in ((b.input, "x"), (b.output, "y"))
    )
    b.launch(p.blocks, p.threads, cluster=p.blocks if p.blocks > 1 else None)
    group = ReductionGroup(b, p.threads)
    own, total = x[group.rank].load(), b.var(f32, 0.0)
    for iteration in b.range(ROUNDS):
        total += group.sum(own * iteration.to(f32))
    highest, lowest = group.reduce([own, -own], merge_each(maximum))
    y[group.rank].store(total + highest - lowest + group.sum(own))


@pytest.mark.parametrize(("threads", "blocks"), [(32, 1), (64, 1), (1024, 1), (32, 2), (256, 8)])
def test_reductions_in_a_row(threads, blocks, device):
    target = ptxgen.native_target(device)
    if blocks > 1 and target.sm < 90:
        pytest.skip("this GPU has no clusters")
    family = ptxgen.Family(Shape, reductions_in_a_row, reference=None)
    variant = ptxgen.Variant("Reductions", family, (), "", "", {"threads": threads, "blocks": blocks})
    x = np.random.default_rng(0).integers(-99, 200, threads * blocks).astype(np.float32)
    y = ptxgen.build(variant, target=target)(x=x, device=device)
    np.testing.assert_array_equal(y, x.sum() * (sum(range(ROUNDS)) + 1) + x.max() + x.min())
