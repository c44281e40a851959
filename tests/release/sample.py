"""A seeded sample of matmul requests that leave the configuration to the cost model.

Whether a kernel takes the workspaces of split-K, stream-K or the dynamic scheduler follows from the model's
pick, so a change to the model can break a C caller at sizes that no golden has.
"""

import random

from tests.snapshots import case_name, in_order

TARGETS = ["sm_75", "sm_80", "sm_80", "sm_86", "sm_89", "sm_90", "sm_100", "sm_120", *["sm_90a"] * 6]
ROWS = [1, 2, 4, 7, 8, 9, 16, 17, 24, 32, 48, 64, 100, 128, 256, 512, 1000, 2048, 8192]
COLUMNS = [37, 64, 256, 1000, 1024, 2048, 3584, 4096, 11008, 14336, 28672, 128256]
DEPTHS = [256, 512, 1024, 2048, 3584, 4096, 8192, 14336]
FLOATS = ["f32", "f16", "bf16"]
K_QUANTS = ["q2_k", "q3_k", "q4_k", "q4_k", "q5_k", "q6_k"]
FORMATS = [*K_QUANTS, "f16", "bf16", "q4_0", "q4_1", "q5_0", "q5_1", "q8_0", "iq4_nl", "iq4_xs", "mxfp4"]
SCHEMES = [
    "group=128",
    "group=32,activations=bf16,scales=bf16",
    "group=128,zeros=int8,bias",
    "group=64,zeros=f16",
    "weights=int8",
    "activations=int8,group=128",
    "activations=e4m3,group=128",
    "weights=int8,activations=int8,scales=f32",
    "weights=e4m3,activations=e4m3,scales=f32,group=128,block=128,x_group=128",
    "weights=e2m1,scales=e8m0,group=32",
    "weights=e2m1,scales=e4m3,group=16,tensor_scale",
    "activations=int4,group=128,x_group=128",
]
SELDOM = [False, False, False, True]
SIZES = {"m": ROWS, "n": COLUMNS, "k": DEPTHS}
FUSED = {"epilogue": ["none"] * 4 + ["bias", "residual", "swiglu"]}
GGUF = SIZES | FUSED | {"format": FORMATS, "dtype": FLOATS}
DENSE = SIZES | {"dtype": [*FLOATS, "f16", "bf16", "s8", "e4m3"], "transpose_b": [False, True]}
AUTO = {"config": ["auto"]}


def _layers(*more):
    return [",".join([f"n={n},k={k}", each, *more]) for n in COLUMNS for k in DEPTHS for each in SCHEMES]


MIXED = {"m": ROWS, "layer": _layers()}
FORMS = ["form=contiguous", "form=indexed", "form=masked"]

# How many to draw, of which variant, and each parameter's choices.
DRAWS = [
    (120, "Gemm", DENSE | AUTO),
    (40, "Gemm", DENSE | FUSED | dict.fromkeys(["strided", "transpose_a", "batch_invariant"], SELDOM)),
    (20, "Gemm", DENSE | {"batch": [2, 8], "align": [4, 16], "strided": SELDOM}),
    (20, "Gemm", DENSE | {"groups": [4, 64], "gather": [False, True]}),
    (10, "Gemm", SIZES | {"dtype": ["f32"], "tf32": [True]}),
    (120, "QuantizedGemm", GGUF | AUTO),
    (60, "ExpertGemm", GGUF | AUTO | {"experts": [8, 64], "routing": ["contiguous", "indexed", "masked"]}),
    (120, "MixedGemm", MIXED | AUTO),
    (30, "MixedGemm", MIXED | FUSED | {"computation": ["form=dense", "form=indexed", "batch_invariant"]}),
    (40, "MixedGemm", {"m": ROWS, "layer": _layers("experts=8"), "computation": FORMS}),
    (60, "QuantizedGemv", GGUF | {"m": ROWS[:10], "norm": SELDOM}),
    (10, "QuantizedQkv", SIZES | {"m": ROWS[:7], "kv_dim": [512, 1024], "v_format": ["q4_k", "q6_k"]}),
    (10, "ExpertGemv", GGUF | {"m": ROWS[:5], "experts": [8, 64]}),
    *((8, name, SIZES) for name in ("GemmTensorCore", "GemmFp16TensorCore", "GemmBiasActivation")),
    *((8, name, SIZES) for name in ("Q5KQuantizedGemm", "Q6KQuantizedGemm", "Dp4aQ4KGemm")),
    *((8, f"{name}Q4KGemm", SIZES) for name in ("TensorCore", "MultiWarpTensorCore")),
    *((8, f"{name}WmmaQ4KGemm", SIZES) for name in ("Interleaved", "W4a16")),
]


def matmul_cases():
    """Some ask for what their target lacks. The release refuses those, so they are not recorded."""
    pick = random.Random(0).choice
    cases = {
        case_name(pick(TARGETS), variant, {name: pick(values) for name, values in choices.items()})
        for count, variant, choices in DRAWS
        for _ in range(count)
    }
    return sorted(cases, key=in_order)
