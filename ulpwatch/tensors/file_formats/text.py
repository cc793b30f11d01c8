"""Text dumps, such as CSV. A line that might be data is never skipped.

`read_table` parses the rows and columns. Text has no dtype and at most two dimensions, so `text_shape` and
`text_values` then settle both.
"""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from decimal import Decimal
from functools import cached_property, partial
from pathlib import Path

import numpy as np

from ulpwatch.errors import InputError
from ulpwatch.limits import MAX_TEXT_BYTES, MAX_TEXT_LINES, MAX_TEXT_VALUES
from ulpwatch.tensors.dtypes import DTYPES, FORMATS, Array, DType, Shape, integer_range, is_integer, widen
from ulpwatch.tensors.layout import folded_shape
from ulpwatch.tensors.rounding import has_no_nearest, round_to, spacing

_PIECE_BYTES = 2**20
_IS_WORD_BYTE = bytes(32 < byte < 127 and byte not in b",;" for byte in range(256))

# A comment. It excludes the `#` in a spreadsheet's #N/A or #DIV/0!, and in the 1.#INF of an old C library.
_COMMENT = re.compile(r"(?<!\S)#(?!N/A|(?:DIV/0|NUM|REF|VALUE|NULL)!|NAME\?|#+[,;]).*")
_NUMBER = re.compile(r"[-+]?((\d+(\.\d*)?|\.\d+)(e[-+]?\d+)?|nan|inf|infinity)", re.IGNORECASE | re.ASCII)
# A number, or what may stand in the place of one: a typo, a bit pattern, an unknown value.
_VALUE_LIKE = re.compile(
    r"\W*(\d.*|\w\.\d.*|[ol]\d{2,}|[qs]?nan(\(.*|q)?|inf|infinity|n/?a|null|none|true|false|err(or)?|[xz]{2,}"
    r"|([\da-f]{4})+)|[-?*]+|#.*[!?]",
    re.IGNORECASE,
)
_PADDED_INTEGER = re.compile(r"(?<![\w.+-])[-+]?0\d+(?![\w.])")
_SPLIT_FRACTION = re.compile(r"-0,\d+")
_INDEX_HEADINGS = ("", "index", "idx", "i", "row", "id", "unnamed: 0")

# A line's number in the file, and its text.
Line = tuple[int, str]

_FLOAT64 = DTYPES["float64"]
_EXACT_INTEGERS = 2.0**53
# Below this, float64's default tolerance is far less than 1, so it tells neighbouring integers apart.
_LARGE_INTEGER = 10**6


@dataclass(frozen=True)
class Table:
    """The data rows of a text file: as written in `lines`, and as a float64 matrix in `values`."""

    lines: list[Line]
    # None stands for any run of white space, as it does for NumPy.
    separator: str | None
    values: Array
    first_column: int = 0

    def words_where(self, chosen: Array) -> Iterator[tuple[int, str]]:
        """The number and the text of each chosen value."""
        width = self.values.shape[1]
        for row in np.flatnonzero(chosen.any(axis=1)).tolist():
            words = _split(self.lines[row][1], self.separator)[self.first_column :]
            for column in np.flatnonzero(chosen[row]).tolist():
                yield row * width + column, words[column]

    def error_at(self, number: int, complaint: str) -> InputError:
        row, column = divmod(number, self.values.shape[1])
        line_number, line = self.lines[row]
        word = _split(line, self.separator)[self.first_column + column]
        return InputError(f"line {line_number}: {word!r:.40} {complaint}")

    @cached_property
    def ambiguity(self) -> InputError | None:
        """An error to raise if the first row or column counts up beside fractions, and so may be labels.

        Only a known shape can tell whether it is data.
        """
        rows, columns = self.values.shape
        if min(rows, columns) < 2 or np.mean(self.values[1:, 1:] != np.floor(self.values[1:, 1:])) <= 0.5:
            return None
        advice = f"remove it, or give the shape {rows},{columns} if it is data"
        firsts = (_split(line, self.separator)[self.first_column] for _, line in self.lines)
        if _is_counter(self.values[:, 0]) and all(word.isdigit() for word in firsts):
            return self.error_at(0, f"starts a column that counts the rows, like an index; {advice}")
        if _is_counter(self.values[0]) and "." not in self.lines[0][1]:
            return self.error_at(0, f"starts a row that counts the columns, like a header; {advice}")
        return None


