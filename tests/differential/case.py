"""A program that the simulator and the GPU must answer alike, and the record of the GPU's answers.

Every module here whose name starts with `cases_` lists its programs in `CASES`, and has a record of the
same name in `records/`: a digest of each answer that must be bit-equal, and the bytes of the others.
"""

import base64
import hashlib
import importlib
import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

import numpy as np

HERE = Path(__file__).parent
SUITES = sorted(path.stem.removeprefix("cases_") for path in HERE.glob("cases_*.py"))


@dataclass(frozen=True)
class Case:
    name: str
    ptx: str
    run: Callable[[str], Mapping[str, np.ndarray]]
    """Launches `ptx` on the device "sim" or "cuda", and returns the answers by name."""
    close: Mapping[str, Callable[[np.ndarray, np.ndarray], np.ndarray]] = field(default_factory=dict)
    """For each answer that need not be bit-equal: which of the simulator's values are near the GPU's."""

    def summarise(self, answers):
        """What the record keeps."""
        return {
            name: base64.b64encode(answer.tobytes()).decode() if name in self.close else _digest(answer)
            for name, answer in answers.items()
        }

    def disagreements(self, simulated, summary):
        """A line for each of the simulator's answers that the GPU's summary contradicts."""
        lines = [f"{name}: on one side only" for name in sorted(simulated.keys() ^ summary.keys())]
        for name in sorted(simulated.keys() & summary.keys()):
            ours = simulated[name]
            if name not in self.close:
                if _digest(ours) != summary[name]:
                    lines.append(f"{name}: the bits differ")
                continue
            theirs = np.frombuffer(base64.b64decode(summary[name]), ours.dtype).reshape(ours.shape)
            far = np.flatnonzero(~self.close[name](ours, theirs))
            if far.size:
                first = far[0]
                lines.append(
                    f"{name}: {far.size} differ; [{first}] is {ours.flat[first]}, not {theirs.flat[first]}"
                )
        return lines


def seeded(label, shape, dtype=np.uint32):
    """Random bits that depend on the label alone. numpy's generators may change between its versions."""
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    return np.frombuffer(hashlib.shake_128(label.encode()).digest(size), dtype).reshape(shape).copy()


def cases(suite):
    return importlib.import_module(f"tests.differential.cases_{suite}").CASES


def record_path(suite):
    return HERE / "records" / f"{suite}.json"


@cache
def recorded(suite):
    path = record_path(suite)
    return json.loads(path.read_text()) if path.exists() else {}


def _digest(answer):
    return hashlib.sha256(answer.tobytes()).hexdigest()[:12]
