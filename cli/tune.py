"""`ptxgen tune`"""

import sys

import click

from ptxgen import Request, Tuner, Tuning, UsageError
from ptxgen.cli import FAILED
from ptxgen.cli.kernels import KernelCommand, choose, gpu_option, spec_option, target_option, timing
from ptxgen.cli.output import counted, progress, remark


@click.command("tune", cls=KernelCommand)
@spec_option
@gpu_option
@target_option("native, or the spec's")
@click.option(
    "--candidates",
    type=click.IntRange(min=0),
    default=24,
    show_default=True,
    help="How many configurations to measure, in the cost model's order; 0 for all.",
)
@click.option(
    "-o", "--output", metavar="FILE", help="The tuning file to add to.  [default: the one that ops read]"
)
def command(
    request: Request | None,
    spec: str | None,
    device: str,
    targets: tuple[str, ...],
    candidates: int,
    output: str | None,
) -> None:
    """Check and time a kernel's configurations on the GPU, and store the fastest."""
    with timing():
        requests = choose(request, spec, targets, "native", device)
        tuners = [Tuner(case, device) for case in requests if request or Tuner.can_tune(case)]
    if not tuners:
        raise UsageError(f"no kernel of {spec} leaves a `config` to choose, so there is nothing to tune.")
    path = output or Tuning.own_file()
    Tuning.prepare(path)
    all_right = True
    while tuners:  # popping frees each tuner's device buffers before the next one allocates
        all_right &= _tune(tuners.pop(0), candidates, str(path))
    remark(f"The winners are in {path}.")
    if not all_right:
        sys.exit(FAILED)


def _tune(tuner: Tuner, max_candidates: int, path: str) -> bool:
    """Measure the candidates and store the fastest. Return whether all of them passed verification."""
    with progress(tuner.candidates[: max_candidates or None], str(tuner.request)[:40]) as each:
        for config in each:
            if not (report := tuner.measure(config).report):
                remark(f"{config} is wrong, so it was not timed. {report}")
    if winner := tuner.winner():
        winner.append_to(path)
        untuned = tuner.trials[0].microseconds
        before = f"; untuned {untuned:.2f} us" if untuned else ""
        tried = counted(len(tuner.trials), "candidate")
        print(f"{tuner.request}: {winner.config} {winner.microseconds:.2f} us ({tried}{before})", flush=True)
    return all(trial.report for trial in tuner.trials)
