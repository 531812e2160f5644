"""The CPU kernels give the same bits on every platform.

digests.json holds those of x86-64 Linux, where tests/ops checks the values. After a change to a kernel's arithmetic,
run this file there as a script to write it again.
"""

import hashlib
import json
from functools import partial
from pathlib import Path

import pytest
import torch

from speed_strategy import ops
from speed_strategy.ops.accumulate import sum_into
from speed_strategy.ops.experts.gate import Gate, expert_gate_backward
from speed_strategy.ops.optim.grad_norm import sum_of_squares
from speed_strategy.zero.offload.placement import as_bytes

DIGESTS = Path(__file__).with_name("digests.json")
ROWS, WIDTH = 11, 646


def draw(dtype, *shape):
    """torch.randn's last bits depend on the CPU."""
    return (torch.randint(-(2**22), 2**22, shape) / 2**20).to(dtype)


def both_passes(function, *shapes):
    def run(dtype):
        inputs = [draw(dtype, *shape).requires_grad_() for shape in shapes]
        outputs = function(*inputs)
        outputs = [outputs] if isinstance(outputs, torch.Tensor) else outputs
        return [*outputs, *torch.autograd.grad(outputs, inputs, [draw(each.dtype, *each.shape) for each in outputs])]

    return run


def steps(kind, **options):
    def run(dtype):
        weight = torch.nn.Parameter(draw(dtype, ROWS, WIDTH))
        optimizer = kind([weight], lr=0.01, weight_decay=0.1, **options)
        for _ in range(3):
            weight.grad = draw(dtype, ROWS, WIDTH)
            optimizer.step()
        return [weight, *(value for _, value in sorted(optimizer.state[weight].items()))]

    return run


def sums(dtype):
    out, sources = draw(torch.float32, 5003), [draw(dtype, 5003) for _ in range(3)]
    sum_into(out, sources, scale=0.3, add=True)
    return [out, sum_of_squares(sources[:1])]


def rotate(query, key):
    return ops.rotary(query, key, *draw(query.dtype, 2, 1, 5, 38))


def rotate_some_pairs(query, key):
    return ops.rotary(query, key, *draw(query.dtype, 2, 1, 5, 22), rotary_dim=22, interleaved=True)


def losses(logits, **options):
    return ops.cross_entropy(logits, torch.randint(WIDTH, (ROWS,)), reduction="none", **options)


def divergences(student, **caps):
    return ops.linear_kl_div(
        student, None, draw(student.dtype, ROWS, WIDTH), None, temperature=0.7, reduction="none", **caps
    )


def log_probs(logits):
    return ops.linear_log_probs(logits, None, torch.randint(WIDTH, (ROWS,)), temperature=0.7)


def gated_rows(dtype):
    """No value equals the limit, where the gradient follows the version of torch."""
    both, grad, scales = draw(dtype, ROWS, 2 * WIDTH), draw(dtype, ROWS, WIDTH), draw(torch.float32, ROWS)
    gates = Gate(), Gate(interleaved=True, limit=3.001, sharpness=1.702, shift=1.0)
    return [result for gate in gates for result in expert_gate_backward(grad, both, scales, True, *gate)]


MATRIX, VECTOR = (ROWS, WIDTH), (WIDTH,)
CASES = {
    "swiglu": both_passes(ops.swiglu, MATRIX, MATRIX),
    "geglu": both_passes(ops.geglu, MATRIX, MATRIX),
    "bias_gelu": both_passes(partial(ops.bias_gelu, approximate="tanh"), MATRIX, VECTOR),
    "rms_norm": both_passes(lambda x, w, r: ops.rms_norm(x, w, residual=r), MATRIX, VECTOR, MATRIX),
    "layer_norm": both_passes(ops.layer_norm, MATRIX, VECTOR, VECTOR),
    "rotary": both_passes(rotate, (1, 4, 5, 38), (1, 2, 5, 38)),
    "rotary, partial and interleaved": both_passes(rotate_some_pairs, (1, 4, 5, 38), (1, 2, 5, 38)),
    "cross_entropy": both_passes(losses, MATRIX),
    "cross_entropy, capped": both_passes(partial(losses, label_smoothing=0.1, z_loss=0.01, logit_cap=3.0), MATRIX),
    "log_probs": both_passes(log_probs, MATRIX),
    "kl_div": both_passes(divergences, MATRIX),
    "kl_div, capped": both_passes(partial(divergences, logit_cap=3.0, teacher_logit_cap=2.0), MATRIX),
    "expert_gate": gated_rows,
    "adamw": steps(ops.FusedAdamW),
    "adamw_8bit": steps(ops.FusedAdamW8bit),
    "adagrad": steps(ops.FusedAdagrad),
    "lamb": steps(ops.FusedLAMB),
    "lion": steps(ops.FusedLion),
    "sgd": steps(ops.FusedSGD),
    "sgd_momentum": steps(ops.FusedSGD, momentum=0.9),
    "sums": sums,
}


def digest(name):
    torch.manual_seed(0)
    tensors = [each for dtype in (torch.float32, torch.bfloat16, torch.float16) for each in CASES[name](dtype)]
    return hashlib.sha256(b"".join(as_bytes(each.contiguous()) for each in tensors)).hexdigest()[:16]


@pytest.mark.parametrize("name", CASES)
def test_kernel_gives_the_bits_of_x86_linux(name, monkeypatch):
    monkeypatch.setenv("SPEED_REQUIRE_NATIVE", "1")
    assert digest(name) == json.loads(DIGESTS.read_bytes())[name]


if __name__ == "__main__":
    DIGESTS.write_text(json.dumps({name: digest(name) for name in CASES}, indent=2) + "\n", encoding="utf-8")
