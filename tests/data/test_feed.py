import io
import warnings

import pytest
import torch
from support import curricula
from support.analyses import OpensOnce
from support.curricula import DOCUMENTS, LENGTHS, MAX_TOKENS, METRICS, SAMPLES, ids_of
from torch.utils.data import BatchSampler, DataLoader, IterableDataset, RandomSampler, Subset, SubsetRandomSampler

from speed_strategy.data.analysis import write_metric
from speed_strategy.data.curriculum import CurriculumOptions
from speed_strategy.data.feed import Feed
from speed_strategy.data.fingerprint import Fingerprint
from speed_strategy.data.progress import Progress
from speed_strategy.data.token_budget import TokenBudgetOptions

CURRICULUM = CurriculumOptions(METRICS, by_value={"seqlen": curricula.DIFFICULTY})
BUDGET = TokenBudgetOptions(METRICS, max_tokens=MAX_TOKENS)


def loader(collate_fn=curricula.as_dict, **options):
    return DataLoader(DOCUMENTS, 4, collate_fn=collate_fn, **options)


def train(techniques, steps, data=None, state=None):
    """The batches, and the state after them."""
    feed, batches = Feed(techniques, Progress(), 0, 1, 1), []
    if state:
        feed.progress.load_state_dict(state)
    feed.attach(loader() if data is None else data, 1)
    for batch in feed.batches(steps, 1):
        batch, counts = feed.prepare(batch)
        batches.append(batch)
        feed.add(*counts)
        feed.finish_step()
    return batches, feed.progress.state_dict()


# Checkpoints hold such states, so neither they nor the shuffle may change.
STORED = [
    (
        [CURRICULUM, BUDGET],
        {
            "format_version": 1,
            "step": 3,
            "samples": 21,
            "tokens": 79,
            "lap": 1,
            "offset": 700125334428317794,
            "order": "curriculum of 48 samples, seed 0, in 13 packs of 48 samples and 406 tokens, seed 0",
            "epoch": [],
        },
        [[39, 8, 31, 32, 43], [40, 24, 3, 4, 6]],
    ),
    (
        [CURRICULUM],
        {
            "format_version": 1,
            "step": 3,
            "samples": 12,
            "tokens": 48,
            "lap": 0,
            "offset": 9344280771828910174,
            "order": "curriculum of 48 samples, seed 0",
            "epoch": [],
        },
        [[34, 7, 40, 39], [26, 23, 4, 41]],
    ),
    (
        [BUDGET],
        {
            "format_version": 1,
            "step": 3,
            "samples": 8,
            "tokens": 96,
            "lap": 0,
            "offset": 8,
            "order": "13 packs of 48 samples and 406 tokens, seed 0",
            "epoch": [],
        },
        [[16, 10, 47], [25, 30]],
    ),
]


@pytest.mark.parametrize(("techniques", "stored", "following"), STORED)
def test_a_state_of_version_1_goes_on_with_the_same_samples(techniques, stored, following):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert list(map(ids_of, train(techniques, 2, state=stored)[0])) == following
    assert list(map(ids_of, train(techniques, 5)[0][3:])) == following


def test_the_state_loads_without_running_code():
    state, file = train([CURRICULUM], 3)[1], io.BytesIO()
    torch.save(state, file)
    assert torch.load(io.BytesIO(file.getvalue()), weights_only=True) == state


@pytest.mark.parametrize(
    ("state", "message"), [({"format_version": 2}, "Upgrade speed-strategy"), ({"step": 3}, "lacks epoch, lap")]
)
def test_a_newer_or_foreign_state_is_refused(state, message):
    with pytest.raises(ValueError, match=message):
        Progress().load_state_dict(state)


def test_the_position_in_another_order_gives_way_to_a_whole_pass():
    with pytest.warns(UserWarning, match="The order of samples was that of: curriculum of 48 samples"):
        batches, state = train([BUDGET], 20, state=train([CURRICULUM], 3)[1])
    assert sorted([i for batch in batches for i in ids_of(batch)][:SAMPLES]) == list(range(SAMPLES))
    assert state["step"] == 23


