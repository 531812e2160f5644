"""Plants near duplicates in a corpus, checks what is found against exact Jaccard similarity, and times the search."""

import argparse
import gzip
import json
import math
import random
import re
import tempfile
import time
import tracemalloc
from collections import Counter, defaultdict
from itertools import chain, pairwise
from pathlib import Path
from typing import Any

import numpy as np

from speed_strategy.data import DataAnalyzer, IndexedDataset, NearDuplicate, open_metric
from speed_strategy.data.rows import write_rows

Row = tuple[int, ...]
THRESHOLD, NGRAM = NearDuplicate().threshold, NearDuplicate().minhash.ngram
BANDS = (0, 0.6, THRESHOLD, 0.75, 0.8, 0.9, 1.01)
SHORTEST_ORIGINAL = 50


def edited(row: Row, text: Row, draw: random.Random) -> Row:
    """One of: 1 to 3% of the tokens replaced, or a stretch of 2 to 15% deleted, inserted, cut off or put in front."""
    size = math.ceil(len(row) * draw.uniform(0.02, 0.15))
    at, source = draw.randrange(len(row) - size), draw.randrange(len(text) - size)
    other = text[source : source + size]
    places = set(draw.sample(range(len(row)), math.ceil(len(row) * draw.uniform(0.01, 0.03))))
    replaced = tuple(draw.choice(text) if place in places else token for place, token in enumerate(row))
    return draw.choice([replaced, row[:at] + row[at + size :], row[:at] + other + row[at:], row[:-size], other + row])


def ngrams(row: Row) -> frozenset[Row]:
    return frozenset(zip(*(row[start:] for start in range(NGRAM)), strict=False) if len(row) > NGRAM else [row])


def jaccard(one: frozenset[Row], other: frozenset[Row]) -> float:
    shared = len(one & other)
    return shared / (len(one) + len(other) - shared)


def like_earlier(rows: list[Row], findable: Any, counts: Counter[Row]) -> np.ndarray:
    """The oracle, with no hashes. Two sets that are alike share one of the first few n-grams of each, in any order."""
    holders, answers = defaultdict(list), []
    for row, listed in zip(rows, findable, strict=True):
        own = ngrams(row)
        rarest = sorted(own, key=lambda gram: (counts[gram], gram))[: len(own) - int(THRESHOLD * len(own)) + 1]
        others = {other for gram in rarest for other in holders.get(gram, ())}
        answers.append(any(jaccard(own, other) >= THRESHOLD for other in others))
        for gram in rarest if listed else ():
            holders[gram].append(own)
    return np.array(answers)


def analyse(dataset: Any, name: str, validation: Any = None) -> np.ndarray:
    with tempfile.TemporaryDirectory() as folder:
        options = {"metric_names": [name], "validation": validation, "save_path": folder, "progress": False}
        DataAnalyzer(dataset, **options).run_map_reduce()
        return open_metric(folder, name).values > 0


