"""Writes files whole or not at all."""

import contextlib
import os
import shutil
import uuid
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from core.errors import SaveError

PathLike = str | os.PathLike[str]
_MARK = ".core-quant"  # lists the files of an exported folder


@contextlib.contextmanager
def _explained(path: PathLike) -> Iterator[None]:
    try:
        yield
    except SaveError:
        raise
    except (OSError, ValueError, RuntimeError, TypeError) as error:  # the last three for a name that cannot be one
        remedy = "Check the name, the folder's permissions and the free space. Any earlier file is unchanged."
        cause = f"{os.fspath(path)!r} cannot be written: {getattr(error, 'strerror', None) or error}."
        raise SaveError(cause, remedy) from error


def is_special(path: Path) -> bool:
    """Whether it is a pipe, a device or a socket, which is written to and never replaced."""
    return path.exists() and not path.is_file()


def require_writable(path: PathLike) -> Path:
    """Raises before any work is done. A symbolic link is followed, so that it stays a link."""
    if not isinstance(path, str | os.PathLike):
        raise SaveError(f"the path cannot be {path!r}.", "Pass a file name.")
    with _explained(path):
        given = Path(path).expanduser()
        if given.is_dir() or os.fspath(path).endswith(("/", os.sep)):
            raise SaveError(f"'{path}' is a folder.", "Add a file name to the path.")
        if is_special(given):
            return given
        target = Path(os.path.realpath(given))
        if not target.parent.is_dir():
            raise SaveError(f"the folder '{Path(path).parent}' does not exist.", "Create it, or choose another path.")
        if target.is_symlink():
            raise SaveError(f"'{path}' is a link that leads back to itself.", "Remove it, or choose another path.")
    return target


def write_whole(path: PathLike, content: bytes | Path, beside: Mapping[str, Iterable[bytes]] | None = None) -> None:
    """`beside` has further files of the same folder, by name and in pieces. None is replaced until all are written."""
    target, own = require_writable(path), _pieces(content) if isinstance(content, Path) else [content]
    files = {require_writable(target.with_name(name)): pieces for name, pieces in (beside or {}).items()}
    if files and any(map(is_special, (target, *files))):
        raise SaveError(f"the model takes several files, but '{path}' or its neighbour is none.", "Pass a file name.")
    with _explained(path), contextlib.ExitStack() as cleanup:
        if is_special(target):
            return _write_through(target, b"".join(own))
        written = {each: each.with_name(f".{uuid.uuid4().hex}.part") for each in (*files, target)}
        for final, pieces in (*files.items(), (target, own)):
            with written[final].open("xb") as file:
                cleanup.callback(written[final].unlink, missing_ok=True)
                file.writelines(pieces)
                file.flush()
                os.fsync(file.fileno())
            if final.exists():
                shutil.copymode(final, written[final])
        for final, temporary in written.items():
            os.replace(temporary, final)


def require_writable_folder(path: PathLike) -> Path:
    """One that does not exist yet, is empty, or holds an earlier export. Another may hold the user's only model."""
    if not isinstance(path, str | os.PathLike):
        raise SaveError(f"the path cannot be {path!r}.", "Pass the name of a folder.")
    with _explained(path):
        folder = Path(os.path.realpath(Path(path).expanduser()))
        if not folder.parent.is_dir():
            raise SaveError(f"the folder '{Path(path).parent}' does not exist.", "Create it, or choose another path.")
        if folder.exists() and not (folder / _MARK).exists() and (not folder.is_dir() or any(folder.iterdir())):
            raise SaveError(f"'{path}' exists, and is no earlier export.", "Choose a new or an empty folder.")
    return folder


def write_folder(path: PathLike, source: Path) -> None:
    """Copies the files in `source`, and removes those of an earlier export. None is replaced until all are written."""
    folder, files = require_writable_folder(path), sorted(source.iterdir())
    with _explained(path):
        earlier = (folder / _MARK).read_text(encoding="utf-8").splitlines() if (folder / _MARK).exists() else []
        folder.mkdir(exist_ok=True)
        names = [file.name for file in files]
        write_whole(folder / _MARK, "\n".join(names).encode(), {file.name: _pieces(file) for file in files})
        for file in folder.iterdir():
            if file.name in earlier and file.name not in names:
                file.unlink()


def _pieces(path: Path) -> Iterator[bytes]:
    with path.open("rb") as file:
        yield from iter(lambda: file.read(1 << 24), b"")


def _write_through(path: Path, content: bytes) -> None:
    """A pipe that nothing reads fails at once, where a plain `open` would wait for ever."""
    with open(os.open(path, os.O_WRONLY | getattr(os, "O_NONBLOCK", 0)), "wb") as file:
        os.set_blocking(file.fileno(), True)
        file.write(content)
