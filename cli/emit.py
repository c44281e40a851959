"""`ptxgen emit`"""

import sys
from collections import Counter
from typing import Any

import click

import ptxgen
from ptxgen import Request
from ptxgen.cli import FAILED
from ptxgen.cli.kernels import KernelCommand, Source, choose, for_targets, spec_option, target_option
from ptxgen.cli.output import counted, progress, remark

_MOST_DIFFS = 3


@click.command("emit", cls=KernelCommand)
@spec_option
@click.option(
    "--gguf", cls=Source, metavar="FILE", help="As --spec: the kernels of a model, and its plan.json."
)
@target_option("sm_80, or the spec's")
@click.option("-o", "--output", metavar="PATH", help="The file for KERNEL, or the folder for a spec.")
@click.option(
    "--check", is_flag=True, help="With --spec: write nothing, and list the files that are out of date."
)
@click.option("--header", is_flag=True, help="With --spec: also write kernels.h, for C and C++ programs.")
@click.option("--cubin", is_flag=True, help="With --spec: also write each kernel's cubin. It needs ptxas.")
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
) -> None:
    """Print a kernel's PTX, or write a spec's or a model's to a folder."""
    if gguf is None:
        requests, plan = choose(request, spec, targets, "sm_80", "cuda"), None
    else:
        requests, plan = _planned(gguf, targets)
    if tuning is not None:
        requests = _tuned(requests, tuning)
    if request is None:
        if not output or output == "-":
            raise click.UsageError(
                f"{'--spec' if gguf is None else '--gguf'} needs -o and a folder to write to."
            )
        _emit_folder(requests, output, check, header=header, cubins=cubin, plan=plan)
    elif check or header or cubin or len(requests) > 1:
        raise click.UsageError("--check, --header, --cubin and several targets need --spec.")
    elif output in (None, "-"):
        sys.stdout.buffer.write(requests[0].build().ptx.encode())  # the same bytes on Windows too
    else:
        requests[0].build().save(str(output))


def _planned(path: str, targets: tuple[str, ...]) -> tuple[list[Request], str]:
    from ptxgen import llm

    plan = llm.Plan(llm.load(path))
    return for_targets(list(plan.kernels.values()), targets, "cuda"), plan.to_json()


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
        for change in changes:
            print(f"{change.kind}: {change.path}")
        for change in [c for c in changes if c.kind == "changed" and c.path.suffix == ".ptx"][:_MOST_DIFFS]:
            remark(change.diff())
        remark(f"{folder} is out of date. The same command without --check mends it.")
        sys.exit(FAILED)
    else:
        for change in changes:
            if change.edited:
                remark(f"{change.path} is no longer in the spec, but it was edited, so it stays.")
            elif change.kind == "stale":
                remark(f"Deleted {change.path}, which this command no longer asks for.")
        kinds = Counter(change.kind for change in changes if not change.edited)
        summary = f"{kinds['missing']} new, {kinds['changed']} changed, {kinds['stale']} deleted"
        remark(f"{folder} now holds {counted(len(requests), 'kernel')}. Files: {summary}.")
