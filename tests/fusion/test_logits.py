"""A fused head's logits behave as real ones, and exist only if they are read."""

import copy
import gc
import pickle
import weakref

import pytest
import torch
import torch.nn.functional as F
from functorch.compile import make_boxed_func
from support.families import assert_close, gradients, twins
from torch import nn
from torch._dynamo.backends.common import aot_autograd
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

CLASSES, WIDTH = 23, 6
TOKENS = torch.randint(CLASSES, (3, 9), generator=torch.Generator().manual_seed(0))
MASK = TOKENS % 3 > 0


class Tiny(nn.Module):
    def __init__(self, width=WIDTH, classes=CLASSES):
        super().__init__()
        self.embedding = nn.Embedding(classes, width)
        self.out = nn.Linear(width, classes)
        self.embedding.weight = self.out.weight

    def forward(self, tokens=TOKENS):
        return self.out(self.embedding(tokens).tanh())


def flat_loss(logits, **options):
    return F.cross_entropy(logits.view(-1, CLASSES), TOKENS.view(-1), **options)


class Doubling(torch.autograd.Function):
    @staticmethod
    def forward(ctx, tensor):
        return tensor * 2

    @staticmethod
    def backward(ctx, grad):
        return grad * 2


class Halving(torch.autograd.Function):
    @staticmethod
    def forward(ctx, tensor):
        return tensor / 2

    @staticmethod
    def backward(ctx, grad):
        return grad / 2


def writes_first(logits):
    before, view = logits[:, 1:].contiguous(), logits[:, 1:]
    logits[..., 0] = -3
    return flat_loss(logits) + before.sum() + view.square().sum()


def writes_after(logits):
    loss = flat_loss(logits)
    logits.mul_(2)
    return loss + logits.square().mean()


def hooks_first(logits):
    logits.register_hook(lambda grad: grad * 2)
    return flat_loss(logits)


def slices_without_grad(logits):
    with torch.no_grad():
        fixed = logits[:, 0].contiguous()
    return flat_loss(logits) + (fixed * logits[:, 1]).sum()


FUSED_USES = {
    "flat": flat_loss,
    "options": lambda x: (
        flat_loss(x, reduction="none", label_smoothing=0.1, ignore_index=int(TOKENS[0, 0])).cos().sum()
    ),
    "module": lambda x: nn.CrossEntropyLoss(reduction="sum")(x.float().flatten(0, 1), TOKENS.flatten()),
    "shifted": lambda x: F.cross_entropy(x[..., :-1, :].contiguous().view(-1, x.size(-1)), TOKENS[:, 1:].flatten()),
    "sliced": lambda x: F.cross_entropy(x[:, :-1].reshape(-1, CLASSES).to("cpu"), TOKENS[:, 1:].flatten()),
    "last token": lambda x: F.cross_entropy(x[:, -1], TOKENS[:, 0]),
    "transposed": lambda x: F.cross_entropy(x.transpose(1, 2), TOKENS),
    "permuted": lambda x: F.cross_entropy(x.permute(1, 2, 0).contiguous(), TOKENS.T),
    "masked": lambda x: F.cross_entropy(x[MASK], TOKENS[MASK]),
    "scaled": lambda x: flat_loss(0.7 * torch.mul(x / 3, 5) * 1, label_smoothing=0.1),
    "capped": lambda x: flat_loss(torch.tanh(x / 0.8) * 0.8),
    "scaled, capped and scaled": lambda x: flat_loss(5 * F.tanh(x.float() * 1.5) / 2, reduction="none").cos().sum(),
    "capped and read": lambda x: flat_loss(capped := x.tanh() * 2) + capped.square().mean() + x.mean(),
    "some classes": lambda x: F.cross_entropy(x[:, 0, 1:], TOKENS[:, 0].clamp(max=5)),
    "without padding": lambda x: F.cross_entropy((x * 2)[..., :-2].flatten(0, 1), TOKENS.flatten() % 5),
    "read as well": lambda x: flat_loss(x) + x.logsumexp(-1).square().mean(),
    "written after": writes_after,
    "sliced without grad": slices_without_grad,
}
OTHER_USES = {
    "class weights": lambda x: flat_loss(x, weight=torch.linspace(1, 2, CLASSES)),
    "soft targets": lambda x: F.cross_entropy(x[0], x[1].softmax(-1)),
    "every other class": lambda x: F.cross_entropy(x[:, 0, ::2], TOKENS[:, 0] % 3),
    "one class": lambda x: x[..., 2].sum() + x[0, 0, 1] + x[1, 1, 1, ...],
    "classes on the wrong axis": lambda x: F.cross_entropy(x, torch.ones(3, CLASSES, dtype=torch.int64)),
    "one row": lambda x: F.cross_entropy(x[0, 0], TOKENS[0, 0]),
    "mixing reshape": lambda x: F.cross_entropy(x.view(CLASSES, -1), torch.arange(CLASSES)),
    "scaled by a tensor": lambda x: flat_loss(x * torch.tensor(0.3)),
    "negated": lambda x: flat_loss(x * -1),
    "capped twice": lambda x: flat_loss((x.tanh() * 3).tanh()),
    "scaled in place": lambda x: flat_loss(x.mul_(0.3)),
    "rounded": lambda x: flat_loss(x.to(torch.float16).float()),
    "custom Function": lambda x: Doubling.apply(x[:, 1:].contiguous()).square().sum(),
    "reentrant checkpoint": lambda x: checkpoint(flat_loss, x, use_reentrant=True),
    "written first": writes_first,
    "hooked first": hooks_first,
    "read in a checkpoint": lambda x: checkpoint(torch.var, x.log_softmax(-1), use_reentrant=False),
    "read after a checkpoint": lambda x: checkpoint(flat_loss, x, use_reentrant=False) + x.var(),
    "scaled in a custom Function": lambda x: Halving.apply(x).square().sum(),
}


