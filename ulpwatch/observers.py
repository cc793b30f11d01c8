"""Lets the pytest plugin see each comparison that the public functions make."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from ulpwatch.error_model.precision import Precision
from ulpwatch.execution.assess import Assessed
from ulpwatch.ops.base import Op
from ulpwatch.report.model import Report
from ulpwatch.tensors.dtypes import Array, Tensors


@dataclass(frozen=True)
class Comparison:
    """The tensors are the caller's own, so they are good only until the observer returns."""

    report: Report
    # By the name of a part. The report's own is under "", unless it shows a part.
    outputs: Mapping[str, Assessed]
    inputs: Tensors
    checks: Sequence[Mapping[str, Any]] | None
    op: Op | None = None
    precision: Precision = field(default_factory=Precision)

    @classmethod
    def gathered(cls, members: Iterable[tuple[str, "Comparison"]]) -> "Comparison":
        """A group or a tuple's members, whose parts are named as in `Report.gathered`."""
        reports: dict[str, Report] = {}
        outputs: dict[str, Assessed] = {}
        inputs: dict[str, Array] = {}
        for path, member in members:
            reports[path] = member.report
            # A large group's references are held all at once only if someone will look at them.
            if OBSERVERS:
                outputs |= {f"{path}.{name}" if name else path: x for name, x in member.outputs.items()}
                inputs |= {f"{path}.{name}": tensor for name, tensor in member.inputs.items()}
        return replace(member, report=Report.gathered(reports), outputs=outputs, inputs=inputs)


# Only the last one listens, so that a pytest session inside a test keeps its comparisons to itself.
OBSERVERS: list[Callable[[Comparison], None]] = []


def announce(comparison: Comparison) -> Report:
    for observer in OBSERVERS[-1:]:
        observer(comparison)
    return comparison.report
