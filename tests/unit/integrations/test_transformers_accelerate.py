"""`accelerate`, beside transformers' own modules, and the saving of its result."""

import copy
import json
import pickle
import types

import pytest

from ptxgen import UsageError
from tests.unit.integrations import transformers_models
from tests.unit.integrations.transformers_models import (
    DEVICE_MAPS,
    FOUR,
    LEFT,
    ONE_LAYER,
    PADDINGS,
    ROUNDED,
    SHORT,
    assert_close,
    assert_generates_alike,
    assert_same_logits,
    batch,
    decoded,
    kinds,
    ours,
    plain,
    torch,
    transformers,
)

where = transformers_models.where
pytestmark = pytest.mark.filterwarnings("error:some modules of type", "error:rows of")

INT4 = "weights=int4,group=32"
WIDE = {"hidden_size": 256, "intermediate_size": 256, "moe_intermediate_size": 256, "head_dim": 64}
WIDE |= ONE_LAYER | {"initializer_range": 0.08}
reload = transformers.AutoModelForCausalLM.from_pretrained


def accelerated(floats, weights=None):
    return ours.accelerate(copy.deepcopy(floats), weights)


@pytest.mark.parametrize("name", FOUR)
def test_floats_give_transformers_own_logits(name, where):
    model = accelerated(floats := plain(name, where))
    assert model.config._attn_implementation == "ptxgen"
    swapped = {kind for kind in kinds(model) if "Norm" in kind or "Experts" in kind}
    assert swapped == {"FusedRmsNorm"} | ({"FusedExperts"} if name in ("qwen3_moe", "gpt_oss") else set())
    assert_same_logits(model, floats, mask=PADDINGS["right"])
    assert_generates_alike(model, floats)
    torch.testing.assert_close(model.state_dict(), floats.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("weights", ["q8_0", INT4])
@pytest.mark.parametrize("name", FOUR)
def test_quantised_models_give_the_logits_of_their_weights(name, weights, where):
    model = accelerated(floats := plain(name, where, **ONE_LAYER, initializer_range=0.15), weights)
    assert [key for key, each in model.named_modules() if type(each) is torch.nn.Linear] == ["lm_head"]
    assert "FusedExperts" not in kinds(model)
    rounded = decoded(model, floats)
    for got, expected in zip(rounded.parameters(), floats.parameters(), strict=True):
        assert_close(got, expected, 0.01 if weights == "q8_0" else 0.15)
    assert_generates_alike(
        model, rounded, ROUNDED, SHORT, 2, cache_implementation="static", disable_compile=True
    )


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * (name != "llama")) for name in FOUR]
)
def test_q4_k(name, where):
    model = accelerated(floats := plain(name, where, **WIDE), "q4_k")
    assert {each.format for each in model.modules() if hasattr(each, "format")} == {"q4_k"}
    assert_same_logits(model, decoded(model, floats), ROUNDED, LEFT[:2] if where == "cuda" else SHORT)


@pytest.mark.parametrize("weights", [None, INT4])
@pytest.mark.parametrize("name", ["gpt_oss", "gemma3_text"])
def test_bf16(name, weights, where):
    """Every expert is chosen, so that rounding cannot change the choice."""
    floats = plain(name, where, **ONE_LAYER, initializer_range=0.1, num_local_experts=2).bfloat16()
    model = accelerated(floats, weights)
    assert model(**batch([[1]], where)).logits.dtype == torch.bfloat16
    assert_same_logits(model, decoded(model, floats.float()), 0.04, LEFT[1:])


@pytest.mark.parametrize("weights", [None, "q8_0", INT4])
def test_generate_compiles_its_steps_whole(weights, where):
    """On a GPU that is with transformers' defaults: inductor and CUDA graphs."""
    model = accelerated(floats := plain("gpt_oss", where, **ONE_LAYER, initializer_range=0.15), weights)
    options = {} if where == "cuda" else {"backend": "aot_eager", "mode": None}
    compiling = transformers.CompileConfig(fullgraph=True, **options)
    compiling._compile_all_devices = True
    static = {"cache_implementation": "static", "compile_config": compiling}
    assert_generates_alike(
        model, decoded(model, floats), ROUNDED, SHORT, 5 if where == "cuda" else 2, **static
    )
    assert hasattr(model, "_compiled_call")


