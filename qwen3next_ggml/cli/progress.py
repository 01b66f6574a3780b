"""A progress bar on stderr, for slow work and on a terminal only."""

import sys
import time
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rich.progress import Progress

_DELAY_SECONDS = 0.3  # quicker work would only flicker
_LABELS = {"load": "Loading the model", "prompt": "Reading the prompt"}


class ProgressBar:
    """Call it with a stage and how much of it is done. The bar goes away when all is."""

    def __init__(self) -> None:
        self._began: float | None = None
        self._bar: Progress | None = None

    def __call__(self, stage: str, done: int, total: int) -> None:
        if done >= total:
            self.close()
        elif self._bar:
            self._bar.update(self._bar.task_ids[0], completed=done, total=total)
        elif self._began is None:
            self._began = time.monotonic()
        elif time.monotonic() - self._began > _DELAY_SECONDS and sys.stderr.isatty():
            from rich.console import Console
            from rich.progress import Progress

            self._bar = Progress(
                console=Console(stderr=True), transient=True, redirect_stdout=False
            )
            self._bar.add_task(_LABELS.get(stage, stage), completed=done, total=total)
            self._bar.start()

    def close(self) -> None:
        if self._bar:
            self._bar.stop()
        self._bar = self._began = None

    def __enter__(self) -> "ProgressBar":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
