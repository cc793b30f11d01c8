"""Validates the JSON form of a report that was made elsewhere, such as by the pytest plugin.

Missing keys get their defaults, so that whatever reads a stored report sees every key.
"""

import math
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, PlainValidator, StrictBool, StrictInt, model_validator

from ulpwatch.errors import InputError
from ulpwatch.jsonable import Json
from ulpwatch.limits import MAX_CHECKS, MAX_LISTED_ELEMENTS
from ulpwatch.report.heatmap import Metric
from ulpwatch.report.summary import status_without_failure
from ulpwatch.tensors.dtypes import parse_dtype
from ulpwatch.tensors.layout import check_shape
from ulpwatch.validation import Label, Model


def _number(value: Any) -> Any:
    if type(value) not in (int, float) and value not in ("NaN", "Infinity", "-Infinity"):
        raise InputError(f'expected a number, "NaN", "Infinity" or "-Infinity", got {value!r:.60}')
    return value


def _magnitude(value: Any) -> Any:
    # It may be NaN, where the errors of complex128 data overflow.
    if float(_number(value)) < 0:
        raise InputError(f"the size of an error cannot be {value}")
    return value


def _element(value: Any) -> Any:
    if isinstance(value, list) and len(value) == 2:
        return [_number(half) for half in value]
    return value if isinstance(value, bool) else _number(value)


DTypeName = Annotated[str, AfterValidator(lambda name: parse_dtype(name).name)]
Number = Annotated[Any, PlainValidator(_number, json_schema_input_type=float | str)]
Magnitude = Annotated[Any, PlainValidator(_magnitude, json_schema_input_type=float | str)]
Element = Annotated[Any, PlainValidator(_element, json_schema_input_type=float | str | list[float | str])]
Count = Annotated[StrictInt, Field(ge=0, lt=2**56)]
Sizes = Annotated[list[Count], AfterValidator(lambda sizes: list(check_shape(tuple(sizes))))]
Pair = Annotated[list[Count], Field(min_length=2, max_length=2)]


class BinIn(Model):
    min: Magnitude
    max: Magnitude
    count: Count


class StatsIn(Model):
    count: Count
    finite: Count | None = None
    max_abs: Magnitude | None = None
    mean_abs: Magnitude | None = None
    mean_signed: Number | None = None
    max_rel: Magnitude | None = None
    max_ulp: Magnitude | None = None
    rmse: Magnitude | None = None
    cosine: Number | None = None
    nonfinite_mismatches: Count = 0
    ulp_histogram: list[BinIn] = Field(default_factory=list)


class SubtestIn(Model):
    test: str
    value: Number | None
    limit: Number | None
    passed: StrictBool | None


class _KnownDetails(Model):
    """The keys of a check's `details` that pages read. A rule may add any others."""

    tests: list[SubtestIn] = Field(default_factory=list)
    terms: dict[str, Number | None] = Field(default_factory=dict)
    exempt: Count = 0
    unchecked: str = ""
    derived: list[str] = Field(default_factory=list)


def _details(details: Json) -> Json:
    _KnownDetails.parse({key: details[key] for key in _KnownDetails.model_fields if key in details})
    return details


class CheckIn(Model):
    rule: Label
    passed: StrictBool
    failures: Count | None = None
    value: Number | None = None
    limit: Number | None = None
    reason: str | None = None
    params: Json = Field(default_factory=dict)
    details: Annotated[Json, AfterValidator(_details)] = Field(default_factory=dict)

    @model_validator(mode="after")
    def _agrees_with_itself(self) -> Self:
        failed_test = any(test["passed"] is False for test in self.details.get("tests", []))
        if self.passed and (self.failures or self.reason or failed_test):
            raise InputError("a check with failures, a reason or a failed test has not passed", "passed")
        if self.reason == "element" and self.failures is None:
            raise InputError("give the number of rejected elements", "failures")
        return self


class MismatchIn(Model):
    index: list[Count]
    actual: Element
    expected: Element
    severity: Number | None = None


class WriteIn(Model):
    offset: StrictInt
    found: Element


class ZoneIn(Model):
    checked: Count
    errors: Count
    writes: list[WriteIn] = Field(default_factory=list)


class FindingIn(Model):
    cause: Label
    message: str


class WarningIn(Model):
    code: Label
    message: str


class HeatmapIn(Model):
    metric: Metric = "absolute"
    shape: Pair = Field(default_factory=lambda: [0, 0])
    cell_shape: Pair = Field(default_factory=lambda: [1, 1])


class RepeatsIn(Model):
    launches: Count
    differing: Count


class ShrunkIn(Model):
    dims: dict[str, StrictInt]
    attempts: Count
    complete: StrictBool
    headline: str


