"""Other people's kernels and formats: packages in the entry point group, and modules that the user names.

Installed plugins are loaded when a name is not found or all names are asked for, so a program that uses only
built-in kernels never waits for them.
"""

import os
import sys
import threading
import traceback
import warnings
from collections.abc import Callable, Iterable
from contextlib import redirect_stdout
from functools import cache, reduce
from importlib import import_module, invalidate_caches
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, NamedTuple

import ptxgen
from ptxgen.errors import PtxgenError, UsageError

if TYPE_CHECKING:
    from importlib.metadata import EntryPoint

GROUP = "ptxgen.kernels"

registered: dict[str, "ptxgen.Variant"] = {}
"""The variants that `register` was given, by their folded names."""
self_registering: list[type] = [ModuleType]
"""The types of what a plugin may name that have registered themselves by then. The formats add theirs."""
on_replace: list[Callable[[], None]] = []
"""What to call when a name gets a new meaning, so that no cache keeps a kernel built for the old one."""


class Plugin(NamedTuple):
    name: str
    """The name of its entry point."""
    package: str
    error: str | None
    """Why it failed to load, if it did."""


_lock = threading.RLock()
_loading = threading.local()
_tried: list[Plugin] = []


def installed_plugins() -> list[Plugin]:
    """Load every installed plugin that is not loaded yet, and list them all. One that fails is warned of."""
    with _lock:
        waiting = _waiting()
        # A plugin may look a name up while it is being imported, and is then left for a later call.
        while ready := [entry for entry in waiting if not _is_being_imported(entry.value)]:
            waiting.remove(ready[0])
            _load_entry_point(ready[0])
        return list(_tried)


def load_plugin(name: str | Path) -> None:
    """Import a module of kernels and formats, by its name or its path. The working folder is searched first.

    As in an entry point, `module:attribute` names variants to register, or a function to call.
    """
    given = str(name)
    is_path = given.lower().endswith(".py") or os.path.basename(given) != given
    path = Path(os.path.abspath(given))
    if is_path and not path.exists():
        raise UsageError(f"cannot import {given}: there is no such file.")
    folder = str(path.parent) if is_path else os.getcwd()
    sys.path.insert(0, folder)
    invalidate_caches()
    try:
        with redirect_stdout(sys.stderr):
            _add(_import_path(path) if is_path else _resolve(given))
    except (Exception, SystemExit) as error:
        raise UsageError(f"cannot import {given}: {_describe(error)}") from error
    finally:
        # The folder moves to the end, where it serves the module's later imports and shadows no package.
        if folder in sys.path:
            sys.path.remove(folder)
        if folder not in sys.path:
            sys.path.append(folder)


def replacing(what: str, name: str) -> None:
    """Call this before a name gets a new meaning.

    An installed plugin may not do that, since the meaning would then depend on whether it was loaded yet.
    """
    if getattr(_loading, "depth", 0):
        raise UsageError(f"the {what} name {name} is taken, and an installed plugin may only add names.")
    for forget in on_replace:
        forget()


def unknown(error: UsageError, what: str) -> UsageError:
    """The error of a name that was not found, with the ways in which a plugin may be the cause."""
    if failed := [plugin.name for plugin in _tried if plugin.error]:
        return UsageError(f"{error} It may belong to a plugin that failed to load: {', '.join(failed)}.")
    return UsageError(f"{error} For a {what} of your own, install its plugin or use `ptxgen --import`.")


@cache
def _waiting() -> "list[EntryPoint]":
    from importlib.metadata import entry_points

    try:
        return sorted(entry_points(group=GROUP), key=lambda entry: (entry.name, entry.value))
    except (OSError, TypeError, ValueError) as error:
        message = f"no plugin is loaded, since some package's entry_points.txt is damaged: {error}"
        warnings.warn(message, stacklevel=2)
        return []


def _is_being_imported(reference: str) -> bool:
    parts = reference.partition(":")[0].strip().split(".")
    modules = (sys.modules.get(".".join(parts[: end + 1])) for end in range(len(parts)))
    return any(getattr(getattr(module, "__spec__", None), "_initializing", False) for module in modules)


def _load_entry_point(entry: "EntryPoint") -> None:
    package, failure = f"{entry.dist.name} {entry.dist.version}" if entry.dist else entry.value, None
    _loading.depth = getattr(_loading, "depth", 0) + 1
    try:
        with redirect_stdout(sys.stderr):  # a stray print must not end up in emitted PTX or in JSON
            _add(_resolve(entry.value.partition("[")[0]))
    except (Exception, SystemExit) as error:
        failure = _describe(error)
    finally:
        _loading.depth -= 1
    _tried.append(Plugin(entry.name, package, failure))
    if failure:
        warnings.warn(f"the plugin {entry.name} of {package} failed to load: {failure}", stacklevel=3)


def _resolve(reference: str) -> object:
    module, _, attribute = (part.strip() for part in reference.partition(":"))
    return reduce(getattr, filter(None, attribute.split(".")), import_module(module))


def _import_path(path: Path) -> ModuleType:
    module = import_module(path.stem)
    found = [getattr(module, "__file__", None), *getattr(module, "__path__", ())]
    if not any(origin and os.path.samefile(origin, path) for origin in found):
        raise UsageError(f"another module is called {path.stem} already. Rename the file.")
    return module


def _add(thing: object) -> None:
    """A module registers its kernels as it is imported, and a format registers itself as it is defined."""
    kind = thing if isinstance(thing, type) else type(thing)
    if thing is None or issubclass(kind, tuple(self_registering)):
        return
    if isinstance(thing, ptxgen.Variant):
        if not any(thing is variant for variant in registered.values()):
            ptxgen.register(thing)
    elif isinstance(thing, Iterable) and not isinstance(thing, str):
        for item in thing:
            _add(item)
    elif callable(thing) and not isinstance(thing, type):
        _add(thing())
    else:
        raise UsageError(f"expected a module, a Variant, a format, a list or a function, not {thing!r:.60}.")


def _describe(error: BaseException) -> str:
    """The cause in one line, with the last line of the plugin's own code that led to it."""
    cause = str(error) if isinstance(error, PtxgenError) else f"{type(error).__name__}: {error}"
    places = [
        f" ({frame.f_code.co_filename}, line {line})"
        for frame, line in traceback.walk_tb(error.__traceback__)
        if frame.f_globals.get("__name__", "").partition(".")[0] not in ("ptxgen", "importlib", "abc")
    ]
    return " ".join(cause.split()) + "".join(places[-1:])
