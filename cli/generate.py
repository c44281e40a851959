"""`ptxgen generate`"""

import json
import sys
from typing import Any

import click

from ptxgen import UsageError, llm
from ptxgen.cli.output import byte_progress, counted, remark

_SHORT_CHUNK = 64
"""Tokens in each step of chunked prefill, for a short prompt. For a long one the decoder chooses."""
_WORDS = {"true": True, "false": False, "none": None}


def _variables(context: click.Context, option: click.Parameter, given: tuple[str, ...]) -> dict[str, Any]:
    variables = {}
    for name, equals, value in (each.partition("=") for each in given):
        if not (equals and name.isidentifier()) or name in ("messages", "self"):
            raise click.BadParameter(
                f"{name!r:.60} is not a variable's NAME=VALUE, as enable_thinking=false is."
            )
        try:
            variables[name] = json.loads(value)
        except (ValueError, RecursionError):
            variables[name] = _WORDS.get(value.lower(), value)
    return variables


@click.command("generate", context_settings={"show_default": True})
@click.argument("path", metavar="MODEL.gguf")
@click.option(
    "-p", "--prompt", required=True, metavar="TEXT", help="The question, or with --raw the text so far."
)
@click.option("--system", metavar="TEXT", help="A system message before the question.")
@click.option(
    "--set", "variables", multiple=True, callback=_variables, metavar="NAME=VALUE",
    help="A variable of the chat template, such as enable_thinking=false. The value is JSON, or else text.",
)  # fmt: skip
@click.option("-n", "--tokens", type=click.IntRange(1), default=256, metavar="N", help="Max new tokens.")
@click.option("--temperature", type=float, default=0.0, metavar="T", help="0 is greedy decoding.")
@click.option(
    "--top-k", type=int, default=0, metavar="K", help="Sample from the K likeliest tokens; 0 for all."
)
@click.option("--top-p", type=float, default=1.0, metavar="P", help="Nucleus sampling's probability mass.")
@click.option("--seed", type=int, metavar="N", help="Makes sampling repeatable.")
@click.option("--raw", is_flag=True, help="Continue the prompt as it is, without the chat template.")
@click.option("--device", default="auto", metavar="DEVICE", help="auto, cuda, cuda:N, sim or reference.")
def command(
    path: str,
    prompt: str,
    system: str | None,
    variables: dict[str, Any],
    tokens: int,
    raw: bool,
    device: str,
    **settings: Any,
) -> None:
    """Run a GGUF model on ptxgen's kernels."""
    given = {name: value for name, value in settings.items() if value is not None}
    sampling = llm.Sampling(**given)
    model = llm.load(path)
    tokenizer = llm.Tokenizer(model.metadata)
    if tokenizer.template and not raw:
        messages = [] if system is None else [{"role": "system", "content": system}]
        prompt = tokenizer.chat([*messages, {"role": "user", "content": prompt}], **variables)
    elif system is not None or variables:
        reason = "--raw leaves it out" if raw else "this model has none"
        raise UsageError(f"--system and --set are for a chat template, and {reason}.")
    elif not raw:
        remark("This model has no chat template, so it continues the prompt as it is.")
    ids = tokenizer.encode(prompt, add_eos=False)
    if len(ids) > model.context:
        raise UsageError(
            f"the prompt has {len(ids)} tokens, but this model's context holds {model.context}. Shorten it."
        )
    chunk = _SHORT_CHUNK if len(ids) <= 2 * _SHORT_CHUNK else None
    with byte_progress(model.nbytes, "Loading") as advance:
        decoder = llm.Decoder(model, min(len(ids) + tokens, model.context), device, chunk, on_upload=advance)
    if decoder.device == "reference" and device.strip().lower() == "auto":
        remark("No GPU can be used, so this runs on the kernels' numpy references. `ptxgen doctor` says why.")
    generated = decoder.generate(ids, tokens, sampling, tokenizer.stop)
    try:
        for text in tokenizer.decode(generated, continuation=True):
            sys.stdout.buffer.write(text.encode(sys.stdout.encoding, "backslashreplace"))
            sys.stdout.flush()
    finally:
        print(flush=True)
    if decoder.position == model.context:
        remark(f"The model's context of {model.context} tokens is full.")
    _report(decoder, len(ids))


def _report(decoder: llm.Decoder, prompt_tokens: int) -> None:
    start, first, *later = decoder.times
    phases = [("prefill", prompt_tokens, first - start)]
    if later:
        phases.append(("decode", len(later), later[-1] - first))
    speeds = (f"{name} {counted(n, 'token')} at {n / seconds:,.1f} tokens/s" for name, n, seconds in phases)
    remark(f"{decoder.device}: {', '.join(speeds)}")
