"""Small random models for tests.

    make_model(path, architecture="qwen35moe", experts=7, types={"*": "Q4_K", "attn_v": "Q6_K"})
    Draft.random().with_ssm_in().with_merged_experts().write(path, shards=2)
    make_model(path, prediction_block=True)

The same shapes, types and seed give the same weights in every dialect.
"""

from dataclasses import dataclass, replace

import numpy as np

from qwen3next_ggml._peer.quantize import dequantize, quantize
from qwen3next_ggml.bench.synthetic.vocabulary import tokenizer_metadata
from qwen3next_ggml.gguf.header import Value
from qwen3next_ggml.gguf.layout import Shapes, split_name
from qwen3next_ggml.gguf.shards import shard_paths, split_keys
from qwen3next_ggml.selftest.files import Stored, write_file
from qwen3next_ggml.selftest.random_model import SMALL, random_tensors

# For testing what surrounds the maths: quick, and with no expert choice to flip.
LIGHT = {"experts": 2, "experts_used": 2, "expert_width": 32, "shared_width": 32}
LIGHT |= {"heads": 2, "kv_heads": 1, "key_heads": 1, "value_heads": 2}


def make_model(path, shapes=SMALL, **options):
    """Write a model. See Draft.random for the options."""
    return Draft.random(shapes, **options).write(path)


def make_steady_model(path, **options):
    """A small model whose single rows can be held to the accuracy bound on a GPU.

    Now and then a head's output is nearly zero, and its norm magnifies rounding to halves without
    limit. With few heads that would show in the logits, so the norms' epsilon is large.
    """
    draft = Draft.random(**options)
    draft.set(".attention.layer_norm_rms_epsilon", 1e-3)
    return draft.write(path)


def random_tokens(count, seed=0):
    """Tokens that every model here has, none of them a control token."""
    return np.random.default_rng(seed).integers(256, size=count).tolist()


@dataclass
class Draft:
    """A model before it is written. Change `metadata` and `tensors` freely."""

    shapes: Shapes
    metadata: dict
    tensors: dict

    @classmethod
    def random(cls, shapes=SMALL, *, types="F32", seed=0, tokenizer=True, **sizes):
        """`sizes` replace fields of `shapes`. The tokenizer is byte-level, with a chat template."""
        shapes = replace(shapes, **sizes)
        no_tokenizer = {"tokenizer.ggml.model": Value.of("none")}
        text = tokenizer_metadata(shapes.vocab) if tokenizer else no_tokenizer
        return cls(shapes, shapes.metadata() | text, random_tensors(shapes, types, seed))

    def write(self, path, shards=1):
        """Returns the path of the first file."""
        if shards == 1:
            return write_file(path, self.metadata, self.tensors)
        paths = shard_paths(path, shards)
        for index, names in enumerate(np.array_split(list(self.tensors), shards)):
            keys = (self.metadata if index == 0 else {}) | split_keys(
                index, shards, len(self.tensors)
            )
            write_file(paths[index], keys, {str(name): self.tensors[name] for name in names})
        return paths[0]

    def set(self, key, value, kind=None):
        """Set a key, or with None remove it. A leading dot stands for the architecture."""
        key = self.shapes.architecture + key if key.startswith(".") else key
        if value is None:
            del self.metadata[key]
        else:
            self.metadata[key] = Value.of(value, kind)
        return self

    def scale(self, name, factor, rows=slice(None)):
        """Multiply a tensor, or some of its rows."""
        tensor = self.tensors[name]
        values = dequantize(tensor.rows, tensor.type).copy()
        values[rows] *= factor
        self.tensors[name] = Stored(tensor.type, quantize(values, tensor.type))
        return self

    # ---- Dialects ----

    def with_ssm_in(self):
        """Rows for each key head: its q, its k, its values, its gates."""
        s = self.shapes
        widths = [s.key_heads * s.state_width] * 2 + [s.value_width] * 2
        parts = np.split(np.arange(sum(widths)), np.cumsum(widths[:-1]))
        order = np.hstack([part.reshape(s.key_heads, -1) for part in parts]).ravel()
        return self._merge("ssm_in", ["attn_qkv", "attn_gate"], order)

    def with_merged_qkv_gate(self):
        return self._merge("attn_qkv_gate", ["attn_qkv", "attn_gate"])

    def with_merged_beta_alpha(self):
        return self._merge("ssm_beta_alpha", ["ssm_beta", "ssm_alpha"])

    def with_merged_attention(self):
        return self._merge("attn_qkv", ["attn_q", "attn_k", "attn_v"])

    def with_merged_experts(self):
        return self._merge("ffn_gate_up_exps", ["ffn_gate_exps", "ffn_up_exps"])

    def with_tied_embeddings(self):
        """The one dialect that changes the logits, unless `output` equalled the embeddings."""
        del self.tensors["output.weight"]
        return self

    def with_listed_layers(self):
        kinds = [self.shapes.is_recurrent(i) for i in range(self.shapes.layers)]
        return self.set(".attention.recurrent_layers", kinds).set(".full_attention_interval", None)

    def with_prediction_block(self):
        """For a model in some dialect. A new one takes `prediction_block=True`."""
        block = replace(self.shapes, prediction_block=True)
        extra = random_tensors(block, seed=99)
        self.tensors |= {name: extra[name] for name in block.prediction_tensors()}
        return self.set(".block_count", block.layers + 1).set(".nextn_predict_layers", 1)

    def split_off_prediction_block(self):
        """Leaves a model without its block, and returns the contents of an mtp-*.gguf."""
        block = {name: self.tensors.pop(name) for name in self.shapes.prediction_tensors()}
        repeated = {name: t for name, t in self.tensors.items() if split_name(name)[0] is None}
        separate = Draft(self.shapes, dict(self.metadata), repeated | block)
        self.shapes = replace(self.shapes, prediction_block=False)
        self.set(".nextn_predict_layers", None).metadata.update(self.shapes.metadata())
        return separate

    def _merge(self, merged, roles, order=slice(None)):
        count = len(self.tensors)
        for layer in range(self.shapes.layers + self.shapes.prediction_block):
            names = [f"blk.{layer}.{role}.weight" for role in roles]
            if all(name in self.tensors for name in names):
                parts = [self.tensors.pop(name) for name in names]
                (type_,) = {part.type for part in parts}
                rows = np.concatenate([part.rows for part in parts], axis=-2)[..., order, :]
                self.tensors[f"blk.{layer}.{merged}.weight"] = Stored(type_, rows)
        assert len(self.tensors) < count, f"no layer has {roles}"
        return self
