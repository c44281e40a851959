"""The emitted text changes only on purpose, and depends on nothing but the request."""

import hashlib
import json
import os
import subprocess
import sys

import pytest

from ptxgen.registry.export import Change
from tests.cases import CASES, every_case
from tests.snapshots import FOLDER, file_names, snapshots

NAMES = file_names(CASES.values())
CURE = "If that is meant, run `make golden` and commit the result."


@every_case
def test_the_text_is_that_of_the_snapshot(case):
    emitted = snapshots(CASES[case], NAMES[case])
    kept = {path.name: path.read_text() for path in FOLDER.glob(f"{NAMES[case]}.sm_*.ptx")}
    assert sorted(kept) == sorted(emitted), CURE
    for name, ptx in emitted.items():
        if ptx != kept[name]:
            pytest.fail(f"{Change(FOLDER / name, kept[name], ptx).diff(60)}\n\n{CURE}", pytrace=False)


def test_no_snapshot_is_left_over():
    assert {path.name.rsplit(".", 2)[0] for path in FOLDER.glob("*.ptx")} <= set(NAMES.values()), CURE


@pytest.mark.parametrize("seed", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_another_process_emits_the_same_bytes(seed, tmp_path):
    """With another hash seed, in another folder, and in the opposite order, so that no state carries over."""
    script = """
import hashlib, json
from ptxgen.cli.cases import small_cases
from tests.snapshots import file_names, snapshots
cases = {case.id: case for case in small_cases()}
names = file_names(cases.values())
files = {f: t for id in reversed(cases) for f, t in snapshots(cases[id], names[id]).items()}
print(json.dumps({name: hashlib.sha256(text.encode()).hexdigest() for name, text in files.items()}))
"""
    environment = os.environ | {"PYTHONHASHSEED": str(seed), "PYTHONPATH": str(FOLDER.parents[1])}
    output = subprocess.check_output([sys.executable, "-c", script], env=environment, cwd=tmp_path)
    kept = {path.name: hashlib.sha256(path.read_bytes()).hexdigest() for path in FOLDER.glob("*.ptx")}
    assert json.loads(output) == kept
