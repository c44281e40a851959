import shlex

import pytest
from click.testing import CliRunner

from ptxgen.cli import main


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Run a command line in an empty folder, and check its exit code."""
    monkeypatch.chdir(tmp_path)

    def run(line, code=0):
        result = CliRunner().invoke(main, shlex.split(line), catch_exceptions=False)
        assert result.exit_code == code, result.output
        return result

    return run
