import threading
from unittest import mock

import numpy as np
import pytest

import ptxgen
from ptxgen.llm import Decoder, Sampling, Tensor
from tests.unit.llm.models import decoded, dequantised, divergence, forward, random_model

TOKENS = np.random.default_rng(1).integers(0, 260, 200).tolist()
MODELS = {
    "llama": {},
    "qwen2": {"formats": ("q4_0", "q8_0", "f16")},
    "qwen3": {"hidden": 256, "formats": ("q4_k",), "attn_v": "q6_k", "ffn_down": "q6_k"},
}


@pytest.fixture(scope="module")
def decoder():
    return Decoder(random_model(), 12, "reference", chunk=4)


@pytest.mark.parametrize("architecture", MODELS)
def test_the_references_give_the_models_logits(architecture):
    model = random_model(architecture, **MODELS[architecture])
    got = decoded(Decoder(model, 40, "reference", chunk=8), TOKENS[:40], prefilled=19)
    assert divergence(forward(model, TOKENS[:40])[19:], got) < 1e-5


def test_a_model_too_large_to_decode_at_once_gives_the_same_logits(monkeypatch):
    monkeypatch.setattr("ptxgen.llm.backends._MAX_DECODED_BYTES", 0)
    model = random_model()
    got = decoded(Decoder(model, 6, "reference", chunk=4), TOKENS[:6], prefilled=5)
    assert divergence(forward(model, TOKENS[:6])[5:], got) < 1e-5


@pytest.mark.parametrize(
    "architecture", ["llama", *(pytest.param(name, marks=pytest.mark.slow) for name in ("qwen2", "qwen3"))]
)
def test_the_kernels_generate_in_the_simulator(architecture):
    model = random_model(architecture, **MODELS[architecture])
    decoder = Decoder(model, 8, "sim", chunk=4)
    tokens = TOKENS[:6] + list(decoder.generate(TOKENS[:6], 2))
    last = decoder.step(tokens[-1])
    expected = forward(model, tokens)
    assert tokens[6:] == expected[5:7].argmax(-1).tolist()
    assert divergence(expected[-1], last) < 1e-4


@pytest.mark.parametrize("peak", [26_000, 1e6])
def test_the_residual_stream_is_kept_in_f32(peak, device):
    """SmolLM2's reaches 26,000. The norms undo the gain that all the stream's writers get here."""
    model = random_model()
    weights = dequantised(model)
    gain = peak / np.abs(weights["token_embd.weight"][TOKENS[:4]]).max()
    for name, w in weights.items():
        if name.split(".")[-2] in ("token_embd", "attn_output", "ffn_down"):
            model.tensors[name] = Tensor("q8_0", w.shape, ptxgen.FORMATS["q8_0"].encode(gain * w))
    got = decoded(Decoder(model, 4, device, 4, "f32"), TOKENS[:4], prefilled=3)
    assert divergence(forward(model, TOKENS[:4])[3:], got) < 1e-4


@pytest.mark.gpu
@pytest.mark.parametrize("architecture", MODELS)
def test_the_kernels_generate_on_a_gpu(architecture):
    model = random_model(architecture, **MODELS[architecture])
    decoder, expected = Decoder(model, 200, "cuda", 64, "f32"), forward(model, TOKENS)
    assert divergence(expected, decoded(decoder, TOKENS)) < 1e-4
    assert divergence(expected[150:], decoded(decoder, TOKENS, prefilled=150)) < 1e-4
    new = list(decoder.generate(TOKENS[:70], 50))
    logits = forward(model, TOKENS[:70] + new)[69:-1]
    assert np.all(logits[range(50), new] > logits.max(-1) - 0.05)
    # The GPU has run one step past a stop, and the sequence goes on as if it had not.
    kept = list(decoder.generate(TOKENS[:70], 50, stop={new[20]}))
    assert kept == new[: new.index(new[20])] and decoder.position == 70 + len(kept)
    assert divergence(forward(model, [*TOKENS[:70], *kept, 7])[-1], decoder.step(7)) < 1e-4


