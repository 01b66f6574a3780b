"""The keys and tensors that a model of given shapes has, as llama.cpp's converter writes them."""

from dataclasses import dataclass

from gguf.constants import GGUFValueType as Kind

from .header import Value

ARCHITECTURES = ("qwen3next", "qwen35moe", "qwen35")

Shape = tuple[int, ...]

# Each whole-number field of Shapes, and its key after "<architecture>.".
KEYS = {
    "layers": "block_count",
    "context": "context_length",
    "width": "embedding_length",
    "heads": "attention.head_count",
    "kv_heads": "attention.head_count_kv",
    "head_width": "attention.key_length",
    "rope_width": "rope.dimension_count",
    "key_heads": "ssm.group_count",
    "value_heads": "ssm.time_step_rank",
    "state_width": "ssm.state_size",
    "conv_kernel": "ssm.conv_kernel",
    "attention_interval": "full_attention_interval",
    "dense_width": "feed_forward_length",
}
EXPERT_KEYS = {
    "experts": "expert_count",
    "experts_used": "expert_used_count",
    "expert_width": "expert_feed_forward_length",
    "shared_width": "expert_shared_feed_forward_length",
}


@dataclass(frozen=True)
class Shapes:
    """A model's sizes. The defaults are Qwen3-Next-80B-A3B's."""

    architecture: str = "qwen3next"
    layers: int = 48
    width: int = 2048
    vocab: int = 151_936
    context: int = 262_144
    attention_interval: int = 4
    recurrent_layers: tuple[bool, ...] | None = None  # overrides attention_interval
    heads: int = 16
    kv_heads: int = 2
    head_width: int = 256
    rope_width: int = 64
    key_heads: int = 16
    value_heads: int = 32
    state_width: int = 128
    inner_width: int | None = None  # of all value heads, if they are not state_width wide
    conv_kernel: int = 4
    experts: int = 512
    experts_used: int = 10
    expert_width: int = 512
    shared_width: int = 512
    dense_width: int = 5120  # used by qwen35 alone
    prediction_block: bool = False  # after the layers, and not counted in them

    @property
    def has_experts(self) -> bool:
        return self.architecture != "qwen35"

    @property
    def value_width(self) -> int:
        return self.inner_width or self.value_heads * self.state_width

    @property
    def conv_channels(self) -> int:
        return 2 * self.key_heads * self.state_width + self.value_width

    def is_recurrent(self, layer: int) -> bool:
        if self.recurrent_layers is not None:
            return self.recurrent_layers[layer]
        return (layer + 1) % self.attention_interval != 0

    def metadata(self) -> dict[str, Value]:
        """Every key that is needed to run the model, apart from the tokenizer's."""
        names = KEYS | EXPERT_KEYS if self.has_experts else KEYS
        keys = {key: Value.of(getattr(self, name)) for name, key in names.items()}
        keys["vocab_size"] = Value.of(self.vocab)
        keys["attention.value_length"] = Value.of(self.head_width)
        keys["attention.layer_norm_rms_epsilon"] = Value.of(1e-6)
        keys["rope.freq_base"] = Value.of(1e7)
        keys["ssm.inner_size"] = Value.of(self.value_width)
        if self.prediction_block:
            keys["block_count"] = Value.of(self.layers + 1)
            keys["nextn_predict_layers"] = Value.of(1)
        if self.recurrent_layers is not None:
            kinds = [*self.recurrent_layers, *[False] * self.prediction_block]
            keys["attention.recurrent_layers"] = Value.of(kinds)
        if self.architecture != "qwen3next":
            sections = [(self.rope_width // 2 + extra) // 3 for extra in (2, 1, 0)]
            keys["rope.dimension_sections"] = Value.of([*sections, 0], Kind.INT32)
        prefixed = {f"{self.architecture}.{key}": value for key, value in keys.items()}
        return {"general.architecture": Value.of(self.architecture), **prefixed}

    def tensors(self) -> dict[str, Shape]:
        """Every tensor's name and its shape in ggml's order."""
        tensors: dict[str, Shape] = {"token_embd.weight": (self.width, self.vocab)}
        for layer in range(self.layers):
            block = self.layer_tensors(self.is_recurrent(layer), self.architecture != "qwen3next")
            tensors |= {f"blk.{layer}.{name}": shape for name, shape in block.items()}
        tensors["output_norm.weight"] = (self.width,)
        tensors["output.weight"] = (self.width, self.vocab)
        return tensors | (self.prediction_tensors() if self.prediction_block else {})

    def prediction_tensors(self) -> dict[str, Shape]:
        """Those of a prediction block that shares the model's embeddings and head."""
        block = {
            "nextn.enorm.weight": (self.width,),
            "nextn.hnorm.weight": (self.width,),
            "nextn.eh_proj.weight": (2 * self.width, self.width),
            **self.layer_tensors(recurrent=False),
            "nextn.shared_head_norm.weight": (self.width,),
        }
        return {f"blk.{self.layers}.{name}": shape for name, shape in block.items()}

    def layer_tensors(self, recurrent: bool, gates_apart: bool = False) -> dict[str, Shape]:
        """Without their prefix. `gates_apart` gives beta and alpha a matrix each."""
        return {
            "attn_norm.weight": (self.width,),
            **(self._delta_net(gates_apart) if recurrent else self._attention()),
            "post_attention_norm.weight": (self.width,),
            **self._feed_forward(),
        }

    def _delta_net(self, gates_apart: bool) -> dict[str, Shape]:
        if gates_apart:
            gates = {"ssm_beta.weight": self.value_heads, "ssm_alpha.weight": self.value_heads}
        else:
            gates = {"ssm_ba.weight": 2 * self.value_heads}
        return {
            "attn_qkv.weight": (self.width, self.conv_channels),
            "attn_gate.weight": (self.width, self.value_width),
            **{name: (self.width, rows) for name, rows in gates.items()},
            "ssm_conv1d.weight": (self.conv_kernel, self.conv_channels),
            "ssm_a": (self.value_heads,),
            "ssm_dt.bias": (self.value_heads,),
            "ssm_norm.weight": (self.value_width // self.value_heads,),
            "ssm_out.weight": (self.value_width, self.width),
        }

    def _attention(self) -> dict[str, Shape]:
        return {
            "attn_q.weight": (self.width, 2 * self.heads * self.head_width),
            "attn_k.weight": (self.width, self.kv_heads * self.head_width),
            "attn_v.weight": (self.width, self.kv_heads * self.head_width),
            "attn_q_norm.weight": (self.head_width,),
            "attn_k_norm.weight": (self.head_width,),
            "attn_output.weight": (self.heads * self.head_width, self.width),
        }

    def _feed_forward(self) -> dict[str, Shape]:
        if not self.has_experts:
            return self._mlp("", self.dense_width)
        return {
            "ffn_gate_inp.weight": (self.width, self.experts),
            **self._mlp("_exps", self.expert_width, self.experts),
            "ffn_gate_inp_shexp.weight": (self.width,),
            **self._mlp("_shexp", self.shared_width),
        }

    def _mlp(self, suffix: str, width: int, *stack: int) -> dict[str, Shape]:
        return {
            f"ffn_gate{suffix}.weight": (self.width, width, *stack),
            f"ffn_up{suffix}.weight": (self.width, width, *stack),
            f"ffn_down{suffix}.weight": (width, self.width, *stack),
        }


def split_name(name: str) -> tuple[int | None, str]:
    """A tensor's layer and role: "blk.3.attn_q.weight" gives (3, "attn_q")."""
    layer = None
    parts = name.split(".", 2)
    if len(parts) == 3 and parts[0] == "blk" and parts[1].isascii() and parts[1].isdigit():
        layer, name = int(parts[1]), parts[2]
    return layer, name.removesuffix(".weight").removesuffix(".bias")


def significant(shape: Shape) -> Shape:
    """A shape without its trailing 1s, which mean nothing to ggml."""
    return significant(shape[:-1]) if shape[-1:] == (1,) else shape
