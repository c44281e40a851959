"""Each mistake raises while emitting, and names the line that made it."""

import numpy as np
import pytest

from ptxgen import Builder, EmitError, UnsupportedError
from ptxgen.blocks.reduce import warp_reduce
from ptxgen.dtypes import bf16, f16, f32, pred, s32, u8, u32
from ptxgen.expr import MULTIPROCESSORS
from ptxgen.ptx import fma, maximum, select, sqrt
from ptxgen.ptx.module import finish


def refused(cause, target="sm_80", kind=EmitError):
    """The function must fail on its line that ends with `# here`."""

    def decorate(write):
        def test():
            b = Builder(target)
            x = b.input("x", f32, (4, 64), align=16)
            b.launch(1, 64)
            with pytest.raises(kind, match=cause) as caught:
                write(b, x)
            path, line = str(caught.value).split(": ")[0].rsplit(":", 1)
            with open(path, encoding="utf-8") as source:
                assert path == __file__ and source.readlines()[int(line) - 1].endswith("# here\n")

        return test

    return decorate


@refused("mixed types f32 and u32")
def test_float_plus_integer(b, x):
    x[0, 0].load() + b.thread.x  # here


@refused("mixed types u32 and s32")
def test_signed_plus_unsigned(b, x):
    fma(b.thread.x, 2, b.lane.view(s32))  # here


@refused("0.5 is no u32")
def test_integer_times_fraction(b, x):
    b.thread.x * 0.5  # here


@refused("does not fit in a u32")
def test_constant_too_large(b, x):
    b.thread.x + 2**32  # here


@refused("mixed types f16 and f32")
def test_store_of_another_type(b, x):
    b.shared("s", f16, (8,))[0].store(x[0, 0].load())  # here


@refused("was given a u32 register")
def test_mixed_types_in_the_escape_hatch(b, x):
    b.asm("add.rn.f32", b.thread.x, 1.0, returns=f32)  # here


@refused("not a PTX instruction")
def test_unknown_instruction(b, x):
    b.asm("frobnicate.u32; exit")  # here


@refused("needs sm_80 or later, but the target is sm_75", "sm_75", UnsupportedError)
def test_instruction_that_the_target_lacks(b, x):
    b.asm("cp.async.commit_group")  # here


@refused("needs sm_90a", "sm_100", UnsupportedError)
def test_instruction_of_one_gpu(b, x):
    b.asm("wgmma.fence.sync.aligned")  # here


@refused("needs sm_90 or later", kind=UnsupportedError)
def test_operator_that_the_target_lacks(b, x):
    b.value(1, bf16) + 1  # here


@refused("shared memory to 101377 bytes, but sm_86 has 101376", "sm_86", UnsupportedError)
def test_too_much_shared_memory(b, x):
    b.shared("most", u8, (101376,))
    b.shared("more", u8, (1,))  # here


@refused("1 to 1024 threads")
def test_too_many_threads(b, x):
    b.launch(1, (64, 17), name="second")  # here


@refused("at most 65535 blocks along y")
def test_too_tall_a_grid(b, x):
    b.launch((1, 65536), 32, name="second")  # here


@refused("index 4 is outside an axis of `x`")
def test_constant_index_out_of_range(b, x):
    x[4, b.thread.x]  # here


@refused("bytes 1024 to 1028 are outside `x`")
def test_constant_offset_out_of_range(b, x):
    (x + 256).load()  # here


@refused("16-byte access to `x` is misaligned")
def test_misaligned_constant(b, x):
    x[0, 2].load_vector(4)  # here


@refused("16-byte access to `x` is misaligned")
def test_misaligned_in_every_thread(b, x):
    x[0, 4 * b.thread.x + 1].load_vector(4)  # here


@refused("misaligned")
def test_misaligned_in_the_escape_hatch(b, x):
    b.asm("ld.global.v2.f32", x[0, 1], returns=[f32, f32])  # here


@refused("needs `align=16`")
def test_alignment_that_was_declared_too_low(b, x):
    b.input("loose", f32, (8,), align=8).load_vector(4)  # here


