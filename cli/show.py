"""`ptxgen show`"""

import textwrap
from dataclasses import replace
from typing import Any

import click

import ptxgen
from ptxgen import Kernel, Request
from ptxgen.cli.families import advice, same_schedule
from ptxgen.cli.kernels import KernelCommand, for_targets, spelling
from ptxgen.cli.listing import describe, listing_of
from ptxgen.cli.output import json_option, print_columns, print_json

_WIDTH = 100


@click.command("show", cls=KernelCommand)
@click.option("--target", metavar="TARGET", help="Whose buffers and launches to show.  [default: sm_80]")
@json_option
def command(request: Request, target: str | None, as_json: bool) -> None:
    """Describe a kernel: maths, parameters, buffers and targets."""
    targets = [name for name in ptxgen.TARGETS if _builds(replace(request, target=name))]
    usual = request.target if request.target in targets or not targets else targets[0]
    first, *others = for_targets([request], [target or usual], "cuda")
    kernel = first.build()
    if others:
        click.echo(f"`show` describes one target at a time, and this is {kernel.target}.", err=True)
    if as_json:
        print_json(describe(listing_of(request.variant)) | {"targets": targets, "manifest": kernel.manifest})
    else:
        _print_page(kernel, targets)


def _builds(request: Request) -> bool:
    try:
        request.build()
    except ptxgen.UnsupportedError:
        return False
    return True


def _print_page(kernel: Kernel, targets: list[str]) -> None:
    variant, manifest = kernel.variant, kernel.manifest
    shared = same_schedule(variant)
    sharers = f". Shared with {', '.join(shared)}." if shared else ""
    sections: dict[str, list[Any]] = {
        "Parameters": [
            (
                f"--{spelling(name)}",
                str(kernel.parameters[name]).lower(),
                option.help + _choices(option.choices),
            )
            for name, option in variant.options.items()
        ],
        "Buffers and scalars": [(a["name"], *_argument(a)) for a in manifest["arguments"]],
        "Schedule": [[line] for line in textwrap.wrap(variant.schedule + sharers, _WIDTH)],
        f"Launches on {kernel.target}": [
            (launch["entry"], _launch(launch)) for launch in manifest["launches"]
        ],
        "Error allowed by verify": [
            (name, f"{limit:g}" if limit else "exact") for name, limit in kernel.limits.items()
        ],
        "Targets": [[", ".join(targets)]],
    }
    print(f"{variant.name}: {variant.maths}")
    if note := _standing(variant):
        print(note)
    for title, rows in sections.items():
        if rows:
            print(f"\n{title}")
            print_columns(rows, indent="  ")


def _standing(variant: ptxgen.Variant) -> str:
    listing = listing_of(variant)
    if listing.alias_of:
        return f"Another name for {listing.alias_of}."
    return f"A preset of {listing.general}." if listing.role == "preset" else advice(variant)


def _choices(choices: tuple[str, ...]) -> str:
    return f" ({', '.join(choices)})" if choices else ""


def _sizes(trees: list[Any]) -> str:
    return ", ".join(map(_size, trees))


def _size(tree: Any) -> str:
    """Format one of the manifest's size expressions."""
    match tree:
        case {"op": op, "args": operands}:
            return f"{op}({_sizes(operands)})"
        case {"arg": name} | {"device": name}:
            return str(name)
    return str(tree)


def _argument(argument: dict[str, Any]) -> tuple[str, str, str]:
    """The columns for a manifest argument: its role, its type and any rules for the caller."""
    match argument["kind"]:
        case "buffer":
            notes = [f"aligned to {argument['alignment']} bytes"]
            notes += [f"may be {name}" for name in argument["may_alias"]]
            notes += ["read early, while any earlier kernel may still be running"] * argument["read_early"]
            return argument["direction"], f"{argument['type']}[{_sizes(argument['shape'])}]", "; ".join(notes)
        case "workspace":
            return "workspace", f"{_sizes([argument['bytes']])} bytes", "zeroed once" * argument["zeroed"]
        case "tensor_map":
            return "tensor map", f"of {argument['buffer']}", f"box {argument['box']}"
        case kind:
            limits = [key for key in ("default", "min", "max", "multiple_of") if key in argument]
            return (
                kind,
                argument["type"],
                "; ".join(f"{key.replace('_', ' ')} {argument[key]}" for key in limits),
            )


def _launch(launch: dict[str, Any]) -> str:
    parts = [f"{key} ({_sizes(launch[key])})" for key in ("grid", "block", "cluster") if launch[key]]
    parts += [f"{launch['shared_bytes']} bytes of dynamic shared memory"] * bool(launch["shared_bytes"])
    return ", ".join(parts + [key for key in ("dependent", "cooperative") if launch[key]])
