"""A folder of PTX files and the `manifest.json` that lists them. Other files there are never touched."""

import difflib
import hashlib
import json
import os
import re
from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from ptxgen.errors import UsageError
from ptxgen.kernel import Kernel
from ptxgen.registry.catalog import build
from ptxgen.registry.export.request import Request, located
from ptxgen.utils.files import drafted, locked_folder, read_bytes, read_text
from ptxgen.utils.schema import Fields, check_version, format_version

if TYPE_CHECKING:
    from ptxgen.registry.export.bound_plan import ModelPlan
    from ptxgen.runtime import Program

MANIFEST = "manifest.json"
HEADER = "kernels.h"
PLAN = "plan.json"
SIGNATURE = "\n// Emitted by ptxgen.\n"
"""Every PTX file and header of ours has this line, so a file with it may be overwritten."""
MAX_FILE_BYTES = 1 << 28

_GENERATOR = "ptxgen"
_FILE_NAME = re.compile(r"\w[\w.-]{,240}\.ptx", re.ASCII)
_LISTING = [
    ("exported", "id"),
    ("file", "sha256"),
    ("kernel", "kernel"),
    ("kernel", "target"),
    ("kernel", "parameters"),
]
"""The fields that are checked when a folder is listed, with their definitions. `Program` checks the rest."""


@dataclass(frozen=True)
class Change:
    path: Path
    old: str | bytes | None
    new: str | bytes | None
    edited: bool = False
    """Whether a stale file was edited after it was exported. Such a file is not deleted."""

    @property
    def kind(self) -> Literal["missing", "stale", "changed"]:
        return "missing" if self.old is None else "stale" if self.new is None else "changed"

    @property
    def is_changed_ptx(self) -> bool:
        """Whether a PTX file changed. It may have any extension, so the other kinds are ruled out."""
        is_text = isinstance(self.old, str) and isinstance(self.new, str)
        return is_text and self.path.suffix.lower() not in (".h", ".json")

    def diff(self, max_lines: int = 40) -> str:
        """Give a unified diff of a text file. In PTX, it ignores renumbered registers and labels."""
        old, new = (text if isinstance(text, str) else "" for text in (self.old, self.new))
        if self.is_changed_ptx:
            from ptxgen.checking.ptx_diff import diff

            lines = diff(old, new, str(self.path)).splitlines()
        else:
            texts = old.splitlines(), new.splitlines()
            lines = list(difflib.unified_diff(*texts, str(self.path), "emitted now", n=2, lineterm=""))
        rest = [f"... and {len(lines) - max_lines} more lines"] * (len(lines) > max_lines)
        return "\n".join(lines[:max_lines] + rest)


@dataclass(frozen=True)
class Exported:
    """One kernel of a folder's manifest."""

    folder: Path
    manifest: dict[str, Any]

    @property
    def path(self) -> Path:
        return self.folder / str(self.manifest["file"])

    @property
    def ptx(self) -> str:
        return read_text(self.path, MAX_FILE_BYTES)

    @property
    def edited(self) -> bool:
        return bool(_digest(self.ptx) != self.manifest["sha256"])

    def load(self) -> "Program":
        """Load the exported PTX as a callable program. This needs nothing from the registry."""
        from ptxgen.runtime import Program

        text = self.ptx
        with located(str(self.path)):
            return Program(text, self.manifest)

    def rebuild(self) -> Kernel:
        """Build the same kernel from the registry, which supplies the reference to verify the file with."""
        given = {name: value for name, value in self.manifest["parameters"].items() if value is not None}
        with located(f"{self.folder / MANIFEST}, {self.manifest['id']}"):
            if "target" in given:
                raise UsageError("the target is not a parameter.")
            return build(self.manifest["kernel"], target=self.manifest["target"], **given)


def export(
    requests: Iterable[Request],
    folder: str | Path,
    *,
    check: bool = False,
    header: bool = False,
    cubins: bool = False,
    plan: "ModelPlan | str | None" = None,
) -> list[Change]:
    """Bring a folder up to date, and say what that took. With `check`, only say it.

    `header` adds `kernels.h` for C programs, and `cubins` what ptxas makes of each kernel. `plan` adds a
    model's `plan.json`: it is that file's text, or an `llm.Plan`, whose model the header can then run too.

    Everything is written before the first file is replaced, so a bad request or a full disk leaves the
    folder as it was. Concurrent exports into one folder are serialised.
    """
    folder = Path(folder)
    if os.path.exists(folder) and not folder.is_dir():
        raise UsageError(f"{folder} is a file. A spec is emitted into a folder.")
    wanted = {folder / name: content for name, content in _files(requests, header, cubins, plan).items()}
    with locked_folder(folder, create=not check):
        changes = _changes(folder, wanted)
        if not check:
            apply_changes(changes)
    return changes


def _changes(folder: Path, wanted: dict[Path, str | bytes]) -> list[Change]:
    listed = _listed(folder) if os.path.lexists(folder / MANIFEST) else {}
    stale = {path: _read(path) for path in listed if path not in wanted and path.is_file()}
    changes = [Change(path, old, None, _digest(old) != listed[path]) for path, old in stale.items()]
    for path, content in wanted.items():
        old = _read(path) if os.path.lexists(path) else None
        if old != content:
            is_signed = isinstance(old, str) and SIGNATURE in old
            if path.is_symlink() or not (old is None or path in listed or path.name == MANIFEST or is_signed):
                raise UsageError(
                    f"{path} is in the way, and ptxgen did not write it. Move it, or change the id."
                )
            changes.append(Change(path, old, content))
    return changes


