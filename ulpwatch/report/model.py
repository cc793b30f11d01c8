"""What a comparison found. docs/reference/reports.md describes each field."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from ulpwatch.jsonable import Json, jsonable
from ulpwatch.report.heatmap import Heatmap
from ulpwatch.report.stats import Stats
from ulpwatch.report.summary import failed_further_output, status_without_failure, summarise
from ulpwatch.tensors.dtypes import Shape

FORMAT = 1
_PARTS_NAMED = 5


@dataclass(frozen=True)
class Verdict:
    """One check's outcome. `value` and `limit` belong to the test that `reason` names, if one failed."""

    rule: str
    passed: bool
    failures: int | None
    value: float | None
    limit: float | None
    reason: str | None
    params: Json
    details: Json


@dataclass(frozen=True)
class Mismatch:
    """One of the worst elements. `severity` is its error as a share of what is allowed."""

    index: Shape
    actual: complex
    expected: complex
    severity: float


@dataclass(frozen=True)
class StrayWrite:
    """A value written into a guard zone. `offset` counts elements from the tensor's first one."""

    offset: int
    found: complex


@dataclass(frozen=True)
class GuardZone:
    """How many elements of a guard zone were checked and overwritten, with the first few writes."""

    checked: int
    errors: int
    writes: list[StrayWrite]

    def to_dict(self) -> Json:
        return {**vars(self), "writes": [vars(write) for write in self.writes]}


@dataclass(frozen=True)
class Finding:
    """A diagnosed cause of a failure."""

    cause: str
    message: str


@dataclass(frozen=True)
class Caveat:
    """An entry in a report's `warnings`."""

    code: str
    message: str


@dataclass(frozen=True)
class Layer:
    """Where a part of a model's report comes from: one call of a module, or its backward pass."""

    module: str
    # The module's class.
    type: str
    # How many of the model's other parts enclose it.
    depth: int
    # Which of its tensors the part's figures describe, as in "the output" or "the input of mlp.fc2".
    tensor: str
    backward: bool = False
    # RMS errors, relative to the reference's RMS: that tensor's own, and the error built up in the output.
    own_error: float | None = None
    accumulated_error: float | None = None


