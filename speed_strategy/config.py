"""The options that every front end shares."""

import inspect
import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, fields
from types import NoneType, UnionType
from typing import Any, TypeVar, get_args, get_origin

from speed_strategy.sizes import parse_size

F = TypeVar("F", bound=Callable[..., None])

_PARAM_DTYPES = ("auto", "fp32", "bf16")
_CHECKPOINTS = ("single", "sharded")
_TYPE_NAMES: dict[Any, str] = {NoneType: "None", tuple: "list of names"}
# By Lightning's names.
_IN_16_BITS = ("bf16-mixed", "bf16-true", "16-mixed", "16-true")


def unknown_name_message(kind: str, name: str, valid: Iterable[str]) -> str:
    """Say that `name` is no valid `kind`, and which valid one it misspells, if any."""
    names = sorted(valid)
    hint = "" if (meant := misspelt_name(str(name), names)) is None else f" Did you mean {meant!r}?"
    return f"Unknown {kind} {name!r}.{hint} Valid: {', '.join(names)}."


def misspelt_name(name: str, valid: Iterable[str]) -> str | None:
    """The valid name of which `name` is a misspelling or a short form. One that is merely alike means another thing."""
    section = name[: name.rfind(".") + 1]
    given, known = _words(name.removeprefix(section)), {each: _words(each.removeprefix(section)) for each in valid}
    if typos := {each: count for each, words in known.items() if (count := _typos(given, words)) is not None}:
        return min(typos, key=typos.__getitem__)
    longer = [each for each, words in known.items() if _is_short_for(given, words)]
    return longer[0] if len(longer) == 1 else None


def _words(name: str) -> list[str]:
    return re.findall(r"[^\W_]+", re.sub(r"float(?=\d)", "fp", name.lower().replace("bfloat", "bf")))


def _typos(given: list[str], known: list[str]) -> int | None:
    """None for more than the words that differ have room for, however long the rest of the name is."""
    if "".join(given) == "".join(known) or sorted(given) == sorted(known):
        return 0
    typed = "".join(word for word in given if word not in known)
    meant = "".join(word for word in known if word not in given)
    shorter, longer = sorted((len(typed), len(meant)))
    allowed = 0 if longer < 3 else 1 if shorter < 8 else 2
    # Another number makes another name, and so does little in a short word: adamw_4bit, eoi_token_id, nadam.
    if re.findall(r"\d+", typed) != re.findall(r"\d+", meant) or (longer == 3 == shorter and {*typed} != {*meant}):
        return None
    if shorter < 6 and typed[:1] != meant[:1] and typed[:2] != meant[1::-1]:
        return None
    return next((count for count in range(1, allowed + 1) if _is_within(typed, meant, count)), None)


def _is_within(typed: str, meant: str, typos: int) -> bool:
    """A typo is a letter added, left out, replaced, or swapped with the next."""
    same = len(os.path.commonprefix([typed, meant]))  # noqa: RUF071
    typed, meant = typed[same:], meant[same:]
    if not typos or typed == meant:
        return typed == meant
    rests = [(typed[1:], meant), (typed, meant[1:]), (typed[1:], meant[1:]), (typed[1::-1] + typed[2:], meant)]
    return any(_is_within(*rest, typos - 1) for rest in rests)


def _is_short_for(given: list[str], known: list[str]) -> bool:
    """As `alpha` is for `lora_alpha`, and `seq_len` for `sequence_length`. Not `bias` for `attention_bias`."""
    if len(given) == len(known) > 1:
        return all(a == b or (len(a) > 2 and b.startswith(a)) for a, b in zip(given, known, strict=True))
    return len(given) == 1 and given == known[1:] and len(given[0]) > 3 and len(known[0]) < 6


