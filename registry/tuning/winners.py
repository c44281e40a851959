"""The file of tuned configurations: JSON Lines, one winner a line, the later overriding the earlier.

Writers only ever append a whole line in one write, so they need no lock, and a file that was cut short
loses nothing but its last line. Readers also take records as `jq` leaves them: sorted, indented or in a list.
"""

from __future__ import annotations

import functools
import json
import os
import re
import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from ptxgen import specs
from ptxgen.errors import PtxgenError, UsageError
from ptxgen.options import spell
from ptxgen.registry.catalog import find_variant
from ptxgen.registry.common.sizes import round_up
from ptxgen.registry.export.request import Request
from ptxgen.targets import parse_target
from ptxgen.utils.files import read_text
from ptxgen.variant import Variant

VERSION = 1
SHIPPED = Path(specs.__file__).with_name("tuning.jsonl")

_MAX_BYTES = 1 << 24
_OPENING = '{"version"'
_RECORD_START = re.compile(r"^(?=[ \t]*\{)", re.MULTILINE)
_NO_SEPARATOR = re.compile(r"[^\s,\[\]]")
_SMALL_M = (8, 16, 32, 48, 64, 96)
_IGNORED_PARAMETERS = ("config", "strided")
"""A winner applies whatever values these parameters have."""


def row_class(rows: int) -> int:
    """Round `rows` up to the count for which a configuration is chosen."""
    step = max(128, 1 << max(rows.bit_length() - 5, 0))
    return next((m for m in _SMALL_M if rows <= m), round_up(rows, step))


@dataclass(frozen=True)
class Winner:
    gpu: str
    target: str
    kernel: str
    parameters: Mapping[str, Any]
    config: str
    microseconds: float

    def append_to(self, path: str | Path) -> None:
        line = json.dumps({"version": VERSION, **asdict(self)}) + "\n"
        Tuning.prepare(path)
        try:
            with open(path, "ab+", buffering=0) as file:
                file.seek(max(file.seek(0, os.SEEK_END) - 1, 0))
                was_cut = file.read(1) not in (b"", b"\n")
                file.write(b"\n" * was_cut + line.encode())
        except OSError as error:
            raise UsageError(f"cannot write {path}: {error.strerror}.") from None


class Tuning:
    """Tuned configurations, to be looked up by kernel, parameters, target and GPU."""

    def __init__(self, winners: Iterable[Winner] = ()) -> None:
        self._configs: dict[tuple[Any, ...], str] = {}
        for winner in winners:
            with suppress(PtxgenError):  # a kernel or a parameter of some other release
                key = _key(find_variant(winner.kernel), winner.parameters, winner.target)
                self._configs[*key, winner.gpu] = self._configs[*key, None] = winner.config

    @staticmethod
    def read(path: str | Path) -> Tuning:
        """Read a tuning file. The name "shipped" stands for the winners that come with ptxgen."""
        is_shipped = str(path).lower() == "shipped" and not os.path.exists(path)
        return Tuning(_read(SHIPPED if is_shipped else path))

    @staticmethod
    def own_file() -> Path:
        """Where `ptxgen tune` writes unless told otherwise, and where `ops` look."""
        return Path(
            os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "ptxgen", "tuning.jsonl"
        )

    @staticmethod
    def prepare(path: str | Path) -> None:
        """Make the file if need be. Refuse one that cannot be written, or that holds something else."""
        try:
            Path(path).parent.mkdir(parents=True, exist_ok=True)
            Path(path).open("ab").close()
        except (OSError, ValueError) as error:
            raise UsageError(f"cannot write {path}: {getattr(error, 'strerror', error)}.") from None
        _records(path)

    def config(
        self, variant: Variant, options: Mapping[str, Any], target: str, gpu: str | None = None
    ) -> str | None:
        """Find the winner on that model of GPU, or else on the last one tuned for the same target."""
        key = _key(variant, options, target)
        return self._configs.get((*key, gpu)) or self._configs.get((*key, None))

    def config_on(self, gpu: str, variant: Variant, options: Mapping[str, Any], target: str) -> str | None:
        """Find the winner on exactly that model of GPU."""
        return self._configs.get((*_key(variant, options, target), gpu))

    def apply(self, request: Request) -> Request:
        """Add the tuned configuration to a request, if there is one and the request names none."""
        variant, options = request.variant, request.options
        if "config" not in variant.options or variant.read_options(options)["config"] is not None:
            return request
        config = self.config(variant, options, request.target)
        return replace(request, options={**options, "config": config}) if config else request


@functools.cache
def usual_tuning() -> Tuning:
    """The shipped winners, overridden by the user's own. A damaged file must not stop a model."""
    winners = _read(SHIPPED)
    if os.path.exists(own := Tuning.own_file()):
        try:
            winners += _read(own)
        except UsageError as error:
            warnings.warn(f"{error} Its configurations are not used.", stacklevel=2)
    return Tuning(winners)


def _key(variant: Variant, options: Mapping[str, Any], target: str) -> tuple[Any, ...]:
    values = variant.read_options(options)
    if "m" in values:
        values["m"] = row_class(values["m"])
    kept = (spell(value) for name, value in values.items() if name not in _IGNORED_PARAMETERS)
    return variant.name, parse_target(target).name, *kept


def _values(text: str) -> Iterator[tuple[int, Any]]:
    """Yield each JSON value with its line. Damaged text gives None, and ends at the next record."""
    line, decoder = 1, json.JSONDecoder()
    for part in _RECORD_START.split(text):
        end = 0
        while start := _NO_SEPARATOR.search(part, end):
            try:
                value, end = decoder.raw_decode(part, start.start())
            except (ValueError, RecursionError):
                value = None
            yield line, value
            if not isinstance(value, dict):
                break
        line += part.count("\n")


def _records(path: str | Path) -> list[tuple[int, Any]]:
    text = read_text(path, _MAX_BYTES)
    records = list(_values(text))
    is_ours = (
        _OPENING.startswith(text.strip())
        or any(line.lstrip().startswith(_OPENING) for line in text.split("\n"))
        or any(isinstance(record, dict) and {"version", "config"} <= record.keys() for _, record in records)
    )
    if not is_ours:
        raise UsageError(f"{path} is not a tuning file. `ptxgen tune` makes those.")
    return records


def _winner(record: Any) -> Winner:
    match record:
        case {"version": version} if version != VERSION:
            raise UsageError(f"it has version {version!r:.20}, not {VERSION}.")
        case {
            "gpu": str(gpu),
            "target": str(target),
            "kernel": str(kernel),
            "parameters": dict(parameters),
            "config": str(config),
        }:
            _key(find_variant(kernel), parameters | {"config": config}, target)  # refuses what it cannot read
            return Winner(gpu, target, kernel, parameters, config, record.get("microseconds", 0))
    raise UsageError("it is cut short or damaged.")


def _read(path: str | Path) -> list[Winner]:
    records, winners, skipped = _records(path), [], []
    for line, record in records:
        try:
            winners.append(_winner(record))
        except PtxgenError as error:
            skipped.append(f"{path}:{line}: this record is skipped: {error}")
    versions = [record.get("version", VERSION) for _, record in records if isinstance(record, dict)]
    if not winners and (others := [version for version in versions if version != VERSION]):
        raise UsageError(f"{path} has version {others[0]!r:.20}, not {VERSION}. Tune again.")
    if skipped:
        warnings.warn(skipped[0] + f" So are {len(skipped) - 1} more." * (len(skipped) > 1), stacklevel=3)
    return winners
