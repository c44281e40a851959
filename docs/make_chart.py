"""Draw the README's chart from performance.md. `make golden` runs this, and a test keeps it current."""

from pathlib import Path

CHART = Path(__file__).with_name("speed.svg")
BARS = {
    "Llama-3-8B, decode": ("Llama-3-8B, Q4_K_M", "ratio", "llama.cpp"),
    "Llama-3-8B, prefill": ("Llama-3-8B, Q4_K_M", "prefill ratio", "llama.cpp"),
    "Qwen3-30B-A3B, decode": ("Qwen3-30B-A3B, Q4_K_M", "ratio", "llama.cpp"),
    "Qwen3-30B-A3B, prefill": ("Qwen3-30B-A3B, Q4_K_M", "prefill ratio", "llama.cpp"),
    "gpt-oss-20b, decode": ("gpt-oss-20b, MXFP4 and Q8_0", "ratio", "llama.cpp"),
    "vLLM, Llama Q4_K_M, batch 1": ("ratio of Llama's Q4_K_M", "decode, batch 1", "vLLM's GPTQ"),
    "vLLM, Llama Q4_K_M, batch 64": ("ratio of Llama's Q4_K_M", "batch 64", "vLLM's GPTQ"),
    "vLLM, Llama Q4_K_M, prefill": ("ratio of Llama's Q4_K_M", "prefill 4096", "vLLM's GPTQ"),
    "vLLM, Llama GPTQ, batch 1": ("ratio of Llama's GPTQ", "decode, batch 1", "vLLM's GPTQ"),
    "vLLM, Llama GPTQ, batch 64": ("ratio of Llama's GPTQ", "batch 64", "vLLM's GPTQ"),
    "int4 and FP4 matmuls, mean": ("`scaled`", "geometric mean", "humming"),
    "bf16 matmuls, mean": ("`bf16`", "geometric mean", "cuBLAS"),
    "Attention, mean": ("`attention`", "geometric mean", "FlashAttention-3"),
}
"""Each bar's label, with the row and the column that hold its ratio in the page, and its peer."""
COLOURS = {"llama.cpp": "#1f6fb2", "vLLM's GPTQ": "#3a8a4d"}
KERNEL_COLOUR = "#b5651d"
WIDTH, LEFT, TOP, PITCH, PIXELS_PER_ONE = 760, 220, 40, 24, 80


def cells() -> dict[tuple[str, str], str]:
    """Every cell of the page's tables, by its row's first cell and its column's heading."""
    found = {}
    for table in CHART.with_name("performance.md").read_text("utf-8").split("\n\n"):
        headings, *rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in table.splitlines())
        found |= {(row[0], name): cell for row in rows for name, cell in zip(headings, row, strict=True)}
    return found


def chart() -> str:
    measured, bottom, level = cells(), TOP + PITCH * len(BARS), LEFT + PIXELS_PER_ONE
    shapes = [
        '<rect width="100%" height="100%" fill="white"/>',
        '<text x="12" y="22" font-weight="bold">Speed over the peer\'s, on an NVIDIA H200</text>',
    ]
    for index, (label, (row, column, peer)) in enumerate(BARS.items()):
        ratio, colour = measured[row, column], COLOURS.get(peer, KERNEL_COLOUR)
        top, length = TOP + PITCH * index, round(float(ratio) * PIXELS_PER_ONE)
        shapes += [
            f'<text x="{LEFT - 8}" y="{top + 13}" text-anchor="end">{label}</text>',
            f'<rect x="{LEFT}" y="{top}" width="{length}" height="17" fill="{colour}"/>',
            f'<text x="{max(LEFT + length, level) + 6}" y="{top + 13}">{ratio} × {peer}</text>',
        ]
    shapes += [
        f'<path d="M{level} {TOP - 6}V{bottom}" stroke="black" stroke-dasharray="3"/>',
        f'<text x="{level}" y="{bottom + 14}" text-anchor="middle">as fast as the peer</text>',
    ]
    style = f'width="{WIDTH}" height="{bottom + 24}" font-family="sans-serif" font-size="13"'
    return "\n".join([f'<svg xmlns="http://www.w3.org/2000/svg" {style}>', *shapes, "</svg>\n"])


if __name__ == "__main__":
    CHART.write_text(chart(), "utf-8")
