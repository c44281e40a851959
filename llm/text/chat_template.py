"""Chat templates, rendered as `transformers` renders them, under limits on time, memory and length.

A template is a program from a downloaded file. Jinja's sandbox keeps it from Python's internals, but not from
looping or allocating for ever, even while it compiles. So it runs in a process of its own.
"""

import dataclasses
import json
import signal
import subprocess
import sys
from collections.abc import Iterable, Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from ptxgen import UsageError
from ptxgen.llm.text.errors import missing

# The wall-clock limit is looser than the CPU one, so that a busy machine refuses no ordinary template.
_MAX_CPU_SECONDS, _MAX_SECONDS = 1.5, 2.5
_MAX_BYTES = 512 << 20
# The output may hold this many characters of the template's own, and this many copies of its inputs.
_MAX_OWN_CHARACTERS, _MAX_COPIES = 250_000, 4
_START_SECONDS = 30
"""The worker times the template itself. This only ends a worker that never gets that far."""
_WORKER = Path(__file__).with_name("template_worker.py")
_REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")


def render(template: str, messages: Iterable[Any], variables: Mapping[str, Any]) -> str:
    if find_spec("jinja2") is None:
        raise missing("jinja2")
    try:
        inputs = json.dumps({**variables, "messages": list(map(_message, messages))}, default=_fields)
    except (TypeError, ValueError) as error:
        raise UsageError(f"a chat template takes only what JSON can hold: {error}.") from None
    request = {
        "path": list(map(str, sys.path)),
        "template": template,
        "cpu_seconds": _MAX_CPU_SECONDS,
        "seconds": _MAX_SECONDS,
        "bytes": _MAX_BYTES,
        "characters": _MAX_OWN_CHARACTERS + _MAX_COPIES * len(inputs),
    }
    reply = _ask_worker(f"{json.dumps(request)}\n{inputs}\n")
    if "error" in reply:
        raise UsageError(f"the model's chat template failed: {reply['error']}. Use --raw.")
    return reply["text"]


def _ask_worker(request: str) -> dict[str, str]:
    try:
        worker = subprocess.run(
            [sys.executable, "-P", "-S", _WORKER],  # the request says where to find jinja2
            input=request.encode(),
            capture_output=True,
            timeout=_START_SECONDS + _MAX_SECONDS,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise UsageError(f"cannot start a process for the chat template: {error}. Use --raw.") from None
    if not worker.returncode:
        reply: dict[str, str] = json.loads(worker.stdout)
        return reply
    if sys.platform != "win32" and worker.returncode == -signal.SIGPROF:
        return {"error": f"it ran past the time limit of {_MAX_CPU_SECONDS:g} s on the CPU"}
    if b"Timeout (" in worker.stderr:
        return {"error": f"it ran past the time limit of {_MAX_SECONDS:g} s"}
    last_words = worker.stderr.decode(errors="replace").strip().rpartition("\n")[2]
    return {"error": f"its process ended with status {worker.returncode} {last_words:.200}".strip()}


def _message(message: Any) -> dict[str, Any]:
    """Templates expect an absent key in place of None, and read the reasoning under one of two names."""
    fields = {key: value for key, value in _fields(message).items() if value is not None}
    for key in _REASONING_KEYS:
        if key in fields:
            return {"thinking": fields[key], **fields, "reasoning_content": fields[key]}
    return fields


def _fields(value: Any) -> dict[str, Any]:
    if isinstance(value, Mapping):
        return dict(value)
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if hasattr(value, "model_dump"):  # pydantic's models, which API clients use for messages
        return dict(value.model_dump())
    raise TypeError(f"{value!r:.60} is not a dict")
