"""Write one small file of each stored format into a folder. record.py runs this with a release's package."""

import sys
from pathlib import Path

import numpy as np
import torch

import ptxgen
from ptxgen import llm, mixed
from ptxgen.pytorch import QuantizedLinear
from ptxgen.registry.tuning import Winner  # where the release has it

EXPORTED = [
    ("RmsNorm", "sm_80", {"hidden_size": 64}),
    ("Gemm", "sm_90a", {"m": 9, "n": 16, "k": 128, "config": "wgmma,tile=64x16x64,split_k=2"}),
]
TUNED = [
    ("Gemm", {"m": 70, "n": 72, "k": 256, "dtype": "bf16"}, "wgmma,tile=64x64x64,stages=3,pingpong,dynamic"),
    ("QuantizedGemm", {"m": 16, "n": 72, "k": 512, "format": "q4_k"}, "wgmma,tile=16x64x256,split_k=2,swap"),
    (
        "MixedGemm",
        {"m": 16, "layer": "n=32,k=256,group=128"},
        "mma,tile=32x32x128,stages=3,part=16x16,blocks=2",
    ),
]
LAYERS = [
    "group=128",
    "group=64,zeros=int8,bias",
    "weights=int8,activations=bf16,scales=bf16,zeros=bf16",
    "activations=int8,group=128",
    "activations=e4m3,group=128",
    "weights=e4m3,activations=e4m3,scales=f32,group=128,block=4,x_group=128",
    "weights=e2m1,activations=bf16,scales=e8m0,group=32",
    "weights=e2m1,scales=e4m3,group=16,tensor_scale",
    "activations=int4,group=128,x_group=64",
]


def packed_layers(rng):
    """For each layer: what `pack` was given, the kernel's inputs as bytes, and the reference's result."""
    arrays = {}
    for text in LAYERS:
        layer = mixed.Layer.parse(f"n=7,k=256,{text}")
        table = (-(-layer.n // layer.block), layer.k // (layer.group or layer.k))
        plain = {
            "weights": rng.choice(np.int8([-6, -4, -3, -2, -1, 0, 1, 2, 3, 4, 6]), (layer.n, layer.k)),
            "scales": 2.0 ** rng.integers(-4, 1, table),
            "zeros": rng.integers(-3, 4, table) if layer.zeros != "none" else None,
            "tensor_scale": np.float32(0.75) if layer.tensor_scale else None,
            "bias": rng.integers(-9, 9, layer.n) / 4 if layer.bias else None,
        }
        kernel = ptxgen.build("MixedGemm", target="sm_89", m=2, layer=layer)
        inputs = kernel.sample_inputs(**mixed.pack(layer, **plain))
        arrays |= {f"{layer.to_json()}|plain|{name}": a for name, a in plain.items() if a is not None}
        arrays |= {f"{layer.to_json()}|inputs|{name}": a.view(np.uint8) for name, a in inputs.items()}
        arrays[f"{layer.to_json()}|outputs|y"] = kernel.reference(**inputs)
    return arrays


def quantized_linears():
    saved = {}
    for format in ("q4_k", "q8_0"):
        layer = QuantizedLinear.from_linear(torch.nn.Linear(256, 5, bias=format == "q4_k"), format)
        x = torch.randn(2, 256)
        saved[format] = {"state_dict": layer.state_dict(), "x": x, "y": layer(x)}
    return saved


def planned_model():
    """Two layers, so that prefill has every kind of step. A plan does not look at the weights."""
    layer = dict.fromkeys(("attn_q", "attn_k", "attn_v", "attn_output"), (64, 64))
    layer |= {"ffn_gate": (128, 64), "ffn_up": (128, 64), "ffn_down": (64, 128)}
    layer |= {"attn_norm": (64,), "ffn_norm": (64,)}
    shapes = {"token_embd": (260, 64), "output_norm": (64,)}
    shapes |= {f"blk.{i}.{name}": shape for i in range(2) for name, shape in layer.items()}
    tensors = {
        f"{name}.weight": llm.Tensor("q8_0" if len(shape) > 1 else "f32", shape, np.empty(0))
        for name, shape in shapes.items()
    }
    sizes = {"block_count": 2, "context_length": 256, "embedding_length": 64, "feed_forward_length": 128}
    sizes |= {"attention.head_count": 4, "attention.layer_norm_rms_epsilon": 1e-5}
    metadata = {f"llama.{key}": value for key, value in sizes.items()}
    return llm.Model({"general.architecture": "llama", **metadata}, tensors)


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    requests = [
        ptxgen.Request(ptxgen.find_variant(name), options, target) for name, target, options in EXPORTED
    ]
    ptxgen.export(requests, folder / "export")
    (folder / "plan.json").write_text(llm.Plan(planned_model()).to_json())
    (folder / "tuning.jsonl").unlink(missing_ok=True)
    for name, parameters, config in TUNED:
        Winner("NVIDIA H100", "sm_90a", name, parameters, config, 1.0).append_to(folder / "tuning.jsonl")
    np.savez_compressed(folder / "packed.npz", **packed_layers(np.random.default_rng(0)))
    torch.manual_seed(0)
    torch.save(quantized_linears(), folder / "quantized_linear.pt")