def read_table(path: Path) -> Table:
    """Parses a text file, skipping comments, headings and a labelled index column."""
    lines = _content_lines(path)
    first = next((n for n, (_, line) in enumerate(lines) if _starts_with_a_number(line)), None)
    if first is None:
        where = f"; line {lines[-1][0]} is {lines[-1][1]!r:.60}" if lines else ""
        hint = ". For bit patterns, start each heading with #" if "0x" in where.lower() else ""
        raise InputError(f"no line of this text starts with a number{where}{hint}")
    separator = _detect_separator(lines[first][1])
    data = [(number, line.lstrip()) for number, line in lines[first:]]
    width = len(_split(data[0][1], separator))
    for line in lines[:first]:
        if not _is_heading(line[1], separator, width):
            raise _first_error([line], separator, width)
    table = Table(data, separator, _parse_numbers(data, separator, width))
    headings = _split(lines[first - 1][1], separator) if first else []
    if len(headings) == width > 1 and headings[0].lower() in _INDEX_HEADINGS:
        if not _is_counter(table.values[:, 0]):
            raise table.error_at(
                0, "is headed like an index, which does not count from 0 or 1; remove or rename it"
            )
        return replace(table, values=np.ascontiguousarray(table.values[:, 1:]), first_column=1)
    return table


def text_shape(table: Table, stated: Shape | None, other: Shape | None = None) -> Shape:
    """The table's shape as a tensor: `stated`, or else `other` (the compared tensor's) if that fits."""
    own = rows, columns = table.values.shape
    if stated is not None:
        row_lengths = [math.prod(stated[axis:]) for axis in range(len(stated) + 1)]
        if rows * columns != math.prod(stated) or not (columns in row_lengths or len(stated) == 1):
            raise table.ambiguity or InputError(
                f"{rows} rows of {columns} values, from line {table.lines[0][0]} on, "
                f"are not the shape {list(stated)}"
            )
        return stated
    if other is not None and (own == folded_shape(other) or _squeezed(own) == _squeezed(other)):
        return other
    if table.ambiguity:
        raise table.ambiguity
    if other is not None and 1 in own and rows * columns == math.prod(other):
        raise InputError(
            f"this is a flat list of {rows * columns} values, and the other tensor is {list(other)}; "
            f"if they are in row-major order, give the shape: --shape {','.join(map(str, other))}"
        )
    return (rows * columns,) if 1 in own else own


def text_values(table: Table, dtype: DType | None) -> Array:
    """The table's values, each decimal rounded once to `dtype`. Without a dtype they are float64."""
    if dtype is None:
        for number, word in table.words_where(np.abs(table.values) >= _EXACT_INTEGERS):
            if word.lstrip("+-").isdigit() and Decimal(word) != Decimal(table.values.flat[number]):
                raise table.error_at(number, "would lose digits as float64; give a dtype, such as int64")
        dtype = _FLOAT64
    if is_integer(dtype):
        return _integers(table, dtype)
    if dtype not in FORMATS:
        raise InputError(f"{dtype.name} is not read from text; save the tensor as .npy")
    return _floats(table, dtype)


def values_printed_from(table: Table, dtype: DType, needs_proof: bool = False) -> Array | None:
    """The values in `dtype` if each could have been printed from such a value, and otherwise None.

    Any dtype explains a short decimal such as 0.1. With `needs_proof`, some value must also have a digit
    finer than the dtype's step.
    """
    try:
        tensor = text_values(table, dtype)
    except InputError:
        return None
    moved = np.isfinite(table.values) & (widen(tensor) != table.values)
    if is_integer(dtype) or not moved.any():
        return tensor
    last_digits = np.array([_last_place_value(word) for _, word in table.words_where(moved)])
    written, rounded = table.values[moved], widen(tensor)[moved]
    if (np.abs(rounded - written) > last_digits / 2 + np.abs(written) * 2.0**-52).any():
        return None
    return tensor if not needs_proof or (last_digits < spacing(rounded, FORMATS[dtype])).any() else None