def read_export(path: str | Path) -> list[Exported]:
    """The kernels that a folder's manifest lists. `path` is the folder or the manifest."""
    file, document = _read_manifest(path)
    return [Exported(file.parent, item) for item in document["kernels"]]


def _listed(folder: Path) -> dict[Path, str]:
    """The digest of each file that the folder's manifest lists."""
    _, document = _read_manifest(folder)
    kernels = document["kernels"]
    files = [*kernels, *(item.get("cubin") for item in kernels), document.get("header"), document.get("plan")]
    return {folder / item["file"]: item["sha256"] for item in files if item}


def _read_manifest(path: str | Path) -> tuple[Path, dict[str, Any]]:
    file = Path(path, MANIFEST) if os.path.isdir(path) else Path(path)
    text, cure = read_text(file, MAX_FILE_BYTES), "Move it away, or use another folder."
    try:
        document = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{file} is not JSON: {error}. {cure}") from None
    if not isinstance(document, dict) or document.get("generator") != _GENERATOR:
        raise UsageError(f"{file} was not written by ptxgen. {cure}")
    check_version(Fields(document, "export", str(file)))
    try:
        kernels = Fields(document, "export", str(file))["kernels"]
        for index, item in enumerate(kernels):
            for definition, key in _LISTING:
                Fields(item, definition, f"{file}: kernel {index}")[key]
    except UsageError as error:
        raise UsageError(f"{error} {cure}") from None
    for item in kernels:
        if not (isinstance(name := item.get("file"), str) and _FILE_NAME.fullmatch(name)):
            raise UsageError(f"{file}: {name!r:.80} is not the name of a PTX file in its folder. {cure}")
    extras = [(item.get("cubin"), item["file"].removesuffix("ptx") + "cubin") for item in kernels]
    for item, name in [*extras, (document.get("header"), HEADER), (document.get("plan"), PLAN)]:
        if item is not None and not (
            isinstance(item, dict) and item.get("file") == name and "sha256" in item
        ):
            raise UsageError(f"{file} does not list {name} properly. {cure}")
    return file, document


def _files(
    requests: Iterable[Request], header: bool, cubins: bool, plan: "ModelPlan | str | None"
) -> dict[str, str | bytes]:
    """Build every file's contents. The manifest comes last, so it never lists a file not yet written."""
    contents: dict[str, str | bytes] = {}
    manifests: dict[str, dict[str, Any]] = {}
    images: dict[str, bytes] = {}

    def add(name: str, content: str | bytes) -> dict[str, str]:
        contents[name] = content
        return {"file": name, "sha256": _digest(content)}

    for request in requests if isinstance(requests, Iterable) else [requests]:
        if not isinstance(request, Request):
            given = type(requests if isinstance(requests, str) else request).__name__
            raise UsageError(f"export takes a list of `Request`s, as `read_spec(path)` gives, not a {given}.")
        kernel, stem = request.build(), request.id or request.variant.slug
        name = f"{stem}.{kernel.target}.ptx"
        if not _FILE_NAME.fullmatch(name) or contents.get(name, kernel.ptx) != kernel.ptx:
            raise UsageError(f"{request} cannot be written as {name!r:.80}. Give it another id.")
        manifests[name] = {"id": stem, **add(name, kernel.ptx), **kernel.manifest}
        if cubins:
            from ptxgen.checking.ptxas import assemble

            images[name] = assemble(kernel.ptx, kernel.target).cubin
            manifests[name]["cubin"] = add(f"{stem}.{kernel.target}.cubin", images[name])
    document = {"generator": _GENERATOR, "version": format_version(), "kernels": list(manifests.values())}
    if header:
        from ptxgen.registry.export.c_header import c_header
        from ptxgen.registry.export.c_syntax import HeaderKernel

        sources = [
            HeaderKernel(item["id"], str(contents[name]), item, images.get(name))
            for name, item in manifests.items()
        ]
        document["header"] = add(HEADER, c_header(sources, None if isinstance(plan, str) else plan))
    if plan is not None:
        document["plan"] = add(PLAN, plan if isinstance(plan, str) else plan.to_json())
    return contents | {MANIFEST: json.dumps(document, indent=1) + "\n"}


def _read(path: Path) -> str | bytes:
    return (read_bytes if path.suffix == ".cubin" else read_text)(path, MAX_FILE_BYTES)


def apply_changes(changes: list[Change]) -> None:
    """Write drafts of all the new files, and only then put them in place.

    Stale files are deleted in between, since a new name may differ from an old one only in case.
    """
    with ExitStack() as drafts:
        replacements = [drafts.enter_context(drafted(c.path, c.new)) for c in changes if c.new is not None]
        for path in (c.path for c in changes if c.new is None and not c.edited):
            try:
                path.unlink(missing_ok=True)
            except OSError as error:
                raise UsageError(f"cannot delete {path}: {error.strerror}.") from None
        for put_in_place in replacements:
            put_in_place()


def _digest(content: str | bytes) -> str:
    return hashlib.sha256(content.encode() if isinstance(content, str) else content).hexdigest()
