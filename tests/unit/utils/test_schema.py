"""Our reader of the manifest's schema, beside the `jsonschema` package."""

import jsonschema
import pytest

from ptxgen import UsageError, expr
from ptxgen.dtypes import ELEMENT_TYPES
from ptxgen.utils.schema import Fields, as_read, definitions, rule_of

VALUES = [True, -1, 0, 1, 3, 32, 300, 40000, 2**70, 1.5, 8.0, "", "x", "_x", "in", "u32", "sm_90a", "7.8"]
VALUES += [[], [1], ["x"], ["x y"], [1, 1, 1], [0, 1, 1], [1, 1, True], [1, 300], [1] * 6]
READ = (
    "kernel",
    "argument",
    "buffer",
    "size",
    "scalar",
    "workspace",
    "tensor_map",
    "launch",
    "exported",
    "file",
)
# These have readers of their own: versions and kinds are dispatched on, and the rest are objects.
NOT_PLAIN = {"version", "kind", "arguments", "launches", "bytes", "shape", "strides", "dims", "grid", "cubin"}
FIELDS = [(name, key) for name in READ for key in definitions()[name]["properties"] if key not in NOT_PLAIN]


def accepts(definition, key, value):
    try:
        Fields({key: value}, definition, "here")[key]
    except UsageError as error:
        assert str(error).startswith(f'here needs "{key}" to be ')
        return False
    return True


@pytest.mark.parametrize(("definition", "key"), FIELDS)
def test_a_field_takes_what_a_full_validator_takes(definition, key):
    loose = {name: as_read(rule) for name, rule in definitions().items()}
    validator = jsonschema.Draft202012Validator({"$defs": loose, **rule_of(definition, key)})
    assert [v for v in VALUES if accepts(definition, key, v) != validator.is_valid(v)] == []


def test_only_a_field_with_a_default_or_an_optional_one_may_be_left_out():
    assert Fields({}, "buffer", "here")["may_alias"] == ()
    assert Fields({}, "scalar", "here")["min"] is None
    assert not accepts("buffer", "direction", None)


def test_the_schema_lists_the_types_and_operations_that_the_code_has():
    _, _, device, operation = (form.get("properties") for form in definitions()["expression"]["oneOf"])
    assert definitions()["type"]["enum"] == list(ELEMENT_TYPES)
    assert set(operation["op"]["enum"]) == set(expr.OPERATIONS)
    assert device["device"]["enum"] == [expr.MULTIPROCESSORS.name, expr.RESIDENT_CLUSTERS.name]
