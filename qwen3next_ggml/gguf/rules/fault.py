"""What a rule returns: a finding, and the change that repairs it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from ..files import ModelFiles, StoredTensor
from ..findings import Finding
from ..header import Value


@dataclass(frozen=True)
class Fault:
    rule: str
    message: str
    keys: Mapping[str, Value] = field(default_factory=dict)  # new values
    tensors: Mapping[str, Sequence[StoredTensor]] = field(default_factory=dict)  # replacements

    @property
    def finding(self) -> Finding:
        return Finding(self.rule, self.message, True, tuple(self.tensors), tuple(self.keys))

    def repair(self, model: ModelFiles) -> ModelFiles:
        return model.edited(self.keys, self.tensors)
