"""Each architecture, from llama.cpp's converter, against transformers' logits. `convert.py` made both."""

import functools
import re
import shutil

import numpy as np
import pytest

from benchmarks.gguf_writer import write_gguf
from ptxgen import FORMATS, Simulator, UsageError
from ptxgen.llm import Decoder, Model, Plan, Tensor, load
from tests.unit.llm.convert import CONFIGS, FOLDER, TOKENS
from tests.unit.llm.models import decoded, divergence

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

each_model = pytest.mark.parametrize("name", CONFIGS)
LIMITS = {"f32": 1e-5, "bf16": 1e-3}


@functools.cache
def model_of(name, format="q8_0"):
    """Every format holds these matrices exactly."""
    model = load(FOLDER / f"{name}.gguf")
    tensors = dict(model.tensors)
    for key, tensor in tensors.items():
        if tensor.format == "q8_0" != format:
            values = FORMATS["q8_0"].decode(tensor.data.reshape(-1, tensor.data.shape[-1]))
            tensors[key] = Tensor(format, tensor.shape, FORMATS[format].encode(values).reshape(tensor.shape))
    return Model(model.metadata, tensors)


def error(name, decoder, prefilled, end=None):
    expected = np.load(FOLDER / f"{name}.npy")[prefilled:end]
    return divergence(expected, decoded(decoder, TOKENS[:end], prefilled))


@pytest.mark.parametrize("name", ["gemma3", "gpt-oss", "phi3"])
def test_the_references_give_transformers_logits_past_the_window(name):
    assert error(name, Decoder(model_of(name), 200, "reference", chunk=64), 190) < LIMITS["f32"]


@pytest.mark.slow
@each_model
def test_the_references_at_every_position(name):
    assert error(name, Decoder(model_of(name), 200, "reference", chunk=64), 0) < LIMITS["f32"]
    assert error(name, Decoder(model_of(name), 200, "reference", 64, "bf16"), 150) < LIMITS["bf16"]


@each_model
def test_the_kernels_in_the_simulator(name):
    assert error(name, Decoder(model_of(name), 200, Simulator(2), 4, "bf16"), 3, 4) < LIMITS["bf16"]


@pytest.mark.slow
@each_model
@pytest.mark.parametrize(
    "capability, format, activations",
    [((8, 0), "q8_0", "f32"), ((9, 0), "bf16", "bf16"), ((8, 0), "f16", "bf16")],
)
def test_other_targets_and_plain_weights_in_the_simulator(name, capability, format, activations):
    decoder = Decoder(model_of(name, format), 200, Simulator(2, capability=capability), 4, activations)
    # The limits are on a mean: in bf16, rounding alone moves a single position's error thirtyfold.
    assert error(name, decoder, 3, 6) < LIMITS[activations]


@pytest.mark.gpu
@each_model
@pytest.mark.parametrize("format, activations", [("q8_0", "f32"), ("q8_0", "bf16"), ("bf16", "bf16")])
def test_the_kernels_on_a_gpu(name, format, activations):
    decoder = Decoder(model_of(name, format), 200, "cuda", 64, activations)
    assert max(error(name, decoder, 0), error(name, decoder, 150)) < 1e-3


def test_a_windowed_layer_keeps_only_its_window_and_a_chunk():
    buffers = Plan(model_of("gpt-oss"), chunk=64).buffers
    assert [buffers[f"blk.{i}.k_cache"].shape for i in (0, 1)] == [(1, 2, 128, 16), (1, 2, "context", 16)]


@pytest.mark.slow
def test_a_chunk_across_the_end_of_a_ring_in_the_simulator():
    assert error("phi3", Decoder(model_of("phi3"), 200, Simulator(2), 70, "bf16"), 139, 140) < LIMITS["bf16"]


def test_a_ring_can_go_back_by_a_chunk():
    decoder = Decoder(model_of("gpt-oss"), 200, "reference", chunk=104)
    decoder.prefill(TOKENS[:96] + TOKENS[:104])
    decoder.position = 95
    with pytest.raises(UsageError, match="go back 104 tokens from 200, not to 95"):
        decoder.step(1)
    decoder.position = 96
    assert divergence(np.load(FOLDER / "gpt-oss.npy")[96], decoder.step(TOKENS[96])) < LIMITS["f32"]


def test_a_step_that_ran_past_a_stop_does_not_shorten_the_way_back(monkeypatch):
    decoder = Decoder(model_of("gpt-oss"), 202, "reference", chunk=104)  # Its ring has no page to spare.
    monkeypatch.setattr(decoder._backend, "is_async", True)
    every_token = range(decoder.plan.model.vocabulary)
    assert not list(decoder.generate(TOKENS[:96] + TOKENS[:104], 2, stop=every_token))
    decoder.position -= 104
    assert divergence(np.load(FOLDER / "gpt-oss.npy")[96], decoder.step(TOKENS[96])) < LIMITS["f32"]