class SamplingIn(Model):
    step: Count


class EntryIn(Model):
    entry: Count
    number: Count
    offset: StrictInt
    index: list[Count]
    actual: Element
    expected: Element
    match: StrictBool


class ListingIn(Model):
    entries: Annotated[list[EntryIn], Field(max_length=MAX_LISTED_ELEMENTS)]
    omitted: Count


class LayerIn(Model):
    module: Label
    type: Label
    depth: Count
    tensor: Label
    backward: StrictBool = False
    own_error: Magnitude | None = None
    accumulated_error: Magnitude | None = None


class ReportIn(Model):
    """A report in the form that `Report.to_dict()` gives."""

    format: Literal[1] = 1
    passed: StrictBool
    status: Literal["passed", "failed", "unchecked"] | None = None
    shape: Sizes
    dtype: DTypeName
    stats: StatsIn
    checks: Annotated[list[CheckIn], Field(min_length=1, max_length=MAX_CHECKS)]
    mismatches: Annotated[list[MismatchIn], Field(max_length=MAX_LISTED_ELEMENTS)] = Field(
        default_factory=list
    )
    guards: dict[Literal["before", "inside", "after"], ZoneIn] | None = None
    modified_inputs: list[str] = Field(default_factory=list)
    findings: list[FindingIn] = Field(default_factory=list)
    warnings: list[WarningIn] = Field(default_factory=list)
    heatmap: HeatmapIn = Field(default_factory=HeatmapIn)
    sensitivity: Number | None = None
    repeats: RepeatsIn | None = None
    shrunk: ShrunkIn | None = None
    sampling: SamplingIn | None = None
    listing: ListingIn | None = None
    accumulated: StatsIn | None = None
    shows: Label | None = None
    layer: LayerIn | None = None
    first_failure: Label | None = None
    parts: dict[Label, "ReportIn"] = Field(default_factory=dict)

    @model_validator(mode="after")
    def _is_coherent(self) -> Self:
        if self.stats.count > math.prod(self.shape):
            raise InputError(f"shape {self.shape} does not have that many elements", "stats.count")
        for number, entry in enumerate(self.mismatches):
            if len(entry.index) != len(self.shape) or any(map(int.__ge__, entry.index, self.shape)):
                raise InputError(f"this is no index into shape {self.shape}", f"mismatches[{number}].index")
        if self.shows is not None and self.shows not in self.parts:
            raise InputError("expected the name of one of the parts", "shows")
        if any(part.parts for part in self.parts.values()):
            raise InputError("a part cannot have parts of its own", "parts")
        return self

    @model_validator(mode="after")
    def _verdict_follows(self) -> Self:
        """Refuses a report whose verdict contradicts its checks, so that no client can store a wrong pass."""
        fault = self._fault()
        no_verdict = self._has_no_verdict()
        if self.passed and no_verdict:
            raise InputError("the report says that it passed, but a check gave no verdict", "passed")
        if self.passed == bool(fault) and not no_verdict:
            claim = f"it passed, but {fault}" if fault else "it failed, but no check, guard or part did"
            raise InputError(f"the report says that {claim}", "passed")
        if self.status not in (None, self.verdict):
            raise InputError(f"the rest of the report says {self.verdict!r}", "status")
        if "first_failure" in self.model_fields_set and self.first_failure != self._first_failed_module():
            module = self._first_failed_module()
            found = f"the first layer that failed is in {module!r}" if module else "no layer failed"
            raise InputError(f"the parts say that {found}", "first_failure")
        return self

    def _first_failed_module(self) -> str | None:
        return next((part.layer.module for part in self.parts.values() if part.layer and part._fault()), None)

    def _has_no_verdict(self) -> bool:
        return any("unchecked" in check.details for x in (self, *self.parts.values()) for check in x.checks)

    def _fault(self) -> str | None:
        """The first reason for the report to fail, if there is one."""
        faults = [f"the check {check.rule} failed" for check in self.checks if not check.passed]
        faults += [f"the part {name} failed" for name, part in self.parts.items() if part._fault()]
        if self.modified_inputs or any(zone.errors or zone.writes for zone in (self.guards or {}).values()):
            faults.append("there is a stray write")
        return next(iter(faults), None)

    @property
    def verdict(self) -> str:
        if not self.passed:
            return "failed" if self._fault() else "unchecked"
        checks = ((check.rule, check.details) for check in self.checks)
        return status_without_failure(checks, self.stats.count, (x.verdict for x in self.parts.values()))

    def to_dict(self) -> Json:
        parts = {name: part.to_dict() for name, part in self.parts.items()}
        derived = {"status": self.verdict, "first_failure": self._first_failed_module()}
        return {**self.model_dump(exclude={"parts"}), **derived, "parts": parts}
