"""`ptxgen emit`"""

import os
import sys
import tempfile
from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

import ptxgen
from ptxgen import Request
from ptxgen.cli import FAILED
from ptxgen.cli.kernels import KernelCommand, KernelSource, choose, for_targets, spec_option, target_option
from ptxgen.cli.output import counted, progress, remark

if TYPE_CHECKING:
    from ptxgen.llm import Plan

_MAX_DIFFS, _MAX_DIFF_LINES = 3, 60


@click.command("emit", cls=KernelCommand)
@spec_option
@click.option(
    "--gguf", cls=KernelSource, metavar="FILE", help="As --spec: the kernels of a model, and its plan.json."
)
@click.option(
    "--chunk", type=click.IntRange(1), metavar="N",
    help="With --gguf, the most tokens that one prefill takes. Default: 512.",
)  # fmt: skip
@click.option(
    "--context", type=click.IntRange(1), metavar="N",
    help="With --gguf, the most tokens that the KV cache holds. Default: the model's.",
)  # fmt: skip
@click.option(
    "--activations", type=click.Choice(["f32", "bf16"], case_sensitive=False),
    help="With --gguf, the type of prefill's activations. bf16 is faster. Default: f32.",
)  # fmt: skip
@target_option("sm_80, or the spec's")
@click.option("-o", "--output", metavar="PATH", help="The file for KERNEL, or the folder for an export.")
@click.option("--check", is_flag=True, help="Write nothing, and show the files that are out of date.")
@click.option("--header", is_flag=True, help="Also write a C header. With --gguf, it runs the whole model.")
@click.option("--cubin", is_flag=True, help="Also write each kernel's cubin. It needs ptxas.")
@click.option(
    "--tuning", metavar="FILE", help="Take configurations from this file of `ptxgen tune`, or `shipped`."
)
def command(
    request: Request | None,
    spec: str | None,
    gguf: str | None,
    targets: tuple[str, ...],
    output: str | None,
    check: bool,
    header: bool,
    cubin: bool,
    tuning: str | None,
    **planning: Any,
) -> None:
    """Print a kernel's PTX, or write a spec's or a model's to a folder."""
    planning = {name: value for name, value in planning.items() if value is not None}
    if gguf is None:
        if planning:
            raise click.UsageError(f"--{min(planning)} is for --gguf.")
        requests, plan = choose(request, spec, targets, "sm_80", "cuda"), None
    else:
        requests, plan = _planned(gguf, targets, planning)
    if tuning is not None:
        requests = _tuned(requests, tuning)
    if request is None:
        if not output or output == "-":
            raise click.UsageError(
                f"{'--spec' if gguf is None else '--gguf'} needs -o and a folder to write to."
            )
        _emit_folder(requests, output, check, header=header, cubins=cubin, plan=plan)
    elif output in (None, "-"):
        if check or cubin or len(requests) > 1:
            raise click.UsageError("--check, --cubin and several targets need -o and a place to write to.")
        _print_kernel(requests[0].build(), header)
    elif _is_folder(path := str(output), several_files=header or cubin or len(requests) > 1):
        _refuse_shared_folder(path, request)
        _emit_folder(requests, path, check, header=header, cubins=cubin)
    elif len(requests) > 1:
        raise click.UsageError(f"several targets need a folder, and {path} is the name of a file.")
    elif check or header or cubin:
        _emit_files(requests[0].build(), path, check, header, cubin)
    else:
        requests[0].build().save(path)


def _print_kernel(kernel: ptxgen.Kernel, header: bool) -> None:
    text = kernel.ptx
    if header:
        with tempfile.TemporaryDirectory() as folder:
            ptxgen.export_kernel(kernel, file := Path(folder, "kernel.h"), header=True)
            text = file.read_text("utf-8")
    sys.stdout.buffer.write(text.encode())  # as bytes, so that Windows does not turn LF into CRLF


def _is_folder(path: str, several_files: bool) -> bool:
    """Whether a single kernel is to be exported as a spec is, with a manifest."""
    if os.path.isdir(path):
        return several_files or _has_manifest(path)
    return several_files and bool(path) and not os.path.exists(path) and not os.path.splitext(path)[1]


def _has_manifest(folder: str) -> bool:
    return os.path.exists(os.path.join(folder, "manifest.json"))


def _refuse_shared_folder(folder: str, request: Request) -> None:
    """An export deletes the kernels that it does not name, which nobody expects when naming just one."""
    if _has_manifest(folder):
        for exported in ptxgen.read_export(folder):
            if exported.manifest["id"] != request.id:
                raise ptxgen.UsageError(
                    f"{folder} holds the export of other kernels, such as {exported.path.name}. "
                    "Add this one to their spec, or use another folder."
                )


def _emit_files(kernel: ptxgen.Kernel, path: str, check: bool, header: bool, cubin: bool) -> None:
    changes = ptxgen.export_kernel(kernel, path, check=check, header=header, cubin=cubin)
    if not changes:
        remark(f"{path} is up to date.")
    elif check:
        _fail_check(changes, path)
    else:
        remark(f"Wrote {', '.join(str(change.path) for change in changes)}.")


def _fail_check(changes: list[Any], path: str) -> None:
    for change in changes:
        print(f"{change.kind}: {change.path}", flush=True)
    for change in [c for c in changes if c.is_changed_ptx][:_MAX_DIFFS]:
        remark(change.diff(_MAX_DIFF_LINES))
    remark(f"{path} is out of date. Run the same command without --check to update it.")
    sys.exit(FAILED)


def _planned(path: str, targets: tuple[str, ...], options: dict[str, Any]) -> tuple[list[Request], "Plan"]:
    from ptxgen import llm

    plan = llm.Plan(llm.load(path), **options)
    if "context" not in options and "rope_factors_long.weight" in plan.model.tensors:
        remark("LongRoPE's factors are those for the model's whole context. For a short one, give --context.")
    requests = for_targets(list(plan.kernels.values()), targets, "cuda")
    # The steps are the same on every target, but the kernels' configurations may differ.
    plans = {target: llm.Plan(plan.model, target, **options) for target in {r.target for r in requests}}
    return [plans[request.target].kernels[request.id] for request in requests], plan


def _tuned(requests: list[Request], path: str) -> list[Request]:
    tuned = list(map(ptxgen.Tuning.read(path).apply, requests))
    found = sum(after is not before for before, after in zip(requests, tuned, strict=True))
    remark(f"{path} has a configuration for {found} of {counted(len(requests), 'kernel')}.")
    return tuned


def _emit_folder(requests: list[Request], folder: str, check: bool, **extras: Any) -> None:
    with progress(requests, "Emitting") as each:
        changes = ptxgen.export(each, folder, check=check, **extras)
    if not changes:
        remark(f"{folder} is up to date, with {counted(len(requests), 'kernel')}.")
    elif check:
        _fail_check(changes, folder)
    else:
        for change in changes:
            if change.edited:
                remark(f"{change.path} is no longer in the spec, but it was edited, so it stays.")
            elif change.kind == "stale":
                remark(f"Deleted {change.path}, which this command no longer asks for.")
        kinds = Counter(change.kind for change in changes if not change.edited)
        summary = f"{kinds['missing']} new, {kinds['changed']} changed, {kinds['stale']} deleted"
        remark(f"{folder} now holds {counted(len(requests), 'kernel')}. Files: {summary}.")
