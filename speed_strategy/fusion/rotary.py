"""Finds the functions of its file that an attention module rotates queries and keys with.

In the module's copy of its forward, their names mean the fused op, while the file's globals stay as they are.
"""

import ast
import dis
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from speed_strategy.fusion.patch import Claim, is_plain
from speed_strategy.fusion.probe import ConfirmedFunction, NotFusable, agree, normal, observe
from speed_strategy.fusion.readers import Forward, parse
from speed_strategy.fusion.rewriting import Rewrite
from speed_strategy.fusion.sizes import pays
from speed_strategy.ops import rotation
from speed_strategy.ops.core.autocast import autocast_dtype
from speed_strategy.ops.rotation import INTERLEAVED, INTERLEAVED_ANGLES, INTERLEAVED_INPUT, SHARED_ANGLES

# Wider than any model's heads, so that a probe finds a number of columns that is written into the function.
_PROBE_PAIRS = 260
_PAIRINGS = (0, INTERLEAVED, INTERLEAVED_INPUT)

# An argument's position or keyword.
_Place = int | str


class _Call(NamedTuple):
    """How a forward calls a function."""

    tensors: tuple[_Place, ...] = (0, 1, 2, 3)
    constants: tuple[tuple[_Place, Any], ...] = ()


@dataclass(frozen=True)
class Form:
    """What such a call computes, in the terms of `ops.rotation`."""

    call: _Call
    # The query and any key. Then cos and sin, or one complex table.
    heads: tuple[_Place, ...]
    tables: tuple[_Place, ...]
    # Whether the heads are [batch, sequence, heads, width].
    sequence_first: bool
    layout: int = 0
    # Whether it ignores the second half of the tables.
    halves_tables: bool = False
    backwards: bool = False
    # The layout's bit for the columns that narrow tables leave, if the function takes such tables.
    passes: int = 0
    # Whether the results of 16-bit heads keep their dtype beside fp32 tables, and beside 16-bit ones.
    keeps_dtype: bool = False
    keeps_common_dtype: bool = False
    # Whether its results are always contiguous.
    contiguous: bool = False

    def operands(self, heads: Sequence[Tensor], tables: Sequence[Tensor]) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Query, key, cos and sin as the op takes them."""
        cos, sin = tables if len(tables) == 2 else (tables[0].real, tables[0].imag)
        if self.halves_tables:
            cos, sin = cos[..., : cos.shape[-1] // 2], sin[..., : sin.shape[-1] // 2]
        query, *key = [each.transpose(1, 2) for each in heads] if self.sequence_first else heads
        return query, key[0] if key else query.detach()[:, :0], cos, -sin if self.backwards else sin

    def results(self, query: Tensor, key: Tensor) -> Any:
        if self.sequence_first:
            query, key = query.transpose(1, 2), key.transpose(1, 2)
        return (query, key) if len(self.heads) == 2 else query


class Rotator:
    """Stands for the function called `name`, in one module."""

    def __init__(
        self, live: dict[str, Any], name: str, confirmed: ConfirmedFunction, forms: list[Form], claim: Claim
    ) -> None:
        self.confirmed, self.claim, self._live, self._name, self._forms = confirmed, claim, live, name, forms

    def is_usual(self) -> bool:
        """Whether `function(query, key, cos, sin)` is the op's default, and keeps the heads' order in memory."""
        usual = Form(_Call(), (0, 1), (2, 3), sequence_first=False)
        return any(replace(form, keeps_dtype=False, keeps_common_dtype=False) == usual for form in self._forms)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        given: dict[Any, Any] = dict(enumerate(args), **kwargs)
        for form in self._forms if self.confirmed.holds() else ():
            places, constants = form.call
            if len(given) != len(places) + len(constants) or (constants and not _has(given, constants)):
                continue
            heads: list[Any] = [*map(given.get, form.heads)]
            if all(map(is_plain, heads)) and not pays(heads[0]):
                return self._live[self._name](*args, **kwargs)
            if (results := _rotate(form, heads, [*map(given.get, form.tables)])) is not None:
                self.claim.ran = True
                return results
        self.claim.reason = f"{self._name} has been replaced, or gets arguments that the rotary op doesn't take"
        return self._live[self._name](*args, **kwargs)


def _has(given: dict[Any, Any], constants: Sequence[tuple[_Place, Any]]) -> bool:
    return all(place in given and type(given[place]) is type(v) and given[place] == v for place, v in constants)


def _rotate(form: Form, heads: list[Any], tables: list[Any]) -> Any:
    first = tables[0]
    usable = (
        all(map(is_plain, tables)) if len(tables) == 2 else type(first) is Tensor and first.dtype == torch.complex64
    )
    if not usable or not all(map(is_plain, heads)) or (heads[0].ndim, heads[-1].ndim, first.ndim) != (4, 4, 3):
        return None
    if first.shape != tables[-1].shape or (form.halves_tables and first.shape[2] % 2):
        return None
    query, key, cos, sin = form.operands(heads, tables)
    (batch, _, length, width), angles = query.shape, cos.shape
    passed = width - (2 * angles[2] if form.layout & SHARED_ANGLES else angles[2])
    device, dtype = query.device, query.dtype
    suits = (
        device == key.device == cos.device == sin.device
        and key.shape == (batch, key.shape[1], length, width)
        and angles[:2] in ((batch, length), (1, length))
        and width % 2 == passed % 2 == 0
        and (passed == 0 or (form.passes and 0 < passed < width))
        and dtype == key.dtype
        and cos.dtype == sin.dtype
        and (
            form.keeps_dtype
            or (dtype == cos.dtype and (form.keeps_common_dtype or dtype == torch.float32))
            # The function may return fp32, which autocast then rounds for attention.
            or (cos.dtype in (dtype, torch.float32) and dtype == autocast_dtype(device))
        )
    )
    if not suits:
        return None
    orders = ((0, 2, 1) if form.sequence_first else (0, 1, 2)) * 2 if form.contiguous else None
    layout = form.layout | (form.passes if passed else 0)
    return form.results(*rotation.unchecked_rotary(query, key, cos, sin, layout, orders))


class _Globals(dict):
    """A few names of its own, over a file's live globals."""

    def __init__(self, live: dict[str, Any], **own: Any) -> None:
        super().__init__({name: value for name, value in live.items() if name.startswith("__")}, **own)
        self._live = live

    def __missing__(self, name: str) -> Any:
        return self._live[name]


