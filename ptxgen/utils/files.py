"""Reading the files that people give us, and writing ours so that nobody ever sees half of one."""

import codecs
import os
import stat
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from ptxgen.errors import UsageError

_BYTE_ORDER_MARKS = {codecs.BOM_UTF16_LE: "utf-16", codecs.BOM_UTF16_BE: "utf-16"}


def read_bytes(path: str | Path, max_bytes: int) -> bytes:
    """A larger file is refused unread."""
    try:
        with open(path, "rb") as file:
            data = file.read(max_bytes + 1)
    except (OSError, ValueError) as error:
        raise UsageError(f"cannot read {path}: {_reason(error)}.") from None
    if len(data) > max_bytes:
        raise UsageError(f"{path} is larger than the limit of {max_bytes:,} bytes.")
    return data


def read_text(path: str | Path, max_bytes: int) -> str:
    """A text file with plain line ends, however an editor saved it."""
    data = read_bytes(path, max_bytes)
    try:
        text = data.decode(_BYTE_ORDER_MARKS.get(data[:2], "utf-8-sig"))
    except UnicodeDecodeError:
        text = data.decode("cp1252", errors="replace")  # an accent in a comment should not stop anybody
    return text.replace("\r\n", "\n").replace("\r", "\n")


def write_file(path: str | Path, content: str | bytes) -> None:
    """Replace the file in one step, making its folder if need be. After a failure the old file is intact."""
    with drafted(path, content) as put_in_place:
        put_in_place()


@contextmanager
def drafted(path: str | Path, content: str | bytes) -> Iterator[Callable[[], None]]:
    """Write the content beside the file, and give what replaces the file with it. That needs no more room."""
    if not os.path.basename(path):
        raise UsageError(f"cannot write {str(path)!r}: give the name of a file.")
    data = content.encode() if isinstance(content, str) else content
    with _writing(path):
        mode = os.stat(path).st_mode if os.path.exists(path) else None
        real = Path(os.path.realpath(path))
        draft = real.parent / f".ptxgen-{os.urandom(6).hex()}.tmp"
    is_file = mode is None or stat.S_ISREG(mode)

    def put_in_place() -> None:
        with _writing(path):
            if is_file:
                draft.replace(real)
            else:  # a pipe or a device, such as /dev/stdout, is there to be written to
                Path(path).write_bytes(data)

    try:
        if is_file:
            with _writing(path):
                if not real.parent.exists():
                    real.parent.mkdir(parents=True, exist_ok=True)
                draft.write_bytes(data)
                if mode is not None:
                    draft.chmod(stat.S_IMODE(mode))
        yield put_in_place
    finally:
        if os.path.exists(draft):
            draft.unlink()


@contextmanager
def locked_folder(folder: Path, create: bool) -> Iterator[None]:
    """Wait for any other process or thread that holds the folder. This leaves no lock file behind.

    Nothing is locked on Windows, on a file system without `flock`, or if the folder is missing.
    """
    if create:
        with _writing(folder):
            folder.mkdir(parents=True, exist_ok=True)
    with ExitStack() as held:
        if sys.platform != "win32":
            import fcntl

            with suppress(OSError):
                descriptor = os.open(folder, os.O_RDONLY)
                held.callback(os.close, descriptor)
                fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield


@contextmanager
def _writing(path: str | Path) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError) as error:
        raise UsageError(f"cannot write {path}: {_reason(error)}.") from None


def _reason(error: Exception) -> str:
    return str(getattr(error, "strerror", None) or error).lower()
