"""llama.cpp's `-ot`, where it says what `-ncmoe` can."""

import re

_MOST_LAYERS = 64  # of any published model
_EXPERTS = ("ffn_gate_exps", "ffn_up_exps", "ffn_down_exps")
_OTHERS = (
    *("ffn_gate", "ffn_up", "ffn_down", "ffn_gate_inp", "ffn_gate_shexp", "ffn_up_shexp"),
    *("ffn_down_shexp", "attn_q", "attn_k", "attn_v", "attn_output", "attn_qkv", "attn_gate"),
    "ssm_out",
)


def leading_expert_layers(overrides: list[str]) -> int | None:
    """How many layers, from the first, keep their experts in RAM. None is all of them."""
    patterns = []
    for override in ",".join(overrides).split(","):
        pattern, _, buffer = override.rpartition("=")
        if buffer != "CPU":
            raise _refusal(override)
        try:
            patterns.append(re.compile(pattern))
        except re.error as error:
            raise ValueError(f"-ot {pattern!r} is not a pattern: {error}") from None

    def names(roles: tuple[str, ...], layers: int) -> set[str]:
        return {f"blk.{layer}.{role}.weight" for layer in range(layers) for role in roles}

    tensors = {"output.weight", *names(_EXPERTS + _OTHERS, _MOST_LAYERS)}
    chosen = {name for name in tensors if any(pattern.search(name) for pattern in patterns)}
    count = len(chosen) // len(_EXPERTS)
    if not chosen or chosen != names(_EXPERTS, count):
        raise _refusal(",".join(overrides))
    return None if count == _MOST_LAYERS else count


def _refusal(override: str) -> ValueError:
    return ValueError(
        f"llama.cpp's -ot {override} is not supported: only all the experts of the first layers "
        "can stay on the CPU. Use -ncmoe N, or leave it out to keep as few there as the GPU allows."
    )
