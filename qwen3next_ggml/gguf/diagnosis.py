"""Says what is wrong with a model's files."""

import logging
import os
from collections.abc import Iterator

from gguf.constants import GGUFValueType as Kind

from .._base.printable import printable
from .dialects import is_only_prediction_block
from .files import ModelFiles
from .findings import Finding, UnusableFileError, listing
from .layout import ARCHITECTURES
from .reader import read_model
from .rules import apply_rules
from .rules.completeness import is_model
from .scan import scan
from .sizes import declared_shapes
from .storage import Progress
from .tensor_types import TYPES

log = logging.getLogger(__name__)


def check(
    path: str | os.PathLike[str], *, deep: bool = False, progress: Progress | None = None
) -> list[Finding]:
    """Every fault of a model; none if it is clean. Any shard's name means the whole set.

    A file that cannot be read gives findings marked `unusable`, not an exception. `deep` also
    scans the data for NaN and infinity, and calls `progress(done, total)` with bytes.
    """
    try:
        model = read_model(path)
        verdict = apply_rules(model)
        findings = [*verdict.fixed, *verdict.remaining]
        if deep and (finding := scan(model, progress)):
            findings.append(finding)
    except UnusableFileError as error:
        return list(error.findings)
    for note in (*_not_a_model(model), *_beyond_llama_cpp(model)):
        log.warning("%s", note)
    return findings


def diagnose(path: str | os.PathLike[str]) -> str | None:
    """Why a model cannot be loaded, in `check`'s words; None if its headers show no reason."""
    try:
        remaining = apply_rules(read_model(path)).remaining
    except UnusableFileError as error:
        return str(error)
    return "\n".join(finding.message for finding in remaining if finding.fatal) or None


def _not_a_model(model: ModelFiles) -> Iterator[str]:
    """Why this engine does not run a file that may well be sound."""
    path = model.shards[0].path
    if is_model(model):
        if (shapes := declared_shapes(model)) and is_only_prediction_block(model, shapes):
            yield printable(f"{path} holds only a prediction block: give it to its model with -md.")
    elif model.is_qwen:
        yield printable(f"{path} is an adapter or has no weights, so this engine does not run it.")
    else:
        named = f"the architecture '{name}'" if (name := model.architecture) else "no architecture"
        ours = ", ".join(ARCHITECTURES)
        yield printable(f"{path} has {named}, so this engine does not run it. It runs {ours}.")


def _beyond_llama_cpp(model: ModelFiles) -> Iterator[str]:
    """What the format allows, and so is no fault, but our version of llama.cpp cannot run."""
    path = model.shards[0].path
    tensors = model.tensors.values()
    if newer := [f"{t.name} (type {t.type})" for t in tensors if t.type not in TYPES]:
        yield printable(
            f"{path} has tensors of a type that this release does not know and cannot run: "
            f"{listing(newer)}. They come from a newer llama.cpp or from a fork."
        )
    metadata = model.header.metadata
    order = model.key("ssm.v_head_reordered")
    recorded = model.is_qwen and order in metadata and metadata[order].kind == Kind.BOOL
    if recorded and metadata[order].decode() == (model.architecture == "qwen3next"):
        yield printable(
            f"{path} orders its value heads unusually for its architecture ({order}). This engine "
            "and Ollama follow that key, but llama.cpp ignores it and gives wrong results."
        )
    if nested := [key for key, value in metadata.items() if value.item_kind == Kind.ARRAY]:
        yield printable(f"{path} has nested arrays, which llama.cpp refuses: {listing(nested)}.")
