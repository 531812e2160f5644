"""Models that no rank could hold in full: building, loading, keeping in files, and ending."""

import os
import resource
import signal
from functools import partial
from pathlib import Path
from unittest.mock import patch

import peft
import psutil
import pytest
import torch
from safetensors.torch import save_file
from support.families import build
from support.fitting import BEYOND_STAGE_2, Task, adamw, assert_close, fit, make_trainer, oracle, speed, stage_3
from support.live_ranks import on_live_ranks
from support.models import MLP, Llama
from support.ranks import on_ranks, outcomes_on_ranks
from support.tiny_models import tiny_model
from torch import nn

from speed_strategy import load_safetensors
from speed_strategy.zero.params import init

IN_A_FILE = BEYOND_STAGE_2["stage 3, all in a file"]


class BuiltLate(Task):
    def __init__(self, model):
        super().__init__(nn.Identity)
        self.build = model

    def configure_model(self):
        if isinstance(self.model, nn.Identity):
            torch.manual_seed(self.global_rank)
            self.model = self.build()


def on_meta(model):
    with torch.device("meta"):
        return model()


def test_model_built_in_configure_model_is_the_one_that_ddp_builds():
    def run():
        assert_close(*(fit(BuiltLate(Llama), s, max_steps=3).state_dict() for s in (stage_3(), oracle())))

    on_live_ranks(2, run)


def test_meta_model_gets_the_same_weights_at_every_world_size():
    class Unchanged(BuiltLate):
        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0)

    def run():
        task = fit(Unchanged(partial(on_meta, Llama)), stage_3(), max_steps=1)
        llama = task.model.llama
        assert llama.lm_head.weight is llama.model.embed_tokens.weight
        assert_close(llama.model.rotary_emb.inv_freq, Llama().llama.model.rotary_emb.inv_freq, 0)
        assert 0.015 < llama.model.layers[1].mlp.up_proj.weight.std() < 0.025
        return task.state_dict()

    first, *others = (result for ranks in (1, 2, 3) for result in on_live_ranks(ranks, run))
    assert_close(others, [first] * 5, 0)


def test_only_the_meta_part_of_a_model_is_initialised():
    def partly():
        model = MLP()
        model.head.weight = nn.Parameter(torch.empty(1, 33, device="meta"))
        model.head.bias.data.fill_(7)
        return model

    task = fit(Task(partly, lambda model: torch.optim.SGD(model.parameters(), 0)), speed(), max_steps=1)
    assert task.model.head.bias == 7 and 0 < task.model.head.weight.abs().max() < 0.2


def test_meta_tensor_that_nothing_initialises_is_an_error_that_names_it():
    with pytest.raises(ValueError, match=r"model\.gain is on the meta device, and nothing gives it values"):
        fit(Task(partial(on_meta, MLP)), speed())


def test_checkpoint_loads_into_a_meta_model(tmp_path):
    def run():
        first = fit(Task(Llama), stage_3(), max_steps=2)
        first.trainer.save_checkpoint(tmp_path / "two.ckpt")
        resumed = fit(BuiltLate(partial(on_meta, Llama)), stage_3(), tmp_path / "two.ckpt", max_steps=4)
        assert_close(resumed.state_dict(), fit(Task(Llama), stage_3(), max_steps=4).state_dict(), 0)

    on_live_ranks(2, run)


def mixtral():
    """Its files have a tensor for each expert, which are fused as they load."""
    model = Llama()
    model.llama = tiny_model("mixtral", model.llama.config.vocab_size).train()
    return model


@pytest.mark.parametrize(
    ("make", "how"), [(Llama, "from_pretrained"), (Llama, "load_safetensors"), (mixtral, "load_safetensors")]
)
def test_pretrained_weights_load_in_configure_model(make, how, tmp_path):
    saved = make()
    saved.llama.save_pretrained(tmp_path, max_shard_size="20KB")

    def loaded():
        model = on_meta(make)
        if how == "from_pretrained":
            model.llama = type(model.llama).from_pretrained(tmp_path).train()
        else:
            load_safetensors(model.llama, tmp_path)
        return model

    def run():
        actual = fit(BuiltLate(loaded), stage_3(), max_steps=2)
        assert_close(actual.state_dict(), fit(Task(lambda: saved), oracle(), max_steps=2).state_dict())

    on_live_ranks(2, run)


def test_safetensors_without_the_base_models_prefix(tmp_path):
    source, target = build("gpt2"), build("gpt2")
    source.transformer.save_pretrained(tmp_path)
    load_safetensors(target, tmp_path)
    assert_close(target.state_dict(), source.state_dict(), 0)


def test_bad_safetensors_are_refused_before_anything_is_changed(tmp_path):
    layer, file = nn.Linear(2, 3), tmp_path / "model.safetensors"
    before = {name: tensor.clone() for name, tensor in layer.state_dict().items()}
    with pytest.raises(FileNotFoundError, match="neither a safetensors file nor a folder"):
        load_safetensors(layer, tmp_path)
    save_file({"weight": torch.ones(3, 2)}, file)
    with pytest.raises(ValueError, match="lacks bias and 0 more"):
        load_safetensors(layer, tmp_path)
    save_file({"weight": torch.ones(3, 2), "bias": torch.ones(4)}, file)
    with pytest.raises(ValueError, match=r"bias has shape \(3,\), but \(4,\) in"):
        load_safetensors(layer, file)
    file.write_bytes(file.read_bytes()[:-1])
    with pytest.raises(ValueError, match=r"model\.safetensors is not a complete safetensors file"):
        load_safetensors(layer, file)
    assert_close(layer.state_dict(), before, 0)


