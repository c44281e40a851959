import json
from importlib.resources import files

import jsonschema
import pytest

from ptxgen import llm
from tests.unit.llm.convert import FOLDER
from tests.unit.llm.models import random_model, with_keys

SCHEMA = json.loads(files("ptxgen").joinpath("plan.schema.json").read_text())
VALIDATOR = jsonschema.Draft202012Validator(SCHEMA)


@pytest.mark.parametrize("keys", [{}, {"rope.scale_linear": 4.0}])
@pytest.mark.parametrize("architecture", ["llama", "qwen2", "qwen3"])
def test_plans_follow_the_schema(architecture, keys):
    model = with_keys(random_model(architecture, formats=("q4_0", "q8_0", "f16")), keys)
    VALIDATOR.validate(json.loads(llm.Plan(model, chunk=64).to_json()))


@pytest.mark.parametrize("name", ["gpt-oss", "qwen35moe", "deepseek-v3"])
def test_tables_views_and_states_follow_the_schema(name):
    plan = llm.Plan(llm.load(FOLDER / f"{name}.gguf"), chunk=64, activations="bf16")
    VALIDATOR.validate(document := json.loads(plan.to_json()))
    assert document["version"] == 3


def test_the_schema_is_one_and_has_the_manifests_types():
    VALIDATOR.check_schema(SCHEMA)
    manifest = json.loads(files("ptxgen").joinpath("manifest.schema.json").read_text())
    assert SCHEMA["$defs"]["buffer"]["properties"]["type"]["enum"] == manifest["$defs"]["type"]["enum"]


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ('"version": 1', '"version": 3'),
        ('"version": 1', '"version": 2'),
        ('"version": 1', '"version": 1, "constants": {"factors": [1.5]}'),
        ('"most_context"', '"max_context"'),
        ('"most_rows": 512', '"most_rows": 0'),
        ('"rows"', '"columns"'),
        ('"s64"', '"int64"'),
        ('"logits": {', '"scores": {'),
        ('"format"', '"type"'),
        ('"kernel"', '"id"'),
        ('"y": "x"', '"y": 1'),
    ],
)
def test_the_schema_refuses_a_wrong_plan(old, new):
    text = llm.Plan(random_model(layers=1)).to_json()
    assert old in text and not VALIDATOR.is_valid(json.loads(text.replace(old, new)))
