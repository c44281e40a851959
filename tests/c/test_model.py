"""The header's functions for a whole model, and their example. `Decoder` is the reference."""

import ctypes
import functools
import shutil
import subprocess
from dataclasses import replace

import numpy as np
import pytest

import ptxgen
from benchmarks.gguf_writer import write_gguf
from ptxgen import llm
from tests.c.c_model import CError, CModel
from tests.c.compiling import EXAMPLE, compile_c, load_library, needs_compiler, real_driver
from tests.c.simulated_driver import OUT_OF_MEMORY, IdleSimulator, SimulatedDriver
from tests.unit.cli.conftest import run  # noqa: F401 - a fixture
from tests.unit.llm.convert import FOLDER
from tests.unit.llm.models import random_model, with_keys

# ruff: noqa: F811

pytestmark = needs_compiler

INVALID_VALUE, INVALID_IMAGE, NO_BINARY_FOR_GPU, FILE_NOT_FOUND = 1, 200, 209, 301
TOKENS = np.random.default_rng(1).integers(0, 258, 700).tolist()
NAME = 'Ünï "q" \\ */ ??/ %s%n\n#error \x1b[2J\0 7'


def save(path, model, **metadata):
    return write_gguf(path, model.metadata | metadata, model.tensors)


def export(folder, model, target="sm_90a", chunk=4, **options):
    plan = llm.Plan(llm.load(save(folder / "model.gguf", model)), target, chunk)
    ptxgen.export(plan.kernels.values(), folder, header=True, plan=plan, **options)
    return folder / "model.gguf"


@functools.cache
def awkward_model():
    """It has a constant, a vector that its file holds as f16, and a name that is not C."""
    model = with_keys(random_model(context=64), {"rope.scale_linear": 2.0})
    model.metadata["general.name"] = NAME
    gamma = model.tensors["output_norm.weight"]
    model.tensors["output_norm.weight"] = llm.Tensor("f16", gamma.shape, gamma.data.astype(np.float16))
    return model


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return export(tmp_path_factory.mktemp("export"), awkward_model())


@pytest.fixture(scope="module")
def compiled(path):
    return CModel(path.parent)


@pytest.fixture
def c(compiled):
    """Its kernels do not run. Whatever a test does, the model must end with nothing."""
    yield compiled.use(IdleSimulator())
    compiled.call("unload")
    assert compiled.holds_nothing()


@pytest.fixture(scope="module")
def example(path):
    return load_library(path.parent, EXAMPLE / "generate.c", "sim", "example.so")[0]


def call_main(library, simulator, capfd, *arguments):
    """The exit status, stdout and stderr of a program that must release all that it acquires."""
    (driver := SimulatedDriver(simulator)).serve(library)
    argv = [str(argument).encode() for argument in ("generate", *arguments)]
    status = library.main(len(argv), (ctypes.c_char_p * len(argv))(*argv))
    assert not driver.errors and not driver.held
    return status, *capfd.readouterr()


def flags(sampling):
    return [word for name, value in vars(sampling).items() for word in (f"--{name.replace('_', '-')}", value)]


# The numbers.


def test_the_example_samples_the_decoders_tokens(path, example, capfd):
    """The prompt takes a whole chunk, a part of one and a decode step."""
    sampling, prompt = llm.Sampling(1.5, 50, 0.95, seed=2**40 + 1), TOKENS[:6]
    expected = list(llm.Decoder(llm.load(path), 8, "reference", chunk=4).generate(prompt, 2, sampling))
    status, out, _ = call_main(example, ptxgen.Simulator(), capfd, path, "-n", 2, *flags(sampling), *prompt)
    assert (status, list(map(int, out.split()))) == (0, expected)


MODELS = {
    "awkward": awkward_model,
    "qwen2": lambda: random_model("qwen2", formats=("q4_0", "q8_0", "f16")),
    "qwen3": lambda: random_model("qwen3", hidden=256, formats=("q4_k",), attn_v="q6_k", ffn_down="q6_k"),
}