@pytest.mark.parametrize("ranks", [1, 2])
def test_large_model_ends_with_weights_in_files_and_state_that_can_be_saved(ranks, tmp_path):
    def run():
        expected = fit(BuiltLate(Llama), oracle(), max_steps=3)
        with patch.object(init, "_SMALL_MODEL", 0):
            task = fit(BuiltLate(Llama), speed(**IN_A_FILE | {"nvme_path": tmp_path / "nvme"}), max_steps=3)
            task.trainer.save_checkpoint(tmp_path / "end.ckpt")
            assert any("nvme/speed-" in region.path for region in psutil.Process().memory_maps())
            assert_close(task.state_dict(), expected.state_dict())
            state = torch.load(tmp_path / "end.ckpt")["optimizer_states"][0]["state"]
            assert_close(state, expected.trainer.optimizers[0].state_dict()["state"])
            if ranks > 1:
                with pytest.raises(RuntimeError, match="state has stayed sharded"):
                    task.trainer.optimizers[0].state_dict()
            assert_close(*(fit(t, s, max_steps=2).state_dict() for t, s in ((task, stage_3()), (expected, oracle()))))

    on_ranks(ranks, run)
    assert list((tmp_path / "nvme").iterdir()) == []


def test_model_that_a_failed_run_left_in_files_resumes(tmp_path):
    class Fails(BuiltLate):
        fails = True

        def on_train_batch_start(self, batch, index):
            if index == 2 and self.fails:
                self.trainer.save_checkpoint(tmp_path / "last.ckpt")
                raise KeyError

    def run():
        task = Fails(MLP)
        with patch.object(init, "_SMALL_MODEL", 0), pytest.raises(KeyError):
            fit(task, stage_3())
        task.fails = False
        resumed = fit(task, stage_3(), tmp_path / "last.ckpt", max_steps=4)
        assert_close(resumed.state_dict(), fit(BuiltLate(MLP), stage_3(), max_steps=4).state_dict(), 0)

    on_ranks(2, run)


def test_lora_on_the_meta_device_starts_as_the_identity():
    def adapted():
        model = Llama()
        model.llama = peft.get_peft_model(model.llama, peft.LoraConfig(target_modules=["q_proj"]))
        return model

    task = fit(Task(partial(on_meta, adapted), lambda m: torch.optim.SGD(m.parameters(), 0)), speed(), max_steps=1)
    assert [bool(param.any()) for name, param in task.named_parameters() if "lora" in name] == [True, False] * 2


def test_offload_refuses_an_optimizer_that_may_count_its_calls(tmp_path):
    task = Task(MLP, lambda model: type("Own", (torch.optim.SGD,), {})(model.parameters()))
    with pytest.raises(ValueError, match="which Own may count as several steps"):
        fit(task, speed(offload_optimizer=True, nvme_path=tmp_path, elementwise_optimizer=True))


class Wide(nn.Sequential):
    def __init__(self):
        super().__init__(*(nn.Linear(1024, 1024, bias=False) for _ in range(64)))

    def batch(self, generator):
        return (torch.randn(1, 1024, generator=generator),)

    def forward(self, hidden):
        for layer in self:
            hidden = hidden + 0.1 * layer(hidden)
        return hidden.square().mean()


@pytest.mark.parametrize("model", [Wide, partial(on_meta, Wide)], ids=["configure_model", "meta"])
def test_no_rank_ever_holds_the_full_weights(model):
    def run():
        fit(BuiltLate(MLP), speed(**IN_A_FILE), max_steps=1)
        before = psutil.Process().memory_info().rss
        fit(BuiltLate(model), speed(**IN_A_FILE), max_steps=1)
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 - before

    weight_bytes = 64 * 1024 * 1024 * 4
    assert max(on_ranks(2, run)) < weight_bytes / 2


def test_unusable_nvme_path_is_an_error_with_the_path_and_the_bytes(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(OSError, match=rf"needs 29,320 bytes in {tmp_path}/file/below, but can't write them"):
        fit(Task(), speed(offload_optimizer=True, nvme_path=tmp_path / "file" / "below"))
    full = os.statvfs_result((1,) * 3 + (0,) * 7)
    with patch("os.statvfs", lambda path: full), pytest.raises(OSError, match="only 0 are free"):
        fit(Task(), speed(offload_optimizer=True, nvme_path=tmp_path))


def test_disk_that_fills_up_is_an_error_with_the_path_and_loses_no_weights(tmp_path):
    def run():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))
        for options, precision in ({}, "32-true"), ({}, "bf16-mixed"), (IN_A_FILE, "32-true"):
            task = Task()
            with pytest.raises(OSError, match=f"bytes in {tmp_path}, but can't write them"):
                fit(task, speed(**options | {"offload_optimizer": True, "nvme_path": tmp_path}), precision=precision)
            assert_close(task.state_dict(), Task().state_dict(), 0)

    on_ranks(1, run)


def test_runs_share_a_folder_and_a_killed_one_leaves_nothing(tmp_path):
    class Killed(Task):
        def on_train_batch_end(self, *_):
            options = IN_A_FILE | {"nvme_path": tmp_path}
            other = Task(MLP, adamw)
            make_trainer(speed(**options), max_steps=2).fit(other)
            if self.global_step == 2:
                assert_close(self.loss(9), other.model(*other.model.batch(torch.Generator().manual_seed(9000))), 0)
                os.kill(os.getpid(), signal.SIGKILL)

    outcomes = outcomes_on_ranks(1, lambda: fit(Killed(), speed(**IN_A_FILE | {"nvme_path": tmp_path})))
    assert outcomes == [(False, "died with status -9")]
    assert list(Path(tmp_path).iterdir()) == []