@pytest.mark.parametrize("width", [WIDTH, 32], ids=["deferred", "smaller than the weight"])
@pytest.mark.parametrize("name", FUSED_USES | OTHER_USES)
def test_use_gives_torchs_loss_and_gradients(name, width, calls):
    fused, plain, _ = twins(Tiny(width))
    for _ in range(2):
        losses = [(FUSED_USES | OTHER_USES)[name](model()) for model in (fused, plain)]
        for model, loss in zip((fused, plain), losses, strict=True):
            model.zero_grad()
            (loss / loss.detach().abs()).backward()
        assert_close([losses[0], gradients(fused)], [losses[1], gradients(plain)])
    assert calls.total() == 2 * (name in FUSED_USES)


def test_whole_logits_never_exist():
    class Largest(TorchDispatchMode):
        elements = 0

        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **kwargs or {})
            if type(result) is torch.Tensor and not result.is_meta:
                self.elements = max(self.elements, result.numel())
            return result

    model, tokens = twins(Tiny(4, 500))[0], torch.randint(500, (2, 300))
    with Largest() as largest:
        F.cross_entropy(model(tokens).float().view(-1, 500), tokens.view(-1)).backward()
    assert 0 < largest.elements <= 600 * 4


def test_logits_read_after_a_step_are_those_of_their_forward():
    fused, plain, _ = twins(Tiny())
    logits = fused()
    flat_loss(logits).backward()
    for param in fused.parameters():
        param.data.add_(1)
    assert_close(logits + 0, plain())


@torch.no_grad()
def test_mask_may_be_reused_before_the_logits_are_read():
    fused, plain, _ = twins(Tiny())
    mask = MASK.clone()
    chosen = fused()[mask]
    mask.logical_not_()
    assert_close(chosen + 0, plain()[MASK])


def test_once_read_logits_are_computed_eagerly_in_that_grad_mode(calls):
    model = twins(Tiny())[0]
    with torch.no_grad():
        model().topk(2)
        flat_loss(model())
    assert calls == {"cross_entropy": 1}
    flat_loss(model())
    assert calls == {"cross_entropy": 1, "linear_cross_entropy": 1}


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_validation_has_the_fused_losses_even_after_generation(calls, mode):
    fused, plain, _ = twins(Tiny())
    few = TOKENS[:, :2]
    with mode():
        assert torch.equal(fused(few).topk(2).indices, plain(few).topk(2).indices)
        assert_close(*(F.cross_entropy(model(few).flatten(0, 1), few.flatten()) for model in (fused, plain)))
        assert_close(flat_loss(fused()), flat_loss(plain()))
    assert calls == {"cross_entropy": 1, "linear_cross_entropy": 1}


def test_reading_a_short_batch_s_logits_leaves_later_ones_lazy(calls):
    model = twins(Tiny())[0]
    model(TOKENS[:1, :2]).topk(2)
    flat_loss(model())
    assert calls == {"linear_cross_entropy": 1}


