"""Sets CPU threads, core binding and matrix products for the length of a fit, and restores them afterwards."""

import logging
import sys
from collections.abc import Sequence
from contextlib import ExitStack

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from speed_strategy._logging import notice
from speed_strategy.config import SpeedConfig
from speed_strategy.hosts.cores import Cores
from speed_strategy.hosts.roster import Roster, explain
from speed_strategy.ops.core import stand_ins
from speed_strategy.ops.products.dispatch import quicker_products
from speed_strategy.ops.products.kernels import cpu_multiplies_bf16
from speed_strategy.zero.comm.groups import ProcessGroups

_log = logging.getLogger("speed_strategy")

# In elements.
_NARROW_WEIGHT = 128 * 128


class CpuRuntime:
    def __init__(self, ranks: ProcessGroups) -> None:
        self._ranks = ranks
        self._undo = ExitStack()
        self.roster = Roster(ranks.world_rank, ranks.host_gather)
        self.cores: Cores | None = None

    def prepare(self, model: nn.Module, config: SpeedConfig, autocast_dtype: torch.dtype | None) -> None:
        """All ranks call this together. `stage="auto"` makes a new engine for each mode, so `config` is final."""
        if self._ranks.device.type == "cpu":
            self._prepare_cpu(model, autocast_dtype, fuses=config.fuse)
        elif config.offload_optimizer:
            # Binding could put a rank on the far side of the host from its GPU, and would confine spawned workers.
            self._divide_cores(bind=False)

    def _divide_cores(self, bind: bool) -> None:
        self.cores = Cores(self.roster, self._ranks.host_gather, bind)
        self._undo.callback(self.cores.release)

    def _prepare_cpu(self, model: nn.Module, autocast_dtype: torch.dtype | None, fuses: bool) -> None:
        self._divide_cores(bind=True)
        dtypes = {autocast_dtype or torch.float32, *(param.dtype for param in model.parameters())}
        if fuses:
            narrow = all(is_lazy(param) or param.numel() < _NARROW_WEIGHT for param in model.parameters())
            self._undo.enter_context(quicker_products(dtypes, narrow))
        lacking = self._ranks.host_gather(not cpu_multiplies_bf16())
        if torch.bfloat16 not in dtypes:
            return
        if names := [host.name for host, ranks in self.roster.ranks.items() if lacking[ranks[0]]]:
            which = "This CPU" if len(self.roster.ranks) == 1 else f"The CPU of {', '.join(names)}"
            effect = "saves memory there but no time" if fuses else "is several times slower there than fp32"
            notice(f'{which} has no bf16 instructions, so bf16 {effect}. For speed, use "32-true".', once="bf16")

    def restore(self, failed: bool, failed_first: Sequence[int]) -> None:
        """Undo the settings. If the run has `failed`, first log the likely cause."""
        # A trainer ends a failed run as it handles the error, or else as the process exits.
        error = sys.exc_info()[1] or getattr(sys, "last_value", None)
        if failed and (
            cause := explain(error, self.roster, self._ranks.timeout, failed_first) or stand_ins.explain(error)
        ):
            _log.error("speed: %s", cause)
        self._undo.close()
