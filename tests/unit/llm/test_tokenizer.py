import json
from pathlib import Path

import pytest

from ptxgen import UsageError
from ptxgen.llm import Tokenizer
from ptxgen.llm.text.byte_level_bpe import _BYTES, _PRE_TOKENIZERS
from tests.unit.llm.models import byte_vocabulary, sentencepiece_vocabulary

tokenizers = pytest.importorskip("tokenizers")

TEXTS = [
    "x =  12",
    "Crème brûlée, nai\u0308ve Zoë's 2025 café",
    "👩‍🔬🦙 日本語 Привет",
    "def f(x):\r\n\treturn x**2  # 1e-5\n\n\n    ",
    "<|im_start|>user\nI'LL say hi<|im_end|>\n",
]
PIECES = {"▁": -9.0, "a": -9.0, "b": -9.0, "▁a": -2.0, "ab": -1.0}


def tokenizer(vocabulary=None, **changes):
    changes = {f"tokenizer.ggml.{key}": value for key, value in changes.items()}
    return Tokenizer((vocabulary or byte_vocabulary()) | changes)


def sentencepiece(pieces=PIECES, **changes):
    return tokenizer(sentencepiece_vocabulary(pieces), **changes)


def with_tokens(types):
    """The byte vocabulary with more tokens, of those types, from id 260 on."""
    vocabulary = byte_vocabulary()
    vocabulary["tokenizer.ggml.tokens"] += types
    vocabulary["tokenizer.ggml.token_type"] += types.values()
    return Tokenizer(vocabulary)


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
    tokens = sentencepiece_vocabulary(PIECES)["tokenizer.ggml.tokens"]
    ids = sentencepiece().encode("ab aé")
    assert [tokens[id] for id in ids] == ["<s>", "▁", "ab", "▁a", "<0xC3>", "<0xA9>"]


def test_sentencepiece_joins_the_leftmost_of_equal_pairs():
    """Both are of one score but different pieces, so a list of merges would prefer the lower id."""
    ours = sentencepiece({"a": 0.0, "b": 0.0, "ba": -1.0, "ab": -1.0}, add_space_prefix=False)
    assert ours.encode("aba") == [1, 262, 259]


@pytest.mark.parametrize("add_space_prefix", [True, False])
@pytest.mark.parametrize("add_bos_token", [True, False])
def test_sentencepiece_gives_back_the_text(add_bos_token, add_space_prefix):
    ours = sentencepiece(add_bos_token=add_bos_token, add_space_prefix=add_space_prefix)
    for text in ["a a", " a", "  a ", "", " ", "\na", *TEXTS]:
        assert "".join(ours.decode(ours.encode(text))) == text


def test_a_continuation_keeps_its_first_space():
    word = sentencepiece().encode("a")[1:]
    assert "".join(sentencepiece().decode(word)) == " a"
    assert "".join(sentencepiece().decode(word, continuation=False)) == "a"
    assert "".join(sentencepiece(add_bos_token=False).decode(word, continuation=True)) == " a"


def test_sentencepiece_puts_a_space_after_a_special_token():
    assert sentencepiece().encode("<s>a</s>a") == [1, 262, 2, 262]


def test_phi3s_special_tokens_take_in_the_white_space_after_them():
    assert Tokenizer(sentencepiece_vocabulary(PIECES) | {"general.name": "Phi3"}).encode("</s>\n a") == [
        1,
        2,
        262,
    ]


def test_an_eos_is_added_if_the_file_asks():
    assert sentencepiece(add_eos_token=True).encode("a") == [1, 262, 2]
    assert sentencepiece(add_eos_token=True).encode("a", add_eos=False) == [1, 262]
    assert tokenizer(add_eos_token=True).encode("hi") == [256, 259]


