"""User code that reads, writes and keeps weights, gradients and optimizer state, for any trainer and device.

A habit is a function that is called with a `Run` at each of the EVENTS. What it notes is compared with DDP's.
"""

import copy
import io
import pickle
import random
import threading
import warnings
from dataclasses import dataclass, field
from functools import partial
from types import SimpleNamespace

import pytest
import safetensors.torch
import torch
from torch import nn
from torch.utils._pytree import tree_map_only

from support import torchscript, weaving
from support.cases import slow
from support.fitting import Task, adamw, assert_close, fit, oracle, outcome, speed, stage_3
from support.models import MLP
from support.ranks import rank

# The second and third are within the forward pass.
EVENTS = ("start", "forward", "loss", "gradients", "end")
STEPS = 4
# By default a habit meets 16-bit weights, sharded gradients and state, and sharded weights, each once.
in_each_setting = pytest.mark.parametrize(
    ("ranks", "stage", "precision"),
    [
        (1, 2, "bf16-mixed"), (2, 2, "32-true"), (2, 3, "32-true"),
        slow(1, 2, "32-true"), slow(1, 3, "32-true"), slow(1, 3, "bf16-mixed"),
        slow(2, 2, "bf16-mixed"), slow(2, 3, "bf16-mixed"),
    ],
)  # fmt: skip


@dataclass
class Run:
    habit: object
    model: nn.Module
    optimizer: object = None
    step: int = 0
    event: str = ""
    loss: object = None
    seen: list = field(default_factory=list)
    kept: SimpleNamespace = field(default_factory=SimpleNamespace)

    def at(self, event, step=None):
        return self.event == event and step in (None, self.step)

    def call(self, event, step, optimizer):
        self.event, self.step, self.optimizer = event, step, optimizer
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            self.habit(self)

    def around(self, forward, step, optimizer):
        self.call("forward", step, optimizer)
        self.loss = forward()
        self.call("loss", step, optimizer)
        loss, self.loss = self.loss, None
        return loss

    def note(self, *values):
        copied = tree_map_only(torch.Tensor, lambda tensor: tensor.detach().to("cpu", copy=True), values)
        self.seen.append(copied)

    @property
    def weight(self):
        return self.model.blocks[1].weight

    @property
    def state(self):
        return self.optimizer.state[self.weight]


class Scriptable(MLP):
    def forward(self, inputs, targets):
        hidden = self.first(inputs).tanh()
        for block in self.blocks:
            hidden = hidden + block(hidden).tanh()
        return (self.head(hidden) * self.gain - targets).square().mean()


# The trainers


class Touches(Task):
    def __init__(self, habit):
        super().__init__(Scriptable)
        self.run = Run(habit, self.model, seen=self.seen)

    def _call(self, event):
        self.run.call(event, self.global_step - (event == "end" and self.stepped), self.trainer.optimizers[0])

    def on_train_batch_start(self, *_):
        self.stepped = False
        self._call("start")

    def training_step(self, batch, index):
        return self.run.around(
            partial(super().training_step, batch, index), self.global_step, self.trainer.optimizers[0]
        )

    def on_before_optimizer_step(self, optimizer):
        self.stepped = True
        self._call("gradients")

    def on_train_batch_end(self, *_):
        self._call("end")


def under_trainer(habit, stage, precision, **options):
    strategy = {None: oracle, 2: speed, 3: partial(stage_3, accumulate_locally=True)}[stage]()
    result = outcome(fit(Touches(habit), strategy, max_steps=STEPS, precision=precision, **options))
    return result | {"optimizers": result["optimizers"][0]}


def under_fabric(habit, stage, precision, **options):
    strategy = oracle() if stage is None else weaving.speed({2: "speed", 3: "stage 3"}[stage])
    fabric = weaving.launched(strategy, precision=precision, **options)
    model, optimizer = weaving.set_up(fabric, Scriptable, adamw)
    run = Run(habit, model.module)
    for step in range(STEPS):
        run.call("start", step, optimizer)
        optimizer.zero_grad()
        batch = fabric.to_device(weaving.batch(model, step))
        fabric.backward(run.around(partial(model, *batch), step, optimizer))
        run.call("gradients", step, optimizer)
        optimizer.step()
        run.call("end", step, optimizer)
    weights, state = tree_map_only(torch.Tensor, lambda t: t.to("cpu", copy=True), weaving.state_of(model, optimizer))
    fabric.strategy.teardown()
    return {"weights": weights, "optimizers": state, "seen": run.seen}


def assert_habit_matches_ddp(
    habit, train=under_trainer, precisions=("32-true", "bf16-mixed"), stages=(2, 3), **options
):
    for precision in precisions:
        expected = train(habit, None, precision, **options)
        for stage in stages:
            try:
                actual = train(habit, stage, precision, **options)
                # Two runs in bf16 part ways once one weight rounds differently, by about this much.
                assert_close(actual["weights"], expected["weights"], 1e-5 if precision == "32-true" else 1e-3)
                assert_close(actual, expected, 1e-5 if precision == "32-true" else 2e-2)
            except Exception as error:
                raise AssertionError(f"{habit} at stage {stage} in {precision}") from error


