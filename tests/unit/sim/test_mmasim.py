"""Blackwell's MMAs against the record of MMA-Sim's answers.

The simulator adds exactly and truncates once. The hardware also drops the low bits of small terms, so the two
agree to within a few units in the last place of the largest term.
"""

import numpy as np
import pytest

from tests.unit.sim import scaffold as s
from tests.unit.sim.mmasim_record import FORMS, RECORD, name_of, operands, stored

NUMBERS = {"f16": 0, "bf16": 1, "tf32": 2, "e4m3": 0, "e5m2": 1, "e2m1": 1, "f32": 1}


def load_registers(count, offset=0):
    """Each thread's row of x, from `offset` bytes on, becomes its first registers."""
    loads = (f"ld.global.b32 %r{index}, [%a+{offset + 4 * index}];\n" for index in range(count))
    return f"mad.wide.u32 %a, %t, {4 * count}, %x;\n" + "".join(loads)


def words_of(scales, first_byte):
    """A word for each row. The bytes that no selector names hold NaN."""
    padded = np.full((len(scales), 4), 0xFF, np.uint8)
    padded[:, first_byte:][:, : scales.shape[1]] = scales.view(np.uint8)
    return padded.view(np.uint32)[:, 0]


def by_mma_sync(form, a, b, c, *scales):
    """With the last selectors that there are, since Triton's kernels use only the first."""
    _, k, kind, d, a_type, b_type, block, scale = form
    quad, lane = np.divmod(np.arange(32), 4)
    a, b, c = stored(a, k).view(np.uint32), stored(b, k).view(np.uint32), c.view(np.uint32)
    each = c.shape[1] // 4
    columns = [a[quad + 8 * (i % 2), lane + 4 * (i // 2)] for i in range(4)] + [
        b[quad, lane + i] for i in (0, 4)
    ]
    columns = [c[quad + 8 * (i // each), lane * each + i % each] for i in range(2 * each)] + columns
    acc, first = s.registers(2 * each), 2 * each
    opcode = f"mma.sync.aligned.m16n8k{k}.row.col.kind::{kind}.{d}.{a_type}.{b_type}.{d}"
    arguments = f"{acc}, {s.registers(4, first)}, {s.registers(2, first + 4)}, {acc}"
    if block:
        byte = 4 - k // block
        left, right = (words_of(x, byte) for x in scales)
        columns += [np.where(lane >= 2, left[quad + 8 * (lane % 2)], 0), np.where(lane == 3, right[quad], 0)]
        opcode += f".{scale}.block_scale.scale_vec::{k // block}X"
        arguments += f", %r10, {{{byte}, 1}}, %r11, {{{byte}, 3}}"
    body, y = f"{load_registers(len(columns))}{opcode} {arguments};\n", np.zeros((8, 4, 2, each), np.uint32)
    s.run(s.kernel(body + s.store_registers(2 * each), "sm_120a"), np.stack(columns, 1), y, block=32)
    return np.ascontiguousarray(y.transpose(2, 0, 1, 3)).reshape(16, -1)


def by_tcgen05(form, a, b, c, *scales):
    _, k, kind, d, a_type, b_type, block, scale = form
    tile = np.vstack([stored(a, k), stored(b, k)]).reshape(-1, 8, 2, 16).swapaxes(1, 2).ravel()
    cells, lane = np.zeros((128, 16), np.uint32), np.arange(128) % 32
    cells[:, :8] = c.view(f"u{c.itemsize}")
    described = NUMBERS[a_type] << 7 | NUMBERS[b_type] << 10 | 1 << 17 | 8 << 24
    opcode, tables = f"tcgen05.mma.cta_group::1.kind::{kind}", ""
    if block:
        byte = 4 - k // block
        cells[:, 8:12] = words_of(scales[0], byte).reshape(4, 32).T[lane]
        cells[:, 12] = words_of(scales[1], byte)[lane % 8]
        described |= byte << 4 | byte << 29 | (scale == "ue8m0") << 23
        opcode, tables = f"{opcode}.block_scale.block{block}", "[%r100+8], [%r100+12], "
    else:
        described |= NUMBERS[d] << 4
    body = f"""{s.initialize(1)} {s.allocate(32)} {load_registers(16, tile.nbytes)}
        tcgen05.st.sync.aligned.32x32b.x16.b32 [%r101], {s.registers(16)};
        {s.STORED} {s.BEFORE_SYNC} {s.fill(tile.nbytes)} {s.AFTER_SYNC}
        {s.descriptor("%d0", 0)} {s.descriptor("%d1", 4096)}
        @%first {opcode} [%r100], %d0, %d1, {described}, {tables}1;
        {s.COMMIT} {s.wait()} {s.AFTER_SYNC}
        tcgen05.ld.sync.aligned.32x32b.x8.b32 {s.registers(8)}, [%r101];
        {s.LOADED} {s.CTA_SYNC} {s.free(32)} {s.store_registers(8)}"""
    y = np.zeros((128, 8), np.uint32)
    s.run(s.kernel(body, "sm_100a"), np.hstack([tile, cells.view(np.uint8).ravel()]), y, shared_bytes=8192)
    return y.astype(f"u{c.itemsize}")


@pytest.mark.parametrize("form", FORMS, ids=name_of)
def test_the_arithmetic_is_that_of_mmasim(form):
    a, b, c, *scales = given = operands(form)
    result = (by_mma_sync if len(a) == 16 else by_tcgen05)(form, *given).view(c.dtype).astype(float)
    left, right = (np.abs(x.astype(float)) for x in (a, b))
    if scales:
        left, right = (
            x * t.astype(float).repeat(form[6], 1) for x, t in zip((left, right), scales, strict=True)
        )
    with np.load(RECORD) as record:
        error = np.abs(result - record[name_of(form)]) / (left @ right.T + np.abs(c))
    assert error.max() <= (2.0**-21 if c.itemsize == 4 else 2.0**-10)
