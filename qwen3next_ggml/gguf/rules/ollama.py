"""Where files from Ollama's converter differ from llama.cpp's."""

from dataclasses import replace

from ..files import ModelFiles
from ..findings import listing
from ..header import Value
from ..sizes import attention_interval, main_layers, size
from .fault import Fault


def dt_name(model: ModelFiles) -> Fault | None:
    renamed = {
        name: [replace(tensor, name=f"{name}.bias")]
        for name, tensor in model.tensors.items()
        if name.endswith(".ssm_dt") and f"{name}.bias" not in model.tensors
    }
    if not renamed:
        return None
    message = (
        "llama.cpp does not find tensors that have Ollama's name ssm_dt: "
        f"{listing(list(renamed))}. Repair renames them to ssm_dt.bias."
    )
    return Fault("ollama-ssm-dt", message, tensors=renamed)


def rope_sections(model: ModelFiles) -> Fault | None:
    key = model.key("rope.dimension_sections")
    sections = model.header.integers(key)
    if sections is None or len(sections) != 3:
        return None
    message = (
        f"{key} has Ollama's three sections, and llama.cpp refuses all but four. "
        "Repair adds an empty one."
    )
    padded = Value.of([*sections, 0], model.header.metadata[key].item_kind)
    return Fault("ollama-rope-sections", message, keys={key: padded})


def kv_heads(model: ModelFiles) -> Fault | None:
    key = model.key("attention.head_count_kv")
    counts = model.header.integers(key)
    if not counts or not 0 < max(counts) < 1 << 32:
        return None
    keys = {key: Value.of(int(max(counts)))}
    # The zeros may be the only record of which layers are recurrent.
    kinds_key = model.key("attention.recurrent_layers")
    recurrent = [count == 0 for count in counts[: main_layers(model)]]
    implied = [(layer + 1) % attention_interval(model) != 0 for layer in range(len(recurrent))]
    complete = len(recurrent) == main_layers(model) and kinds_key not in model.header.metadata
    if complete and any(recurrent) and recurrent != implied:
        predicting = min(size(model, "nextn_predict_layers"), len(counts))
        keys[kinds_key] = Value.of(recurrent + [False] * predicting)
    message = (
        f"{key} has a value for each layer, as Ollama writes it, so llama.cpp expects the wrong "
        f"shapes. Repair sets it to its maximum, {max(counts)}."
    )
    return Fault("ollama-kv-heads", message, keys=keys)


def extra_tensors(model: ModelFiles) -> Fault | None:
    extras = [name for name in model.tensors if name.startswith(("v.", "mm.", "mtp."))]
    if not extras:
        return None
    message = (
        "llama.cpp refuses a model that includes Ollama's vision and prediction tensors: "
        f"{listing(extras)}. Repair drops them only with --drop-extras; text needs none of them."
    )
    return Fault("ollama-extras", message, tensors=dict.fromkeys(extras, ()))
