"""`speed analyze`. It shows each metric's distribution in plain characters that any terminal or log can show."""

import argparse
import filecmp
import os
import re
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tqdm import tqdm

from speed_strategy.cli.common import reporting
from speed_strategy.data.analysis import open_metric, open_total
from speed_strategy.data.analyzer import DataAnalyzer
from speed_strategy.data.analyzer.workers import DeadWorkerError
from speed_strategy.data.metrics import BUILT_IN, ModelLoss, TokenCounts
from speed_strategy.data.rows import IndexedDataset, narrowest, write_rows
from speed_strategy.recipe.config.builtin import PYTHON_DOCS
from speed_strategy.recipe.data.documents import holds_records, read_documents
from speed_strategy.recipe.data.sources import find_files
from speed_strategy.recipe.errors import RecipeError, at_least, require_package
from speed_strategy.recipe.text import say

_TOKENS = "analyzed_tokens"
_LOSS = "loss"
# The recipes' readers name recipe keys in their errors. These flags take their place.
_FLAGS = {
    "data.path": "DATA",
    "data.text_field": "--text-field",
    "data.tokenizer": "--tokenizer",
    "model.pretrained": "--model",
}
_PERCENTILES = (0, 1, 5, 10, 25, 50, 75, 90, 95, 99, 100)
_BARS = 12
_WIDTH = 48


@reporting()
def main(arguments: argparse.Namespace) -> None:
    names = list(dict.fromkeys(arguments.metric))
    _check(arguments, names)
    out, pad_id = arguments.out, arguments.pad_id
    with _as_recipe_error():
        samples = _samples(arguments)
        functions = [_loss(arguments) if name == _LOSS else BUILT_IN[name](pad_id=pad_id) for name in names]
        dataset = samples if isinstance(samples, IndexedDataset) else _stored(samples, out)
        computed = DataAnalyzer(
            dataset,
            metric_names=names,
            metric_functions=functions,
            save_path=out,
            num_threads=arguments.workers,
            reuse=False if arguments.overwrite else None,
        ).run_map_reduce()
        for name, function in zip(names, functions, strict=True):
            origin = "written to" if name in computed else "reused from"
            say(f"\n{name}: {len(dataset):,} samples, {origin} {out / name}")
            if isinstance(function, TokenCounts):
                say(_describe_counts(open_total(out, name)))
            else:
                metric = open_metric(out, name)
                say(describe_values(metric.values[metric.order]))


def _check(arguments: argparse.Namespace, names: list[str]) -> None:
    if _LOSS in names and arguments.model is None:
        raise RecipeError("--metric loss needs a language model. Give its name or folder as --model.")
    at_least("--workers", arguments.workers, 1)
    if arguments.out.exists() and not arguments.out.is_dir():
        raise RecipeError(f"--out must be a folder, but {arguments.out} is a file.")


def _samples(arguments: argparse.Namespace) -> IndexedDataset | list[np.ndarray]:
    data = arguments.data
    if data.endswith((".bin", ".idx")) or (not os.path.isfile(data) and os.path.isfile(f"{data}.idx")):
        if arguments.tokenizer is not None:
            raise RecipeError(f"{data} holds tokens already. Leave --tokenizer out.")
        return IndexedDataset(data)

    texts = [text for path in find_files(data, "data.path") for text in _texts(path, arguments.text_field)]
    if not texts:
        raise RecipeError(f"{data} holds no text. Set DATA to a file that does.")
    tokenizer = _tokenizer(arguments)
    shown = tqdm(texts, desc="tokenizing", unit=" samples", delay=1, mininterval=0.5)
    return [np.array([*tokenizer.encode(text), tokenizer.end_id], np.int32) for text in shown]


def _texts(path: Path, text_field: str) -> list[str]:
    texts = ["".join(document) for document in read_documents([path], text_field, "data.path")]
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


def describe_values(ascending: np.ndarray) -> str:
    """Percentile p is the least value that p% of the samples don't exceed."""
    titles = [{0: "min", 100: "max"}.get(percent, f"{percent}%") for percent in _PERCENTILES]
    ranks = [max(-(-len(ascending) * percent // 100), 1) for percent in _PERCENTILES]
    values = [ascending[rank - 1].item() for rank in ranks]
    shown = _written(values)
    cells = [shown[value] for value in values]
    width = max(map(len, [*titles, *cells])) + 2
    table = ["".join(text.rjust(width) for text in row) for row in (titles, cells)]
    return "\n".join([*table, "", *_bars(*_bins(ascending))])


def _describe_counts(counts: np.ndarray) -> str:
    commonest = [token for token in np.argsort(-counts, kind="stable")[:_BARS] if counts[token]]
    title = f"  {counts.sum():,} tokens, {np.count_nonzero(counts):,} distinct. The commonest ids:"
    return "\n".join([title, *_bars([str(token) for token in commonest], counts[commonest].tolist())])


def _bins(ascending: np.ndarray) -> tuple[list[str], list[int]]:
    """Bins of one width. A long tail would squeeze all else into the first, so the top 1% then shares the last."""
    low, bulk, high = (ascending[rank].item() for rank in (0, (len(ascending) - 1) * 99 // 100, -1))
    top = bulk if high - bulk > bulk - low > 0 else high
    if isinstance(low, int):
        step = (top - low) // _BARS + 1
        starts = [*range(low, top + 1, step)]
        if starts[-1] + step <= high:
            starts.append(starts[-1] + step)
        ends = [*(start - 1 for start in starts[1:]), high]
    else:
        starts = np.unique(np.linspace(low, top, _BARS + 1)[: None if top < high else -1]).tolist()
        ends = [*starts[1:], high]
    edges = [*np.searchsorted(ascending, starts).tolist(), len(ascending)]
    shown = _written([*starts, *ends])
    labels = [shown[a] if a == b else f"{shown[a]} to {shown[b]}" for a, b in zip(starts, ends, strict=True)]
    return labels, [after - before for before, after in pairwise(edges)]


def _bars(labels: list[str], counts: list[int]) -> list[str]:
    width, most = max(map(len, labels), default=0), max(counts, default=1)
    return [
        f"  {label:>{width}} |{'#' * -(-count * _WIDTH // most):<{_WIDTH}} {count:,}"
        for label, count in zip(labels, counts, strict=True)
    ]


def _written(numbers: list[float]) -> dict[float, str]:
    """Floats get four digits, or as many as tell them apart."""
    for digits in range(4, 18):
        texts = {number: f"{number:,}" if isinstance(number, int) else f"{number:.{digits}g}" for number in numbers}
        if len(set(texts.values())) == len(texts):
            break
    return texts
