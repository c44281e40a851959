"""Text to tokens and back, from the vocabulary and chat template in a model's own file."""

import codecs
import re
from collections.abc import Iterable, Iterator, Mapping
from numbers import Integral
from typing import Any

from ptxgen import UsageError
from ptxgen.llm.gguf_file import Metadata
from ptxgen.llm.text import chat_template
from ptxgen.llm.text.byte_level_bpe import ByteLevelBpe
from ptxgen.llm.text.sentencepiece import SentencePiece
from ptxgen.llm.text.special_tokens import BYTE, CONTROL, NORMAL, UNKNOWN, UNUSED, USER_DEFINED, SpecialTokens

_ALGORITHMS: dict[str, type[ByteLevelBpe | SentencePiece]] = {"gpt2": ByteLevelBpe, "llama": SentencePiece}
_HARMONY_MARKS = ("<|start|>", "<|channel|>", "<|constrain|>", "<|message|>")
"""These control tokens are printed, or gpt-oss's reasoning would run into its answer."""


class Tokenizer:
    def __init__(self, metadata: Mapping[str, Any]) -> None:
        metadata = Metadata(metadata)
        kind = metadata.read("tokenizer.ggml.model", str)
        if kind not in _ALGORITHMS:
            raise UsageError(f"the tokenizer {kind!r:.40} is neither byte-level BPE nor SentencePiece.")
        self._tokens: list[str] = metadata.read_per_token("tokenizer.ggml.tokens", str)
        self._types: list[int] = metadata.read_per_token("tokenizer.ggml.token_type", Integral, NORMAL)
        ids = {token: id for id, token in enumerate(self._tokens)}
        for id in (ids[mark] for mark in _HARMONY_MARKS if mark in ids):
            self._types[id] = USER_DEFINED
        self._algorithm = _ALGORITHMS[kind](metadata, ids)
        self._special = SpecialTokens(metadata, self._tokens, self._types, ids)
        adds_bos = metadata.read("tokenizer.ggml.add_bos_token", bool, self._algorithm.adds_bos)
        adds_eos = metadata.read("tokenizer.ggml.add_eos_token", bool, False)
        self._added_bos = self._special.id("bos") if adds_bos else None
        self._added_eos = self._special.id("eos") if adds_eos else None
        self.template: str = metadata.read("tokenizer.chat_template", str, "")
        self.stop = self._special.stop
        """The tokens that end an answer."""

    def encode(self, text: str, *, add_eos: bool = True) -> list[int]:
        """The text's token ids, with BOS first and EOS last, each if the model's file asks for it.

        A text that the model is to continue needs `add_eos=False`.
        """
        try:
            text.encode()
        except UnicodeEncodeError:
            raise UsageError("the prompt is not valid UTF-8.") from None
        ids: list[int] = []
        for part in self._special.split(text):
            ids += [part] if isinstance(part, int) else self._algorithm.encode(part)
        if self._added_bos is not None and ids[:1] != [self._added_bos]:
            ids.insert(0, self._added_bos)
        if self._added_eos is not None and add_eos:
            ids.append(self._added_eos)
        return ids

    def decode(self, tokens: Iterable[int], *, continuation: bool | None = None) -> Iterator[str]:
        """Stream each token's text. A character that spans several tokens comes with the last of them.

        SentencePiece puts a space before a text, and this takes it off again. A continuation of other text
        keeps its first space. By default, the tokens are taken for a continuation if they lack the BOS that
        `encode` would add.
        """
        return codecs.iterdecode(self._pieces(tokens, continuation), "utf-8", "replace")

    def chat(self, messages: list[dict[str, str]], **variables: Any) -> str:
        """Render the chat template, with the generation prompt. It is untrusted, so it runs under limits.

        `variables` are the template's own, such as `enable_thinking`.
        """
        if not self.template:
            raise UsageError("the model has no chat template. Give it the prompt as it is, with --raw.")
        usual = {"tools": None, "documents": None, "add_generation_prompt": True}
        special = self._special.template_variables()
        return chat_template.render(self.template, messages, usual | special | variables)

    def _pieces(self, tokens: Iterable[int], continuation: bool | None) -> Iterator[bytes]:
        before_text = self._algorithm.adds_space
        for id in tokens:
            if continuation is None:
                continuation = self._added_bos not in (None, id)
            piece = self._bytes(id)
            if piece and before_text:
                before_text = False
                # `encode` puts no space before a user-defined token, so any space there is the token's own.
                if not continuation and self._types[id] != USER_DEFINED:
                    piece = piece.removeprefix(b" ")
            yield piece

    def _bytes(self, id: int) -> bytes:
        if id < 0:
            raise UsageError(f"token {id} is not one of the model's.")
        # Some models pad their output weights, so an id may lie past the vocabulary.
        if id >= len(self._tokens) or self._types[id] in (UNKNOWN, CONTROL, UNUSED):
            return b""
        token, kind = self._tokens[id], self._types[id]
        if kind == BYTE and (byte := re.fullmatch(r"<0x([0-9A-Fa-f]{2})>", token)):
            return bytes.fromhex(byte[1])
        return token.encode() if kind == USER_DEFINED else self._algorithm.to_bytes(token)
