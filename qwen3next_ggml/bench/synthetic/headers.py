"""The headers of a synthetic model's files."""

import math

from gguf.constants import GGML_QUANT_VERSION

from ...gguf.header import Header, Tensor, Value
from ...gguf.layout import Shapes, split_name
from ...gguf.shards import split_keys
from ...gguf.tensor_types import F32, data_size
from .mixes import Mix
from .vocabulary import tokenizer_metadata
from .weights import is_matrix

SYNTHETIC_KEY = "general.synthetic"

# Linux lets one thread at a time write to a file, so a deep model comes in shards.
_SINGLE_FILE_LAYERS = 8
_SHARD_LAYERS = 3


def plan_headers(name: str, shapes: Shapes, mix: Mix) -> list[Header[Tensor]]:
    metadata = {
        **shapes.metadata(),
        "general.name": Value.of(name),
        "general.description": Value.of("Synthetic: random weights, for benchmarks only."),
        SYNTHETIC_KEY: Value.of(True),
        "general.file_type": Value.of(int(mix.file_type)),
        "general.quantization_version": Value.of(GGML_QUANT_VERSION),
        **tokenizer_metadata(shapes.vocab),
    }
    count = 1 if shapes.layers <= _SINGLE_FILE_LAYERS else math.ceil(shapes.layers / _SHARD_LAYERS)
    shards: list[list[Tensor]] = [[] for _ in range(count)]
    # The embedding goes with the first layer; the output and the prediction block with the last.
    layer = 0
    for tensor, shape in shapes.tensors().items():
        own_layer, role = split_name(tensor)
        layer = min(own_layer or layer, shapes.layers - 1)
        type_ = mix.matrix_type(role, layer, shapes.layers) if is_matrix(role, shape) else F32
        shard = shards[layer * count // shapes.layers]
        shard.append(Tensor(tensor, shape, type_, data_size(shape, type_)))
    if count == 1:
        return [Header(metadata, shards[0])]
    total = sum(map(len, shards))
    return [
        Header(({} if index else metadata) | split_keys(index, count, total), tensors)
        for index, tensors in enumerate(shards)
    ]