class RotaryMatcher:
    """It probes each function once for all of a model's layers."""

    def __init__(self) -> None:
        self._forms: dict[tuple[int, _Call], Form | None] = {}

    def fuse(self, rewrite: Rewrite) -> dict[str, Rotator]:
        """The functions that rotate, by their names in this forward."""
        live, found, refusal = rewrite.forward.__globals__, {}, None
        for name in filter(re.compile("rotary|(^|_)rope").search, rewrite.forward.__code__.co_names):
            if callable(function := live.get(name)) and not isinstance(function, type):
                try:
                    if calls := _calls(rewrite, name):
                        found[name] = ConfirmedFunction(live, name), self._forms_of(function, name, calls)
                except NotFusable as error:
                    refusal = refusal or str(error)
            elif "apply" in name and callable(getattr(type(rewrite.module), name, None)):
                raise NotFusable(f"it rotates in a method, {name}, and only functions are matched")
        if not found:
            if refusal:
                raise NotFusable(refusal)
            return {}
        if any(step.opname in ("STORE_GLOBAL", "DELETE_GLOBAL") for step in dis.get_instructions(rewrite.forward)):
            raise NotFusable("its forward assigns to a global")
        claim = rewrite.claim("rotary")
        rotators = {name: Rotator(live, name, *each, claim) for name, each in found.items()}
        rewrite.namespace = _Globals(live, **rotators)
        return rotators

    def _forms_of(self, function: Callable[..., Any], name: str, calls: list[_Call]) -> list[Form]:
        for call in calls:
            if (id(function), call) not in self._forms:
                self._forms[id(function), call] = _find_form(function, call)
        if forms := [form for call in calls if (form := self._forms[id(function), call])]:
            return forms
        raise NotFusable(f"on a probe, {name} is none of the rotary embeddings that the op computes")


def _calls(rewrite: Rewrite, name: str) -> list[_Call]:
    """The ways in which the forward calls this function, in the branches that this module can take."""
    forward = parse(rewrite.forward)
    tree = () if forward is None else ast.walk(forward.function)
    nodes = [node for node in tree if isinstance(node, ast.Call) and getattr(node.func, "id", None) == name]
    if forward is None or not nodes:
        return [_Call()]
    calls = []
    for node in nodes:
        if _is_ruled_out(node, forward, rewrite.module):
            continue
        arguments: dict[Any, ast.expr] = dict(enumerate(node.args)) | {each.arg: each.value for each in node.keywords}
        if None in arguments or any(isinstance(each, ast.Starred) for each in node.args):
            calls.append(_Call())
            continue
        constants = {place: each.value for place, each in arguments.items() if isinstance(each, ast.Constant)}
        calls.append(_Call(tuple(place for place in arguments if place not in constants), tuple(constants.items())))
    return list(dict.fromkeys(calls))