@refused("is in global memory")
def test_wrong_space(b, x):
    b.asm("ld.shared.f32", x[0, 0], returns=f32)  # here


@refused("`x` is an input")
def test_store_to_an_input(b, x):
    x[0, 0].store(1.0)  # here


@refused("no truth value")
def test_register_as_bool(b, x):
    if b.thread.x < 3:  # here
        pass


@refused("made inside the loop")
def test_sum_that_does_not_accumulate(b, x):
    acc = [b.value(0, f32)]
    for i in b.range(64):
        acc[0] = acc[0] + x[0, i].load()
    acc[0] * 2  # here


@refused("made before the loop")
def test_update_that_the_next_iteration_would_miss(b, x):
    total = b.value(0, f32)
    for i in b.range(64):
        total += x[0, i].load()  # here


@refused("made inside the branch")
def test_value_that_leaves_its_branch(b, x):
    with b.when(b.thread.x == 0):
        first = x[0, 0].load()
    select(b.lane == 0, first, 0.0)  # here


@refused("made inside the kernel")
def test_value_that_leaves_its_launch(b, x):
    first = x[0, 0].load()
    b.launch(1, 32, name="second")
    first + 1  # here


@refused("left by Python's `break`")
def test_break(b, x):
    for _ in b.range(4):
        break
    finish(b, "Test", "test", {})  # here


@refused("right after a `b.when`")
def test_otherwise_alone(b, x):
    with b.otherwise():  # here
        pass


@refused("another kernel's builder")
def test_register_of_another_builder(b, x):
    b.thread.x + Builder().thread.x  # here


@refused("known only to the launcher")
def test_sm_count_in_the_kernel(b, x):
    b.thread.x + MULTIPROCESSORS  # here


@refused("cannot be a name in PTX")
def test_name_that_is_code(b, x):
    b.scalar("a) { trap; }", u32)  # here


@refused("`x` is taken")
def test_name_used_twice(b, x):
    b.size("x")  # here


@refused("whole warps")
def test_barrier_of_part_of_a_warp(b, x):
    b.barrier(1, threads=48)  # here


@refused("rebinds `total`")
def test_running_sum_that_never_leaves_its_loop(b, x):
    total, s = b.value(0.0, f32), b.shared("s", f32, (64,))
    for i in b.range(64):  # here
        total = total + x[0, i].load()
        s[i].store(total)


@refused("rebinds `step`")
def test_var_shifted_into_a_new_register(b, x):
    step = b.var(u32, 1)
    with b.loop() as leave:  # here
        step <<= 1
        leave(step > 16)


@refused("rebinds `count`")
def test_sum_that_hoisting_takes_out_of_its_loop(b, x):
    count = b.thread.x
    with b.hoisting():
        for _ in b.range(4):  # here
            count = count + 1


@refused("rebinds `row`")
def test_pointer_stepped_in_a_loop(b, x):
    row = x[b.thread.x]
    for _ in b.range(4):  # here
        row += 1


def test_a_name_may_be_reused_in_a_loop():
    b = Builder()
    b.launch(1, 32)
    index = b.thread.x + 1
    for i in b.range(index):
        index = i * 2
        index = index + b.lane
    assert finish(b, "Reuse", "reuse", {}).manifest["launches"]


@refused("write `with b.when")
def test_branch_without_with(b, x):
    b.when(b.lane == 0)  # here
    finish(b, "Test", "test", {})


@refused("write `with b.when")
def test_branch_under_pythons_if(b, x):
    if b.when(b.lane == 0):  # here
        b.exit()
    b.launch(1, 32, name="second")


@refused("write `with b.otherwise")
def test_otherwise_without_with(b, x):
    with b.when(b.lane == 0):
        b.exit()
    b.otherwise()  # here
    finish(b, "Test", "test", {})


@refused("write `with b.loop")
def test_open_loop_without_with(b, x):
    b.loop()  # here
    finish(b, "Test", "test", {})


@refused("write `with b.hoisting")
def test_hoisting_without_with(b, x):
    b.hoisting()  # here
    finish(b, "Test", "test", {})


@refused("write `for i in b.range")
def test_counted_loop_without_for(b, x):
    b.range(4)  # here
    finish(b, "Test", "test", {})


