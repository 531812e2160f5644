"""The built-in metrics. All but those of duplicates are also ordinary metric functions of a batch."""

import operator
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

from speed_strategy.data.duplicates.digests import count_earlier, digest_rows, digest_samples
from speed_strategy.data.duplicates.minhash import MinHash, Sketch
from speed_strategy.data.duplicates.search import Index, cluster, overlap
from speed_strategy.data.fingerprint import hash_arrays, to_numpy

# Counts are a table with a slot for each id. The largest vocabularies have about a hundredth of this.
_MOST_TOKEN_IDS = 1 << 25


@dataclass(frozen=True)
class Tokens:
    """A batch with no padding: its samples' ids end to end, and how many each has."""

    flat: np.ndarray
    lengths: np.ndarray

    def __len__(self) -> int:
        return len(self.lengths)

    def __iter__(self) -> Iterator[np.ndarray]:
        return iter(np.split(self.flat, np.cumsum(self.lengths[:-1], dtype=np.int64)))

    @classmethod
    def of_samples(cls, samples: Sequence[Any]) -> "Tokens":
        rows = []
        for sample in samples:
            ids, mask = _ids_and_mask(sample)
            row = _as_ids(ids, dimensions=1)
            rows.append(row if mask is None else row[_marked(mask, row)])
        return cls(np.concatenate(rows, dtype=np.int64), np.array([len(row) for row in rows]))

    @classmethod
    def of_batch(cls, batch: Any, pad_id: int | None) -> "Tokens":
        ids, mask = _ids_and_mask(batch)
        if isinstance(ids, Tokens):
            if pad_id is None:
                return ids
            real = ids.flat != pad_id
            return cls(ids.flat[real], ids.sums(real))
        ids = _as_ids(ids, dimensions=2)
        if mask is None and pad_id is None:
            return cls(ids.reshape(-1), np.full(len(ids), ids.shape[1]))
        real = np.ones(ids.shape, bool) if pad_id is None else ids != pad_id
        if mask is not None:
            real &= _marked(mask, ids)
        return cls(ids[real], np.count_nonzero(real, axis=1))

    def sums(self, per_token: np.ndarray) -> np.ndarray:
        sums = np.zeros(len(self), np.int64)
        # reduceat would give an empty sample its neighbour's first token.
        filled = self.lengths > 0
        starts = np.cumsum(self.lengths, dtype=np.int64) - self.lengths
        sums[filled] = np.add.reduceat(per_token, starts[filled], dtype=np.int64)
        return sums

    def require_below(self, limit: int, remedy: str) -> None:
        low, high = int(self.flat.min(initial=0)), int(self.flat.max(initial=0))
        if low < 0 or high >= limit:
            raise ValueError(f"Token id {low if low < 0 else high} is not from 0 to {limit - 1}. {remedy}")


class TokenMetric:
    """Takes a tensor of ids, a tuple that starts with one, or a dict with `input_ids`.

    Tokens equal to `pad_id`, or with a 0 in the dict's `attention_mask`, are left out.
    """

    def __init__(self, *, pad_id: int | None = None) -> None:
        self.pad_id = None if pad_id is None else operator.index(pad_id)

    def __call__(self, batch: Any) -> np.ndarray:
        return self.measure(Tokens.of_batch(batch, self.pad_id))

    def measure(self, tokens: Tokens) -> np.ndarray:
        raise NotImplementedError

    def settings(self) -> str:
        """All that the result depends on, other than the data."""
        return f"{type(self).__name__} pad_id={self.pad_id}"

    def runs_user_code(self) -> bool:
        """Such code may have changed while the settings stayed the same."""
        return type(self).__module__ != __name__


class SequenceLength(TokenMetric):
    """The number of tokens in a sample."""

    def measure(self, tokens: Tokens) -> np.ndarray:
        return tokens.lengths


class TokenCounts(TokenMetric):
    """How often each id occurs, up to the largest that does. It is accumulated over the dataset."""

    def measure(self, tokens: Tokens) -> np.ndarray:
        tokens.require_below(_MOST_TOKEN_IDS, "If it is padding, give it as pad_id.")
        return np.bincount(tokens.flat.astype(np.intp, copy=False))


