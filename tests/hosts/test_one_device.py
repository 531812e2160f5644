"""One device under variables and process groups that describe other jobs. `strategy="auto"` is the oracle."""

import importlib
import os
import signal
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
from lightning.fabric import Fabric
from lightning.pytorch.utilities.rank_zero import rank_zero_only
from support.fitting import Task, adamw, assert_close, assert_matches_ddp, fit
from support.models import MLP, ConvNet, Llama
from support.ranks import on_ranks, rank
from support.recipes import recipe_file, speed_run  # noqa: F401
from support.runs import weights
from torch.utils.data import DataLoader

from speed_strategy.hosts.thread_count import is_chosen
from speed_strategy.lightning import TokenDropping

TORCHRUN = {"TORCHELASTIC_RUN_ID": "a", "WORLD_SIZE": "4", "LOCAL_WORLD_SIZE": "2", "GROUP_RANK": "1"}
SLURM = {"SLURM_JOB_ID": "7", "SLURM_JOB_NAME": "train", "SLURM_NTASKS": "4", "SLURM_NTASKS_PER_NODE": "2"}
VARIABLES = {
    "node": {"NODE_RANK": "1"},
    "local": {"LOCAL_RANK": "1"},
    "global": {"RANK": "1", "WORLD_SIZE": "2"},
    "torchrun": TORCHRUN | {"RANK": "3", "LOCAL_RANK": "1"},
    "srun": SLURM | {"SLURM_STEP_ID": "0", "SLURM_PROCID": "3", "SLURM_LOCALID": "1", "SLURM_NODEID": "1"},
    "sbatch": SLURM | {"SLURMD_NODENAME": "a", "SLURM_PROCID": "0", "SLURM_LOCALID": "0", "SLURM_NODEID": "0"},
}


def inherit(monkeypatch, name):
    variables = VARIABLES[name]
    for key, value in variables.items():
        monkeypatch.setenv(key, value)
    # Lightning sets this from the variables as it is imported.
    found = [int(variables[key]) for key in ("RANK", "LOCAL_RANK", "SLURM_PROCID") if key in variables]
    monkeypatch.setattr(rank_zero_only, "rank", [*found, 0][0])


def place_of(runner):
    return [runner.global_rank, runner.local_rank, runner.node_rank, runner.world_size, runner.is_global_zero]


def written(folder):
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file())


def under_trainer(package, strategy, folder):
    """The figures, and all else."""
    pl, facts = importlib.import_module(package), []

    class Module(pl.LightningModule):
        def __init__(self):
            super().__init__()
            torch.manual_seed(rank())
            self.model = ConvNet()

        def configure_optimizers(self):
            return adamw(self.model)

        def training_step(self, batch, _):
            loss = self.model(*self.model.batch(torch.Generator().manual_seed(int(batch) + rank())))
            self.log("loss", loss, sync_dist=True)
            strategy = self.trainer.strategy
            facts.append([*place_of(self.trainer), self.device, self.trainer.distributed_sampler_kwargs])
            facts.append([rank_zero_only.rank, strategy.broadcast(rank()), self.all_gather(rank()).tolist()])
            facts.append([strategy.reduce_boolean_decision(rank() == 0), type(self.trainer.train_dataloader.sampler)])
            return loss

    trainer = pl.Trainer(
        strategy=strategy, accelerator="cpu", devices=1, max_steps=2 + rank(), sync_batchnorm=True,
        logger=pl.loggers.CSVLogger(folder), log_every_n_steps=1, enable_progress_bar=False, enable_model_summary=False,
    )  # fmt: skip
    trainer.fit(Module(), DataLoader(range(8)))
    trainer.save_checkpoint(folder / "saved.ckpt")
    figures = [torch.load(folder / "saved.ckpt")["state_dict"], trainer.callback_metrics]
    return figures, [facts, written(folder), os.environ.get("WORLD_SIZE")]


