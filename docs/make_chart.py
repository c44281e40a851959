"""Draw the README's chart from performance.md. `make golden` runs this, and a test keeps it current."""

from pathlib import Path

CHART = Path(__file__).with_name("speed.svg")
BARS = {
    "decode 128 tokens": ("Llama-3-8B, decode", "llama.cpp"),
    "prefill 512 tokens": ("Llama-3-8B, prefill", "llama.cpp"),
    "Q4_K 14336 × 4096": ("Q4_K GEMV", "llama.cpp"),
    "Q4_K, 16 rows": ("Q4_K GEMV, 16 rows", "llama.cpp"),
    "Q4_K 512 × 14336 × 4096": ("Q4_K GEMM, 512 rows", "llama.cpp"),
    "their geometric mean": ("bf16 GEMM, six shapes", "cuBLAS"),
    "16 × 14336 × 4096": ("bf16 GEMM, 16 rows", "cuBLAS"),
    "full 8192": ("Attention, prefill of 8k", "cuDNN"),
    "8k keys": ("Attention, decode at 8k", "cuDNN"),
    "batch 32, 4k keys, pages of 16": ("Attention, paged batch of 32", "cuDNN"),
}
"""From a row's first cell in the page to its label and its peer."""
COLOURS = {"llama.cpp": "#1f6fb2", "cuBLAS": "#3a8a4d", "cuDNN": "#b5651d"}
WIDTH, LEFT, TOP, PITCH, PIXELS_PER_ONE = 720, 200, 40, 24, 110


def ratios() -> dict[str, str]:
    """Each table row's cell under `ratio`, by its first cell."""
    found = {}
    for table in CHART.with_name("performance.md").read_text("utf-8").split("\n\n"):
        rows = [[cell.strip(" *") for cell in line.split("|")[1:-1]] for line in table.splitlines()]
        if "ratio" in rows[0]:
            found |= {row[0]: row[rows[0].index("ratio")] for row in rows[2:]}
    return found


def chart() -> str:
    measured, bottom, level = ratios(), TOP + PITCH * len(BARS), LEFT + PIXELS_PER_ONE
    shapes = [
        '<rect width="100%" height="100%" fill="white"/>',
        '<text x="12" y="22" font-weight="bold">Speed over the peer\'s, on an NVIDIA H100</text>',
    ]
    for index, (case, (label, peer)) in enumerate(BARS.items()):
        top, length = TOP + PITCH * index, round(float(measured[case]) * PIXELS_PER_ONE)
        shapes += [
            f'<text x="{LEFT - 8}" y="{top + 13}" text-anchor="end">{label}</text>',
            f'<rect x="{LEFT}" y="{top}" width="{length}" height="17" fill="{COLOURS[peer]}"/>',
            f'<text x="{max(LEFT + length, level) + 6}" y="{top + 13}">{measured[case]} × {peer}</text>',
        ]
    shapes += [
        f'<path d="M{level} {TOP - 6}V{bottom}" stroke="black" stroke-dasharray="3"/>',
        f'<text x="{level}" y="{bottom + 14}" text-anchor="middle">as fast as the peer</text>',
    ]
    style = f'width="{WIDTH}" height="{bottom + 24}" font-family="sans-serif" font-size="13"'
    return "\n".join([f'<svg xmlns="http://www.w3.org/2000/svg" {style}>', *shapes, "</svg>\n"])


if __name__ == "__main__":
    CHART.write_text(chart(), "utf-8")
