"""Text to tokens and back, from the vocabulary and chat template in a model's own file."""

import codecs
import json
import re
import time
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple, NoReturn

from ptxgen import UsageError
from ptxgen.llm.gguf_file import Metadata, missing

_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED, _UNUSED, _BYTE = range(1, 7)
_ENDS = {"<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|endoftext|>", "<|end_of_text|>"}
_SPACE = "\u2581"

# Byte-level vocabularies spell each byte as a printable character.
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_BYTES = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(256 + index): byte for index, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))
}

_Parts = tuple[list[Any], list[Any], dict[str, Any]]
"""The normalizers, the pre-tokenizers and the model's settings."""


class _Rule(NamedTuple):
    """How a byte-level tokenizer splits text into the words that it then merges."""

    patterns: tuple[str, ...]
    whole_words: bool = False
    """A word that is in the vocabulary is taken as it is, whatever the merges would make of it."""
    composes: bool = False
    adds_bos: bool = False


def _words(digits: str) -> str:
    contractions, letters = "(?i:'s|'t|'re|'ve|'m|'ll|'d)", r"[^\r\n\p{L}\p{N}]?\p{L}+"
    return rf"{contractions}|{letters}|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"


_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_LLAMA3 = _Rule((_words(r"\p{N}{1,3}"),), whole_words=True, adds_bos=True)
_QWEN2 = _Rule((_words(r"\p{N}"),), composes=True)
_RULES = {
    "gpt-2": _Rule((_GPT2,)),
    "smollm": _Rule((r"\p{N}", _GPT2)),
    **dict.fromkeys(("llama-bpe", "llama-v3", "llama3"), _LLAMA3),
    **dict.fromkeys(("qwen2", "deepseek-r1-qwen"), _QWEN2),
}


