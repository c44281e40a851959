"""The table of weight formats by name."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from ptxgen.errors import UsageError
from ptxgen.utils import plugins
from ptxgen.utils.names import fold, look_up

T = TypeVar("T")


def _with_plugins(method: Callable[..., Any]) -> Any:
    def loaded(table: dict[str, Any]) -> Any:
        plugins.installed_plugins()
        return method(table)

    return loaded


class FormatTable(dict[str, T]):
    """A dict that loads the installed plugins when a name is missing, and before it lists its names."""

    __iter__ = _with_plugins(dict.__iter__)
    __len__ = _with_plugins(dict.__len__)
    __repr__ = _with_plugins(dict.__repr__)
    keys = _with_plugins(dict.keys)
    values = _with_plugins(dict.values)
    items = _with_plugins(dict.items)

    def __contains__(self, name: object) -> bool:
        if not super().__contains__(name):
            plugins.installed_plugins()
        return super().__contains__(name)

    def __missing__(self, name: str) -> T:
        if name not in self:
            raise KeyError(name)
        return self[name]

    def get(self, name: str, default: Any = None, /) -> Any:
        return super().get(name) if name in self else default

    def find(self, name: object) -> T:
        """The format that `name` means, in any spelling."""
        if (known := self._spelling(str(name))) is not None:
            return self[known]
        try:
            return look_up("format", name, self)
        except UsageError as error:
            raise plugins.unknown(error, "format") from None

    def define(self, name: str, format: T) -> None:
        if self._spelling(name) is not None:
            plugins.replacing("format", name)
        self[name] = format

    def _spelling(self, name: str) -> str | None:
        """The latest key that `name` is a spelling of, among those that are loaded."""
        if super().__contains__(name):
            return name
        return {fold(key): key for key in super().keys()}.get(fold(name))  # noqa: SIM118


class FormatNames(Sequence[str]):
    """The names that a table has when they are read, since a format may be defined after a kernel."""

    def __init__(self, table: FormatTable[Any]) -> None:
        self._table = table

    def __getitem__(self, index: Any) -> Any:
        return tuple(self._table)[index]

    def __len__(self) -> int:
        return len(self._table)
