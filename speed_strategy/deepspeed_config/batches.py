"""The three batch-size keys: total = micro-batch * accumulation * world size."""

from dataclasses import dataclass

from speed_strategy.deepspeed_config.section import Section, Source

_TOTAL, _MICRO, _ACCUMULATION = "train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps"


@dataclass(frozen=True)
class Batches:
    source: Source
    total: int | None
    micro: int | None
    accumulation: int | None

    @classmethod
    def read(cls, config: Section) -> "Batches":
        return cls(config.source, config.count(_TOTAL), config.count(_MICRO), config.count(_ACCUMULATION))

    def implied(self, world_size: int) -> tuple[int | None, int | None]:
        """The micro-batch and the accumulation, as far as they follow from the config."""
        total, micro, accumulation = self.total, self.micro, self.accumulation
        if total is None:
            return micro, accumulation
        rest, remainder = divmod(total, world_size * (micro or 1) * (accumulation or 1))
        if remainder or (micro and accumulation and rest != 1):
            factors = f"{_MICRO} is {micro or 'open'}, {_ACCUMULATION} is {accumulation or 'open'}"
            raise self.source.conflict(_TOTAL, total, f"{factors} and there are {world_size} ranks")
        return (micro or rest, accumulation or rest) if micro or accumulation else (None, None)

    def check_accumulation(self, accumulation: float | None, world_size: int, described: str) -> None:
        """None, here and in `check_total`, stands for a value that changes during the run."""
        implied = self.implied(world_size)[1]
        if implied in (None, accumulation):
            return
        if self.accumulation is not None:
            raise self.source.conflict(_ACCUMULATION, implied, described)
        raise self.source.conflict(_TOTAL, self.total, f"{described}, and it takes {implied} micro-batches a step")

    def check_micro_batch(self, micro: int, described: str) -> None:
        if self.micro not in (None, micro):
            raise self.source.conflict(_MICRO, self.micro, described)

    def check_total(self, total: int | None, described: str) -> None:
        if self.total not in (None, total):
            raise self.source.conflict(_TOTAL, self.total, f"{described}, which makes {total or 'it vary'}")