@dataclass(frozen=True, repr=False, eq=False)
class Report:
    """The result of a comparison. It is true only if it passed.

    Its public members are `passed`, `status`, `first_failure`, `to_dict()` and `summary()`.
    """

    shape: Shape
    dtype: str
    stats: Stats
    checks: list[Verdict]
    mismatches: list[Mismatch]
    heatmap: Heatmap
    warnings: list[Caveat]
    guards: dict[str, GuardZone] | None = None
    modified_inputs: list[str] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    # The smallest uniform relative error that the checks would catch.
    sensitivity: float | None = None
    repeats: Json | None = None
    shrunk: Json | None = None
    sampling: Json | None = None
    listing: Json | None = None
    # In a graph or a model: this output against the reference of everything up to it.
    accumulated: Stats | None = None
    parts: dict[str, "Report"] = field(default_factory=dict)
    # The part whose figures the report repeats, if it has no output of its own.
    shows: str | None = None
    layer: Layer | None = None

    @classmethod
    def gathered(cls, members: Mapping[str, "Report"]) -> "Report":
        """Combines the reports of a graph's nodes, a group's problems or a tuple's members.

        The result repeats the figures of the first part that failed, or else the first without a verdict, or
        else the last member.
        """
        parts: dict[str, Report] = {}
        for name, member in members.items():
            parts[name] = replace(member, parts={})
            parts |= {f"{name}.{output}": part for output, part in member.parts.items()}
        worst_first = sorted((name for name in parts if not parts[name]), key=lambda x: not parts[x].failed)
        shown = next(iter(worst_first), list(members)[-1])
        whole = replace(parts[shown], parts=parts, shows=shown, warnings=[])
        unchecked = ", ".join(name for name, part in parts.items() if part and part.status == "unchecked")
        return (
            whole.with_warning("unchecked", f"No element was judged in: {unchecked}.") if unchecked else whole
        )

    def with_warning(self, code: str, message: str) -> "Report":
        return replace(self, warnings=[*self.warnings, Caveat(code, message)])

    @property
    def passed(self) -> bool:
        """Whether every check passed and could have failed, in every part, with no stray write."""
        no_verdict = any("unchecked" in check.details for check in self.checks)
        return not (self.failed or no_verdict) and all(self.parts.values())

    @property
    def failed(self) -> bool:
        part_failed = any(part.failed for part in self.parts.values())
        return not all(check.passed for check in self.checks) or part_failed or self.has_stray_write

    @property
    def first_failure(self) -> str | None:
        """In a model's report, the first module whose own code is wrong."""
        return next((part.layer.module for part in self.parts.values() if part.layer and part.failed), None)

    @property
    def has_stray_write(self) -> bool:
        return bool(self.modified_inputs) or any(zone.errors for zone in (self.guards or {}).values())

    @property
    def status(self) -> Literal["passed", "failed", "unchecked"]:
        """ "passed", "failed", or "unchecked" if no element was judged or a check could not have failed."""
        if not self.passed:
            return "failed" if self.failed else "unchecked"
        checks = ((check.rule, check.details) for check in self.checks)
        return status_without_failure(checks, self.stats.count, (x.status for x in self.parts.values()))

    def to_dict(self) -> Json:
        """The report as strict JSON values: non-finite numbers are strings."""
        report: Json = jsonable(
            {
                "format": FORMAT,
                "passed": self.passed,
                "status": self.status,
                "shape": self.shape,
                "dtype": self.dtype,
                "stats": self.stats.to_dict(),
                "checks": [vars(check) for check in self.checks],
                "mismatches": [vars(mismatch) for mismatch in self.mismatches],
                "guards": self.guards and {name: zone.to_dict() for name, zone in self.guards.items()},
                "modified_inputs": self.modified_inputs,
                "findings": [vars(finding) for finding in self.findings],
                "warnings": [vars(warning) for warning in (*self.warnings, *_part_warnings(self.parts))],
                "heatmap": self.heatmap.to_dict(),
                "sensitivity": self.sensitivity,
                "repeats": self.repeats,
                "shrunk": self.shrunk,
                "sampling": self.sampling,
                "listing": self.listing,
                "accumulated": self.accumulated and self.accumulated.to_dict(),
                "shows": self.shows,
                "layer": self.layer and vars(self.layer),
                "first_failure": self.first_failure,
            }
        )
        report["parts"] = {name: part.to_dict() for name, part in self.parts.items()}
        if name := failed_further_output(report):
            findings = report["parts"][name]["findings"]
            report["findings"] = [{**x, "message": f"In {name}: {x['message']}"} for x in findings]
        return report

    def summary(self) -> str:
        """A few lines of text: the status, likely causes, checks, statistics and worst elements."""
        return f"{self.status.upper()}: {summarise(self.to_dict())}"

    def __bool__(self) -> bool:
        # Otherwise `assert compare(a, b)` could never fail.
        return self.passed

    def __repr__(self) -> str:
        return f"<Report {self.summary()}>"


@dataclass(frozen=True, init=False, repr=False, eq=False)
class DeferredPass(Report):
    """A pass whose report is built when anything but its verdict is read. It then becomes a plain Report."""

    passed = True

    def __init__(self, build: Callable[[], Report]) -> None:
        object.__setattr__(self, "_build", build)

    def __getattribute__(self, name: str) -> Any:
        if name != "passed":
            state = object.__getattribute__(self, "__dict__")
            # In this order, any number of threads may read it at once.
            if build := state.get("_build"):
                state.update(vars(build()))
                state.pop("_build", None)
            object.__setattr__(self, "__class__", Report)
        return object.__getattribute__(self, name)


def _part_warnings(parts: Mapping[str, Report]) -> Iterator[Caveat]:
    """The parts' warnings, for the top of the report. Each is said once, and only a few of each code."""
    names: dict[str, dict[str, list[str]]] = {}
    for name, part in parts.items():
        for warning in part.warnings:
            names.setdefault(warning.code, {}).setdefault(warning.message, []).append(name)
    for code, by_message in names.items():
        for message, where in list(by_message.items())[:_PARTS_NAMED]:
            yield Caveat(code, f"In {join_names(where)}: {message}")
        if others := [name for where in list(by_message.values())[_PARTS_NAMED:] for name in where]:
            yield Caveat(code, f"The warning `{code}` also applies to {join_names(others)}.")


def join_names(names: list[str]) -> str:
    more = f" and {len(names) - _PARTS_NAMED:,} more" if len(names) > _PARTS_NAMED else ""
    return ", ".join(names[:_PARTS_NAMED]) + more
