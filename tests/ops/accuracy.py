"""The standard that every op is held to: against float64, at most twice the error of torch's own op in that dtype."""

import math

import torch


def assert_accurate(actual, peer, exact, name="result"):
    """Compare our result and torch's (`peer`) with the float64 one, by largest and by root-mean-square error.

    torch may be exact by luck, on a scalar say, so its error counts as no less than one rounding to the dtype can cost.
    """
    assert (actual.shape, actual.dtype) == (exact.shape, peer.dtype), name
    limits = torch.finfo(actual.dtype)
    rounded = exact.detach().to(actual.dtype).cpu()
    actual, peer, exact = (tensor.detach().cpu().double() for tensor in (actual, peer, exact))
    finite = rounded.isfinite()
    torch.testing.assert_close(
        actual[~finite], rounded[~finite].double(), equal_nan=True, msg=lambda text: f"{name}, where not finite: {text}"
    )
    if not finite.any():
        return
    rounding = exact[finite].abs().clamp(min=limits.smallest_normal) * limits.eps / 2
    error, peer_error = (actual - exact)[finite], (peer - exact)[finite].nan_to_num(0, 0, 0)
    for kind, order in (("largest", math.inf), ("root-mean-square", 2)):
        ours, torchs, least = (torch.linalg.vector_norm(x, order).item() for x in (error, peer_error, rounding))
        assert ours <= 2 * max(torchs, least), f"{name}: {kind} error is {ours / max(torchs, least):.2f} times torch's"


def outputs_and_gradients(function, inputs, upstream=None):
    """`function(*inputs)`, the gradients of those inputs that require one, and the upstream gradients used."""
    leaves = [x.detach().requires_grad_(x.requires_grad) if isinstance(x, torch.Tensor) else x for x in inputs]
    outputs = function(*leaves)
    outputs = [outputs] if isinstance(outputs, torch.Tensor) else list(outputs)
    upstream = [torch.randn_like(output) for output in outputs] if upstream is None else upstream
    wanted = [x for x in leaves if isinstance(x, torch.Tensor) and x.requires_grad]
    pairs = [(out, grad.to(out.dtype)) for out, grad in zip(outputs, upstream, strict=True) if out.requires_grad]
    gradients = torch.autograd.grad([out for out, _ in pairs], wanted, [grad for _, grad in pairs]) if wanted else ()
    return outputs, list(gradients), upstream


def assert_as_accurate_as_torch(ours, torchs, inputs, *, exact=None, upstream=None):
    """Check the outputs and gradients of `ours(*inputs)`. `exact`, by default `torchs`, is given float64 copies."""
    doubles = [x.double() if isinstance(x, torch.Tensor) and x.is_floating_point() else x for x in inputs]
    *actual, upstream = outputs_and_gradients(ours, inputs, upstream)
    *peer, _ = outputs_and_gradients(torchs, inputs, upstream)
    *truth, _ = outputs_and_gradients(exact or torchs, doubles, upstream)
    for kind, *groups in zip(("output", "gradient"), actual, peer, truth, strict=True):
        for index, tensors in enumerate(zip(*groups, strict=True)):
            assert_accurate(*tensors, name=f"{kind} {index}")