@pytest.mark.parametrize("weights", [None, "q4_k"])
@pytest.mark.parametrize("name", FOUR)
def test_two_layers_of_bf16_with_a_prompt_that_takes_the_gemms(name, weights, where):
    """Every expert is chosen, as above. With a static cache, `generate` compiles its steps."""
    if where == "cpu":
        pytest.skip("the simulator would take minutes")
    sizes = WIDE | {"num_hidden_layers": 2, "num_local_experts": 2, "initializer_range": 0.03}
    model = accelerated(floats := plain(name, where, **sizes).bfloat16(), weights)
    cache = "static" if (name, weights) == ("gemma3_text", "q4_k") else "dynamic"
    mask = [[1] * 40, [0] * 17 + [1] * 23]
    assert_generates_alike(model, decoded(model, floats.float()), 0.05, mask, 5, cache_implementation=cache)


@pytest.mark.gpu
def test_a_stream_of_the_callers_own():
    if not torch.cuda.is_available():
        pytest.skip("this torch has no CUDA")
    torch.manual_seed(0)
    with torch.no_grad(), torch.cuda.stream(torch.cuda.Stream()):
        model = accelerated(floats := plain("qwen3_moe"), "q8_0").cuda()
        assert_generates_alike(model, decoded(model, floats).cuda(), 3 * ROUNDED, SHORT)


def test_rows_that_are_not_whole_blocks(where):
    floats = plain("llama", where, **ONE_LAYER, intermediate_size=24)
    with pytest.warns(UserWarning) as caught:
        model = accelerated(floats, "Q4_K")
    assert [str(each.message) for each in caught] == [
        "some modules of type Linear cannot be quantised to Q4_K, so they keep their floats.",
        "rows of 32 or 64 weights are not whole Q4_K blocks, so they are q8_0.",
    ]
    assert {each.filename for each in caught} == {__file__}
    assert_same_logits(model, decoded(model, floats), ROUNDED)


def test_a_failure_leaves_the_model_as_it_was(where):
    model = plain("llama", where)
    model.model.layers[1].mlp.down_proj.weight[0, 0] = torch.nan
    before = repr(model), model.config.to_dict()
    for weights, message in (("q4_kk", "q4_k"), ("q8_0", r"layers\.1\.mlp\.down_proj: matrix holds a NaN")):
        with pytest.raises(UsageError, match=message):
            ours.accelerate(model, weights)
    assert (repr(model), model.config.to_dict()) == before


def test_what_cannot_be_accelerated_is_refused():
    with pytest.raises(UsageError, match="takes a transformers model"):
        ours.accelerate(torch.nn.Linear(2, 2))
    with pytest.raises(UsageError, match="offloaded, sharded or not loaded"):
        ours.accelerate(plain("llama").to("meta"))
    model = plain("llama")
    model.hf_quantizer = object()
    with pytest.raises(UsageError, match="another library"):
        ours.accelerate(model)
    model.hf_quantizer, model.peft_config = None, {"default": object()}
    with pytest.raises(UsageError, match="Merge them"):
        ours.accelerate(model, "q8_0")
    with pytest.raises(UsageError, match="no backward pass"):
        accelerated(plain("llama")).train().model.norm(torch.ones(32))


def test_hooks_stay_and_a_second_call_adds_the_weights(where):
    hooks = pytest.importorskip("accelerate.hooks")
    floats, seen = plain("qwen3_moe", where, **ONE_LAYER, initializer_range=0.15), []
    handle = floats.model.norm.register_forward_hook(lambda module, x, y: 2 * y)
    model = copy.deepcopy(floats)
    watch = type("Watch", (hooks.ModelHook,), {"post_forward": lambda _, module, y: seen.append(module) or y})
    hooks.add_hook_to_module(model.model.layers[0].mlp.experts, watch())
    ours.accelerate(ours.accelerate(model), "q8_0")
    assert_same_logits(model, decoded(model, floats), ROUNDED)
    assert [type(module).__name__ for module in seen] == ["QuantizedExperts"]
    ours.accelerate(floats)
    handle.remove()
    assert not floats.model.norm._forward_hooks


def test_a_classifier_keeps_its_head_and_conv1d_is_a_linear_layer(where):
    config = transformers_models.config_of("gpt2", **ONE_LAYER, initializer_range=0.15)
    floats = transformers.AutoModelForSequenceClassification.from_config(config, attn_implementation="eager")
    model, inputs = accelerated(floats.eval().to(where), "q8_0"), batch([[1, 1]], where)
    assert type(model.score) is torch.nn.Linear and "Conv1D" not in kinds(model)
    assert_close(model(**inputs).logits, decoded(model, floats)(**inputs).logits, ROUNDED)


