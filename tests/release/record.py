"""Fill tests/data/release/ from a released commit: `python -m tests.release.record COMMIT`."""

import argparse
from pathlib import Path

from ptxgen.utils.files import write_file
from tests.golden_diff import ROOT, emitted_at, run_at
from tests.release.launches import FOLDER, LAUNCHES, as_text
from tests.release.sample import matmul_cases
from tests.snapshots import REFUSED, all_cases

if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m tests.release.record", description=__doc__)
    parser.add_argument("commit")
    commit = parser.parse_args().commit
    emitted = emitted_at(commit, [*all_cases(), *matmul_cases()])
    write_file(LAUNCHES, as_text({case: e["manifest"] for case, e in emitted.items() if REFUSED not in e}))
    run_at(ROOT, commit, Path(__file__).with_name("write_files.py"), FOLDER)
