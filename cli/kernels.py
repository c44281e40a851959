"""Commands that take a kernel: each variant is a subcommand, made from its parameters when it is named."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import click
from click.core import ParameterSource

import ptxgen
from ptxgen import Request, Variant
from ptxgen.cli.families import advice

_PARAMETER = "parameter_"
_NEGATED = "negated_"


class KernelSource(click.Option):
    """An option that names kernels in place of KERNEL, such as --spec."""


class _ParameterOption(click.Option):
    """A kernel's parameter. Its choices are read only for --help, since listing formats loads all plugins."""

    def __init__(self, names: list[str], choices: Sequence[str], **settings: Any) -> None:
        super().__init__(names, **settings)
        self._choices = choices

    def make_metavar(self, ctx: click.Context) -> str:
        return "|".join(self._choices) or super().make_metavar(ctx)


class KernelCommand(click.Group):
    """A command of the form `ptxgen COMMAND [KERNEL [PARAMETERS]]`.

    Its callback gets the `Request` for KERNEL, or None if a `KernelSource` was given instead, and then the
    command's own options. Those may come before or after KERNEL.
    """

    def __init__(self, name: str, callback: Callable[..., None], **settings: Any) -> None:
        super().__init__(
            name,
            callback=self._start,
            invoke_without_command=True,
            no_args_is_help=True,
            subcommand_metavar="[KERNEL [PARAMETERS]...]",
            **settings,
        )
        self._run = callback

    def list_commands(self, ctx: click.Context) -> list[str]:
        return [spelling(variant.slug) for variant in ptxgen.variants()]

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        formatter.write_paragraph()
        formatter.write_text(
            f"`ptxgen list` names the kernels, and `{ctx.command_path} KERNEL --help` gives one's parameters."
        )

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        try:
            variant = ptxgen.find_variant(cmd_name)
        except ptxgen.UsageError as error:
            if ctx.resilient_parsing:  # a shell is completing the line
                return None
            raise ptxgen.UsageError(f"{error} `ptxgen list` names them all.") from None
        own = _options_of(variant)
        taken = {flag for option in own for flag in option.opts}
        shared = [p for p in self.params if not isinstance(p, KernelSource) and taken.isdisjoint(p.opts)]
        return click.Command(
            spelling(variant.slug),
            params=[*own, *shared],
            callback=lambda **values: self._run_variant(variant, values),
            help=f"{variant.name}: {variant.maths}\n\nSchedule: {variant.schedule}\n\n{advice(variant)}",
        )

    def _start(self, **values: Any) -> None:
        ctx = click.get_current_context()
        sources = {p.opts[0]: values[str(p.name)] for p in self.params if isinstance(p, KernelSource)}
        sources = {"KERNEL": ctx.invoked_subcommand, **sources}
        given = [name for name, value in sources.items() if value not in (None, False)]
        if len(given) != 1:
            wrong = f"{' and '.join(given)} do not go together. " * bool(given)
            ctx.fail(f"{wrong}Give {'one of ' * (len(sources) > 1)}{', '.join(sources)}.")
        if not ctx.invoked_subcommand:
            self._run(None, **values)

    def _run_variant(self, variant: Variant, values: dict[str, Any]) -> None:
        ctx = click.get_current_context()
        typed = {
            k: v for k, v in values.items() if ctx.get_parameter_source(k) is ParameterSource.COMMANDLINE
        }
        options = {}
        for name, option in variant.options.items():
            if typed.pop(_NEGATED + name, False):
                if _PARAMETER + name in typed:
                    ctx.fail(f"--{spelling(name)} and --no-{spelling(name)} do not go together.")
                options[name] = False
            elif _PARAMETER + name in typed:
                options[name] = option.read(typed.pop(_PARAMETER + name))
        variant.parameters(variant.read_options({}) | options)  # validate before opening a device
        before = ctx.parent.params if ctx.parent else {}
        self._run(Request(variant, options, id=variant.slug), **(before | typed))


def spelling(name: str) -> str:
    return name.replace("_", "-")


def _options_of(variant: Variant) -> list[click.Parameter]:
    """An option for each parameter. Values stay text, so that the variant parses them as it does in specs."""
    options: list[click.Parameter] = []
    for name, option in variant.options.items():
        flag, default = f"--{spelling(name)}", option.spelt_default
        described = f"{option.help}  [default: {str(default).lower()}]"
        names = [flag, _PARAMETER + name]
        if isinstance(default, bool):
            options += [
                click.Option(names, is_flag=False, flag_value="true", metavar="[true|false]", help=described),
                click.Option([f"--no-{spelling(name)}", _NEGATED + name], is_flag=True, hidden=True),
            ]
        else:
            kind = {int: "INTEGER", float: "NUMBER"}.get(type(default), "TEXT")
            options.append(_ParameterOption(names, option.choices, metavar=kind, help=described))
    return options


spec_option = click.option(
    "--spec",
    cls=KernelSource,
    metavar="FILE",
    help="The kernels of a YAML spec, or of one that ptxgen ships: variants, llama3-8b, bench, gemm.",
)
gpu_option = click.option(
    "--device", default="cuda", metavar="DEVICE", help="cuda or cuda:N.  [default: cuda]"
)


@contextmanager
def timing() -> Iterator[None]:
    """Reword the error for a missing GPU, whose usual advice is the simulator, which cannot time kernels."""
    try:
        yield
    except ptxgen.DeviceError as error:
        cause = str(error).split(". ")[0].rstrip(".")
        raise ptxgen.DeviceError(f"timing needs a GPU, but {cause}. `ptxgen doctor` says more.") from None


def target_option(default: str) -> Callable[[Callable[..., None]], Callable[..., None]]:
    described = f"{', '.join(ptxgen.TARGETS)} or native. May be repeated.  [default: {default}]"
    return click.option("--target", "targets", multiple=True, metavar="TARGET", help=described)


def choose(
    request: Request | None, spec: str | None, targets: Sequence[str], default: str, device: Any
) -> list[Request]:
    """The requests for KERNEL or for a spec, one for each target.

    Without `targets`, KERNEL gets the `default` target and a spec's kernels keep their own.
    """
    if request:
        return for_targets([request], targets or [default], device)
    return for_targets(ptxgen.read_spec(str(spec)), targets, device)


def for_targets(requests: list[Request], targets: Sequence[str], device: Any) -> list[Request]:
    """Give the requests `targets`, if any, in place of their own, and resolve "native" for `device`."""
    if targets:
        names = dict.fromkeys(name.strip() for given in targets for name in given.split(","))
        kernels = {request.id: request for request in requests}
        requests = [replace(kernel, target=name) for kernel in kernels.values() for name in names]
    native = [request.target.lower() == "native" for request in requests]
    name = ptxgen.native_target(device).name if any(native) else ""
    return [replace(r, target=name) if asks else r for r, asks in zip(requests, native, strict=True)]
