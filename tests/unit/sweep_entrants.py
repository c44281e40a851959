"""Entrants that need no GPU. The sweep's workers import them by name."""

import os
import signal
import time

from benchmarks.sweep.cases import Entrant


def prepare(case, options):
    return case.sizes[0]


def _taking(microseconds):
    return Entrant(lambda: None, lambda: lambda: microseconds)


def ours(size):
    if size == 13:
        raise ValueError("unlucky")
    return _taking(size)


def steady(size):
    return _taking(4)


def proportional(size):
    return _taking(2 * size)


def wrong(size):
    def check():
        raise ValueError("wrong numbers")

    return Entrant(check, _taking(0.001).timer)


def dies_when_timed(size):
    return Entrant(lambda: None, lambda: lambda: os.kill(os.getpid(), signal.SIGKILL))


def hangs(size):
    time.sleep(600)
