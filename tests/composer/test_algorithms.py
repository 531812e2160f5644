"""Every algorithm and monitor that Composer ships, beside `Speed`. docs/guides/composer.md has the table."""

import re
from functools import partial
from pathlib import Path
from types import MethodType

import pytest
import torch
from composer import algorithms as A
from composer import callbacks
from composer.core import Algorithm
from composer.models import ComposerClassifier, HuggingFaceModel
from PIL import Image
from support.cases import slow
from support.composing import MixedPrecisionCPU, Task, assert_matches_ddp, fit, loader, logged, make_trainer, speed
from support.fitting import assert_close
from support.live_ranks import on_live_ranks
from support.models import Llama
from support.ranks import on_ranks, rank
from torch import nn
from torch.utils.data import TensorDataset
from torchvision import transforms
from torchvision.datasets import VisionDataset
from torchvision.models.resnet import Bottleneck

BOTH = ["stage 2", "stage 3"]


class Pictures(VisionDataset):
    def __init__(self):
        super().__init__("", transform=transforms.Compose([transforms.ToTensor()]))
        self.pixels = torch.randint(256, (32, 12, 12, 3), generator=torch.Generator().manual_seed(0), dtype=torch.uint8)

    def __len__(self):
        return len(self.pixels)

    def __getitem__(self, index):
        return self.transform(Image.fromarray(self.pixels[index].numpy())), index % 4


class Classifier(ComposerClassifier):
    """It has a layer for each kind of surgery. Its activations are smooth, so that rounding can't flip one."""

    def __init__(self):
        torch.manual_seed(rank())
        block = Bottleneck(16, 4)
        block.relu = nn.Tanh()
        layers = [
            nn.Conv2d(3, 16, 3, padding=1), nn.GroupNorm(2, 16), nn.Tanh(), nn.Conv2d(16, 16, 3, stride=2), block,
            nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, 16), nn.LayerNorm(16), nn.Dropout(0.1),
            nn.Linear(16, 4),
        ]  # fmt: skip
        super().__init__(nn.Sequential(*layers), num_classes=4)

    def dataset(self):
        return Pictures()


class Numbers(Task):
    """NoOpModel wants (input, target) batches."""

    def dataset(self):
        return TensorDataset(torch.zeros(32), torch.arange(32) % 2)


def gpt2_for_alibi():
    """Alibi's surgery on attention fits only transformers 4. This keeps its other half, and adds a bias of its kind."""
    from composer.algorithms.alibi.attention_surgery_functions import policy_registry, utils
    from transformers.models.gpt2.modeling_gpt2 import GPT2Attention, GPT2Config, GPT2LMHeadModel

    def biased(self, hidden, *args, attention_mask=None, **kwargs):
        length = hidden.shape[1]
        mask = self.alibi[..., :length] + torch.full((length, length), -torch.inf).triu(1)
        return GPT2Attention.forward(self, hidden, attention_mask=mask)

    def convert(module, module_index, max_sequence_length):
        module.forward = MethodType(biased, module)
        return utils.register_alibi(module, module.num_heads, max_sequence_length, causal=True)

    policy_registry[GPT2Attention] = convert
    return GPT2LMHeadModel(GPT2Config(vocab_size=61, n_embd=16, n_layer=2, n_head=2, n_positions=32, eos_token_id=0))


