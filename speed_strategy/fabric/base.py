"""What the Trainer's strategy and Fabric's have in common: their options, and how their ranks find each other."""

import multiprocessing
import os
from collections.abc import Iterable
from contextlib import nullcontext
from datetime import timedelta
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from speed_strategy._logging import notice
from speed_strategy.checkpoint import storage
from speed_strategy.checkpoint.builder import require_own_files
from speed_strategy.checkpoint.location import Location
from speed_strategy.config import unknown_name_message
from speed_strategy.deepspeed_config import ConfigLike, configure
from speed_strategy.deepspeed_config.precision import MIXED, GradScaler
from speed_strategy.hosts import thread_count
from speed_strategy.hosts.environment import set_for_run
from speed_strategy.hosts.launchers import find_launch, find_mpirun, in_batch_script
from speed_strategy.hosts.rendezvous import gloo_variables, meet
from speed_strategy.overrides import overriding
from speed_strategy.runtime import PathLike, TrainerInfo

from ._compat import add_worker_seeding, default_timeout, init_dist_connection, lf, precision_argument

_START_METHODS = ("popen", "spawn", "fork", "forkserver")

# Either package's `DDPStrategy` follows among a strategy's bases.
_DDPStrategy: Any = object


class SpeedStrategyBase(_DDPStrategy):
    """On one device it answers as `SingleDeviceStrategy` does.

    A launcher's variables, and a process group that the script has made, then describe other jobs than this one. The
    cluster environment stays in place, since Lightning finds SLURM's signal to requeue through it.
    """

    def __init__(
        self,
        options: dict[str, Any],
        config: ConfigLike | None,
        keywords: Iterable[str],
        *,
        process_group_backend: str | None,
        timeout: timedelta,
        start_method: str,
        **stock: Any,
    ) -> None:
        """`keywords` are the strategy's own, which an unknown option may have been meant for."""
        self.config, self._deepspeed = configure(options, config, keywords)
        if not isinstance(timeout, timedelta):
            raise TypeError(f"timeout must be a datetime.timedelta, but is {timeout!r}.")
        if start_method not in _START_METHODS:
            raise ValueError(unknown_name_message("start_method", str(start_method), _START_METHODS))
        # torch for Windows has no NCCL, which Lightning would ask for on GPUs, and Windows can't fork.
        backend = process_group_backend or (None if dist.is_nccl_available() else "gloo")
        method = start_method if start_method in ("popen", *multiprocessing.get_all_start_methods()) else "spawn"
        super().__init__(process_group_backend=backend, timeout=timeout, start_method=method, **stock)

    def _info_for(self, plugin: Any, is_mixed: bool) -> TrainerInfo:
        half = torch.bfloat16 if plugin.precision == "bf16-mixed" else torch.float16
        return TrainerInfo(
            device=self.root_device,
            rank=self.global_rank,
            world_size=self.world_size,
            precision=plugin.precision,
            autocast_dtype=half if is_mixed else None,
            timeout=self._timeout or default_timeout,
        )

    def _has_own_io(self) -> bool:
        return type(self.checkpoint_io) is lf.plugins.TorchCheckpointIO

    def _write_file(self, checkpoint: dict[str, Any], path: PathLike, storage_options: Any) -> None:
        if self._has_own_io() and storage_options is None:
            storage.save_file(checkpoint, Location.of(path))
        else:
            self.checkpoint_io.save_checkpoint(checkpoint, path, storage_options=storage_options)

    # Before any rank starts

    def _settle_precision(self, plugin: Any, mixed: type, owner: str) -> Any:
        """The plugin to train with, given the DeepSpeed config. `mixed` is the stock class for mixed precision."""
        config, given, device = self._deepspeed.precision, precision_argument.get(), self.root_device.type
        if given is None and plugin.precision == "32-true" and config.wanted:
            plugin = mixed(MIXED[config.wanted], device)
        # On a CPU, Lightning has put bf16 in the place of fp16, and has said so.
        stated = "16-mixed" if config.stated and str(given) in ("16", "16-mixed") else plugin.precision
        config.check(stated, f"{owner} has precision={stated!r}")
        if config.loss_scale is not None and type(getattr(plugin, "scaler", None)) is torch.amp.GradScaler:
            if plugin.scaler.is_enabled() and plugin.scaler.state_dict() != torch.amp.GradScaler("cpu").state_dict():
                label = config.source.label("fp16")
                raise ValueError(f"{label} sets the loss scale, but {owner} has a scaler. Keep one.")
            plugin.scaler = GradScaler(device, config.loss_scale)
        return plugin

    def _check_run(self, precision: str) -> None:
        if (device := self.root_device.type) not in ("cpu", "cuda"):
            raise ValueError(f'speed runs on CPUs and CUDA GPUs, not on {device}. Set accelerator="cpu".')
        self.config.check_run(device, self.num_processes * self.num_nodes, precision)
        require_own_files(self.config, None if self._has_own_io() else self.checkpoint_io)

    def _configure_launcher(self) -> None:
        if not self.is_alone:
            self._check_launcher()
            super()._configure_launcher()
        elif (launch := find_launch()) and launch.ranks > 1:  # DDP would refuse this, so it may be a mistake.
            notice(
                f"{launch.launcher} has {launch.ranks} ranks, but with one device each process trains on its own. "
                "To train together, set devices and num_nodes to match.",
                once="alone",
            )

    def _check_launcher(self) -> None:
        """Refuse what would wait for ranks that never come, or start each of them several times."""
        cluster, ranks = self.cluster_environment, self.num_processes * self.num_nodes
        if type(cluster) is lf.plugins.environments.SLURMEnvironment and cluster.world_size() > 1 and in_batch_script():
            raise RuntimeError(
                f"This SLURM job has {cluster.world_size()} tasks, but its script started this process without srun, "
                "so the other ranks would never come. Put srun before the command, in place of any mpirun."
            )
        starts_ranks = self._is_lightnings_cluster() and not cluster.creates_processes_externally
        if starts_ranks and (mpirun := find_mpirun()) and mpirun.ranks == ranks and "NODE_RANK" not in os.environ:
            raise RuntimeError(
                f"mpirun has started {ranks} ranks, but Lightning finds them only through mpi4py, and would take each "
                "for the first. Install it, for the MPI that this mpirun is from: pip install mpi4py. If each process "
                "is meant to be a job of its own, set NODE_RANK=0."
            )

    def _is_lightnings_cluster(self) -> bool:
        return type(self.cluster_environment) is lf.plugins.environments.LightningEnvironment

    # Starting ranks

    @property
    def launcher(self) -> Any:
        """Lightning looks this up just before it launches, and calls nothing else of a strategy's then."""
        launcher: Any = super().launcher
        if launcher is not None and self.root_device.type == "cpu":
            vars(launcher).setdefault("launch", partial(_launch_keeping_threads, launcher))
        return launcher

    def _connect_ranks(self) -> None:
        """Make the process group, unless Lightning's launcher has started all ranks, and so on this host."""
        cluster, device = self.cluster_environment, self.root_device
        # Lightning and the user's code may make gloo groups at any time in a run, also in a second one.
        set_for_run(**gloo_variables())
        if dist.is_initialized() or (self.num_nodes == 1 and self._is_lightnings_cluster()):
            return
        timeout = self._timeout or default_timeout
        store = meet(cluster.main_address, cluster.main_port, cluster.global_rank(), cluster.world_size(), timeout)
        set_for_run(**gloo_variables())
        device_id = None if device.type == "cpu" else device
        init_dist_connection(
            cluster, self._get_process_group_backend(), timeout=timeout, store=store, device_id=device_id
        )

    # The ranks that split a sequence take the same batches.

    @property
    def replicas(self) -> int:
        return self.num_processes * self.num_nodes // self.config.sequence_parallel

    @property
    def distributed_sampler_kwargs(self) -> Any:
        replica = self.global_rank // self.config.sequence_parallel
        return None if self.is_alone else {"num_replicas": self.replicas, "rank": replica}

    def process_dataloader(self, dataloader: Any) -> Any:
        """`seed_everything(workers=True)` would have each rank's workers augment in their own way."""
        if (size := self.config.sequence_parallel) > 1:
            add_worker_seeding(dataloader, self.global_rank)
            seeding = getattr(dataloader, "worker_init_fn", None)
            if getattr(seeding, "func", None) is lf.utilities.seed.pl_worker_init_function:
                dataloader.worker_init_fn = partial(dataloader.worker_init_fn, rank=self.global_rank // size)
        return super().process_dataloader(dataloader)

    # On one device

    @property
    def is_alone(self) -> bool:
        return self.num_processes * self.num_nodes == 1

    @property
    def global_rank(self) -> int:
        return 0 if self.is_alone else super().global_rank

    @property
    def local_rank(self) -> int:
        return 0 if self.is_alone else super().local_rank

    @property
    def node_rank(self) -> int:
        return 0 if self.is_alone else super().node_rank

    @property
    def world_size(self) -> int:
        return 1 if self.is_alone else super().world_size

    def barrier(self, *args: Any, **kwargs: Any) -> None:
        if not self.is_alone:
            super().barrier(*args, **kwargs)

    def broadcast(self, obj: Any, src: int = 0) -> Any:
        return obj if self.is_alone else super().broadcast(obj, src)

    def all_gather(self, tensor: Tensor, group: Any = None, sync_grads: bool = False) -> Tensor:
        return tensor if self.is_alone else super().all_gather(tensor, group, sync_grads)

    def teardown(self) -> None:
        # Lightning's environment deletes WORLD_SIZE, which it takes its own launcher to have set.
        with overriding(self.cluster_environment, teardown=lambda: None) if self.is_alone else nullcontext():
            super().teardown()


def _launch_keeping_threads(launcher: Any, /, *args: Any, **kwargs: Any) -> Any:
    with thread_count.keeping_chosen():
        return type(launcher).launch(launcher, *args, **kwargs)
