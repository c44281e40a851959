"""GPTQ, AWQ, FP8 and MXFP4 checkpoints, written here from each format's definition."""

import json
import re

import numpy as np
import pytest

from ptxgen import UsageError, native_target
from tests.unit.integrations import transformers_models
from tests.unit.integrations.transformers_models import (
    DEVICE_MAPS,
    ONE_LAYER,
    ROUNDED,
    SHORT,
    assert_generates_alike,
    assert_same_logits,
    decoded,
    kinds,
    ours,
    plain,
    torch,
    transformers,
)
from tests.unit.quantize.test_packing import words

where = transformers_models.where
safetensors = pytest.importorskip("safetensors.torch")
pytestmark = pytest.mark.filterwarnings("error:some modules of type")

SIZES = ONE_LAYER | {
    "hidden_size": 64,
    "intermediate_size": 64,
    "moe_intermediate_size": 64,
    "initializer_range": 0.1,
}
GROUP = 32
MATRICES = re.compile(r"(.*\.(?:\w+_proj|w\d))\.weight")
reload = transformers.AutoModelForCausalLM.from_pretrained


def integers(rng, n, k):
    zeros, scales = rng.integers(7, 9, (k // GROUP, n)), rng.uniform(0.01, 0.03, (k // GROUP, n))
    return rng.integers(0, 16, (k, n)), zeros, scales.astype(np.float16)


def gptq(rng, n, k):
    """Each of these gives a matrix's tensors, and the weights that they mean."""
    (q, zeros, scales), g_idx = integers(rng, n, k), (rng.permutation(k) // GROUP).astype(np.int32)
    tensors = {"qweight": words(q.T, 4).T, "qzeros": words(zeros - 1, 4), "scales": scales, "g_idx": g_idx}
    return tensors, ((q - zeros[g_idx]) * scales[g_idx].astype(np.float32)).T


def awq(rng, n, k):
    q, zeros, scales = integers(rng, n, k)
    order = np.arange(n).reshape(-1, 8)[:, [0, 2, 4, 6, 1, 3, 5, 7]].ravel()
    tensors = {"qweight": words(q[:, order], 4), "qzeros": words(zeros[:, order], 4), "scales": scales}
    return tensors, ((q - zeros.repeat(GROUP, 0)) * scales.repeat(GROUP, 0).astype(np.float32)).T


def fp8(rng, n, k):
    codes = torch.from_numpy(rng.normal(0, 100, (n, k)).clip(-448, 448)).to(torch.float8_e4m3fn)
    scales = rng.uniform(5e-4, 1.5e-3, (n // GROUP, k // GROUP)).astype(np.float32)
    return {"weight": codes, "weight_scale_inv": scales}, codes.float().numpy() * np.kron(
        scales, np.ones((GROUP, GROUP))
    )


def int8(rng, n, k):
    codes, scales = (
        rng.integers(-127, 128, (n, k)).astype(np.int8),
        rng.uniform(1e-3, 2e-3, (n, 1)).astype(np.float32),
    )
    return {"weight": codes, "weight_scale": scales}, codes * scales


INT8 = {"weights": {"num_bits": 8, "type": "int", "strategy": "channel"}}
METHODS = {
    "gptq": (gptq, {"bits": 4, "group_size": GROUP, "desc_act": True}),
    "awq": (awq, {"bits": 4, "group_size": GROUP, "version": "gemm"}),
    "fp8": (fp8, {"activation_scheme": "dynamic", "weight_block_size": [GROUP, GROUP]}),
    "compressed-tensors": (int8, {"config_groups": {"group_0": INT8}}),
}


def write(folder, state, config, quantization=None):
    config.save_pretrained(folder)
    if quantization:
        saved = json.loads((folder / "config.json").read_text())
        (folder / "config.json").write_text(json.dumps(saved | {"quantization_config": quantization}))
    tensors = {key: torch.as_tensor(each).contiguous().clone() for key, each in state.items()}
    safetensors.save_file(tensors, folder / "model.safetensors")
    return folder


def checkpoint(tmp_path, name, method, edit=lambda state: None, **options):
    """Its folder, and transformers' own model of the same weights. The names are those on the hub."""
    model, (draw, settings), rng = plain(name, **SIZES | options), METHODS[method], np.random.default_rng(0)
    model.save_pretrained(tmp_path / "floats")
    floats = safetensors.load_file(tmp_path / "floats" / "model.safetensors")
    packed = dict(floats)
    for key in floats:
        if matrix := MATRICES.fullmatch(key):
            tensors, meant = draw(rng, *packed.pop(key).shape)
            floats[key] = torch.tensor(meant, dtype=torch.float32)
            packed |= {f"{matrix[1]}.{own}": each for own, each in tensors.items()}
    edit(packed)
    reference = reload(
        write(tmp_path / "meant", floats, model.config),
        attn_implementation="eager",
        experts_implementation="eager",
    )
    return write(tmp_path / "packed", packed, model.config, {"quant_method": method} | settings), reference


def assert_same_weights(model, reference):
    torch.testing.assert_close(decoded(model, reference).state_dict(), reference.state_dict())


@pytest.mark.parametrize(
    ("name", "method"),
    [
        ("llama", "gptq"),
        ("gemma3_text", "awq"),
        ("llama", "compressed-tensors"),
        ("mixtral", "awq"),
        ("qwen3_moe", "gptq"),
        ("qwen3_moe", "fp8"),
    ],
)
def test_a_checkpoint_stays_packed(name, method, where, tmp_path):
    folder, reference = checkpoint(tmp_path, name, method, num_local_experts=3)
    model, report = ours.from_pretrained(
        folder, device_map=DEVICE_MAPS[where], activations="f16", output_loading_info=True
    )
    assert not any(report.values()) and "FusedExperts" not in kinds(model)
    assert [key for key, each in model.named_modules() if type(each) is torch.nn.Linear] == ["lm_head"]
    assert {each.device.type for each in (*model.parameters(), *model.buffers())} == {where}
    assert_same_weights(model, reference)
    assert_generates_alike(model, reference.to(where), ROUNDED, SHORT, 2 if where == "cuda" else 1)

    model.save_pretrained(tmp_path / "ours")
    loaded = reload(tmp_path / "ours", device_map=DEVICE_MAPS[where])
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)


def test_fp8_quantises_its_activations_as_the_checkpoint_says(where, device, tmp_path):
    if native_target(device).sm < 89:
        pytest.skip("FP8 activations need sm_89")
    folder, reference = checkpoint(tmp_path, "llama", "fp8")
    model = ours.from_pretrained(folder, dtype=torch.bfloat16).to(where)
    assert model.model.layers[0].mlp.up_proj.as_weight().activations == ("e4m3", GROUP)
    assert model.dtype == torch.bfloat16
    assert_same_logits(model, reference.to(where), 0.15)


def test_gpt_oss_in_mxfp4(where, tmp_path):
    reference, rng = plain("gpt_oss", **SIZES), np.random.default_rng(0)
    state, values = reference.state_dict(), np.outer([1, -1], [0, 0.5, 1, 1.5, 2, 3, 4, 6]).ravel()
    for key in [key for key in state if key.endswith("_proj")]:
        floats = state.pop(key)
        count, k, n = floats.shape
        codes, exponents = (
            rng.integers(0, 16, (count, n, k // 32, 32)),
            rng.integers(121, 124, (count, n, k // 32)),
        )
        floats.copy_(torch.tensor(values[codes] * 2.0 ** (exponents[..., None] - 127)).flatten(2).mT)
        state[f"{key}_blocks"] = (codes[..., ::2] | codes[..., 1::2] << 4).astype(np.uint8)
        state[f"{key}_scales"] = exponents.astype(np.uint8)
    model = ours.from_pretrained(
        write(tmp_path, state, reference.config, {"quant_method": "mxfp4"}), device_map=DEVICE_MAPS[where]
    )
    assert "QuantizedExperts" in kinds(model)
    assert_same_logits(model, reference.to(where), ROUNDED)


def test_fp8_experts_that_transformers_has_stacked(tmp_path):
    def stack(state):
        for own, end in (("weight", ""), ("weight_scale_inv", "_scale_inv")):
            gate, up, down = (
                torch.stack(
                    [torch.as_tensor(state.pop(f"{experts}.{i}.{role}_proj.{own}")) for i in range(4)]
                )
                for role in ("gate", "up", "down")
            )
            state |= {
                f"{experts}.gate_up_proj{end}": torch.cat([gate, up], 1),
                f"{experts}.down_proj{end}": down,
            }

    experts = "model.layers.0.mlp.experts"
    folder, reference = checkpoint(tmp_path, "qwen3_moe", "fp8", stack)
    ours.from_pretrained(folder).save_pretrained(tmp_path / "ours")
    model = reload(tmp_path / "ours")
    assert "QuantizedExperts" in kinds(model)
    assert_same_weights(model, reference)


def test_the_import_leaves_other_methods_to_transformers(tmp_path):
    pytest.importorskip("accelerate")
    folder, _ = checkpoint(tmp_path, "llama", "fp8")
    model = reload(
        folder, device_map="cpu", quantization_config=transformers.FineGrainedFP8Config(dequantize=True)
    )
    assert (
        not kinds(model) & {"QuantizedLinear", "FusedRmsNorm"} and model.config._attn_implementation == "sdpa"
    )


def test_another_class_and_a_layer_that_the_model_leaves_out(tmp_path):
    def add_layer(state):
        state |= {key.replace("layers.0", "layers.1"): each for key, each in state.items()}

    folder, reference = checkpoint(tmp_path, "qwen3_moe", "awq", add_layer)
    model = ours.from_pretrained(folder, model_class=transformers.AutoModel, attn_implementation="eager")
    assert type(model) is type(reference.model) and model.config._attn_implementation == "eager"
    assert_same_weights(model, reference.model)


def test_floats_are_accelerated(tmp_path):
    plain("llama", **ONE_LAYER).save_pretrained(tmp_path)
    model = ours.from_pretrained(tmp_path, dtype=torch.bfloat16, rms_norm_eps=0.25)
    assert (model.dtype, model.model.norm.form.eps, model.config._attn_implementation) == (
        torch.bfloat16,
        0.25,
        "ptxgen",
    )


def test_a_device_map_is_planned_for_the_packed_sizes(tmp_path):
    pytest.importorskip("accelerate")
    folder, reference = checkpoint(tmp_path, "llama", "awq", num_hidden_layers=4)
    half = {"device_map": "auto", "max_memory": {"cpu": reference.get_memory_footprint() // 2}}
    assert ours.from_pretrained(folder, **half).get_memory_footprint() < reference.get_memory_footprint() // 4
    with pytest.raises(UsageError, match="offloaded"):
        places = {"model.layers": "disk", "model.embed_tokens": "cpu", "model.norm": "cpu", "lm_head": "cpu"}
        ours.from_pretrained(
            folder, device_map=places | {"model.rotary_emb": "cpu"}, offload_folder=tmp_path / "disk"
        )


def without(pattern):
    return lambda state: [state.pop(key) for key in list(state) if re.search(pattern, key)]


def renamed(old, new):
    return lambda state: state.update(
        {key.replace(old, new): state.pop(key) for key in list(state) if old in key}
    )


@pytest.mark.parametrize(
    ("method", "edit", "options", "message"),
    [
        ("awq", without(r"q_proj\.qzeros"), {}, "q_proj: this format needs the tensor 'qzeros'"),
        ("awq", without(r"experts\.1\."), {}, "some of the experts are missing"),
        (
            "awq",
            without(r"experts\.3\."),
            {},
            r"are \(3, 64, 64\), but the model's config asks for \(4, 64, 64\)",
        ),
        ("awq", without(r"experts.*up_proj"), {}, "only for down and gate"),
        ("awq", without(r"q_proj\.bias"), {"attention_bias": True}, "q_proj: the checkpoint lacks its bias"),
        ("awq", renamed("q_proj", "qkv_proj"), {}, "qkv_proj.weight, and this model has no such layer"),
        ("awq", without("qweight|qzeros|scales"), {}, "no weights that it can read in this awq checkpoint"),
        (
            "awq",
            lambda state: None,
            {"hidden_act": "tanh"},
            "does not recognise what Qwen3MoeExperts computes",
        ),
        ("fp8", renamed("weight_scale_inv", "multiplier"), {}, "needs the tensor 'weight_scale'"),
    ],
)
def test_a_checkpoint_that_does_not_fit_is_refused(method, edit, options, message, tmp_path):
    folder, _ = checkpoint(tmp_path, "qwen3_moe", method, edit, **options)
    with pytest.raises(UsageError, match=message):
        ours.from_pretrained(folder)
