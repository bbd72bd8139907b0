"""`Rule`, which says why a flag, setting or function of another tool has no effect here, or is refused."""

from collections.abc import Iterable
from typing import NamedTuple


class Rule(NamedTuple):
    """The answer to some names of another tool, which are separated by spaces.

    `reason` is a clause that follows "since". `instead` is a sentence that says what to do in their place. A rule that
    has one refuses its names, and any other accepts them with no effect.
    """

    names: str
    reason: str
    instead: str = ""

    def message(self, name: str) -> str:
        """Returns the line that a user sees for one of the names."""
        outcome = "is refused" if self.instead else "has no effect"
        return f"{name} {outcome}, since {self.reason}. {self.instead}".rstrip().replace("`", "")


def by_name(rules: Iterable[Rule]) -> dict[str, Rule]:
    return {name: rule for rule in rules for name in rule.names.split()}
