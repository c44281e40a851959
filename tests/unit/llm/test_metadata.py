"""Every key and tensor that changes llama.cpp's logits takes effect, or is refused by name."""

import re

import pytest

from benchmarks.gguf_writer import write_gguf
from ptxgen import UsageError
from ptxgen.llm import Decoder, Model, Plan, load
from tests.unit.llm.models import decoded, divergence, forward, random_model, with_keys
from tests.unit.llm.test_decoder import TOKENS

pytestmark = pytest.mark.filterwarnings("error")

MODEL = random_model()
SCALED = {"rope.scaling.factor": 4.0, "rope.scaling.attn_factor": 1.5}


@pytest.mark.parametrize(
    "architecture, keys, rope_scale, attn_factor",
    [
        ("llama", {"rope.scale_linear": 4.0}, 4, 1),
        ("llama", {"rope.scaling.attn_factor": 1.5}, 1, 1.5),
        ("llama", {"rope.scaling.factor": 0.0, "rope.scale_linear": 4.0}, 1, 1),
        ("llama", {"rope.scaling.type": "none", **SCALED}, 1, 1.5),
        ("qwen2", {"rope.scaling.factor": 2, "rope.scale_linear": 4.0}, 2, 1),
        ("qwen3", {"rope.scaling.type": "linear", **SCALED}, 4, 1.5),
    ],
)
def test_rope_scaling_takes_effect(architecture, keys, rope_scale, attn_factor):
    plain, tokens = random_model(architecture), TOKENS[:12]
    got = decoded(Decoder(with_keys(plain, keys), 12, "reference", chunk=4), tokens, prefilled=8)
    assert divergence(forward(plain, tokens, rope_scale, attn_factor)[8:], got) < 1e-5


@pytest.mark.parametrize(
    "where", [pytest.param("sim", marks=pytest.mark.slow), pytest.param("cuda", marks=pytest.mark.gpu)]
)
def test_the_kernels_apply_rope_scaling(where):
    got = decoded(Decoder(with_keys(MODEL, SCALED), 5, where, 4, "f32"), TOKENS[:5], prefilled=4)
    assert divergence(forward(MODEL, TOKENS[:5], 4, 1.5)[4:], got) < 1e-4


def test_keys_that_change_nothing_leave_the_plan_as_it_is():
    keys = {
        "vocab_size": 260,
        "attention.causal": True,
        "attention.head_count": [4, 4],
        "rope.dimension_count": 16,
        "rope.scaling.factor": 1.0,
        "rope.scaling.finetuned": True,
        "rope.scaling.original_context_length": 64,
    }
    plain, same = Plan(MODEL), Plan(with_keys(MODEL, keys))
    assert same.to_json() == plain.to_json() and same.kernels == plain.kernels


@pytest.mark.parametrize(
    "key, value",
    [
        ("llama.attention.causal", False),
        ("llama.attention.head_count_kv", [2, 1]),
        ("llama.attention.value_length", 8),
        ("llama.attention.layer_norm_rms_epsilon", -1.0),
        ("llama.classifier_free_guidance", True),
        ("llama.nextn_predict_layers", 1),
        ("llama.rope.dimension_count", 8),
        ("llama.rope.freq_base", 0.0),
        ("llama.rope.scale_linear", float("nan")),
        ("llama.rope.scaling.attn_factor", 0.0),
        ("llama.rope.scaling.factor", "4"),
        ("llama.rope.scaling.type", "dynamic"),
        ("prism.hadamard.version", 1),
        ("split.count", 2),
        ("tokenizer.ggml.suppress_tokens", [5]),
    ],
)
def test_a_key_that_cannot_take_effect_is_refused_by_name(key, value):
    with pytest.raises(UsageError, match=re.escape(key)):
        Model(MODEL.metadata | {key: value}, MODEL.tensors)


@pytest.mark.parametrize(
    "name",
    [
        "output.bias",
        "rope_factors_long.weight",
        "blk.0.attn_norm.bias",
        "blk.0.attn_qkv.weight",
        "blk.1.attn_k.bias",
        "blk.1.ffn_down.scale",
        "blk.2.attn_norm.weight",
    ],
)
def test_a_tensor_that_cannot_take_effect_is_refused_by_name(name):
    with pytest.raises(UsageError, match=re.escape(name)):
        Model(MODEL.metadata, MODEL.tensors | {name: MODEL.tensors["output_norm.weight"]})


def test_qwen3_needs_its_norms_of_queries_and_keys():
    model = random_model("qwen3")
    tensors = {name: tensor for name, tensor in model.tensors.items() if not re.search("_[qk]_norm", name)}
    with pytest.raises(UsageError, match=r"no blk\.0\.attn_q_norm"):
        Model(model.metadata, tensors)


def test_an_unknown_key_under_the_architecture_gets_one_warning():
    with pytest.warns(UserWarning, match=r"ignored: 'llama\.attention\.novelty'\.") as caught:
        model = Model(MODEL.metadata | {"llama.attention.novelty": 1, "llamas.novelty": 1}, MODEL.tensors)
        Decoder(model, 4, "reference", chunk=4)
    assert len(caught) == 1


def test_a_key_given_twice_is_refused(tmp_path):
    path = write_gguf(tmp_path / "model.gguf", MODEL.metadata | {"llama.rope.freq_BASE": 1.0}, MODEL.tensors)
    path.write_bytes(path.read_bytes().replace(b"freq_BASE", b"freq_base"))
    with pytest.raises(UsageError, match=r"'llama\.rope\.freq_base' twice"):
        load(path)