def holds_large_integers(*tables: Table) -> bool:
    """Whether all values are integers, some so large that a relative tolerance would confuse neighbours."""
    sizes = [np.abs(table.values) for table in tables]
    whole = all(((size == np.floor(size)) & (size <= 2.0**63)).all() for size in sizes)
    return whole and max(size.max() for size in sizes) >= _LARGE_INTEGER


def check_text_size(path: Path) -> None:
    """Refuses an oversized file before it is parsed, which takes many times its size in memory."""
    _check_limit(path.stat().st_size, MAX_TEXT_BYTES, "bytes")
    for lines, values in _running_counts(path):
        _check_limit(lines, MAX_TEXT_LINES, "lines")
        _check_limit(values, MAX_TEXT_VALUES, "values")


def _running_counts(path: Path) -> Iterator[tuple[int, int]]:
    """The lines and values so far, after each piece of the file. An empty cell counts as a value."""
    feeds = returns = words = separators = 0
    last = b" "
    with path.open("rb") as file:
        for piece in iter(partial(file.read, _PIECE_BYTES), b""):
            inside = np.frombuffer((last + piece).translate(_IS_WORD_BYTE), np.uint8)
            words += int(np.count_nonzero(inside[1:] > inside[:-1]))
            separators += sum(map(piece.count, b",;\t"))
            feeds, returns, last = feeds + piece.count(b"\n"), returns + piece.count(b"\r"), piece[-1:]
            yield max(feeds, returns), max(words, separators)


def _check_limit(count: int, limit: int, unit: str) -> None:
    if count > limit:
        raise InputError(f"a text file is limited to {limit:,} {unit}; save this one as .npy")


def _content_lines(path: Path) -> list[Line]:
    """The lines that are not blank, without their comments and trailing separators."""
    check_text_size(path)
    text = path.read_text(encoding="utf-8-sig", errors="replace")
    if "\0" in text:
        raise InputError("this is not UTF-8 text; save it as UTF-8, or as .npy")
    lines = (_COMMENT.sub("", text) if "#" in text else text).split("\n")
    return [
        (number, line.rstrip(",; \t"))
        for number, line in enumerate(lines, 1)
        # A lone "" is how CSV tells a missing value in a single column from a blank row.
        if line.strip(',; \t\f"') or line == '""'
    ]


def _detect_separator(line: str) -> str | None:
    if "\t" in line.strip() and not re.search(r"[^\s,;] +[^\s,;]|[,;]\t", line):
        return ";" if ";" in line else "\t"
    return next((mark for mark in ";," if mark in line), None)


def _split(line: str, separator: str | None) -> list[str]:
    return [word.strip().strip('"').strip() for word in line.split(separator)]


def _starts_with_a_number(line: str) -> bool:
    return bool(_NUMBER.fullmatch(re.split(r"[\s,;]", line.lstrip(), maxsplit=1)[0].strip('"')))


def _is_heading(line: str, separator: str | None, width: int) -> bool:
    words = _split(line, separator)
    if len(words) == width > 1 and words == ["", *map(str, range(width - 1))]:  # as pandas writes it
        return True
    like_values = [bool(_VALUE_LIKE.fullmatch(word)) for word in words]
    if words == [""] or any("." in word and _NUMBER.fullmatch(word) for word in words):
        return False
    # A title may mention a whole number, so long as it has not the shape of a row.
    is_title = len(words) != width and not like_values[0] and 2 * sum(like_values) <= len(words)
    return is_title or not any(like_values)


def _parse_numbers(lines: list[Line], separator: str | None, width: int) -> Array:
    texts = [line for _, line in lines]
    try:
        values = np.loadtxt(texts, delimiter=separator, comments=None, quotechar='"', ndmin=2)
    except ValueError:
        raise _first_error(lines, separator, width) from None
    if values.shape != (len(lines), width):
        raise _first_error(lines, separator, width)
    has_no_point = not any("." in text for text in texts)
    for number, line in lines:
        if padded := _PADDED_INTEGER.search(line):
            raise InputError(
                f"line {number}: {padded[0]!r:.40} has a leading zero, like a bit pattern or the digits "
                "after a decimal comma; write plain decimal numbers, with a point"
            )
        # Read as two numbers, -0,25 would equal 0,25.
        if has_no_point and _SPLIT_FRACTION.fullmatch(line.strip()):
            raise InputError(f"line {number}: {line.strip()!r:.40} looks like a decimal comma; write a point")
    return values


