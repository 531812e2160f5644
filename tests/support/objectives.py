"""The oracles of DPO and distillation: transformers on each example alone, with a token for each byte."""

import copy

import torch
import torch.nn.functional as F

from support.alone import END, UNEVEN, one_step_on
from support.runs import rows, tensors

PREFERENCES = [
    {"prompt": example["prompt"], "chosen": example["response"], "rejected": "?" + "no " * number}
    for number, example in enumerate(UNEVEN)
]


def answer_logits(model, prompt, answer):
    ids = torch.tensor([*(prompt + answer).encode(), END])
    return model(input_ids=ids[None], use_cache=False).logits[0, len(prompt) - 1 : -1], ids[len(prompt) :]


def margins(model, reference, beta):
    def reward(pair, side):
        ours, theirs = (answer_logits(each, pair["prompt"], pair[side]) for each in (model, reference))
        return beta * (F.cross_entropy(*theirs, reduction="sum").detach() - F.cross_entropy(*ours, reduction="sum"))

    return torch.stack([reward(pair, "chosen") - reward(pair, "rejected") for pair in PREFERENCES])


def dpo_loss(model, reference, beta=0.1, smoothing=0.0):
    logits = margins(model, reference, beta)
    return F.binary_cross_entropy_with_logits(logits, torch.full_like(logits, 1 - smoothing))


def distillation_loss(model, teacher, temperature=2.0, alpha=0.5):
    losses = []
    for example in UNEVEN:
        logits, targets = answer_logits(model, example["prompt"], example["response"])
        teachers = answer_logits(teacher, example["prompt"], example["response"])[0].detach()[:, : logits.shape[1]]
        given, wanted = (torch.distributions.Categorical(logits=each / temperature) for each in (logits, teachers))
        divergence = temperature**2 * torch.distributions.kl_divergence(wanted, given)
        losses.append(alpha * divergence + (1 - alpha) * F.cross_entropy(logits, targets, reduction="none"))
    return torch.cat(losses).mean()


def two_epochs(examples, objective):
    """Overrides under which each step has all six examples, with any split that has room for them."""
    return [*one_step_on(examples), f"objective={objective}", "trainer.max_epochs=2", "optimizer.lr=0.1"]


def descend(base, loss, steps=2):
    """The model after those steps, and the loss before each and after the last."""
    model, losses = copy.deepcopy(base), []
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(steps):
        losses.append(loss(model))
        optimizer.zero_grad()
        losses[-1].backward()
        optimizer.step()
    return model, [each.item() for each in (*losses, loss(model))]


def assert_run_descends(run, base, loss):
    model, losses = descend(base, loss)
    expected = {f"model.{name}": value for name, value in model.state_dict().items()}
    torch.testing.assert_close(tensors(run), expected, atol=1e-5, rtol=0, check_device=False)
    torch.testing.assert_close([row["loss"] for row in rows(run)[1:]], losses[:2], atol=2e-5, rtol=0)
    torch.testing.assert_close([row["validation_loss"] for row in rows(run)], losses, atol=2e-5, rtol=0)
    return model
