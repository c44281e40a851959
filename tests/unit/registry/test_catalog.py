"""What holds for every variant before it runs."""

import json
import re

import numpy as np
import pytest

import ptxgen
from ptxgen import KernelType
from tests.cases import CASES, built, every_case, every_target, kernel_for

every_variant = pytest.mark.parametrize("variant", ptxgen.variants(), ids=lambda variant: variant.name)


def test_kernel_type_is_the_catalog():
    assert {kind.name: kind.value for kind in KernelType} == {
        v.slug.upper(): v.name for v in ptxgen.variants()
    }


@every_variant
def test_a_variant_is_found_in_any_spelling(variant):
    for spelling in (KernelType[variant.slug.upper()], variant.name.lower(), variant.slug.replace("_", "-")):
        assert ptxgen.find_variant(spelling) is variant


@every_variant
def test_a_variant_builds_bare_and_reads_its_own_parameters_back(variant):
    kernel = ptxgen.build(variant)
    spelt = {name: str(value) for name, value in kernel.parameters.items() if value is not None}
    assert variant.read_options(spelt) == variant.read_options({})
    assert variant.maths and variant.schedule and all(option.help for option in variant.options.values())


def test_every_variant_has_a_case():
    assert {case.variant.name for case in CASES.values()} == {kind.value for kind in KernelType}


@every_case
def test_a_case_is_small_and_has_a_target(case):
    kernel = kernel_for(case, "sm_80") or kernel_for(case, "sm_90a")
    nbytes = sum(np.asarray(value).nbytes for value in kernel.sample_inputs().values())
    assert nbytes < 4 << 20, "give this variant a smaller row in specs/variants.yaml"


@every_case
@every_target()
def test_the_text_is_plain_and_the_manifest_is_json(case, target):
    kernel = built(case, target)
    assert kernel.ptx.isascii() and not re.search(r"[\x00-\x09\x0b-\x1f]|\.py\b| at 0x", kernel.ptx)
    assert json.loads(json.dumps(kernel.manifest, allow_nan=False)) == kernel.manifest


@pytest.mark.parametrize("name", ["variants", "llama3-8b", "bench"])
def test_the_shipped_specs_can_be_read(name):
    assert ptxgen.read_spec(name)


def test_arguments_without_names_are_refused():
    kernel = ptxgen.build("RmsNorm")
    for call in (kernel, kernel.bind, kernel.reference):
        with pytest.raises(ptxgen.UsageError, match="by name: x=, gamma="):
            call(*kernel.sample_inputs().values())


def test_a_variant_that_takes_an_undeclared_parameter_is_refused():
    variant = ptxgen.Variant("Mine", ptxgen.find_variant("RmsNorm").family, ["width"], "", "")
    with pytest.raises(ptxgen.UsageError, match=r"takes `width`, but .* has no such option"):
        ptxgen.build(variant)
