"""Each of our operands on each main loop and row layout, including those that no variant picks."""

import numpy as np
import pytest

import ptxgen
from ptxgen import mixed
from ptxgen.dtypes import f16
from ptxgen.formats import FORMATS
from ptxgen.registry.matmul.inputs import GlobalMatrix
from ptxgen.registry.matmul.operands.blocks import BlockWeights
from ptxgen.registry.matmul.operands.codes import ScaledCodes
from ptxgen.registry.matmul.operands.dense import DenseWeights
from ptxgen.testing import assert_correct
from tests.unit.matmul.axes import LAYOUTS, ROUTED, kernel_of

N, K = 24, 512
SIMT = "fma,tile=4x8x16"
OPERANDS = {
    "dense": (
        DenseWeights(N, K, GlobalMatrix("w", f16, K)),
        ["mma,tile=8x16x512,swap", SIMT, "mma,tile=16x32x64,part=16x16", "wgmma,tile=16x64x64,swap"],
    ),
    "blocks": (
        BlockWeights(N, K, FORMATS["q6_k"]),
        ["mma,tile=8x16x512,swap", SIMT, "mma,tile=16x32x256,part=16x16", "wgmma,tile=16x64x256,swap"],
    ),
    "codes": (
        ScaledCodes.of(mixed.Layer(N, K, group=32, zeros="f16", tensor_scale=True)),
        ["mma,tile=8x16x1024,swap", SIMT, "mma,tile=16x32x64,part=16x16", "wgmma,tile=16x64x64,swap"],
    ),
}
CASES = [(name, config) for name, (_, configs) in OPERANDS.items() for config in configs]


def layouts_for(name):
    """A batch of GGUF blocks needs rows of whole 16 bytes, which Q6_K's are not here."""
    return [layout for layout in LAYOUTS if (name, layout) != ("blocks", "batched")]


@pytest.mark.parametrize(
    ("name", "config", "layout"),
    [
        pytest.param(name, config, layout, marks=[] if layout == "gathered groups" else pytest.mark.slow)
        for name, config in CASES
        for layout in layouts_for(name)
    ],
)
def test_every_operand_on_every_main_loop(name, config, layout, device):
    assert_correct(kernel_of(OPERANDS[name][0], config, LAYOUTS[layout], m=11), device, checks=())


@pytest.mark.parametrize(
    ("name", "config"), [case for case in CASES if case[1].startswith(("fma", "mma,tile=8"))]
)
def test_unsorted_experts_with_ids_out_of_range(name, config, device):
    kernel = kernel_of(OPERANDS[name][0], config, ROUTED, m=2)
    assert_correct(kernel, device, checks=(), ids=np.int32([[2, -1], [7, 0]]))


STREAMED = [
    ("weights=e2m1,activations=bf16,scales=e8m0,group=32", "8x16x2048"),
    ("weights=e2m1,scales=e4m3,group=16,tensor_scale", "8x16x1024"),
    ("weights=int8,zeros=int8", "16x16x1024"),
    ("weights=int4,activations=int8,group=128,zeros=f16", "8x16x2048"),
    ("weights=int4,activations=e4m3,group=512", "8x16x1024"),
    ("weights=e4m3,activations=e4m3,group=128,x_group=128,block=128", "16x16x1024"),
    ("weights=int4,activations=int4,group=64,x_group=256", "8x16x2048"),
]


@pytest.mark.parametrize(
    ("scheme", "tile", "target"),
    [
        *((*case, "sm_90a") for case in STREAMED),
        *(
            pytest.param(*case, "sm_80", marks=pytest.mark.slow)
            for case in STREAMED
            if "ns=e4m3" not in case[0]
        ),
    ],
)
def test_every_scheme_streams(scheme, tile, target, device):
    config, layer = f"mma,tile={tile},swap", f"n=40,k=2304,{scheme}"
    kernel = ptxgen.build("MixedGemm", target=target, m=18, layer=layer, config=config, strided=True)
    assert_correct(kernel, device, checks=["fewer_rows"])


@pytest.mark.parametrize(
    ("kernel", "parameters"),
    [
        ("Gemm", {"m": 70, "n": 36, "k": 100, "config": "wgmma,tile=128x64x64,stages=3"}),
        ("Gemm", {"m": 70, "n": 33, "k": 67, "transpose_a": True, "config": "wgmma,tile=64x64x64,pingpong"}),
        ("Gemm", {"m": 70, "n": 40, "k": 256, "gather": True, "config": "wgmma,tile=64x64x64,stream_k"}),
        (
            "QuantizedGemm",
            {"m": 20, "n": 70, "k": 288, "format": "q8_0", "config": "wgmma,tile=16x128x256,swap"},
        ),
        (
            "MixedGemm",
            {
                "m": 20,
                "layer": "n=70,k=384,weights=int4,activations=e4m3,group=128,x_group=128",
                "config": "wgmma,tile=16x128x128,swap",
            },
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else value["config"],
)
def test_wgmma_takes_what_tma_cannot_bring(kernel, parameters, device):
    assert_correct(ptxgen.build(kernel, target="sm_90a", **parameters), device, checks=["fewer_rows"])


def test_f32_rows_are_gathered_on_cuda_cores(device):
    assert_correct(ptxgen.build("Gemm", m=9, n=20, k=33, dtype="f32", gather=True), device)


@pytest.mark.parametrize(("kernel", "m"), [("QuantizedGemv", 1), ("QuantizedGemv", 5), ("QuantizedGemm", 19)])
def test_gate_and_up_as_the_alternate_rows_of_one_buffer(kernel, m, device):
    options = {"m": m, "n": 21, "k": 512, "format": "q5_0", "epilogue": "swiglu", "target": "sm_90a"}
    apart, fused = (ptxgen.build(kernel, fused_gate=fused, **options) for fused in (False, True))
    x, w = (fused.sample_inputs()[name] for name in "xw")
    expected = apart(x=x, w_gate=w[::2].copy(), w_up=w[1::2].copy(), device=device)
    assert fused(x=x, w=w, device=device).tobytes() == expected.tobytes()


@pytest.mark.parametrize("format", ["q4_k", "f16"])
@pytest.mark.parametrize("target", ["sm_80", "sm_90a"])
def test_a_batch_invariant_quantized_gemm(target, format, device):
    def build(m):
        return ptxgen.build(
            "QuantizedGemm", m=m, n=24, k=1024, format=format, batch_invariant=True, target=target
        )

    inputs = build(40).sample_inputs()
    rows = {build(m)(x=inputs["x"][:m], w=inputs["w"], device=device)[0].tobytes() for m in (1, 9, 40)}
    assert len(rows) == 1


@pytest.mark.parametrize("kernel", ["Dequant", "Embedding"])
@pytest.mark.parametrize("scheme", [*(scheme for scheme, _ in STREAMED), "weights=e5m2,scales=none"])
def test_every_scheme_is_decoded_on_cuda_cores(kernel, scheme, device):
    assert_correct(ptxgen.build(kernel, layer=f"n=19,k=150,{scheme}"), device, checks=())
