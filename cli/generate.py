"""`ptxgen generate`"""

import sys
from typing import Any

import click

from ptxgen import UsageError, llm
from ptxgen.cli.output import counted, remark

_SHORT_CHUNK, _LONG_CHUNK = 64, 512
"""Tokens in each step of chunked prefill, for short prompts and for long ones."""


@click.command("generate", context_settings={"show_default": True})
@click.argument("path", metavar="MODEL.gguf")
@click.option(
    "-p", "--prompt", required=True, metavar="TEXT", help="The question, or with --raw the text so far."
)
@click.option("-n", "--tokens", type=click.IntRange(1), default=256, metavar="N", help="Max new tokens.")
@click.option("--temperature", type=float, default=0.0, metavar="T", help="0 is greedy decoding.")
@click.option(
    "--top-k", type=int, default=0, metavar="K", help="Sample from the K likeliest tokens; 0 for all."
)
@click.option("--top-p", type=float, default=1.0, metavar="P", help="Nucleus sampling's probability mass.")
@click.option("--seed", type=int, metavar="N", help="Makes sampling repeatable.")
@click.option("--raw", is_flag=True, help="Continue the prompt as it is, without the chat template.")
@click.option("--device", default="auto", metavar="DEVICE", help="auto, cuda, cuda:N, sim or reference.")
def command(path: str, prompt: str, tokens: int, raw: bool, device: str, **settings: Any) -> None:
    """Run a GGUF model on ptxgen's kernels."""
    given = {name: value for name, value in settings.items() if value is not None}
    sampling = llm.Sampling(**given)
    model = llm.load(path)
    tokenizer = llm.Tokenizer(model.metadata)
    if tokenizer.template and not raw:
        prompt = tokenizer.chat([{"role": "user", "content": prompt}])
    elif not raw:
        remark("This model has no chat template, so it continues the prompt as it is.")
    ids = tokenizer.encode(prompt, add_eos=False)
    if len(ids) > model.context:
        raise UsageError(
            f"the prompt has {len(ids)} tokens, but this model's context holds {model.context}. Shorten it."
        )
    chunk = _SHORT_CHUNK if len(ids) <= 2 * _SHORT_CHUNK else _LONG_CHUNK
    decoder = llm.Decoder(model, min(len(ids) + tokens, model.context), device, chunk)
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