@pytest.mark.parametrize("kind", [1, 3, 4])
@pytest.mark.parametrize("end", ["<|end|>", "<end_of_turn>", "</s>", "<|eot_id|>", "<EOT>", "<|file_sep|>"])
def test_an_end_is_known_by_its_spelling_whatever_its_type(end, kind):
    ours = with_tokens({end: kind})
    assert ours.stop == {259, 260} and ours.encode(f"hi{end}") == [256, 260]


@pytest.mark.parametrize("role", ["eot", "eom", "fim_pad", "fim_rep", "fim_sep"])
def test_a_token_that_the_file_names_ends_an_answer(role):
    assert tokenizer(**{f"{role}_token_id": 7}).stop == {7, 259}


def test_the_end_of_the_reasoning_does_not_end_the_answer():
    assert with_tokens({"<|end|>": 3, "<|return|>": 3, "<|call|>": 3}).stop == {259, 261, 262}


def test_the_longer_of_two_special_tokens_wins_and_user_defined_ones_are_printed():
    ours = with_tokens({"ab": 4, "bcé": 4})
    assert ours.encode("abcé ab") == [97, 261, 32, 260]
    assert "".join(ours.decode([97, 261, 32, 260])) == "abcé ab"


@pytest.mark.parametrize("vocabulary, byte", [(byte_vocabulary(), 4), (sentencepiece_vocabulary(PIECES), 7)])
def test_a_character_that_the_vocabulary_cannot_spell_is_refused(vocabulary, byte):
    """SmolLM2's has no token for the byte 4."""
    vocabulary["tokenizer.ggml.tokens"][byte] = "unused"
    with pytest.raises(UsageError, match=r"cannot spell .* \(U\+0004\)"):
        Tokenizer(vocabulary).encode("a\x04b")


def test_a_negative_token_is_refused():
    with pytest.raises(UsageError, match="token -1"):
        list(tokenizer().decode([-1]))


@pytest.mark.parametrize(
    "changes, message",
    [
        ({"pre": "new"}, "pre-tokenizer 'new'"),
        ({"model": "bert"}, "'bert'"),
        ({"merges": ["no such"]}, "damaged"),
        ({"metaspace.prepend_scheme": "first"}, "prepend_scheme is 'first'"),
        ({"token_type": [1]}, "no proper tokenizer.ggml.token_type"),
        ({"tokens": [1, 2]}, "no proper tokenizer.ggml.tokens"),
    ],
)
def test_an_unknown_tokenizer_is_refused(changes, message):
    with pytest.raises(UsageError, match=message):
        tokenizer(**changes)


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


@pytest.mark.parametrize(
    "rule, words",
    [
        ("gpt-4o", "camel|Case| HTTPServer| I'LL| |123|45| ?/\n/|x"),
        ("tekken", "camel|Case| I|'LL| |1|2| ?/\n/|x"),
        ("glm4", "camelCase| I|'LL| |123|45| ?/\n|/x"),
        ("qwen35", "cafe\u0301s| |1|2| I|'LL"),
        ("deepseek-v3", "a| |123|45|日本語の|text|.com| (|\u00e9|)\n"),
    ],
)
def test_each_pre_tokenizer_finds_its_words(rule, words, monkeypatch):
    """Each word is made a token that no merge reaches, so only the right split finds it."""
    monkeypatch.setitem(_PRE_TOKENIZERS, rule, _PRE_TOKENIZERS[rule]._replace(ignore_merges=True, nfc=False))
    characters = {byte: character for character, byte in _BYTES.items()}
    expected = ["".join(characters[byte] for byte in word.encode()) for word in words.split("|")]
    tokens = list(dict.fromkeys([*_BYTES, *expected]))
    ours = tokenizer(pre=rule, tokens=tokens, merges=[], token_type=[1] * len(tokens), add_bos_token=False)
    assert [tokens[id] for id in ours.encode(words.replace("|", ""))] == expected


def test_the_marks_between_a_channel_and_its_message_are_printed():
    harmony = with_tokens({"<|channel|>": 3, "<|message|>": 3})
    assert "".join(harmony.decode([258, 260, 256, 261])) == "<|channel|>hi<|message|>"
