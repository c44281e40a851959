"""What tests/golden/ should hold. `make golden` runs this to refresh it: see docs/design/testing.md."""

import argparse
import functools
import json
import shlex
import zlib
from pathlib import Path

import ptxgen
from ptxgen.checking.ptx_text import digest, without_comments
from ptxgen.options import spell
from ptxgen.utils.files import write_file
from tests.cases import CASES, USUAL_TARGETS, kernel_for
from tests.emit_cases import emit, for_each

FOLDER = Path(__file__).parent / "golden"
DIGESTS = FOLDER / "digests.txt"
SPECS = Path(ptxgen.__file__).with_name("specs")
REFUSED = "refused"

_QUICK_SHARE = 12
"""Besides every variant's small cases, the default test run takes one in this many of the others."""


def full_texts():
    """The request for each file that holds a whole text."""
    return {FOLDER / f"{row.id}.{row.target}.ptx": row for row in ptxgen.read_spec(FOLDER / "texts.yaml")}


def case_name(target, kernel, options):
    return shlex.join([target, kernel, *(f"{name}={spell(value)}" for name, value in options.items())])


def _names(requests):
    return [case_name(row.target, row.variant.name, row.options) for row in requests]


@functools.cache
def _small():
    """The arguments of `kernel_for`, by the name of the case."""
    return {
        case_name(target, row.variant.name, row.options): (row.id, target)
        for row in CASES.values()
        for target in USUAL_TARGETS
    }


@functools.cache
def all_cases():
    tunings = map(json.loads, (SPECS / "tuning.jsonl").read_text("utf-8").splitlines())
    cases = {
        *_small(),
        *_names(full_texts().values()),
        *_names(ptxgen.read_spec(FOLDER / "sweep.yaml")),
        *_names(ptxgen.read_spec(SPECS / "llama3-8b.yaml")),
        *(case_name(t["target"], t["kernel"], t["parameters"] | {"config": t["config"]}) for t in tunings),
    }
    return sorted(cases, key=in_order)


def in_order(case):
    """By variant and parameters, so that one kernel's targets stand together."""
    return case.split(" ", 1)[::-1]


def variant_of(case):
    return case.split()[1]


def is_quick(case):
    """By a hash of the name, so that a new case moves no other in or out."""
    return case in _small() or zlib.crc32(case.encode()) % _QUICK_SHARE == 0


def pinned_text(emitted):
    """The instructions, and after them what the launcher does: grids, tensor maps and workspaces."""
    if REFUSED in emitted:
        return ""
    manifest = emitted["manifest"]
    made = [argument for argument in manifest["arguments"] if argument["kind"] in ("tensor_map", "workspace")]
    facts = [json.dumps(each, sort_keys=True) for each in (*manifest["launches"], *made)]
    return "\n".join([without_comments(emitted["ptx"]), *facts])


def digest_of(emitted):
    return REFUSED if REFUSED in emitted else digest(pinned_text(emitted))


@functools.lru_cache(maxsize=512)
def emit_once(case):
    """`emit`, for tests that share their cases. A small case shares its kernel with those that run it."""
    kernel = kernel_for(*_small()[case]) if case in _small() else None
    return {"ptx": kernel.ptx, "manifest": kernel.manifest} if kernel else emit(case)


def digest_now(case):
    return digest_of(emit_once(case))


def read_digests():
    lines = DIGESTS.read_text("utf-8").splitlines() if DIGESTS.exists() else []
    return {case: pinned for pinned, case in (line.split(maxsplit=1) for line in lines)}


def add_selection(parser):
    parser.add_argument("words", nargs="*", help="only the cases whose name holds all of these")
    parser.add_argument("--quick", action="store_true", help="only the cases of the default test run")


def selected(arguments):
    words = [word.lower() for word in arguments.words]
    cases = [case for case in all_cases() if all(word in case.lower() for word in words)]
    if not (cases := [case for case in cases if is_quick(case) or not arguments.quick]):
        raise SystemExit(f"No case has {' and '.join(arguments.words)} in its name: see {DIGESTS}.")
    return cases


def refresh(cases):
    """Every full text, and the digests of `cases` and of any case that has none yet."""
    texts, old = full_texts(), read_digests()
    for path in set(FOLDER.glob("*.ptx")) - texts.keys():
        path.unlink()
    for path, request in texts.items():
        request.build().save(path)
    wanted = sorted({*cases, *(case for case in all_cases() if case not in old)})
    new = for_each(digest_now, wanted)
    write_file(DIGESTS, "".join(f"{new.get(case) or old[case]:12} {case}\n" for case in all_cases()))
    changed = sum(old.get(case) != pinned for case, pinned in new.items())
    print(f"{len(texts)} texts; {changed} of {len(new)} digests changed. Read `git diff tests/golden`.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m tests.snapshots", description=refresh.__doc__)
    add_selection(parser)
    refresh(selected(parser.parse_intermixed_args()))
