"""Which cases emit other instructions than at some commit, and how. `make golden-diff` runs this."""

import argparse
import gzip
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from ptxgen.checking.ptx_diff import diff
from ptxgen.utils.files import write_file
from tests import emit_cases
from tests.snapshots import REFUSED, add_selection, digest_of, pinned_text, selected

ROOT = Path(__file__).parents[1]


def git(repository, *arguments):
    done = subprocess.run(["git", "-C", repository, *arguments], capture_output=True)
    if done.returncode:
        raise SystemExit(
            f"`git {' '.join(arguments)}` failed: {done.stderr.decode(errors='replace').strip()}"
        )
    return done.stdout


def run_at(repository, commit, script, *arguments, stdin=b""):
    """What a script prints when `import ptxgen` finds that commit's package."""
    with tempfile.TemporaryDirectory() as tree:
        subprocess.run(["tar", "-x", "-C", tree], input=git(repository, "archive", commit), check=True)
        # An installed ptxgen must not stand in for a commit that has none.
        if not Path(tree, "ptxgen", "__init__.py").exists():
            raise SystemExit(f"{commit} has no package ptxgen.")
        command = [sys.executable, "-P", script, *arguments]
        done = subprocess.run(
            command, input=stdin, stdout=subprocess.PIPE, env=os.environ | {"PYTHONPATH": tree}
        )
    if done.returncode:
        raise SystemExit(f"{Path(script).name} failed at {commit}.")
    return done.stdout


def emitted_at(revision, cases, repository=ROOT):
    """A commit never changes, so what it emits is kept in build/ for the next time."""
    commit = (
        git(repository, "rev-parse", "--verify", "--end-of-options", f"{revision}^{{commit}}")
        .decode()
        .strip()
    )
    cache = repository / "build" / "golden" / f"{commit}.json.gz"
    known = json.loads(gzip.decompress(cache.read_bytes())) if cache.exists() else {}
    if missing := [case for case in cases if case not in known]:
        known |= json.loads(
            run_at(repository, commit, emit_cases.__file__, stdin=json.dumps(missing).encode())
        )
        write_file(cache, gzip.compress(json.dumps(known).encode(), compresslevel=1))
    return {case: known[case] for case in cases}


def differs(old, new):
    return pinned_text(old) != pinned_text(new) and digest_of(old) != digest_of(new)


def report(revision, old, new, max_diffs):
    """The diffs, and then the list of cases, where the eye lands."""
    changed = [case for case in new if differs(old[case], new[case])]
    built = [case for case in changed if REFUSED not in old[case] and REFUSED not in new[case]]
    for case in built[:max_diffs]:
        yield diff(pinned_text(old[case]), pinned_text(new[case]), f"{case} at {revision}") + "\n"
    for case in changed:
        if REFUSED in new[case]:
            yield f"refused  {case}: {new[case][REFUSED]}"
        else:
            yield f"{'new' if REFUSED in old[case] else 'changed':8} {case}"
    yield f"{len(changed)} of {len(new)} cases differ from {revision}."
    if len(built) > max_diffs:
        yield f"{max_diffs} diffs are shown. For others, add words from a case's name, or --diffs N."


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.golden_diff", description=__doc__)
    parser.add_argument("revision", help="a commit, branch or tag")
    add_selection(parser)
    parser.add_argument("--diffs", type=int, default=5, metavar="N", help="how many diffs to show (5)")
    arguments = parser.parse_intermixed_args()
    cases = selected(arguments)
    old, new = emitted_at(arguments.revision, cases), emit_cases.for_each(emit_cases.emit, cases)
    for line in report(arguments.revision, old, new, max(arguments.diffs, 0)):
        print(line)


if __name__ == "__main__":
    main()