def test_a_block_may_be_made_before_it_is_entered():
    b = Builder()
    b.launch(1, 32)
    first_lane = b.when(b.lane == 0)
    b.sync_warp()
    with first_lane:
        b.exit()
    assert "bra $skip_1" in finish(b, "Later", "later", {}).ptx


@refused(r"write `y\[...\].store\(value\)`")
def test_assignment_to_an_element(b, x):
    y = b.output("y", f32, (64,))
    y[b.lane] = x[0, b.lane].load()  # here


NONSENSE = {
    "too many indices": [
        lambda b, x: x[b.lane, 0],
        lambda b, x: b.input("matrix", f32, (8, 8))[b.lane, 0, 5],
        lambda b, x: b.shared("s", f32, (8, 8))[1][2, 3],
        lambda b, x: (x + 1)[0, 1],
    ],
    r"with `\.load\(\)`": [
        lambda b, x: b.shared("s", f32, (4,))[0].store(x[0]),
        lambda b, x: b.shared("s", f32, (4,))[0].store([x[0], x[1]]),
        lambda b, x: x[0] * 2,
        lambda b, x: 2 * x[0],
        lambda b, x: x[0] + 0.5,
        lambda b, x: x[0] + x[1],
        lambda b, x: x[0] + x[1].load(),
        lambda b, x: x[0].load() + x[1],
        lambda b, x: x[0] < 1,
        lambda b, x: x[0] == 0,
        lambda b, x: x[0] != b.lane,
        lambda b, x: x[x[0]],
        lambda b, x: x[0].to(f16),
        lambda b, x: sqrt(x[0]),
        lambda b, x: fma(x[0], x[1], 1.0),
        lambda b, x: select(b.lane == 0, x[0], 0.0),
        lambda b, x: b.var(f32, x[0]),
        lambda b, x: next(b.range(x[0])),
        lambda b, x: b.asm("add.rn.f32", x[0], 1.0, returns=f32),
        lambda b, x: b.asm("st.shared.v2.f32", b.shared("s", f32, (4,)), [x[0], x[1]]),
        lambda b, x: warp_reduce(x[0]),
    ],
    "cannot loop over the pointer": [lambda b, x: sum(x)],
    "outside the range of a u32": [
        lambda b, x: b.thread.x > -1,
        lambda b, x: maximum(b.thread.x, -1),
        lambda b, x: b.thread.x // -2,
        lambda b, x: next(b.range(-3, 3)),
    ],
    "outside the range of a s32": [lambda b, x: b.lane.view(s32) < 2**31],
    "divides by zero": [lambda b, x: b.lane // 0, lambda b, x: b.lane % 0],
    "never negative": [lambda b, x: abs(b.lane - 3)],
    "no division of f16": [lambda b, x: x[0].load().to(f16) / 3],
    "by a comparison": [lambda b, x: b.lane.to(pred)],
    "cannot select a predicate": [lambda b, x: select(b.lane > 1, b.lane > 2, b.lane > 3)],
    "a rounding is one of": [lambda b, x: x[0].load().to(f16, "up")],
    "counts in integers": [lambda b, x: next(b.range(x[0].load()))],
    "outside an axis": [lambda b, x: x[np.int64(4)]],
    "positive Python integers": [
        lambda b, x: b.shared("s", f32, (0,)),
        lambda b, x: b.shared("s", f32, 4),
        lambda b, x: b.shared("s", f32, (b.size("n"),)),
    ],
    "one to three": [
        lambda b, x: b.launch((1, 1, 1, 7), 32, name="next"),
        lambda b, x: b.launch(b.lane, 32, name="next"),
        lambda b, x: b.launch(1, b.size("n"), name="next"),
    ],
}


@pytest.mark.parametrize(
    ("cause", "write"), [(c, write) for c, writes in NONSENSE.items() for write in writes]
)
def test_what_would_run_wrongly_or_not_assemble(cause, write):
    b = Builder()
    x = b.input("x", f32, (4,))
    b.launch(1, 64)
    with pytest.raises(EmitError, match=f"test_mistakes.py:.*{cause}"):
        write(b, x)
