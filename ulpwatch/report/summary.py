"""A report in words. It reads the JSON form, so that a server's reports read like local ones."""

import math
from collections.abc import Iterable
from typing import Any, Literal

from ulpwatch.jsonable import Json, jsonable

_MISMATCHES_SHOWN = 5
_FAILURES_SHOWN = 4
_RATIO_RULES = ("auto", "allclose", "almost_equal")
# Enough to tell any two values of the dtype apart.
_DIGITS = {"float64": 17, "complex128": 17, "float32": 9, "complex64": 9}


def summarise(report: Json) -> str:
    return "\n  ".join([*_summary_lines(report), *(f"warning: {x['message']}" for x in report["warnings"])])


def headline(report: Json) -> str:
    """The one sentence that best says why a report failed or has no verdict, or that it passed."""
    if report["status"] == "unchecked":
        return _why_unchecked(report)
    if report["shows"] is not None:
        failed = _failed_parts(report)
        if failed and (layer := report["parts"][failed[0]].get("layer")):
            where = f"the backward pass of {layer['module']}" if layer["backward"] else failed[0]
            first = headline(report["parts"][failed[0]])
            return f"The first wrong module is {where} ({layer['type']}), in {layer['tensor']}: {first}"
        if not failed:
            return f"None of the {len(report['parts'])} parts fails."
        first = headline(report["parts"][failed[0]])
        share = f"{len(failed)} of {len(report['parts'])} parts"
        return f"{share} failed: {', '.join(failed)}. In {failed[0]}: {first}"
    if further := failed_further_output(report):
        return f"In {further}: {headline(report['parts'][further])}"
    if report["findings"] and report["findings"][0]["cause"] != "unknown":
        return str(report["findings"][0]["message"])
    for check in report["checks"]:
        if not check["passed"]:
            return describe_check(check, report["stats"]["count"]) + "."
    return _describe_checks(report)


def headline_report(report: Json) -> Json:
    """The report whose figures and findings stand for the whole result."""
    name = failed_further_output(report)
    return report if name is None else dict(report["parts"][name])


def describe_check(check: Json, count: int) -> str:
    value, limit = value_and_limit(check)
    figures = f"value {value}, limit {limit}"
    if check["rule"] == "none":
        return "none judges no element"
    if "unchecked" in check["details"]:
        return f"{check['rule']} gives no verdict. {check['details']['unchecked']}"
    if check["passed"]:
        return f"{check['rule']} passes: {figures}"
    if check["reason"] == "element":
        if check["limit"] == 1 and check["rule"] in _RATIO_RULES:
            size = "unbounded" if check["value"] == "Infinity" else f"{value} times its allowance"
            figures = f"the worst error is {size}"
        else:
            figures = f"worst {figures}"
        return f"{check['rule']} rejects {check['failures']:,} of {count:,} elements: {figures}"
    return f"{check['rule']} fails ({check['reason']}): {figures}"


def describe_shrunk(shrunk: Json) -> str:
    dims = ", ".join(f"{name} = {size}" for name, size in shrunk["dims"].items())
    reached = "The smallest failing dims found are" if shrunk["complete"] else "Shrinking ran out of time at"
    return f"{reached} {dims}. There: {shrunk['headline']}" if dims else "The case has no dims to shrink."


def has_stray_write(report: Json) -> bool:
    """Whether the kernel changed an input or a guard zone."""
    return bool(report["modified_inputs"]) or any(x["errors"] for x in (report["guards"] or {}).values())


def output_failed(report: Json) -> bool:
    """Whether the report's own output failed, whatever its parts did."""
    return has_stray_write(report) or not all(check["passed"] for check in report["checks"])


def failed_further_output(report: Json) -> str | None:
    """The name of the first further output (such as GEMM's `amax`) that failed, if the main one did not."""
    if report["shows"] is not None or output_failed(report):
        return None
    return next(iter(_failed_parts(report)), None)


def status_without_failure(
    checks: Iterable[tuple[str, Json]], count: int, part_statuses: Iterable[str] = ()
) -> Literal["passed", "unchecked"]:
    """A report passes only if a check judged one of its `count` elements, or a part passed.

    `checks` has the rule and the details of each check.
    """
    judged = any(rule != "none" and details.get("exempt", 0) < count for rule, details in checks)
    return "passed" if judged or "passed" in part_statuses else "unchecked"


def main_output(report: Json) -> Json:
    """The report with the verdict of its own output, whatever its further outputs did."""
    if output_failed(report):
        return report
    checks = [check for check in report["checks"] if check["rule"] != "none"]
    passed = not any("unchecked" in check["details"] for check in checks)
    details = ((check["rule"], check["details"]) for check in checks)
    status = status_without_failure(details, report["stats"]["count"]) if passed else "unchecked"
    return {**report, "passed": passed, "status": status, "findings": []}


def figure(value: Any, digits: int = 3) -> str:
    """Formats a number from a report: it may be None, "NaN", "Infinity" or a complex pair."""
    if value is None:
        return "n/a"
    if isinstance(value, float) and not math.isfinite(value):
        value = jsonable(value)
    if isinstance(value, list):
        return f"({figure(value[0], digits)}, {figure(value[1], digits)})"
    if isinstance(value, bool | str):
        return str(value)
    return f"{value:,}" if isinstance(value, int) else f"{value:.{digits}g}"


