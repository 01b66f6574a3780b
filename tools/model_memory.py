"""Prints the table of docs/models.md: the memory that each model takes, from its shapes."""

import math
from collections.abc import Callable

from gguf.constants import GGMLQuantizationType as Type

from qwen3next_ggml.bench.synthetic import MIXES, SHAPES
from qwen3next_ggml.bench.synthetic.weights import is_matrix
from qwen3next_ggml.bench.writers import markdown_table
from qwen3next_ggml.gguf.layout import Shape, Shapes, split_name
from qwen3next_ggml.gguf.summary import kv_bytes_per_token, state_bytes
from qwen3next_ggml.gguf.tensor_types import F32, data_size

MatrixType = Callable[[str, int, int], Type]

Q4_K_M = MIXES["q4_k_m"].matrix_type
QUANTISATIONS: dict[str, MatrixType] = {
    "Q4_K_M": Q4_K_M,
    "Q6_K": lambda *_: Type.Q6_K,
    "Q8_0": lambda *_: Type.Q8_0,
    "BF16": lambda *_: Type.BF16,
}
TIED = ("0.8b", "2b", "4b")  # one matrix is both their embeddings and their output


def weight_bytes(tensors: dict[str, Shape], layers: int, matrix_type: MatrixType) -> int:
    total = 0
    for name, shape in tensors.items():
        layer, role = split_name(name)
        type_ = matrix_type(role, layer or 0, layers) if is_matrix(role, shape) else F32
        total += data_size(shape, type_)
    return total


def cells(name: str, shapes: Shapes) -> dict[str, str]:
    tensors = shapes.tensors()
    if name in TIED:
        del tensors["token_embd.weight"]

    def gib(some: dict[str, Shape], matrix_type: MatrixType = Q4_K_M, digits: int = 1) -> str:
        return f"{weight_bytes(some, shapes.layers, matrix_type) / 2**30:.{digits}f}"

    routed = {tensor: shape for tensor, shape in tensors.items() if "_exps" in tensor}
    return {
        "Model": name.upper(),
        "Billions": f"{sum(map(math.prod, tensors.values())) / 1e9:.1f}",
        "Layers": str(shapes.layers),
        **{heading: gib(tensors, types) for heading, types in QUANTISATIONS.items()},
        "Experts": gib(routed) if routed else "",
        "Block": gib(shapes.prediction_tensors(), digits=2),
        "Token, KiB": str(kv_bytes_per_token(shapes) >> 10),
        "State, MiB": f"{state_bytes(shapes) / 2**20:.0f}",
    }


if __name__ == "__main__":
    print(markdown_table([cells(name, shapes) for name, shapes in SHAPES.items()]), end="")
