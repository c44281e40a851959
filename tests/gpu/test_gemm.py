"""What only a real GPU shows: all multiprocessors at work, offsets past 32 bits, torch's views."""

import pytest

import ptxgen
from ptxgen import ops
from ptxgen.testing import assert_correct
from tests.unit.matmul.gemm_cases import each_config

torch = pytest.importorskip("torch")


def draw(*shape):
    """Small whole numbers, so that every order of summing gives the same f32."""
    generator = torch.Generator("cuda").manual_seed(sum(shape))
    return torch.randint(-3, 4, shape, device="cuda", generator=generator).half()


def runs_here(config):
    if config.startswith("wgmma") and ptxgen.native_target("cuda").name != "sm_90a":
        pytest.skip("wgmma needs a Hopper GPU")


@each_config
def test_many_tiles_a_block_again_and_again(options):
    runs_here(options["config"])
    a, b = draw(3000, 1000), draw(2520, 1000).T if options["transpose_b"] else draw(1000, 2520)
    expected = (a.double() @ b.double()).float()
    for rows in (3000, 129, 3000, 1):
        assert torch.equal(ops.gemm(a[:rows], b, out_dtype="f32", config=options["config"]), expected[:rows])


@pytest.mark.parametrize("config", ["wgmma,tile=64x64x64,stream_k", "mma,tile=64x64x32,part=32x32,split_k=8"])
def test_split_k_results_have_the_same_bits_every_time(config):
    runs_here(config)
    a, b = torch.randn(200, 8192, device="cuda").half(), torch.randn(8192, 320, device="cuda").half()
    first, *others = [ops.gemm(a, b, out_dtype="f32", config=config) for _ in range(200)]
    assert all(torch.equal(first, other) for other in others)


def test_each_launch_waits_for_the_one_before():
    x, shift = draw(512, 512), torch.eye(512, device="cuda").half().roll(1, 1)
    y = x
    for _ in range(100):
        y = ops.gemm(y, shift)
    assert torch.equal(y, x.roll(100, 1))


@pytest.mark.parametrize("config", [None, "mma,tile=128x64x32,part=32x32", "fma,tile=64x64x16,part=4x4"])
def test_rows_past_two_to_the_31_elements(config):
    a = torch.zeros(2**25 + 300, 64, device="cuda", dtype=torch.half)
    a[-300:], b = draw(300, 64), draw(64, 64)
    assert torch.equal(ops.gemm(a, b, config=config)[-300:], a[-300:] @ b)


@pytest.mark.parametrize("config", [None, "mma,tile=64x64x32,part=32x32"])
def test_a_group_past_two_to_the_31_elements(config):
    a, b = draw(20, 4096), torch.zeros(130, 4096, 4096, device="cuda", dtype=torch.half)
    b[-1] = draw(4096, 4096)
    offsets = torch.tensor([0] * 130 + [20], device="cuda", dtype=torch.int32)
    c = ops.gemm(a, b, offsets=offsets, out_dtype="f32", config=config)
    assert torch.equal(c.double(), a.double() @ b[-1].double())


def test_a_batch_of_65537():
    a, b = draw(65537, 3, 16), draw(65537, 16, 8)
    assert torch.equal(ops.gemm(a, b), a @ b)


@pytest.mark.parametrize(
    "views",
    [
        lambda: (draw(72, 40).T, draw(56, 72).T),
        lambda: (draw(72, 41).T, draw(72, 57)),
        lambda: (draw(4, 40, 72), draw(72, 56).expand(4, 72, 56)),
        lambda: (draw(40, 4, 72).transpose(0, 1), draw(56, 4, 72).permute(1, 2, 0)),
        lambda: (draw(40 * 72 + 1)[1:].view(40, 72), draw(72, 56)),
    ],
)
def test_views(views):
    a, b = views()
    assert torch.equal(ops.gemm(a, b), (a.double() @ b.double()).half())


@pytest.mark.parametrize("dtype", ["f16", "e4m3", "f32"])
def test_a_long_k_stays_within_the_limit(dtype):
    if dtype == "e4m3" and ptxgen.native_target("cuda").sm < 89:
        pytest.skip("FP8 needs sm_89")
    options = {"m": 64, "n": 256, "k": 14336, "dtype": dtype, "out_dtype": "f32", "transpose_b": True}
    assert_correct(ptxgen.build("Gemm", target="native", batch_invariant=True, **options), "cuda", checks=())
