"""RoPE of one token's heads, or of a batch of tokens."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from ptxgen.blocks.rotary import HeadFragment, Rotary
from ptxgen.dtypes import Array, DType, f32, s32, s64
from ptxgen.options import count, element_type, flag
from ptxgen.ptx import Builder, Pointer, Value, fma
from ptxgen.registry.common.row_axes import RowAxes, row_axes_option, sample_sizes
from ptxgen.registry.common.sizes import round_up
from ptxgen.registry.rope.parameters import Positions, RopeOptions
from ptxgen.registry.rope.reference import rotate_with
from ptxgen.variant import Family

_MAX_THREADS = 128
_HEADS_AT_ONCE = 4
_MAX_SAMPLE_POSITION = 2**20


@dataclass(frozen=True)
class Rope(RopeOptions):
    num_heads: int = count(32, "heads of one token", at_most=65536)
    head_dim: int = count(128, "elements of a head", at_least=2, at_most=16384)
    factors: bool = flag(False, "take `factors`, f32 [rotary_size / 2], which divide the frequencies")
    dtype: DType = element_type(f32, "the type of x and y")
    batch_size: int = count(8, "the max tokens of one launch")
    neox: bool = flag(False, "pair element i with i + rotary_size / 2, not 2i with 2i + 1")
    position_dtype: DType = element_type(s32, "the type of the positions", among=(s32, s64))
    strided: bool = flag(False, "take the strides between tokens and between heads at run time")
    row_axes: int = row_axes_option()
    batched: bool = False
    indirect: bool = False
    """Whether the position is read on the device, so that a CUDA graph can follow it."""
    precise: bool = False

    def __post_init__(self) -> None:
        self.rotary(self.head_dim, self.dtype, self.neox)  # refuses options that do not suit the head

    @property
    def size(self) -> int:
        return self.rotary_size or self.head_dim


def rope(b: Builder, p: Rope) -> None:
    rotary = p.rotary(p.head_dim, p.dtype, p.neox, p.precise)
    tokens = RowAxes(b, p.row_axes, "batch_size", p.batch_size) if p.batched else None
    x = b.input("x", p.dtype, **_layout(b, p, "x", tokens, rotary))
    position: Positions | Value
    if p.indirect:
        layout = tokens.layout("position") if tokens else {"shape": (1,)}
        position = Positions(b, p, "position", p.position_dtype, **layout)
    else:
        position = b.scalar("position", s32)
    factors = b.input("factors", f32, (p.size // 2,)) if p.factors else None
    y = b.output("y", p.dtype, may_alias=["x"], **_layout(b, p, "y", tokens, rotary))

    heads = math.gcd(p.num_heads, _HEADS_AT_ONCE) if p.batched else 1
    workers = p.num_heads // heads * rotary.threads
    threads = min(_MAX_THREADS, round_up(workers, 32))
    ctas = math.ceil(workers / threads)
    b.launch((tokens.count if tokens else 1) * ctas, threads)
    b.release_next_kernel()

    b.comment("this thread's pairs and their frequencies")
    token, worker = b.block.x // ctas, fma(b.block.x % ctas, threads, b.thread.x)
    index = tokens.index(token) if tokens else (token,)
    fragment, first_head = HeadFragment(rotary, worker % rotary.threads), worker // rotary.threads * heads
    b.wait_for_previous_kernel()
    if workers % threads:
        b.exit(worker >= workers)

    b.comment("load, rotate, store")
    source, result = (_from_head(array[index] if p.batched else array, first_head) for array in (x, y))
    values = [fragment.load(source[head]) for head in range(heads)]
    positions = [at.load() for at in position.of(*index)] if isinstance(position, Positions) else [position]
    rotations = fragment.rotations(positions, factors)
    for head in range(heads):
        fragment.store(result[head], fragment.rotate(values[head], rotations))


def _layout(b: Builder, p: Rope, name: str, tokens: RowAxes | None, rotary: Rotary) -> dict[str, Any]:
    shape = (*(tokens.shape if tokens else ()), p.num_heads, p.head_dim)
    if tokens and p.row_axes:
        strides = tokens.strides(name, rotary.vector_size)
    elif p.strided:
        strides = [b.size(f"{name}_stride", multiple_of=rotary.vector_size)]
    else:
        return {"shape": shape, "align": rotary.align}
    strides += [b.size(f"{name}_head_stride", multiple_of=rotary.vector_size), 1]
    return {"shape": shape, "strides": strides, "align": rotary.align}


def _from_head(heads: Pointer, first: Value) -> Pointer:
    return heads.at(heads[first].address)


def reference(p: Rope, x: Array, position: Array | int, factors: Array | float = 1.0) -> Array:
    positions = position if p.batched else np.reshape(position, ())
    return rotate_with(p, x, positions, p.neox, factors)


def sample(p: Rope, rng: np.random.Generator) -> dict[str, Any]:
    tokens = (p.batch_size if p.batch_size <= 4096 else 5) if p.batched else 1
    shape = (*p.section_axis, *sample_sizes(p.row_axes, tokens).values())
    positions = rng.integers(1, _MAX_SAMPLE_POSITION, shape, p.position_dtype.numpy, endpoint=True)
    factors = {"factors": rng.uniform(1, 8, p.size // 2).astype(np.float32)} if p.factors else {}
    return {"position": positions if p.indirect else int(positions[0]), **factors}


ROPE = Family(Rope, rope, reference, sample)
