"""What only a real process shows: imports, pipes, signals, terminals and a machine without a GPU."""

import contextlib
import os
import pty
import signal
import subprocess
import sys
from pathlib import Path

import pytest

WITHOUT_GPU = os.environ | {"PYTHONPATH": str(Path(__file__).parents[3]), "CUDA_VISIBLE_DEVICES": "-1"}


def start(line, python=(), **streams):
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | streams
    command = [sys.executable, *python, "-m", "ptxgen.cli", *line.split()]
    return subprocess.Popen(command, env=WITHOUT_GPU | {"TERM": "xterm"}, text=True, **streams)


def finish(process):
    output, errors = process.communicate(timeout=120)
    return process.returncode, output, errors


def test_emit_imports_nothing_heavy():
    code, output, errors = finish(start("emit q4k-gemv --k 4096 --n 14336", python=["-v"]))
    imported = {line.split("'")[1] for line in errors.splitlines() if line.startswith("import '")}
    assert code == 0 and ".entry q4k_gemv(" in output and "numpy" in imported
    assert not imported & {"cuda", "rich", "yaml", "torch", "gguf", "ptxgen.sim", "ptxgen.runtime"}
    assert "ml_dtypes" not in imported
    assert "importlib.metadata" not in imported, "the installed plugins were looked for"


def test_a_kernel_without_narrow_floats_is_simulated_without_ml_dtypes():
    code, output, errors = finish(start("verify rms-norm --hidden-size 8 --dtype f16", python=["-v"]))
    assert code == 0 and " on sim" in output
    assert "import 'ptxgen.sim'" in errors and "import 'ml_dtypes'" not in errors


def test_without_a_gpu_auto_says_so_once_and_cuda_refuses():
    code, output, errors = finish(start("verify silu --n 9 --target sm_75,sm_80"))
    assert (code, output.count(" on sim"), errors.count("using the simulator")) == (0, 2, 1)
    code, output, errors = finish(start("verify silu --device cuda"))
    assert (code, output, errors.count("\n")) == (2, "", 1) and errors.startswith("Error: ")


def test_doctor_without_a_gpu():
    code, output, _ = finish(start("doctor"))
    rows = [line.split()[:2] for line in output.splitlines()]
    assert code == 0 and ["ok", "simulator"] in rows and ["missing", "driver"] in rows
    assert {"gguf", "jinja2", "tokenizers"} <= {row[-1] for row in rows}  # all that `generate` needs


@pytest.mark.parametrize("line", ["emit silu", "show silu"])
def test_a_closed_pipe_is_not_an_error_to_print(line):
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer) as pipe:
        assert finish(start(line, stdout=pipe)) == (141, None, "")


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
def test_a_full_disk_gets_one_line():
    with open("/dev/full", "w") as full:
        code, _, errors = finish(start("emit silu", stdout=full))
    assert (code, errors.count("\n")) == (2, 1) and "No space left" in errors


def test_ctrl_c_gets_one_line():
    # A job in the background inherits an ignored SIGINT.
    process = start(
        "verify --all --device sim", preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)
    )
    process.stdout.readline()
    process.send_signal(signal.SIGINT)
    code, _, errors = finish(process)
    assert (code, errors) == (130, "Interrupted.\n")


def test_a_progress_bar_goes_to_the_terminal_and_results_to_the_pipe():
    screen, terminal = pty.openpty()
    process = start("verify silu --n 9 --device sim --target sm_75,sm_80", stderr=terminal)
    os.close(terminal)
    shown = b""
    with contextlib.suppress(OSError):  # how Linux says that the other end has closed
        while chunk := os.read(screen, 4096):
            shown += chunk
    os.close(screen)
    assert [line.split()[0] for line in finish(process)[1].splitlines()] == ["ok", "ok"]
    assert b"Verifying" in shown and b"1/2" in shown