def test_checkpointed_head_is_recomputed_alike_after_a_read():
    def loss_and_logits(model):
        logits = model()
        return flat_loss(logits), logits

    fused, plain, _ = twins(Tiny())
    for model in (fused, plain):
        first, logits = checkpoint(loss_and_logits, model, use_reentrant=False)
        logits.argmax()
        second, _ = checkpoint(loss_and_logits, model, use_reentrant=False)
        (first + second).backward()
    assert_close(gradients(fused), gradients(plain))


@pytest.mark.parametrize(
    "keep", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x)), torch.Tensor.detach, torch.tensor, torch.clone]
)
@pytest.mark.filterwarnings("ignore:To copy construct")
def test_copies_are_plain_tensors(keep):
    fused, plain, _ = twins(Tiny())
    with torch.no_grad():
        kept = keep(fused())
    assert type(kept) is torch.Tensor
    assert_close(kept, plain())


def test_dropped_logits_free_their_copy_of_the_weight_at_once():
    gc.disable()
    try:
        logits = twins(Tiny())[0]()
        loss = flat_loss(logits)
        product = weakref.ref(logits._value.product)
        del logits
        assert product() is None and loss.requires_grad
    finally:
        gc.enable()


def test_watching_the_gradient_after_the_loss_is_an_error_with_a_way_out():
    logits = twins(Tiny())[0]()
    loss = flat_loss(logits)
    for watch in (logits.retain_grad, lambda: torch.autograd.grad(loss, logits, allow_unused=True)):
        with pytest.raises(RuntimeError, match="Read them before the loss, or pass fuse=False"):
            watch()


def test_written_logits_in_a_custom_function_are_an_error_with_a_way_out():
    logits = twins(Tiny())[0]()
    logits.add_(torch.ones(CLASSES, requires_grad=True))
    with pytest.raises(RuntimeError, match="Change a clone of them, or pass fuse=False"):
        Doubling.apply(logits).sum().backward()


@pytest.mark.parametrize("fullgraph", [False, True])
def test_compiled_loss_of_an_eager_model(fullgraph):
    fused, plain, _ = twins(Tiny())
    torch.compiler.reset()
    compiled = torch.compile(flat_loss, backend="aot_eager", fullgraph=fullgraph)
    for _ in range(2):
        compiled(fused()).backward()
        flat_loss(plain()).backward()
    assert_close(gradients(fused), gradients(plain))


def test_a_compiled_graph_gets_the_values_of_lazy_logits():
    """Inductor's kernels read a tensor's memory, which lazy logits don't have."""
    fused, plain, _ = twins(Tiny())
    given = []

    def compiler(graph, _):
        return make_boxed_func(lambda *args: given.extend(map(type, args)) or graph(*args))

    def loss(student, teacher):
        return (student.exp() * teacher).sum()

    torch.compiler.reset()
    for model, run in ((fused, torch.compile(loss, backend=aot_autograd(fw_compiler=compiler))), (plain, loss)):
        with torch.no_grad():
            teacher = model().softmax(-1)
        run(model().log_softmax(-1), teacher).backward()
    assert set(given) == {torch.Tensor}
    assert_close(gradients(fused), gradients(plain))


@pytest.mark.parametrize("finish", [lambda x: x, lambda x: (x / 2).tanh() * 2], ids=["plain", "capped"])
def test_a_kept_softmax_of_a_few_tokens_holds_no_weight(finish):
    model, plain, _ = twins(Tiny())
    with torch.no_grad():
        unread, read = finish(model())[:, -1].softmax(-1), finish(model()).softmax(-1)
        read.sum()
    for kept in (unread, read):
        assert [operand.shape for operand in kept._value.product.operands] == [kept.shape]
    assert_close(unread + 0, finish(plain())[:, -1].softmax(-1))


def test_head_under_reentrant_checkpointing_gets_its_gradient():
    fused, plain, _ = twins(Tiny())
    for model in (fused, plain):
        hidden = model.embedding(TOKENS)
        (flat_loss(checkpoint(model.out, hidden, use_reentrant=True)) + hidden.sum()).backward()
    assert_close(gradients(fused), gradients(plain))


def test_label_out_of_range_is_an_error():
    with pytest.raises(IndexError, match="23"):
        F.cross_entropy(twins(Tiny())[0]()[0], torch.full((9,), CLASSES))
