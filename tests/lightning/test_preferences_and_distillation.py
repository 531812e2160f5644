"""A DPO loss and a distillation loss in plain torch train as under DDP, and their logits are never made."""

from unittest.mock import patch

import pytest
import torch
import torch.nn.functional as F
from support.fitting import Task, assert_close, fit, oracle, outcome, speed, stage_3
from support.live_ranks import on_live_ranks, once
from torch import nn
from torch.utils.data import DataLoader

from speed_strategy import ops
from speed_strategy.fusion.logits.lazy import Product
from speed_strategy.zero.params.split_parameter import SplitParameter

CLASSES = 37


class LanguageModel(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.embedding, self.adapter = nn.Embedding(CLASSES, width), nn.Linear(width, width)
        self.lm_head = nn.Linear(width, CLASSES)

    def hidden(self, tokens, adapted=True):
        hidden = self.embedding(tokens)
        return hidden + self.adapter(hidden).tanh() if adapted else hidden

    def forward(self, tokens, adapted=True):
        return self.lm_head(self.hidden(tokens, adapted))


class Preferences(nn.Module):
    """The reference is the policy without its adapter. The first two sequences are preferred to the others."""

    def __init__(self):
        super().__init__()
        self.policy = LanguageModel(8)

    def batch(self, generator):
        tokens, targets = torch.randint(CLASSES, (2, 4, 9), generator=generator)
        return tokens, targets, torch.rand(4, 9, generator=generator) < 0.7

    def forward(self, tokens, targets, mask):
        def log_probs(logits):
            chosen = logits[mask].float().log_softmax(-1).gather(-1, targets[mask][:, None])
            return chosen.new_zeros(mask.shape).masked_scatter(mask, chosen).sum(1)

        with torch.no_grad():
            reference = log_probs(self.policy(tokens, adapted=False))
        rewards = 0.5 * (log_probs(self.policy(tokens)) - reference)
        return -F.logsigmoid(rewards[:2] - rewards[2:]).mean()


class Distillation(Preferences):
    def __init__(self):
        super().__init__()
        self.teacher = LanguageModel(12).requires_grad_(False)

    def forward(self, tokens, targets, mask):
        with torch.no_grad():
            teacher = self.teacher(tokens)
        logits = self.policy(tokens)
        soft = [(each[mask].float() / 2).log_softmax(-1) for each in (logits, teacher)]
        self.accuracy = (logits[mask].argmax(-1) == targets[mask]).float().mean()
        hard = F.cross_entropy(logits[mask].float(), targets[mask])
        return hard + 4 * F.kl_div(*soft, log_target=True, reduction="sum") / mask.sum()


class Validated(Task):
    def validation_step(self, _, index):
        self.seen.append([self.loss(100 + index).item(), float(getattr(self.model, "accuracy", 0))])

    def val_dataloader(self):
        return DataLoader(range(2))


@pytest.mark.parametrize("strategy", [speed, stage_3])
@pytest.mark.parametrize("model", [Preferences, Distillation])
@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
def test_fit_matches_ddp_without_the_logits(precision, model, strategy):
    def run():
        options = {"max_steps": 4, "val_check_interval": 2, "precision": precision}
        expected = once(lambda: outcome(fit(Validated(model), oracle(), **options)), model.__name__, precision)
        heads, init = [], Product.__init__

        def noting(product, operands, *args):
            heads.append(len(operands))
            init(product, operands, *args)

        with patch.multiple(Product, __init__=noting, read=lambda *_: pytest.fail("The logits were read.")):
            actual = outcome(fit(Validated(model), strategy(), **options))
        # Two calls in each of 4 training and 3 validation steps, and each has kept an input, a weight and a bias.
        assert heads == [3] * 14
        if precision == "32-true":
            assert_close(actual, expected)
        else:
            assert_close(actual["losses"], expected["losses"], 1e-2)

    on_live_ranks(2, run)


@pytest.mark.parametrize("strategy", [speed, stage_3])
def test_own_calls_of_the_ops_leave_the_heads_in_sixteen_bits(strategy):
    class Direct(Distillation):
        def forward(self, tokens, targets, mask):
            student, teacher = ((each.hidden(tokens), each.lm_head.weight) for each in (self.policy, self.teacher))
            loss = ops.linear_kl_div(*student, *teacher) - ops.linear_log_probs(*student, targets).mean()
            self.kept = isinstance(self.policy.lm_head.weight, SplitParameter)
            return loss

    def run():
        actual, expected = (fit(Task(Direct), s, max_steps=4, precision="bf16-mixed") for s in (strategy(), oracle()))
        assert actual.model.kept
        assert_close(actual.losses, expected.losses, 1e-2)

    on_live_ranks(2, run)