def _first_error(lines: list[Line], separator: str | None, width: int) -> InputError:
    """Finds the offending line. NumPy's own message counts rows, which are not the file's lines."""
    for number, line in lines:
        words = _split(line, separator)
        for word in words:
            if not _NUMBER.fullmatch(word):
                return InputError(f"line {number}: {_why_no_number(word)}")
        if len(words) != width:
            return InputError(f"line {number} has {len(words)} values, but line {lines[0][0]} has {width}")
        if any(word.count('"') not in (0, 2) or ' "' in word for word in line.split(separator)):
            return InputError(f"line {number}: a quoted value holds a separator, or is not closed")
    return InputError(f"the rows from line {lines[0][0]} on cannot be read as numbers")


def _why_no_number(word: str) -> str:
    if not word:
        return "a value is missing"
    if re.fullmatch(r"[-+]?[\d.]+,[\d,.]+(e[-+]?\d+)?", word, re.IGNORECASE):
        return f"{word!r:.40} has a comma in it; write a decimal point, and one kind of separator"
    if re.fullmatch(r"0x[\da-f]+|([\da-f]{4})+", word, re.IGNORECASE):
        return f"{word!r:.40} looks like a bit pattern; if all are, name the file .hex and give its dtype"
    return f"{word!r:.40} is not a number"


def _is_counter(values: Array) -> bool:
    """Whether the values count up from 0 or from 1."""
    return values[0] in (0, 1) and np.array_equal(values, values[0] + np.arange(len(values)))


def _squeezed(shape: Shape) -> Shape:
    return tuple(size for size in shape if size != 1)


def _last_place_value(word: str) -> float:
    """What a 1 in the last written place is worth."""
    digits, _, exponent = word.lower().partition("e")
    return float(10.0 ** (float(exponent or 0) - len(digits.partition(".")[2])))


def _integers(table: Table, dtype: DType) -> Array:
    values, (low, high) = table.values, integer_range(dtype)
    complaint = f"is not a value of {dtype.name}"
    wrong = (values != np.floor(values)) | (values < float(low)) | (values > float(high))
    if wrong.any():
        raise table.error_at(int(wrong.argmax()), complaint)
    long = np.abs(values) >= _EXACT_INTEGERS
    tensor = np.where(long, 0, values).astype(dtype)
    for number, word in table.words_where(long):
        exact = Decimal(word)
        if exact != int(exact) or not low <= exact <= high:
            raise table.error_at(number, complaint)
        tensor.flat[number] = int(exact)
    return tensor


def _floats(table: Table, dtype: DType) -> Array:
    values, form = table.values, FORMATS[dtype]
    if (foreign := has_no_nearest(values, dtype)).any():
        raise table.error_at(int(foreign.argmax()), f"is not a value of {dtype.name}")
    with np.errstate(all="ignore"):
        tensor = values if dtype == _FLOAT64 else round_to(_undo_false_ties(table, dtype), dtype)
        top_step = float(spacing(np.array(form.largest), form))
        beyond = np.isinf(widen(tensor)) | (np.abs(values) - form.largest > top_step / 2)
    for number, word in table.words_where(beyond):
        if not (form.has_infinity and "inf" in word.lower()):
            raise table.error_at(number, f"is beyond the range of {dtype.name}")
    return tensor


def _undo_false_ties(table: Table, dtype: DType) -> Array:
    """Avoids double rounding: parsing as float64 can put a decimal exactly on a tie of `dtype`.

    Each such value is nudged back to the side that its text is on.
    """
    values = table.values.copy()
    ties = np.abs(values) / spacing(values, FORMATS[dtype]) % 1 == 0.5
    for number, word in table.words_where(ties):
        if side := Decimal(word).compare(Decimal(values.flat[number])):
            values.flat[number] = math.nextafter(values.flat[number], float(side) * math.inf)
    return values
