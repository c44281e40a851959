import json
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import ptxgen
from benchmarks.gguf_writer import write_gguf
from ptxgen import llm
from tests.unit.cli.conftest import run  # noqa: F401 - a fixture
from tests.unit.llm.models import forward, random_model, sentencepiece_vocabulary, with_keys

# ruff: noqa: F811

pytest.importorskip("tokenizers")

MODEL = random_model("qwen2", context=64)


@pytest.fixture
def path(tmp_path):
    return write_gguf(tmp_path / "model.gguf", MODEL.metadata, MODEL.tensors)


def test_a_file_is_mapped_as_it_was_written(path):
    model = llm.load(path)
    assert model.metadata["tokenizer.ggml.tokens"] == MODEL.metadata["tokenizer.ggml.tokens"]
    assert (model.epsilon, model.theta) == (1e-5, 500)
    for name, tensor in MODEL.tensors.items():
        assert np.array_equal(model.tensors[name].data, tensor.data)
        assert not model.tensors[name].data.flags.writeable


@pytest.mark.parametrize("flag, prompt", [("", [258, 256, 259, 258]), ("--raw", [256])])
def test_generate_prints_the_greedy_text_and_its_speed(run, path, flag, prompt):
    result, tokens = run(f"generate model.gguf -p hi -n 5 --device reference {flag}"), list(prompt)
    for _ in range(5):
        tokens.append(int(forward(MODEL, tokens)[-1].argmax()))
    assert result.stdout == "".join(llm.Tokenizer(MODEL.metadata).decode(tokens[-5:])) + "\n"
    assert f"prefill {len(prompt)} token" in result.stderr and "decode 4 tokens" in result.stderr


@pytest.mark.parametrize("add_bos", [True, False])
def test_a_continuation_keeps_its_first_space_and_follows_no_eos(run, monkeypatch, add_bos):
    def generate(decoder, prompt, *settings):
        assert prompt[-1] == ord("a") + 3
        decoder.times = [0.0, 1.0]
        return iter([259, ord("b") + 3])

    monkeypatch.setattr(llm.Decoder, "generate", generate)
    adds = {"tokenizer.ggml.add_bos_token": add_bos, "tokenizer.ggml.add_eos_token": True}
    write_gguf("model.gguf", MODEL.metadata | sentencepiece_vocabulary({"▁": 0.0}) | adds, MODEL.tensors)
    assert run("generate model.gguf --raw -p a --device reference").stdout == " b\n"


def test_auto_says_that_it_uses_the_references(run, path, monkeypatch):
    def no_gpu(device):
        raise ptxgen.DeviceError("there is no GPU.")

    monkeypatch.setattr(ptxgen, "resolve_device", no_gpu)
    assert "numpy references" in run("generate model.gguf -p hi -n 1").stderr


@pytest.mark.filterwarnings("default")
def test_an_unknown_key_is_warned_of_in_one_line(run):
    model = random_model()
    write_gguf(Path("novel.gguf"), model.metadata | {"llama.novelty": 1}, model.tensors)
    warning, speed = run("generate novel.gguf -p Hi -n 1 --device reference").stderr.splitlines()
    assert warning.startswith("Warning: the model has unknown metadata") and "'llama.novelty'" in warning
    assert speed.startswith("reference: prefill")


