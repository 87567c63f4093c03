"""Writes a file whole or not at all."""

import contextlib
import os
import shutil
import uuid
from pathlib import Path

from core.errors import SaveError

PathLike = str | os.PathLike[str]


def require_writable(path: PathLike) -> Path:
    """Raises before any work is done. A symbolic link is followed, so that it stays a link."""
    if not isinstance(path, str | os.PathLike):
        raise SaveError(f"the path cannot be {path!r}.", "Pass a file name.")
    target = Path(os.path.realpath(Path(path).expanduser()))
    if target.is_dir():
        raise SaveError(f"'{path}' is a folder.", "Add a file name to the path.")
    if not target.parent.is_dir():
        raise SaveError(f"the folder '{Path(path).parent}' does not exist.", "Create it, or choose another path.")
    return target


def write_whole(path: PathLike, content: bytes) -> None:
    target = require_writable(path)
    temporary = target.with_name(f".{uuid.uuid4().hex}.part")
    try:
        with temporary.open("xb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        if target.exists():
            shutil.copymode(target, temporary)
        os.replace(temporary, target)
    except OSError as error:
        remedy = "Check the folder's permissions and free space. Any earlier file is unchanged."
        raise SaveError(f"'{path}' cannot be written: {error.strerror or error}.", remedy) from error
    finally:
        with contextlib.suppress(OSError):
            temporary.unlink()
