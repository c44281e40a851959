"""A C program that was written against the release still compiles, links and launches."""

import re

import pytest

import ptxgen
from tests.release.launches import breaks, demands, read_launches, signature
from tests.snapshots import REFUSED, emit_once, is_quick, variant_of

RECORDED = read_launches()
GEMM = {"m": 70, "epilogue": "linear", "config": "wgmma,tile=64x32x64,stream_k"}


def breaks_of(case):
    emitted = emit_once(case)
    if REFUSED in emitted:
        return [f"it is refused: {emitted[REFUSED]}"]
    return breaks(RECORDED[case], emitted["manifest"])


@pytest.mark.parametrize("variant", sorted(set(map(variant_of, RECORDED))))
@pytest.mark.parametrize("quick", [True, pytest.param(False, marks=pytest.mark.slow)], ids=["quick", "rest"])
def test_entry_names_and_launch_arguments_stay(quick, variant):
    cases = [case for case in RECORDED if variant_of(case) == variant and is_quick(case) == quick]
    broken = [f"{case}: {each}" for case in cases for each in breaks_of(case)]
    assert not broken, "\n".join(broken)


def test_the_record_has_every_released_variant_and_the_cost_models_picks():
    assert len(set(map(variant_of, RECORDED))) == 110
    for variant in ("Gemm", "QuantizedGemm", "ExpertGemm", "MixedGemm"):
        auto = [case for case in RECORDED if variant_of(case) == variant and "config=auto" in case]
        split = {"workspace partials" in RECORDED[case]["arguments"] for case in auto}
        assert len(auto) >= 50 and split == {False, True}, variant


def test_the_signature_is_that_of_the_c_header(tmp_path):
    request = ptxgen.Request(ptxgen.find_variant("Gemm"), GEMM, "sm_90a")
    ptxgen.export([request], tmp_path, header=True)
    declared = re.search(
        r"(?s)ptxgen_gemm_sm_90a_launch\((.*?)CUstream", (tmp_path / "kernels.h").read_text()
    )
    names = [argument.split()[-1] for argument in signature(request.build().manifest)["arguments"]]
    assert re.findall(r"(\w+)_, /\*", declared[1]) == names and {"m", "alpha", "partials"} < set(names)


@pytest.mark.parametrize(
    ("name", "change", "cause"),
    [
        ("m", {"type": "u64"}, "arguments were"),
        ("partials", {"name": "scratch"}, "arguments were"),
        ("partials", {"kind": "tensor_map", "buffer": "a"}, "arguments were"),
        ("partials", {"zeroed": True}, "partials must now be zeroed"),
        ("a", {"alignment": 32}, "a must now be aligned to 32, not 16"),
        ("c", {"may_alias": []}, "c = residual is no longer allowed"),
        ("b", {"read_early": True}, "b is now read early"),
        ("m", {"multiple_of": 2}, "m must now be a multiple of 2"),
        ("m", {"max": 64}, "m is now at most 64, not 70"),
        ("m", {"max": 128}, None),
        ("arrivals", {"zeroed": False, "bytes": 0}, None),
        ("a_map", {"name": "other_map"}, None),
    ],
)
def test_what_counts_as_a_break(name, change, cause):
    manifest = ptxgen.build("Gemm", target="sm_90a", **GEMM).manifest
    recorded = signature(manifest) | demands(manifest)
    next(argument for argument in manifest["arguments"] if argument["name"] == name).update(change)
    assert [cause in each for each in breaks(recorded, manifest)] == [True] * bool(cause)
