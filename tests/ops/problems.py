"""Inputs of the delta rule, and its results and gradients by the plain recurrence in float64."""

import numpy as np

INPUTS = ("q", "k", "v", "g", "beta")
HARD = ("identical keys", "similar keys", "no decay", "extreme decay", "fast then slow decay")


def unit(x):
    return x / np.sqrt((x * x).sum(-1, keepdims=True) + 1e-6)


def problem(tokens, kind="random", batch=1, heads=(2, 4), widths=(32, 32), sequences=None):
    random = np.random.default_rng(tokens)
    q, k = random.standard_normal((2, batch, tokens, heads[0], widths[0]))
    v = random.standard_normal((batch, tokens, heads[1], widths[1]))
    g, beta = -0.1 * random.random(v.shape[:3]), random.random(v.shape[:3])
    if kind == "identical keys":
        k[:], beta[:], g[:] = k[:, :1], 0.99, 0
    elif kind == "similar keys":
        k += k[:, :1]
    elif kind == "no decay":
        g[:] = 0
    elif kind == "extreme decay":
        g *= np.array([1e5, 1e3, 50, 1])[: heads[1]]
    elif kind == "fast then slow decay":
        g *= np.where((np.arange(tokens) - 2) % 27 < 6, 3e4, 0.1)[:, None]
    state = random.standard_normal((sequences or batch, heads[1], *widths))
    arrays = {"q": unit(q), "k": unit(k), "v": v, "g": g, "beta": beta, "initial_state": state}
    return {name: array.astype(np.float32) for name, array in arrays.items()}


def incoming(arrays):
    """Gradients of the output and of the final state."""
    random = np.random.default_rng(1)
    shapes = {"d_out": arrays["v"].shape, "d_state": arrays["initial_state"].shape}
    return {name: random.standard_normal(shape, np.float32) for name, shape in shapes.items()}


def recurrence(q, k, v, g, beta, initial_state, scale=None, normalize=False):
    """Yields each token's output and state. It takes NumPy's arrays or PyTorch's."""
    if normalize:
        q, k = (x * ((x * x).sum(-1)[..., None] + 1e-6) ** -0.5 for x in (q, k))
    scale = q.shape[-1] ** -0.5 if scale is None else scale
    key_heads = [head * q.shape[2] // v.shape[2] for head in range(v.shape[2])]
    q, k, state = q[:, :, key_heads, :, None], k[:, :, key_heads, :, None], initial_state
    for t in range(q.shape[1]):
        state = state * np.e ** g[:, t, :, None, None]
        change = beta[:, t, :, None] * (v[:, t] - (state * k[:, t]).sum(-2))
        state = state + k[:, t] * change[:, :, None]
        yield scale * (state * q[:, t]).sum(-2), state


def expected(arrays, **options):
    wide = {name: array.astype(np.float64) for name, array in arrays.items()}
    outs, states = zip(*recurrence(**wide, **options), strict=True)
    return np.stack(outs, 1), states[-1]


def expected_gradients(arrays, d_out, d_state, **options):
    import torch

    wide = {
        name: torch.tensor(x, dtype=torch.float64).requires_grad_() for name, x in arrays.items()
    }
    outs, states = zip(*recurrence(**wide, **options), strict=True)
    incoming = [torch.tensor(x, dtype=torch.float64) for x in (d_out, d_state)]
    gradients = torch.autograd.grad([torch.stack(outs, 1), states[-1]], [*wide.values()], incoming)
    return [gradient.numpy() for gradient in gradients]


def assert_close(results, references, tolerance):
    """The largest error over the largest value, for each array."""
    for index, (result, reference) in enumerate(zip(results, references, strict=True)):
        assert result.shape == reference.shape, index
        assert np.abs(result - reference).max() <= tolerance * np.abs(reference).max(), index
