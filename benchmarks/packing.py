"""Compares Packing with TokenBudget on the paragraphs of data_efficiency.py: padding, speed, and loss at equal tokens.

The two batch sizes tell the cost of a step from that of a token. Times include the analysis and the start-up.
"""

from statistics import mean

from data_efficiency_pool import Pool, argument_parser
from data_efficiency_run import LENGTH, Setting

from speed_strategy.data.packing.fit import best_fit

TOKENS = 160_000
RATES = {512: 3e-3, 2048: 3e-3}


def main() -> None:
    options = argument_parser(__doc__).parse_args()
    pool = Pool(options)
    lengths = [len(paragraph) for paragraph in pool.data("paragraphs").train]
    rows = len(best_fit(lengths, LENGTH)[1]) - 1
    print(f"{len(lengths):,} paragraphs fill {rows:,} rows, with {1 - sum(lengths) / (rows * LENGTH):.3%} of padding.")

    settings = [
        Setting("paragraphs", TOKENS, batch, lr, batching, unit="tokens")
        for batch, lr in RATES.items()
        for batching in ("budget", "packing")
    ]
    by_seed = [[curve[-1] for curve in pool.curves(settings, seed)] for seed in options.seeds]
    ends = dict(zip(((each.batch, each.batching) for each in settings), zip(*by_seed, strict=True), strict=True))
    print(
        "\n| Batch | By | Padding | Tokens a step | ms a step | Tokens a second | Of the budget's, by seed | Losses |"
    )
    print("|---" * 8 + "|")
    for (batch, batching), own in ends.items():
        tokens, positions, steps, seconds = (
            mean(end[key] for end in own) for key in ("tokens", "positions", "steps", "seconds")
        )
        speeds, budgets = ([end["tokens"] / end["seconds"] for end in each] for each in (own, ends[batch, "budget"]))
        ratios = ", ".join(f"{speed / budget:.2f}" for speed, budget in zip(speeds, budgets, strict=True))
        losses = ", ".join(f"{end['loss']:.3f}" for end in own)
        print(
            f"| {batch} | {'`Packing`' if batching == 'packing' else '`TokenBudget`'} | {1 - tokens / positions:.2%} "
            f"| {tokens / steps:.0f} | {1e3 * seconds / steps:.1f} | {tokens / seconds:,.0f} "
            f"| {ratios if batching == 'packing' else ''} | {losses} |"
        )


if __name__ == "__main__":
    main()
