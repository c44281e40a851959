"""Each atom multiplies matrices that are loaded and stored by nothing but its own table entry."""

import numpy as np
import pytest

import ptxgen
from ptxgen.blocks import tma, wgmma
from ptxgen.blocks.mma import ScaleWord, atoms, find_atom, scaled_atoms
from ptxgen.blocks.tiles import SharedTile
from ptxgen.dtypes import f16, parse_dtype, u32
from ptxgen.ptx import Builder
from ptxgen.ptx.module import finish
from tests.unit.sim.mmasim_record import TYPES, stored

ATOMS = [atom for atom in atoms("sm_90a") if atom.threads == 32 or atom.n in (8, 24)]


def as_words(values, name):
    if name in ("s4", "u4"):
        nibbles = values.astype(np.uint8) & 15
        return (nibbles[:, ::2] | nibbles[:, 1::2] << 4).view(np.uint32)
    return values.astype(parse_dtype(name.removeprefix("t")).numpy).view(np.uint32)


def one_product(atom):
    b, each = Builder("sm_90a"), 32 // atom.bits
    left = b.input("a", u32, (atom.m, atom.k // each))
    right = b.input("b", u32, (atom.n, atom.k // each))
    c = b.output("c", atom.sums, (atom.m, atom.n), align=4)
    b.launch(1, atom.threads)
    lane = b.thread.x
    a = [left[row, k // each].load() for row, k in (atom.a_place(lane, i) for i in range(atom.a_registers))]
    if atom.threads == 32:
        coordinates = [atom.b_place(lane, i) for i in range(atom.b_registers)]
        sums = atom.multiply(a, [right[column, k // each].load() for k, column in coordinates])
    else:
        tile = SharedTile.declare(b, "b", u32, atom.n, 8)
        for word in b.range(lane, 8 * atom.n, atom.threads):
            tile.at(tile.offset_of(word // 8, word % 8)).store((right + word).load())
        tma.publish_writes(b)
        b.barrier()
        sums = atom.zeros(b)
        wgmma.fence(b)
        wgmma.multiply(atom, sums, a, wgmma.Descriptor.of(tile))
        wgmma.commit(b)
        wgmma.wait(b)
    for i, value in enumerate(sums):
        c[atom.sum_place(lane, i * (32 // atom.sums.bits))].cast(u32).store(value.view(u32))
    module = finish(b, "Atom", "atom", {})
    return ptxgen.Program(module.ptx, module.manifest, module.origins)


@pytest.mark.parametrize("atom", ATOMS, ids=lambda atom: f"{atom.shape}.{atom.a}.{atom.b}.{atom.sums}")
def test_the_layouts_are_the_instruction_s(atom, device):
    rng = np.random.default_rng(0)
    a = rng.integers(0 if atom.a[0] == "u" else -4, 5, (atom.m, atom.k))
    b = rng.integers(0 if atom.b[0] == "u" else -4, 5, (atom.n, atom.k))
    c = one_product(atom)(a=as_words(a, atom.a), b=as_words(b, atom.b), device=device)
    assert (c == a @ b.T).all()


def test_targets_have_their_own_atoms():
    assert {(atom.shape, atom.a) for atom in atoms("sm_75") if atom.a == atom.b} == {
        ("m16n8k8", "f16"),
        *[("m8n8k16", name) for name in ("s8", "u8")],
        *[("m8n8k32", name) for name in ("s4", "u4")],
    }
    assert find_atom("m64n256k32", "e4m3").exists_on("sm_90a")
    assert not find_atom("m64n256k32", "e4m3").exists_on("sm_100")
    assert not find_atom("m16n8k32", "e4m3").exists_on("sm_86")
    pair = find_atom("m256n256k16", "bf16")
    assert pair.opcode == "tcgen05.mma.cta_group::2.kind::f16"
    assert [name for name in ptxgen.TARGETS if pair.exists_on(name)] == ["sm_100a"]
    assert set(atoms("sm_120a")) - set(atoms("sm_120")) == set(scaled_atoms())


def test_an_atom_that_does_not_exist_is_refused_with_those_that_do():
    with pytest.raises(ptxgen.UsageError, match="m16n8k32, m16n8k64"):
        find_atom("m64n8k64", "s4")
    with pytest.raises(ptxgen.UsageError, match="bf16 into f32"):
        find_atom("m16n8k16", "bf16", sums=f16)


@pytest.mark.parametrize("atom", scaled_atoms(), ids=lambda atom: f"{atom.kind}.{atom.a}.{atom.b}")
def test_a_scaled_atom_takes_the_scales_that_are_selected(atom):
    """Each row has a word of scales. The atom takes the last rows of 32, and the last bytes that it can."""
    count, b = atom.k // atom.block, Builder("sm_120a")
    left, right = (b.input(name, u32, (rows, 8)) for name, rows in (("a", 16), ("b", 8)))
    table, c = b.input("scales", u32, (32,)), b.output("c", atom.sums, (16, 8))
    b.launch(1, 32)
    each, word, sums = 32 // atom.bits, table[b.lane % 4 * 8 + b.lane // 4].load(), atom.zeros(b)
    atom.accumulate_scaled(
        sums,
        [left[row, k // each].load() for row, k in (atom.a_place(b.lane, i) for i in range(4))],
        [right[column, k // each].load() for k, column in (atom.b_place(b.lane, i) for i in range(2))],
        ScaleWord(word, 16, 4 - count),
        ScaleWord(word, 24, 4 - count),
    )
    for i, value in enumerate(sums):
        c[atom.sum_place(b.lane, i)].store(value)
    module, rng = finish(b, "Atom", "atom", {}), np.random.default_rng(0)
    x, w = (rng.integers(-4, 5, (rows, atom.k)) for rows in (16, 8))
    scales = np.exp2(rng.integers(-2, 3, (32, 4)))
    given = {
        "a": stored(x.astype(TYPES[atom.a]), atom.k),
        "b": stored(w.astype(TYPES[atom.b]), atom.k),
        "scales": scales.astype(TYPES[atom.scales]).ravel(),
    }
    program = ptxgen.Program(module.ptx, module.manifest)
    factors = scales[:, -count:].repeat(atom.block, axis=1)
    result = program(**{name: array.view(np.uint32) for name, array in given.items()}, device="sim")
    assert (result == (x * factors[16:]) @ (w * factors[24:]).T).all()
