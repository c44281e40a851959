"""`ptxgen list`"""

import re
import shutil
import textwrap
from itertools import groupby
from typing import Any

import click

import ptxgen
from ptxgen import Variant
from ptxgen.cli.families import Listing, listings, same_schedule
from ptxgen.cli.kernels import spelling
from ptxgen.cli.output import json_option, print_json

_MAX_WIDTH, _MIN_TEXT_WIDTH = 120, 30
_NAME_COLUMN = 24
_FOLDED = {"preset": "presets", "baseline": "slow baselines"}
_GLUE = "\N{NO-BREAK SPACE}"
"""`textwrap` never breaks a line at this character. It is printed as a plain space."""


@click.command("list")
@click.argument("words", metavar="[WORD]...", nargs=-1)
@json_option
def command(words: tuple[str, ...], as_json: bool) -> None:
    """Name the kernels by family, or describe those that match every WORD."""
    everything = listings()
    found = _search(everything, " ".join(words))
    if as_json:
        variants, by_name = ptxgen.variants(), {listing.variant.name: listing for listing in found}
        print_json([describe(by_name[v.name], variants) for v in variants if v.name in by_name])
    elif not words:
        _print_overview(everything)
    elif found:
        _print_matches(found)
    else:
        try:
            _print_matches([listing_of(ptxgen.find_variant(" ".join(words)))])
        except ptxgen.UsageError as error:
            raise ptxgen.UsageError(f"nothing matches: {error}") from None


def listing_of(variant: Variant) -> Listing:
    return next(listing for listing in listings() if listing.variant.name == variant.name)


def describe(listing: Listing, variants: list[Variant] | None = None) -> dict[str, Any]:
    variant = listing.variant
    return {
        "name": variant.name,
        "command": spelling(variant.slug),
        "maths": variant.maths,
        "schedule": variant.schedule,
        "same_schedule": same_schedule(variant, variants),
        "parameters": {name: option.spelt_default for name, option in variant.options.items()},
        "role": listing.role,
        "general": listing.general,
        "alias_of": listing.alias_of,
    }


def _search(everything: list[Listing], query: str) -> list[Listing]:
    """The variants that have every word in their name, family, maths or schedule, whatever its case."""

    def plain(text: str) -> str:
        return text.lower().replace("iz", "is")  # "normalization" finds "Normalisation"

    words = re.split(r"[\s_-]+", plain(query))

    def matches(listing: Listing) -> bool:
        variant = listing.variant
        text = f"{variant.name} {listing.family} {variant.maths} {variant.schedule}"
        return all(word in re.sub(r"[_-]", "", plain(text)) for word in words)

    return list(filter(matches, everything))


def _print_overview(everything: list[Listing]) -> None:
    for family, members in groupby(everything, lambda listing: listing.family):
        _print_wrapped("", family)
        for (_, role), run in groupby(members, lambda listing: (listing.general, listing.role)):
            alike = list(run)
            if role == "general":
                _print_row(alike[0].variant.name, _with_alias(alike[0], alike[0].variant.maths))
            else:
                _print_row("", f"{_FOLDED[role]}: {_names(alike)}")
        print()
    _print_wrapped(
        "", "A = B marks two names for one kernel. For more: `ptxgen list WORD`, `ptxgen show KERNEL`."
    )


def _names(folded: list[Listing]) -> str:
    """Each name with its aliases."""
    rows: dict[str, list[str]] = {}
    for listing in folded:
        first = listing.alias_of or listing.variant.name
        rows.setdefault(first, [first]).extend([listing.variant.name] * bool(listing.alias_of))
    return ", ".join(f" ={_GLUE}".join(names) for names in rows.values())


def _with_alias(listing: Listing, text: str) -> str:
    return f"= {listing.alias_of}" if listing.alias_of else text


def _print_matches(found: list[Listing]) -> None:
    shown: list[str] = []
    variants = ptxgen.variants()
    for family, members in groupby(found, lambda listing: listing.family):
        print(end="\n" * bool(shown))
        _print_wrapped("", family)
        for listing in sorted(members, key=lambda listing: ("general", *_FOLDED).index(listing.role)):
            variant = listing.variant
            earlier = [name for name in same_schedule(variant, variants) if name in shown]
            schedule = f"the schedule of {earlier[0]}" if earlier else variant.schedule
            role = {
                "preset": f"preset of {listing.general}: ",
                "baseline": f"slow baseline (for speed, use {listing.general}): ",
            }.get(listing.role, "")
            _print_row(variant.name, _with_alias(listing, f"{role}{variant.maths}  [{schedule}]"))
            shown.append(variant.name)


def _width() -> int:
    return min(shutil.get_terminal_size().columns, _MAX_WIDTH)


def _print_row(name: str, text: str) -> None:
    """The text goes beside the name if there is room, and else below it."""
    column = _NAME_COLUMN if _width() >= _NAME_COLUMN + _MIN_TEXT_WIDTH else 4
    if name and (len(name) + 4 > column or not text.strip()):
        _print_wrapped("  ", name)
        name = ""
    _print_wrapped(f"  {name}".ljust(column), text)


def _print_wrapped(start: str, text: str) -> None:
    lines = textwrap.wrap(text, max(_width() - len(start), 1), break_on_hyphens=False)
    for index, line in enumerate(lines):
        print((" " * len(start) if index else start) + line.replace(_GLUE, " "))
