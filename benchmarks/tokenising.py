"""CPU time and memory of filling the token cache, at one and ten times a corpus.

CORPUS is JSON lines with a "text" field, gzipped or not. It is measured as such, and as one text file.
"""

import argparse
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

from speed_strategy.recipe.config.builtin import find_recipe
from speed_strategy.recipe.config.load import load_recipe
from speed_strategy.recipe.data.json_records import read_lines
from speed_strategy.recipe.data.sequences import load_sequences
from speed_strategy.recipe.data.tokenizer import load_tokenizer


def measured(work):
    """The result, the CPU seconds of all threads, and the peak of resident memory in MiB above that at the start."""
    process, done = psutil.Process(), threading.Event()
    sizes = [process.memory_info().rss]

    def watch():
        while not done.wait(0.02):
            sizes.append(process.memory_info().rss)

    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    start = time.process_time()
    result = work()
    seconds = time.process_time() - start
    done.set()
    return result, seconds, (max(sizes) - sizes[0]) / 2**20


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


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path, metavar="CORPUS")
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M")
    arguments = parser.parse_args()
    texts = [line.fields["text"] for line in read_lines(arguments.corpus, "CORPUS")]
    contents = {"jsonl": "".join(json.dumps({"text": text}) + "\n" for text in texts), "txt": "\n".join(texts)}
    cases = [("jsonl", 1, False), ("jsonl", 10, False), ("txt", 1, False), ("txt", 10, False), ("txt", 1, True)]
    print("| Input | MB | Tokens | CPU (s) | Peak memory (MiB) | Again, from the cache (s) |")
    digests = {}
    for case in cases:
        kind, times, in_one_call = case
        # A process for each, so that none starts with memory that another has freed.
        spawning = multiprocessing.get_context("spawn")
        with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(1, spawning) as pool:
            path = Path(folder, f"data.{kind}")
            size = path.write_bytes(contents[kind].encode() * times)
            result = pool.submit(measure, path, arguments.tokenizer, in_one_call).result()
        tokens, seconds, peak, again, digests[case] = result
        name = f"{kind} x {times}{', in one call of the tokenizer' * in_one_call}"
        print(f"| {name} | {size / 1e6:.0f} | {tokens:,} | {seconds:.1f} | {peak:.0f} | {again:.2f} |", flush=True)
    assert digests["txt", 1, False] == digests["txt", 1, True], "Streaming gave other tokens than one call."
    print("Streaming gave the tokens of one call.")


if __name__ == "__main__":
    main()