@pytest.mark.parametrize("architecture", MODELS)
@pytest.mark.parametrize(
    "device", [pytest.param("sim", marks=pytest.mark.slow), pytest.param("cuda", marks=pytest.mark.gpu)]
)
def test_the_logits_have_the_decoders_bits(tmp_path, architecture, device):
    """The decoder goes first, which also makes a GPU's context current."""
    chunk, prefilled, steps = (4, 5, 2) if device == "sim" else (16, 41, 20)
    path = export(tmp_path, MODELS[architecture](), ptxgen.native_target(device).name, chunk)
    decoder, c = llm.Decoder(llm.load(path), 64, device, chunk, "f32"), CModel(tmp_path, device)
    decoder.prefill(TOKENS[:prefilled])
    expected = [decoder.step(token).tobytes() for token in TOKENS[prefilled:][:steps]]
    if device == "sim":
        c.use(ptxgen.Simulator())
    c.load(path, 64).step(TOKENS[-1])
    c.call("reset")
    c.prefill(TOKENS[:prefilled])
    assert [c.step(token).tobytes() for token in TOKENS[prefilled:][:steps]] == expected
    assert c.read_token() == np.frombuffer(expected[-1], np.float32).argmax()
    c.call("unload")
    assert c.holds_nothing()


@pytest.mark.parametrize("name", ["qwen35moe", "deepseek-v3", "phi3"])
@pytest.mark.parametrize(
    "device", [pytest.param("sim", marks=pytest.mark.slow), pytest.param("cuda", marks=pytest.mark.gpu)]
)
def test_views_tables_and_states(tmp_path, name, device):
    """The first sequence leaves states that the second must not see."""
    model, tokens = llm.load(FOLDER / f"{name}.gguf"), [1, 2, 3] if device == "sim" else [1, 2, 3] * 50
    decoder = llm.Decoder(model, 200, device, 4, "bf16")
    ptxgen.export(decoder.plan.kernels.values(), tmp_path, header=True, plan=decoder.plan)
    decoder.prefill(tokens)
    expected, c = decoder.step(4).tobytes(), CModel(tmp_path, device)
    if device == "sim":
        c.use(ptxgen.Simulator())
    c.load(model.path, 200).step(5)
    c.call("reset")
    c.prefill(tokens)
    assert c.step(4).tobytes() == expected
    c.call("unload")


def generated_by_the_command(run, monkeypatch, arguments):
    """The prompt's ids and the new ones. The command prints only text, which hides control tokens."""
    seen, generate = [], llm.Decoder.generate

    def recording(decoder, prompt, *settings):
        seen.extend([prompt, list(generate(decoder, prompt, *settings))])
        return iter(seen[1])

    monkeypatch.setattr(llm.Decoder, "generate", recording)
    run(f"generate model.gguf {arguments}")
    return seen


@pytest.mark.slow
def test_the_example_gives_the_tokens_of_ptxgen_generate(run, monkeypatch, tmp_path, capfd):
    """Of the two targets, the header takes the one that the decoder does."""
    pytest.importorskip("tokenizers")
    path = save(tmp_path / "model.gguf", random_model())
    run("emit --gguf model.gguf -o . --header --target sm_80,sm_90a")
    prompt, expected = generated_by_the_command(run, monkeypatch, "-p hi! -n 4 --device sim")
    library, _ = load_library(tmp_path, EXAMPLE / "generate.c", "sim")
    status, out, _ = call_main(library, ptxgen.Simulator(), capfd, path, "-n", 4, *prompt)
    assert (status, list(map(int, out.split()))) == (0, expected) and len(expected) == 4


@pytest.mark.gpu
def test_the_example_gives_the_tokens_of_ptxgen_generate_on_the_gpu(run, monkeypatch, tmp_path):
    """The export has the chunk and the activations that the command chooses for this prompt."""
    pytest.importorskip("tokenizers")
    save(tmp_path / "model.gguf", random_model(hidden=256, context=1024, formats=("q4_k", "q6_k")))
    cubins = bool(ptxgen.find_ptxas())
    settings = "--chunk 1024 --activations bf16" + " --cubin" * cubins
    run(f"emit --gguf model.gguf -o . --header --target sm_80,native {settings}")
    compile_c(tmp_path, "-O2", EXAMPLE / "generate.c", real_driver(), "-o", "generate")
    text = "".join(chr(ord("a") + token % 26) for token in TOKENS)
    for sampling in (llm.Sampling(seed=0), llm.Sampling(0.9, 40, 0.9, seed=7)):
        options = ["-n", "100", *map(str, flags(sampling))]
        with monkeypatch.context() as patch:
            prompt, expected = generated_by_the_command(run, patch, f"--raw -p {text} {' '.join(options)}")
        for images in [[], ["--cubins", "."]][: 1 + cubins]:
            command = ["./generate", "model.gguf", *options, *images, *map(str, prompt)]
            done = subprocess.run(command, capture_output=True, text=True, timeout=300)
            assert done.returncode == 0, done.stderr
            assert list(map(int, done.stdout.split())) == expected and len(set(expected)) > 1
            print(done.stderr, end="")


