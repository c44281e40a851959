"""Calls of `.func`s and of the driver's `printf`, `assert` and `malloc`, and a module's variables."""

from pathlib import Path

import numpy as np
import pytest

from ptxgen.runtime import launch
from ptxgen.sim import Finding, Simulator
from tests.unit.sim.scaffold import kernel, run, store_registers

PTX = (Path(__file__).parent / "compiled" / "calls.ptx").read_text()


def called(entry, values, device="sim"):
    x = np.int32(values)
    launch(PTX, entry, grid=1, block=len(x), args=[x], device=device)
    return x.tolist()


def with_module(declarations, body):
    return kernel(body, "sm_80").replace(".visible .entry", f"{declarations}\n.visible .entry")


def test_nested_calls_in_loops_of_unequal_length(device):
    assert called("orbit", [1, 2, 3, 6, 7, 27] * 7, device) == [0, 1, 7, 8, 16, 111] * 7


def test_structs_as_arguments_and_results(device):
    assert called("spans", [5] * 40, device) == [(5 - t) * (100 + t) + 14 for t in range(40)]


def test_recursion(device):
    assert called("recurse", [9, 0, 1, 2, 3, 7, 4], device) == [34, 0, 1, 1, 2, 13, 3]


def test_recursion_has_a_limit():
    with pytest.raises(Finding, match="stack holds 100 calls of _Z9fibonaccii"):
        called("recurse", [1000])


def test_calls_through_a_table_of_pointers(device):
    assert called("dispatch", [4, 4, 5, 5], device) == [12, 2, 15, 16]


def test_a_guarded_call_with_registers_as_parameters(device):
    function = """.func (.reg .u32 %sum) twice_plus(.reg .u32 %a, .reg .u32 %b)
        { shl.b32 %a, %a, 1; add.u32 %sum, %a, %b; }"""
    body = """
        mov.u32 %r0, 7; setp.lt.u32 %p0, %t, 2;
        @%p0 call (%r0), twice_plus, (%t, 100);
        @!%p0 call (%r0), twice_plus, (%r0, %t);
        st.global.b32 [%yword], %r0;
        """
    y = np.zeros(4, np.uint32)
    run(with_module(function, body), None, y, block=4, device=device)
    assert y.tolist() == [100, 102, 16, 17]


def test_a_finding_in_a_function_names_its_line():
    function = ".func peek(.reg .u64 %at) {\n.reg .u32 %v;\nld.global.u32 %v, [%at+4];\n}"
    with pytest.raises(Finding, match="byte 4 of x") as raised:
        run(with_module(function, "call peek, (%x);"), np.zeros(1, np.uint32), None)
    assert raised.value.text == "ld.global.u32 %v, [%at+4];"


def test_printf_is_shown_in_the_order_of_the_threads(capsys):
    x = np.arange(34, dtype=np.float32) / 4
    launch(PTX, "report", grid=2, block=34, args=[x], device="sim")
    assert capsys.readouterr().out == "".join(
        f"{b}.{t} is {['even', 'odd '][t % 2]} {t / 4:6.2f} 10000000000 {chr(97 + t)}%\n"
        for b in range(2)
        for t in range(34)
    )


def printing(template, *values):
    """Both the format and the arguments are variables of the module."""
    packed = b""
    for value in values:
        packed += bytes(-len(packed) % value.nbytes) + value.tobytes()
    text, data = (", ".join(map(str, each + b"\0")) for each in (template.encode(), packed))
    declarations = f"""
        .extern .func (.param .b32 count) vprintf(.param .b64 format, .param .b64 arguments);
        .const .b8 text[] = {{{text}}};
        .global .align 8 .b8 data[] = {{{data}}};"""
    body = "cvta.const.u64 %d0, text; cvta.global.u64 %d1, data; call (%r0), vprintf, (%d0, %d1);"
    return with_module(declarations, body)