class Tokenizer:
    def __init__(self, metadata: Mapping[str, Any]) -> None:
        self._metadata = Metadata(metadata)
        kind = self._read("model", str)
        if kind not in ("gpt2", "llama"):
            raise UsageError(f"the tokenizer {kind!r:.40} is neither byte-level BPE nor SentencePiece.")
        self._byte_level = kind == "gpt2"
        self._tokens: list[str] = self._read("tokens", list)
        self._types: list[int] = self._read("token_type", list, [_NORMAL] * len(self._tokens))
        self._adds_bos = self._read("add_bos_token", bool, not self._byte_level or self._rule().adds_bos)
        try:
            self._tokenizer = self._build()
        except ImportError:
            raise missing("tokenizers") from None
        except Exception as error:  # `tokenizers` raises nothing narrower
            raise UsageError(f"the model's vocabulary is damaged: {error!s:.200}.") from None
        self.template: str = self._metadata.read("tokenizer.chat_template", str, "")
        named = [self._special(name) for name in ("eos", "eot", "eom")]
        self.stop = {i for i, token in enumerate(self._tokens) if token in _ENDS or i in named}
        """The tokens that end an answer."""

    def encode(self, text: str) -> list[int]:
        """With a start token first, if the model wants one."""
        try:
            text.encode()
        except UnicodeEncodeError:
            raise UsageError("the prompt is not valid UTF-8.") from None
        ids: list[int] = self._tokenizer.encode(text).ids
        bos = self._special("bos")
        return [bos, *ids] if self._adds_bos and bos is not None and ids[:1] != [bos] else ids

    def decode(self, tokens: Iterable[int]) -> Iterator[str]:
        """Each token's text as it comes. A character that spans several comes with the last."""
        return codecs.iterdecode(map(self._bytes, tokens), "utf-8", "replace")

    def chat(self, messages: list[dict[str, str]]) -> str:
        """The text that asks for the next message. The template is the file's, so it is sandboxed."""
        try:
            from jinja2.sandbox import ImmutableSandboxedEnvironment
        except ImportError:
            raise missing("jinja2") from None

        def refuse(message: str) -> NoReturn:
            raise ValueError(message)

        sandbox = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        sandbox.filters["tojson"] = lambda value, indent=None: json.dumps(
            value, ensure_ascii=False, indent=indent
        )
        names = {f"{name}_token": self._special(name) for name in ("bos", "eos")}
        try:
            return sandbox.from_string(self.template).render(
                {name: "" if id is None else self._tokens[id] for name, id in names.items()},
                messages=messages,
                add_generation_prompt=True,
                raise_exception=refuse,
                strftime_now=time.strftime,
            )
        except Exception as error:  # a template is a program, and may fail in any way
            raise UsageError(f"the model's chat template failed: {error!s:.200}. Use --raw.") from None

    def _read(self, key: str, kind: type, default: Any = None) -> Any:
        return self._metadata.read(f"tokenizer.ggml.{key}", kind, default)

    def _special(self, name: str) -> int | None:
        id: int = self._read(f"{name}_token_id", int, -1)
        return id if 0 <= id < len(self._tokens) else None

    def _rule(self) -> _Rule:
        name = self._read("pre", str)
        if name not in _RULES:
            raise UsageError(
                f"the tokenizer's splitting rule {name!r:.40} is unknown, and a guess gives wrong tokens. "
                f"The known ones are: {', '.join(_RULES)}."
            )
        return _RULES[name]

    def _build(self) -> Any:
        """By way of a `tokenizer.json`, which changes less between releases than the library's classes."""
        from tokenizers import Tokenizer

        vocabulary = {token: id for id, token in enumerate(self._tokens)}
        normalizers, splits, model = self._bpe() if self._byte_level else self._sentencepiece(vocabulary)
        flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized", "special"), False)
        description = {
            "version": "1.0",
            "added_tokens": [
                {"id": id, "content": token, **flags}
                for id, (token, kind) in enumerate(zip(self._tokens, self._types, strict=True))
                if kind in (_UNKNOWN, _CONTROL, _USER_DEFINED)
            ],
            "normalizer": {"type": "Sequence", "normalizers": normalizers} if normalizers else None,
            "pre_tokenizer": {"type": "Sequence", "pretokenizers": splits} if splits else None,
            "model": {"type": "BPE", "vocab": vocabulary, **model},
        }
        tokenizer = Tokenizer.from_str(json.dumps(description))
        return tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer  # from release 1.0 on

    def _bpe(self) -> _Parts:
        rule = self._rule()
        splits = [
            {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
            for pattern in rule.patterns
        ]
        to_bytes = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
        merges = [merge.split(" ") for merge in self._read("merges", list)]
        normalizers = [{"type": "NFC"}] * rule.composes
        return normalizers, [*splits, to_bytes], {"merges": merges, "ignore_merges": rule.whole_words}

    def _sentencepiece(self, vocabulary: dict[str, int]) -> _Parts:
        """It joins the two neighbours that make the best-scoring piece, so the scores order the merges."""
        pieces = zip(self._read("scores", list), self._tokens, self._types, strict=True)
        merges = [
            (piece[:cut], piece[cut:])
            for _, piece, kind in sorted(pieces, key=lambda scored: -scored[0])
            if kind == _NORMAL
            for cut in range(1, len(piece))
            if piece[:cut] in vocabulary and piece[cut:] in vocabulary
        ]
        prefix = [{"type": "Prepend", "prepend": _SPACE}] * self._read("add_space_prefix", bool, True)
        spaces = {"type": "Replace", "pattern": {"String": " "}, "content": _SPACE}
        return [*prefix, spaces], [], {"merges": merges, "byte_fallback": True}

    def _bytes(self, id: int) -> bytes:
        """Some models have more rows of logits than tokens."""
        if id >= len(self._tokens) or self._types[id] in (_UNKNOWN, _CONTROL, _UNUSED):
            return b""
        token = self._tokens[id]
        if not self._byte_level:
            byte = self._types[id] == _BYTE and re.fullmatch(r"<0x([0-9A-F]{2})>", token)
            return bytes.fromhex(byte[1]) if byte else token.replace(_SPACE, " ").encode()
        spelt = self._types[id] == _NORMAL and all(character in _BYTES for character in token)
        return bytes(_BYTES[character] for character in token) if spelt else token.encode()
