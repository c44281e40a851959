"""Time seeded cases from real models' shapes through `ops`, each beside its fastest peer."""

import argparse
import json
import os
import re
import sys
import time
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any, TextIO

from benchmarks.sweep.attention import ATTENTION_FAMILIES
from benchmarks.sweep.cases import OURS, SweepCase, SweepFamily
from benchmarks.sweep.delta import DELTA_FAMILY
from benchmarks.sweep.matmul import MATMUL_FAMILIES
from benchmarks.sweep.moe import MOE_FAMILIES
from benchmarks.sweep.report import WORST_SHOWN, record, summary
from benchmarks.sweep.workers import CaseResult, measure
from ptxgen import PtxgenError
from ptxgen.runtime import resolve_device

FAMILIES = {
    family.name: family for family in (*MATMUL_FAMILIES, *MOE_FAMILIES, *ATTENTION_FAMILIES, DELTA_FAMILY)
}
_MAX_JOBS = 16
"""Each worker holds a CUDA context and the buffers of one case."""


def _positive(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number")
    return int(text)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.sweep", description=__doc__)
    add, jobs = parser.add_argument, min(os.cpu_count() or 1, _MAX_JOBS)
    add("families", nargs="*", metavar="FAMILY", help=f"any of {', '.join(FAMILIES)}; by default all")
    add("--seed", type=int, default=0, help="which cases are drawn")
    add("--cases", type=_positive, default=40, metavar="N", help="how many of each family; by default 40")
    add("--case", action="append", help="a case to run in place of the draw, as in q4_k:6x2560x9728")
    add("--show", type=_positive, default=WORST_SHOWN, metavar="N", help="how many of the worst to print")
    add("--jsonl", metavar="FILE", help="write every case there as JSON Lines")
    add("--constant-weights", action="store_true", help="pass constant_weights=True to our ops")
    add("--jobs", type=_positive, default=jobs, metavar="N", help="the processes that compile at once")
    add("--list", action="store_true", help="only print the cases, which needs no GPU")
    return parser


def _named_case(text: str, families: Sequence[SweepFamily]) -> CaseResult:
    kind, _, sizes = text.partition(":")
    family = next((family for family in families if kind in family.kinds), None)
    if family is None:
        kinds = ", ".join(kind for family in families for kind in family.kinds)
        raise ValueError(f"there is no kind {kind!r}. There are: {kinds}.")
    if not re.fullmatch("x".join(["[1-9][0-9]*"] * len(family.axes)), sizes):
        raise ValueError(f"a case is {kind}:{'x'.join(family.axes).upper().replace('X', 'x')}, not {text!r}.")
    return CaseResult(family, SweepCase(kind, tuple(map(int, sizes.split("x")))))


def _chosen(arguments: argparse.Namespace) -> list[CaseResult]:
    if unknown := [name for name in arguments.families if name not in FAMILIES]:
        raise ValueError(f"there is no family {unknown[0]!r}. There are: {', '.join(FAMILIES)}.")
    families = [FAMILIES[name] for name in dict.fromkeys(arguments.families or FAMILIES)]
    if arguments.case:
        return [_named_case(text, families) for text in arguments.case]
    return [CaseResult(f, case) for f in families for case in f.cases(arguments.seed, arguments.cases)]


def sweep(cases: Sequence[CaseResult], arguments: argparse.Namespace, log: TextIO, **labels: Any) -> bool:
    """Whether all of our own runs were right. A line is written as soon as it is known."""
    options, start = {"constant_weights": arguments.constant_weights}, time.perf_counter()
    wanted, done = Counter(case.family.name for case in cases), defaultdict(list)
    for result in measure(cases, options, arguments.jobs):
        if not done:
            print(f"Compiled and checked after {time.perf_counter() - start:.0f} s.\n", flush=True)
        print(json.dumps(record(result) | options | labels), file=log, flush=True)
        name = result.family.name
        done[name].append(result)
        if len(done[name]) == wanted[name]:
            print(summary(done[name], arguments.show), flush=True)
    print(f"Done after {time.perf_counter() - start:.0f} s.")
    return not any(OURS in result.failures for results in done.values() for result in results)


def main(argv: Sequence[str] | None = None) -> int:
    parser = _parser()
    arguments = parser.parse_intermixed_args(argv)
    try:
        cases = _chosen(arguments)
    except ValueError as error:
        parser.error(str(error))
    if arguments.list:
        for each in cases:
            print(each.family.name, each.case, each.case.origin)
        return 0
    try:
        gpu = resolve_device("cuda").name
        with open(arguments.jsonl or os.devnull, "w", encoding="utf-8") as log:
            print(f"{len(cases)} cases of seed {arguments.seed}, on an {gpu}.", flush=True)
            return int(not sweep(cases, arguments, log, seed=arguments.seed, gpu=gpu))
    except (PtxgenError, OSError) as error:
        parser.exit(1, f"{error}\n")


if __name__ == "__main__":
    sys.exit(main())
