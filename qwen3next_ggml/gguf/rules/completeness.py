"""Keys and tensors that the engine needs and does not find. None of this can be repaired."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

from .. import dialects
from ..files import ModelFiles
from ..findings import Finding, listing
from ..layout import ARCHITECTURES, Shape, significant
from ..settings import INT_MAX, BadKeyError, Settings
from ..shards import COUNT_KEY, INDEX_KEY, MAX_SHARDS, TENSORS_KEY
from ..sizes import MAX_VOCAB, read_shapes
from ..tensor_types import F32, holds_weights, type_name
from . import vocabulary

_ADVICE = "The model cannot be loaded: convert it again, or download another file."
_BLOCK_ADVICE = "The model runs without its prediction block, and so decodes more slowly."


def is_model(model: ModelFiles) -> bool:
    """Whether it is meant for this engine, unlike an adapter or a bare vocabulary."""
    if not model.tensors or model.header.text("general.type") == "adapter":
        return False
    if model.architecture is None:
        return any(f"{name}.block_count" in model.header.metadata for name in ARCHITECTURES)
    return model.is_qwen


def incomplete(model: ModelFiles) -> Iterator[Finding]:
    if not is_model(model):
        return
    try:
        yield from _incomplete(model)
    except BadKeyError as error:
        message = f"{model.shards[0].path} {error.complaint}. {_ADVICE}"
        yield Finding(error.rule, message, keys=(error.key,), fatal=True)


def _incomplete(model: ModelFiles) -> Iterator[Finding]:
    if model.architecture is None:
        raise Settings(model.header).error("general.architecture", "has no {}", "missing-key")
    for shard in model.shards:
        if (keys := Settings(shard.header)).integer(COUNT_KEY, 0, MAX_SHARDS, 1) > 1:
            keys.integer(COUNT_KEY, len(model.shards), len(model.shards))
            keys.integer(INDEX_KEY, 0, len(model.shards) - 1)
            keys.integer(TENSORS_KEY, 0, INT_MAX, 0)
    shapes = read_shapes(model)
    if dialects.is_only_prediction_block(model, shapes):
        yield from _faults(model, dialects.prediction_tensors(model, shapes), _ADVICE)
        return
    usable = replace(shapes, vocab=min(max(shapes.vocab, 1), MAX_VOCAB))
    yield from _faults(model, dialects.trunk_tensors(model, usable), _ADVICE)
    if dialects.has_prediction_block(model, shapes):
        for fault in _faults(model, dialects.prediction_tensors(model, shapes), _BLOCK_ADVICE):
            yield replace(fault, rule="damaged-prediction-block", fatal=False)
    yield from vocabulary.faults(model, shapes.vocab or MAX_VOCAB)


def _faults(model: ModelFiles, expected: Mapping[str, Shape], advice: str) -> Iterator[Finding]:
    found = {name: model.tensors[name] for name in expected if name in model.tensors}
    stems = {name.removesuffix(".weight"): name for name in found if name.endswith(".weight")}
    scales = {f"{stem}.scale": tuple(expected[name][2:]) or (1,) for stem, name in stems.items()}
    kinds = {
        ("missing-tensor", "is missing the tensor"): {
            name: name for name in expected if name not in found
        },
        ("wrong-shape", "has a tensor of the wrong shape for its keys:"): {
            name: f"{name} is {list(tensor.shape)} instead of {list(expected[name])}"
            for name, tensor in found.items()
            if significant(tensor.shape) != significant(expected[name])
        },
        ("wrong-type", "has weights in a type that this release cannot compute with:"): {
            name: f"{name} ({type_name(tensor.type)})"
            for name, tensor in found.items()
            if not holds_weights(tensor.type)
        },
        ("wrong-shape", "has scales that are not one F32 for each matrix:"): {
            name: name
            for name, shape in scales.items()
            if (scale := model.tensors.get(name))
            and (scale.type, significant(scale.shape)) != (F32, significant(shape))
        },
        ("unsupported", "has biases, which the engine does not apply:"): {
            name: name for stem in stems if (name := f"{stem}.bias") in model.tensors
        },
    }
    for (rule, complaint), faults in kinds.items():
        if faults:
            named = listing(list(faults.values()))
            message = f"{model.shards[0].path} {complaint} {named}. {advice}"
            yield Finding(rule, message, tensors=tuple(faults), fatal=True)
