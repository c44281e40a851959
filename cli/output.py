"""Results go to stdout; progress and remarks go to stderr."""

import json
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeVar

import click

T = TypeVar("T")

_LARGE_BYTES = 500e6

json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


def remark(text: str) -> None:
    print(text, file=sys.stderr)


def print_json(value: Any) -> None:
    print(json.dumps(value, indent=2))


def print_columns(rows: Sequence[Sequence[object]], indent: str = "") -> None:
    widths = [max(len(str(cell)) for cell in column) for column in zip(*rows, strict=True)]
    for row in rows:
        cells = (str(cell).ljust(width) for cell, width in zip(row, widths, strict=True))
        print(f"{indent}{'  '.join(cells)}".rstrip())


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"


@contextmanager
def progress(items: Sequence[T], doing: str) -> Iterator[Iterator[T]]:
    """Yield an iterator over the items. On a terminal, a progress bar names the current one."""
    if len(items) < 2 or not sys.stderr.isatty():
        yield iter(items)
        return
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

    columns = (
        BarColumn(),
        MofNCompleteColumn(),
        TimeElapsedColumn(),
        TextColumn("{task.description}", markup=False),
    )
    # Results that go to the same terminal must pass through rich, to appear above the bar.
    bar = Progress(
        doing,
        *columns,
        console=Console(stderr=True, soft_wrap=True, highlight=False, markup=False),
        transient=True,
        redirect_stdout=sys.stdout.isatty(),
    )
    task = bar.add_task("", total=len(items))

    def each() -> Iterator[T]:
        for done, item in enumerate(items):
            bar.update(task, completed=done, description=str(item)[:50])
            yield item

    with bar:
        yield each()


@contextmanager
def byte_progress(total: int, doing: str) -> Iterator[Callable[[int], None]]:
    """Yield the function that counts bytes as done. On a terminal, a large total gets a progress bar."""
    from rich.console import Console
    from rich.progress import BarColumn, DownloadColumn, Progress, TimeElapsedColumn

    is_shown = total >= _LARGE_BYTES and sys.stderr.isatty()
    columns = BarColumn(), DownloadColumn(), TimeElapsedColumn()
    with Progress(doing, *columns, console=Console(stderr=True), transient=True, disable=not is_shown) as bar:
        yield partial(bar.advance, bar.add_task("", total=total))
