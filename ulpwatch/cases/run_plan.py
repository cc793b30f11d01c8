"""Checks a whole run before any of it starts: its size against the limits, its names, and every plan."""

import json
import math
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from ulpwatch.backends.base import as_list
from ulpwatch.cases.labels import checks_digest
from ulpwatch.cases.operands import DescribeTensor
from ulpwatch.cases.plan import (
    CasePlan,
    all_operands,
    plan_point,
)
from ulpwatch.cases.reported import ReportedCase, check_evidence, parse_posted_case
from ulpwatch.cases.schema import Case
from ulpwatch.cases.sweep import Point, sweep, swept_values
from ulpwatch.errors import InputError, within
from ulpwatch.jsonable import Json
from ulpwatch.limits import (
    MAX_ELEMENTS_PER_RESULT,
    MAX_EXPANDED_LENGTH_PER_RUN,
    MAX_LITERAL_VALUES_PER_RUN,
    MAX_NAME_LENGTH,
    MAX_PARTS_PER_RUN,
    MAX_PROJECT_BYTES,
    MAX_RESULTS_PER_RUN,
    MAX_TENSORS_PER_RUN,
)
from ulpwatch.tensors.dtypes import DType

_LIMITS = {
    "results": MAX_RESULTS_PER_RUN,
    "tensors": MAX_TENSORS_PER_RUN,
    "outputs and nodes": MAX_PARTS_PER_RUN,
    "literal values": MAX_LITERAL_VALUES_PER_RUN,
    "characters when written out": MAX_EXPANDED_LENGTH_PER_RUN,
}
# A reference's source is only hashed for each point, which is this many times quicker than planning.
_SOURCE_DISCOUNT = 256
# What hashing the entry of one of its files counts as.
_FILE_LENGTH = 2


class PlannedPoint(NamedTuple):
    """What is kept of a point's plan until it runs. Keeping whole plans would take far more memory."""

    point: Point
    dtype: DType
    checks_digest: str


def plan_run(cases: Sequence[Case | ReportedCase], describe: DescribeTensor) -> list[PlannedPoint]:
    """Plans every point. A case that was judged elsewhere is validated too, but needs no plan."""
    if not cases:
        raise InputError("a run needs at least one case", "cases")
    measure_run(cases)
    points = _sweep_run(cases)
    check_evidence(cases)
    _check_projects(cases, describe)
    planned: dict[str, PlannedPoint] = {}
    # Plan one point of each case first, so that a plain mistake does not wait behind a long sweep.
    for number, point in [*dict(reversed(points)).items()][::-1] + points:
        if point.name in planned:
            continue
        with within(f"cases[{number}]"):
            try:
                plan = _check_total_elements(plan_point(point, describe))
            except InputError as error:
                error.message += f" (in {point.name})"
                raise
        planned[point.name] = PlannedPoint(point, plan.dtype, checks_digest(plan))
    return [planned[point.name] for _, point in points]


def _check_projects(cases: Sequence[Case | ReportedCase], describe: DescribeTensor) -> None:
    """A worker fetches a file by its id alone, so this also keeps a project from another's files."""
    for number, case in enumerate(cases):
        for kernel in case.kernels + case.references if isinstance(case, Case) else ():
            size = 0
            for position, identifier in enumerate(kernel.file_ids):
                if (found := describe(identifier)) is None or found.dtype.name != "uint8":
                    path = kernel.given()["files"][position]["path"]
                    message = f"the file {path!r} has not been uploaded to this project, as a tensor of uint8"
                    raise InputError(message, f"cases[{number}]")
                size += found.nbytes
            if size > MAX_PROJECT_BYTES:
                message = f"a kernel's files take {size:,} bytes; the limit is {MAX_PROJECT_BYTES:,}"
                raise InputError(message, f"cases[{number}]")


def _check_total_elements(plan: CasePlan) -> CasePlan:
    if (total := sum(math.prod(each.type.shape) for each in all_operands(plan))) > MAX_ELEMENTS_PER_RESULT:
        raise InputError(
            f"its tensors have {total:,} elements in all; the limit is {MAX_ELEMENTS_PER_RESULT:,}"
        )
    return plan


