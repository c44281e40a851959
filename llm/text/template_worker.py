"""The process in which `chat_template.py` renders one template.

It reads two lines of JSON, the request and the template's variables, and prints one: the text or an error.
It imports nothing of ptxgen, so that it starts quickly and the template alone counts against its limits.
"""

import faulthandler
import json
import signal
import sys
from datetime import datetime
from typing import Any, NoReturn


def _raise_exception(message: object) -> NoReturn:
    raise ValueError(message)


def _tojson(
    value: Any,
    ensure_ascii: bool = False,
    indent: Any = None,
    separators: Any = None,
    sort_keys: bool = False,
) -> str:
    """Jinja's own filter escapes HTML and sorts keys. The arguments are ordered as in `transformers`."""
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


class _DictMaker:
    """Stands in for the type, whose unbound methods such as `dict.update` would get around the sandbox."""

    def __call__(self, /, *pairs: Any, **named: Any) -> dict[Any, Any]:
        return dict(*pairs, **named)

    def fromkeys(self, keys: Any, value: Any = None) -> dict[Any, Any]:
        return dict.fromkeys(keys, value)


def _environment() -> Any:
    from jinja2 import nodes
    from jinja2.ext import Extension, loopcontrols
    from jinja2.parser import Parser
    from jinja2.sandbox import ImmutableSandboxedEnvironment
    from jinja2.utils import Namespace

    class PublicNamespace(Namespace):
        """Python and Jinja look up hooks such as `__html__` on an object, so a template may not plant one."""

        def __init__(self, /, *pairs: Any, **named: Any) -> None:
            super().__init__()
            for name, value in dict(*pairs, **named).items():
                self[name] = value

        def __setitem__(self, name: str, value: Any) -> None:
            if str(name).startswith("_"):
                raise ValueError(f"a namespace may not hold {name!r}, which starts with an underscore")
            super().__setitem__(name, value)

    class Generation(Extension):
        """`{% generation %}` marks the assistant's text for training. It renders as its body."""

        tags = {"generation"}  # noqa: RUF012 - Jinja declares it so

        def parse(self, parser: Parser) -> nodes.Node:
            line = next(parser.stream).lineno
            return nodes.Scope(
                parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line
            )

    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[Generation, loopcontrols]
    )
    environment.filters["tojson"] = _tojson
    environment.globals.update(
        raise_exception=_raise_exception,
        strftime_now=lambda format: datetime.now().strftime(format),
        dict=_DictMaker(),
        namespace=PublicNamespace,
    )
    return environment


def _impose_limits(cpu_seconds: float, seconds: float, nbytes: int) -> None:
    # Neither timer needs the GIL, so they also end a long operation in C, such as 9 ** 9 ** 9.
    faulthandler.dump_traceback_later(seconds, exit=True)
    if sys.platform != "win32":
        signal.setitimer(signal.ITIMER_PROF, cpu_seconds)  # its signal ends the process
    if sys.platform == "linux":  # macOS does not enforce this limit, and Windows lacks it
        import resource

        inherited = [limit for limit in resource.getrlimit(resource.RLIMIT_AS) if limit >= 0]
        resource.setrlimit(resource.RLIMIT_AS, (min([nbytes, *inherited]),) * 2)


def _render(environment: Any, template: str, variables: dict[str, Any], max_characters: int) -> str:
    pieces, length = [], 0
    for piece in environment.from_string(template).generate(variables):
        if (length := length + len(piece)) > max_characters:
            raise ValueError(f"its output is longer than the limit of {max_characters:,} characters")
        pieces.append(piece)
    return "".join(pieces)


def _main() -> None:
    request, variables = (json.loads(sys.stdin.buffer.readline()) for _ in range(2))
    sys.path[:] = request["path"]  # to find the same jinja2 as the caller
    environment = _environment()
    _impose_limits(request["cpu_seconds"], request["seconds"], request["bytes"])
    try:
        reply = {"text": _render(environment, request["template"], variables, request["characters"])}
    except MemoryError:
        reply = {"error": f"it needs more memory than the limit of {request['bytes'] >> 20} MiB"}
    except Exception as error:  # a template is a program, and may fail in any way
        reply = {"error": " ".join(f"{error!s:.200}".split()).rstrip(".") or type(error).__name__}
    faulthandler.cancel_dump_traceback_later()
    print(json.dumps(reply))


if __name__ == "__main__":
    _main()