def test_weights_that_the_model_reads_itself_stay_floats():
    model = plain("llama", **ONE_LAYER)
    mlp = model.model.layers[0].mlp
    mlp.__class__ = type(
        "Mlp", (type(mlp),), {"forward": lambda self, x: self.up_proj(x) @ self.down_proj.weight.T}
    )
    with pytest.warns(UserWarning, match="Linear cannot be quantised"):
        ours.accelerate(model, "q8_0")
    assert type(mlp.down_proj) is torch.nn.Linear and type(mlp.up_proj) is not torch.nn.Linear


# Modules that only look like those that we know.


def rms(x, eps=1e-6):
    return x * (x.square().mean(-1, keepdim=True) + eps).rsqrt()


OTHER_NORMS = {
    "centred": lambda self, x: rms(x - x.mean(-1, keepdim=True)) * self.weight,
    "eps outside the root": lambda self, x: (
        x / (x.square().mean(-1, keepdim=True).sqrt() + 1e-6) * self.weight
    ),
    "another eps": lambda self, x: rms(x, 2e-6) * self.weight,
    "in groups": lambda self, x: rms(x.unflatten(-1, (2, -1))).flatten(-2) * self.weight,
    "clamped": lambda self, x: rms(x.clamp(-1e4, 1e4)) * self.weight,
    "unbiased": lambda self, x: rms(x) * self.weight * (31 / 32) ** 0.5,
    "a squared weight": lambda self, x: rms(x) * self.weight.square(),
    "an optional gate": lambda self, x, gate=None: rms(x if gate is None else x * gate) * self.weight,
    "always f32": lambda self, x: rms(x.float()) * self.weight,
}


@pytest.mark.parametrize("how", ["class", "instance"])
@pytest.mark.parametrize("maths", OTHER_NORMS)
def test_a_norm_with_other_maths_stays(maths, how):
    model = plain("llama", **ONE_LAYER)
    norm = model.model.norm
    norm.weight.data.fill_(1)  # which would hide some of the differences
    if how == "class":
        norm.__class__ = type("LlamaRMSNorm", (type(norm),), {"forward": OTHER_NORMS[maths]})
    else:
        norm.forward = types.MethodType(OTHER_NORMS[maths], norm)
    with pytest.warns(UserWarning, match="LlamaRMSNorm compute something that ptxgen does not recognise"):
        ours.accelerate(model)
    assert model.model.norm is norm and "FusedRmsNorm" in kinds(model)


@pytest.mark.parametrize("name", ["llama", "gpt_oss", "gemma3_text"])
def test_a_norm_keeps_its_result_type(name, where):
    """Llama's widens its result to the type of its weight, and the other two do not."""
    floats, x = plain(name, where, **ONE_LAYER), torch.randn(3, 32, device=where).bfloat16()
    got, expected = accelerated(floats).model.norm(x), floats.model.norm(x)
    assert got.dtype == expected.dtype
    assert_close(got, expected, 5e-3)


def then(change):
    def forward(self, x, ids, weights):
        return change(type(self).__base__.forward, self, x, ids, weights)

    return {"forward": forward}


OTHER_EXPERTS = {
    "up before gate": {"_apply_gate": lambda self, h: self.act_fn(h.chunk(2, -1)[1]) * h.chunk(2, -1)[0]},
    "a hidden clamp": {
        "_apply_gate": lambda self, h: self.act_fn(h.chunk(2, -1)[0].clamp(max=1e3)) * h.chunk(2, -1)[1]
    },
    "another activation": {"_apply_gate": lambda self, h: h.chunk(2, -1)[0].tanh() * h.chunk(2, -1)[1]},
    "a residual": then(lambda forward, self, x, *routing: forward(self, x, *routing) + x),
    "normalised weights": then(lambda forward, self, x, ids, w: forward(self, x, ids, w / w.sum(-1, True))),
    "one idle expert": then(lambda forward, self, x, ids, w: forward(self, x, ids, w * (ids != 3))),
}


