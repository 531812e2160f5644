"""Log-probabilities, divergences and argmax, written in plain torch, come from a fused head without its logits."""

import contextlib

import pytest
import torch
import torch.nn.functional as F
from fusion.test_logits import CLASSES, MASK, TOKENS, Tiny
from support.families import assert_close, gradients, twins
from torch import nn

from speed_strategy.fusion.logits.lazy import Product

INDEX, T = TOKENS[..., None], 2.0


def soft(logits, temperature=T):
    return (logits[MASK].float() / temperature).log_softmax(-1)


def capped(logits, cap=0.9):
    return torch.tanh(logits / cap) * cap


def distilled(student, teacher):
    return F.kl_div(soft(student), soft(teacher), log_target=True, reduction="sum")


def masked_log_probs(logits, _=None):
    return logits[MASK].float().log_softmax(-1).gather(-1, TOKENS[MASK][:, None])


def zeroes_in_place(x, _):
    log_probs = x.log_softmax(-1).gather(-1, INDEX).squeeze(-1)
    log_probs[~MASK] = 0
    return log_probs


def accuracy_without_grad(x, _):
    with torch.no_grad():
        accuracy = (x[MASK].argmax(-1) == TOKENS[MASK]).float().mean()
    return accuracy + F.cross_entropy(x[MASK].float(), TOKENS[MASK])


def teaches_itself(x, _):
    with torch.no_grad():
        teacher = soft(x)
    return F.kl_div((x[MASK.roll(1, 1)].float() / T).log_softmax(-1), teacher, log_target=True, reduction="sum")


def writes_to_log_probs(x, _):
    log_probs = (x / T).log_softmax(-1).float()
    x.mul_(2)
    return log_probs.gather(-1, INDEX) + x.mean()


def writes_to_the_teacher(x, teacher):
    loss = distilled(x, teacher) + F.kl_div(x.log_softmax(-1), teacher.softmax(-1), reduction="sum")
    return loss + teacher.zero_().sum()


def moves_a_bound(x, _):
    start = torch.tensor(1)
    probabilities = x[:, start : start + 3].softmax(-1)
    start += 2
    return probabilities.square()


def hooks_the_node(x, _):
    log_probs = x.log_softmax(-1)
    log_probs.grad_fn.register_prehook(lambda grads: (3 * grads[0],))
    return log_probs.gather(-1, INDEX)


def hooks_before_a_function(x, _):
    log_probs = x.log_softmax(-1)
    x.register_hook(lambda grad: 2 * grad)
    log_probs.register_hook(lambda grad: 3 * grad)
    return Reversed.apply(log_probs)


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.contiguous()

    @staticmethod
    def backward(ctx, grad):
        return -grad


