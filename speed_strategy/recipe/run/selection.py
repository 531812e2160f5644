"""A recipe's `select` section: which documents, dialogues or pairs are trained on, before they are mixed and packed."""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from torch.utils.data import ConcatDataset, Dataset
from transformers import PreTrainedModel

from speed_strategy.data.analysis import open_metric
from speed_strategy.data.duplicates.digests import count_earlier
from speed_strategy.data.order import Samples
from speed_strategy.data.select import SelectOptions
from speed_strategy.recipe.config.schema import Recipe
from speed_strategy.recipe.config.techniques import in_section, selection_metrics
from speed_strategy.recipe.data.chat.preferences import shared_length
from speed_strategy.recipe.data.packing import Rows, concatenate, documents_of, from_documents
from speed_strategy.recipe.data.sequences import Split
from speed_strategy.recipe.errors import RecipeError
from speed_strategy.recipe.run.analysis import CLUSTER, run_analyzer

_OF_SIMILARITY = ("near_duplicate", "validation_overlap")
_PROMPTS_COMPARED = 256


@dataclass(frozen=True)
class _Documents(Dataset[dict[str, np.ndarray]]):
    """What the analyzer reads. Unless `opening` is None, chats lack what they share with it."""

    rows: Rows
    opening: list[int] | None = None
    only_answers: bool = False

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> dict[str, np.ndarray]:
        corpus, stretches = self.rows.corpus, list(self.rows.take([index]).stretches())
        if self.opening:
            skipped = [shared_length(_prompt(self.rows, each), self.opening) for each in stretches]
            stretches = [slice(each.start + skip, each.stop) for each, skip in zip(stretches, skipped, strict=True)]
        ids = np.concatenate([corpus.ids[stretch] for stretch in stretches], dtype=np.int32)
        if corpus.targets is None:
            return {"input_ids": ids}
        learnt = np.concatenate([corpus.targets[stretch] for stretch in stretches])
        return {"input_ids": ids[learnt]} if self.only_answers else {"input_ids": ids, "learnt": learnt}


def select(recipe: Recipe, split: Split, model: PreTrainedModel | None) -> Split:
    """Every rank calls this, and one analyses. Validation is the same with any selection."""
    if not recipe.select:
        return split
    parts = [documents_of(rows) for rows in split.train]
    documents = concatenate(parts)
    kind = "pairs" if documents.pairs else "documents" if documents.corpus.targets is None else "examples"
    values = _measure(recipe, documents, concatenate([documents_of(rows) for rows in split.validation]), model)
    with in_section("select"):
        options = SelectOptions(values, **recipe.select, seed=recipe.seed)
        drawn = options.draw(options.frequencies(Samples(documents)), 0)
    counts, train = np.bincount(drawn, minlength=len(documents)), []
    note = f"Select leaves out {(counts == 0).sum():,} of {len(documents):,} {kind}"
    if reasons := ", ".join(_reasons(recipe, values, documents)):
        note += f" ({reasons})"
    if repeated := (counts > 1).sum():
        note += f", and repeats {repeated:,}, which makes {counts.sum():,} in all"
    ends = np.cumsum([len(part) for part in parts])
    for source, part, own in zip(split.sources, parts, np.split(counts, ends[:-1]), strict=True):
        train.append(from_documents(part.take(_spread(own)), recipe.data.sequence_length))
        if not len(train[-1]):
            raise RecipeError(f"{note}. What is left of {source.name} fills no sequence. Widen the select section.")
    return replace(split, train=train, notes=[*split.notes, note])


def _measure(recipe: Recipe, documents: Rows, held_out: Rows, model: PreTrainedModel | None) -> dict[str, np.ndarray]:
    def analysed(names: list[str], dataset: Any, view: Any = None) -> dict[str, np.ndarray]:
        # A folder for all that the values depend on, so that no other run replaces them while this one reads.
        key = [(rows.corpus.name, rows.digest()) for rows in (documents, held_out)], view
        digest = hashlib.sha256(repr([key, "loss" in names and recipe.model]).encode()).hexdigest()[:16]
        folder = Path(recipe.output_dir, "analysis", digest)
        run_analyzer(dataset, names, model, folder, _Documents(held_out))
        return {name: open_metric(folder, name).values for name in names}

    def clusters(**view: Any) -> np.ndarray:
        both = ConcatDataset[Any]([_Documents(rows, **view) for rows in (held_out, documents)])
        return analysed([CLUSTER], both, view)[CLUSTER].astype(np.int64)

    metrics = selection_metrics(recipe.select)
    others = [name for name in metrics if name not in _OF_SIMILARITY or documents.corpus.targets is None]
    values = analysed(others, _Documents(documents)) if others else {}
    if others != metrics:
        # Chats that share a long prompt aren't alike for that, so the same two must have like answers too.
        whole, answers = clusters(opening=_common_opening(documents)), clusters(only_answers=True)
        held, own = np.split(whole * len(whole) + answers, [len(held_out)])
        values |= {"near_duplicate": count_earlier(own), "validation_overlap": np.isin(own, held).astype(np.uint8)}
    return values


def _prompt(rows: Rows, stretch: slice) -> list[int]:
    assert rows.corpus.targets is not None
    return rows.corpus.ids[stretch][: rows.corpus.targets[stretch].argmax()].tolist()


def _common_opening(documents: Rows) -> list[int]:
    """The tokens that over half of the prompts start with, such as a system prompt or a task's instructions."""
    some = documents.take(np.arange(0, len(documents), -(-len(documents) // _PROMPTS_COMPARED)))
    prompts = sorted(_prompt(some, stretch) for stretch in some.stretches())
    pairs = zip(prompts, prompts[len(prompts) // 2 :], strict=False)
    return max((first[: shared_length(first, last)] for first, last in pairs), key=len)


def _reasons(recipe: Recipe, values: dict[str, np.ndarray], documents: Rows) -> Iterator[str]:
    """One may be outside several limits."""
    for option in ("by_value", "by_percentile"):
        for name, limits in (recipe.select.get(option) or {}).items():
            alone: dict[str, Any] = {option: {name: limits}}
            kept = SelectOptions(values, **alone, seed=recipe.seed).frequencies(Samples(documents))
            yield f"{(~kept).sum():,} for {name}"


def _spread(counts: np.ndarray) -> np.ndarray:
    """Each place `counts` times, in order, with its repeats as far apart as they can be."""
    places = np.repeat(np.arange(len(counts)), counts)
    laps = np.arange(len(places)) - np.repeat(counts.cumsum() - counts, counts)
    return places[((laps + places / len(counts)) / counts[places]).argsort(kind="stable")]
