"""Lightning Fabric's private names, and the package that they come from. pyproject.toml caps its version to match.

Other modules take Lightning from here, as `lf`, so that they serve the standalone package too.
"""

from collections.abc import Callable
from contextvars import ContextVar
from functools import wraps
from pkgutil import resolve_name
from types import ModuleType
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING or __name__ == "speed_strategy.fabric._compat":
    import lightning.fabric as lf
else:
    import lightning_fabric as lf

# The private members that we use or override, by class.
MEMBERS = {
    "Fabric": "_validate_launched _strategy",
    "connector._Connector": "_check_config_and_set_final_flags",
    "strategies.DDPStrategy": "_backward_sync_control _configure_launcher _convert_stateful_objects_in_state "
    "_get_process_group_backend _set_world_ranks _setup_distributed _timeout",
    "wrappers._FabricDataLoader": "_dataloader",
}


def find(package: ModuleType, path: str) -> Any:
    try:
        return resolve_name(f"{package.__name__}.{path}")
    except (ImportError, AttributeError) as error:
        raise ImportError(
            f"speed-strategy needs {package.__name__}.{path}, which Lightning {package.__version__} lacks. "
            "Run `pip check` to see which versions of Lightning it supports."
        ) from error


BackwardSyncControl: Any = find(lf, "strategies.strategy._BackwardSyncControl")
EmptyInit: Any = find(lf, "utilities.init._EmptyInit")
Stateful: Any = find(lf, "utilities.types._Stateful")
add_worker_seeding = find(lf, "utilities.data._auto_add_worker_init_fn")
default_timeout = find(lf, "plugins.collectives.torch_collective.default_pg_timeout")
init_dist_connection = find(lf, "utilities.distributed._init_dist_connection")
optimizers_to_device = find(lf, "utilities.optimizer._optimizers_to_device")
set_sampler_epoch = find(lf, "utilities.data._set_sampler_epoch")
validate_keys = find(lf, "strategies.strategy._validate_keys_for_strict_loading")

# The `precision` of the Trainer or Fabric that is being made. A strategy gets the same plugin for "32-true" and None.
precision_argument: ContextVar[object] = ContextVar("precision_argument", default=None)


def bare_loader(loader: Any) -> Any:
    """The DataLoader in what `setup_dataloaders` returns."""
    return loader._dataloader


def note_precision_argument(connector: Any) -> None:
    check: Callable[..., None] = connector._check_config_and_set_final_flags

    @wraps(check)
    def check_and_note(self: Any, *, precision: Any, **others: Any) -> None:
        precision_argument.set(precision)
        check(self, precision=precision, **others)

    connector._check_config_and_set_final_flags = check_and_note


def install(strategy_class: type[Any]) -> None:
    """Wrap two of Fabric's methods, which then differ only for a strategy of this class."""
    note_precision_argument(find(lf, "connector._Connector"))
    validate = lf.Fabric._validate_launched

    @wraps(validate)
    def validate_unless_alone(self: Any) -> None:
        # Fabric insists on `launch` under every `DDPStrategy`. On one device, all that it does is to choose the device.
        if isinstance(self._strategy, strategy_class) and self._strategy.is_alone:
            self._strategy.setup_environment()
        else:
            validate(self)

    lf.Fabric._validate_launched = validate_unless_alone  # type: ignore[method-assign]
