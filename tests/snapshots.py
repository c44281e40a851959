"""The PTX that tests/golden/ should hold. `make golden` runs this to refresh it."""

import dataclasses
import re
from pathlib import Path

import ptxgen
from ptxgen.cli.cases import small_cases
from ptxgen.files import write_file

FOLDER = Path(__file__).parent / "golden"


def file_names(cases):
    """A variant's first case goes by its plain name, so that other sizes show as a diff of the same file."""
    names, seen = {}, set()
    for case in cases:
        automatic = case.id.startswith(f"{case.variant.slug}-") and case.variant.slug not in seen
        names.setdefault(case.id, case.variant.slug if automatic else case.id)
        seen.add(names[case.id])
    return names


def snapshots(case, name):
    """The text for sm_80, and for sm_90a where it differs in more than what every kernel's does."""
    files, bodies = {}, set()
    for target in ("sm_80", "sm_90a"):
        try:
            ptx = dataclasses.replace(case, target=target).build().ptx
        except ptxgen.UnsupportedError:
            continue
        body = re.sub(r"(?m)^\s*(\.version|\.target|griddepcontrol\.).*\n|^\n", "", ptx)
        if body not in bodies:
            files[f"{name}.{target}.ptx"] = ptx
        bodies.add(body)
    return files


def everything():
    cases = {case.id: case for case in small_cases()}
    names = file_names(cases.values())
    return {file: ptx for id, case in cases.items() for file, ptx in snapshots(case, names[id]).items()}


def refresh():
    files = everything()
    for path in FOLDER.glob("*.ptx"):
        if path.name not in files:
            path.unlink()
    for name, ptx in files.items():
        write_file(FOLDER / name, ptx)
    print(
        f"{len(files)} snapshots, {sum(map(len, files.values())) // 1000} kB. Read `git diff tests/golden`."
    )


if __name__ == "__main__":
    refresh()
