import json
from pathlib import Path

import pytest

from ptxgen import UsageError
from ptxgen.llm import Tokenizer
from tests.unit.llm.models import byte_vocabulary

tokenizers = pytest.importorskip("tokenizers")

TEXTS = [
    "x =  12",
    "Crème brûlée, nai\u0308ve Zoë's 2025 café",
    "👩‍🔬🦙 日本語 Привет",
    "def f(x):\r\n\treturn x**2  # 1e-5\n\n\n    ",
    "<|im_start|>user\nI'LL say hi<|im_end|>\n",
]


def tokenizer(**changes):
    return Tokenizer(byte_vocabulary() | {f"tokenizer.ggml.{key}": value for key, value in changes.items()})


@pytest.mark.parametrize("text", TEXTS[:4])
def test_text_survives_streaming(text):
    assert "".join(tokenizer().decode(tokenizer().encode(text))) == text


@pytest.mark.parametrize(
    "rule, text, ids",
    [
        ("smollm", "12hi", [49, 50, 256]),
        ("gpt-2", "12hi", [257, 256]),
        ("llama-bpe", "0012 12", [258, 48, 48, 49, 50, 32, 257]),
        ("qwen2", "12e\u0301", [49, 50, 0xC3, 0xA9]),
    ],
)
def test_the_rule_decides_the_words(rule, text, ids):
    assert tokenizer(pre=rule).encode(text) == ids


@pytest.mark.parametrize("rule, spaces", [("smollm", [260]), ("gpt-2", [32, 32])])
def test_smollm_keeps_the_spaces_before_a_number_together(rule, spaces):
    vocabulary, space = byte_vocabulary(), "\u0120"
    ours = tokenizer(
        pre=rule,
        tokens=[*vocabulary["tokenizer.ggml.tokens"], 2 * space],
        token_type=[*vocabulary["tokenizer.ggml.token_type"], 1],
        merges=[f"{space} {space}"],
    )
    assert ours.encode("x =  12") == [*b"x =", *spaces, *b"12"]


def test_control_tokens_are_read_whole_and_not_printed():
    ids = tokenizer(add_bos_token=True).encode("<|im_start|>hi<|im_end|>")
    assert ids == [258, 256, 259]
    assert "".join(tokenizer().decode([*ids, 300])) == "hi"
    assert tokenizer().stop == {259}


def test_sentencepiece_joins_the_best_pair_first_and_falls_back_to_bytes():
    pieces = {"▁": -9.0, "a": -9.0, "b": -9.0, "▁a": -2.0, "ab": -1.0}
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *pieces]
    spm = tokenizer(
        model="llama",
        tokens=tokens,
        scores=[0.0] * 259 + list(pieces.values()),
        token_type=[2, 3, 3] + [6] * 256 + [1] * 5,
        bos_token_id=1,
    )
    ids = spm.encode("ab aé")
    assert [tokens[id] for id in ids] == ["<s>", "▁", "ab", "▁a", "<0xC3>", "<0xA9>"]
    assert "".join(spm.decode(ids)) == " ab aé"


@pytest.mark.parametrize(
    "changes, message",
    [({"pre": "new"}, "rule 'new'"), ({"model": "bert"}, "'bert'"), ({"merges": ["no such"]}, "damaged")],
)
def test_an_unknown_tokenizer_is_refused(changes, message):
    with pytest.raises(UsageError, match=message):
        tokenizer(**changes)


def test_a_message_is_text_to_the_template():
    text = tokenizer().chat([{"role": "user", "content": "{{ 1 + 1 }}"}])
    assert text == "<|im_start|>{{ 1 + 1 }}<|im_end|><|im_start|>"


@pytest.mark.parametrize(
    "template", ["{{ messages.__class__.__name__ }}", "{% if %}", "{{ raise_exception('no') }}"]
)
def test_a_template_that_leaves_the_sandbox_or_fails_is_refused(template):
    with pytest.raises(UsageError, match="--raw"):
        Tokenizer(byte_vocabulary() | {"tokenizer.chat_template": template}).chat([])


@pytest.mark.slow
def test_ids_are_those_of_smollms_own_tokenizer():
    """Its `tokenizer.json` itself: `AutoTokenizer` leaves out the rule that splits digits."""
    hub = pytest.importorskip("huggingface_hub")
    try:
        path = hub.hf_hub_download("HuggingFaceTB/SmolLM2-135M-Instruct", "tokenizer.json")
    except OSError:
        pytest.skip("the model cannot be downloaded")
    theirs = tokenizers.Tokenizer.from_file(path)
    theirs = theirs.compile() if hasattr(theirs, "compile") else theirs
    described = json.loads(Path(path).read_bytes())
    model, control = described["model"], {token["id"] for token in described["added_tokens"]}
    tokens = sorted(model["vocab"], key=model["vocab"].get)
    types = [3 if id in control else 1 for id in range(len(tokens))]
    ours = tokenizer(tokens=tokens, merges=model["merges"], token_type=types)
    assert [ours.encode(text) for text in TEXTS] == [theirs.encode(text).ids for text in TEXTS]
