"""Which type each matrix of a synthetic model has."""

from collections.abc import Callable
from dataclasses import dataclass

from gguf.constants import GGMLQuantizationType as Type
from gguf.constants import LlamaFileType


@dataclass(frozen=True)
class Mix:
    matrix_type: Callable[[str, int, int], Type]  # of a role, its layer and the number of layers
    file_type: LlamaFileType
    uneven_routing: bool


def _q4_k_m(role: str, layer: int, layers: int) -> Type:
    """What llama-quantize chooses: six bits for the sensitive matrices of half of the layers."""
    eighth = layers // 8
    favoured = layer < eighth or layer >= 7 * layers // 8 or (layer - eighth) % 3 == 2
    sensitive = role in ("attn_qkv", "attn_v") or role.startswith("ffn_down")
    return Type.Q6_K if role == "output" or (sensitive and favoured) else Type.Q4_K


# Gate and up, then down. Every four layers meet each low-bit type in both kinds of product.
_LOW_BIT_EXPERTS = (
    (Type.IQ3_XXS, Type.IQ3_S),
    (Type.Q3_K, Type.Q2_K),
    (Type.IQ3_S, Type.IQ3_XXS),
    (Type.Q2_K, Type.Q3_K),
)


def _low_bit(role: str, layer: int, layers: int) -> Type:
    """Like published low-bit files: about three bits in most weights, and many elsewhere."""
    if role.removesuffix("_exps") in ("ffn_gate", "ffn_up", "ffn_down"):
        return _LOW_BIT_EXPERTS[layer % len(_LOW_BIT_EXPERTS)]["down" in role]
    if role in ("ssm_ba", "ssm_beta", "ssm_alpha", "attn_k", "attn_v"):
        return Type.BF16
    return Type.BF16 if role.endswith("_shexp") and layer % 2 else Type.Q8_0


_TWO_BIT_EXPERTS = (
    (Type.IQ2_XXS, Type.IQ2_S),
    (Type.IQ2_XS, Type.IQ2_XXS),
    (Type.IQ1_M, Type.IQ2_XS),
    (Type.IQ2_S, Type.IQ1_S),
)


def _two_bit(role: str, layer: int, layers: int) -> Type:
    """Like llama-quantize's IQ2 files, with every IQ2 and IQ1 type in each four layers."""
    if role.startswith("ffn_"):
        return _TWO_BIT_EXPERTS[layer % len(_TWO_BIT_EXPERTS)]["down" in role]
    wider = {"output": Type.Q5_K, "token_embd": Type.Q2_K, "attn_v": Type.Q4_K}
    return wider.get(role, Type.IQ2_XS)


MIXES = {
    "q4_k_m": Mix(_q4_k_m, LlamaFileType.MOSTLY_Q4_K_M, uneven_routing=False),
    "low-bit": Mix(_low_bit, LlamaFileType.MOSTLY_IQ3_XS, uneven_routing=True),
    "2-bit": Mix(_two_bit, LlamaFileType.MOSTLY_IQ2_XS, uneven_routing=True),
}
