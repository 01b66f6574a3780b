"""The gated delta rule for PyTorch's autograd, in place of flash-linear-attention's."""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

try:
    import torch
except ImportError as error:
    raise ImportError(f"{__name__} needs PyTorch: pip install 'qwen3next-ggml[torch]'") from error

from . import ops

__all__ = ["chunk_gated_delta_rule", "patch_transformers"]

# Options of flash-linear-attention's that would change the result if they were ignored.
_UNSUPPORTED = (
    "allow_neg_eigval",
    "cp_context",
    "head_first",
    "state_v_first",
    "transpose_state_layout",
    "use_beta_sigmoid_in_kernel",
    "use_gate_in_kernel",
)


class _DeltaRule(torch.autograd.Function):
    """Saves its inputs alone: the backward pass finds the states again."""

    @staticmethod
    def forward(ctx: Any, options: dict[str, Any], *inputs: Any) -> Any:
        ctx.options = options
        ctx.save_for_backward(*inputs)
        return ops.gated_delta_rule(*inputs, **options)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, d_out: torch.Tensor, d_state: torch.Tensor) -> Any:
        q, k, v, g, beta, state = ctx.saved_tensors
        *gradients, d_state = ops.gated_delta_rule_backward(
            q, k, v, g, beta, d_out, state, d_state, **ctx.options
        )
        return None, *gradients, None if state is None else d_state.to(state.dtype)


def chunk_gated_delta_rule(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    g: torch.Tensor,
    beta: torch.Tensor,
    scale: float | None = None,
    initial_state: torch.Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    cu_seqlens: torch.Tensor | None = None,
    **kwargs: Any,
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """`ops.gated_delta_rule`, differentiable once, on as many threads as PyTorch has.

    Returns the output, and the final state if `output_final_state`. It takes float16 too. Other
    keywords, which transformers passes down from the model's call, are ignored.
    """
    for name in _UNSUPPORTED:
        if kwargs.get(name):
            raise ValueError(f"{name} is not supported")
    given = {"q": q, "k": k, "v": v, "g": g, "beta": beta, "initial_state": initial_state}
    inputs = [_widened(name, tensor) for name, tensor in given.items()]
    options = {
        "scale": scale,
        "use_qk_l2norm_in_kernel": use_qk_l2norm_in_kernel,
        "cu_seqlens": cu_seqlens.tolist() if isinstance(cu_seqlens, torch.Tensor) else cu_seqlens,
        "n_threads": torch.get_num_threads(),
    }
    out, state = _apply(options, inputs)
    return out.to(q.dtype), state if output_final_state else None


def _apply(options: dict[str, Any], inputs: list[torch.Tensor | None]) -> Any:
    apply: Any = _DeltaRule.apply
    if torch.compiler.is_compiling():  # it cannot trace native calls
        apply = torch.compiler.disable(apply)
    return apply(options, *inputs)


def _widened(name: str, tensor: torch.Tensor | None) -> torch.Tensor | None:
    if tensor is None:
        return None
    if not isinstance(tensor, torch.Tensor):
        raise ValueError(f"{name} must be a torch.Tensor, not {type(tensor).__name__}")
    return tensor.float() if tensor.dtype == torch.float16 else tensor


@contextlib.contextmanager
def patch_transformers(model: torch.nn.Module) -> Iterator[None]:
    """Within it, a transformers Qwen3-Next or Qwen3.5 runs its delta nets' prompts on this op.

    Recent versions of transformers look the op up in the model's Python module, so other models of
    the same class follow too.
    """
    layers = [layer for layer in model.modules() if type(layer).__name__.endswith("GatedDeltaNet")]
    if not layers:
        raise ValueError(f"model has no gated delta net: it is a {type(model).__name__}")
    with contextlib.ExitStack() as undo:
        for layer in layers:
            owner: object = layer
            name = "chunk_gated_delta_rule"
            if not hasattr(layer, name):
                owner, name = sys.modules[type(layer).__module__], f"torch_{name}"
            undo.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, chunk_gated_delta_rule)
        yield
