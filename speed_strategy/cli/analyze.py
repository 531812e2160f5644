"""`speed analyze`: from a file to stored metrics, and what they say about it."""

import argparse
import filecmp
import importlib.util
import os
import re
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tqdm import tqdm

from speed_strategy.cli.common import reporting
from speed_strategy.cli.distributions import Bins, bars, commonest, doubling_bins, even_bins, percentiles
from speed_strategy.data.analysis import open_metric, open_total
from speed_strategy.data.analyzer import DataAnalyzer
from speed_strategy.data.analyzer.batches import Batches
from speed_strategy.data.analyzer.workers import DeadWorkerError
from speed_strategy.data.metrics import BUILT_IN, ModelLoss, SequenceLength, Similarity, TokenMetric
from speed_strategy.data.rows import IndexedDataset, narrowest, write_rows
from speed_strategy.recipe.config.builtin import PYTHON_DOCS
from speed_strategy.recipe.data.documents import holds_records, read_documents
from speed_strategy.recipe.data.sources import find_files
from speed_strategy.recipe.errors import RecipeError, at_least, require_package
from speed_strategy.recipe.text import say

Samples = IndexedDataset | list[np.ndarray]

_TOKENS = "analyzed_tokens"
_LOSS = "loss"
# The recipes' readers name recipe keys in their errors. These flags take their place.
_FLAGS = {
    "data.path": "DATA",
    "data.validation_path": "--validation",
    "data.text_field": "--text-field",
    "data.tokenizer": "--tokenizer",
    "model.pretrained": "--model",
}
_DEFAULT = ("seqlen", "exact_duplicate", "near_duplicate")
_OVERLAP = "validation_overlap"
_SHARES = {
    "exact_duplicate": "Exact duplicates",
    "near_duplicate": "Exact and near duplicates",
    _OVERLAP: "Shared with the validation data",
}
_PLOT = "histograms.svg"


@reporting()
def main(arguments: argparse.Namespace) -> None:
    names = list(dict.fromkeys([*(arguments.metric or _DEFAULT), *([_OVERLAP] if arguments.validation else [])]))
    _check(arguments, names)
    out = arguments.out
    with _as_recipe_error():
        samples, validation = _read(arguments)
        functions = [_function(name, arguments) for name in names]
        dataset = samples if isinstance(samples, IndexedDataset) else _stored(samples, out)
        computed = DataAnalyzer(
            dataset,
            metric_names=names,
            metric_functions=functions,
            save_path=out,
            num_threads=arguments.workers,
            validation=validation,
            reuse=False if arguments.overwrite else None,
        ).run_map_reduce()
        histograms = {}
        for name in names:
            origin = "written to" if name in computed else "reused from"
            say(f"\n{name}: {len(dataset):,} samples, {origin} {out / name}")
            summary, histograms[name] = _summarize(name, dataset, arguments)
            say(f"{summary}\n{bars(*histograms[name])}")
        _plot(histograms, arguments)


def _check(arguments: argparse.Namespace, names: list[str]) -> None:
    if _LOSS in names and arguments.model is None:
        raise RecipeError("--metric loss needs a language model. Give its name or folder as --model.")
    if _OVERLAP in names and not arguments.validation:
        raise RecipeError(f"--metric {_OVERLAP} needs samples to compare with. Give their file as --validation.")
    if _similarity(arguments) and not {"near_duplicate", _OVERLAP} & set(names):
        raise RecipeError("--threshold and --ngram need --metric near_duplicate or --validation. Add one of those.")
    at_least("--workers", arguments.workers, 1)
    if arguments.out.exists() and not arguments.out.is_dir():
        raise RecipeError(f"--out must be a folder, but {arguments.out} is a file.")


def _similarity(arguments: argparse.Namespace) -> dict[str, Any]:
    return {key: value for key in ("threshold", "ngram") if (value := getattr(arguments, key)) is not None}


def _function(name: str, arguments: argparse.Namespace) -> TokenMetric:
    if name == _LOSS:
        return _loss(arguments)
    options = _similarity(arguments) if issubclass(BUILT_IN[name], Similarity) else {}
    return BUILT_IN[name](pad_id=arguments.pad_id, **options)


def _summarize(name: str, dataset: IndexedDataset, arguments: argparse.Namespace) -> tuple[str, Bins]:
    if name == "token_counts":
        counts = open_total(arguments.out, name)
        title = f"  {counts.sum():,} tokens, {np.count_nonzero(counts):,} distinct. The commonest ids:"
        return title, commonest(counts)
    metric = open_metric(arguments.out, name)
    ascending = metric.values[metric.order]
    if name not in _SHARES:
        return f"{percentiles(ascending)}\n", even_bins(ascending)
    lengths, found = _lengths(dataset, arguments.pad_id), metric.values > 0
    samples = _share(int(found.sum()), len(found), "samples")
    tokens = _share(int(lengths[found].sum()), int(lengths.sum()), "tokens")
    return f"  {_SHARES[name]}: {samples}, and {tokens}", doubling_bins(ascending)


