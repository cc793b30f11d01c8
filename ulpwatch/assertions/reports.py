"""Judges a recorded assertion with its own tolerance. The verdict stays that of its library."""

from dataclasses import replace
from functools import lru_cache
from hashlib import sha256

import numpy as np

from ulpwatch.api import Comparison
from ulpwatch.assertions.audit import Tolerance
from ulpwatch.assertions.log import Assertion
from ulpwatch.assertions.operands import Pair
from ulpwatch.client.reporting import Reporter, case_without_report
from ulpwatch.execution.check import CheckedOutput, check_output
from ulpwatch.jsonable import Json
from ulpwatch.plan import Operand, OutputPlan, Plan
from ulpwatch.reference import Reference
from ulpwatch.report.model import Finding, Report
from ulpwatch.rules import resolve_checks
from ulpwatch.rules.base import CheckContext, Rule
from ulpwatch.scan.judge import judge
from ulpwatch.scan.sampling import EVERY_ELEMENT
from ulpwatch.tensors.convert import as_array
from ulpwatch.tensors.dtypes import DType, dtype_of
from ulpwatch.tensors.rounding import keep_subnormals

_REASON_LENGTH = 300
_CASES_KNOWN = 1024


class Judge:
    """Makes the cases for assertions, without their names."""

    def __init__(self, reporter: Reporter) -> None:
        self._reporter = reporter
        # Suites repeat the same comparison a great deal, and a report costs a millisecond or more.
        self._known: dict[object, Json] = {}

    def case_of(self, assertion: Assertion) -> Json:
        """Judges the assertion once, and drops its tensors."""
        if assertion.case is None:
            assertion.case, assertion.pairs = self._judged(assertion), ()
        return assertion.case

    def _judged(self, assertion: Assertion) -> Json:
        """If the assertion cannot be judged, the case has only its verdict."""
        unread = assertion.unread
        if assertion.pairs:
            try:
                return self._with_figures(assertion)
            # The verdict must be recorded, whatever became of the figures.
            except Exception as error:
                unread = str(error)
        verdict = f"{assertion.site.assertion} {assertion.status}. There are no figures: {unread}."
        return {
            **case_without_report(assertion.status, f"{verdict}\n{assertion.message}".strip()),
            "digests": {},
        }

    def _with_figures(self, assertion: Assertion) -> Json:
        key = assertion.passed and not assertion.inputs and tuple(map(_identity, assertion.pairs))
        if key in self._known:
            return self._known[key]
        with np.errstate(all="ignore"):
            case = self._reporter.case_of(_comparison(assertion))
        if assertion.inputs:
            case["digests"]["inputs"] = assertion.inputs
        if key:
            if len(self._known) == _CASES_KNOWN:
                del self._known[next(iter(self._known))]
            self._known[key] = case
        return case


def _identity(pair: Pair) -> object:
    tensors = (pair.actual,) if pair.expected is pair.actual else (pair.actual, pair.expected)
    digests = (sha256(np.ascontiguousarray(x).reshape(-1).view(np.uint8).data).digest() for x in tensors)
    return (
        pair.path,
        pair.tolerance,
        pair.note,
        pair.actual.shape,
        pair.actual.dtype,
        pair.expected.dtype,
        *digests,
    )


def _comparison(assertion: Assertion) -> Comparison:
    outputs = {pair.path: _checked(pair, assertion.passed) for pair in assertion.pairs}
    if not (assertion.passed or any(output.report.failed for output in outputs.values())):
        path, first = next(iter(outputs.items()))
        outputs[path] = first._replace(report=_as_failed(first.report, assertion))
    reports = {path: output.report for path, output in outputs.items()}
    report = reports[""] if "" in reports else Report.gathered(reports)
    if assertion.calls > 1:
        which = "came closest to its limit" if assertion.passed else "failed"
        message = (
            f"This stands for {assertion.calls:,} further calls from its line, and is the one that {which}."
        )
        report = report.with_warning("loop", message)
    inputs = {f"{pair.path}.expected": pair.expected for pair in assertion.pairs}
    return Comparison(report, outputs, inputs, None)


def _checked(pair: Pair, passed: bool) -> CheckedOutput:
    actual, expected = as_array(pair.actual), as_array(pair.expected)
    if expected.dtype.kind == "c" and actual.dtype.kind != "c":
        actual = actual.astype(np.complex64 if actual.dtype == np.float32 else np.complex128)
    rules = _rules_of(pair.tolerance, dtype_of(actual), pair.actual.dtype == pair.expected.dtype)
    if passed:
        with keep_subnormals():
            report = _with_strength(_as_passed(judge(actual, expected, rules, {}, probes=False)), pair)
    else:
        output = OutputPlan(Operand.of(actual), None, rules)
        plan = Plan(inputs={}, outputs={"out": output}, selection=EVERY_ELEMENT)
        report = check_output(plan, output, actual, {}, Reference(expected, rules, {})).report
    # The test chose its own tolerance, so a narrow expected value sets none.
    report = replace(report, warnings=[x for x in report.warnings if x.code != "narrow_reference"])
    return CheckedOutput(
        report.with_warning("converted", pair.note) if pair.note else report, actual, expected
    )


@lru_cache(_CASES_KNOWN)
def _rules_of(tolerance: Tolerance, dtype: DType, dtypes_match: bool) -> list[Rule]:
    keyword, rtol, atol, equal_nan, value = tolerance
    check: Json = {"rule": "allclose", "rtol": rtol, "atol": atol, "equal_nan": equal_nan}
    if tolerance.in_ulps:
        check = {"rule": "ulp", "max": value}
    # `exact` would first round the expected value to the actual one's dtype.
    elif not keyword and dtypes_match:
        check = {"rule": "exact"}
    return resolve_checks([check], CheckContext(dtype))


def _with_strength(report: Report, pair: Pair) -> Report:
    """Says what the pass could have caught, in the audit's terms, which need no search."""
    peak, all_finite = pair._replace(is_output=True).peak()
    if not peak:
        return report
    report = replace(report, sensitivity=pair.tolerance.lets_through(peak))
    if all_finite and pair.tolerance.passes_zeros(peak):
        return report.with_warning("vacuous", "An all-zero output would pass this assertion.")
    return report


def _as_passed(report: Report) -> Report:
    """The libraries compute in the tensors' dtype and we in float64, so at the limit the two can differ."""
    if report.passed:
        return report
    (check,) = report.checks
    message = (
        f"The assertion passed. In exact arithmetic its tolerance rejects {check.failures:,} of "
        f"{report.stats.count:,} elements."
    )
    passed = replace(check, passed=True, failures=0, reason=None)
    return replace(report, checks=[passed], mismatches=[]).with_warning("borderline", message)


def _as_failed(report: Report, assertion: Assertion) -> Report:
    """It failed at the very limit, or for another reason, such as a dtype or a zero's sign."""
    reason = " ".join(assertion.message.split())[:_REASON_LENGTH]
    message = f"The values are within the tolerance, but {assertion.site.assertion} failed: {reason}"
    failed = replace(report.checks[0], passed=False, reason="assertion")
    return replace(report, checks=[failed], findings=[Finding("assertion", message)])
