"""Writes the repaired model."""

import contextlib
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from .._base.atomic import StagedFile
from .copier import Copier
from .files import Shard
from .findings import Finding
from .reader import read_model
from .rules import apply_rules
from .storage import Progress, require_space
from .targets import in_place_target, output_targets, require_free

_SPACE_ADVICE = "Make room, or write to another disk with -o."


@dataclass(frozen=True)
class Repair:
    """What `repair` did, or in a dry run would do."""

    repaired: tuple[Finding, ...]
    remaining: tuple[Finding, ...]
    written: tuple[Path, ...]


@dataclass(frozen=True)
class _Job:
    old: Shard
    new: Shard | None  # None if no rule touched the file
    target: Path

    @property
    def size(self) -> int:
        return self.new.header.file_size() if self.new else self.old.size

    @property
    def work(self) -> int:
        return sum(tensor.size for tensor in self.new.header.tensors) if self.new else self.old.size

    def write(self, staged: StagedFile, advance: Callable[[int], None]) -> None:
        with self.old.path.open("rb") as source:
            copier = Copier(source, staged.file, advance)
            if self.new:
                tensors = self.new.header.tensors
                self.new.header.write(staged.file, lambda i: copier.copy_tensor(tensors[i]))
            else:
                copier.copy(range(self.old.size))
        staged.finish()


def repair(
    path: str | os.PathLike[str],
    output: str | os.PathLike[str] | None = None,
    *,
    in_place: bool = False,
    force: bool = False,
    drop_extras: bool = False,
    dry_run: bool = False,
    progress: Progress | None = None,
) -> Repair:
    """Write a model with its faults repaired, to `output` (a file or a folder) or `in_place`.

    Any shard's name means the whole set. `force` replaces an existing output, `drop_extras` leaves
    out Ollama's vision and prediction tensors, and `progress(done, total)` is called with bytes.
    Whatever goes wrong, no file is left half written.
    """
    if in_place == (output is not None) and (in_place or not dry_run):
        raise ValueError("Give either an output (-o) or --in-place.")
    model = read_model(path)
    verdict = apply_rules(model, drop_extras)
    changes = [
        (old, None if old.packed and old.header == new.header else new)
        for old, new in zip(model.shards, verdict.repaired.shards, strict=True)
    ]
    jobs = []
    if in_place:
        targets = [in_place_target(shard.path) for shard in model.shards]
        jobs = [_Job(*c, target) for c, target in zip(changes, targets, strict=True) if c[1]]
        _require_space_in_place(jobs)
    elif output is not None:
        targets = output_targets([shard.path for shard in model.shards], output, force)
        jobs = [_Job(*change, target) for change, target in zip(changes, targets, strict=True)]
        require_space(targets[0].parent, sum(job.size for job in jobs), _SPACE_ADVICE)

    done, total = 0, sum(job.work for job in jobs)

    def advance(size: int) -> None:
        nonlocal done
        done += size
        if progress:
            progress(done, total)

    if not dry_run:
        # In place, one file at a time needs the least room. The first goes first: its new count
        # of tensors is what marks an interrupted set.
        for batch in [[job] for job in jobs] if in_place else [jobs]:
            _write(batch, advance, replace=force or in_place)
    return Repair(verdict.fixed, verdict.remaining, tuple(job.target for job in jobs))


def _require_space_in_place(jobs: Sequence[_Job]) -> None:
    growth = 0
    for job in jobs:
        require_space(job.target.parent, growth + job.size, _SPACE_ADVICE)
        freed = job.old.size if job.target.stat().st_nlink == 1 else 0
        growth += job.size - freed


def _write(jobs: Sequence[_Job], advance: Callable[[int], None], replace: bool) -> None:
    """No file gets its name until all are on the disk."""
    with contextlib.ExitStack() as stack:
        files = []
        for job in jobs:
            try:
                files.append(stack.enter_context(contextlib.closing(StagedFile(job.target))))
                job.write(files[-1], advance)
            except OSError as error:
                fault = f"Cannot write {job.target}: {error.strerror}. The input is intact."
                raise OSError(error.errno, fault) from error
        for job in jobs:
            require_free(job.target, replace)  # Minutes may have passed since the first look.
        for staged in files:
            staged.publish()