# What the host does.


def test_a_token_costs_one_graph_launch_and_one_copy(c, path):
    c.load(path)
    assert c.driver.launches and all(launch.dependent for launch in c.driver.launches)
    c.call("decode", 7)
    c.driver.calls.clear()
    c.call("decode", c.read_token())
    assert c.driver.calls == ["cuMemcpyDtoHAsync_v2", "cuStreamSynchronize", "cuGraphLaunch"]


@pytest.mark.parametrize("between", ["nothing", "prefill", "reset", "decode"])
def test_a_token_is_copied_unless_it_is_the_one_on_the_gpu(c, path, between):
    c.load(path).call("decode", 7)
    token = c.read_token() + (between == "nothing")
    actions = {"prefill": lambda: c.prefill([1]), "reset": lambda: c.call("reset")}
    actions |= {"decode": lambda: c.call("decode", token), "nothing": lambda: None}
    actions[between]()
    c.driver.calls.clear()
    c.call("decode", token)
    assert c.driver.calls.count("cuMemcpyHtoDAsync_v2") == 2


def test_the_example_stops_at_a_stop_token_and_at_the_end_of_the_context(c, path, example, capfd):
    """With kernels that do not run, a decode step gives back the token that it was given."""
    stop = llm.Tokenizer(awkward_model().metadata).stop
    assert {token for token in range(-1, 261) if c.is_stop(token)} == stop
    assert call_main(example, IdleSimulator(), capfd, path, 1, *stop)[:2] == (0, "")
    assert call_main(example, IdleSimulator(), capfd, path, *[5] * 62)[:2] == (0, "5\n" * 3)


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        ([1] * 65, 1, "the prompt has 65 tokens, but this model's context holds 64"),
        (["--top-p", 2, 1], 1, "top_p must be from 0 to 1, not 2"),
        ([260], 2, "'260' is not an integer from 0 to 259"),
        (["--temperature", "hot", 1], 2, "'hot' is not a number"),
        (["--fast", 1], 2, "no option --fast"),
        ([1, "-n"], 2, "usage:"),
        ([], 2, "usage:"),
    ],
)
def test_the_example_refuses_bad_arguments(path, example, capfd, arguments, status, message):
    result = call_main(example, IdleSimulator(), capfd, path, *arguments)
    assert result[:2] == (status, "") and message in result[2]


def test_a_refused_call_changes_nothing(c, path):
    c.load(path, 8).prefill([1] * 5)
    refusals = {
        "context of 8 tokens holds 5, and has no room for 4 more": lambda: c.prefill([1] * 4),
        f"no room for {2**64 - 1} more": lambda: c.call("prefill", None, -1),
        "token 260 is not one of the model's 260": lambda: c.prefill([1, 260]),
        "token -1 is not": lambda: c.step(-1),
        "nothing to read": c.read_token,
        "temperature must be from 0 to 1000, not nan": lambda: c.call("set_sampling", np.nan, 0, 1, 0),
        "top_k must": lambda: c.call("set_sampling", 1, -1, 1, 0),
        "seed must": lambda: c.call("set_sampling", 1, 0, 1, -1),
    }
    c.driver.calls.clear()
    for message, call in refusals.items():
        with pytest.raises(CError, match=message):
            call()
    assert not c.driver.calls and (c.members.position, c.members.context) == (5, 8)
    c.prefill([])
    c.prefill([1] * 3)
    with pytest.raises(CError, match="holds 8, and has no room for 1 more"):
        c.step(1)
    c.call("unload")
    for call in (c.read_logits, lambda: c.step(1), lambda: c.prefill([]), lambda: c.call("reset")):
        with pytest.raises(CError, match="not loaded"):
            call()


