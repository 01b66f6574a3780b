"""The gated delta rule and its gradients, in flash-linear-attention's layout.

Arrays are NumPy's or any DLPack tensors, float32 or bfloat16, on the CPU or on CUDA. Results are
of the arguments' kind. See `qwen3next_ggml.torch` for autograd.
"""

from ._delta import cpu, graph
from ._delta.arrays import Array
from ._delta.call import INPUTS, Call

__all__ = ["gated_delta_rule", "gated_delta_rule_backward"]


def gated_delta_rule(
    q: Array,
    k: Array,
    v: Array,
    g: Array,
    beta: Array,
    initial_state: Array | None = None,
    scale: float | None = None,
    *,
    use_qk_l2norm_in_kernel: bool = False,
    cu_seqlens: Array | None = None,
    device: str = "auto",
    kernels: str = "auto",
    n_threads: int | None = None,
) -> tuple[Array, Array]:
    """Runs `S = exp(g) S; S += k (beta (v - S^T k))^T; out = scale S^T q` over the tokens.

    Args:
        q, k: `[B, T, Hk, Dk]`. Value head j reads key head `j // (Hv / Hk)`.
        v: `[B, T, Hv, Dv]`.
        g: `[B, T, Hv]`, the logarithm of the decay, at most 0.
        beta: `[B, T, Hv]`.
        initial_state: `[sequences, Hv, Dk, Dv]`, zeros by default. It is not changed.
        scale: `Dk ** -0.5` by default.
        use_qk_l2norm_in_kernel: take q and k to unit length first.
        cu_seqlens: with B = 1, the token at which each packed sequence starts, and last T.
        device: `auto` is where the arrays are. Arrays in RAM may be sent to any device.
        kernels: `auto`, `portable` or `chunked`, as for a `Model`.
        n_threads: by default, one for each physical core.

    Returns:
        The output, shaped and typed as v, and the final state in float32.
    """
    arrays = dict(zip(INPUTS, (q, k, v, g, beta), strict=True), initial_state=initial_state)
    call = Call(arrays, scale, use_qk_l2norm_in_kernel, cu_seqlens, device, kernels, n_threads)
    out, state = (cpu.forward if call.runs_on_cpu_kernels else graph.forward)(call)
    return call.space.export(out, v), call.space.export(state, v)


def gated_delta_rule_backward(
    q: Array,
    k: Array,
    v: Array,
    g: Array,
    beta: Array,
    d_out: Array,
    initial_state: Array | None = None,
    d_state: Array | None = None,
    scale: float | None = None,
    *,
    use_qk_l2norm_in_kernel: bool = False,
    cu_seqlens: Array | None = None,
    device: str = "auto",
    kernels: str = "auto",
    n_threads: int | None = None,
) -> tuple[Array, ...]:
    """The gradients of `gated_delta_rule`'s arrays, from those of its output and final state.

    `d_state` is zeros by default. The other arguments are the forward call's.

    Returns:
        The gradients of q, k, v, g and beta, each shaped and typed as its array, and that of the
        initial state in float32.
    """
    arrays = dict(zip(INPUTS, (q, k, v, g, beta), strict=True), initial_state=initial_state)
    arrays |= {"d_out": d_out, "d_state": d_state}
    call = Call(arrays, scale, use_qk_l2norm_in_kernel, cu_seqlens, device, kernels, n_threads)
    gradients = (cpu.backward if call.runs_on_cpu_kernels else graph.backward)(call)
    return tuple(map(call.space.export, gradients, (q, k, v, g, beta, v)))
