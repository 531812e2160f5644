"""A user's own module around a model that transformers has quantised with bitsandbytes, with peft's adapters."""

import pytest
import torch
from support.cases import slow
from support.fitting import Task, assert_close, fit, oracle
from support.live_ranks import on_live_ranks
from support.saving import SaveAt, strategy
from support.tiny_models import tiny_model

pytest.importorskip("accelerate")
bnb = pytest.importorskip("bitsandbytes")
peft, transformers = pytest.importorskip("peft"), pytest.importorskip("transformers")
FORMATS = {
    "4 bits": {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True},
    "4 bits in floats": {"load_in_4bit": True, "bnb_4bit_quant_storage": torch.float32},
    "4 bits when moved": {"load_in_4bit": True},
    "8 bits": {"load_in_8bit": True},
}


class Adapted(torch.nn.Module):
    def __init__(self, folder, format):
        super().__init__()
        config = transformers.BitsAndBytesConfig(**FORMATS[format])
        base = transformers.AutoModelForCausalLM.from_pretrained(folder, quantization_config=config, device_map="cpu")
        if format == "4 bits when moved":
            base.model.layers[0].mlp.up_proj = layer = bnb.nn.Linear4bit(32, 64, bias=False)
            layer.weight.data = torch.linspace(-0.1, 0.1, 32 * 64).view(64, 32)
        self.model = peft.get_peft_model(base.train(), peft.LoraConfig(r=2, target_modules="all-linear"))

    def batch(self, generator):
        return (torch.randint(64, (2, 8), generator=generator),)

    def forward(self, ids):
        return self.model(input_ids=ids, labels=ids, use_cache=False).loss


def adamw(model):
    return torch.optim.AdamW([param for param in model.parameters() if param.requires_grad], lr=1e-2, eps=1e-4)


@pytest.mark.parametrize(
    ("format", "setup", "options", "precision"),
    [
        ("4 bits", "speed", {"save_frozen": False}, "bf16-mixed"),
        ("4 bits when moved", "stage 3", {"checkpoint": "sharded"}, "32-true"),
        slow("4 bits", "stage 3", {"checkpoint": "sharded"}, "32-true"),
        slow("4 bits", "speed_stage_1", {}, "32-true"),
        slow("4 bits", "speed", {"stage": "auto"}, "32-true"),
        slow("4 bits", "stage 3", {"checkpoint": "single", "activation_checkpointing": True}, "32-true"),
        slow("4 bits in floats", "speed", {}, "bf16-mixed"),
        slow("4 bits in floats", "stage 3", {"checkpoint": "sharded"}, "32-true"),
        slow("8 bits", "speed", {}, "32-true"),
        slow("8 bits", "stage 3", {"save_frozen": False}, "bf16-mixed"),
    ],
)
def test_it_trains_and_resumes_as_under_ddp(format, setup, options, precision, tmp_path):
    tiny_model("llama", 64).save_pretrained(tmp_path / "base")

    def run():
        def trained(strategy, **more):
            task = Task(lambda: Adapted(tmp_path / "base", format), adamw)
            task.strict_loading = False  # Under DDP too, bitsandbytes refuses the keys that it has saved.
            weights = fit(task, strategy, max_steps=4, precision=precision, **more).state_dict()
            return {name: value.nan_to_num() for name, value in weights.items()}  # Packed bytes may read as NaN.

        path, tolerance = tmp_path / "saved.ckpt", 1e-5 if precision == "32-true" else 1e-2
        expected = trained(oracle())
        assert_close(whole := trained(strategy(setup, **options), callbacks=[SaveAt(path, 2)]), expected, tolerance)
        if format != "4 bits when moved":  # Lightning loads a checkpoint before it moves the model.
            assert_close(trained(strategy(setup, **options), ckpt_path=path), whole)

    on_live_ranks(2, run)