def _sweep_run(cases: Sequence[Case | ReportedCase]) -> list[tuple[int, Point]]:
    """Every point of the run, each with the index of its case."""
    points: list[tuple[int, Point]] = []
    names: set[str] = set()
    for number, case in enumerate(cases):
        with within(f"cases[{number}]"):
            if isinstance(case, ReportedCase):
                _claim_name(case.name, names)
                continue
            for point in sweep(case):
                _claim_name(point.name, names)
                points.append((number, point))
    return points


def _claim_name(name: str, taken: set[str]) -> None:
    if len(name) > 2 * MAX_NAME_LENGTH:
        raise InputError(f"a swept name has at most {2 * MAX_NAME_LENGTH} characters", "name")
    if name in taken:
        raise InputError(f"duplicate name {name!r}; names must be unique within a run", "name")
    taken.add(name)


class RunSize:
    """Adds up what a run's cases expand to, without expanding them."""

    def __init__(self) -> None:
        self._totals: Counter[str] = Counter()

    @property
    def share_of_limit(self) -> float:
        return max(self._totals[what] / limit for what, limit in _LIMITS.items())

    def add(self, case: Case | ReportedCase) -> None:
        """Raises InputError for the case that takes the run past a limit."""
        if isinstance(case, ReportedCase):
            self._count("results", 1)
            return
        swept = swept_values(case)
        points = math.prod(map(len, swept.values()))
        own = len(case.outputs or case.nodes or [case.output])
        parts = own * len(case.group or [case])
        inputs = sum(len(case.inputs) + len(entry.inputs) for entry in case.group or []) or len(case.inputs)
        if case.backward:
            inputs, parts = inputs + parts, parts + inputs
        self._count("results", points)
        self._count("tensors", points * (inputs + parts))
        self._count("outputs and nodes", points * parts)
        literals = sum(_count_values(tensor.values) for tensor in case.tensors)
        self._count("literal values", literals * len(as_list(case.dtype)))
        self._count("characters when written out", points * _point_length(case, swept, own))

    def _count(self, what: str, amount: int) -> None:
        self._totals[what] += amount
        if (total := self._totals[what]) > _LIMITS[what]:
            shown = f"{total:,}" if total < 10**18 else "over 10^18"
            raise InputError(f"the run comes to {shown} {what}; the limit is {_LIMITS[what]:,}")


def measure_run(cases: Iterable[Case | ReportedCase]) -> RunSize:
    size = RunSize()
    for number, case in enumerate(cases):
        with within(f"cases[{number}]"):
            size.add(case)
    return size


def parse_within_limits(posted: object) -> object:
    """Parses posted cases and counts each at once, since defaults can make it hundreds of times its JSON."""
    if not isinstance(posted, list):
        return posted
    size, cases = RunSize(), []
    for number, data in enumerate(posted):
        with within(f"[{number}]"):
            cases.append(parse_posted_case(data))
            size.add(cases[-1])
    return cases


def _count_values(values: object) -> int:
    """Counts by the first row, since rows of different lengths are refused before any is converted."""
    if isinstance(values, list):
        return len(values) * max(_count_values(values[0]), 1) if values else 0
    return int(values is not None)


def _point_length(case: Case, swept: dict[str, list[object]], outputs: int) -> int:
    """The length of the JSON that planning one point reads. Its time and its stored row grow with this."""
    bulk = {"values", "source", "files"}
    tensors, kernels = {"inputs": {"__all__": bulk}, "actual": bulk}, {"kernel": bulk, "reference": bulk}
    excluded: Json = {**tensors, **kernels, "expected": bulk, "bound": bulk}
    excluded |= {"nodes": {"__all__": kernels}, "group": {"__all__": tensors}}
    spec = case.model_dump(exclude_unset=True, exclude=excluded)
    for key in ("dims", "params"):
        spec[key] = {name: x for name, x in spec.get(key, {}).items() if name not in swept}
    chosen = sum(len(name) + _length(values) // len(values) for name, values in swept.items())
    for_each_output = chosen + _length([spec.pop(key, None) for key in ("dims", "params", "checks")])
    entries = _length(spec.pop("group", None)) * outputs
    sources = sum(len(reference.source or "") for reference in case.references) // _SOURCE_DISCOUNT
    sources += sum(len(reference.file_ids) for reference in case.references) * _FILE_LENGTH
    return (for_each_output * outputs + _length(spec)) * len(case.group or [case]) + entries + sources


def _length(value: object) -> int:
    return len(json.dumps(value, separators=(",", ":"), default=str))