@pytest.mark.parametrize("maths", OTHER_EXPERTS)
def test_experts_with_other_maths_stay(maths):
    model = plain("qwen3_moe", **ONE_LAYER)
    model.set_experts_implementation("batched_mm")
    experts = model.model.layers[0].mlp.experts
    experts.__class__ = type("Qwen3MoeExperts", (type(experts),), OTHER_EXPERTS[maths])
    with pytest.warns(UserWarning, match="Qwen3MoeExperts (compute something|cannot be quantised)"):
        ours.accelerate(model, "q8_0")
    assert model.model.layers[0].mlp.experts is experts


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("qwen3_moe", {"hidden_act": "gelu"}),
        ("qwen3_moe", {"hidden_act": "gelu_pytorch_tanh"}),
        ("gpt_oss", {"swiglu_limit": 0.5, "swiglu_alpha": 3.0}),
    ],
)
def test_experts_get_their_own_activation(name, options, where):
    floats, x = plain(name, where, **ONE_LAYER, **options), torch.randn(1, 3, 32, device=where)
    model = accelerated(floats)
    assert "FusedExperts" in kinds(model)
    assert_close(*(each.model.layers[0].mlp(x)[0] for each in (model, floats)), 5e-5)


# Saving.


@pytest.mark.parametrize("weights", [None, "q8_0", INT4])
@pytest.mark.parametrize("name", FOUR)
def test_a_saved_model_comes_back_the_same(name, weights, where, tmp_path):
    model = accelerated(plain(name, where, **ONE_LAYER), weights)
    model.save_pretrained(tmp_path, max_shard_size="10KB")
    loaded, report = reload(tmp_path, device_map=DEVICE_MAPS[where], output_loading_info=True)
    assert not any(report.values())
    assert repr(loaded) == repr(model) and loaded.config._attn_implementation == "ptxgen"
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)
    if weights == INT4 or where == "cuda":
        assert_same_logits(loaded, model, 1e-6, [[1]])


def test_names_that_transformers_would_convert_again(tmp_path):
    """It renames this model's `shared_expert`, with a pattern that also matches the new name."""
    sizes = {"num_experts": 2, "num_experts_per_tok": 1, "moe_intermediate_size": 32}
    model = accelerated(plain("laguna", **sizes, shared_expert_intermediate_size=32), "q8_0")
    model.save_pretrained(tmp_path)
    loaded, report = reload(tmp_path, output_loading_info=True)
    assert not any(report.values())
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)


def test_the_stored_format(tmp_path):
    from safetensors.torch import load_file

    model = accelerated(plain("gpt_oss", **ONE_LAYER), "q8_0")
    pickle.loads(pickle.dumps(model)).save_pretrained(tmp_path)
    config, layer = json.loads((tmp_path / "config.json").read_text()), "model.layers.0."
    assert config["quantization_config"] == {"quant_method": "ptxgen", "version": 1}
    state = {key.removeprefix(layer): each for key, each in load_file(tmp_path / "model.safetensors").items()}
    for matrix in ("self_attn.q_proj", "mlp.experts.gate", "mlp.experts.up", "mlp.experts.down"):
        assert {key for key in state if key.startswith(f"{matrix}.")} == {
            f"{matrix}.{key}" for key in ("weight", "bias", "format")
        }
        assert bytes(state[f"{matrix}.format"].tolist()) == b"q8_0"
    assert reload(tmp_path, attn_implementation="eager").config._attn_implementation == "eager"
    assert kinds(ours.from_pretrained(tmp_path)) == kinds(model)
    config["quantization_config"]["version"] = 2
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(UsageError, match="saved with version 2"):
        reload(tmp_path)


def test_without_ptxgen_floats_load_and_packed_weights_are_an_error(tmp_path, monkeypatch):
    floats = plain("gpt_oss", **ONE_LAYER)
    accelerated(floats).save_pretrained(tmp_path / "floats")
    model = accelerated(floats, "q8_0")
    model.model.layers[0].self_attn = floats.model.layers[0].self_attn  # only the experts stay packed
    model.save_pretrained(tmp_path / "packed")
    monkeypatch.delitem(transformers.quantizers.auto.AUTO_QUANTIZATION_CONFIG_MAPPING, "ptxgen")
    loaded = reload(tmp_path / "floats")
    assert kinds(loaded) == kinds(floats)
    torch.testing.assert_close(loaded.state_dict(), floats.state_dict(), rtol=0, atol=0)
    with pytest.raises(RuntimeError, match="mismatched"):
        reload(tmp_path / "packed")