def quality(kind: str, rows: list[Row], planted: int, seeds: int) -> None:
    text, counts = tuple(chain(*rows)), Counter(chain.from_iterable(map(ngrams, rows)))
    lengths = np.array([len(row) for row in rows])
    for name in ("exact_duplicate", "near_duplicate"):
        found = analyse(rows, name)
        share = lengths[found].sum() / len(text)
        print(f"{name}: {found.mean():.2%} of the {len(rows):,} {kind}, and {share:.2%} of {len(text):,} tokens")
    print("\n| Seed | Metric | Recall, planted | Recall, all | Precision |\n|---|---|---|---|---|")
    similarities, caught = [], []
    for seed in range(seeds):
        draw = random.Random(seed)
        originals = draw.sample([row for row in dict.fromkeys(rows) if len(row) >= SHORTEST_ORIGINAL], planted)
        copies = [edited(row, text, draw) for row in originals]
        similarity = np.array([jaccard(ngrams(a), ngrams(b)) for a, b in zip(originals, copies, strict=True)])
        mixed = [*draw.sample(rows, len(rows)), *copies]
        near = analyse(mixed, "near_duplicate")
        # A sample is rightly dropped only if one that is kept is like it.
        cases = [("near_duplicate", near, near[len(rows) :], like_earlier(mixed, ~near, counts))]
        leaked, place = analyse(rows, "validation_overlap", copies), {row: number for number, row in enumerate(rows)}
        truth = like_earlier([*copies, *rows], np.arange(planted + len(rows)) < planted, counts)[planted:]
        cases.append(("validation_overlap", leaked, leaked[[place[row] for row in originals]], truth))
        for name, found, hits, truth in cases:
            shares = hits[similarity >= THRESHOLD].mean(), found[truth].mean(), truth[found].mean()
            print(f"| {seed} | {name} | " + " | ".join(f"{share:.2%}" for share in shares) + " |")
        similarities += similarity.tolist()
        caught += near[len(rows) :].tolist()
    print(f"\n| Similarity of planted {kind} | Count | Found |\n|---|---|---|")
    for low, high in [*pairwise(BANDS), (0, 1.01)]:
        if hits := [hit for hit, similarity in zip(caught, similarities, strict=True) if low <= similarity < high]:
            print(f"| {low} to {min(high, 1)} | {len(hits):,} | {np.mean(hits):.1%} |")
    print()


def cost(kind: str, sizes: list[tuple[np.ndarray, np.ndarray]]) -> None:
    for flat, lengths in sizes:
        with tempfile.TemporaryDirectory() as folder:
            write_rows(Path(folder, "tokens"), flat.astype(np.int32), lengths)
            dataset, start = IndexedDataset(Path(folder, "tokens")), time.perf_counter()
            found = analyse(dataset, "near_duplicate")
            seconds = time.perf_counter() - start
            # NumPy reports its arrays to tracemalloc. Mapped files are the system's cache, and don't count.
            tracemalloc.start()
            analyse(dataset, "near_duplicate")
            peak = tracemalloc.get_traced_memory()[1]
            tracemalloc.stop()
        print(f"| {kind} | {len(lengths):,} | {len(flat):,} | {found.mean():.1%} | {seconds:.2f} | {peak / 1e6:.0f} |")


def scale(rows: list[Row]) -> None:
    print("| Data | Samples | Tokens | Duplicates | Time (s) | Peak (MB) |\n|---|---|---|---|---|---|")
    flat, lengths, draw = np.concatenate(rows), np.array([len(row) for row in rows]), np.random.default_rng(0)
    # Each tenth has its words renamed, so it has the corpus's statistics and shares no text with the others.
    tenfold = np.concatenate([draw.permutation(flat.max() + 1)[flat] for _ in range(10)])
    cost("Paragraphs", [(flat, lengths), (tenfold, np.tile(lengths, 10))])
    cost("Copies of one", [(np.tile(flat[:20], count), np.full(count, 20)) for count in (100_000, 1_000_000)])
    # Any two have a similarity of 0.61, so they fill buckets and no candidate is a duplicate.
    pages = [np.hstack([np.tile(flat[:100], (n, 1)), draw.integers(0, 30_000, (n, 30))]) for n in (1_000, 10_000)]
    cost("Boilerplate", [(page.reshape(-1), np.full(len(page), 130)) for page in pages])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path, help="gzipped JSON lines, each with a document's text")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--documents", action="store_true", help="plant whole documents, and not paragraphs")
    options = parser.parse_args()
    with gzip.open(options.corpus, "rt", encoding="utf-8") as file:
        texts = [json.loads(line)["text"] for line in file]
    if not options.documents:
        texts = [part for text in texts for part in re.split(r"\n\s*\n", text) if part.strip()]
    # A token is a word or a mark.
    ids: dict[str, int] = {}
    rows = [tuple(ids.setdefault(word, len(ids)) for word in re.findall(r"\w+|\S", text)) for text in texts]
    quality(*(("documents", rows, 300) if options.documents else ("paragraphs", rows, 3000)), options.seeds)
    if not options.documents:
        scale(rows)


if __name__ == "__main__":
    main()
