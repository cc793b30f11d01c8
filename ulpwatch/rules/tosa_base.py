"""What the TOSA rules share."""

from typing import Any, Self

from ulpwatch.comparison.block import Block
from ulpwatch.comparison.report import Caveat, Verdict
from ulpwatch.comparison.stats import Stats
from ulpwatch.errors import InputError
from ulpwatch.rules.base import ElementRule, Mode, Subject
from ulpwatch.tensors.dtypes import Array, DType, widen


class TosaRule(ElementRule):
    mode: Mode = "strict"

    @property
    def aid(self) -> str:
        """The name of the bound that this check derives. Checks that share it derive the same tensor."""
        return self.name

    def bound(self, block: Block) -> Array:
        return widen(block.aids[self.aid if self.aid in block.aids else "bound"])

    def require_bound(self, subject: Subject) -> None:
        if not subject.has_bound:
            raise InputError(f"without an op, {self.name} needs a `bound` tensor")

    def filled(self, **derived: Any) -> Self:
        """With these values for the parameters that the check does not state."""
        stated = {name for name in self.model_fields_set if getattr(self, name) is not None}
        return self.model_copy(update={name: value for name, value in derived.items() if name not in stated})

    def caveats(self, dtype: DType, verdict: Verdict, stats: Stats) -> list[Caveat]:
        if not (exempt := verdict.details.get("exempt")):
            return []
        message = (
            f"{self.name} accepts any value at {exempt:,} of {stats.count:,} elements, "
            "where its bound is NaN or overflows."
        )
        return [Caveat("exempt", message)]
