"""What a sweep prints and writes. A ratio is our speed over the fastest peer's, so more is better."""

import statistics
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from benchmarks.sweep.cases import OURS
from benchmarks.sweep.workers import CaseResult

WORST_SHOWN = 5


def record(result: CaseResult) -> dict[str, Any]:
    family, case = result.family, result.case
    return {
        "family": family.name,
        "kind": case.kind,
        **dict(zip(family.axes, case.sizes, strict=True)),
        "origin": case.origin,
        "microseconds": result.microseconds,
        "peer": result.peer,
        "ratio": result.ratio,
        "failures": result.failures,
    }


def summary(results: Sequence[CaseResult], shown: int = WORST_SHOWN) -> str:
    """For the cases of one family."""
    family = results[0].family
    compared = sorted((result for result in results if result.ratio), key=lambda result: result.ratio)
    headline = f"{family.name}: {len(compared)} of {len(results)} cases compared"
    if compared:
        mean = statistics.geometric_mean(result.ratio for result in compared)
        headline += f", worst {compared[0].ratio:.2f}, geometric mean {mean:.2f}"
    lines = [f"{headline}.", family.terms, ""]
    if compared:
        lines += ["| case | from | ours, µs | peer, µs | ratio |", "|---|---|---|---|---|"]
    for result in compared[:shown]:
        ours, theirs = result.microseconds[OURS], result.microseconds[result.peer]
        cells = result.case, result.case.origin, f"{ours:.2f}", f"{result.peer} {theirs:.2f}"
        lines.append(f"| {' | '.join(map(str, cells))} | {result.ratio:.2f} |")
    failed = defaultdict(list)
    for result in results:
        for name, reason in result.failures.items():
            failed[name, reason].append(str(result.case))
    for (name, reason), cases in failed.items():
        more = f" and {len(cases) - 1} more" * (len(cases) > 1)
        lines.append(f"{name} {'FAILED' if name == OURS else 'was skipped'} on {cases[0]}{more}: {reason}")
    return "\n".join(lines) + "\n"