@dataclass(frozen=True, kw_only=True)
class SpeedConfig:
    """How the engine partitions and steps a model. docs/reference/options.md describes each option."""

    stage: int | str = 2
    memory_limit: int | str | None = None
    accumulate_locally: bool | None = None
    param_dtype: str = "auto"
    elementwise_optimizer: bool = False
    tensorwise_optimizer: bool = False
    bucket_size: int | None = None
    broadcast_buffers: bool = True
    max_skipped_steps: int = 50
    fuse: bool = True
    cuda_graphs: bool = False
    fp8: bool = False
    units: tuple[str, ...] = ()
    min_sharded_size: int = 2**15
    keep_gathered: bool = False
    shard_size: int | None = None
    offload_optimizer: bool | None = None
    offload_parameters: bool | None = None
    nvme_path: str | None = None
    activation_checkpointing: bool | int | tuple[str, ...] = False
    tile_mlps: bool | int = False
    offload_activations: bool = False
    sequence_parallel: int = 1
    checkpoint: str = "single"
    background_save: bool = False
    save_frozen: bool = True

    def __post_init__(self) -> None:
        if isinstance(self.stage, str) and self.stage != "auto":
            raise TypeError(f'stage must be of type int, but is {self.stage!r}. Give 1, 2, 3 or "auto".')
        self._normalise()
        for field in fields(self):
            value = getattr(self, field.name)
            options: Any = field.type
            kinds = [
                get_origin(kind) or kind for kind in (get_args(options) if type(options) is UnionType else [options])
            ]
            if type(value) not in kinds:
                expected = " or ".join(_TYPE_NAMES.get(kind) or kind.__name__ for kind in kinds)
                raise TypeError(f"{field.name} must be of type {expected}, but is {value!r}.")
        self._check_values()
        self._check_combinations()

    def _normalise(self) -> None:
        values = vars(self)
        # What is left as None is for stage="auto" to choose.
        usual = {"accumulate_locally": self.stage != 3, "offload_optimizer": False, "offload_parameters": False}
        if self.stage != "auto":
            values.update({name: value for name, value in usual.items() if values[name] is None})
        if isinstance(self.nvme_path, os.PathLike):
            values["nvme_path"] = os.fspath(self.nvme_path)
        for name in ("bucket_size", "min_sharded_size", "memory_limit"):
            if isinstance(size := values[name], float) and size.is_integer():
                values[name] = int(size)
        for name in ("units", "activation_checkpointing"):
            given = [values[name]] if isinstance(values[name], str | type) else values[name]
            if isinstance(given, list | tuple | set | frozenset):
                if not all(isinstance(item, str | type) for item in given):
                    raise TypeError(f"{name} takes classes, or names of classes or modules, but is {given!r}.")
                values[name] = tuple(item if isinstance(item, str) else item.__name__ for item in given)

    def _check_values(self) -> None:
        if self.stage not in (1, 2, 3, "auto"):
            raise ValueError(f'stage must be 1, 2 or 3, or "auto", but is {self.stage!r}.')
        if self.memory_limit is not None:
            parse_size("memory_limit", self.memory_limit)
        if self.param_dtype not in _PARAM_DTYPES:
            raise ValueError(unknown_name_message("param_dtype", self.param_dtype, _PARAM_DTYPES))
        if self.checkpoint not in _CHECKPOINTS:
            raise ValueError(unknown_name_message("checkpoint", self.checkpoint, _CHECKPOINTS))
        sizes = ("bucket_size", "min_sharded_size", "shard_size")
        for name in (*sizes, "max_skipped_steps", "activation_checkpointing", "tile_mlps", "sequence_parallel"):
            if type(value := getattr(self, name)) is int and value < 1:
                raise ValueError(f"{name} must be at least 1, but is {value}.")
        if self.nvme_path == "":
            raise ValueError("nvme_path is empty. Name a folder.")

    def _check_combinations(self) -> None:
        if self.stage == 1 and not self.accumulate_locally:
            raise ValueError("accumulate_locally=False needs stage=2 or 3, but stage=1, which keeps full gradients.")
        if self.elementwise_optimizer and self.tensorwise_optimizer:
            raise ValueError(
                "elementwise_optimizer and tensorwise_optimizer say different things of the same optimizers. "
                "If any of them needs full tensors, keep only tensorwise_optimizer."
            )
        if self.memory_limit is not None and self.stage != "auto":
            raise ValueError(f'memory_limit is what stage="auto" chooses by, but stage={self.stage}. Remove either.')
        if self.keep_gathered and self.stage in (1, 2):
            raise ValueError(f"keep_gathered needs stage=3, but stage={self.stage}, which never shards weights.")
        if self.offload_parameters and self.stage in (1, 2):
            raise ValueError(
                f"offload_parameters needs stage=3, but stage={self.stage}. "
                "Set stage=3, or use offload_optimizer alone."
            )
        if self.offload_parameters and self.offload_optimizer is False:
            raise ValueError("offload_parameters needs offload_optimizer=True: the step runs where the weights are.")
        if self.cuda_graphs and self.sequence_parallel > 1:
            raise ValueError(
                "cuda_graphs can't record the exchanges that sequence_parallel makes inside each block. "
                "Remove cuda_graphs, which gains little on long sequences."
            )
        if self.background_save and self.checkpoint != "sharded":
            raise ValueError(
                'background_save needs checkpoint="sharded": all ranks take part in gathering a single file.'
            )
        if self.nvme_path is not None and self.offload_optimizer is False and not self.offload_activations:
            raise ValueError(
                "nvme_path says where to offload to, but nothing is offloaded. Add offload_optimizer=True or "
                "offload_activations=True."
            )

    @property
    def state_in_file(self) -> bool:
        """Whether `nvme_path` is, or may come to be, for the optimizer's state, and not for activations alone."""
        return self.nvme_path is not None and self.offload_optimizer is not False

    def check_run(
        self, device_type: str, world_size: int, precision: str, in_16_bits: Sequence[str] = _IN_16_BITS
    ) -> None:
        """`in_16_bits` has the trainer's names for its 16-bit precisions, with mixed bf16 first."""
        if self.param_dtype == "bf16" and precision != in_16_bits[0]:
            raise ValueError(f'param_dtype="bf16" needs precision="{in_16_bits[0]}", but precision="{precision}".')
        if self.fp8 and device_type != "cuda":
            raise ValueError(
                f"fp8=True needs an NVIDIA GPU (Ada, Hopper or later), but the run is on {device_type}. "
                "Remove fp8=True."
            )
        if self.fp8 and precision not in in_16_bits:
            raise ValueError(
                f'fp8=True takes the place of 16-bit products, but precision="{precision}". '
                f'Set precision="{in_16_bits[0]}", or remove fp8=True.'
            )
        if self.shard_size is not None and world_size % self.shard_size:
            raise ValueError(f"shard_size is {self.shard_size}, which doesn't divide the {world_size} ranks.")
        if world_size % self.sequence_parallel:
            raise ValueError(
                f"sequence_parallel is {self.sequence_parallel}, which doesn't divide the {world_size} ranks."
            )

    @classmethod
    def from_options(cls, options: Mapping[str, Any], also_valid: Iterable[str] = ()) -> "SpeedConfig":
        """Validate keyword options. `also_valid` names the caller's own keywords, for suggestions."""
        names = [field.name for field in fields(cls)]
        for name in options:
            if name not in names:
                raise TypeError(unknown_name_message("option", name, [*names, *also_valid]))
        return cls(**options)


def listing_options(constructor: F) -> F:
    """Show the fields of `SpeedConfig` in place of `**options`, to tools that read signatures, such as LightningCLI."""
    signature = inspect.signature(constructor)
    own = [each for each in signature.parameters.values() if each.kind is not each.VAR_KEYWORD]
    options = inspect.signature(SpeedConfig).parameters.values()
    constructor.__signature__ = signature.replace(parameters=[*own, *options])  # type: ignore[attr-defined]
    return constructor
