"""The `ptxgen` command. Each subcommand parses, calls the public API and prints."""

import difflib
import os
import sys
import warnings
from importlib import import_module
from typing import Any

import click

import ptxgen
from ptxgen import PtxgenError, __version__

FAILED, BAD_INPUT, INTERRUPTED, PIPE_CLOSED = 1, 2, 130, 141

# Each subcommand's module defines `command`. It is imported only when needed, to keep start-up quick.
_COMMANDS = {
    "list": "listing",
    "show": "show",
    "emit": "emit",
    "verify": "verify",
    "bench": "bench",
    "tune": "tune",
    "generate": "generate",
    "doctor": "doctor",
}


class _Refusal(click.ClickException):
    exit_code = BAD_INPUT


class _Main(click.Group):
    def main(self, *arguments: Any, **settings: Any) -> Any:
        # This covers parsing too, since that is when `--import` runs the user's modules.
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            return super().main(*arguments, **settings)

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _COMMANDS:
            return None
        command: click.Command = import_module(f"ptxgen.cli.{_COMMANDS[cmd_name]}").command
        return command

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        name = args[0].lower()
        near = difflib.get_close_matches(name, _COMMANDS, n=1)
        if near and name not in near and not ctx.resilient_parsing:
            ctx.fail(f"No such command {args[0]!r}. Did you mean {near[0]}?")
        return super().resolve_command(ctx, args)

    def invoke(self, ctx: click.Context) -> Any:
        try:
            try:
                return super().invoke(ctx)
            finally:
                sys.stdout.flush()  # now, so that a failed write reaches the handlers below
        except click.NoSuchOption as error:
            if error.option_name == "--import":
                raise _Refusal("--import goes before the command: `ptxgen --import MODULE ...`.") from None
            raise
        except PtxgenError as error:
            raise _Refusal(str(error)) from None
        except MemoryError:
            raise _Refusal("there is not enough memory for this. Use smaller sizes.") from None
        except KeyboardInterrupt:
            click.echo("Interrupted.", err=True)
            ctx.exit(INTERRUPTED)
        except BrokenPipeError:
            _drop_output()
            ctx.exit(PIPE_CLOSED)
        except OSError as error:
            _drop_output()
            raise _Refusal(str(error)) from None


def _show_warning(message: Warning | str, *details: Any, **more: Any) -> None:
    """Print a warning as one line, without the source file and line that Python would quote."""
    print("Warning:", *str(message).split(), file=sys.stderr)


def _load_plugins(ctx: click.Context, option: click.Parameter, modules: tuple[str, ...]) -> None:
    """Load them while the command line is parsed, so that shell completion knows their kernels too."""
    try:
        for module in modules:
            ptxgen.load_plugin(module)
    except PtxgenError as error:
        raise _Refusal(str(error)) from None


def _drop_output() -> None:
    """Point stdout at the null device, or Python would flush it again at exit and print the same failure."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


@click.group(
    "ptxgen",
    cls=_Main,
    context_settings={
        "help_option_names": ["-h", "--help"],
        "token_normalize_func": lambda token: token.lower().replace("_", "-") if len(token) > 1 else token,
        "max_content_width": 110,
    },
)
@click.option(
    "--import",
    multiple=True,
    metavar="MODULE",
    expose_value=False,
    callback=_load_plugins,
    help="First import this module or .py file, for its kernels and formats. May be repeated.",
)
@click.version_option(__version__, prog_name="ptxgen")
def main() -> None:
    """GPU kernels for LLM inference, as plain PTX text.

    Exits with 0 for success, 1 for a failed check and 2 for bad input.
    """
