"""A program that reads the release's plan.json reads today's, and one schema covers both."""

import json

from ptxgen import llm
from tests.release.launches import FOLDER
from tests.unit.llm.models import random_model
from tests.unit.llm.test_plan_schema import VALIDATOR

RELEASED = json.loads((FOLDER / "plan.json").read_text())


def fields(plan):
    objects = {"plan": plan, "prefill": plan["prefill"], "decode": plan["decode"]}
    objects |= {"tensor": plan["tensors"]["token_embd.weight"], "step": plan["decode"]["steps"][0]}
    objects["buffer"] = plan["buffers"]["tokens"]
    return {(kind, key) for kind, each in objects.items() for key in each}


def test_the_released_plan_follows_the_schema():
    VALIDATOR.validate(RELEASED)


def test_a_plan_of_the_released_version_has_the_released_fields():
    plan = json.loads(llm.Plan(random_model()).to_json())
    assert plan["version"] == RELEASED["version"]
    assert fields(plan) >= fields(RELEASED)


def test_a_model_of_the_release_keeps_its_kernels_steps_and_buffers():
    """A C program calls the header's functions by these ids, on buffers of these types."""
    sizes = {"block_count": 2, "context_length": 256, "embedding_length": 64, "feed_forward_length": 128}
    sizes |= {"attention.head_count": 4, "attention.layer_norm_rms_epsilon": 1e-5}
    metadata = {"general.architecture": "llama"} | {f"llama.{key}": value for key, value in sizes.items()}
    tensors = {n: llm.Tensor(t["format"], tuple(t["shape"]), None) for n, t in RELEASED["tensors"].items()}
    assert json.loads(llm.Plan(llm.Model(metadata, tensors)).to_json()) == RELEASED
