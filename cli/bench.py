"""`ptxgen bench`"""

import importlib.util
import sys
import tempfile
from pathlib import Path
from typing import Any

import click

import ptxgen
from ptxgen import Request
from ptxgen.cli import FAILED
from ptxgen.cli.kernels import KernelCommand, choose, gpu_option, spec_option, target_option, timing
from ptxgen.cli.output import json_option, print_columns, print_json, progress, remark

_PICTURES = (".png", ".svg", ".pdf")
_COLUMNS = {
    "case": ("kernel", "{}"),
    "target": ("target", "{}"),
    "microseconds": ("us", "{:.2f}"),
    "gigabytes_per_second": ("GB/s", "{:.0f}"),
    "share_of_ceiling": ("of ceiling", "{:.0%}"),
    "teraflops": ("TFLOP/s", "{:.1f}"),
}


@click.command("bench", cls=KernelCommand)
@spec_option
@gpu_option
@target_option("native, or the spec's")
@click.option("--plot", metavar="FILE", help="Draw the results in a .png, .svg or .pdf file.")
@json_option
def command(
    request: Request | None,
    spec: str | None,
    device: str,
    targets: tuple[str, ...],
    plot: str | None,
    as_json: bool,
) -> None:
    """Check kernels on the GPU and time them against its peak read bandwidth."""
    if plot is not None:
        _check_plot(plot)
    with timing():
        gpu = ptxgen.resolve_device(device)
    requests = choose(request, spec, targets, "native", gpu)
    ceiling = ptxgen.read_ceiling(gpu)
    results = []
    with progress(requests, "Timing") as each:
        for case in each:
            kernel = case.build()
            measured = kernel.measure(gpu)
            names = {"case": str(case), "kernel": kernel.name, "parameters": kernel.parameters}
            results.append(names | {"target": kernel.target, "gpu": gpu.name} | measured.to_json(ceiling))
            if not measured.report:
                remark(f"{case} is wrong, so it was not timed. {measured.report}")
    title = f"{gpu.name}, read ceiling {ceiling / 1e9:.0f} GB/s"
    if as_json:
        print_json(results)
    else:
        print(title)
        print_table(results)
    if plot is not None:
        draw(results, title, plot)
    if not all(result["ok"] for result in results):
        sys.exit(FAILED)


def print_table(results: list[dict[str, Any]]) -> None:
    rows = [[_cell(result, key) or "-" for key in _COLUMNS] for result in results]
    print_columns([[heading for heading, _ in _COLUMNS.values()], *rows])


def _cell(result: dict[str, Any], key: str) -> str:
    return "" if result[key] is None else _COLUMNS[key][1].format(result[key])


def _check_plot(path: str) -> None:
    """Refuse a plot that cannot be drawn now, rather than after a long benchmark."""
    if Path(path).suffix.lower() not in _PICTURES:
        raise ptxgen.UsageError(f"cannot draw {path}: the name must end in one of {', '.join(_PICTURES)}.")
    if importlib.util.find_spec("matplotlib") is None:
        raise ptxgen.UsageError("--plot needs matplotlib: `pip install matplotlib`.")


def draw(results: list[dict[str, Any]], title: str, path: str) -> None:
    """Draw a bar for each kernel: one panel of GB/s, and one of TFLOP/s if any kernel counts FLOPs."""
    from matplotlib.figure import Figure

    keys = ["gigabytes_per_second"] + ["teraflops"] * any(result["teraflops"] for result in results)
    figure = Figure(figsize=(5 + 4 * len(keys), min(1.5 + 0.3 * len(results), 200)), layout="constrained")
    figure.suptitle(title)
    panels = figure.subplots(1, len(keys), sharey=True, squeeze=False)[0]
    for panel, key in zip(panels, keys, strict=True):
        bars = panel.barh(range(len(results)), [result[key] or 0 for result in results])
        panel.set_xlabel(_COLUMNS[key][0])
        panel.margins(x=0.2)
        times = [f"{_cell(r, 'microseconds')} µs" if r["ok"] else "wrong" for r in results]
        panel.bar_label(bars, times, padding=3, fontsize=8)
    panels[0].axvline(results[0]["ceiling_gigabytes_per_second"], color="grey", linestyle="--")
    names = [f"{result['case']}, {result['target']}" for result in results]
    panels[0].set_yticks(range(len(results)), names, fontsize=8, parse_math=False)
    panels[0].invert_yaxis()
    try:
        (file := Path(path).resolve()).parent.mkdir(parents=True, exist_ok=True)
        # The plot is written aside and then renamed, so that a failure leaves the old file intact.
        with tempfile.TemporaryDirectory(dir=file.parent) as folder:
            figure.savefig(draft := Path(folder, "draft"), format=Path(path).suffix[1:].lower())
            draft.replace(file)
    except OSError as error:
        raise ptxgen.UsageError(f"cannot write {path}: {error.strerror or error}.") from None
