"""How the ranks find each other. The Trainer's strategy shares this with Fabric's."""

import os
from functools import partial
from typing import Any

import torch.distributed as dist
from lightning.fabric import Fabric
from lightning.fabric.plugins.collectives.torch_collective import default_pg_timeout
from lightning.fabric.plugins.environments import LightningEnvironment, SLURMEnvironment
from lightning.fabric.strategies import DDPStrategy
from lightning.fabric.utilities.distributed import _init_dist_connection
from torch import Tensor

from speed_strategy.fabric.one_device import MayBeAlone, being_made, note_other_processes
from speed_strategy.hosts import thread_count
from speed_strategy.hosts.environment import set_for_run
from speed_strategy.hosts.interfaces import gloo_variables
from speed_strategy.hosts.launchers import find_mpirun, in_batch_script
from speed_strategy.hosts.meeting import meet


class LaunchingStrategy(MayBeAlone, DDPStrategy):
    @property
    def launcher(self) -> Any:
        return about_to_launch(self, super().launcher)

    def _configure_launcher(self) -> None:
        if not self.is_alone:
            check_launcher(self)
            super()._configure_launcher()
            return
        note_other_processes()
        if (fabric := being_made(Fabric.__init__)) is not None:
            # Fabric insists on `launch` under every `DDPStrategy`. All that it does here is to choose the device.
            fabric._validate_launched = self.setup_environment

    def _set_world_ranks(self) -> None:
        if not self.is_alone:
            super()._set_world_ranks()

    def _setup_distributed(self) -> None:
        if not self.is_alone:
            self._set_world_ranks()
            connect(self)
            super()._setup_distributed()

    def all_reduce(self, tensor: Tensor, group: Any = None, reduce_op: Any = "mean") -> Tensor:
        return tensor if self.is_alone else super().all_reduce(tensor, group, reduce_op)


def about_to_launch(strategy: Any, launcher: Any) -> Any:
    """Lightning looks up its launcher just before it uses it, and calls nothing else of a strategy's then."""
    if launcher is not None and strategy.root_device.type == "cpu":
        vars(launcher).setdefault("launch", partial(_launch_keeping_threads, launcher))
    return launcher


def _launch_keeping_threads(launcher: Any, /, *args: Any, **kwargs: Any) -> Any:
    with thread_count.keeping_chosen():
        return type(launcher).launch(launcher, *args, **kwargs)


def check_launcher(strategy: Any) -> None:
    """Refuse what would wait for ranks that never come, or start each of them several times."""
    environment, ranks = strategy.cluster_environment, strategy.num_processes * strategy.num_nodes
    if type(environment) is SLURMEnvironment and environment.world_size() > 1 and in_batch_script():
        raise RuntimeError(
            f"This SLURM job has {environment.world_size()} tasks, but its script started this process without srun, "
            "so the other ranks would never come. Put srun before the command, in place of any mpirun."
        )
    starts_ranks = type(environment) is LightningEnvironment and not environment.creates_processes_externally
    if starts_ranks and (mpirun := find_mpirun()) and mpirun.ranks == ranks and "NODE_RANK" not in os.environ:
        raise RuntimeError(
            f"mpirun has started {ranks} ranks, but Lightning finds them only through mpi4py, and would take each for "
            "the first. Install it, for the MPI that this mpirun is from: pip install mpi4py. If each process is "
            "meant to be a job of its own, set NODE_RANK=0."
        )


def connect(strategy: Any) -> None:
    """Make the process group, unless Lightning's launcher has started all ranks, and so on this host."""
    environment, device = strategy.cluster_environment, strategy.root_device
    # Lightning and the user's code may make gloo groups at any time in a run, also in a second one.
    set_for_run(**gloo_variables())
    if dist.is_initialized() or (strategy.num_nodes == 1 and type(environment) is LightningEnvironment):
        return
    timeout = strategy._timeout or default_pg_timeout
    place = environment.global_rank(), environment.world_size()
    store = meet(environment.main_address, environment.main_port, *place, timeout)
    set_for_run(**gloo_variables())
    _init_dist_connection(
        environment,
        strategy._get_process_group_backend(),
        timeout=timeout,
        store=store,
        device_id=None if device.type == "cpu" else device,
    )