class VocabularyRarity(TokenMetric):
    """The sum over a sample's tokens of round(-100 ln(the token's frequency)). Whole numbers, so DeepSpeed reads it.

    Args:
        counts: How often each id occurs; 0 is taken as 1. By default the analyzer counts in a pass of its own.
    """

    def __init__(self, counts: Any = None, *, pad_id: int | None = None) -> None:
        super().__init__(pad_id=pad_id)
        self.costs: np.ndarray | None = None
        if counts is not None:
            counts = to_numpy(counts).astype(np.float64)
            if counts.ndim != 1 or not np.all((counts >= 0) & (counts % 1 == 0)):
                raise ValueError("counts must hold a whole number from 0 for each token id, as TokenCounts gives.")
            self.costs = np.rint(-100 * np.log(np.maximum(counts, 1) / max(counts.sum(), 1))).astype(np.int16)

    def measure(self, tokens: Tokens) -> np.ndarray:
        if self.costs is None:
            raise ValueError("VocabularyRarity needs counts when it is not run by DataAnalyzer.")
        tokens.require_below(max(len(self.costs), 1), "Give VocabularyRarity a count for every id.")
        return tokens.sums(self.costs.take(tokens.flat.astype(np.intp, copy=False)))

    def settings(self) -> str:
        return f"{super().settings()} costs={None if self.costs is None else hash_arrays(self.costs)}"


