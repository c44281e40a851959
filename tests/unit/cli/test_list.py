"""Finding a kernel: `list`, and what a wrong name is answered with."""

import json
import re

import pytest

import ptxgen
from ptxgen.checking.ptx_diff import diff
from ptxgen.cli.families import FAMILIES, OTHERS, listings, same_schedule


def words(text):
    return " ".join(text.split())


def test_the_table_names_every_built_in_kernel_once():
    named = " ".join(names for generals in FAMILIES.values() for general in generals for names in general)
    assert sorted(named.split()) == sorted(ptxgen.KernelType), "Update FAMILIES in cli/families.py."
    assert OTHERS not in {listing.family for listing in listings()}


@pytest.mark.parametrize("columns", [40, 80, 300])
def test_every_name_is_listed_within_the_terminal(run, monkeypatch, columns):
    monkeypatch.setenv("COLUMNS", str(columns))
    for line in ("list", "list e"):
        page = run(line).stdout
        assert max(map(len, page.splitlines())) <= min(columns, 120)
        assert set(ptxgen.KernelType) <= set(re.findall(r"\w+", page))


def test_general_kernels_lead_and_the_others_are_folded_under_them(run, monkeypatch):
    monkeypatch.setenv("COLUMNS", "100")
    page = run("list").stdout
    rows = re.findall(r"(?m)^  (\w+)", page)
    assert page.startswith("GEMV") and rows[0] == "QuantizedGemv" and len(rows) < len(ptxgen.KernelType) / 2
    folded = words(page[: page.index(rows[1])])
    assert "Q4KGemv = CoalescedQ4KGemv" in folded and "slow baselines: Gemv" in folded


def test_json_gives_every_variant(run):
    rows = {row["name"]: row for row in json.loads(run("list --json").stdout)}
    assert list(rows) == [variant.name for variant in ptxgen.variants()]
    assert (rows["Gemv"]["role"], rows["Gemv"]["general"]) == ("baseline", "QuantizedGemv")
    assert rows["CoalescedQ4KGemv"]["alias_of"] == "Q4KGemv" and rows["Q6KGemv"]["alias_of"] is None


def test_an_alias_emits_the_same_instructions():
    def text(name):
        kernel = ptxgen.build(name)
        return re.sub(r"//.*", "", kernel.ptx).replace(kernel.variant.slug, "entry")

    aliases = [listing for listing in listings() if listing.alias_of]
    assert aliases
    for listing in aliases:
        assert diff(text(listing.alias_of), text(listing.variant.name)) == ""


@pytest.mark.parametrize("query", ["q6k gemv", "GEMV Q6_K", "gemv-q6k"])
def test_search_words_match_in_any_case_and_order(run, query):
    names = [row["name"] for row in json.loads(run(f"list {query} --json").stdout)]
    assert "Q6KGemv" in names and "Q4KGemv" not in names and "Q6KDequant" not in names
    assert "Q6KGemv preset of QuantizedGemv" in words(run(f"list {query}").stdout)


@pytest.mark.parametrize(
    ("word", "name"), [("normalization", "Softmax"), ("quantised", "QuantizedGemm"), ("matmul", "Gemm")]
)
def test_a_search_matches_families_and_either_spelling(run, word, name):
    assert name in [row["name"] for row in json.loads(run(f"list {word} --json").stdout)]


def test_a_search_without_a_match_suggests_a_name(run):
    assert "Did you mean Softmax" in run("list softmxa", code=2).stderr
    assert json.loads(run("list softmxa --json").stdout) == []


def test_list_and_show_say_who_shares_a_schedule(run):
    first = next(variant for variant in ptxgen.variants() if same_schedule(variant))
    assert f"[the schedule of {first.name}]" in words(run("list e").stdout)
    assert f"Shared with {same_schedule(first)[0]}" in words(run(f"show {first.name}").stdout)


@pytest.mark.parametrize("line", ["show gemv", "emit gemv --help", "list gemv"])
def test_the_naive_kernel_points_to_the_fast_one(run, line):
    assert "or speed, use QuantizedGemv" in words(run(line).stdout)


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("gemv-q4k", "Q4KGemv"),
        ("GemvQ4_K", "Q4KGemv"),
        ("gemvq6k", "Q6KGemv"),
        ("attention_flash", "FlashAttention"),
        ("norm-rsm", "RmsNorm"),
    ],
)
def test_words_in_another_order_suggest_the_kernel(run, typed, meant):
    assert f"Did you mean {meant}?" in run(f"emit {typed}", code=2).stderr
