"""Trains a small Llama with each data-efficiency technique, and compares validation loss by tokens and by time.

Each technique gets two thirds of its baseline's time on packed text, and half on padded text. So does the baseline once
more, as a control. Finished seeds are kept in the output folder, and a second call does only the others.
"""

from dataclasses import replace
from statistics import mean

from data_efficiency_plot import plot
from data_efficiency_pool import Pool, argument_parser
from data_efficiency_run import LENGTH, Point, Setting

TUNING_SEED = 3
_UNIQUE = {"by_value": {"near_duplicate": 0}}
_ROW_LENGTHS, _PARAGRAPH_LENGTHS = ([64, 128, 256], [0.65, 0.92]), ([32, 64, 128], [0.55, 0.9])
_BOTH = Setting("paragraphs", 15, 16, 3e-3, warmup=_PARAGRAPH_LENGTHS, dropping=([16, 32, 128], [0.55, 0.9]))
# The first of each kind is its baseline, and the second its control. Batches and rates are where --tune ended,
# but for the two baselines, which did a little better still between its points.
CONTENDERS = {
    "packed": {
        "Baseline": Setting("packed", 30, 1, 4.2e-3),
        "Baseline, shorter": Setting("packed", 20, 2, 3e-3),
        "Without duplicates": Setting("packed", 20, 1, 3e-3, select=_UNIQUE),
        "Documents apart": Setting("documents", 20, 512, 3e-3, "packing"),
        "Curriculum": Setting("packed", 20, 2, 6e-3, curriculum=([20, 40, 70, 100], [0.15, 0.3, 0.5])),
        "Token dropping": Setting("packed", 20, 2, 6e-3, dropping=([64, 128, 512], [0.65, 0.92])),
        "Length warm-up": Setting("packed", 20, 8, 3e-3, warmup=_ROW_LENGTHS),
        "Warm-up and dropping": Setting(
            "packed", 20, 16, 3e-3, warmup=_ROW_LENGTHS, dropping=([16, 32, 256], [0.4, 0.65])
        ),
    },
    "paragraphs": {
        "Baseline": Setting("paragraphs", 30, 6, 2.1e-3),
        "Baseline, shorter": Setting("paragraphs", 15, 4, 1.5e-3),
        "Without duplicates": Setting("paragraphs", 15, 4, 1.5e-3, select=_UNIQUE),
        "Packing": Setting("paragraphs", 15, 512, 3e-3, "packing"),
        "Token budget": Setting("paragraphs", 15, 1024, 3e-3, "budget"),
        "Length warm-up": Setting("paragraphs", 15, 16, 3e-3, warmup=_PARAGRAPH_LENGTHS),
        "Warm-up and dropping": _BOTH,
        "The same, from 24 tokens": replace(_BOTH, batch=32, select={"by_value": {"seqlen": [24, LENGTH]}}),
    },
}


def tuned(setting: Setting, pool: Pool) -> Setting:
    """Moves to the best of half and twice the batch and the rate, until none of those ends at a lower loss."""
    smallest = LENGTH if setting.batching else 1
    while True:
        trials = [setting, *(replace(setting, lr=setting.lr * factor) for factor in (0.5, 2))]
        trials += [replace(setting, batch=size) for size in (setting.batch // 2, setting.batch * 2) if size >= smallest]
        losses = [curve[-1]["loss"] for curve in pool.curves(trials, TUNING_SEED)]
        print(*(f"  {t.batch} at {t.lr:g}: {loss:.3f}" for t, loss in zip(trials, losses, strict=True)), flush=True)
        if (best := trials[losses.index(min(losses))]) is setting:
            return setting
        setting = best


def print_table(settings: dict[str, Setting], curves: dict[str, list[list[Point]]]) -> None:
    """The speed-up is the time that the baseline needs for a run's loss, over the run's own time.

    The former is estimated from the baseline and its control, with the loss taken as linear in the time's logarithm.
    """
    print("\n| Run | Batch | Rate | Time (s) | Steps | Tokens | Mean loss | Against the baseline, by seed | Speed-up |")
    print("|---" * 9 + "|")
    ends = {name: [curve[-1] for curve in seeds] for name, seeds in curves.items()}
    means = {name: {key: mean(end[key] for end in own) for key in own[0]} for name, own in ends.items()}
    baseline, control, *_ = means.values()
    baselines = next(iter(ends.values()))
    for name, own in means.items():
        setting = settings[name]
        gained = (control["loss"] - own["loss"]) / (control["loss"] - baseline["loss"])
        needed = control["seconds"] * (baseline["seconds"] / control["seconds"]) ** gained
        gaps = (f"{end['loss'] - base['loss']:+.3f}" for end, base in zip(ends[name], baselines, strict=True))
        print(
            f"| {name} | {setting.batch}{' tokens' * bool(setting.batching)} | {setting.lr:g} | {own['seconds']:.1f} "
            f"| {own['steps']:.0f} | {own['tokens']:,.0f} | {own['loss']:.3f} "
            f"| {'' if own is baseline else ', '.join(gaps)} | {needed / own['seconds']:.2f} |"
        )


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("--tune", action="store_true", help="first search for each run's batch size and learning rate")
    options = parser.parse_args()
    pool = Pool(options)
    for kind, settings in CONTENDERS.items():
        for name in settings if options.tune else ():
            print(f"{name}, on {kind}:", flush=True)
            settings[name] = tuned(settings[name], pool)
        by_seed = [pool.curves([*settings.values()], seed, validations=4) for seed in options.seeds]
        curves = {name: seeds for name, *seeds in zip(settings, *by_seed, strict=True)}
        print_table(settings, curves)
        plot(curves, options.out / f"data-efficiency-{kind}.svg")


if __name__ == "__main__":
    main()
