"""The builder's debug print, constant tables and PDL calls, as the simulator runs and checks them."""

import numpy as np
import pytest

from ptxgen import Builder, Program
from ptxgen.dtypes import bf16, f16, f16x2, f32, f64, s16, s64, u32, u64
from ptxgen.ptx import pack
from ptxgen.ptx.module import finish
from ptxgen.sim import Finding


def simulate(b, **inputs):
    module = finish(b, "Test", "test", {})
    return Program(module.ptx, module.manifest, module.origins)(device="sim", **inputs)


def test_a_print_shows_a_line_for_each_selected_thread(capsys):
    b = Builder("sm_80")
    x = b.input("x", f32, (2, 64))
    b.launch(2, 64)
    value = x[b.block.x, b.thread.x].load()
    b.print("row", b.block.x, "column", b.thread.x, "is", value, where=b.lane == 1)
    simulate(b, x=np.arange(128, dtype=np.float32).reshape(2, 64) / 2)
    assert capsys.readouterr().out.splitlines() == [
        "row 0 column 1 is 0.5",
        "row 0 column 33 is 16.5",
        "row 1 column 1 is 32.5",
        "row 1 column 33 is 48.5",
    ]


def test_a_print_shows_every_kind_of_value(capsys):
    b = Builder("sm_90")
    b.launch(1, 1)
    b.print(b.value(-3, s16), b.value(2**64 - 1, u64), b.value(2**32 - 1, u32), b.value(-(2**40), s64))
    b.print(b.value(0.1, f16), b.value(0.1, bf16), b.value(0.1, f32), b.value(0.1, f64))
    b.print(pack([b.value(1, f16), b.value(-np.inf, f16)], f16x2), [b.lane, b.lane == 0])
    b.print("100%d é")
    simulate(b)
    assert capsys.readouterr().out.splitlines() == [
        "-3 18446744073709551615 4294967295 -1099511627776",
        "0.099976 0.1001 0.100000001 0.10000000000000001",
        "[1, -inf] [0, 1]",
        "100%d é",
    ]


def test_what_a_loop_printed_is_shown_though_the_kernel_then_faults(capsys):
    b = Builder("sm_80")
    table = b.constant("squares", u32, [0, 1, 4])
    b.launch(1, 1)
    for index in b.range(4):
        b.print(index, table[index].load())
    with pytest.raises(Finding, match="byte 12 of const_squares, which has 12") as raised:
        simulate(b)
    assert "test_built_kernels.py" in raised.value.origin
    assert capsys.readouterr().out == "0 0\n1 1\n2 4\n"


def test_a_table_and_a_print_may_come_before_the_pdl_wait(capsys):
    b = Builder("sm_90")
    table, y = b.constant("codebook", u32, [7, 9]), b.output("y", u32, (2,))
    b.launch(1, 2)
    value = table[b.thread.x].load()
    b.print(value)
    b.wait_for_previous_kernel()
    y[b.thread.x].store(value)
    assert simulate(b).tolist() == [7, 9]
    assert capsys.readouterr().out == "7\n9\n"