def figures_apart(first: Any, second: Any, least: int) -> tuple[str, str]:
    """Formats two numbers with at least `least` digits, and enough that they compare as the numbers do."""
    order = _ordering(first, second)
    enough = (n for n in range(least, 18) if _ordering(_rounded(first, n), _rounded(second, n)) == order)
    digits = next(enough, least)
    return figure(first, digits), figure(second, digits)


def element_figure(value: Any, dtype: str) -> str:
    return figure(value, _DIGITS.get(dtype, 6))


def element_figures(element: Json, dtype: str) -> tuple[str, str]:
    """Formats an element's `actual` and `expected`, with extra digits if they differ only in those."""
    return figures_apart(element["actual"], element["expected"], _DIGITS.get(dtype, 6))


def value_and_limit(check: Json) -> tuple[str, str]:
    return figures_apart(check["value"], check["limit"], 7 if check["rule"] in ("pcc", "cosine") else 3)


def _rounded(value: Any, digits: int) -> Any:
    if isinstance(value, list):
        return [_rounded(half, digits) for half in value]
    return float(f"{value:.{digits}g}") if isinstance(value, float) else value


def _ordering(first: Any, second: Any) -> tuple[bool, bool]:
    are_real = isinstance(first, int | float) and isinstance(second, int | float)
    return first == second, are_real and first < second


def _failed_parts(report: Json) -> list[str]:
    return [name for name, part in report["parts"].items() if part["status"] == "failed"]


def _why_unchecked(report: Json) -> str:
    for name, part in report["parts"].items():
        if not part["passed"]:
            return f"In {name}: {_why_unchecked(part)}"
    for check in report["checks"]:
        if "unchecked" in check["details"]:
            return str(check["details"]["unchecked"])
    if not report["stats"]["count"]:
        return "No element was judged: the output is empty."
    if rules := [check["rule"] for check in report["checks"] if check["rule"] != "none"]:
        return f"No element was judged: all are exempt under {' and '.join(rules)}."
    return "No element was judged: the rule is none."


def _describe_checks(report: Json) -> str:
    return "; ".join(describe_check(check, report["stats"]["count"]) for check in report["checks"]) + "."


def _summary_lines(report: Json) -> list[str]:
    if any(part.get("layer") for part in report["parts"].values()):
        return _model_lines(report)
    further = failed_further_output(report)
    lines = [headline(report)] if further or report["shows"] is not None else _own_lines(report)
    if report["shrunk"]:
        lines.append(describe_shrunk(report["shrunk"]))
    for name, part in report["parts"].items():
        first, *rest = _summary_lines(part) if part["status"] == "failed" else [headline(part)]
        lines += [f"{name}: {first}", *(f"  {line}" for line in rest)]
    if further:
        lines.append(f"main output: {_describe_checks(report)}")
    return lines


def _model_lines(report: Json) -> list[str]:
    """A model has hundreds of parts, so only its first failure is described in full."""
    parts, failed = report["parts"], _failed_parts(report)
    passed = sum(part["status"] == "passed" for part in parts.values())
    lines = [headline(report)]
    if failed:
        lines += [f"  {line}" for line in _own_lines(parts[failed[0]]) if not lines[0].endswith(line)]
    lines += [f"{name} fails too: {headline(parts[name])}" for name in failed[1:_FAILURES_SHOWN]]
    if passed < len(parts):
        lines.append(f"Of {len(parts):,} parts, {passed:,} passed and {len(failed):,} failed.")
    forward = [x["layer"] for x in parts.values() if x["layer"] and not x["layer"]["backward"]]
    if forward and forward[-1]["accumulated_error"] is not None:
        error = figure(forward[-1]["accumulated_error"], 2)
        lines.append(
            f"The relative error that has built up in the output of {forward[-1]['module']} is {error}."
        )
    return lines


def _own_lines(report: Json) -> list[str]:
    stats, dtype = report["stats"], report["dtype"]
    lines = [f"{dtype} {report['shape']}"]
    lines += [finding["message"] for finding in report["findings"]]
    lines += [describe_check(check, stats["count"]) for check in report["checks"]]
    lines.append(
        ", ".join(f"{name} {figure(stats[name])}" for name in ("max_abs", "max_rel", "max_ulp", "rmse"))
    )
    if stats["nonfinite_mismatches"]:
        lines.append(f"unmatched NaN or infinity: {stats['nonfinite_mismatches']:,}")
    for entry in report["mismatches"][:_MISMATCHES_SHOWN]:
        actual, expected = element_figures(entry, dtype)
        lines.append(f"at {entry['index']}: actual {actual}, expected {expected}")
    lines += [
        f"[{entry['entry']}] element {entry['number']}, offset {entry['offset']}: "
        + (" == " if entry["match"] else " != ").join(element_figures(entry, dtype))
        for entry in (report["listing"] or {"entries": []})["entries"]
    ]
    return lines
