"""Transcendental functions, atomics, constant tables, the debug print and named barriers."""

import subprocess
import sys

import numpy as np
import pytest

import ptxgen
from ptxgen import Builder, EmitError, Program, UnsupportedError
from ptxgen.dtypes import (
    ELEMENT_TYPES,
    bf16,
    e4m3,
    f16,
    f16x2,
    f32,
    f64,
    pred,
    s8,
    s16,
    s32,
    s64,
    u8,
    u32,
    u64,
)
from ptxgen.ptx import exp, log, pack, sigmoid, tanh
from ptxgen.ptx.module import finish

THREADS = 64


def started(target="sm_80", threads=THREADS):
    b = Builder(target)
    b.launch(1, threads)
    return b


def run(b, device, **inputs):
    """Where ptxas is installed, the text must also assemble."""
    module = finish(b, "Test", "test", {})
    if ptxgen.find_ptxas():
        ptxgen.assemble(module.ptx, b.target.name)
    if device != "sim" and not b.target.runs_on(ptxgen.resolve_device(device).capability):
        pytest.skip(f"this GPU cannot run {b.target}")
    return Program(module.ptx, module.manifest, module.origins)(device=device, **inputs)


SPAN = np.concatenate([np.geomspace(1e-30, 0.01, 50), np.linspace(0.01, 1, 300), np.linspace(1, 80, 150)])
SPECIAL = [0, np.inf, -np.inf, np.nan, 200, -200]
ULP = 2.0**-23
FUNCTIONS = {
    exp: (np.exp, lambda x, y: (2 + 1.2 * abs(x)) * ULP * y),
    log: (np.log, lambda x, y: 2.0**-22 + 3 * ULP * abs(y)),
    sigmoid: (lambda x: 1 / (1 + np.exp(-x)), lambda x, y: (4 + 1.2 * abs(x)) * ULP * y),
    tanh: (np.tanh, lambda x, y: 2e-6 * abs(y)),
}


@pytest.mark.parametrize("function", FUNCTIONS, ids=lambda function: function.__name__)
def test_a_function_is_as_accurate_as_it_says(function, device):
    x = np.concatenate([SPECIAL, SPAN, -SPAN]).astype(np.float32)
    b = started("sm_75", len(x))
    source, out = b.input("x", f32, x.shape), b.output("y", f32, x.shape)
    out[b.thread.x].store(function(source[b.thread.x].load()))
    y, (exact, bound) = run(b, device, x=x), FUNCTIONS[function]
    with np.errstate(all="ignore"):
        expected = exact(x.astype(np.float64))
        ordinary = np.isfinite(expected) & (abs(x) < 100)
        np.testing.assert_allclose(y[~ordinary], expected[~ordinary].astype(np.float32), rtol=1e-6)
    assert np.all(abs(y[ordinary] - expected[ordinary]) <= bound(x[ordinary], expected[ordinary]))


COMBINE = {
    "add": np.add,
    "min": np.minimum,
    "max": np.maximum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
}
ATOMICS = [
    *((operation, dtype) for operation in COMBINE for dtype in (u32, s64)),
    *(("add", dtype) for dtype in (s32, f16, bf16, f32, f64)),
    *((operation, dtype) for operation in ("min", "max") for dtype in (s32, u64, f32)),
]


@pytest.mark.parametrize("operation, dtype", ATOMICS, ids=str)
def test_atomics_combine_in_global_and_shared_memory(operation, dtype, device):
    """Eight threads meet at each element. Small whole numbers add up exactly in any order."""
    x = np.random.default_rng(0).integers(-15, 16, (9, 8))
    x[:, 0], x[:, 1] = -abs(x[:, 0]) - 1, abs(x[:, 1])
    x = x.astype(dtype.numpy)
    b = started("sm_90" if dtype == bf16 else "sm_75")
    source, y = b.input("x", dtype, (THREADS,)), b.inout("y", dtype, (2, 8))
    staged, value, is_first = b.shared("s", dtype, (8,)), source[b.thread.x].load(), b.thread.x < 8
    with b.when(is_first):
        staged[b.thread.x].store(y[1, b.thread.x].load())
    b.barrier()
    y[0, b.thread.x % 8].atomic(operation, value)
    staged[b.thread.x % 8].atomic(operation, value, where=b.thread.x < 56, order="acq_rel")
    b.barrier()
    with b.when(is_first):
        y[1, b.thread.x].store(staged[b.thread.x].load())
    result = run(b, device, x=x[1:].reshape(-1), y=np.stack([x[0], x[0]]))
    expected = [COMBINE[operation].reduce(rows, dtype=x.dtype) for rows in (x, x[:-1])]
    assert result.tolist() == np.stack(expected).tolist()


