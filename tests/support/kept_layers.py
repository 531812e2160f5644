"""Runs a script on a model whose weights an engine keeps in 16 bits, and holds its results to autocast's accuracy."""

from collections import Counter

import torch
from torch.utils._pytree import tree_flatten_with_path, tree_leaves, tree_map_only

from support.families import nodes_under
from support.fitting import Task, fit, oracle, speed


class Scripted(Task):
    """Its first step, which moves nothing, leaves the plans and the order of buckets for the second."""

    def __init__(self, model, script):
        super().__init__(model)
        self.automatic_optimization, self.script = False, script

    def configure_optimizers(self):
        self.before = {name: param.detach().cpu().clone() for name, param in self.named_parameters()}
        # The decay tells a gradient of zero from none.
        return torch.optim.SGD(self.parameters(), lr=0, weight_decay=0.5)

    def on_train_start(self):
        # With its usual start, fp16's scale would have both steps skipped.
        if (scaler := getattr(self.trainer.precision_plugin, "scaler", None)) is not None:
            scaler.load_state_dict(scaler.state_dict() | {"scale": 8.0})

    def training_step(self, _, index):
        optimizer = self.optimizers()
        optimizer.zero_grad()
        optimizer.param_groups[0]["lr"] = index
        torch.manual_seed(index)
        batch = self.model.batch(torch.Generator().manual_seed(10 * index + self.global_rank))
        loss = self.model(*(tensor.to(self.device) for tensor in batch))
        self.nodes = Counter(node.name().removesuffix("Backward") for node in nodes_under(loss))
        self.seen = tree_map_only(torch.Tensor, lambda x: x.detach().cpu(), self.script(self, loss))
        optimizer.step()

    def results(self):
        steps = {name: param.detach().cpu() - self.before[name] for name, param in self.named_parameters()}
        return {"steps": steps, "seen": () if self.seen is None else self.seen}


def backward(task, loss):
    task.manual_backward(loss)


def assert_as_accurate_as_autocast(model, script=backward, precision="bf16-mixed", trainer=None, **options):
    """Against fp32, the error may be twice autocast's, or one rounding. Returns how many nodes of each kind it took."""

    def run(strategy, precision):
        return fit(Scripted(model, script), strategy, precision=precision, max_steps=2, **trainer or {})

    task = run(speed(**{"bucket_size": 10**5} | options), precision)
    peer, exact = (tree_leaves(run(oracle(), each).results()) for each in (precision, "32-true"))
    rounding = torch.finfo(torch.bfloat16 if precision == "bf16-mixed" else torch.float16).eps
    for (path, ours), theirs, truth in zip(tree_flatten_with_path(task.results())[0], peer, exact, strict=True):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype), path
        errors = [torch.linalg.vector_norm(each.float() - truth).item() for each in (ours, theirs)]
        assert errors[0] <= 2 * max(errors[1], rounding * torch.linalg.vector_norm(truth).item()), (path, errors)
    return task.nodes
