import copy

import pytest
import torch
import torch.nn.functional as F
from support.analyses import EXPECTED, ROWS, padded
from support.families import VOCABULARY, build
from torch import nn

from speed_strategy import fuse
from speed_strategy.data import DataAnalyzer, ModelLoss, SequenceLength, TokenCounts, VocabularyRarity, open_metric

SAMPLES = [[1 + token % (VOCABULARY - 1) for token in row] for row in ROWS[:12]]


def values(folder, dataset, function, **options):
    options |= {"metric_names": ["m"], "metric_functions": [function], "progress": False}
    DataAnalyzer(dataset, save_path=folder, **options).run_map_reduce()
    return open_metric(folder, "m").values.tolist()


class Bigrams(nn.Sequential):
    def __init__(self, wrap=lambda logits: logits):
        super().__init__(nn.Embedding(VOCABULARY, VOCABULARY), nn.Dropout(0.5))
        self.wrap, self.shapes = wrap, []

    def forward(self, ids):
        self.shapes.append(ids.shape)
        return self.wrap(super().forward(ids))

    def loss(self, row):
        return F.cross_entropy(self[0].weight[row[:-1]], torch.tensor(row[1:])).item()


@pytest.mark.parametrize(
    ("batch", "pad_id"),
    [
        (padded(), 0),
        (padded().flip(1).numpy(), 0),
        ((padded(), torch.zeros(200)), 0),
        (padded().masked_fill(padded() == 0, -100), -100),
        ({"input_ids": padded().clamp(min=1), "attention_mask": (padded() != 0).long()}, None),
    ],
)
def test_padding_does_not_count(batch, pad_id):
    counts = TokenCounts(pad_id=pad_id)(batch)
    assert counts.tolist() == EXPECTED["token_counts"][: len(counts)]
    assert counts.sum() == sum(EXPECTED["seqlen"])
    assert SequenceLength(pad_id=pad_id)(batch).tolist() == EXPECTED["seqlen"]
    assert VocabularyRarity(counts, pad_id=pad_id)(batch).tolist() == EXPECTED["vocab_rarity"]


@pytest.mark.parametrize("batch_size", [1, 5])
def test_an_empty_sample_scores_zero(tmp_path, batch_size):
    dataset = [[], [1, 2], [], [2, 2, 0], [0]]
    assert values(tmp_path, dataset, SequenceLength(pad_id=0), batch_size=batch_size) == [0, 2, 0, 2, 0]
    # -100 ln(1/4) is 139, and -100 ln(3/4) is 29.
    assert values(tmp_path, dataset, VocabularyRarity(pad_id=0), batch_size=batch_size) == [0, 168, 0, 58, 0]
    model = Bigrams()
    expected = [0, model.loss([1, 2]), 0, model.loss([2, 2, 0]), 0]
    assert values(tmp_path, dataset, ModelLoss(model), batch_size=batch_size) == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize(("family", "fused"), [("gpt2", False), ("llama", False), ("llama", True)])
def test_loss_is_the_models_own_on_each_sample_alone(tmp_path, family, fused):
    model = build(family)
    plain = copy.deepcopy(model).eval()
    expected = [plain(torch.tensor([row]), labels=torch.tensor([row])).loss.item() for row in SAMPLES]
    if fused:
        fuse(model)
    assert values(tmp_path, SAMPLES, ModelLoss(model), batch_size=5) == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("wrap", [lambda x: x, lambda x: (x, None), lambda x: {"logits": x}])
def test_long_samples_are_scored_in_bounded_pieces_and_the_model_is_left_as_it_was(tmp_path, wrap):
    model = Bigrams(wrap)
    model[0].eval()
    losses = values(tmp_path, SAMPLES, ModelLoss(model, context_length=8, max_tokens=20), batch_size=12)
    assert losses == pytest.approx([model.loss(row) for row in SAMPLES], abs=1e-5)
    assert max(shape[1] for shape in model.shapes) == 8
    assert max(shape.numel() for shape in model.shapes) <= 20
    assert [module.training for module in model.modules()] == [True, False, True]


def test_a_loss_is_reused_unless_the_weights_or_the_users_forward_may_have_changed(tmp_path):
    def computed(model):
        options = {"metric_names": ["m"], "metric_functions": [ModelLoss(model)], "save_path": tmp_path}
        return bool(DataAnalyzer(torch.tensor([row[:4] for row in SAMPLES]), **options).run_map_reduce())

    model, own = nn.Embedding(VOCABULARY, VOCABULARY), Bigrams()
    assert [computed(model), computed(model)] == [True, False]
    nn.init.normal_(model.weight)
    assert [computed(model), computed(own), computed(own)] == [True, True, True]


@pytest.mark.parametrize(
    ("dataset", "function", "message"),
    [
        (["some text"], SequenceLength, "Tokenize the dataset"),
        (torch.zeros(3, 4), SequenceLength, "integer token ids .* but got float32"),
        ([(7, [1, 2])], SequenceLength, "integer token ids"),
        ([{"tokens": [1]}], SequenceLength, r"reads 'input_ids', but the keys are \['tokens'\]"),
        ([[1, -100]], VocabularyRarity, "Token id -100 .* give it as pad_id"),
        ([[2**40]], VocabularyRarity, "Token id 1099511627776"),
        ([[1, 5]], lambda: VocabularyRarity([1, 1]), "a count for every id"),
        ([[1]], lambda: VocabularyRarity([0.5, 0.5]), "a whole number from 0"),
        ([[1, VOCABULARY]], lambda: ModelLoss(build("gpt2")), "the model's own tokenizer"),
        ([[1, 2]], lambda: ModelLoss(Bigrams(lambda x: x.sum(1))), r"returned shape \[1, 67\]"),
        ([[1, 2]], lambda: ModelLoss(Bigrams(lambda x: {"scores": x})), "returned a dict without them"),
        ([[1, 2]], lambda: ModelLoss(Bigrams(lambda x: x * torch.nan)), "is NaN for sample 0"),
        ([[1, 2]], lambda: ModelLoss(Bigrams(), max_tokens=0), "at least 1"),
    ],
)
def test_what_a_metric_cannot_measure_is_named(tmp_path, dataset, function, message):
    with pytest.raises(ValueError, match=message):
        values(tmp_path, dataset, function())


@pytest.mark.parametrize("collate_fn", [None, torch.utils.data.default_collate])
@pytest.mark.parametrize("mask", [torch.ones(1), torch.ones(2, 2)])
def test_a_mask_of_another_shape_is_named(tmp_path, mask, collate_fn):
    dataset = [{"input_ids": torch.tensor([1, 2]), "attention_mask": mask}]
    with pytest.raises(ValueError, match="needs an attention_mask of the shape of input_ids"):
        DataAnalyzer(dataset, metric_names=["seqlen"], collate_fn=collate_fn, save_path=tmp_path).run_map_reduce()
