"""What the reading of a dataset passes over. It is kept with the tokens, so that every run can say it."""

from collections.abc import Iterable
from dataclasses import dataclass, field

# Some files have keys of their own in each record.
_MOST_FIELDS = 30


@dataclass
class Omissions:
    """
    Attributes:
        fields: Those that have no part in any example.
        trailing: The messages that come after the last answer of their conversation.
    """

    fields: list[str] = field(default_factory=list)
    trailing: int = 0

    def add_fields(self, names: Iterable[str]) -> None:
        self.fields += [name for name in names if name not in self.fields]
        del self.fields[_MOST_FIELDS + 1 :]

    def describe(self) -> list[str]:
        names = ", ".join(name[:40] for name in self.fields[:_MOST_FIELDS])
        lines = [f"fields not used: {names}{', and more' * (len(self.fields) > _MOST_FIELDS)}"] if names else []
        if count := self.trailing:
            lines.append(f"{count:,} message{'s' * (count > 1)} left out, which no answer follows")
        return lines