def refusal(c, *arguments, **options):
    with pytest.raises(CError) as error:
        c.load(*arguments, **options)
    assert c.holds_nothing()
    return error.value.args


@pytest.mark.parametrize("context", [-1, 0, 65])
def test_a_context_out_of_range_is_refused(c, path, context):
    message = f"this model's context holds 1 to 64 tokens, not {context}."
    assert refusal(c, path, context) == (message, INVALID_VALUE)


def test_another_file_is_refused_before_the_gpu_is_touched(c, path, tmp_path):
    model, tuned = awkward_model(), dict(awkward_model().tensors)
    tuned["blk.1.ffn_up.weight"] = tuned["blk.0.ffn_up.weight"]
    (tmp_path / "text").write_text("version https://git-lfs.github.com/spec/v1\n")
    files = {
        "its metadata differs": save(tmp_path / "theta", model, **{"llama.rope.freq_base": 501.0}),
        "its blk.1.ffn_up.weight differs": write_gguf(tmp_path / "tuned", model.metadata, tuned),
        "is not a GGUF file": tmp_path / "text",
        "Is a directory": tmp_path,
    }
    for cause, other in files.items():
        message, _ = refusal(c, other)
        assert cause in message and str(other) in message
    assert refusal(c, tmp_path / "absent")[1] == FILE_NOT_FOUND
    assert not c.driver.calls


def test_the_models_name_stays_text(c, path, tmp_path):
    message, _ = refusal(c, save(tmp_path / "other.gguf", random_model("qwen2")))
    assert 'the file of Ünï "q" \\ */ ??/ %s%n?#error ?[2J? 7 that' in message
    assert (path.parent / "kernels.h").read_bytes().isascii()


def test_a_file_cut_anywhere_is_refused(c, path, tmp_path):
    whole = path.read_bytes()
    for length in [0, 3, *range(4, len(whole), 1499), len(whole) - 1]:
        (tmp_path / "cut.gguf").write_bytes(whole[:length])
        message, result = refusal(c, tmp_path / "cut.gguf")
        assert result == INVALID_IMAGE and ("is truncated" if length > 3 else "not a GGUF file") in message


def test_a_gpu_that_runs_no_target_is_refused(c, path):
    message, result = refusal(c.use(IdleSimulator(capability=(10, 0))), path)
    assert result == NO_BINARY_FOR_GPU and "compute capability 10.0, cannot run sm_90a" in message


def test_a_kernel_that_gets_no_cta_is_refused(c, path):
    c.driver.device.resident_clusters = lambda function, launch: 0
    assert "cannot load the PTX of embedding-q8_0 for sm_90a" in refusal(c, path)[0]


def test_too_little_memory_says_how_much_is_needed(c, path):
    c.load(path).call("unload")
    allocations = [index for index, name in enumerate(c.driver.calls) if name == "cuMemAlloc_v2"]
    for index, name in [(0, "the weights"), (1, "tokens"), (19, "gated")]:
        c.use(IdleSimulator()).driver.failing_call = allocations[index]
        assert refusal(c, path) == (
            f"cannot allocate {name} on the GPU: out of memory. The weights take 0.00 GB, and the KV cache "
            "and other buffers 0.00 GB for a context of 16 tokens.",
            OUT_OF_MEMORY,
        )