# Each takes the logits of a student, and those of a teacher that ran under no_grad.
RECIPES = {
    "log-probs": masked_log_probs,
    "divergence and cross-entropy": lambda x, t: distilled(x, t) + F.cross_entropy(x[MASK].float(), TOKENS[MASK]),
    "argmax": lambda x, _: x[MASK].argmax(-1) + F.cross_entropy(x[MASK].float(), TOKENS[MASK]),
}
FUSED = RECIPES | {
    "shifted": lambda x, _: torch.gather(F.log_softmax(x[:, :-1], dim=-1), dim=2, index=INDEX[:, 1:]),
    "sliced after": lambda x, _: torch.log_softmax(x, 2, dtype=torch.float32)[:, :-1].gather(2, INDEX[:, 1:]),
    "along": lambda x, _: torch.take_along_dim(nn.LogSoftmax(-1)(x / 0.7), INDEX, -1),
    "temperatures": lambda x, _: (torch.div(x, 2) / 0.7).log_softmax(dim=-1).take_along_dim(INDEX, dim=2),
    "classes first": lambda x, _: x.transpose(1, 2).log_softmax(1).gather(1, TOKENS[:, None]),
    "one row": lambda x, _: x[0][0].log_softmax(0).gather(0, TOKENS[0, :1]),
    "no rows": lambda x, t: x[TOKENS < 0].log_softmax(1).gather(1, INDEX[TOKENS < 0]).sum() + distilled(x, t),
    "last position": lambda x, _: x[:, -1].float().log_softmax(-1).gather(-1, TOKENS[:, :1]),
    "empty batch": lambda x, t: F.kl_div(x[:0].log_softmax(-1), t[:0].softmax(-1), reduction="batchmean").nan_to_num(),
    "written to": zeroes_in_place,
    "nll_loss": lambda x, _: F.nll_loss(x.log_softmax(-1).flatten(0, 1), TOKENS.flatten(), ignore_index=3),
    "probabilities": lambda x, t: F.kl_div(soft(x), (t[MASK].float() / T).softmax(-1), reduction="batchmean"),
    "mean over sequences": lambda x, t: nn.KLDivLoss(reduction="batchmean")(x.log_softmax(2), F.softmax(t, dim=2)),
    "two temperatures": lambda x, t: F.kl_div(soft(x), soft(t, 3), log_target=True, reduction="sum"),
    "capped log-probs": lambda x, _: masked_log_probs(capped(x)),
    "capped and scaled": lambda x, t: distilled(capped(x), t * 0.4) + distilled(x * 0.4, capped(t)),
    # The cap makes ties, and the first class then wins.
    "capped argmax": lambda x, _: capped(x, 1e-3)[MASK].argmax(-1) + masked_log_probs(x).sum(),
    "some classes": lambda x, t: distilled(x[..., 1:-1], t[:, :, 2:]) + x[..., 3:].argmax(-1),
    "own teacher": teaches_itself,
    "accuracy": accuracy_without_grad,
    "argmax kept": lambda x, _: torch.argmax(x.transpose(0, 2), dim=0, keepdim=True) + masked_log_probs(x).sum(),
}
READ = {
    "softmax over tokens": lambda x, _: x.log_softmax(1).gather(-1, INDEX),
    "gather over tokens": lambda x, _: x.log_softmax(-1).gather(1, INDEX % 9),
    "gather from fewer rows": lambda x, _: x.log_softmax(-1).gather(2, INDEX[:, 1:]),
    "some classes of a softmax": lambda x, _: x.log_softmax(-1)[..., :3].gather(-1, INDEX % 3),
    "two labels": lambda x, _: x.log_softmax(-1).gather(-1, INDEX.expand(-1, -1, 2)),
    "logits gathered": lambda x, _: x.gather(-1, INDEX),
    "probabilities gathered": lambda x, _: x.softmax(-1).gather(-1, INDEX),
    "divided after": lambda x, _: (x.log_softmax(-1) / T).gather(-1, INDEX),
    "softmax twice": lambda x, _: x.softmax(-1).log_softmax(-1).gather(-1, INDEX),
    "negative temperature": lambda x, _: (x / -2).log_softmax(-1).gather(-1, INDEX),
    "rounded division": lambda x, _: x.div(0.1, rounding_mode="floor").log_softmax(-1).gather(-1, INDEX) + x,
    "float64": lambda x, _: x.log_softmax(-1, dtype=torch.float64).gather(-1, INDEX),
    "nll_loss of logits": lambda x, _: F.nll_loss(x[0], TOKENS[0]),
    "cross-entropy of probabilities": lambda x, _: F.cross_entropy(x[0].softmax(-1), TOKENS[0]),
    "teacher in the other form": lambda x, t: F.kl_div(
        x.log_softmax(-1), t.softmax(-1), log_target=True, reduction="sum"
    ),
    "teacher that learns": lambda x, _: F.kl_div(x[0].log_softmax(-1), x[1].softmax(-1), reduction="sum"),
    "teacher that broadcasts": lambda x, t: F.kl_div(x.log_softmax(-1), t[:1].softmax(-1), reduction="sum"),
    "unreduced": lambda x, t: F.kl_div(soft(x), soft(t), log_target=True, reduction="none"),
    "argmax over tokens": lambda x, _: x.argmax(1).sum() + x.argmax() + x.sum(),
    "logits written after": writes_to_log_probs,
    "teacher written after": writes_to_the_teacher,
    "bound written after": moves_a_bound,
    "in a Function, and read too": lambda x, _: Reversed.apply(x / T).sin().sum() + x.softmax(-1).square().sum(),
    "returned by a Function": lambda x, _: Reversed.apply(x.log_softmax(-1)),
    "hooked on its node": hooks_the_node,
    "hooked, and given to a Function": hooks_before_a_function,
}


class Pair(nn.Module):
    def __init__(self, width=6, teacher_width=8, teacher_mode=torch.no_grad):
        super().__init__()
        self.student, self.teacher, self.teacher_mode = Tiny(width), Tiny(teacher_width), teacher_mode

    def forward(self, use):
        with self.teacher_mode():
            teacher = self.teacher()
        return use(self.student(), teacher)


