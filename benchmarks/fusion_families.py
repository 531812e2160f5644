"""How far `fuse` reaches in transformers' causal language models, and whether its report is true.

python benchmarks/fusion_families.py                 # every family that can be built tiny
python benchmarks/fusion_families.py gemma2 mamba2 t5 --reasons

Each model takes one fp32 step plain and one fused. A module counts once for each kind of work that its own code does.
What exists is seen in the plain step, and what runs in the fused one, so neither count depends on the report.
"""

import argparse
import copy
import re
import sys
import warnings
from collections import Counter
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from tiny_families import VOCABULARY, build
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from speed_strategy import fuse
from speed_strategy.fusion import sizes

# Each kind of work, and its ops' names in a report.
KINDS = {"gate": "swiglu|geglu", "rotary": "rotary", "norm": "_norm", "loss": "cross_entropy", "experts": "experts"}
_KERNELS = {"activation": "gate", "rotary": "rotary", "norm": "norm", "linear_cross_entropy": "loss"}
_ACTIVATIONS = (torch.ops.aten.silu.default, torch.ops.aten.gelu.default)
# More tokens than the hidden width, or the logits would be too small to defer.
_BATCH = (3, 24)

# A kind of work, and the name of the module that does it. A model has one loss, which goes by "".
Work = tuple[str, str]


class Watcher(TorchDispatchMode):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.names = {id(module): name for name, module in model.named_modules()}
        self.seen: set[Work] = set()

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return op(*args, **kwargs or {})

    def note(self, kind: str) -> None:
        """It is the work of the innermost module that is running. A norm or an expert block includes its gate."""
        frame: Any = sys._getframe(1)
        while id(module := frame.f_locals.get("module", frame.f_locals.get("self"))) not in self.names:
            if (frame := frame.f_back) is None:
                return
        self.seen.add((_kind_of(module) or kind, self.names[id(module)]))


class Existing(Watcher):
    """A gate is a product of a SiLU or a GELU with another tensor of its shape."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__(model)
        self.seen, self._activated = {("loss", "")}, []
        for module in model.modules():
            module.register_forward_pre_hook(lambda module, _: self.note("other"))
            if re.search("gelu|silu|swish", type(module).__name__.lower()) and not module._modules:
                module.register_forward_hook(lambda _, __, output: self._activated.append(output))

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **kwargs or {})
        if op in _ACTIVATIONS:
            self._activated.append(result)
        elif op is torch.ops.aten.mul.Tensor and isinstance(args[1], Tensor) and args[0].shape == args[1].shape:
            is_dropout = args[0].requires_grad != args[1].requires_grad
            if not is_dropout and any(factor is each for factor in args for each in self._activated):
                self.note("gate")
        return result

    def profile(self, frame: Any, event: str, _: Any) -> None:
        if event == "call" and re.match("_?apply_.*(rotary|rope)(?!_mask)", frame.f_code.co_name):
            self.note("rotary")


class Running(Watcher):
    makes_logits = False

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **kwargs or {})
        if op.namespace == "speed_strategy":
            kind = _KERNELS.get(op._opname, "other")
            if kind == "loss":
                self.seen.add((kind, ""))
            else:
                self.note("other" if kind == "gate" and args[1] is None else kind)
        elif type(result) is Tensor and not result.is_meta and result.is_floating_point():
            self.makes_logits |= result.shape[-1:] == (VOCABULARY,) and result.shape[:-1].numel() > _BATCH[1] * 2 + 16
        return result


def _kind_of(module: nn.Module) -> str | None:
    name = type(module).__name__
    if "Norm" in name and not module._modules:
        return "norm"
    stacked = any(param.ndim == 3 for param in module.parameters(recurse=False))
    return "experts" if stacked and re.search("Experts|Mo[Ee]", name) else None


@dataclass
class Outcome:
    exists: set[Work]
    runs: set[Work]
    # What the report lists, of modules that the step calls, and yet doesn't run: as `fuse` returns, and after the step.
    idle_at_first: set[Work]
    idle: set[Work]
    # What doesn't run, with the report's reason if it gives one.
    left: dict[Work, str | None]
    # Of the loss or a gradient, relative to the largest.
    error: float
    noise: float


def _listed(fused: dict[str, str], model: nn.Module, called: set[str]) -> set[Work]:
    works = set()
    for name in fused.keys() & called:
        for kind, pattern in KINDS.items():
            if any(re.search(pattern, op) and not op.startswith("add + ") for op in fused[name].split(" and ")):
                works.add((_kind_of(model.get_submodule(name)) or kind, "" if kind == "loss" else name))
    return works


def _step(model: nn.Module, tokens: Tensor, watcher: Watcher) -> list[Tensor]:
    torch.manual_seed(1)
    sys.setprofile(getattr(watcher, "profile", None))
    try:
        with watcher:
            loss = model(input_ids=tokens, labels=tokens, use_cache=False).loss
    finally:
        sys.setprofile(None)
    loss.backward()
    return [loss.detach(), torch.cat([param.grad.flatten() for param in model.parameters() if param.grad is not None])]


def _distance(actual: list[Tensor], expected: list[Tensor]) -> float:
    return max(float((a - e).abs().max() / e.abs().max()) for a, e in zip(actual, expected, strict=True))


def _noise(model: nn.Module, tokens: Tensor, expected: list[Tensor]) -> float:
    """How far the plain model's own results move if each weight does in its last bit."""
    model = copy.deepcopy(model)
    with torch.no_grad():
        for param in model.parameters():
            param.mul_(1 + torch.randint_like(param, -1, 2) * torch.finfo(param.dtype).eps)
    return _distance(_step(model, tokens, Watcher(model)), expected)


