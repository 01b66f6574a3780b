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
_UNSUPPORTED = ("cp_context", "head_first", "return_intermediate_states", "transpose_state_layout")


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


_apply: Any = torch.compiler.disable(_DeltaRule.apply)  # it cannot trace native calls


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
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    state_v_first: bool = False,
    cu_seqlens: torch.Tensor | None = None,
    *,
    use_gate_in_kernel: bool = False,
    A_log: torch.Tensor | None = None,
    dt_bias: torch.Tensor | None = None,
    **kwargs: Any,
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """`ops.gated_delta_rule`, differentiable once, on as many threads as PyTorch has.

    It takes float16 too. Other keywords, such as tuning options and those that transformers passes
    down from the model's call, are ignored.

    Args:
        use_beta_sigmoid_in_kernel: use `sigmoid(beta)`, doubled if `allow_neg_eigval`.
        state_v_first: states are `[sequences, Hv, Dv, Dk]`.
        use_gate_in_kernel: use `-exp(A_log) softplus(g + dt_bias)`; both are `[Hv]`.

    Returns:
        The output, and the final state if `output_final_state`.
    """
    for name in _UNSUPPORTED:
        if kwargs.get(name):
            raise ValueError(f"{name} is not supported")
    given = {"q": q, "k": k, "v": v, "g": g, "beta": beta}
    inputs = {name: _widened(name, tensor) for name, tensor in given.items()}
    if use_gate_in_kernel:
        bias = 0 if dt_bias is None else _per_head("dt_bias", dt_bias, g)
        rate = _per_head("A_log", A_log, g).exp()
        inputs["g"] = -rate * torch.nn.functional.softplus(g.float() + bias)
    if use_beta_sigmoid_in_kernel:
        inputs["beta"] = beta.float().sigmoid() * (2 if allow_neg_eigval else 1)
    if initial_state is not None:
        initial_state = _widened("initial_state", initial_state)
        if state_v_first and initial_state.ndim == 4:
            initial_state = initial_state.mT

    options = {
        "scale": scale,
        "use_qk_l2norm_in_kernel": use_qk_l2norm_in_kernel,
        "cu_seqlens": cu_seqlens.tolist() if isinstance(cu_seqlens, torch.Tensor) else cu_seqlens,
        "n_threads": torch.get_num_threads(),
    }
    out, state = _apply(options, *inputs.values(), initial_state)
    if not output_final_state:
        return out.to(q.dtype), None
    return out.to(q.dtype), state.mT.contiguous() if state_v_first else state


def _widened(name: str, tensor: object) -> torch.Tensor:
    if not isinstance(tensor, torch.Tensor):
        raise ValueError(f"{name} must be a torch.Tensor, not {type(tensor).__name__}")
    return tensor.float() if tensor.dtype == torch.float16 else tensor


def _per_head(name: str, tensor: object, g: torch.Tensor) -> torch.Tensor:
    values = _widened(name, tensor)
    if values.shape != g.shape[-1:] or values.device != g.device:
        raise ValueError(f"{name} must have one number for each head of g, on its device")
    return values.float()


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
