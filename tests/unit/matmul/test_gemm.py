import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import ptxgen
from ptxgen import Simulator
from ptxgen.registry.matmul.heuristics import ranked
from ptxgen.registry.matmul.variants.gemm import Gemm
from ptxgen.testing import assert_correct
from tests.unit.matmul.gemm_cases import build, each_config, each_problem, portable_target


def small(device, kernel, clusters=3):
    """A simulator with few multiprocessors gives each block several tiles."""
    size = (kernel.manifest["launches"][0]["cluster"] or [1])[0]
    return Simulator(multiprocessors=clusters * size) if device == "sim" else device


@each_config
def test_every_kind_of_configuration(options, device):
    kernel = build(options)
    assert_correct(kernel, small(device, kernel), checks=())


@each_config
def test_one_sm_and_fewer_rows(options):
    kernel = build(options)
    assert_correct(kernel, small("sim", kernel, clusters=1), checks=(), m=70)


@each_problem
@pytest.mark.parametrize("hopper", [True, False])
def test_every_kind_of_problem(options, hopper, device):
    kernel = build(options, "sm_90a" if hopper else portable_target(options))
    assert_correct(kernel, small(device, kernel), checks=())


@pytest.mark.parametrize("dtype", ["f16", "bf16", "s8"])
def test_turing(dtype, device):
    assert_correct(build({"dtype": dtype, "m": 70}, "sm_75"), device, checks=())


@settings(max_examples=25)
@given(st.data())
def test_drawn_shapes_and_configurations(data):
    sizes = st.one_of(st.integers(1, 150), st.integers(1, 20).map(lambda eights: 8 * eights))
    options = {name: data.draw(sizes, label=name) for name in "mnk"}
    options |= {name: data.draw(st.booleans(), label=name) for name in ("transpose_a", "transpose_b")}
    options["dtype"] = ptxgen.dtypes.parse_dtype(data.draw(st.sampled_from(["bf16", "f16", "f32", "s8"])))
    target = ptxgen.TARGETS[data.draw(st.sampled_from(["sm_90a", "sm_80"]))]
    config = data.draw(st.sampled_from(ranked(Gemm(**options).matmul, target)))
    kernel = ptxgen.build("Gemm", target=target, config=config, **options)
    assert_correct(kernel, small("sim", kernel, clusters=2), checks=())


@pytest.mark.parametrize(("tile_size", "reg_block"), [(1, 1), (5, 1), (24, 3), (20, 2), (64, 8), (128, 4)])
def test_any_tile_size_on_cuda_cores(tile_size, reg_block, device):
    options = {"tile_size": tile_size, "reg_block": reg_block}
    assert_correct(ptxgen.build("GemmOptimized", m=21, n=30, k=19, **options), device, checks=())


GROUPED = {"m": 20, "n": 64, "k": 256, "groups": 3}


@pytest.mark.parametrize("target", ["sm_90a", "sm_80"])
@pytest.mark.parametrize("counts", [[16, 0, 1], [0, 3, 0], [0, 0, 0]])
def test_groups_of_ones(counts, target, device):
    a, b = np.ones((sum(counts), 256), np.float16), np.ones((3, 256, 64), np.float16)
    c = build(GROUPED, target)(a=a, b=b, offsets=np.cumsum([0, *counts], dtype=np.int32), device=device)
    assert c.shape == (sum(counts), 64)
    assert (c == 256).all()


@pytest.mark.parametrize("target", ["sm_90a", "sm_80"])
@pytest.mark.parametrize(
    ("offsets", "rows"),
    [
        ([2, 5, 5, 9], [-1] * 2 + [0] * 3 + [2] * 4 + [-1] * 11),
        ([-7, 12, 3, 2**31 - 1], [0] * 12 + [2] * 8),
        ([50, 60, -(2**31), 0], [-1] * 20),
    ],
)
def test_any_offsets_are_safe_and_rows_outside_the_groups_stay(offsets, rows, target, device):
    a, c = np.ones((20, 256), np.float16), np.full((20, 64), -256, np.float16)
    b = np.arange(3, dtype=np.float16)[:, None, None] * np.ones((256, 64), np.float16)
    build(GROUPED, target)(a=a, b=b, c=c, offsets=np.array(offsets, np.int32), device=device)
    assert (c == 256 * np.array(rows)[:, None]).all()


def test_an_index_out_of_range_gathers_zeros(device):
    a, b = np.ones((4, 32), np.float16), np.ones((32, 8), np.float16)
    indices = np.array([3, -1, 4, 2**31 - 1, 0], np.int32)
    c = build({"m": 5, "n": 8, "k": 32, "gather": True})(a=a, b=b, indices=indices, device=device)
    assert c[:, 0].tolist() == [32, 0, 0, 0, 32]


@pytest.mark.parametrize("target", ["sm_90a", "sm_80"])
@pytest.mark.parametrize("dtype", ["f16", "f32"])
def test_nan_between_the_rows_is_ignored(dtype, target, device):
    kernel = build({"m": 9, "n": 21, "k": 43, "dtype": dtype, "strided": True}, target)
    padded = [np.full(shape, np.nan, ptxgen.dtypes.parse_dtype(dtype).numpy) for shape in ((9, 48), (43, 24))]
    padded[0][:, :43] = padded[1][:, :21] = 1
    a, b = (ptxgen.to_device(array, device) for array in padded)
    assert (kernel(a=a[:, :43], b=b[:, :21]).numpy() == 43).all()


@pytest.mark.parametrize("target", ["sm_90a", "sm_80"])
def test_a_batch_invariant_row_has_the_same_bits_in_any_company(target, device):
    options = {"n": 64, "k": 2048, "out_dtype": "f32", "batch_invariant": True}
    inputs = build(options | {"m": 300}, target).sample_inputs()
    first_rows = [
        build(options | {"m": m}, target)(a=inputs["a"][:m], b=inputs["b"], device=device)[0]
        for m in (1, 2, 9, 65, 300)
    ]
    assert all(row.tobytes() == first_rows[0].tobytes() for row in first_rows)


def test_integer_accumulators_are_exact_past_the_reach_of_f32(device):
    a, b = np.full((2, 2064), 127, np.int8), np.full((8, 2064), 127, np.int8)
    a[:, 0] = 126
    kernel = build({"m": 2, "n": 8, "k": 2064, "dtype": "s8", "transpose_b": True})
    assert (kernel(a=a, b=b, device=device) == 127 * 127 * 2064 - 127).all()


@pytest.mark.parametrize("config", ["wgmma,tile=8x64x128,swap", "mma,tile=16x16x64,part=16x16"])
def test_f32_accumulators_over_a_long_k_keep_their_accuracy(config, device):
    kernel = build({"m": 8, "n": 16, "k": 14336, "out_dtype": "f32", "config": config})
    assert_correct(kernel, device, checks=())
