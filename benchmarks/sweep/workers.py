"""Running cases in worker processes.

Every side compiles at its first use, so all workers first check their cases at once. Then one at a time
times them, each in the worker that has its kernels loaded. A peer that aborts, hangs or faults the GPU ends
only its worker, and the case goes on in a new one without that peer.
"""

import multiprocessing
import pkgutil
import queue
import statistics
import sys
import threading
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from benchmarks.sweep.cases import OURS, SweepCase, SweepFamily

PATIENCE_SECONDS = 120
"""How long one entrant may take over one step, compiling included."""
_SHARED_GIGABYTES = 44
"""What the large cases that are checked at one time may take together."""


@dataclass
class CaseResult:
    family: SweepFamily
    case: SweepCase
    microseconds: dict[str, float] = field(default_factory=dict)
    failures: dict[str, str] = field(default_factory=dict)
    """Why an entrant has no time."""

    @property
    def standing(self) -> list[str]:
        """The entrants that have not failed. Without ours, there is nothing to compare."""
        return [name for name in self.family.entrants if not self.failures.keys() & {name, OURS}]

    @property
    def peer(self) -> str | None:
        """The fastest."""
        return min(
            (name for name in self.microseconds if name != OURS), key=self.microseconds.get, default=None
        )

    @property
    def ratio(self) -> float | None:
        """Our speed over the fastest peer's."""
        return self.peer and self.microseconds[self.peer] / self.microseconds[OURS]


def _run(result: CaseResult, options: Mapping[str, Any], order: Sequence[str], pipe: Connection) -> None:
    """Check the standing entrants, and time them in this order."""

    @contextmanager
    def step(name: str) -> Iterator[None]:
        pipe.send((name, result))  # if this process dies, the parent knows whose fault it was
        try:
            yield
        except Exception as error:
            frame = traceback.extract_tb(error.__traceback__)[-1]
            text = " ".join(str(error).split())[:300]
            result.failures[name] = (
                f"{type(error).__name__} at {Path(frame.filename).name}:{frame.lineno}: {text}"
            )
            pipe.send((name, result))
        _on_gpu(lambda cuda: cuda.synchronize())  # after a fault this raises, and ends the worker

    timers, times = {}, {}
    with step(OURS):
        inputs = pkgutil.resolve_name(result.family.prepare)(result.case, options)
    for name in result.family.entrants:
        if name in result.standing:
            with step(name):
                entrant = pkgutil.resolve_name(result.family.entrants[name])(inputs)
                entrant.check()
                if order:
                    timers[name] = entrant.timer()
    for name in order:
        if name in result.standing:
            with step(name):
                times.setdefault(name, []).append(timers[name]())
    result.microseconds = {name: statistics.fmean(times[name]) for name in result.standing if name in times}


def _on_gpu(action: Callable[[Any], None]) -> None:
    if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
        action(torch.cuda)


def _serve(pipe: Connection, options: Mapping[str, Any]) -> None:
    while True:
        result, order = pipe.recv()
        _run(result, options, order, pipe)
        _on_gpu(lambda cuda: cuda.empty_cache())  # the other workers need the memory
        pipe.send((None, result))


class SweepWorker:
    def __init__(self, options: Mapping[str, Any], patience: float = PATIENCE_SECONDS) -> None:
        self._options, self._patience, self._process = options, patience, None

    def run(self, result: CaseResult, order: Sequence[str] = ()) -> CaseResult:
        while result.standing:
            if self._process is None:
                self._start()
            name = OURS
            try:
                self._pipe.send((result, order))
                while self._pipe.poll(self._patience):
                    name, result = self._pipe.recv()
                    if name is None:
                        return result
                reason = f"it gave no answer in {self._patience:g} s."
            except (EOFError, ConnectionError):
                self._process.join(self._patience)
                reason = f"it ended its process with status {self._process.exitcode}."
            self.stop()
            result.failures.setdefault(name, reason)
            result.microseconds = {}
        return result

    def _start(self) -> None:
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs, self._options), daemon=True)
        self._process.start()
        theirs.close()

    def stop(self) -> None:
        if process := self._process:
            self._process = None
            process.kill()
            process.join()


def turns(names: Sequence[str], index: int) -> list[str]:
    """Long products heat the card, so the order goes there and back, and its start changes with each case."""
    there = list(reversed(names) if index % 2 else names)
    return there + there[::-1]


def measure(cases: Sequence[CaseResult], options: Mapping[str, Any], jobs: int) -> Iterator[CaseResult]:
    """The cases with their times, in order. The first comes once all have been checked."""
    workers, idle = [SweepWorker(options) for _ in range(jobs)], queue.SimpleQueue()
    for worker in workers:
        idle.put(worker)

    gigabytes, in_turn = threading.Semaphore(_SHARED_GIGABYTES), threading.Lock()

    def warm_up(case: CaseResult) -> tuple[SweepWorker, CaseResult]:
        footprint = case.family.footprint(case.case) if case.family.footprint else 0
        shares = min(int(footprint // 1e9), _SHARED_GIGABYTES)
        with in_turn if shares else nullcontext():
            for _ in range(shares):
                gigabytes.acquire()
        worker = idle.get()
        try:
            return worker, worker.run(case)
        finally:
            idle.put(worker)
            if shares:
                gigabytes.release(shares)

    try:
        with ThreadPoolExecutor(jobs) as threads:
            checked = list(threads.map(warm_up, cases))
        for index, (worker, result) in enumerate(checked):
            yield worker.run(result, turns(result.standing, index))
    finally:
        for worker in workers:
            worker.stop()
