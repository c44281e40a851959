"""Tuning files as other tools leave them."""

import json
import warnings

import pytest

import ptxgen
from ptxgen import Tuning, UsageError
from ptxgen.registry.tuning import winners as tuning

CONFIG = "mma,tile=32x32x32,stages=5,part=16x16"
COMMON = {"version": 1, "gpu": "A GPU", "target": "sm_80", "kernel": "Gemm", "config": CONFIG}
RECORDS = [COMMON | {"parameters": {"n": n, "k": 64}, "microseconds": 2} for n in (1, 2, 3)]
PRETTY = {"sort_keys": True, "indent": 2}


def stream(records, **style):
    return "".join(json.dumps(record, **style) + "\n" for record in records)


def stored(found):
    gemm = ptxgen.find_variant("Gemm")
    return [n for n in range(1, 5) if found.config(gemm, {"k": 64, "n": n}, "sm_80") == CONFIG]


SAVED = {
    "jq -S": stream(RECORDS, **PRETTY),
    "jq -cS": stream(RECORDS, sort_keys=True, separators=(",", ":")),
    "jq --tab": stream(RECORDS, indent="\t"),
    "jq -sS": stream([RECORDS], **PRETTY),
    "jq -sc": stream([RECORDS]),
    "jq -j": stream(RECORDS).replace("\n", ""),
}


@pytest.mark.parametrize("text", SAVED.values(), ids=SAVED)
def test_a_reformatted_file_is_read_and_takes_more(text, tmp_path):
    (path := tmp_path / "tuning.jsonl").write_text(text, "utf-8-sig", newline="\r\n")
    tuning.Winner("A GPU", "sm_80", "Gemm", {"n": 4, "k": 64}, CONFIG, 1.5).append_to(path)
    with warnings.catch_warnings(action="error"):
        assert stored(Tuning.read(path)) == [1, 2, 3, 4]


@pytest.mark.parametrize("style", [{}, PRETTY], ids=["lines", "indented"])
@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ('"target"', "target", "damaged"),
        ('"gpu"', '"gpv"', "damaged"),
        ('"Gemm"', '"Gone"', "Gone"),
        ("64", "-64", "k: expected"),
        ("tile=", "tale=", "tale"),
        ("sm_80", "sm_8", "sm_8"),
        ('"version": 1', '"version": 2', "version 2"),
    ],
)
def test_a_damaged_record_gives_a_warning_with_its_line(old, new, cause, style, tmp_path):
    first, second, third = (stream([record], **style) for record in RECORDS)
    (path := tmp_path / "tuning.jsonl").write_text(first + second.replace(old, new) + third)
    with pytest.warns(UserWarning, match=f"jsonl:{len(first.splitlines()) + 1}: .*{cause}"):
        assert stored(Tuning.read(path)) == [1, 3]


def test_an_indented_record_that_was_cut_short_spoils_no_other(tmp_path):
    first, second, third = (stream([record], **PRETTY) for record in RECORDS)
    for length in range(1, len(second) - 1, 7):
        (path := tmp_path / "tuning.jsonl").write_text(f"{first}{second[:length]}\n{third}")
        with pytest.warns(UserWarning, match="cut short"):
            assert stored(Tuning.read(path)) == [1, 3]


def test_other_json_with_a_version_is_left_alone(tmp_path):
    (path := tmp_path / "manifest.json").write_text(stream([{"version": 1, "kernels": []}], indent=1))
    with pytest.raises(UsageError, match="not a tuning file"):
        Tuning.prepare(path)


def test_ops_warn_of_a_file_that_they_cannot_use(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    read_afresh = tuning.usual_tuning.__wrapped__
    with warnings.catch_warnings(action="error"):
        read_afresh()
    Tuning.own_file().parent.mkdir()
    Tuning.own_file().write_text("my notes")
    with pytest.warns(UserWarning, match="not a tuning file"):
        read_afresh()