def under_fabric(package, strategy, folder):
    """It never calls `launch`."""
    fabric = importlib.import_module(package).Fabric(strategy=strategy, accelerator="cpu", devices=1)
    torch.manual_seed(rank())
    bare = MLP()
    model, optimizer = fabric.setup(bare, adamw(bare))
    for index in fabric.setup_dataloaders(DataLoader(range(2 + rank()))):
        optimizer.zero_grad()
        fabric.backward(loss := model(*bare.batch(torch.Generator().manual_seed(int(index)))))
        optimizer.step()
        fabric.barrier()
    fabric.save(folder / "saved.ckpt", {"model": model})
    figures = [fabric.load(folder / "saved.ckpt"), fabric.all_reduce(loss.detach()), fabric.all_gather(loss.detach())]
    facts = [*place_of(fabric), fabric.device, rank_zero_only.rank, fabric.broadcast(rank()), written(folder)]
    fabric.strategy.teardown()
    return figures, [facts, os.environ.get("WORLD_SIZE")]


PACKAGES = {
    "lightning.pytorch": under_trainer,
    "pytorch_lightning": under_trainer,
    "lightning.fabric": under_fabric,
    "lightning_fabric": under_fabric,
}


def assert_matches_auto(package, folder):
    expected, actual = (PACKAGES[package](package, name, folder / name) for name in ("auto", "speed"))
    assert_close(actual[0], expected[0])
    assert actual[1] == expected[1]


@pytest.mark.parametrize("package", PACKAGES)
@pytest.mark.parametrize("variables", VARIABLES)
def test_launchers_variables_change_nothing(package, variables, monkeypatch, tmp_path):
    pytest.importorskip(package)
    inherit(monkeypatch, variables)
    assert_matches_auto(package, tmp_path)


def test_a_process_group_of_the_scripts_is_left_alone(tmp_path):
    """The ranks train on other data for other lengths, so any collective would mix them up or hang."""

    def run():
        for package in "lightning.pytorch", "lightning.fabric":
            assert_matches_auto(package, tmp_path / f"{package} {rank()}")
        dropping = TokenDropping({"start": 4, "end": 12, "steps": 4, "multiple_of": 2})
        fit(Task(lambda: Llama(layers=3)), "speed", devices=1, max_steps=1 + rank(), callbacks=[dropping])
        total = torch.ones(())
        dist.all_reduce(total)
        return total.item()

    assert on_ranks(2, run) == [2, 2]


def test_one_device_on_each_of_two_nodes_trains_together():
    def run():
        os.environ.update(NODE_RANK=str(rank()), LOCAL_RANK="0")
        assert_matches_ddp(Task, devices=1, num_nodes=2, max_steps=2)
        fabric = Fabric(strategy="speed", accelerator="cpu", devices=1, num_nodes=2)
        fabric.launch()
        return fabric.all_gather(fabric.global_rank).tolist()

    assert on_ranks(2, run) == [[0, 1], [0, 1]]


@pytest.mark.skipif(not hasattr(signal, "SIGUSR1"), reason="needs SLURM's signal")
def test_slurms_signal_saves_and_requeues(monkeypatch, tmp_path):
    class Signalled(Task):
        def on_train_batch_end(self, *_):
            if self.global_step == 2:
                signal.raise_signal(signal.SIGUSR1)

    inherit(monkeypatch, "srun")
    with patch("lightning.pytorch.trainer.connectors.signal_connector.call", return_value=0) as call:
        fit(Signalled(), "speed", max_steps=3, default_root_dir=tmp_path)
    call.assert_called_once_with(["scontrol", "requeue", "7"])
    assert torch.load(tmp_path / "hpc_ckpt_1.ckpt")["global_step"] == 2


def test_a_lone_rank_leaves_cores_to_the_launchers_other_processes(monkeypatch):
    inherit(monkeypatch, "torchrun")
    monkeypatch.setattr("speed_strategy.hosts.thread_count._chosen_in_code", lambda _: False)
    for name in "OMP_NUM_THREADS", "MKL_NUM_THREADS":
        monkeypatch.delenv(name, raising=False)
    assert is_chosen([], ranks_on_host=1) and not is_chosen([], ranks_on_host=2)


@pytest.mark.parametrize("variables", ["node", "local", "global", "sbatch"])
def test_a_recipe_on_one_device_is_its_own_first_rank(speed_run, variables):  # noqa: F811
    assert speed_run("name=plain")[0] == 0
    with pytest.MonkeyPatch.context() as monkeypatch:
        inherit(monkeypatch, variables)
        assert speed_run()[0] == 0
        assert rank_zero_only.rank == 0
    assert weights("tiny-001") == weights("plain-001")
