"""`ptxgen list`"""

from typing import Any

import click

import ptxgen
from ptxgen import Variant
from ptxgen.cli.kernels import spelling
from ptxgen.cli.output import json_option, print_columns, print_json


@click.command("list")
@json_option
def command(as_json: bool) -> None:
    """Name every kernel, with its maths and its schedule."""
    if as_json:
        print_json([describe(variant) for variant in ptxgen.variants()])
        return
    rows: dict[str, tuple[str, str]] = {}
    for variant in ptxgen.variants():
        earlier = [name for name in same_schedule(variant) if name in rows]
        schedule = f"the schedule of {earlier[0]}" if earlier else variant.schedule
        rows[variant.name] = variant.name, f"{variant.maths}  [{schedule}]"
    print_columns(list(rows.values()))


def same_schedule(variant: Variant) -> list[str]:
    """The other variants that run the same schedule."""
    return [
        other.name
        for other in ptxgen.variants()
        if other is not variant and other.family is variant.family and other.schedule == variant.schedule
    ]


def describe(variant: Variant) -> dict[str, Any]:
    return {
        "name": variant.name,
        "command": spelling(variant.slug),
        "maths": variant.maths,
        "schedule": variant.schedule,
        "same_schedule": same_schedule(variant),
        "parameters": {name: option.spelt_default for name, option in variant.options.items()},
    }
