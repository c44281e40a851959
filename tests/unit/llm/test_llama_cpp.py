"""The real vocabularies and templates in a checkout of llama.cpp, which `LLAMA_CPP_DIR` names."""

import os
from pathlib import Path

import pytest

from ptxgen import UsageError
from ptxgen.llm import Tokenizer
from ptxgen.llm.gguf_file import read_gguf
from tests.unit.llm.test_chat_template import chat, their_chat

if "LLAMA_CPP_DIR" not in os.environ:
    pytest.skip("LLAMA_CPP_DIR is not set", allow_module_level=True)

MODELS = Path(os.environ["LLAMA_CPP_DIR"], "models")
# The tokens for which llama.cpp's `llama_vocab_is_eog` is true.
ENDS = {
    "llama-spm": {"</s>"},
    "phi-3": {"</s>", "<|endoftext|>", "<|end|>"},
    "llama-bpe": {"<|eot_id|>", "<|end_of_text|>"},
    "qwen2": {"<|endoftext|>", "<|im_end|>", "</s>"},
    "qwen35": {"<|endoftext|>", "<|im_end|>", "</s>"},
    "gpt-2": {"<|endoftext|>"},
}
CONVERSATION = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "Is 1 < 2?"},
    {"role": "assistant", "content": "Sí."},
    {"role": "user", "content": " And {{ 3 }}?\n"},
]


@pytest.mark.parametrize("name", ENDS)
def test_a_vocabulary_gives_the_recorded_ids(name):
    path = MODELS / f"ggml-vocab-{name}.gguf"
    metadata, _ = read_gguf(path)
    tokenizer = Tokenizer(metadata | {"tokenizer.ggml.add_bos_token": False})
    texts = Path(f"{path}.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")[:-1]
    for text, line in zip(texts, Path(f"{path}.out").read_text().splitlines(), strict=True):
        ids = list(map(int, line.split()))
        assert tokenizer.encode(text) == ids
        assert "".join(tokenizer.decode(ids)) == text
    assert {metadata["tokenizer.ggml.tokens"][id] for id in tokenizer.stop} == ENDS[name]


@pytest.mark.parametrize("path", sorted(MODELS.glob("templates/*.jinja")), ids=lambda path: path.stem)
def test_a_template_renders_or_fails_as_in_transformers(path):
    template = path.read_text(encoding="utf-8")
    for messages in (CONVERSATION, CONVERSATION[1:]):  # some take no system message
        try:
            before = their_chat(template, messages)
        except Exception:
            with pytest.raises(UsageError):
                chat(template, messages)
        else:
            # A template may print the time, so either neighbouring reading of the clock will do.
            assert chat(template, messages) in (before, their_chat(template, messages))
            return
