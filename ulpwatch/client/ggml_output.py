"""Reads the verdicts in the CSV or SQL output of ggml's `test-backend-ops`.

The rows are mixed with log lines, and may have passed through a spreadsheet. Output that was cut short is
refused, since a lost row could be a lost failure.
"""

import csv
import hashlib
import io
import re
from collections import Counter
from collections.abc import Iterator
from datetime import UTC, datetime
from itertools import chain
from typing import Literal, NamedTuple

from ulpwatch.errors import InputError, look_up, within
from ulpwatch.limits import MAX_NAME_LENGTH

_REQUIRED_COLUMNS = ("backend_name", "op_name", "op_params", "test_mode", "supported", "error_message")
_DELIMITERS = ",;\t|"
_ANY_INSERT = re.compile(r"INSERT\s+INTO", re.IGNORECASE)
_INSERT = re.compile(r"INSERT INTO test_backend_ops \(([\w, ]+)\) VALUES \('")
_QUOTED_CELLS = re.compile(rf'"[^"]*"[{_DELIMITERS}]"')
# This matches broadly: a row mistaken for a log line would be lost silently, while the reverse is an error.
_LIKE_A_ROW = re.compile(
    rf'^\s*"|"[{_DELIMITERS}]"|^[\w.-]+[,;\t](?! )'
    rf'|[{_DELIMITERS}]\s*"?(test|perf|support|grad)"?\s*[{_DELIMITERS}]',
    re.IGNORECASE,
)
_CUT_SHORT = "The output was cut short, or something else wrote into it."

_MODE_COMPARES_NUMBERS = {"test": True, "grad": True, "perf": False, "support": False}
_BOOLEANS = {"1": True, "0": False, "true": True, "false": False}
_REFERENCE_DEVICE = "CPU"
_FAILURE_NOTE = re.compile(r"\[\w+\] (ERR =|NMSE =|NaN at index|inf (sign )?mismatch)|sentinel mismatch:")
_NO_MEMORY = re.compile(r"failed to allocate (?:weight )?tensors \[([^\]]{1,100})\]")
_CRASH = re.compile(r"GGML_ASSERT\(|: fatal error$|Segmentation fault|\(core dumped\)|^CUDA error:")

Status = Literal["passed", "failed", "unsupported"]

_Lines = Iterator[tuple[int, str]]


class GgmlResult(NamedTuple):
    name: str
    device: str
    op: str
    params: str
    status: Status
    message: str
    commit: str | None
    tested_at: datetime | None


class _Piece(NamedTuple):
    """Log text, and the row that follows it on the same line, if one does."""

    line: int
    log: str
    row: dict[str, str] | None


class _Header(NamedTuple):
    delimiter: str
    columns: list[str]


def read_ggml_results(text: str) -> list[GgmlResult]:
    """The results in the order of the text, which may be several outputs joined."""
    results: list[GgmlResult] = []
    notes: dict[int, str] = {}
    for line, log, row in _find_pieces(text):
        with within(f"line {line}"):
            if row:
                log += _pop_log_text(row)
            if _CRASH.search(log):
                raise InputError(f"test-backend-ops crashed, so later cases never ran: {log!r:.200}")
            results += [_allocation_failure(device) for device in _NO_MEMORY.findall(log)]
            if note := _FAILURE_NOTE.search(log):
                notes[line] = log[note.start() :]
            if row:
                result = _result_of(row)
                if result.status == "failed" and notes:
                    result = result._replace(message=f"{result.message}: {' '.join(notes.values())}")
                    notes.clear()
                results.append(result)
    for line, unclaimed in notes.items():
        raise InputError(f"no failed row follows the failure {unclaimed!r:.200}", f"line {line}")
    _require_verdicts(results)
    return _named_uniquely(_on_tested_devices(results))


