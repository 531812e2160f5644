"""Examples as text, from the tokens that the model gets. The margin says what is learnt, since no text can be in it."""

import itertools
import re
from collections.abc import Iterator

from speed_strategy.recipe.data.cache import Corpus
from speed_strategy.recipe.data.chat.fields import SIDES
from speed_strategy.recipe.data.packing import IGNORED_LABEL
from speed_strategy.recipe.data.sequences import Sequences
from speed_strategy.recipe.data.tokenizer import Tokenizer

_MARGINS = {False: "   given | ", True: "  LEARNT | "}


def show_examples(
    sequences: Sequences, tokenizer: Tokenizer, start: int, count: int, longest: int | None = None
) -> Iterator[str]:
    """Those for training, then those for validation. A part of more than `longest` characters loses its middle."""
    pairs, parts = sequences.train.pairs, {"training": sequences.train, "validation": sequences.validation}
    parts = {name: rows if rows.runs_on else rows.unpacked() for name, rows in parts.items()}
    each, total = 1 + pairs, sum(map(len, parts.values()))
    places = ((name, rows, index) for name, rows in parts.items() for index in range(len(rows)))
    shown = itertools.islice(places, min(start * each, total), min((start + count) * each, total))
    for place, (name, rows, index) in enumerate(shown, start * each):
        corpus, stretch = rows.corpus, next(rows.take([index]).stretches())
        ids, learnt = rows[index]["input_ids"].tolist(), (rows[index]["labels"] != IGNORED_LABEL).numpy()
        learnt[0] = False
        counts = f"{len(ids):,} tokens, {learnt.sum():,} learnt{_cut(corpus, stretch)}"
        title = f"{'Pair' if pairs else 'Example'} {place // each + 1:,} of {total // each:,}, for {name}"
        lines = [f"{title}, {SIDES[place % 2]}: {counts}" if pairs else f"{title}: {counts}"]
        stop, before = 0, ""
        for is_learnt, run in itertools.groupby(learnt.tolist()):
            # A token's text may depend on those before it.
            stop += len(list(run))
            upto = tokenizer.spell(ids[:stop]).rstrip("\ufffd" * (stop < len(ids)))
            text, before = _shortened(upto[len(before) :], longest), upto
            lines += [_MARGINS[is_learnt] + line.replace("\n", r"\n") for line in re.findall(r".+\n?|\n", text)]
        yield "\n".join(lines)


def _cut(corpus: Corpus, stretch: slice) -> str:
    # Text, of which every token is a target, goes on in the next stretch.
    is_text = corpus.targets is None or corpus.targets[stretch.start]
    lost = 0 if is_text else corpus.ends[corpus.ends.searchsorted(stretch.stop)] - stretch.stop
    return f", and {lost:,} more cut off" if lost else ""


def _shortened(text: str, longest: int | None) -> str:
    if longest is None or len(text) <= longest + 50:
        return text
    return f"{text[: longest // 2]} [... {len(text) - longest:,} characters ...] {text[-(longest // 2) :]}"
