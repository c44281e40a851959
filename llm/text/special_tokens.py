"""Special tokens: which ones stop generation, and how they are found in a prompt.

Converters often leave out their ids or give them the wrong type, so llama.cpp also knows them by their
spelling. These are its rules.
"""

from ptxgen import UsageError
from ptxgen.llm.gguf_file import Metadata

NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED, BYTE = range(1, 7)

_DEEPSEEK_END = "<\uff5cend\u2581of\u2581sentence\uff5c>"
_ENDS = {
    "</s>", "<eos>", "[EOS]", "<EOT>", "_<EOT>", "[EOT]", "[e~[", _DEEPSEEK_END,
    "<end_of_turn>", "<end_of_utterance>", "<turn|>", "<|tool_response>",
    "<|end|>", "<|endoftext|>", "<|end_of_text|>", "<|im_end|>", "<|ifm|im_end|>",
    "<|eot|>", "<|eot_id|>", "<|eom_id|>", "<|return|>", "<|call|>", "<|calls|>", "<|flush|>",
}  # fmt: skip
# In code infilling, padding and the start of another repository or file also end an answer. These spellings
# count only if the file names no token for the role.
_INFILL_ENDS = {
    "fim_pad": {"<|fim_pad|>", "<fim-pad>", "<fim_pad>", "<PAD>", "[PAD]"},
    "fim_rep": {"<|fim_repo|>", "<|repo_name|>", "<fim-repo>", "<REPO>", "<reponame>"},
    "fim_sep": {"<|file_sep|>", "<|plamo:file_separator|>"},
}
# Each key is not a stop token if the vocabulary has every token of one of its sets. In the Harmony format,
# for example, <|end|> closes the reasoning and the answer follows it.
_NOT_ENDS_BESIDE = {
    "<|end|>": [{"<|return|>", "<|call|>"}, {"<|calls|>", "<|flush|>"}],
    "</s>": [{"<|tool_response>"}, {"<|plamo:eos|>"}, {'<rfl:parameter name="'}],
}
_SENTENCEPIECE_IDS = {"unknown": 0, "bos": 1, "eos": 2}
# The name that a chat template knows each role by. "seperator" is how GGUF spells it.
_TEMPLATE_NAMES = {
    "bos": "bos", "eos": "eos", "unknown": "unk", "seperator": "sep", "padding": "pad", "cls": "cls",
    "mask": "mask",
}  # fmt: skip
_ASCII_SPACES = " \t\n\v\f\r"


def stop_tokens(metadata: Metadata) -> set[int]:
    """Find the tokens that end an answer. With no proper vocabulary, as an export allows, there are none."""
    try:
        tokens = metadata.read_per_token("tokenizer.ggml.tokens", str)
        return SpecialTokens(metadata, tokens, [], {token: id for id, token in enumerate(tokens)}).stop
    except UsageError:
        return set()


class SpecialTokens:
    def __init__(self, metadata: Metadata, tokens: list[str], types: list[int], ids: dict[str, int]) -> None:
        self._metadata, self._tokens = metadata, tokens
        self._defaults = _SENTENCEPIECE_IDS if metadata.get("tokenizer.ggml.model") == "llama" else {}
        ends = {
            end for end in _ENDS if not any(ids.keys() >= others for others in _NOT_ENDS_BESIDE.get(end, ()))
        }
        for role, spellings in _INFILL_ENDS.items():
            if self.id(role) is None:
                ends |= spellings
        spelt = {ids[end] for end in ends if end in ids}
        named = map(self.id, ("eos", "eot", "eom", *_INFILL_ENDS))
        self.stop = spelt | {id for id in named if id is not None}

        typed = (id for id, kind in enumerate(types) if kind in (UNKNOWN, CONTROL, USER_DEFINED))
        whole = [id for id in sorted({*typed, *spelt}) if tokens[id]]
        self._longest_first = sorted(whole, key=lambda id: -len(tokens[id].encode()))
        # Phi-3's special tokens swallow the white space after them. GGUF has no key for that.
        name = str(metadata.get("general.name", "")).lower()
        phi3 = "phi-3" in name or "phi3" in name
        self._strips = {id for id in whole if phi3 and tokens[id] not in ("<unk>", "<s>", "<|endoftext|>")}

    def id(self, role: str) -> int | None:
        """The token that the file names for a role such as "bos"."""
        named = self._metadata.read(f"tokenizer.ggml.{role}_token_id", int, -1)
        candidates: tuple[int, int] = named, self._defaults.get(role, -1)
        return next((id for id in candidates if 0 <= id < len(self._tokens)), None)

    def template_variables(self) -> dict[str, str]:
        ids = {name: self.id(role) for role, name in _TEMPLATE_NAMES.items()}
        return {f"{name}_token": self._tokens[id] for name, id in ids.items() if id is not None}

    def split(self, text: str) -> list[str | int]:
        """The special tokens in the text, and the runs between them. Of two that overlap, the longer wins."""
        parts: list[str | int] = [text]
        for id in self._longest_first:
            if self._tokens[id] in text:
                parts = [piece for part in parts for piece in self._split_at(id, part)]
        return [part for part in parts if part != ""]

    def _split_at(self, id: int, part: str | int) -> list[str | int]:
        if isinstance(part, int):
            return [part]
        first, *others = part.split(self._tokens[id])
        pieces: list[str | int] = [first]
        for other in others:
            pieces += [id, other.lstrip(_ASCII_SPACES) if id in self._strips else other]
        return pieces
