"""The estimate counts the buffers of the losses that a fused head gives to `linear_log_probs` and `linear_kl_div`."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from memory.test_footprint import _one_thread, allocated, estimate  # noqa: F401
from torch import nn


def preference(logits, reference, tokens):
    ours, theirs = (each.float().log_softmax(-1).gather(-1, tokens[..., None]) for each in (logits, reference))
    return -F.logsigmoid(ours - theirs).mean()


def divergence(logits, teacher, _):
    return F.kl_div(logits.log_softmax(-1), teacher.softmax(-1), reduction="batchmean")


class TwoPasses(nn.Module):
    def __init__(self, loss):
        super().__init__()
        self.embedding, self.lm_head, self.loss = nn.Embedding(8192, 16), nn.Linear(16, 8192), loss

    def batch(self, generator):
        return (torch.randint(8192, (4, 256), generator=generator),)

    def forward(self, tokens):
        with torch.no_grad():
            reference = self.lm_head(self.embedding(tokens.flip(0)))
        return self.loss(self.lm_head(self.embedding(tokens)), reference, tokens)


@pytest.mark.parametrize(("loss", "buffers"), [(preference, 1), (divergence, 2)])
def test_the_estimate_is_what_a_step_allocates_which_is_its_chunks(loss, buffers):
    model = partial(TwoPasses, loss)
    peak, chunk = allocated(model, torch.optim.SGD, "32-true", 1, {}), 512 * 8192 * 4
    assert estimate(model, torch.optim.SGD).tensors == pytest.approx(peak, rel=0.1)
    assert buffers * chunk < peak < (buffers + 0.5) * chunk
