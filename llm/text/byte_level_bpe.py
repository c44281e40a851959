"""Byte-level BPE, as in GPT-2: a pre-tokenizer splits text into words, and merges join each word's bytes."""

import json
import unicodedata
from typing import Any, NamedTuple

from ptxgen import UsageError
from ptxgen.llm.gguf_file import Metadata
from ptxgen.llm.text.errors import missing, unspellable

# Byte-level vocabularies spell each byte as a printable character.
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_BYTES = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(256 + index): byte for index, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))
}


class _PreTokenizer(NamedTuple):
    """How a byte-level tokenizer splits text into the words that it then merges."""

    patterns: tuple[str, ...]
    ignore_merges: bool = False
    """A word that is in the vocabulary is taken as it is, whatever the merges would make of it."""
    nfc: bool = False
    """Whether text is first normalised to Unicode NFC."""
    adds_bos: bool = False


_CONTRACTIONS, _LEAD = "(?i:'s|'t|'re|'ve|'m|'ll|'d)", r"[^\r\n\p{L}\p{N}]?"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"


def _words(digits: str, letter: str = r"\p{L}") -> str:
    return rf"{_CONTRACTIONS}|{_LEAD}[{letter}]+|{digits}| ?[^\s{letter}\p{{N}}]+[\r\n]*|{_SPACES}"


def _cased_words(digits: str, ending: str = "") -> str:
    """A capital after a small letter starts a new word."""
    upper, lower = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
    words = f"{_LEAD}{upper}*{lower}+{ending}|{_LEAD}{upper}+{lower}*{ending}"
    return rf"{words}|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"


_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_LLAMA3 = _PreTokenizer((_words(r"\p{N}{1,3}"),), ignore_merges=True, adds_bos=True)
_QWEN2 = _PreTokenizer((_words(r"\p{N}"),), nfc=True)
_DEEPSEEK_WORDS = (
    r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|" + _SPACES
)
_PRE_TOKENIZERS = {
    "gpt-2": _PreTokenizer((_GPT2,)),
    "smollm": _PreTokenizer((r"\p{N}", _GPT2)),
    **dict.fromkeys(("llama-bpe", "llama-v3", "llama3"), _LLAMA3),
    **dict.fromkeys(("qwen2", "deepseek-r1-qwen"), _QWEN2),
    "qwen35": _PreTokenizer((_words(r"\p{N}", r"\p{L}\p{M}"),)),
    "dbrx": _PreTokenizer(_LLAMA3.patterns),
    "glm4": _LLAMA3._replace(adds_bos=False),
    "gpt-4o": _PreTokenizer((_cased_words(r"\p{N}{1,3}", f"{_CONTRACTIONS}?"),)),
    "tekken": _PreTokenizer((_cased_words(r"\p{N}"),), ignore_merges=True, adds_bos=True),
    "deepseek-v3": _PreTokenizer((r"\p{N}{1,3}", "[\u4e00-\u9fa5\u3040-\u30ff]+", _DEEPSEEK_WORDS)),
}


class ByteLevelBpe:
    adds_space = False

    def __init__(self, metadata: Metadata, ids: dict[str, int]) -> None:
        name = metadata.read("tokenizer.ggml.pre", str)
        if name not in _PRE_TOKENIZERS:
            raise UsageError(
                f"the pre-tokenizer {name!r:.40} is unknown, and a guess gives wrong tokens. "
                f"The known ones are: {', '.join(_PRE_TOKENIZERS)}."
            )
        metadata.read_one_of("tokenizer.ggml.metaspace.prepend_scheme", "never")
        self._pre = _PRE_TOKENIZERS[name]
        self.adds_bos = self._pre.adds_bos
        self._absent_bytes = {byte for character, byte in _BYTES.items() if character not in ids}
        merges = metadata.read("tokenizer.ggml.merges", list)
        try:
            self._tokenizer = self._build(ids, merges)
        except ImportError:
            raise missing("tokenizers") from None
        except Exception as error:  # `tokenizers` raises nothing narrower
            raise UsageError(f"the model's vocabulary is damaged: {error!s:.200}.") from None

    def encode(self, text: str) -> list[int]:
        """The ids of a text that has no special tokens."""
        if self._absent_bytes:  # `tokenizers` would silently drop bytes that have no token
            for character in dict.fromkeys(unicodedata.normalize("NFC", text) if self._pre.nfc else text):
                if not self._absent_bytes.isdisjoint(character.encode()):
                    raise unspellable(character)
        ids: list[int] = self._tokenizer.encode(text).ids
        return ids

    def to_bytes(self, token: str) -> bytes:
        spelt = all(character in _BYTES for character in token)
        return bytes(_BYTES[character] for character in token) if spelt else token.encode()

    def _build(self, ids: dict[str, int], merges: list[str]) -> Any:
        """Build it from `tokenizer.json` text, which is more stable across releases than the classes are."""
        from tokenizers import Tokenizer

        splits = [
            {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
            for pattern in self._pre.patterns
        ]
        to_bytes = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
        description: dict[str, Any] = {
            "version": "1.0",
            "added_tokens": [],
            "normalizer": {"type": "Sequence", "normalizers": [{"type": "NFC"}]} if self._pre.nfc else None,
            "pre_tokenizer": {"type": "Sequence", "pretokenizers": [*splits, to_bytes]},
            "model": {
                "type": "BPE",
                "vocab": ids,
                "merges": [merge.split(" ") for merge in merges],
                "ignore_merges": self._pre.ignore_merges,
            },
        }
        tokenizer = Tokenizer.from_str(json.dumps(description))
        return tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer  # from release 1.0 on
