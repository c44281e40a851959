"""Binding a plan to its kernels. tests/c/ compiles and runs the header that comes of it."""

import copy
import functools
import json
from dataclasses import replace
from types import SimpleNamespace

import pytest

import ptxgen
from benchmarks.gguf_writer import write_gguf
from ptxgen import llm
from ptxgen.expr import evaluate
from ptxgen.registry.export.bound_plan import BoundPlan
from tests.unit.llm.models import random_model

HOST = {"tokens": ["s32", "rows"], "positions": ["s32", "rows"], "offsets": ["s32", 2], "length": ["s64", 1]}
HOST |= {"temperature": ["f32", 1], "top_k": ["s32", 1], "top_p": ["f32", 1], "seed": ["s64", 1]}
HOST |= {"logits": ["f32", 1, 260]}
NORM = ptxgen.Request(ptxgen.find_variant("RmsNorm"), {"hidden_size": 64}, id="norm")
WRITE = ptxgen.Request(
    ptxgen.find_variant("CacheWrite"),
    {"tokens": 8, "head_dim": 64, "n_kv_heads": 1, "dtype": "f32", "cache_dtype": "f16"},
    id="write",
)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    made = random_model(layers=1)
    return llm.load(write_gguf(tmp_path_factory.mktemp("model") / "model.gguf", made.metadata, made.tensors))


def plan_of(model, steps, buffers, **fields):
    """A plan that no architecture has."""
    steps = [{"kernel": kernel, "arguments": arguments} for kernel, arguments in steps]
    document = {
        "version": 1,
        "most_context": 256,
        "buffers": {
            name: {"type": kind, "shape": shape} for name, (kind, *shape) in (HOST | buffers).items()
        },
        "prefill": {"most_rows": 8, "steps": steps},
        "decode": {"most_rows": 1, "steps": steps},
    }
    return SimpleNamespace(model=model, to_json=functools.partial(json.dumps, document | fields))


def norm_plan(model, x=("f32", "rows", 64), gamma="output_norm.weight", **fields):
    buffers = {"x": x, "other": ["f32", 64]}
    return plan_of(model, [("norm", {"x": "x", "gamma": gamma, "y": "x"})], buffers, **fields)


def bind(plan, *requests):
    return BoundPlan(plan, {"sm_80": {each.id: each.build().program.declared for each in (NORM, *requests)}})


def test_axes_merge_into_the_one_that_a_kernel_leaves_open(model):
    """The rows of a token's three experts, say."""
    bound = bind(norm_plan(model, x=("f32", "rows", 3, 64)))
    ((prefill,), (decode,)) = bound.prefill["sm_80"], bound.decode["sm_80"]
    assert (evaluate(prefill.scalars["rows"], {"rows": 5}), decode.scalars["rows"]) == (15, 3)
    assert list(bound.weights) == ["output_norm.weight"]


@pytest.mark.parametrize(("capacity", "max_context"), [("context", 2**25 - 1), (128, 2**30)])
def test_the_context_ends_where_a_stride_would_overflow(model, capacity, max_context):
    """A cache of a fixed size, such as a window's, sets no limit."""
    arguments = {"k": "new", "v": "new", "slots": "positions", "k_cache": "cache", "v_cache": "cache"}
    steps = [("norm", {"x": "new", "gamma": "output_norm.weight", "y": "new"}), ("write", arguments)]
    buffers = {"new": ["f32", "rows", 1, 64], "cache": ["f16", 1, 1, capacity, 64]}
    assert bind(plan_of(model, steps, buffers, most_context=2**30), WRITE).max_context == max_context


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"version": 4}, "cannot run a plan of version 4"),
        ({"x": ("f16", "rows", 64)}, "norm takes x as f32, but the plan has f16"),
        ({"x": ("f32", "rows", 32)}, r"norm takes x with shape \(rows, 64\), but the plan has \(rows, 32\)"),
        ({"x": ("f32", "rows", 3, 7)}, "norm takes x with shape"),
        ({"gamma": "other"}, "reads 'other', which a C header does not fill"),
    ],
)
def test_a_plan_that_c_would_run_wrongly_is_refused(model, changes, message):
    with pytest.raises(ptxgen.UsageError, match=message):
        bind(norm_plan(model, **changes))


def test_a_header_needs_all_the_plans_kernels_for_each_target(model, tmp_path):
    for requests in ([], [NORM, replace(NORM, id="other", target="sm_90")]):
        with pytest.raises(ptxgen.UsageError, match=r"the export lacks (for sm_90|the plan's)"):
            ptxgen.export(requests, tmp_path / "out", header=True, plan=norm_plan(model))
    assert not (tmp_path / "out").exists()


def test_a_header_needs_weights_that_lie_in_a_file(model):
    with pytest.raises(ptxgen.UsageError, match="this model comes from none"):
        bind(norm_plan(llm.Model(model.metadata, model.tensors)))
    edited, w = copy.copy(model), model.tensors["output.weight"]
    edited.tensors = model.tensors | {"output.weight": llm.Tensor(w.format, w.shape, w.data)}
    with pytest.raises(ptxgen.UsageError, match=r"'output\.weight' comes from none"):
        bind(norm_plan(edited, gamma="output.weight"))


def test_a_plan_adds_to_a_header_and_its_text_does_not(model, tmp_path):
    def header(name, plan):
        ptxgen.export([NORM], tmp_path / name, header=True, plan=plan)
        return (tmp_path / name / "kernels.h").read_text()

    plain, plan = header("plain", None), norm_plan(model)
    assert header("text", plan.to_json()) == header("any text", "not JSON") == plain
    kernel = plain[plain.index("static const char ptxgen_norm_sm_80_ptx") :].removesuffix("\n#endif\n")
    assert kernel in header("model", plan)
    assert (tmp_path / "model/plan.json").read_text() == plan.to_json()


def test_the_stop_tokens_need_no_supported_tokenizer(model):
    other = llm.Model(model.metadata | {"tokenizer.ggml.model": "rwkv"}, model.tensors)
    bare = {key: value for key, value in model.metadata.items() if not key.startswith("tokenizer")}
    assert (other.stop, llm.Model(bare, model.tensors).stop) == ({259}, set())
