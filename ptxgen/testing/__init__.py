"""Assertions for the tests of any kernel. They raise `AssertionError`, and need no test framework."""

from __future__ import annotations

import os
from collections.abc import Collection
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ptxgen.checking import ptx_diff
from ptxgen.utils.files import read_text, write_file

if TYPE_CHECKING:
    from ptxgen.checking import Report
    from ptxgen.device import Device
    from ptxgen.kernel import Kernel

__all__ = ["assert_correct", "assert_snapshot"]

_UPDATE = "PTXGEN_UPDATE_SNAPSHOTS"
_MAX_SNAPSHOT_BYTES = 64 << 20
_MAX_DIFF_LINES = 200


def assert_correct(
    kernel: Kernel,
    device: str | Device = "auto",
    seed: int = 0,
    *,
    checks: Collection[str] | None = None,
    **given: Any,
) -> Report:
    """The kernel gives its reference's numbers on `sample_inputs(seed, **given)`, and under each of `checks`.

    By default those are all of `fewer_rows`, `no_rows`, `shifted`, `shifted_singly` and `sm_counts`. With
    `checks=()` the kernel runs only on the inputs as they are. That run's report is returned.
    """
    __tracebackhide__ = True
    from ptxgen.testing.trials import Trials, WrongResult

    try:
        return Trials(kernel, device, seed, given).run(checks)
    except WrongResult as wrong:
        raise AssertionError(f"{kernel!r}\n{wrong}") from wrong.__cause__


def assert_snapshot(kernel: Kernel, path: str | Path, *, update: bool | None = None) -> None:
    """The file at `path` holds the kernel's text, whatever line ends, trailing spaces and blank lines it has.

    With `update`, or by default with PTXGEN_UPDATE_SNAPSHOTS=1 in the environment, a file that is missing or
    out of date is written instead.
    """
    __tracebackhide__ = True  # pytest then points at the user's line
    stored = read_text(path, _MAX_SNAPSHOT_BYTES) if os.path.exists(path) else None
    if stored is not None and _lines(stored) == _lines(kernel.ptx):
        return
    if update is None:
        update = os.environ.get(_UPDATE, "").strip().lower() in ("1", "true", "yes", "on")
    if update:
        write_file(path, kernel.ptx)
        return
    cure = f"run the test again with {_UPDATE}=1 in the environment, and commit the file."
    if stored is None:
        raise AssertionError(
            f"there is no snapshot of {kernel.name} at {os.path.abspath(path)}. To make it, {cure}"
        )
    lines = ptx_diff.diff(stored, kernel.ptx, str(path)).split("\n")
    if len(lines) > _MAX_DIFF_LINES:
        lines[_MAX_DIFF_LINES:] = [f"... and {len(lines) - _MAX_DIFF_LINES} more lines"]
    raise AssertionError(
        "\n".join([f"{kernel.name} differs from its snapshot.", *lines, f"If that is meant, {cure}"])
    )


def _lines(text: str) -> list[str]:
    """The lines of a text, without the white space that editors and commit hooks add and strip."""
    return [line.rstrip() for line in text.splitlines() if line.strip()]
