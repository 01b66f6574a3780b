"""Faults in how tensors are laid out and counted, in any architecture."""

from collections.abc import Container

from gguf.constants import GGUFValueType as Kind

from ..files import ModelFiles
from ..findings import listing, unusable
from ..header import Value
from ..shards import TENSORS_KEY
from .fault import Fault


def scattered_data(model: ModelFiles) -> Fault | None:
    """Nothing in the header changes: every file that a repair writes is packed."""
    names = [shard.path.name for shard in model.shards if not shard.packed]
    if not names:
        return None
    message = (
        f"The tensors of {listing(names)} are not back to back in the header's order, so llama.cpp "
        "refuses the file. Repair moves them into place."
    )
    return Fault("scattered-data", message)


def _declared_counts(model: ModelFiles) -> set[int]:
    counts = (shard.header.integer(TENSORS_KEY) for shard in model.shards)
    return {count for count in counts if count is not None} if len(model.shards) > 1 else set()


def unfinished_repair(model: ModelFiles, repaired_counts: Container[int]) -> Fault | None:
    """Shards that are already repaired declare the final count. Nothing else excuses a mismatch."""
    declared = _declared_counts(model)
    if declared <= {len(model.tensors)}:
        return None
    counts = " or ".join(map(str, sorted(declared)))
    fault = f"The shards of {model.shards[0].path} declare {counts} tensors"
    fault += f" and hold {len(model.tensors)}"
    if not any(count in repaired_counts for count in declared):
        raise unusable("wrong-shard", f"{fault}. Download the whole set again, from one upload.")
    message = f"{fault}, as after an interrupted repair in place. Run the repair again."
    return Fault("unfinished-repair", message)


def recount(model: ModelFiles) -> ModelFiles:
    """Bring the shards' count of tensors up to date."""
    if _declared_counts(model) <= {len(model.tensors)}:
        return model
    count = Value.of(len(model.tensors), Kind.INT32)
    return model.edited({TENSORS_KEY: count}, {})
