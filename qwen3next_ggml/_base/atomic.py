"""Writing a file so that its name never stands for part of it."""

import contextlib
import errno
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

_PRIVATE = 0o600  # as tempfile makes it


class StagedFile:
    """Write to `file`, then `finish` and `publish`. Closing it before that leaves nothing."""

    def __init__(self, target: Path, mode: int = 0o666) -> None:
        self._target = target
        self._mode = mode
        descriptor, name = tempfile.mkstemp(".partial", f"{target.name[:50]}.", target.parent)
        self._partial = Path(name)
        self.file: BinaryIO = os.fdopen(descriptor, "wb")

    def finish(self) -> None:
        self.file.flush()
        os.fsync(self.file.fileno())

    def publish(self) -> None:
        self.file.close()
        with contextlib.suppress(OSError):  # as far as this user and this file system allow
            self._set_permissions()
        self._partial.replace(self._target)
        # Windows and some network file systems cannot flush a folder.
        with contextlib.suppress(OSError), _opened(self._target.parent) as folder:
            os.fsync(folder)

    def close(self) -> None:
        with contextlib.suppress(OSError):  # On a full disk, closing fails to flush.
            self.file.close()
        self._partial.unlink(missing_ok=True)

    def _set_permissions(self) -> None:
        """Those of the file that it replaces, or else of any new file."""
        if self._target.exists():
            old = self._target.stat()
            self._partial.chmod(old.st_mode & 0o777)
            if hasattr(os, "chown"):
                os.chown(self._partial, old.st_uid, old.st_gid)
        elif self._mode != _PRIVATE:
            umask = os.umask(0o077)  # it can only be read by setting it
            os.umask(umask)
            self._partial.chmod(self._mode & ~umask)


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A file that becomes `path` if the block ends well. If new, only its owner may read it."""
    path = Path(os.path.realpath(path))
    if path.exists() and not path.is_file():
        raise OSError(errno.EEXIST, "it is not a regular file", str(path))
    with contextlib.closing(StagedFile(path, mode=_PRIVATE)) as staged:
        yield staged.file
        staged.finish()
        staged.publish()


@contextlib.contextmanager
def _opened(folder: Path) -> Iterator[int]:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)