def test_the_loaders_class_collation_and_epoch_length_are_kept():
    class Tagging(DataLoader):
        def __iter__(self):
            return (batch | {"tag": self.tag} for batch in super().__iter__())

    batches = BatchSampler(RandomSampler(DOCUMENTS, num_samples=500), 5, drop_last=False)
    data = Tagging(DOCUMENTS, batch_sampler=batches, collate_fn=curricula.as_dict)
    data.tag = "mine"
    (batch,), _ = train([CURRICULUM], 1, data)
    assert (batch["tag"], len(batch["id"])) == ("mine", 5)
    assert [Feed([technique], Progress(), 0, 1, 1).attach(data, 3) for technique in (CURRICULUM, BUDGET)] == [102] * 2


def give_documents(worker):
    torch.utils.data.get_worker_info().dataset.dataset.rows = DOCUMENTS


@pytest.mark.parametrize(("rows", "prepare"), [(DOCUMENTS, None), ([None] * SAMPLES, give_documents)])
def test_the_dataset_of_a_loader_with_workers_is_read_only_in_workers(rows, prepare, tmp_path):
    def subset_of(dataset, **options):
        return DataLoader(Subset(dataset, range(5, 40)), 4, collate_fn=curricula.as_dict, **options)

    write_metric(tmp_path, "seqlen", LENGTHS, fingerprint=Fingerprint.of(DOCUMENTS))
    techniques = [
        CurriculumOptions(tmp_path, by_value={"seqlen": curricula.DIFFICULTY}),
        TokenBudgetOptions(tmp_path, max_tokens=MAX_TOKENS),
    ]
    dataset, before = OpensOnce(rows), torch.get_rng_state()
    batches, _ = train(techniques, 3, subset_of(dataset, num_workers=1, worker_init_fn=prepare))
    assert dataset.opened_by is None and torch.equal(torch.get_rng_state(), before)
    assert list(map(ids_of, batches)) == list(map(ids_of, train([CURRICULUM, BUDGET], 3, subset_of(DOCUMENTS))[0]))
    with pytest.raises(ValueError, match=r"^The analysis in .* is of a different dataset: sample 0"):
        train(techniques, 1, subset_of(OpensOnce(DOCUMENTS[::-1]), num_workers=1))


def test_loading_draws_nothing_from_torchs_generator():
    before = torch.get_rng_state()
    train([CURRICULUM], 2, loader(shuffle=True))
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize("collate", [curricula.as_tensor, curricula.as_dict, lambda rows: torch.cat(rows)[None]])
def test_a_budget_counts_real_tokens_however_they_are_collated(collate):
    steps = Feed([BUDGET], Progress(), 0, 1, 1).attach(loader(), 1)
    assert train([BUDGET], steps, loader(collate))[1]["tokens"] == LENGTHS.sum()


@pytest.mark.parametrize("sample", [torch.ones(5), torch.ones(3, 2, 2, dtype=torch.uint8)])
def test_features_and_images_are_not_counted_as_tokens(sample):
    _, state = train([CURRICULUM], 2, DataLoader([sample] * SAMPLES, 4))
    assert (state["samples"], state["tokens"]) == (8, 0)


def test_a_collation_that_pads_past_the_budget_is_warned_of():
    with pytest.warns(UserWarning, match="but max_tokens=40: the collate_fn makes samples longer"):
        train([BUDGET], 1, loader(lambda rows: torch.zeros(len(rows), 64, dtype=torch.long)))


class Stream(IterableDataset):
    def __iter__(self):
        return iter(DOCUMENTS)


class Stateful(DataLoader):
    def load_state_dict(self, state):
        raise AssertionError


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (DOCUMENTS, "one torch DataLoader to train on, but got a list"),
        (DataLoader(Stream()), "Stream is an IterableDataset"),
        (DataLoader(DOCUMENTS, None), "has batch_size=None"),
        (Stateful(DOCUMENTS), "which a Stateful does too"),
        (DataLoader([]), "the dataset is empty"),
        (loader(sampler=SubsetRandomSampler([1, 48])), "SubsetRandomSampler must give indices from 0 to 47"),
        (loader(sampler=["a", "b"]), "list must give indices from 0 to 47"),
        (DataLoader(DOCUMENTS, batch_sampler=[[1, 2]]), "list, whose choice would be lost"),
        (loader(sampler=SubsetRandomSampler([])), "SubsetRandomSampler gave no samples"),
    ],
)
def test_a_loader_whose_order_cannot_be_replaced_is_refused(data, message):
    with pytest.raises(ValueError, match=message):
        train([CURRICULUM], 1, data)


def test_two_of_a_kind_are_refused():
    with pytest.raises(ValueError, match="Give one of them all the metrics"):
        Feed([CURRICULUM, CURRICULUM], Progress(), 0, 1, 1)
