"""Communication under way."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from speed_strategy.zero.waits import waiting


@dataclass
class Transfer:
    """`then` runs when the `works` have ended, and may start more."""

    works: list[Any] = field(default_factory=list)
    then: Callable[[], "Transfer | None"] = lambda: None

    def advance(self) -> "Transfer | None":
        if self.works:
            with waiting():
                for work in self.works:
                    work.wait()
        return self.then()

    def wait(self) -> None:
        if (following := self.advance()) is not None:
            following.wait()

    def followed_by(self, last: Callable[[], None]) -> "Transfer":
        def then() -> Transfer | None:
            if (following := self.then()) is not None:
                return following.followed_by(last)
            last()
            return None

        return Transfer(self.works, then)
