"""A prediction block that the header declares and the converter left out."""

from ..files import ModelFiles
from ..header import Value
from ..layout import split_name
from ..sizes import attention_interval, size
from .fault import Fault

_PER_LAYER = (
    "attention.head_count",
    "attention.head_count_kv",
    "attention.recurrent_layers",
    "expert_feed_forward_length",
    "expert_shared_feed_forward_length",
    "expert_used_count",
    "feed_forward_length",
)


def absent_prediction_block(model: ModelFiles) -> Fault | None:
    blocks, declared = size(model, "block_count"), size(model, "nextn_predict_layers")
    roles = [split_name(name) for name in model.tensors]
    present = max((layer + 1 for layer, _ in roles if layer is not None), default=0)
    main = blocks - declared
    if not declared or not 0 < main <= present <= blocks:
        return None
    if present == blocks:
        # Either all is well, or block_count never included the prediction block. Then the last
        # blocks have no prediction tensors, and complete a round of layer kinds.
        interval = attention_interval(model)
        predicts = any(role.startswith("nextn.") for _, role in roles)
        if predicts or blocks % interval or main % interval == 0:
            return None
        main = blocks

    metadata = model.header.metadata
    values: dict[str, int | list[int]] = {"nextn_predict_layers": present - main}
    if present < blocks:
        values["block_count"] = present
    for suffix in _PER_LAYER:
        if len(items := model.header.integers(model.key(suffix)) or []) > present:
            values[suffix] = items[:present]
    keys = {model.key(suffix): value for suffix, value in values.items()}
    message = (
        f"The header declares {blocks} blocks, {declared} of them for prediction, but the file has "
        f"{present} and {present - main}. Runtimes that look for the prediction block fail. "
        f"Repair corrects {', '.join(keys)}."
    )
    encoded = {key: Value.of(value, metadata[key].item_kind) for key, value in keys.items()}
    return Fault("absent-prediction-block", message, keys=encoded)
