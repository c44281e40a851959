"""Installing as users do, and running outside the checkout.

Only the tests of the extras and of the oldest dependencies use the package index.
"""

import json
import os
import shutil
import site
import subprocess
import sys
import sysconfig
import tomllib
import venv
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from tests.unit.manual import PAGES, commands

ROOT = Path(__file__).parents[1]
CLEAN = {name: value for name, value in os.environ.items() if not name.startswith(("PYTHONPATH", "GIT_"))}


def run(*command, cwd):
    done = subprocess.run(command, cwd=cwd, env=CLEAN, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture
def checkout(tmp_path):
    ignored = shutil.ignore_patterns(".*", "__pycache__", "build", "dist", "tests", "venv")
    return shutil.copytree(ROOT, tmp_path / "checkout", symlinks=True, ignore=ignored)


def built(checkout, kind):
    run(sys.executable, "-m", "hatchling", "build", "--target", kind, cwd=checkout)
    return str(next((checkout / "dist").iterdir()))


def git_url(checkout):
    identity = ["-c", "user.name=Test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false"]
    for step in (["init", "-q"], ["add", "."], [*identity, "commit", "-qm", "Everything"]):
        run("git", *step, cwd=checkout)
    return f"git+{checkout.as_uri()}"


def without_links(checkout):
    """As git leaves a checkout on Windows: each link is a file that holds its target."""
    for link in filter(Path.is_symlink, list((checkout / "ptxgen").iterdir())):
        target = str(link.readlink())
        link.unlink()
        link.write_text(target)
    return str(checkout)


SOURCES = [
    pytest.param(lambda checkout: built(checkout, "wheel"), id="wheel"),
    pytest.param(lambda checkout: built(checkout, "sdist"), id="sdist", marks=pytest.mark.slow),
    pytest.param(git_url, id="git", marks=pytest.mark.slow),
    pytest.param(without_links, id="no links", marks=pytest.mark.slow),
]


@pytest.mark.parametrize("source", SOURCES)
def test_an_installed_ptxgen_verifies_a_kernel(source, checkout, tmp_path):
    home = tmp_path / "venv"
    venv.create(home, symlinks=True)
    python, command = home / "bin" / "python", home / "bin" / "ptxgen"
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": home}))
    # The dependencies, pip and hatchling are borrowed from the environment that runs the tests.
    (packages / "borrowed.pth").write_text("\n".join([*site.getsitepackages(), site.getusersitepackages()]))
    offline = ["--no-index", "--no-deps", "--no-build-isolation", "--ignore-installed", "--no-compile"]
    run(python, "-m", "pip", "install", *offline, source(checkout), cwd=tmp_path)
    shutil.rmtree(checkout)

    installed = {path.name.split("-")[0] for path in packages.iterdir()}
    assert installed == {"ptxgen", "borrowed.pth"}
    assert (packages / "ptxgen" / "py.typed").is_file()
    assert run(python, "-c", "import ptxgen.cli; print(ptxgen.cli.__file__)", cwd=home).startswith(
        str(packages)
    )
    for data in ("specs/variants.yaml", "manifest.schema.json", "registry/export/launcher.h"):
        assert (packages / "ptxgen" / data).is_file()
    assert run(command, "verify", "q4k-gemv", cwd=home).startswith("ok ")


WITH_EXTRAS = sorted(
    {tuple(words) for page in PAGES for words in commands(page) if words[:1] == ["pip"] and "[" in words[2]}
)


@pytest.mark.slow
@pytest.mark.parametrize("command", WITH_EXTRAS, ids=" ".join)
def test_the_manuals_extras_can_be_installed(command, checkout, tmp_path):
    """pip resolves each command, and stops short of unpacking what may be ten gigabytes."""
    dry_run = ["--dry-run", "--ignore-installed", "--quiet", "--report", tmp_path / "report.json"]
    run(sys.executable, "-m", *command, *dry_run, cwd=checkout)
    chosen = json.loads((tmp_path / "report.json").read_text("utf-8"))["install"]
    names = {package["metadata"]["name"].lower() for package in chosen}
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]["optional-dependencies"]
    assert {"ptxgen", *(Requirement(each).name for each in extras[command[2].strip(".[]")])} <= names


# Between them, these call into every dependency.
USERS_OF_DEPENDENCIES = [
    "tests/unit/cli/test_commands.py",
    "tests/unit/llm/test_tokenizer.py",
    "tests/unit/export/test_spec.py",
    "tests/unit/runtime/test_driver.py",
    "tests/unit/formats/test_formats.py",
]


@pytest.mark.slow
def test_the_oldest_dependencies_that_are_allowed_work(tmp_path):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    if project["requires-python"] != ">={}.{}".format(*sys.version_info):
        pytest.skip("the oldest dependencies have wheels for the oldest Python alone")
    stated = [*project["dependencies"], *project["optional-dependencies"]["models"]]
    assert all(">=" in requirement for requirement in stated)
    oldest = [requirement.replace(">=", "==") for requirement in stated]

    venv.create(tmp_path / "venv", symlinks=True)
    python = tmp_path / "venv" / "bin" / "python"
    install = [
        sys.executable,
        "-m",
        "pip",
        "--python",
        python,
        "install",
        "--only-binary=:all:",
        "--no-compile",
    ]
    run(*install, *oldest, "pytest", "hypothesis", "jsonschema", "matplotlib", cwd=tmp_path)
    run(python, "-c", "import cuda.bindings.driver", cwd=tmp_path)  # its tests would be skipped without it
    options = [
        "-q",
        "-p",
        "no:cacheprovider",
        "-m",
        "not slow and not gpu",
        f"--basetemp={tmp_path / 'runs'}",
    ]
    run(python, "-m", "pytest", *options, *USERS_OF_DEPENDENCIES, cwd=ROOT)
