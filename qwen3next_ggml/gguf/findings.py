"""What is wrong with a file, in words."""

from collections.abc import Sequence
from dataclasses import dataclass

from .._base.printable import printable
from ..errors import ModelFileError

DOWNLOAD_AGAIN = "Download it again."


def listing(names: Sequence[str], limit: int = 3) -> str:
    rest = f" and {len(names) - limit} more" if len(names) > limit else ""
    return ", ".join(names[:limit]) + rest


@dataclass(frozen=True)
class Finding:
    """One fault. `message` is safe to print; `tensors` and `keys` are as the file spells them."""

    rule: str
    message: str  # the fault, its consequence and the way out
    repairable: bool = False
    tensors: tuple[str, ...] = ()
    keys: tuple[str, ...] = ()
    unusable: bool = False  # the file cannot be read, so no other rule was applied
    fatal: bool = False  # this engine refuses the file

    def __post_init__(self) -> None:
        object.__setattr__(self, "message", printable(self.message))
        object.__setattr__(self, "fatal", self.fatal or self.unusable)


class UnusableFileError(ModelFileError):
    def __init__(self, *findings: Finding) -> None:
        super().__init__(*findings)
        self.findings = findings

    def __str__(self) -> str:
        return "\n".join(finding.message for finding in self.findings)


def unusable(rule: str, message: str) -> UnusableFileError:
    return UnusableFileError(Finding(rule, message, unusable=True))
