"""A cap and a temperature together, in each loss with a head."""

import pytest
import torch
import torch.nn.functional as F
from ops.accuracy import assert_as_accurate_as_torch

from speed_strategy import ops

TOKENS, CLASSES = 37, 203


def head(device, dtype, features=9):
    return [(torch.randn(rows, features) * 0.8).to(device, dtype).requires_grad_() for rows in (TOKENS, CLASSES)]


def log_softmax(input, weight, cap, temperature):
    logits = F.linear(input, weight)
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    return ((logits if cap is None else torch.tanh(logits / cap) * cap) / temperature).log_softmax(-1)


@pytest.mark.parametrize(("dtype", "temperature"), [(torch.bfloat16, 1.7), (torch.float16, 0.1)], ids=str)
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_cross_entropy(device, dtype, temperature, reduction):
    target = torch.randint(CLASSES, (TOKENS,), device=device)
    options = {"logit_cap": 2.5, "temperature": temperature, "reduction": reduction, "chunk_size": 16}
    assert_as_accurate_as_torch(
        lambda *head: ops.linear_cross_entropy(*head, target, **options),
        lambda *head: F.nll_loss(log_softmax(*head, 2.5, temperature), target, reduction=reduction),
        head(device, dtype),
    )


def test_log_probs(device):
    target = torch.randint(CLASSES, (TOKENS,), device=device)
    assert_as_accurate_as_torch(
        lambda *head: ops.linear_log_probs(*head, target, logit_cap=2.5, temperature=0.6, chunk_size=16),
        lambda *head: log_softmax(*head, 2.5, 0.6).gather(1, target[:, None])[:, 0],
        head(device, torch.bfloat16),
    )


@pytest.mark.parametrize(("cap", "teacher_cap"), [(2.5, 4.0), (2.5, None), (None, 4.0)])
def test_kl_div(device, cap, teacher_cap):
    def torchs(*heads):
        student, teacher = log_softmax(*heads[:2], cap, 0.6), log_softmax(*heads[2:], teacher_cap, 1.4)
        return F.kl_div(student, teacher, reduction="batchmean", log_target=True)

    options = {"logit_cap": cap, "teacher_logit_cap": teacher_cap, "temperature": 0.6, "teacher_temperature": 1.4}
    heads = [*head(device, torch.bfloat16), *(each.detach() for each in head(device, torch.bfloat16, 5))]
    assert_as_accurate_as_torch(lambda *heads: ops.linear_kl_div(*heads, chunk_size=16, **options), torchs, heads)


@pytest.mark.parametrize("name", ["logit_cap", "teacher_logit_cap", "teacher_temperature"])
def test_zero_is_refused_by_name(name):
    with pytest.raises(ValueError, match=f"^{name} is 0"):
        ops.linear_kl_div(*head("cpu", torch.float32) * 2, **{name: 0})
