"""Examples as text, from the tokens that the model gets. The margin says what is learnt, since no text can be in it."""

import itertools
import re
from collections.abc import Iterator

import numpy as np

from speed_strategy.recipe.data.cache import Corpus
from speed_strategy.recipe.data.sequences import Sequences
from speed_strategy.recipe.data.tokenizer import Tokenizer

_MARGINS = {False: "   given | ", True: "  LEARNT | "}


def show_examples(
    sequences: Sequences, tokenizer: Tokenizer, start: int, count: int, longest: int | None = None
) -> Iterator[str]:
    """Those for training, then those for validation. A part of more than `longest` characters loses its middle."""
    parts = {"training": sequences.train, "validation": sequences.validation}
    total = sum(len(rows.starts) for rows in parts.values())
    places = ((name, rows.corpus, stretch) for name, rows in parts.items() for stretch in rows.stretches())
    chosen = itertools.islice(places, min(start, total), min(start + count, total))
    for number, (name, corpus, stretch) in enumerate(chosen, start + 1):
        ids = corpus.ids[stretch].tolist()
        learnt = np.ones(len(ids), bool) if corpus.targets is None else corpus.targets[stretch].copy()
        learnt[0] = False
        counts = f"{len(ids):,} tokens, {learnt.sum():,} learnt{_cut(corpus, stretch)}"
        lines = [f"Example {number:,} of {total:,}, for {name}: {counts}"]
        stop, before = 0, ""
        for is_learnt, run in itertools.groupby(learnt.tolist()):
            # A token's text may depend on those before it.
            stop += len(list(run))
            upto = tokenizer.spell(ids[:stop]).rstrip("\ufffd" * (stop < len(ids)))
            text, before = _shortened(upto[len(before) :], longest), upto
            lines += [_MARGINS[is_learnt] + line.replace("\n", r"\n") for line in re.findall(r".+\n?|\n", text)]
        yield "\n".join(lines)


def _cut(corpus: Corpus, stretch: slice) -> str:
    lost = 0 if corpus.targets is None else corpus.ends[corpus.ends.searchsorted(stretch.stop)] - stretch.stop
    return f", and {lost:,} more cut off" if lost else ""


def _shortened(text: str, longest: int | None) -> str:
    if longest is None or len(text) <= longest + 50:
        return text
    return f"{text[: longest // 2]} [... {len(text) - longest:,} characters ...] {text[-(longest // 2) :]}"