@pytest.mark.parametrize("every", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_any_call_to_the_driver_may_fail(c, path, every):
    """The quick form takes the first and last call of each function."""

    def session():
        c.load(path).prefill([1] * 5)
        c.step(1)

    session()
    calls = list(c.driver.calls)
    c.call("unload")
    ends = {end for name in calls for end in (calls.index(name), len(calls) - 1 - calls[::-1].index(name))}
    for index in range(len(calls)) if every else sorted(ends):
        c.use(IdleSimulator()).driver.failing_call = index
        with pytest.raises(CError, match=r"cannot .*: out of memory") as error:
            session()
        assert error.value.args[1] == OUT_OF_MEMORY
        if c.members.context:  # the load succeeded
            c.call("unload")
        assert c.holds_nothing(), calls[index]


def test_any_allocation_on_the_host_may_fail(c, path):
    count, failing = c.variable("host_allocations"), c.variable("failing_allocation")
    count.value = 0
    c.load(path).call("unload")
    assert count.value
    for index in range(count.value):
        count.value, failing.value = 0, index
        assert refusal(c, path) == ("cannot load the model: the host is out of memory.", OUT_OF_MEMORY)
    failing.value = -1


def test_cubins_need_a_header_that_was_emitted_with_them(c, path):
    assert "without --cubin" in refusal(c, path, cubins=path.parent)[0]


@pytest.mark.slow
@pytest.mark.ptxas
def test_only_the_headers_own_cubins_are_loaded(tmp_path):
    path = export(tmp_path, random_model(layers=1), cubins=True)
    c, cubins = CModel(tmp_path).use(IdleSimulator()), sorted(tmp_path.glob("*.cubin"))
    c.driver.cubins = {each.read_bytes(): each.with_suffix(".ptx").read_bytes() + b"//" for each in cubins}
    c.load(path, cubins=tmp_path).call("unload")
    assert [ptx[-2:] for ptx in c.driver.device.loaded] == ["//"] * len(cubins)
    whole = cubins[-1].read_bytes()
    for damaged in (whole[:-1], whole[:-1] + bytes([whole[-1] ^ 1])):
        cubins[-1].write_bytes(damaged)
        assert f"{cubins[-1]} is not the cubin" in refusal(c, path, cubins=tmp_path)[0]
    cubins[-1].unlink()
    assert refusal(c, path, cubins=tmp_path)[1] == FILE_NOT_FOUND


@pytest.mark.slow
def test_the_best_target_that_runs_is_taken(tmp_path):
    plan = llm.Plan(llm.load(path := save(tmp_path / "model.gguf", random_model(layers=1))), chunk=4)
    targets = ("sm_80", "sm_90a", "sm_89")
    requests = [replace(request, target=target) for target in targets for request in plan.kernels.values()]
    ptxgen.export(requests, tmp_path, header=True, plan=plan)
    c = CModel(tmp_path)
    for capability, target in [((8, 6), "sm_80"), ((8, 9), "sm_89"), ((9, 0), "sm_90a"), ((12, 0), "sm_89")]:
        c.use(IdleSimulator(capability=capability)).load(path).call("unload")
        assert [f".target {target}\n" in ptx for ptx in c.driver.device.loaded] == [True] * len(plan.kernels)
    assert "cannot run sm_90a or sm_89 or sm_80" in refusal(c.use(IdleSimulator(capability=(7, 5))), path)[0]


@pytest.mark.slow
def test_metadata_and_tensors_larger_than_the_staging_buffer_arrive_whole(tmp_path):
    model, rng = random_model(layers=1), np.random.default_rng(0)
    data = rng.standard_normal((40_000, 64), np.float32)
    model.tensors["token_embd.weight"] = model.tensors["output.weight"] = llm.Tensor("f32", data.shape, data)
    model.metadata["general.description"] = "long " * 2_000_000
    path, c = export(tmp_path, model), CModel(tmp_path).use(IdleSimulator())
    address, nbytes = next(iter(c.load(path).driver.allocations.items()))
    c.driver.device.download(address, pool := np.empty(nbytes, np.uint8))
    assert pool.tobytes().count(data.tobytes()) == 2


# The text.


@pytest.mark.parametrize("level", ["-O0", pytest.param("-O2", marks=pytest.mark.slow)])
@pytest.mark.parametrize(("compiler", "standard"), [("cc", "c11"), ("c++", "c++11")])
def test_the_header_compiles_cleanly_beside_another(path, tmp_path, compiler, standard, level):
    """Some warnings come only from the optimiser."""
    if not shutil.which(compiler):
        pytest.skip(f"needs {compiler}")
    ptxgen.export_kernel(ptxgen.build("Silu"), tmp_path / "silu.h", header=True)
    includes = '#include "silu.h"\n#include "kernels.h"\n#include "generate.c"\n'
    (tmp_path / "both.c").write_text(includes)
    options = ["-I", path.parent, "-I", EXAMPLE, level, "-c" if level == "-O2" else "-fsyntax-only"]
    language = ["-x", "c++"] * (compiler == "c++")
    compile_c(tmp_path, *options, *language, "both.c", compiler=compiler, standard=standard)