# Ways round __torch_function__


def doubled(tensor):
    return tensor * 2


def capped(tensor):
    return (tensor / 30).tanh() * 30


def as_data(tensor):
    other = torch.empty(0, device=tensor.device)
    other.data = tensor
    return other


def anchors_weights(run):
    if run.at("start", 1):
        run.kept.anchor = [torch.tensor(param) for param in run.model.parameters()]
    if run.at("loss") and run.step:
        pairs = zip(run.model.parameters(), run.kept.anchor, strict=True)
        run.loss = run.loss + sum((param - anchor).square().sum() for param, anchor in pairs)


def shares_weights_with_a_teacher(run):
    if run.at("end", 0):
        run.kept.teacher = [as_data(param) for param in run.model.parameters()]
    if run.at("end"):
        run.note(run.kept.teacher)


def takes_gradients_as_data(run):
    if run.at("gradients"):
        run.note(as_data(run.weight.grad).mul_(0.5), nn.Parameter(run.model.head.weight.grad))


def exports_to_torchscript(run):
    if run.at("end", 1):
        run.kept.scripted = torchscript.script(run.model)
    if run.at("end", 3):
        torchscript.save(run.kept.scripted, file := io.BytesIO())
        run.note(dict(torchscript.load(io.BytesIO(file.getvalue())).state_dict()))


def calls_scripted_functions(run):
    if run.at("loss"):
        run.loss = run.loss + 0.01 * torchscript.script(doubled)(run.weight).square().sum()
    if run.at("gradients"):
        run.note(torchscript.script(doubled)(run.model.first.weight.grad))


def saves_safetensors(run):
    if run.at("end") and rank() == 0:
        run.note(sorted(safetensors.torch.load(safetensors.torch.save(dict(run.model.named_parameters()))).items()))
        run.seen[-1] = [tensor for _, tensor in run.seen[-1][0]]


def hooks_an_accumulator(run):
    if run.at("start", 1):
        weight = run.weight
        run.kept.node = weight.view_as(weight).grad_fn.next_functions[0][0]
        run.kept.node.register_prehook(lambda grads: (grads[0] * 0.5,))
        run.kept.node.register_hook(lambda *_: run.note(weight.grad))


# Aliases


def keeps_optimizer_state(run):
    if run.at("start", 0):
        run.kept.entry = run.optimizer.state[run.model.head.weight]
    if run.at("end", 0):
        run.kept.tensors = run.state["exp_avg"], run.optimizer.state[run.model.first.weight]["exp_avg_sq"][3:, 1]
        run.kept.count = run.optimizer.state[run.model.gain]["step"]
    if run.at("end"):
        run.note([1000 * tensor for tensor in run.kept.tensors[1:]], run.kept.tensors[0], run.kept.count)
        run.note(run.kept.entry["exp_avg"])
    if run.at("end", 1):
        run.kept.tensors[0].neg_()


def keeps_a_state_dict_on_one_rank(run):
    if run.at("end", 1) and rank() == 0:
        run.kept.state = run.optimizer.state_dict()["state"]
    if run.at("end", 3) and rank() == 0:
        run.note(run.kept.state)


def adds_optimizer_state(run):
    if run.at("end", 0):
        run.state.update(sum=torch.zeros(STEPS), anchor=run.weight.detach().clone(), owner=rank(), notes=[])
    if run.at("end"):
        run.state["sum"][run.step] = rank() + 1
        run.state["notes"].append(run.step)
        run.note(dict(run.state))


def writes_through_views_in_the_forward_pass(run):
    if run.at("forward", 1):
        run.weight[:8][:, :20].data.zero_()
    if run.at("forward", 2):
        run.kept.rows = run.model.first.weight.T[2:].detach(), run.model.blocks[2].weight.view(-1)[5:]
    if run.at("end") and run.step > 1:
        run.note(*run.kept.rows)
        run.kept.rows[1].data.mul_(0.5)


def writes_between_forward_and_backward(run):
    if run.at("loss", 1):
        run.weight.data.neg_()


def assigns_to_state_that_it_keeps(run):
    if run.at("end", 0):
        run.kept.entry, run.kept.saved = run.state, run.optimizer.state_dict()
    if run.at("end", 1):
        run.kept.entry["exp_avg"] = torch.full((33, 33), 0.1, device=run.weight.device)
    if run.at("end", 2):
        run.note(run.kept.entry["exp_avg"])
        run.kept.loaded = copy.deepcopy(run.kept.saved)
        run.optimizer.load_state_dict(run.kept.loaded)
    if run.at("end", 3):
        run.note(run.kept.entry, run.kept.saved["state"][0], run.kept.loaded["state"][1])


