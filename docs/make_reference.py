"""Write kernels.md from the registry. `make golden` runs this, and a test keeps the page current."""

import json
from importlib import import_module
from pathlib import Path

import ptxgen

PAGE = Path(__file__).with_name("kernels.md")
FAMILIES = {
    "gemv": "[GEMV](gemv.md)",
    "dequant": "[Dequantising](gemv.md#formats)",
    "norm": "[Norms and softmax](ops.md)",
    "rope": "[RoPE](ops.md)",
    "elementwise": "[Elementwise](epilogues.md)",
    "sampling": "[Argmax and sampling](ops.md#sampling)",
    "attention": "[Attention](attention.md)",
    "gemm": "[Dense GEMM](gemm.md)",
    "qgemm": "[Quantised GEMM and experts](qgemm.md)",
    "mixed": "[Mixed-precision GEMM](mixed.md)",
}
INTRODUCTION = """# Kernel reference

<!-- Written by docs/make_reference.py. Run `make golden` rather than editing it. -->

Every kernel, with its parameters and buffers at their defaults. `ptxgen show KERNEL` explains each
parameter, and gives the buffers' shapes, the launches and the error limits.
"""


def row(variant: ptxgen.Variant) -> str:
    kernel = ptxgen.build(variant, target="sm_90a")
    parameters = (f"`{name}={_plain(value)}`" for name, value in kernel.parameters.items())
    buffers = [argument for argument in kernel.manifest["arguments"] if argument["kind"] == "buffer"]
    inputs = ", ".join(buffer["name"] for buffer in buffers if buffer["direction"] != "out")
    outputs = ", ".join(buffer["name"] for buffer in buffers if buffer["direction"] != "in")
    cells = f"**{variant.name}**", f"`{variant.maths}`", " ".join(parameters), f"{inputs} → {outputs}"
    return "| " + " | ".join(cell.replace("|", "\\|") for cell in (*cells, variant.schedule)) + " |"


def _plain(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value)


def page() -> str:
    lines = [INTRODUCTION]
    for family, title in FAMILIES.items():
        lines += [
            f"## {title}\n",
            "| kernel | works out | parameters | buffers | schedule |",
            "|---" * 5 + "|",
        ]
        lines += [*map(row, import_module(f"ptxgen.registry.{family}").VARIANTS), ""]
    return "\n".join(lines)


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8")