class Text(HuggingFaceModel):
    def __init__(self, kind="llama"):
        from transformers import BertConfig, BertForMaskedLM

        torch.manual_seed(rank())
        sizes = {"vocab_size": 61, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
        models = {
            "llama": lambda: Llama().llama,
            "bert": lambda: BertForMaskedLM(BertConfig(**sizes, intermediate_size=24, max_position_embeddings=32)),
            "positions": gpt2_for_alibi,
        }
        super().__init__(models[kind]())

    def dataset(self):
        rows = (torch.arange(32)[:, None] * 7 + torch.arange(24)) % 61
        return [{"input_ids": row, "labels": row, "attention_mask": torch.ones_like(row)} for row in rows]


def one_group(model):
    """Surgery needs the parameters that it replaces in one group."""
    from composer.optim import DecoupledAdamW

    return DecoupledAdamW(model.parameters(), 3e-3, eps=1e-3)


MATCHING = {
    "Alibi": (partial(Text, "positions"), partial(A.Alibi, 24, 0.5)),
    "AugMix": (Classifier, A.AugMix),
    "BlurPool": (Classifier, partial(A.BlurPool, min_channels=4)),
    "ChannelsLast": (Classifier, A.ChannelsLast),
    "ColOut": (Classifier, A.ColOut),
    "CutMix": (Classifier, partial(A.CutMix, interpolate_loss=True)),
    "CutOut": (Classifier, A.CutOut),
    "EMA": (Classifier, partial(A.EMA, half_life="2ba")),
    "Factorize": (Classifier, partial(A.Factorize, min_channels=16, min_features=16, latent_features=2)),
    "GatedLinearUnits": (partial(Text, "bert"), A.GatedLinearUnits),
    "GhostBatchNorm": (Classifier, partial(A.GhostBatchNorm, 4)),
    "GradientClipping": (Classifier, partial(A.GradientClipping, "norm", 0.1)),
    "LabelSmoothing": (Classifier, A.LabelSmoothing),
    "LayerFreezing": (Classifier, partial(A.LayerFreezing, 0.0, 0.8)),
    "MixUp": (Classifier, partial(A.MixUp, interpolate_loss=True)),
    "NoOpModel": (Numbers, A.NoOpModel),
    "ProgressiveResizing": (Classifier, partial(A.ProgressiveResizing, initial_scale=0.7, size_increment=1)),
    "RandAugment": (Classifier, A.RandAugment),
    "SelectiveBackprop": (Classifier, partial(A.SelectiveBackprop, start=0.0, interrupt=0)),
    "SeqLengthWarmup": (Text, partial(A.SeqLengthWarmup, 0.7, max_seq_length=24)),
    "SqueezeExcite": (Classifier, partial(A.SqueezeExcite, 4, min_channels=16)),
    "StochasticDepth": (Classifier, partial(A.StochasticDepth, "ResNetBottleneck", "sample", drop_rate=0.3)),
    "SWA": (Classifier, partial(A.SWA, "0.3dur", "0.8dur", update_interval="1ba")),
    "WeightStandardization": (Classifier, A.WeightStandardization),
}
TESTED_BELOW = {"GyroDropout", "LowPrecisionGroupNorm", "LowPrecisionLayerNorm", "SAM"}


def test_every_shipped_algorithm_is_tested_and_in_the_manual():
    shipped = {name for name, kind in vars(A).items() if isinstance(kind, type) and issubclass(kind, Algorithm)}
    assert shipped == MATCHING.keys() | TESTED_BELOW
    manual = (Path(__file__).parents[2] / "docs/guides/composer.md").read_text(encoding="utf-8")
    assert shipped <= set(re.findall(r"`(\w+)`", manual))


# These touch only the batch or the loss. The others change the model, its weights or its gradients.
ON_DATA = {"AugMix", "ColOut", "CutMix", "CutOut", "LabelSmoothing", "MixUp", "ProgressiveResizing", "RandAugment"}


@pytest.mark.parametrize(
    ("name", "config"),
    [
        (name, config) if (config == "stage 2") == (name in ON_DATA) else slow(name, config)
        for name in MATCHING
        for config in BOTH
    ],
)
def test_algorithm_gives_ddp_s_result_before_or_after_speed(name, config):
    make_task, make_algorithm = MATCHING[name]

    def options():
        evaluates = make_task is Classifier
        return {"eval_dataloader": loader(Pictures(), 32), "eval_interval": "4ba"} if evaluates else {}

    def run():
        others = lambda: [make_algorithm()]  # noqa: E731
        # By default, Speed comes before every second algorithm and after the rest.
        last = (list(MATCHING).index(name) + BOTH.index(config)) % 2
        assert_matches_ddp(
            config, make_task, others, options=options, last=last, optimizer=one_group, max_duration="6ba"
        )

    on_live_ranks(2, run)


def test_low_precision_norms_follow_ddp():
    def others():
        return [A.LowPrecisionGroupNorm(), A.LowPrecisionLayerNorm()]

    def run():
        options = {"device": MixedPrecisionCPU(), "precision": "amp_bf16", "optimizer": one_group}
        # One step, before a weight can have rounded the other way.
        assert_matches_ddp(BOTH, Classifier, others, tolerance=4e-3, max_duration="1ba", **options)
        kinds = {
            type(m).__name__ for m in make_trainer(Classifier(), [speed(), *others()], **options).state.model.modules()
        }
        assert {"LPGroupNorm", "LPLayerNorm"} <= kinds

    on_live_ranks(2, run)


def test_gyro_dropout_works_on_one_rank_and_fails_at_the_start_on_two_as_under_ddp():
    def others():
        return [A.GyroDropout(sigma=4, tau=2)]

    def fails():
        for algorithms in others(), [speed(), *others()]:
            with pytest.raises(TypeError, match="Surgery is not supported after a module is wrapped"):
                fit(Classifier(), algorithms)

    on_ranks(1, lambda: assert_matches_ddp(BOTH, Classifier, others, max_duration="3ep"))
    on_ranks(2, fails)


def test_sam_gives_ddp_s_result_until_stage_3_which_refuses_it():
    def run():
        configs, options = ["stage 1", "stage 2", "stage 2, reducing"], {"device_train_microbatch_size": 4}
        assert_matches_ddp(configs, others=lambda: [A.SAM(interval=2)], max_duration="4ba", **options)
        for config in "stage 3", "stage 2, state in a file":
            with pytest.raises(ValueError, match=r"Use Speed\(stage=2\) without offload, or remove SAM"):
                make_trainer(Task(), [A.SAM(), speed(config)])

    on_ranks(2, run)


def test_seq_length_warmup_s_trial_pass_leaves_weights_and_gradients_sharded():
    class Look(callbacks.LRMonitor):
        def batch_start(self, state, logger):
            self.kinds = {type(param).__name__ for param in state.model.parameters() if param.ndim > 1}
            self.passes = state.runtime.engine.partition.reducer.passes

    def run():
        warmup = A.SeqLengthWarmup(1.0, max_seq_length=16)
        fit(Text(), [warmup, speed("stage 3")], callbacks=[look := Look()], max_duration="1ba")
        return look.kinds, look.passes

    assert on_live_ranks(2, run) == [({"ShardedParameter"}, 1)] * 2


def test_monitors_report_ddp_s_values():
    def train(algorithms):
        monitors = [callbacks.LRMonitor(), callbacks.OptimizerMonitor(batch_log_interval=2), callbacks.NaNMonitor()]
        monitors += [callbacks.ActivationMonitor("2ba"), callbacks.SpeedMonitor(2), callbacks.RuntimeEstimator()]
        monitors += [callbacks.FreeOutputs()]
        clip = A.GradientClipping("norm", 0.5)
        trainer = fit(
            Text(), [*algorithms, clip], callbacks=monitors, max_duration="4ba", device_train_microbatch_size=4
        )
        rates = logged(trainer, "throughput")
        samples, batches = rates["throughput/samples_per_sec"][-1], rates["throughput/batches_per_sec"][-1]
        assert samples / batches == pytest.approx(16)
        assert rates["throughput/tokens_per_sec"][-1] / samples == pytest.approx(24)
        values = logged(trainer, "l2_norm", "lr-", "loss", "activations", "time/token", "time/sample")
        return {key: value for key, value in values.items() if "kurtosis" not in key}  # That of a scalar is NaN.

    def run():
        expected = train([])
        assert expected["l2_norm/grad/global"] == pytest.approx([0.5, 0.5])
        assert {key.split("/")[1] for key in expected if "l2_norm/" in key} >= {"grad", "moment", "param", "update"}
        for config in BOTH:
            assert_close(train([speed(config)]), expected)

    on_live_ranks(2, run)


def test_export_for_inference_writes_the_trained_model(tmp_path):
    def run():
        path = str(tmp_path / "model.pt")
        export = callbacks.ExportForInferenceCallback("torchscript", path, transforms=[lambda model: model.module])
        fit(task := Classifier(), [speed("stage 3")], callbacks=[export], max_duration="2ba")
        if rank() == 0:
            assert_close(torch.jit.load(path).state_dict(), task.module.state_dict(), 0)

    on_live_ranks(2, run)
