import sys
import time
from dataclasses import dataclass

import pytest

from ptxgen import UsageError
from ptxgen.llm import Tokenizer
from tests.unit.llm.models import TEMPLATE, sentencepiece_vocabulary

pytest.importorskip("jinja2")

MESSAGES = [{"role": "user", "content": "<é>"}]
RENDERED = {
    "{% if tools is not none %}T{% endif %}{% if documents is not none %}D{% endif %}": "",
    "{% generation %}a{% endgeneration %}": "a",
    "{% set x = 1 %}{% generation %}{% set x = 2 %}{{ x }}{% endgeneration %}{{ x }}": "21",
    "{{ messages[0] | tojson }}": '{"role": "user", "content": "<é>"}',
    "{{ {'b': 'é', 'a': 1} | tojson(ensure_ascii=true, separators=(',', ':'), sort_keys=true) }}": (
        '{"a":1,"b":"\\u00e9"}'
    ),
    "{{ [1] | tojson(indent=1) }}": "[\n 1\n]",
    "{{ strftime_now('%f') | length }}": "6",
    "{% for i in range(9) %}{% if i == 1 %}{% continue %}{% elif i == 3 %}{% break %}{% endif %}{{ i }}"
    "{% endfor %}": "02",
    "{% set n = namespace(dict(a=1)) %}{% set n.a = 2 %}{{ n.a }}{{ dict.fromkeys('b', 3) }}": "2{'b': 3}",
    "{{ bos_token }}{{ eos_token }}{{ unk_token }}{{ pad_token is defined }}": "<s></s><unk>False",
    "  {% if add_generation_prompt %}\r\na\r\n  {% endif %}\r\n": "a\n",
}


def chat(template, messages=MESSAGES):
    return Tokenizer(sentencepiece_vocabulary({}) | {"tokenizer.chat_template": template}).chat(messages)


def their_chat(template, messages=MESSAGES):
    utilities = pytest.importorskip("transformers.utils.chat_template_utils")
    tokens = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
    (text,), _ = utilities.render_jinja_template(
        [messages], chat_template=template, add_generation_prompt=True, **tokens
    )
    return text


@pytest.mark.parametrize("template", RENDERED)
def test_a_template_has_the_environment_of_transformers(template):
    assert chat(template) == RENDERED[template]


@pytest.mark.slow
@pytest.mark.torch
def test_transformers_renders_the_expected_texts():
    assert {template: their_chat(template) for template in RENDERED} == RENDERED


def test_a_message_is_text_to_the_template_and_may_be_long():
    content = "{{ 1 + 1 }}\0\r\n🦙" * 50_000
    assert chat(TEMPLATE, [{"content": content}]) == f"<|im_start|>{content}<|im_end|><|im_start|>"


def test_messages_are_normalised_as_in_transformers():
    @dataclass
    class Message:
        content: str | None
        reasoning: str

    template = "{% set m = messages[0] %}{{ 'content' in m }} {{ m.reasoning_content }} {{ m.thinking }}"
    assert chat(template, [Message(None, "so")]) == "False so so"
    with pytest.raises(UsageError, match="only what JSON can hold"):
        chat(template, [{"content": b"bytes"}])


@pytest.mark.parametrize(
    "template, message",
    [
        ("", "no chat template"),
        ("{% if %}", "Expected an expression"),
        ("{{ raise_exception('Roles must alternate.') }}", "Roles must alternate"),
        ("{{ messages.__class__.__name__ }}", "unsafe"),
        ("{{ dict.clear(messages[0]) }}", "no attribute 'clear'"),
        ("{{ namespace(__html__=1) }}", "underscore"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "recursion"),
    ],
)
def test_a_template_that_leaves_the_sandbox_or_fails_is_refused(template, message):
    with pytest.raises(UsageError, match=f"{message}.*--raw"):
        chat(template)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux limits the memory")
@pytest.mark.parametrize(
    "template, limit",
    [
        ("{% for i in range(99999) %}" * 3 + "{% endfor %}" * 3, "time"),
        ("{% for i in range(99999) %}" * 3 + "text" + "{% endfor %}" * 3, "output"),
        ("{{ ('a' * 600000000) | length }}", "memory"),
        pytest.param("{{ 9 ** (9 ** 9) }}", "time", marks=pytest.mark.slow),
        pytest.param("{% set s = 'a' %}" + "{% set s = s + s %}" * 60, "memory|time", marks=pytest.mark.slow),
        pytest.param("{{ 'ab ' * 30000000 }}", "memory|time|output", marks=pytest.mark.slow),
    ],
    ids=["loops", "printing loops", "allocation", "power", "doubling", "repetition"],
)
def test_a_template_without_bounds_is_refused_quickly(template, limit):
    start = time.perf_counter()
    chat("a")
    started = time.perf_counter()
    with pytest.raises(UsageError, match=f"({limit}).* limit"):
        chat(template)
    # A busy machine is slow to start a process, so that time is not counted.
    assert (time.perf_counter() - started) - (started - start) < 3
