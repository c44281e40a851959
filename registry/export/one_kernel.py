"""One kernel as plain files, without a manifest: its PTX, its C header and its cubin."""

import os
from pathlib import Path

from ptxgen.errors import UsageError
from ptxgen.kernel import Kernel
from ptxgen.registry.export.folder import MAX_FILE_BYTES, SIGNATURE, Change, apply_changes
from ptxgen.utils.files import read_bytes, read_text


def export_kernel(
    kernel: Kernel, path: str | Path, *, check: bool = False, header: bool = False, cubin: bool = False
) -> list[Change]:
    """Bring a kernel's files up to date, and say what that took. With `check`, only say it.

    `path` gets the PTX, and `header` and `cubin` add a `.h` and a `.cubin` of the same name. If `path` is
    itself one of those two, no PTX file is written.
    """
    if not os.path.basename(path) or os.path.isdir(path):
        raise UsageError(f"cannot write {str(path)!r}: give the name of a file.")
    path = Path(path)
    extras: dict[str, str | bytes] = {}
    if header:
        from ptxgen.registry.export.c_header import c_header
        from ptxgen.registry.export.c_syntax import HeaderKernel

        extras[".h"] = c_header([HeaderKernel(kernel.variant.slug, kernel.ptx, kernel.manifest)])
    if cubin:
        from ptxgen.checking.ptxas import assemble

        extras[".cubin"] = assemble(kernel.ptx, kernel.target).cubin
    wanted = {path: extras.pop(path.suffix.lower(), kernel.ptx)}
    wanted |= {path.with_suffix(suffix): content for suffix, content in extras.items()}
    if len(wanted) > 1 and os.path.exists(path) and not os.path.isfile(path):
        raise UsageError(f"{path} is a pipe or a device, so no other file can go beside it.")
    changes = []
    for file, new in wanted.items():
        read = read_text if isinstance(new, str) else read_bytes
        old = read(file, MAX_FILE_BYTES) if os.path.isfile(file) else None
        if file != path and isinstance(old, str) and SIGNATURE not in old:
            raise UsageError(
                f"{file} is in the way, and ptxgen did not write it. Move it, or use another name."
            )
        if old != new:
            changes.append(Change(file, old, new))
    if not check:
        apply_changes(changes)
    return changes
