"""One case's history as CSV, for `ulpwatch history --csv` and the server's download."""

import csv
import io

from ulpwatch.jsonable import Json

_STATISTICS = ("max_abs", "mean_abs", "mean_signed", "rmse", "max_rel", "max_ulp", "cosine")
_LAYER_ERRORS = ("own_error", "accumulated_error")
# Add new columns at the end, since users' programs may read these by position.
_COLUMNS = (
    *("case", "device", "branch", "commit", "committed_at", "status", "tolerance_used", *_STATISTICS),
    *("changed", "drift_statistic", "drift_before", "drift_after", "drift_factor", "flaky", "results"),
    *("acknowledged", "note", "link", "author", "result_id", "run_id", "url"),
    *("part", *_LAYER_ERRORS),
)
# A spreadsheet may trim a cell before it looks for a formula, and may accept the full-width signs.
_FORMULA_SIGNS = tuple("=+-@\uff1d\uff0b\uff0d\uff20")


def history_csv(history: Json) -> str:
    """From the answer of `GET /projects/{project}/history`: a row for each commit, in its order."""
    text = io.StringIO()
    writer = csv.writer(text, quoting=csv.QUOTE_NONNUMERIC)
    writer.writerow(_COLUMNS)
    for item in history["items"]:
        row = _flatten(history, item)
        writer.writerow(_escape_formula(row.get(column)) for column in _COLUMNS)
    return text.getvalue()


def _flatten(history: Json, item: Json) -> Json:
    stats, drift, acknowledgement = item["stats"] or {}, item["drift"] or {}, item["acknowledgement"] or {}
    return {
        **item,
        **{name: stats.get(name) for name in (*_STATISTICS, *_LAYER_ERRORS)},
        **{f"drift_{name}": value for name, value in drift.items()},
        **{name: acknowledgement.get(name) for name in ("note", "link", "author")},
        "case": history["case"],
        "part": history.get("part"),
        "device": history["device"],
        "changed": " ".join(item["changed"]),
        "flaky": int(item["flaky"]),
        "results": len(item["results"]),
        "acknowledged": acknowledgement.get("kind"),
    }


def _escape_formula(cell: object) -> object:
    """Puts an apostrophe before text that a spreadsheet would run as a formula. Numbers are unchanged."""
    risky = isinstance(cell, str) and (
        cell.startswith(("\t", "\r")) or cell.lstrip().startswith(_FORMULA_SIGNS)
    )
    return f"'{cell}" if risky else cell