def test_a_file_cut_anywhere_is_refused(path):
    whole = path.read_bytes()
    for length in [*range(0, 6000, 97), len(whole) // 2, len(whole) - 1]:
        cut = path.with_name(f"{length}.gguf")
        cut.write_bytes(whole[:length])
        with pytest.raises(ptxgen.UsageError, match="truncated" if length else "not a GGUF"):
            llm.load(cut)


@pytest.mark.parametrize(
    "metadata, tensors, message",
    [
        ({"general.architecture": "mamba"}, {}, "architecture 'mamba'"),
        ({"qwen2.rope.scaling.type": "ntk"}, {}, "rope.scaling.type is 'ntk'"),
        ({"qwen2.attention.causal": False}, {}, "qwen2.attention.causal is False"),
        ({"general.alignment": 24}, {}, "general.alignment is 24"),
        ({"tokenizer.chat_template": "{{ 'ab' * 500000 }}"}, {}, "longer than the limit"),
        ({"qwen2.block_count": 3}, {}, "no blk.2.attn_norm.weight"),
        ({"qwen2.block_count": "two"}, {}, "no proper qwen2.block_count"),
        ({"qwen2.feed_forward_length": 96}, {}, "ffn_gate.weight has shape (128, 64)"),
        ({}, {"blk.0.ffn_up.scale": MODEL.tensors["output_norm.weight"]}, "'blk.0.ffn_up.scale'"),
        ({}, {"output.weight": llm.Tensor("q8_k", (1, 256), np.zeros((1, 292), np.uint8))}, "q8_k"),
    ],
)
def test_a_model_that_cannot_run_gets_one_message(run, metadata, tensors, message):
    write_gguf("model.gguf", MODEL.metadata | metadata, MODEL.tensors | tensors)
    (line,) = run("generate model.gguf -p hi", 2).stderr.splitlines()
    assert message in line


def test_a_system_message_and_variables_reach_the_template(run):
    template = "{{ raise_exception([messages[0].role, messages[0].content, think, depth, tone] | tojson) }}"
    write_gguf("model.gguf", MODEL.metadata | {"tokenizer.chat_template": template}, MODEL.tensors)
    result = run(
        "generate model.gguf -p hi --system Brief --set think=False --set depth=1e-5 --set tone=a=b", 2
    )
    assert '["system", "Brief", false, 1e-05, "a=b"]' in result.stderr


@pytest.mark.parametrize(
    "command, message",
    [
        ("generate model.gguf -p hi --raw --system Brief", "--raw leaves it out"),
        ("generate model.gguf -p hi --set think", "NAME=VALUE"),
        ("generate model.gguf -p hi --set messages=1", "NAME=VALUE"),
        ("emit --gguf model.gguf -o ptx --context 65", "holds 1 to 64 tokens"),
        ("emit rms-norm --context 8", "--context is for --gguf"),
    ],
)
def test_a_setting_that_cannot_take_effect_is_refused(run, path, command, message):
    assert message in run(command, 2).stderr


def test_an_export_takes_the_chunk_the_context_and_the_activations(run, path):
    run("emit --gguf model.gguf -o ptx --chunk 8 --context 32 --activations BF16")
    plan = json.loads(Path("ptx/plan.json").read_text())
    assert (plan["prefill"]["most_rows"], plan["most_context"]) == (8, 32)
    assert plan["buffers"]["gated_bf16"] == {"type": "bf16", "shape": ["rows", 128]}


@pytest.mark.parametrize(
    "arguments, message",
    [
        ("model.gguf --raw -p " + "x" * 65, "65 tokens, but this model's context holds 64"),
        ("model.gguf --raw -p '' --device reference", "no tokens"),
        ("model.gguf -p hi --temperature nan", "temperature must be"),
        ("model.gguf -p hi --device tpu", "reference"),
        ("absent.gguf -p hi", "cannot read absent.gguf"),
    ],
)
def test_bad_arguments_get_one_message(run, path, arguments, message):
    (line,) = run(f"generate {arguments}", 2).stderr.splitlines()
    assert message in line


@pytest.mark.skipif(sys.platform == "win32", reason="it sends a POSIX signal")
def test_ctrl_c_stops_cleanly(path):
    endless = {"qwen2.context_length": 4096}
    write_gguf(path, MODEL.metadata | endless, MODEL.tensors)
    line = f"-m ptxgen.cli generate {path} --raw -p hi -n 4000 --device reference"
    with subprocess.Popen(
        [sys.executable, *line.split()],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        cwd=Path(__file__).parents[3],
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a background shell ignores it
    ) as child:
        child.stdout.read(1)
        child.send_signal(signal.SIGINT)
        assert child.communicate()[1] == b"Interrupted.\n"
    assert child.returncode == 130


@pytest.mark.parametrize("keys, version", [({}, 1), ({"rope.scale_linear": 4.0}, 2)])
def test_the_exported_plan_runs_from_its_files_alone(run, tmp_path, keys, version):
    model = with_keys(random_model(layers=1), keys)
    write_gguf("model.gguf", model.metadata, model.tensors)
    run("emit --gguf model.gguf -o out --target sm_80")
    plan = json.loads((tmp_path / "out/plan.json").read_text())
    programs = {exported.manifest["id"]: exported.load() for exported in ptxgen.read_export("out")}
    assert {step["kernel"] for phase in ("prefill", "decode") for step in plan[phase]["steps"]} == set(
        programs
    )

    arrays = {name: model.tensors[name].data for name in plan["tensors"]}
    assert plan["version"] == version and ("constants" in plan) == (version == 2)
    arrays |= {name: np.array(values, np.float32) for name, values in plan.get("constants", {}).items()}
    for name, buffer in plan["buffers"].items():
        shape = [{"rows": 1, "context": 4}.get(extent, extent) for extent in buffer["shape"]]
        arrays[name] = np.zeros(shape, buffer["type"].replace("f", "float").replace("s", "int"))
    arrays["tokens"][:], arrays["length"][:] = 7, 1
    for step in plan["decode"]["steps"]:
        program, given = (
            programs[step["kernel"]],
            {key: arrays[name] for key, name in step["arguments"].items()},
        )
        if step["kernel"] == "decode_attention":
            given |= {name: given[name].reshape(1, -1, model.head_dim) for name in "qkvy"}
        program(device="sim", **given)
    assert (arrays["tokens"][0], arrays["length"][0]) == (forward(model, [7])[0].argmax(), 2)

    (tmp_path / "out/plan.json").write_text("{}")
    assert run("emit --gguf model.gguf -o out --check", 1).stdout.split() == [
        "changed:",
        str(Path("out/plan.json")),
    ]