def _find_pieces(text: str) -> Iterator[_Piece]:
    lines = enumerate(io.StringIO(text, newline=None), start=1)
    header, started = None, False
    for number, line in lines:
        with within(f"line {number}"):
            # Each of several files that were joined may have its byte order mark.
            line = line.lstrip("\ufeff")
            log, rest = _split_off_log(line)
            row = None
            if _ANY_INSERT.search(rest):
                row = _sql_row(rest, lines)
            elif found := _csv_header(rest):
                header = found
            elif not line.replace('""', "").strip(_DELIMITERS + " \n"):
                continue
            elif header and _LIKE_A_ROW.search(rest):
                row = _csv_row(rest, lines, header)
            elif '","test","' in rest:
                raise InputError("this row comes before any header. Give the whole output.")
            elif not line.endswith("\n") and (header or started):
                raise InputError(f"the last line is not a whole row. {_CUT_SHORT}")
            else:
                log = line
        started = started or row is not None
        yield _Piece(number, log.strip(), row)


def _split_off_log(line: str) -> tuple[str, str]:
    """Splits a line into log text and a row. ggml prints why a case failed on the line of its row."""
    start = line.find("INSERT INTO")
    if start < 0:
        start = max(line.find('"'), 0)
        if not _QUOTED_CELLS.match(line, start) or _LIKE_A_ROW.search(line[:start]):
            start = 0
    elif _QUOTED_CELLS.search(line[:start]):
        raise InputError(f"this line mixes CSV and SQL. {_CUT_SHORT}")
    return line[:start], line[start:]


def _sql_row(first: str, lines: _Lines) -> dict[str, str]:
    """Parses an INSERT. ggml escapes nothing, so the count of columns tells where the message ends."""
    start = _INSERT.match(first)
    if start is None:
        raise InputError(f"expected a whole INSERT INTO test_backend_ops. {_CUT_SHORT}")
    columns = _require_columns([name.strip() for name in start[1].split(",")])
    parts, separators = [], 0
    for part in chain([first[start.end() :]], (line for _, line in lines)):
        if "INSERT INTO test_backend_ops" in part:
            break
        parts.append(part)
        separators += part.count("', '")
        if separators >= len(columns) - 1 and part.rstrip().endswith("');"):
            at = columns.index("error_message")
            *before, rest = "".join(parts).rstrip().removesuffix("');").split("', '", at)
            values = [*before, *rest.rsplit("', '", len(columns) - at - 1)]
            if len(values) == len(columns):
                return dict(zip(columns, values, strict=True))
    raise InputError(f"this INSERT does not end after its {len(columns)} values. {_CUT_SHORT}")


def _csv_header(line: str) -> _Header | None:
    if not re.search(r"op.name", line, re.IGNORECASE):
        return None
    for delimiter in _DELIMITERS:
        columns = [re.sub(r"[ -]", "_", cell.strip('" \t\n').lower()) for cell in line.split(delimiter)]
        if "op_name" in columns:
            return _Header(delimiter, _require_columns(columns))
    return None


def _require_columns(columns: list[str]) -> list[str]:
    for name in _REQUIRED_COLUMNS:
        if columns.count(name) != 1:
            raise InputError(f"expected one column {name}, and found {columns.count(name)}")
    return columns


def _csv_row(first: str, lines: _Lines, header: _Header) -> dict[str, str]:
    source = chain([first], (line for _, line in lines))
    try:
        cells = next(csv.reader(source, delimiter=header.delimiter, skipinitialspace=True, strict=True))
    except csv.Error as error:
        raise InputError(f"this row is not valid CSV ({error}). {_CUT_SHORT}") from None
    if len(cells) != len(header.columns):
        raise InputError(f"expected {len(header.columns)} cells, and found {len(cells)}. {_CUT_SHORT}")
    # ggml quotes even an empty cell, so a last line that ends in a comma was cut short.
    if not first.endswith("\n") and first.endswith('",') and first.count('","') >= len(cells) - 2:
        raise InputError(f"this row lacks its last cell. {_CUT_SHORT}")
    return dict(zip(header.columns, cells, strict=True))


def _pop_log_text(row: dict[str, str]) -> str:
    """Removes and returns the log text that a spreadsheet merged into a row's first cell."""
    note, quote, device = row["backend_name"].removesuffix('"').rpartition('"')
    if quote:
        row["backend_name"] = device
    return note.strip()


