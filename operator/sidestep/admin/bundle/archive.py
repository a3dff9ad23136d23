"""Writes the bundle's archive: private to its owner, whole or not at all, and never over another file."""

import io
import os
import tarfile
import tempfile
from collections.abc import Mapping
from pathlib import Path

from sidestep.model.base.errors import SidestepError

FOLDER = "sidestep-bundle"


def check_path(name: str) -> Path:
    """Return the path, or raise the error that `write` would, so that it comes before the slow part."""
    path = Path(name)
    if name in ("", "-") or name.endswith(os.sep) or os.path.isdir(path):
        raise SidestepError(f"{name!r} is not the name of a file, such as sidestep-bundle.tar.gz")
    try:
        tempfile.TemporaryFile(dir=path.parent).close()
        path.lstat()
    except OSError as error:
        if (
            isinstance(error, FileNotFoundError)
            and os.path.isdir(path.parent)
            and error.filename == str(path)
        ):
            return path
        raise _cannot_write(path, error) from None
    raise _cannot_write(path, FileExistsError())


def write(path: Path, files: Mapping[str, str], now: float) -> None:
    """Write the texts, by their names, as a gzipped tar file with one folder."""
    try:
        with tempfile.TemporaryDirectory(dir=path.parent, prefix=".sidestep-") as folder:
            draft = Path(folder, "bundle.tar")
            draft.touch(0o600)
            with draft.open("wb") as file:
                with tarfile.open(fileobj=file, mode="w:gz") as archive:
                    for name, text in files.items():
                        data, member = text.encode(errors="replace"), tarfile.TarInfo(f"{FOLDER}/{name}")
                        member.size, member.mtime, member.mode = len(data), int(now), 0o600
                        archive.addfile(member, io.BytesIO(data))
                file.flush()
                os.fsync(file.fileno())
            try:
                os.link(draft, path)
            except OSError:  # Either the name is taken by now, or this file system has no hard links.
                path.touch(0o600, exist_ok=False)
                draft.replace(path)
    except OSError as error:
        raise _cannot_write(path, error) from None


def _cannot_write(path: Path, error: OSError) -> SidestepError:
    if isinstance(error, FileExistsError):
        return SidestepError(f"{path} already exists; remove it, or name another file")
    return SidestepError(f"cannot write {path}: {error.strerror or error}")
