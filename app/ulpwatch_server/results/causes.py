"""Why a result failed, as narrow columns, so that failures can be grouped without reading their reports."""

from ulpwatch.execution.result import has_no_verdict
from ulpwatch.jsonable import Json
from ulpwatch.report.summary import headline, headline_report
from ulpwatch_server.results.models import NO_VERDICT

UNKNOWN = "unknown"
_CAUSE_LENGTH = 60
_HEADLINE_LENGTH = 400


def cause_columns(report: Json | None) -> Json:
    """Both are NULL unless the report is of a failure."""
    if has_no_verdict(report):
        return {"cause": None, "headline": None, "error_kind": NO_VERDICT}
    if report is None or report["status"] != "failed":
        return {"cause": None, "headline": None}
    findings = headline_report(report)["findings"]
    return {
        "cause": (findings and one_line(findings[0]["cause"], _CAUSE_LENGTH)) or UNKNOWN,
        "headline": one_line(headline(report), _HEADLINE_LENGTH),
    }


def one_line(text: str, length: int) -> str:
    """A client's report may hold any text, and PostgreSQL stores no NUL."""
    line = " ".join("".join(char if char.isprintable() else " " for char in text[: 2 * length]).split())
    return line if len(line) <= length else f"{line[: length - 1]}…"