@pytest.mark.parametrize("dtype", [u32, s64, f32, f64], ids=str)
def test_atomics_give_the_old_value(dtype, device):
    b = started()
    cells, old = b.inout("cells", dtype, (4,)), b.output("old", dtype, (4, THREADS))
    own, takes_part = (b.thread.x + 1).to(dtype), b.thread.x < 50
    old[0, b.thread.x].store(cells[0].atomic("add", 1, where=takes_part))
    old[1, b.thread.x].store(cells[1].atomic("exchange", own, order="release"))
    old[2, b.thread.x].store(cells[2].atomic_cas(100, own, order="acquire"))
    if dtype != f64:
        old[3, b.thread.x].store(cells[3].atomic("max", 200, where=takes_part))
    else:
        old[3, b.thread.x].store(cells[3].atomic_cas(100, 200, where=takes_part))
    cells, old = run(b, device, cells=np.full(4, 100, dtype.numpy))
    assert cells[0] == 150 and sorted(old[0]) == [0] * 14 + list(range(100, 150))
    assert sorted([*old[1], cells[1]]) == [*range(1, THREADS + 1), 100]
    assert np.flatnonzero(old[2] != cells[2]).tolist() == [cells[2] - 1]
    assert cells[3] == 200 and sorted(old[3]) == [0] * 14 + [100] + [200] * 49


def test_an_atomic_adds_a_pair_of_halves(device):
    b = started()
    b.inout("y", f16, (2,)).cast(f16x2).atomic("add", pack([b.value(1, f16), b.value(-2, f16)], f16x2))
    assert run(b, device, y=np.float16([1, 1])).tolist() == [65, -127]