@pytest.mark.parametrize(
    ("template", "values", "expected"),
    [
        ("%d %u %hhd %hx", [np.int32(-1)] * 4, "-1 4294967295 -1 ffff"),
        ("%i|%lld|%+05d", [np.int32(1), np.int64(-(2**40)), np.int32(7)], "1|-1099511627776|+0007"),
        ("%#x %#x %#o %p", [np.int32(255), np.int32(0), np.int32(8), np.int64(16)], "0xff 0 010 0x10"),
        ("%g %e %f %a", list(np.float64([1e-5, 1.5, -np.inf, 3])), "1e-05 1.500000e+00 -inf 0x1.8p+1"),
        ("[%*.*f] %s", [np.int32(-6), np.int32(1), np.float64(2), np.int64(0)], "[2.0   ] (null)"),
        ("100% é %(a)s %", [], "100% é %(a)s %"),
    ],
)
def test_printf_converts_as_c_does(template, values, expected, capsys):
    run(printing(template, *values), None, None, block=1, dependent=True)
    assert capsys.readouterr().out == expected


def test_printf_with_too_few_arguments():
    with pytest.raises(Finding, match="at byte 4 of data"):
        run(printing("%d %d", np.int32(1)), None, None)


def test_a_failed_assertion_tells_its_condition():
    assert called("insist", [1, 2]) == [1, 2]
    with pytest.raises(
        Finding, match=r"`x\[threadIdx.x\] >= 0` failed in void insist.*calls.cu:40"
    ) as raised:
        called("insist", [1, -2])
    assert (raised.value.kind, raised.value.thread) == ("trap", (1, 0, 0))


def test_malloc_gives_each_thread_a_checked_buffer():
    assert called("borrow", [0, 1, 1]) == [0, 1, 2]
    with pytest.raises(Finding, match="byte 8 of memory from malloc"):
        called("borrow", [0, 2])


def test_grid_sync_needs_a_cooperative_launch(device):
    x, y = np.zeros(5, np.int32), np.zeros(5, np.int32)
    launch(PTX, "rotate", grid=5, block=64, args=[x, y], cooperative=True, device=device)
    assert y.tolist() == [1, 2, 3, 4, 0]
    with pytest.raises(Finding, match="trap"):
        launch(PTX, "rotate", grid=5, block=64, args=[x, y], device="sim")


def test_only_the_entry_that_is_used_must_be_supported():
    others = """
        .global .texref image;
        .func unused() { .reg .b128 %wide; { ret; } }
        .entry caller() { call unused; }
        .entry sampler() { .reg .b64 %d; mov.u64 %d, image; }"""
    entries = Simulator().load(with_module(others, ""))
    assert list(entries) == ["caller", "sampler", "k"] and entries["k"].name == "k"
    for module, entry, words in (
        (entries, "caller", ".b128"),
        (entries, "sampler", ".texref"),
        (Simulator().load(PTX), "sample", "tex.2d"),
    ):
        with pytest.raises(Finding, match=f"unsupported: .*{words}"):
            module[entry]


def test_tables_with_initialisers(device):
    declarations = """
        .const .align 4 .f32 first[] = {1.5, 0fC0000000};
        .const .align 4 .s16 second[2][2] = {{-1, 2}, {3}};
        .global .u32 plain = 7, rows[][2] = {{1, 2}, {8, 9}};
        .global .u64 pointers[2] = {generic(second) + 4, rows};"""
    body = """
        ld.const.f32 %r0, [first+4];
        mov.u64 %d0, second; ld.const.s16 %r1, [%d0];
        cvta.const.u64 %d0, %d0; ld.s16 %r2, [%d0+2];
        cvta.to.const.u64 %d0, %d0; ld.const.u32 %r3, [%d0+4];
        ld.global.v2.u32 {%r4, %r5}, [pointers]; mov.b64 %d1, {%r4, %r5}; ld.s16 %r4, [%d1];
        ld.global.u64 %d1, [pointers+8]; ld.global.nc.u32 %r5, [%d1+12];
        ld.u32 %r6, [plain];
        """
    y = np.zeros(7, np.int32)
    run(with_module(declarations, body + store_registers(7)), None, y, block=1, device=device)
    assert y.tolist() == [np.float32(-2).view(np.int32), -1, 2, 3, 3, 9, 7]


def test_a_32_bit_address_of_a_constant_is_checked():
    ptx = with_module(
        ".const .u32 before[1], table[2] = {5, 6};",
        "mov.u32 %r0, table; mad.lo.u32 %r0, %t, 4, %r0; ld.const.u32 %r0, [%r0]; st.u32 [%yword], %r0;",
    )
    y = np.zeros(3, np.uint32)
    run(ptx, None, y, block=2)
    assert y.tolist() == [5, 6, 0]
    with pytest.raises(Finding, match="byte 8 of table"):
        run(ptx, None, y, block=3)