def _allocation_failure(device: str) -> GgmlResult:
    """A result for a failed allocation, which ggml counts as a failure but writes no row for."""
    message = "A case could not allocate its tensors. test-backend-ops does not say which."
    return GgmlResult("ALLOCATE()", _one_line(device), "ALLOCATE", "", "failed", message, None, None)


def _result_of(row: dict[str, str]) -> GgmlResult:
    op, params, mode = _one_line(row["op_name"]), row["op_params"].strip(), row["test_mode"].strip().lower()
    # A row that is not supported may list each backend that declined, the tested one first.
    device = _one_line(row["backend_name"].split(", ")[0])
    if not (op and device):
        raise InputError("expected an op_name and a backend_name")
    status, message = _verdict(row, mode)
    commit = _one_line(row.get("build_commit", ""))
    return GgmlResult(
        name=f"{op}({params})" + ("" if mode == "test" else f" [{mode}]"),
        device=device,
        op=op,
        params=params,
        status=status,
        message=message,
        commit=None if commit in ("", "unknown") else commit,
        tested_at=_parse_time(row.get("test_time", "").strip()),
    )


def _verdict(row: dict[str, str], mode: str) -> tuple[Status, str]:
    checked, message = look_up("test_mode", mode, _MODE_COMPARES_NUMBERS), row["error_message"].strip()
    supported = _parse_boolean(row, "supported")
    if not checked:
        return "unsupported", f"not checked: the mode {mode} compares no numbers"
    if not supported:
        return "unsupported", message or "not supported"
    passed = _parse_boolean(row, "passed") if "passed" in row else not message
    return ("passed", message) if passed else ("failed", message or "test failed")


def _parse_boolean(row: dict[str, str], column: str) -> bool:
    return look_up(f"value of {column}", row[column].strip(), _BOOLEANS)


def _parse_time(text: str) -> datetime | None:
    if not text:
        return None
    try:
        moment = datetime.fromisoformat(text)
    except ValueError:
        raise InputError(f"expected a test_time in ISO 8601, got {text!r:.60}") from None
    return moment if moment.tzinfo else moment.replace(tzinfo=UTC)


def _require_verdicts(results: list[GgmlResult]) -> None:
    advice = "Run `test-backend-ops test` with `--output csv` or `--output sql`."
    if not results:
        raise InputError(f"there is no row of results. {advice}")
    if all(result.name.endswith(("[perf]", "[support]")) for result in results):
        raise InputError(f"the modes support and perf compare no numbers, so there is no verdict. {advice}")


def _on_tested_devices(results: list[GgmlResult]) -> list[GgmlResult]:
    """Moves to the tested device each case that ggml lists under CPU because the reference declined it."""
    tested = [result.device for result in results if result.status != "unsupported"]
    if not tested or _REFERENCE_DEVICE in tested:
        return results
    placed, device = [], tested[0]
    for result in results:
        device = device if result.device == _REFERENCE_DEVICE else result.device
        placed.append(result._replace(device=device))
    return placed


def _named_uniquely(results: list[GgmlResult]) -> list[GgmlResult]:
    """Numbers repeated names, since such cases can differ in settings that ggml does not print."""
    seen: Counter[tuple[str, str]] = Counter()
    named = []
    for result in results:
        name = _one_line(result.name)
        seen[result.device, name] += 1
        count = seen[result.device, name]
        named.append(result._replace(name=name if count == 1 else _one_line(f"{name} #{count}")))
    return named


def _one_line(text: str) -> str:
    """A valid label. Long text is cut and ends in its hash, so that different texts stay different."""
    line = text.strip()
    if not line.isprintable():
        line = "".join(character if character.isprintable() else " " for character in line).strip()
    if len(line) <= MAX_NAME_LENGTH:
        return line
    ending = "..." + hashlib.sha256(line.encode()).hexdigest()[:12]
    return line[: MAX_NAME_LENGTH - len(ending)] + ending