@pytest.fixture
def reads(monkeypatch):
    products, read = [], Product.read
    monkeypatch.setattr(Product, "read", lambda product, *args: products.append(product) or read(product, *args))
    return products


def outcome(model, use, context=None):
    with context or contextlib.nullcontext():
        result = model(use)
    if result.requires_grad:
        (result.flatten() * torch.linspace(1, -0.5, result.numel())).mean().backward()
    return result, gradients(model)


@pytest.mark.parametrize("widths", [(6, 8), (6, 32), (32, 32)], ids=["deferred", "wide teacher", "both wide"])
@pytest.mark.parametrize("name", FUSED | READ)
def test_use_gives_torchs_result_and_reads_only_what_it_must(name, widths, reads):
    fused, plain, _ = twins(Pair(*widths))
    assert_close(*(outcome(model, (FUSED | READ)[name]) for model in (fused, plain)))
    assert bool(reads) == (name in READ)


@pytest.mark.parametrize("autocast", [False, True], ids=["fp32", "autocast"])
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("name", [*RECIPES, "shifted", "nll_loss", "mean over sequences"])
def test_logits_are_not_made_in_any_mode(name, mode, autocast, reads, calls):
    fused, plain, _ = twins(Pair())
    with mode():
        results = [outcome(each, FUSED[name], torch.autocast("cpu", enabled=autocast)) for each in (fused, plain)]
    # Where torch is given no .float(), it rounds each step to bf16.
    tolerance = 2**-6 if autocast else 1e-5
    torch.testing.assert_close(*results, rtol=tolerance, atol=tolerance)
    assert not reads and calls and "cross_entropy" not in calls


def test_teacher_may_run_under_inference_mode(reads):
    fused, plain, _ = twins(Pair(teacher_mode=torch.inference_mode))
    assert_close(*(outcome(model, distilled) for model in (fused, plain)))
    assert not reads
    assert_close(*(outcome(model, lambda x, t: x[0] * t[0].float().exp()) for model in (fused, plain)))


def test_views_are_computed_in_the_modes_that_they_were_taken_in():
    results = []
    for model in twins(Tiny())[:2]:
        with torch.no_grad():
            logits = model()
        scaled = (logits / T)[:, 1:]
        with torch.no_grad():
            logits.sum()
        results.append(torch.autograd.grad(scaled.mul_(model.out.bias).sum(), model.out.bias))
    assert_close(*results)


def test_reading_in_validation_leaves_the_reference_pass_of_training_deferred():
    model = twins(Tiny())[0].eval()
    with torch.no_grad():
        model().topk(2)
        assert not model()._value.view.head
        assert model.train()()._value.view.head


@pytest.mark.parametrize("label", [-100, CLASSES])
def test_index_out_of_range_is_torchs_error(label):
    with pytest.raises(RuntimeError, match="out of bounds"):
        twins(Tiny())[0]().log_softmax(-1).gather(-1, torch.full_like(INDEX, label))


@torch.no_grad()
def test_argmax_goes_through_chunks_and_takes_the_first_of_equal_logits(monkeypatch, reads):
    monkeypatch.setattr("speed_strategy.fusion.logits.uses.default_chunk_size", lambda *_: 4)
    model = Tiny()
    model.out.weight[12:], model.out.bias[12:] = model.out.weight[:11], model.out.bias[:11]
    fused, plain, _ = twins(model)
    assert torch.equal(fused().argmax(-1), plain().argmax(-1)) and not reads


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_cuda_autocast_widens_the_softmax_whether_or_not_it_is_read(reads):
    def run(model):
        tokens = TOKENS.cuda()
        with torch.autocast("cuda", torch.bfloat16):
            with torch.no_grad():
                teacher = model.teacher(tokens).softmax(-1)
            logits = model.student(tokens)
            log_probs = logits.log_softmax(-1)
            chosen, divergence = log_probs.gather(-1, tokens[..., None]), F.kl_div(log_probs, teacher, reduction="sum")
            best = logits.argmax(-1)
        assert not reads
        (chosen.mean() + divergence / tokens.numel()).backward()
        return [chosen, divergence, best, log_probs + 0], gradients(model)

    fused, plain, _ = twins(Pair().cuda())
    expected, actual = run(plain), run(fused)
    assert_close(actual[0], expected[0])
    torch.testing.assert_close(actual[1], expected[1], rtol=2**-6, atol=2**-8)