def _is_ruled_out(node: ast.AST, forward: Forward, module: nn.Module) -> bool:
    """Whether it is in a branch that the module's own settings close, as in a layer without positions."""
    this = forward.parameters[0]
    while (parent := forward.parents.get(node)) is not None:
        if isinstance(parent, ast.If) and node is not parent.test:
            parts = list(ast.walk(parent.test))
            if not any(isinstance(each, ast.Call) or getattr(each, "id", this) != this for each in parts):
                with suppress(Exception):  # Then only a call can tell.
                    value = eval(compile(ast.Expression(parent.test), "<condition>", "eval"), {this: module})
                    is_a_setting = not isinstance(value, Tensor) and "training" not in ast.unparse(parent.test)
                    if is_a_setting and bool(value) != (node in parent.body):
                        return True
        node = parent
    return False


def _find_form(function: Callable[..., Any], call: _Call) -> Form | None:
    for outline, columns in product(_outlines(call), (2 * _PROBE_PAIRS, _PROBE_PAIRS)):
        probe = _probe(outline, 2 * _PROBE_PAIRS, columns)
        with suppress(NotFusable):
            seen = observe(partial(_call, function, outline), probe)
            for form in _formulas(outline, columns == _PROBE_PAIRS):
                if agree(seen, observe(partial(_formula, form, 0), probe)):
                    return _with_details(function, form, columns)
    return None


def _outlines(call: _Call) -> Iterator[Form]:
    for count, step, sequence_first in product((2, 1), (1, -1), (False, True)):
        heads, tables = call.tensors[:-count], call.tensors[-count:]
        if len(heads) in (1, 2) and (count, step) != (1, -1):
            yield Form(call, heads, tables[::step], sequence_first)


def _formulas(outline: Form, narrow_tables: bool) -> Iterator[Form]:
    for pairing, backwards in product(_PAIRINGS, (False, True)):
        if not narrow_tables:
            angles = INTERLEAVED_ANGLES if pairing else 0
            yield replace(outline, layout=pairing | angles, backwards=backwards)
        yield replace(outline, layout=pairing | SHARED_ANGLES, backwards=backwards, halves_tables=not narrow_tables)


def _with_details(function: Callable[..., Any], form: Form, columns: int) -> Form:
    probe, count = _probe(form, 2 * _PROBE_PAIRS + 6, columns), len(form.heads)
    with suppress(NotFusable):
        seen = observe(partial(_call, function, form), probe)
        for passes in (rotation.PASSES_AFTER, rotation.PASSES_BEFORE):
            if agree(seen, observe(partial(_formula, form, passes), probe)):
                form = replace(form, passes=passes)
    probe = _probe(form, 2 * _PROBE_PAIRS, columns)
    narrow = [each.bfloat16() for each in probe]
    turned = [each.transpose(1, 2).contiguous().transpose(1, 2) for each in probe[:count]]

    def results(heads: list[Tensor], tables: list[Tensor]) -> Sequence[Tensor]:
        with suppress(Exception):  # It may refuse these dtypes or strides.
            outputs = _call(function, form, *heads[:count], *tables[count:])
            return outputs if type(outputs) is tuple else (outputs,)
        return ()

    return replace(
        form,
        keeps_dtype={each.dtype for each in results(narrow, probe)} == {torch.bfloat16},
        keeps_common_dtype={each.dtype for each in results(narrow, narrow)} == {torch.bfloat16},
        # Later code may view the results, and so depend on their order in memory.
        contiguous=all(each.is_contiguous() for each in results(turned, probe)),
    )


def _probe(form: Form, width: int, columns: int) -> list[Tensor]:
    """The heads, cos and sin."""
    heads = [(2, 3, count, width) if form.sequence_first else (2, count, 3, width) for count in (4, 2)]
    shapes: list[tuple[int, ...]] = [*heads[: len(form.heads)], (2, 3, columns), (2, 3, columns)]
    return [normal(*shape, seed=seed) for seed, shape in enumerate(shapes)]


def _tables(form: Form, cos: Tensor, sin: Tensor) -> tuple[Tensor, ...]:
    return (cos, sin) if len(form.tables) == 2 else (torch.complex(cos, sin),)


def _call(function: Callable[..., Any], form: Form, *probe: Tensor) -> Any:
    tensors = zip((*form.heads, *form.tables), (*probe[:-2], *_tables(form, *probe[-2:])), strict=True)
    given: dict[Any, Any] = dict([*tensors, *form.call.constants])
    args = [given.pop(position) for position in range(len(given)) if position in given]
    return function(*args, **given)


def _formula(form: Form, passes: int, *probe: Tensor) -> Any:
    operands = form.operands(probe[:-2], _tables(form, *probe[-2:]))
    return form.results(*rotation.reference(*operands, form.layout | passes))
