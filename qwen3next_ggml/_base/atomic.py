"""Writing a file so that its name never stands for part of it."""

import contextlib
import errno
import os
import secrets
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

_OWN_FILES = Path("/proc/self/fd")


class StagedFile:
    """Write to `file`, then `finish` and `publish`. Closing it before that leaves nothing."""

    def __init__(self, target: Path, mode: int = 0o666) -> None:
        self._target = target
        self._partial = target.with_name(f"{target.name[:50]}.{secrets.token_hex(4)}.partial")
        nameless = _open_nameless(target.parent, mode)
        self._nameless = nameless is not None
        self.file: BinaryIO = nameless or open(  # noqa: SIM115
            self._partial, "xb", opener=lambda path, flags: os.open(path, flags, mode)
        )

    def finish(self) -> None:
        self.file.flush()
        os.fsync(self.file.fileno())

    def publish(self) -> None:
        if self._nameless:
            # A folder descriptor makes Python call linkat, which can follow this kind of link.
            with _opened(_OWN_FILES) as own_files:
                os.link(str(self.file.fileno()), self._partial, src_dir_fd=own_files)
        self.file.close()
        if self._target.exists():
            _copy_permissions(self._target, self._partial)
        self._partial.replace(self._target)
        # Windows and some network file systems cannot flush a folder.
        with contextlib.suppress(OSError), _opened(self._target.parent) as folder:
            os.fsync(folder)

    def close(self) -> None:
        with contextlib.suppress(OSError):  # On a full disk, closing fails to flush.
            self.file.close()
        self._partial.unlink(missing_ok=True)


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A file that becomes `path` if the block ends well. If new, only its owner may read it."""
    path = Path(os.path.realpath(path))
    if path.exists() and not path.is_file():
        raise OSError(errno.EEXIST, "it is not a regular file", str(path))
    with contextlib.closing(StagedFile(path, mode=0o600)) as staged:
        yield staged.file
        staged.finish()
        staged.publish()


def _open_nameless(folder: Path, mode: int) -> BinaryIO | None:
    """Linux frees a file without a name even if we are killed."""
    if hasattr(os, "O_TMPFILE") and _OWN_FILES.is_dir():
        with contextlib.suppress(OSError):
            return os.fdopen(os.open(folder, os.O_TMPFILE | os.O_WRONLY, mode), "wb")
    return None


@contextlib.contextmanager
def _opened(folder: Path) -> Iterator[int]:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def _copy_permissions(old: Path, new: Path) -> None:
    """As far as this user and this file system allow."""
    status = old.stat()
    with contextlib.suppress(OSError):
        new.chmod(status.st_mode & 0o777)
        if hasattr(os, "chown"):
            os.chown(new, status.st_uid, status.st_gid)
