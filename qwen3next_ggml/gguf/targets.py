"""Where a repair may write."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

from .shards import shard_paths

# Ollama names a blob sha256-HASH. Hugging Face uses the bare hash, and where it cannot make
# links it keeps the files themselves among the snapshots.
_BLOB = re.compile(r"(sha256[-:])?([0-9a-f]{40}|[0-9a-f]{64})")
_HUB_FOLDER = re.compile(r"/models--[^/]+/(blobs|snapshots)/")


def in_place_target(source: Path) -> Path:
    """The file behind any links, so that they lead to the repaired one."""
    target = source.resolve()
    _refuse_cache(source, target)
    return target


def output_targets(
    sources: Sequence[Path], output: str | os.PathLike[str], force: bool
) -> list[Path]:
    """A folder takes the sources' names; any other name is given the shards' numbers."""
    path = Path(output)
    if path.is_dir() or os.fspath(output).endswith(("/", os.sep)):
        targets = [path / source.name for source in sources]
    else:
        targets = shard_paths(path, len(sources))
    if not (folder := targets[0].parent).is_dir():
        raise FileNotFoundError(f"The folder {folder} does not exist.")
    for target in targets:
        if target.exists() and any(target.samefile(source) for source in sources):
            raise ValueError(f"{target} is the input. Use --in-place to replace it.")
        require_free(target, force)
    return targets


def require_free(target: Path, force: bool) -> None:
    if not (target.exists() or target.is_symlink()):
        return
    if target.exists() and not target.is_file():
        raise ValueError(f"{target} is not a regular file. Give another name.")
    if not force:
        raise FileExistsError(f"{target} exists. Use --force to replace it.")
    _refuse_cache(target, target.parent.resolve() / target.name)


def _refuse_cache(named: Path, real: Path) -> None:
    if _BLOB.fullmatch(real.name) or _HUB_FOLDER.search(real.as_posix()):
        raise ValueError(
            f"{named} belongs to a content-addressed cache (Hugging Face or Ollama), which "
            "expects it never to change. Write the repaired model elsewhere, with -o."
        )