class ModelLoss(TokenMetric):
    """A causal language model's mean loss on a sample's next tokens, in nats. With under two tokens it is 0.

    Args:
        model: Maps ids to logits, or to something with `logits`. It runs where it is, in evaluation mode.
        context_length: A longer sample is scored in pieces. By default the model's `max_position_embeddings`.
        max_tokens: The most tokens in one forward pass, padding included, and so also in one piece.
    """

    def __init__(
        self, model: nn.Module, *, pad_id: int | None = None, context_length: int | None = None, max_tokens: int = 4096
    ) -> None:
        super().__init__(pad_id=pad_id)
        config: Any = getattr(model, "config", None)
        if context_length is None:
            known = getattr(config, "max_position_embeddings", None)
            context_length = known if isinstance(known, int) and known > 0 else max_tokens
        if min(context_length, max_tokens) < 1:
            raise ValueError(
                f"context_length and max_tokens must be at least 1, not {context_length} and {max_tokens}."
            )
        self.model, self.max_tokens, self.context_length = model, max_tokens, min(context_length, max_tokens)
        self._config = config

    def measure(self, tokens: Tokens) -> np.ndarray:
        if isinstance(vocab_size := getattr(self._config, "vocab_size", None), int):
            tokens.require_below(vocab_size, "Use the model's own tokenizer.")
        totals = np.zeros(len(tokens))
        modes = [(module, module.training) for module in self.model.modules()]
        self.model.eval()
        try:
            for samples, pieces in self._groups(tokens):
                np.add.at(totals, samples, self._summed_losses(pieces))
        finally:
            for module, training in modes:
                module.training = training
        return totals / np.maximum(tokens.lengths - 1, 1)

    def settings(self) -> str:
        weights = hash_arrays(*(value for value in self.model.state_dict().values() if torch.is_tensor(value)))
        return f"{super().settings()} context={self.context_length} weights={weights} {self.model} {self._config}"

    def runs_user_code(self) -> bool:
        packages = {type(module).__module__.partition(".")[0] for module in self.model.modules()}
        return super().runs_user_code() or not packages <= {"torch", "transformers"}

    def _groups(self, tokens: Tokens) -> Iterator[tuple[list[int], list[torch.Tensor]]]:
        """Pieces of like length, with the samples that they are from. A piece ends with the next one's first token."""
        rows = torch.from_numpy(tokens.flat.astype(np.int64)).split(tokens.lengths.tolist())
        pieces = [
            (sample, row[start : start + self.context_length + 1])
            for sample, row in enumerate(rows)
            for start in range(0, len(row) - 1, self.context_length)
        ]
        pieces.sort(key=lambda piece: -len(piece[1]))
        start = 0
        while start < len(pieces):
            group = pieces[start : start + self.max_tokens // (len(pieces[start][1]) - 1)]
            yield [sample for sample, _ in group], [ids for _, ids in group]
            start += len(group)

    @torch.no_grad()
    def _summed_losses(self, pieces: list[torch.Tensor]) -> np.ndarray:
        device = next((parameter.device for parameter in self.model.parameters()), None)
        # Padding comes last, where a causal model's other positions can't see it, so it needs no mask.
        ids = nn.utils.rnn.pad_sequence(pieces, batch_first=True, padding_value=-100).to(device)
        output = self.model(ids[:, :-1].clamp(min=0))
        losses = F.cross_entropy(_logits(output).flatten(0, 1).float(), ids[:, 1:].flatten(), reduction="none")
        return losses.view(len(pieces), -1).cpu().double().sum(1).numpy()


class Comparison(TokenMetric):
    """A metric that depends on the other samples. The analyzer's map hashes each sample, and its reduce compares."""

    def __call__(self, batch: Any) -> np.ndarray:
        raise ValueError(
            f"{type(self).__name__} compares samples across the dataset, so it can't be called on a batch. Give it to "
            "DataAnalyzer itself in metric_functions, with no custom_map_* or custom_reduce."
        )

    def digests(self, batch: Any) -> np.ndarray:
        tokens = Tokens.of_batch(batch, self.pad_id)
        return digest_rows(tokens.flat, tokens.lengths)

    def compare(self, digests: np.ndarray, sketches: Iterable[Sketch], scratch: Path, references: int) -> np.ndarray:
        """The dataset's values. Its samples come after `references` others, which are only compared with."""
        raise NotImplementedError


class ExactDuplicate(Comparison):
    """The number of earlier samples that equal this one. They may be of any kind, and no `collate_fn` is applied.

    Args:
        fields: The keys or positions of the entries to compare. By default all but a dict's `index`.
    """

    def __init__(self, *, fields: Sequence[str | int] | None = None, pad_id: int | None = None) -> None:
        super().__init__(pad_id=pad_id)
        if fields is not None and (not isinstance(fields, list | tuple) or not fields):
            raise ValueError(f"fields must be a list of keys or positions, such as ['text'], but is {fields!r}.")
        self.fields = None if fields is None else list(fields)

    def digests(self, batch: Any) -> np.ndarray:
        if isinstance(batch, Tokens) and self.fields is None:
            return super().digests(batch)
        return digest_samples(self._compared(sample) for sample in batch)

    def compare(self, digests: np.ndarray, sketches: Iterable[Sketch], scratch: Path, references: int) -> np.ndarray:
        return count_earlier(digests)

    def settings(self) -> str:
        return f"{super().settings()} fields={self.fields}"

    def _compared(self, sample: Any) -> Any:
        if isinstance(sample, Mapping):
            sample = {key: value for key, value in sample.items() if key != "index" or key in (self.fields or ())}
        sample = _without_padding(sample, self.pad_id)
        try:
            return sample if self.fields is None else [sample[field] for field in self.fields]
        except (LookupError, TypeError) as error:
            has = f"the keys {list(sample)}" if isinstance(sample, Mapping) else "no such entries"
            raise ValueError(f"ExactDuplicate has fields={self.fields}, but a sample has {has}.") from error


class Similarity(Comparison):
    """Compares the sets of samples' n-grams. A sample that is no longer than one n-gram is like its copies only.

    Args:
        threshold: The least Jaccard similarity of near duplicates: the n-grams that both have, over those of either.
        ngram: The tokens in an n-gram.
    """

    def __init__(self, *, threshold: float = 0.7, ngram: int = 5, pad_id: int | None = None) -> None:
        super().__init__(pad_id=pad_id)
        if not isinstance(threshold, int | float | np.number) or not 0.1 <= threshold <= 1:
            raise ValueError(f"threshold is a Jaccard similarity and must be from 0.1 to 1, but is {threshold!r}.")
        if not isinstance(ngram, int | np.integer) or ngram < 1:
            raise ValueError(f"ngram is a number of tokens and must be a whole number from 1, but is {ngram!r}.")
        self.threshold: float = float(threshold)
        self.minhash: MinHash = MinHash.for_threshold(self.threshold, int(ngram))

    def settings(self) -> str:
        return f"{super().settings()} threshold={self.threshold} {self.minhash}"


class NearDuplicate(Similarity):
    """The number of earlier samples in this one's cluster. All of a cluster's samples are like its first."""

    def compare(self, digests: np.ndarray, sketches: Iterable[Sketch], scratch: Path, references: int) -> np.ndarray:
        leaders = cluster(Index(digests, sketches, scratch, self.minhash.bands, len(digests)), self.threshold)
        return count_earlier(leaders)


class ValidationOverlap(Similarity):
    """1 for an exact or near duplicate of a sample of `validation`, which defaults to the analyzer's, and else 0."""

    def __init__(
        self, validation: Any = None, *, threshold: float = 0.7, ngram: int = 5, pad_id: int | None = None
    ) -> None:
        super().__init__(threshold=threshold, ngram=ngram, pad_id=pad_id)
        self.validation = validation

    def compare(self, digests: np.ndarray, sketches: Iterable[Sketch], scratch: Path, references: int) -> np.ndarray:
        return overlap(Index(digests, sketches, scratch, self.minhash.bands, references), self.threshold, references)


BUILT_IN: dict[str, type[TokenMetric]] = {
    "seqlen": SequenceLength,
    "vocab_rarity": VocabularyRarity,
    "token_counts": TokenCounts,
    "exact_duplicate": ExactDuplicate,
    "near_duplicate": NearDuplicate,
    "validation_overlap": ValidationOverlap,
}


def _logits(output: Any) -> torch.Tensor:
    if hasattr(output, "logits"):
        logits = output.logits
    elif isinstance(output, Mapping):
        logits = output.get("logits")
    else:
        logits = output[0] if isinstance(output, tuple | list) else output
    if not torch.is_tensor(logits) or logits.ndim != 3:
        found = f"shape {list(logits.shape)}" if torch.is_tensor(logits) else f"a {type(output).__name__} without them"
        raise ValueError(
            f"ModelLoss needs logits of shape [samples, tokens, vocabulary], but the model returned {found}. "
            "For another kind of model, give a metric function of your own."
        )
    return logits


def _ids_and_mask(value: Any) -> tuple[Any, Any]:
    if isinstance(value, Mapping):
        if "input_ids" not in value:
            raise ValueError(
                f"A built-in metric reads 'input_ids', but the keys are {list(value)}. Rename it in a collate_fn."
            )
        return value["input_ids"], value.get("attention_mask")
    starts_with_ids = isinstance(value, list | tuple) and len(value) and np.ndim(value[0])
    return (value[0] if starts_with_ids else value), None


def _without_padding(sample: Any, pad_id: int | None) -> Any:
    """Other entries stay whole. Labels may be another sequence, which is only padded to the same length."""
    if isinstance(sample, Mapping):
        if np.ndim(sample.get("input_ids", 0)) != 1:
            return sample
        tokens = Tokens.of_batch({"input_ids": Tokens.of_samples([sample])}, pad_id)
        return {**sample, "input_ids": tokens.flat, "attention_mask": None}
    if pad_id is None or (row := to_numpy(sample)).ndim != 1 or row.dtype.kind not in "iu":
        return sample
    return row[row != pad_id]


def _marked(mask: Any, ids: np.ndarray) -> np.ndarray:
    mask = to_numpy(mask)
    if mask.shape != ids.shape:
        raise ValueError(
            f"A built-in metric needs an attention_mask of the shape of input_ids, {list(ids.shape)}, but got "
            f"{list(mask.shape)}. Leave the mask out in a collate_fn, and give pad_id."
        )
    return mask != 0


def _as_ids(value: Any, dimensions: int) -> np.ndarray:
    ids = to_numpy(value)
    if ids.ndim != dimensions or (ids.size and ids.dtype.kind not in "iu"):
        shape = "[samples, tokens]" if dimensions == 2 else "[tokens] for each sample"
        raise ValueError(
            f"A built-in metric reads integer token ids of shape {shape}, but got {ids.dtype}{list(ids.shape)}. "
            "Tokenize the dataset, or give a metric function of your own."
        )
    return ids if ids.size else ids.astype(np.int64)
