"""The random numbers of the language model's steps. They must differ between ranks, and be the same after a resume."""

import base64
from typing import Any

import numpy as np
import torch

from speed_strategy.checkpoint.draft import gather_objects
from speed_strategy.recipe.schema import Recipe

_KEY = "generator_states"


class DropoutStream:
    """It is seeded anew after each validation. A checkpoint from between two holds where each rank had got to."""

    def __init__(self, recipe: Recipe) -> None:
        self._recipe = recipe
        self._saved: list[dict[str, str]] = []

    def start_epoch(self, step: int, rank: int, world_size: int) -> None:
        torch.manual_seed(int(np.random.SeedSequence([self._recipe.seed, step, rank]).generate_state(1)[0]))
        saved, self._saved = self._saved, []
        if len(saved) == world_size and saved[rank].keys() == _generators().keys():
            for name, generator in _generators().items():
                generator.set_state(torch.tensor(list(base64.b64decode(saved[rank][name])), dtype=torch.uint8))

    def checkpoint_entries(self, step: int, world_size: int) -> dict[str, Any]:
        """All ranks must call this."""
        if self._recipe.trainer.validates(step):
            return {}
        own = {name: base64.b64encode(each.get_state().numpy().data).decode() for name, each in _generators().items()}
        return {_KEY: gather_objects(world_size, own)}

    def resume(self, checkpoint: dict[str, Any]) -> None:
        if checkpoint["recipe"]["seed"] == self._recipe.seed:
            self._saved = checkpoint.get(_KEY, [])


def _generators() -> dict[str, torch.Generator]:
    generators = {"cpu": torch.default_generator}
    if torch.cuda.is_initialized():
        generators["cuda"] = torch.cuda.default_generators[torch.cuda.current_device()]
    return generators