def test_generation_is_greedy_and_ends_with_the_context(decoder):
    new = list(decoder.generate(TOKENS[:9], 100))
    assert new == forward(random_model(), TOKENS[:9] + new[:-1])[8:].argmax(-1).tolist()
    assert len(new) == 4 and decoder.position == 12
    assert list(decoder.generate(TOKENS[:9], 100, stop={new[2]})) == new[: new.index(new[2])]
    assert list(decoder.generate(TOKENS[:9], 0)) == []


def test_no_step_is_left_running_after_a_stop(decoder, monkeypatch):
    """The caller may go on in another stream, which would not wait for it."""
    new, events = list(decoder.generate(TOKENS[:4], 3)), []
    decode, take = decoder._decode, decoder._take_token

    def take_token():
        wait, steps = take(), events.count("step")
        return lambda: events.append(steps) or wait()

    monkeypatch.setattr(decoder._backend, "is_async", True)
    monkeypatch.setattr(decoder, "_decode", lambda: events.append("step") or decode())
    monkeypatch.setattr(decoder, "_take_token", take_token)
    assert list(decoder.generate(TOKENS[:4], 3, stop={new[0]})) == [] and decoder.position == 4
    assert events[-1] == events.count("step") == 2


def test_an_interrupted_upload_does_not_wait_for_every_kernel(monkeypatch):
    compiled, never = [], threading.Event()
    monkeypatch.setattr("ptxgen.llm.decoder._COMPILING_THREADS", 1)
    monkeypatch.setattr(Decoder, "_compile", lambda *arguments: compiled.append(never.wait(0.2)))
    with pytest.raises(KeyboardInterrupt):
        Decoder(random_model(), 8, "sim", chunk=4, on_upload=mock.Mock(side_effect=KeyboardInterrupt))
    assert len(compiled) < 5


def test_a_seed_decides_the_draws(decoder):
    first, again, other = (list(decoder.generate([1], 10, Sampling(2.0, seed=seed))) for seed in (1, 1, 2))
    assert first == again != other


@pytest.mark.parametrize(
    "prompt, message", [([], "no tokens"), ([0] * 13, "13 tokens do not fit"), ([260], "token 260")]
)
def test_a_bad_prompt_is_refused(decoder, prompt, message):
    with pytest.raises(ptxgen.UsageError, match=message):
        next(decoder.generate(prompt, 1))


def test_too_little_memory_says_how_much_is_needed():
    class Full(ptxgen.Simulator):
        def allocate(self, nbytes, label="", *, constant=False):
            raise ptxgen.DeviceError("out of memory.")

    with pytest.raises(ptxgen.DeviceError, match=r"weights \(.* GB\) and KV cache \(.* GB\).*out of memory"):
        Decoder(random_model(), 8, Full())


@pytest.mark.parametrize("position", [-2, 5])
def test_a_position_that_was_never_reached_is_refused(decoder, position):
    decoded(decoder, TOKENS[:4], prefilled=3)
    decoder.position = position
    with pytest.raises(ptxgen.UsageError, match="4 tokens were added"):
        decoder.step(1)


@pytest.mark.parametrize("where", ["reference", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_hidden_layer_may_exceed_f16_beside_f16_weights(where):
    model = random_model(formats=("f16",))
    up = model.tensors["blk.0.ffn_up.weight"]
    model.tensors["blk.0.ffn_up.weight"] = Tensor("f16", up.shape, up.data * np.float16(2**15))
    with mock.patch("ptxgen.llm.backends._MAX_DECODED_BYTES", 0):
        got = decoded(Decoder(model, 6, where, 4, "bf16"), TOKENS[:6], prefilled=4)
    assert divergence(forward(model, TOKENS[:6])[4:], got) < 1e-3