def reads_from_a_thread(run):
    def read():
        while not run.kept.done.is_set():
            values = [*run.model.state_dict().values(), *(param.grad for param in run.model.parameters())]
            values += [each.get("exp_avg") for each in list(run.optimizer.state.values())]
            run.kept.finite &= all(value.isfinite().all() for value in values if value is not None)
            del values
            run.kept.done.wait(0.001)
        run.kept.ended = True

    # The oracle goes without: DDP shows another thread gradients that it has yet to write.
    if rank() > 0 or isinstance(run.optimizer.state, dict):
        return
    if run.at("start", 0):
        run.kept.done, run.kept.finite, run.kept.ended = threading.Event(), True, False
        run.kept.thread = threading.Thread(target=read, daemon=True)
        run.kept.thread.start()
    if run.at("end", STEPS - 1):
        run.kept.done.set()
        run.kept.thread.join()
        assert run.kept.finite and run.kept.ended


HABITS = [
    anchors_weights, shares_weights_with_a_teacher, takes_gradients_as_data, exports_to_torchscript,
    calls_scripted_functions, saves_safetensors, hooks_an_accumulator, keeps_optimizer_state,
    keeps_a_state_dict_on_one_rank, adds_optimizer_state, writes_through_views_in_the_forward_pass,
    writes_between_forward_and_backward, assigns_to_state_that_it_keeps, reads_from_a_thread,
]  # fmt: skip


# Drawn habits


def _through_storage(tensor):
    return tensor.new_empty(0).set_(tensor.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride())


_ALIASES = {
    "itself": lambda t: t,
    "data": lambda t: t.data,
    "detached": lambda t: t.detach(),
    "view of a view": lambda t: t.view(-1)[None][:, : 1 + t.numel() // 2],
    "einsum": lambda t: torch.einsum("...->...", t),
    "as data": as_data,
    "Variable": torch.autograd.Variable,
    "Parameter": nn.Parameter,
    "storage": _through_storage,
    "DLPack": lambda t: torch.from_dlpack(t.detach()) if t.is_cpu else t.detach(),
    "NumPy": lambda t: t.detach().numpy() if t.is_cpu else t.detach(),
}
_READS = {
    "clone": lambda t: t.clone(),
    "tensor": torch.tensor,
    "asarray": lambda t: torch.asarray(t, copy=True, requires_grad=False),
    "scripted": lambda t: torchscript.script(doubled)(t),
    "pickled": lambda t: pickle.loads(pickle.dumps(t.detach())),
    "deepcopy": lambda t: copy.deepcopy(t if t.is_leaf else t.detach()),
    "norm": lambda t: t.norm(),
    "product": lambda t: t * 1,
}
_WRITES = {
    "data": lambda t: t.data.mul_(0.5),
    "data of a view": lambda t: t.view(-1)[:7].data.zero_(),
    "scripted": lambda t: torch.ops.aten.mul_(as_data(t), 0.8),
}


class Drawn:
    """Every rank makes the same writes. Some reads, and the aliases that are only read, are one rank's."""

    def __init__(self, seed):
        self.seed, draw = seed, random.Random(seed)
        self.plan = [
            SimpleNamespace(
                step=draw.randrange(STEPS), event=draw.choice(EVENTS), param=draw.randrange(11),
                target=draw.choice(["weight", "weight", "grad", "exp_avg"]), alias=draw.choice([*_ALIASES]),
                read=draw.choice([*_READS]), write=draw.choice([*_WRITES]), ranks=draw.choice([(0,), (1,), (0, 1)]),
                action=draw.choice(["read", "write", "keep", "keep", "keep and write"]), lasts=draw.randint(1, 12),
            )
            for _ in range(draw.randint(2, 8))
        ]  # fmt: skip

    def __repr__(self):
        return f"Drawn({self.seed}): {self.plan}"

    def __call__(self, run):
        kept = vars(run.kept).setdefault("aliases", [])
        for entry in kept:
            self._use(run, entry)
        kept[:] = [entry for entry in kept if entry.left > 0]
        for act in (act for act in self.plan if run.at(act.event, act.step)):
            writes = "write" in act.action
            if (writes or rank() in act.ranks) and (tensor := self._target(run, act)) is not None:
                entry = SimpleNamespace(alias=_ALIASES[act.alias](tensor), act=act, left=act.lasts)
                self._use(run, entry)
                kept += [entry] if "keep" in act.action else []

    def _target(self, run, act):
        param = list(run.model.parameters())[act.param]
        if act.target == "exp_avg":
            return run.optimizer.state.get(param, {}).get("exp_avg")
        return param if act.target == "weight" else param.grad

    def _use(self, run, entry):
        tensor = entry.alias if isinstance(entry.alias, torch.Tensor) else torch.from_numpy(entry.alias)
        entry.left -= 1
        if "write" in entry.act.action and entry.left % 3 == 0:
            _WRITES[entry.act.write](tensor)
        elif entry.act.action != "write":
            with torch.no_grad():
                run.note(_READS[entry.act.read](tensor))
        else:
            _WRITES[entry.act.write](tensor)