def _lengths(dataset: IndexedDataset, pad_id: int | None) -> np.ndarray:
    read, length, count = Batches(dataset, None).tokens, SequenceLength(pad_id=pad_id), len(dataset)
    parts = [length(read(start, min(start + 1024, count))) for start in range(0, count, 1024)]
    return np.concatenate(parts, dtype=np.int64)


def _share(part: int, whole: int, things: str) -> str:
    return f"{part / max(whole, 1):.1%} of the {things} ({part:,})"


def _plot(histograms: dict[str, Bins], arguments: argparse.Namespace) -> None:
    path = arguments.out / _PLOT
    if importlib.util.find_spec("matplotlib") is None:
        # An earlier one would pass for a picture of this analysis.
        path.unlink(missing_ok=True)
        say(f"For these histograms as {_PLOT}, install matplotlib.")
        return
    from speed_strategy.recipe.run.plot import draw_histograms

    path.write_text(draw_histograms(arguments.data, histograms), encoding="utf-8")
    say(f"Histograms: {path}")


def _read(arguments: argparse.Namespace) -> tuple[Samples, Samples | None]:
    data, held_out = arguments.data, arguments.validation
    if arguments.tokenizer is not None and _holds_tokens(data) and (not held_out or _holds_tokens(held_out)):
        raise RecipeError(f"{data} holds tokens already. Leave --tokenizer out.")
    if held_out and _holds_tokens(data) != _holds_tokens(held_out) and not (arguments.tokenizer or arguments.model):
        raise RecipeError(
            f"One of {data} and {held_out} holds tokens, and the other text. Give those tokens' --tokenizer."
        )
    tokenizer = cache(partial(_tokenizer, arguments))

    def read(source: str, key: str) -> Samples:
        if _holds_tokens(source):
            return IndexedDataset(source)
        texts = [text for path in find_files(source, key) for text in _texts(path, arguments.text_field, key)]
        if not texts:
            raise RecipeError(f"{source} holds no text. Set {key} to a file that does.")
        encode, end_id = tokenizer().encode, tokenizer().end_id
        shown = tqdm(texts, desc="tokenizing", unit=" samples", delay=1, mininterval=0.5)
        return [np.array([*encode(text), end_id], np.int32) for text in shown]

    return read(data, "data.path"), read(held_out, "data.validation_path") if held_out else None


def _holds_tokens(data: str) -> bool:
    return data.endswith((".bin", ".idx")) or (not os.path.isfile(data) and os.path.isfile(f"{data}.idx"))


def _texts(path: Path, text_field: str, key: str) -> list[str]:
    texts = ["".join(document) for document in read_documents([path], text_field, key)]
    if path == Path(PYTHON_DOCS) or holds_records(path):
        return texts
    # As one document it would be one sample, with nothing to rank it against.
    return [text for line in texts[0].split("\n") if (text := line.strip())]


def _stored(rows: list[np.ndarray], out: Path) -> IndexedDataset:
    """The tokens are kept, so that training can read the very samples that were analysed."""
    out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="unfinished-", dir=out) as staging:
        write_rows(Path(staging, _TOKENS), narrowest(np.concatenate(rows)), np.array([len(row) for row in rows]))
        for path in Path(staging).iterdir():
            # Keep an identical file, since the analyzer recognises a large one by its modification time.
            if not ((out / path.name).exists() and filecmp.cmp(path, out / path.name, shallow=False)):
                path.replace(out / path.name)
    dataset = IndexedDataset(out / _TOKENS)
    say(f"{len(dataset.flat):,} tokens, kept in {out / _TOKENS}.bin")
    return dataset


def _tokenizer(arguments: argparse.Namespace) -> Any:
    require_package("transformers", "An analysis of text, or with a model,")
    from speed_strategy.recipe.data.tokenizer import choose_tokenizer

    return choose_tokenizer(arguments.tokenizer, arguments.model)


def _loss(arguments: argparse.Namespace) -> ModelLoss:
    require_package("transformers", "An analysis of text, or with a model,")
    from speed_strategy.recipe.model.build import build_scoring_model
    from speed_strategy.recipe.model.configuration import context_length

    model: Any = build_scoring_model(arguments.model)
    # A forked process can't use its parent's GPU.
    if arguments.workers == 1 and torch.cuda.is_available():
        model.cuda()
    return ModelLoss(model, pad_id=arguments.pad_id, context_length=context_length(model.config))


@contextmanager
def _as_recipe_error() -> Iterator[None]:
    try:
        yield
    except RecipeError as error:
        keys = "|".join(map(re.escape, _FLAGS))
        raise RecipeError(
            re.sub(rf"(?<= )({keys})\b|^({keys})(?==)", lambda key: _FLAGS[key[0]], str(error))
        ) from error
    except (ValueError, DeadWorkerError) as error:
        raise RecipeError(str(error).replace("as pad_id", "as --pad-id")) from error
    except KeyboardInterrupt:
        print("\nStopped. Finished shards are kept: run the command again to resume.", file=sys.stderr)
        raise SystemExit(130) from None
    except BrokenPipeError:
        raise
    except OSError as error:
        reason = f"{error.filename}: {error.strerror}" if error.filename else error
        raise RecipeError(f"{reason}. Check that DATA can be read and --out can be written.") from error