def test_a_recurrent_state_starts_afresh_and_cannot_go_back():
    decoder = Decoder(model_of("qwen35"), 200, "reference", chunk=4)
    decoder.prefill(TOKENS[5:9])
    decoder.position = 3
    with pytest.raises(UsageError, match="go back 0 tokens"):
        decoder.prefill([1])
    assert error("qwen35", decoder, 2, 4) < LIMITS["f32"]


def test_longrope_takes_its_short_factors_within_the_original_context():
    for context, factors in (64, "rope_factors_short.weight"), (65, "rope_factors_long.weight"):
        steps = Plan(model_of("phi3"), context=context).decode
        assert {step.arguments.get("factors") for step in steps} == {None, factors}


def rearranged(model, fused, **parts):
    """With the matrices `parts` of each layer joined into one, or else `fused` split at these rows."""
    tensors = dict(model.tensors)
    for prefix in (f"blk.{i}." for i in range(model.layers)):
        names, whole = [f"{prefix}{name}.weight" for name in parts], f"{prefix}{fused}.weight"
        if names[0] in tensors:
            data = np.concatenate([tensors.pop(name).data for name in names], -2)
            tensors[whole] = Tensor("q8_0", (*data.shape[:-1], model.hidden), data)
        elif whole in tensors:
            pieces = np.split(tensors.pop(whole).data, [next(iter(parts.values()))], -2)
            tensors |= {
                n: Tensor("q8_0", (len(d), model.hidden), d) for n, d in zip(names, pieces, strict=True)
            }
    assert tensors.keys() != model.tensors.keys()
    return Model(model.metadata, tensors)


@pytest.mark.parametrize(
    "where",
    ["reference", pytest.param("sim", marks=pytest.mark.slow), pytest.param("cuda", marks=pytest.mark.gpu)],
)
def test_matrices_may_be_stored_together_or_apart(where):
    model = rearranged(model_of("qwen35moe"), "ffn_gate_up_exps", ffn_gate_exps=32, ffn_up_exps=32)
    model = rearranged(model, "attn_qkv_gate", attn_qkv=128, attn_gate=64)
    model = rearranged(model, "ssm_beta_alpha", ssm_beta=4, ssm_alpha=4)
    assert error("qwen35moe", Decoder(model, 200, where, 4, "f32"), 3, 4) < 1e-4


def test_layers_for_drafting_are_left_out():
    model = model_of("glm-4.7-flash")
    keys = {"deepseek2.block_count": 4, "deepseek2.nextn_predict_layers": 1}
    longer = Model(
        model.metadata | keys,
        model.tensors | {"blk.3.nextn.enorm.weight": model.tensors["output_norm.weight"]},
    )
    assert Plan(longer).to_json() == Plan(model).to_json()


@pytest.mark.parametrize(
    "name, key, value",
    [
        ("mixtral", "expert_used_count", 5),
        ("llama-biases", "rope.scaling.yarn_ext_factor", 0.5),
        ("llama-biases", "rope.scaling.type", "longrope"),
        ("gpt-oss", "rope.freq_base_swa", 7.0),
        ("gemma3", "attention.sliding_window_pattern", [True]),
        ("phi3", "rope.dimension_count", 32),
        ("qwen35", "ssm.inner_size", 32),
        ("deepseek-v3", "attention.head_count", 2**32 - 1),
        ("deepseek-v3", "expert_gating_func", 3),
        ("deepseek-v3", "nextn_predict_layers", 3),
        ("deepseek-v3", "attention.temperature_scale", 0.1),
    ],
)
def test_what_is_not_supported_is_refused_by_name(name, key, value):
    model = model_of(name)
    with pytest.raises(UsageError, match=re.escape(key)):
        Model(model.metadata | {f"{model.architecture}.{key}": value}, model.tensors)


def test_a_file_in_parts(tmp_path):
    model, paths = model_of("mixtral"), [tmp_path / f"m-0000{i}-of-00002.gguf" for i in (1, 2)]
    names = list(model.tensors)
    for number, (path, own) in enumerate(zip(paths, (names[:5], names[5:]), strict=True)):
        split = {"split.no": number, "split.count": 2, "split.tensors.count": len(names)}
        first = {
            key: value for key, value in model.metadata.items() if not number or key == "general.architecture"
        }
        write_gguf(path, first | split, {name: model.tensors[name] for name in own})
    for path in paths:
        assert error("mixtral", Decoder(load(path), 200, "reference", chunk=4), 1, 2) < LIMITS["f32"]
    with pytest.raises(UsageError, match=r"split\.count is 2"):
        load(shutil.copy(paths[0], tmp_path / "renamed.gguf"))
    paths[1].unlink()
    with pytest.raises(UsageError, match=r"cannot read .*m-00002-of-00002\.gguf"):
        load(paths[0])
