"""Write reference/kernels.md from the registry. `make golden` runs this, and a test keeps it current."""

import json
from itertools import groupby
from pathlib import Path

import ptxgen
from ptxgen.cli.families import PLUGINS, listings

PAGE = Path(__file__).parent / "reference" / "kernels.md"
GUIDES = {
    "QuantizedGemv": "matmul.md#quantizedgemv",
    "Gemm": "matmul.md#opsgemm",
    "QuantizedGemm": "matmul.md#quantizedgemm",
    "MixedGemm": "matmul.md#mixedgemm",
    "ExpertMatmul": "moe.md",
    "FlashAttention": "attention.md",
    "RmsNorm": "ops.md",
    "BatchedRope": "ops.md#rope",
    "GatedDeltaRule": "linear-attention.md",
    "Elementwise": "epilogues.md",
    "Dequant": "weights.md#gguf-formats",
    "Sample": "ops.md#sampling",
}
INTRODUCTION = """# Kernel reference

<!-- Written by docs/make_reference.py. Run `make golden` rather than editing it. -->

Every kernel, with its parameters and buffers at their defaults. `ptxgen show KERNEL` explains each
parameter, and gives the buffers' shapes, the launches and the error limits. General kernels are in bold,
each above its presets. An empty schedule is the same as the one above it.
"""


def row(variant: ptxgen.Variant, is_general: bool, schedule_above: str) -> str:
    kernel = ptxgen.build(variant, target="sm_90a")
    parameters = (f"`{name}={_plain(value)}`" for name, value in kernel.parameters.items())
    buffers = [argument for argument in kernel.manifest["arguments"] if argument["kind"] == "buffer"]
    inputs = ", ".join(buffer["name"] for buffer in buffers if buffer["direction"] != "out")
    outputs = ", ".join(buffer["name"] for buffer in buffers if buffer["direction"] != "in")
    name = f"[{variant.name}]({GUIDES[variant.name]})" if variant.name in GUIDES else variant.name
    name = f"**{name}**" if is_general else name
    cells = name, f"`{variant.maths}`", " ".join(parameters), f"{inputs} → {outputs}"
    schedule = variant.schedule if is_general or variant.schedule != schedule_above else ""
    return "| " + " | ".join(cell.replace("|", "\\|") for cell in (*cells, schedule)) + " |"


def _plain(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value)


def page() -> str:
    lines = [INTRODUCTION]
    built_in = [listing for listing in listings() if listing.family != PLUGINS]
    for title, members in groupby(built_in, lambda listing: listing.family):
        lines += [
            f"## {title}\n",
            "| kernel | works out | parameters | buffers | schedule |",
            "|---" * 5 + "|",
        ]
        schedule_above = ""
        for listing in members:
            lines.append(row(listing.variant, listing.role == "general", schedule_above))
            schedule_above = listing.variant.schedule
        lines.append("")
    return "\n".join(lines)


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8")