def measure(model: nn.Module, tokens: Tensor, existing: Existing, expected: list[Tensor]) -> Outcome:
    called, exists = {name for _, name in existing.seen}, {work for work in existing.seen if work[0] != "other"}
    report, running = fuse(model), Running(model)
    promised = _listed(report.fused, model, called)
    error = _distance(_step(model, tokens, running), expected)
    runs = running.seen - ({("loss", "")} if running.makes_logits else set())
    # A fused gate alone doesn't make an expert block fused.
    whole = {(kind, name) for kind, name in runs if kind != "experts" or report.fused.get(name) == "experts"}
    head = running.names.get(id(model.get_output_embeddings()), "")
    left = {work: report.skipped.get(head if work[0] == "loss" else work[1]) for work in exists - whole}
    idle = [listed - runs for listed in (promised, _listed(report.fused, model, called))]
    noise = _noise(model, tokens, expected) if error > 1e-5 else 0.0
    return Outcome(exists, exists & whole, *idle, left, error, noise)


def _count(works: Any, kind: str) -> int:
    return sum(each == kind for each, _ in works)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("families", nargs="*", default=list(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES))
    parser.add_argument("--reasons", action="store_true", help="list what each family has left, and why")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(50)
    torch.set_num_threads(1)
    # These models stand for large ones, in which no tensor is too small to gain.
    sizes.AGAINST_ONE_KERNEL = sizes.WITHOUT_GRAD = 0

    outcomes: dict[str, Outcome] = {}
    for family in options.families:
        torch.manual_seed(0)
        tokens = torch.randint(3, VOCABULARY - 3, _BATCH)
        try:
            plain = copy.deepcopy(model := build(family))
            expected = _step(plain, tokens, existing := Existing(plain))
        except Exception as error:
            print(f"{family}: doesn't train tiny: {' '.join(repr(error).split())[:140]}", flush=True)
            continue
        outcomes[family] = each = measure(model, tokens, existing, expected)
        kinds = [kind for kind in KINDS if _count(each.exists, kind)]
        counts = ", ".join(f"{kind} {_count(each.runs, kind)}/{_count(each.exists, kind)}" for kind in kinds)
        untrue = "".join(f", lists an idle {kind}" for kind in KINDS if _count(each.idle_at_first, kind))
        print(f"{family}: {counts}, error {each.error:.0e}{untrue}", flush=True)
        left = Counter((kind, re.sub(r"\d+", "N", name), reason) for (kind, name), reason in each.left.items())
        for (kind, name, reason), count in left.items() if options.reasons else ():
            print(f"    {count} x {kind} {name}: {reason or 'NO REASON GIVEN'}")

    print("\n| | Exist | Run fused | Listed at first, but idle | Listed after a step, but idle | Left with no reason |")
    print("|---|---|---|---|---|---|")
    for kind in KINDS:
        rows = [
            (o.exists, o.runs, o.idle_at_first, o.idle, [w for w in o.left if not o.left[w]]) for o in outcomes.values()
        ]
        totals = [sum(_count(works, kind) for works in column) for column in zip(*rows, strict=True)]
        print(f"| {kind} | {' | '.join(map(str, totals))} |")
    print(
        f"\nIn {sum(o.error <= 1e-5 for o in outcomes.values())} of {len(outcomes)} families the error is within 1e-5."
    )
    for family, each in outcomes.items():
        if not each.error <= 1e-5:
            print(f"{family}: it is {each.error:.0e}, and the last bits of the plain weights make {each.noise:.0e}.")


if __name__ == "__main__":
    main()
