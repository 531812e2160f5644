"""CPU time and memory of filling the token cache, at one and ten times a corpus.

CORPUS is JSON lines with a "text" field, gzipped or not. It is measured as such, and as one text file.
Without it, made-up rows of Alpaca's size are measured in each kind of table, with the byte tokenizer.
"""

import argparse
import csv
import hashlib
import json
import multiprocessing
import tempfile
import threading
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq

from speed_strategy.recipe.config.builtin import find_recipe
from speed_strategy.recipe.config.load import load_recipe
from speed_strategy.recipe.data.json_records import read_lines
from speed_strategy.recipe.data.sequences import load_sequences
from speed_strategy.recipe.data.tokenizer import load_tokenizer


def measured(work):
    """The result, the CPU seconds of all threads, and the peak of resident memory in MiB above that at the start.

    That is given with and without the pages of mapped files, which the system can take back at any time.
    """
    process, done = psutil.Process(), threading.Event()
    sizes = [process.memory_info()]

    def watch():
        while not done.wait(0.02):
            sizes.append(process.memory_info())

    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    start = time.process_time()
    result = work()
    seconds = time.process_time() - start
    done.set()
    both = np.array([(size.rss, size.rss - getattr(size, "shared", 0)) for size in sizes])
    return result, seconds, (both.max(axis=0) - both[0]) / 2**20


def measure(path, tokenizer_name, in_one_call):
    overrides = [f"data.path={path}", f"data.tokenizer={tokenizer_name}", f"data.cache_dir={path}.tokens"]
    recipe = load_recipe(find_recipe("gpt2-124m"), overrides)
    tokenizer, again = load_tokenizer(recipe), float("nan")
    if in_one_call:
        ids, seconds, peak = measured(lambda: [*tokenizer.encode(path.read_text("utf-8").strip()), tokenizer.end_id])
    else:
        ids, seconds, peak = measured(lambda: load_sequences(recipe, tokenizer).train.corpus.ids)
        _, again, _ = measured(lambda: load_sequences(recipe, tokenizer))
    return len(ids), seconds, peak, again, hashlib.sha256(np.asarray(ids, np.int32).data).digest()


def measure_apart(*arguments):
    """In a process of its own, so that it doesn't start with memory that another has freed."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(measure, *arguments).result()


def write_table(path, count):
    """As one group of rows or one batch, which is the worst case for a reader."""
    random, sizes = np.random.default_rng(0), {"instruction": 60, "input": 24, "output": 270}
    letters = {name: random.integers(97, 123, (count, size), np.uint8) for name, size in sizes.items()}
    columns = {name: [row.tobytes().decode() for row in rows] for name, rows in letters.items()}
    table = pa.table(columns)
    if path.suffix == ".parquet":
        pq.write_table(table, path, row_group_size=count)
    elif path.suffix == ".arrow":
        with pa.ipc.new_stream(path, table.schema) as writer:
            writer.write_table(table)
    else:
        with path.open("w", newline="") as file:
            csv.writer(file).writerows([columns, *zip(*columns.values(), strict=True)])


def measure_tables(rows):
    print("| Input | Rows | MB | CPU (s) | Peak memory (MiB) | Without mapped files (MiB) |")
    for count in (rows, 10 * rows):
        digests = set()
        for kind in ("parquet", "arrow", "csv"):
            with tempfile.TemporaryDirectory() as folder:
                write_table(path := Path(folder, f"data.{kind}"), count)
                _, seconds, (peak, own), _, digest = measure_apart(path, "builtin:bytes", False)
                size = path.stat().st_size
            print(f"| {kind} | {count:,} | {size / 1e6:.0f} | {seconds:.1f} | {peak:.0f} | {own:.0f} |", flush=True)
            digests.add(digest)
        assert len(digests) == 1, "The kinds of table gave different tokens."


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path, metavar="CORPUS", nargs="?")
    parser.add_argument("--rows", type=int, default=50_000, help="in the smaller tables")
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M")
    arguments = parser.parse_args()
    if arguments.corpus is None:
        measure_tables(arguments.rows)
        return
    texts = [line.fields["text"] for line in read_lines(arguments.corpus, "CORPUS")]
    contents = {"jsonl": "".join(json.dumps({"text": text}) + "\n" for text in texts), "txt": "\n".join(texts)}
    cases = [("jsonl", 1, False), ("jsonl", 10, False), ("txt", 1, False), ("txt", 10, False), ("txt", 1, True)]
    print("| Input | MB | Tokens | CPU (s) | Peak memory (MiB) | Again, from the cache (s) |")
    digests = {}
    for case in cases:
        kind, times, in_one_call = case
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, f"data.{kind}")
            size = path.write_bytes(contents[kind].encode() * times)
            result = measure_apart(path, arguments.tokenizer, in_one_call)
        tokens, seconds, (peak, _), again, digests[case] = result
        name = f"{kind} x {times}{', in one call of the tokenizer' * in_one_call}"
        print(f"| {name} | {size / 1e6:.0f} | {tokens:,} | {seconds:.1f} | {peak:.0f} | {again:.2f} |", flush=True)
    assert digests["txt", 1, False] == digests["txt", 1, True], "Streaming gave other tokens than one call."
    print("Streaming gave the tokens of one call.")


if __name__ == "__main__":
    main()