@pytest.mark.parametrize("dtype", ELEMENT_TYPES.values(), ids=str)
def test_a_table_of_each_type_is_read_by_every_lane(dtype, device):
    values = np.arange(40).reshape(5, 8) - (0 if dtype.kind == "unsigned" else 20)
    b = started(threads=40)
    table, y = b.constant("codebook", dtype, values.tolist()), b.output("y", dtype, (40,))
    y[b.thread.x].store(table[4 - b.thread.x // 8, b.thread.x % 8].load())
    assert run(b, device).tobytes() == values[::-1].astype(dtype.numpy).tobytes()


def test_a_table_keeps_every_bit_and_serves_every_launch(device):
    b = Builder()
    y, z = b.output("y", u64, (2,)), b.output("z", f32, (4,))
    large, odd = (
        b.constant("large", u64, [2**64 - 1, 3]),
        b.constant("odd", f32, np.float32([-0.0, np.inf] * 2)),
    )
    b.launch(1, 1)
    y.store(large.load_vector(2))
    b.launch(1, 1, name="second")
    z.store(odd.load_vector(4))
    y, z = run(b, device)
    assert y.tolist() == [2**64 - 1, 3] and z.tobytes() == np.float32([-0.0, np.inf] * 2).tobytes()


def print_some(device):
    b = started()
    rows = b.size("rows")
    x, y = b.input("x", f32, (rows,)), b.output("y", u32, (THREADS,))
    value, minus = x[0].load(), -b.thread.x.view(s32)
    b.print('100%d naïve "};', b.thread.x, value, minus, rows, 7, where=b.thread.x == 33)
    with b.when(b.thread.x == 2):
        for i in b.range(2):
            narrow = [value.to(f16), value.to(bf16), pack([value.to(f16), b.value(2, f16)], f16x2)]
            b.print(i == 1, minus.to(s16), i.to(u64) << 40, minus.to(s64), narrow, value.to(f64))
        b.print()
    y[b.thread.x].store(0)
    run(b, device, x=np.float32([0.1, 0, 0]))


def test_print_shows_registers_of_every_type(device):
    """In a process of its own, because the driver prints through C's buffers."""
    script = f"import runpy; runpy.run_path({__file__!r})['print_some']({device!r})"
    done = subprocess.run([sys.executable, "-X", "utf8", "-c", script], capture_output=True, encoding="utf-8")
    assert done.returncode == 0, done.stderr
    floats = "[0.099976, 0.1001, [0.099976, 2]] 0.10000000149011612"
    assert sorted(done.stdout.splitlines()) == [
        "",
        f"0 -2 0 -2 {floats}",
        f"1 -2 {2**40} -2 {floats}",
        '100%d naïve "}; 33 0.100000001 -33 3 7',
    ]


def test_named_barriers_pair_producers_with_consumers(device):
    b = started(threads=128)
    y, staged = b.output("y", u32, (64,)), b.shared("staged", u32, (64,))
    done, full = b.named_barrier(64), b.named_barrier(64, count=2)
    warp, own = b.warp_index(), b.thread.x % 64
    with b.when(warp < 2):
        staged[own].store(own * 3)
        full[warp].arrive()
    with b.otherwise():
        full[warp - 2].sync()
        done.sync()
        y[own].store(staged[63 - own].load())
    assert run(b, device).tolist() == [3 * i for i in reversed(range(64))]


def test_named_barriers_run_out_after_15_and_start_again_in_the_next_launch():
    b = started()
    b.barrier(2, 32)
    assert [b.named_barrier(32, count).first for count in (12, 1, 1)] == [3, 1, 15]
    with pytest.raises(UnsupportedError, match="15 named barriers, 15 are taken"):
        b.named_barrier(32)
    b.launch(1, 32, name="second")
    assert b.named_barrier(32).first == 1


MISTAKES = [
    ("takes an f32", lambda b, y: exp(b.lane)),
    ("takes an f32", lambda b, y: tanh(b.value(1, f16))),
    ("must be a register", lambda b, y: log(2.0)),
    (r"\.load\(\)", lambda b, y: sigmoid(y[0])),
    (r"\.load\(\)", lambda b, y: b.print(y[0])),
    ("right after a `b.when`", lambda b, y: (b.print(where=b.lane == 0), b.otherwise().__enter__())),
    ("at most 32 registers", lambda b, y: b.print([b.lane] * 33)),
    ("is one of add, min", lambda b, y: y.atomic("mul", 2)),
    ("memory order is one of", lambda b, y: y.atomic("add", 2, order="seq_cst")),
    ("atomic xor works on u32", lambda b, y: y.atomic("xor", 2)),
    ("atomic cas works on", lambda b, y: y.cast(u8).atomic_cas(0, 1)),
    ("mixed types", lambda b, y: y.atomic("add", b.lane)),
    ("needs sm_90", lambda b, y: y.cast(bf16).atomic("add", 1)),
    ("is an input or a constant", lambda b, y: b.constant("t", u32, [1]).atomic("add", 1)),
    ("outside an axis", lambda b, y: b.constant("t", u32, [1, 2])[2]),
    ("is taken", lambda b, y: [b.constant("t", u32, [i]) for i in range(2)]),
    ("128, which does not fit", lambda b, y: b.constant("t", s8, np.array([1, 128]))),
    ("-1, which does not fit", lambda b, y: b.constant("t", u64, [-1])),
    ("70000.0, which does not fit", lambda b, y: b.constant("t", f16, [7e4])),
    ("does not fit", lambda b, y: b.constant("t", e4m3, [500])),
    ("0.5, which is no u32", lambda b, y: b.constant("t", u32, [0.5])),
    ("which is no f32", lambda b, y: b.constant("t", f32, ["1"])),
    ("which is no f32", lambda b, y: b.constant("t", f32, [[1, 2], [3]])),
    ("which is no u32", lambda b, y: b.constant("t", u32, [b.lane])),
    ("1 to 1048576 bytes", lambda b, y: b.constant("t", u8, [])),
    ("1 to 1048576 bytes", lambda b, y: b.constant("t", f32, np.zeros(2**18 + 1))),
    ("a table holds one of", lambda b, y: b.constant("t", pred, [True])),
    ("whole warps", lambda b, y: b.named_barrier(48)),
    ("1 or more", lambda b, y: b.named_barrier(32, 0)),
    ("pick one", lambda b, y: b.named_barrier(32, 2).sync()),
    ("outside these 2", lambda b, y: b.named_barrier(32, 2)[2]),
    ("belongs to a `b.named_barrier`", lambda b, y: b.barrier(b.named_barrier(32).first, 32)),
]


@pytest.mark.parametrize("cause, write", MISTAKES)
def test_a_mistake_is_named(cause, write):
    b = started()
    with pytest.raises(EmitError, match=f"test_conveniences.py:.*{cause}"):
        write(b, b.inout("y", f32, (4,)))
