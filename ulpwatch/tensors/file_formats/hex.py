"""Hex dumps, as Verilog's $writememh and C's printf write them: the bits of one element in each word."""

import math
import re
from pathlib import Path

import numpy as np

from ulpwatch.errors import InputError
from ulpwatch.tensors.dtypes import Array, DType, bits_of, integer_range, is_integer
from ulpwatch.tensors.file_formats.base import StatedType, view_as
from ulpwatch.tensors.file_formats.text import check_text_size
from ulpwatch.tensors.layout import TensorType

HEX_SUFFIXES = (".hex", ".mem", ".memh", ".vmem")
# A text whose first value is written so is a hex dump under any name.
STARTS_AS_HEX = re.compile(rb"(\xef\xbb\xbf)?(\s*+(#|//).*+)*+\s*\"?0[xX][\da-fA-F]")
# A spreadsheet's #N/A or #REF! is no comment.
_COMMENT = re.compile(
    r"/\*.*?(?:\*/|(\Z))|(?://|#(?!n/a|[\w/]+[!?](?:[,;]|$)))[^\n]*", re.DOTALL | re.MULTILINE
)
_EMPTY_CELL = re.compile(r"(^|[,;])[ \t\"]*[,;][ \t\"]*\w", re.MULTILINE)
_WORD = re.compile(r"(?:0x)?([\da-f]+)", re.ASCII)


def read_hex(path: Path, stated: StatedType) -> Array:
    if stated.dtype is None:
        raise InputError("a hex dump holds bit patterns, so give their dtype, such as float32")
    check_text_size(path)
    text = path.read_text(encoding="utf-8-sig", errors="replace").lower()
    if "\0" in text:
        raise InputError("this is not UTF-8 text; save it as UTF-8")
    text = _COMMENT.sub(_blanked, text)
    if gap := _EMPTY_CELL.search(text):
        number = text.count("\n", 0, gap.start()) + 1
        raise InputError(f"line {number}: a value is missing")
    words, row_lengths = _words(re.sub('[,;"]', " ", text).replace("_", "").split("\n"), stated.dtype)
    size, count = stated.dtype.itemsize, len(words)
    if size > 8 or stated.dtype.kind == "c":
        raise InputError(f"{stated.dtype.name} is not read from a hex dump; save the tensor as .npy")
    _check_widths(words, stated.dtype, is_ended=not text[-1].isalnum())
    data = np.frombuffer(bytes.fromhex("".join(x.zfill(2 * size) for x in words)), f">u{size}")
    # Simulators wrap their lines at any length, so only a stated shape says where a row ends.
    is_matrix = len(set(row_lengths)) == 1 and 1 < row_lengths[0] < count
    rows = (len(row_lengths), row_lengths[0]) if is_matrix else (count,)
    shape = rows if stated.shape is None else stated.shape
    if stated.dtype.kind == "b" and data.max() > 1:
        raise InputError("it holds words other than 0 and 1, which are no values of bool")
    if math.prod(shape) != count:
        raise InputError(f"it holds {count:,} words, which are not the shape {list(shape)}")
    return view_as(data.astype(f"<u{size}").view(np.uint8), TensorType(stated.dtype, shape))


def _blanked(comment: re.Match[str]) -> str:
    if comment[1] is not None:
        raise InputError("a comment that starts with /* is not closed")
    return "\n" * comment[0].count("\n") or " "


def _words(lines: list[str], dtype: DType) -> tuple[list[str], list[int]]:
    """The words' digits, and how many are on each line that has any."""
    digits, words, row_lengths = math.ceil(bits_of(dtype) / 4), list[str](), []
    start: int | None = None
    has_prefixes = any(word.startswith("0x") for line in lines for word in line.split())
    for number, line in enumerate(lines, 1):
        before = len(words)
        for word in line.split():
            if not (found := _WORD.fullmatch(word.removeprefix("@"))):
                raise InputError(f"line {number}: {word!r:.40} {_why_no_word(word)}")
            if word.startswith("@"):
                start = int(found[1], 16) - len(words) if start is None and not words else start or 0
                if int(found[1], 16) != start + len(words):
                    raise InputError(f"line {number}: the address {word:.40} skips or repeats some words")
            elif has_prefixes and word == found[1] != "0":
                raise InputError(
                    f"line {number}: {word!r:.40} lacks the 0x of the others, so it may be decimal"
                )
            elif len(found[1]) > digits:
                raise InputError(
                    f"line {number}: {word!r:.40} has more than the {digits} digits of {dtype.name}; give "
                    "the right dtype, or write one element in each word"
                )
            else:
                words.append(found[1])
        row_lengths += [len(words) - before] if len(words) > before else []
    if not words:
        raise InputError("this hex dump holds no words")
    return words, row_lengths


def _check_widths(words: list[str], dtype: DType, is_ended: bool) -> None:
    """Leading zeros may be left out, as by %x. Other short words are bytes, a narrower type, or cut off."""
    digits, widths = math.ceil(bits_of(dtype) / 4), {len(x) for x in words if x.strip("0")}
    if not widths or min(widths) == digits:
        return
    longest, is_padded = max(widths), any(x[0] == "0" and len(x) > 1 for x in words)
    if longest == digits:
        if is_padded or not (is_ended or any(len(x) < digits for x in words[:-1])):
            short = next(x for x in words if len(x) < digits and x.strip("0"))
            raise InputError(f"{short!r} has fewer digits than the other words, so it may be cut off")
        return
    if not is_integer(dtype):
        is_narrower = dtype.kind != "b"
    elif integer_range(dtype)[0] == 0:
        is_narrower = is_padded and longest <= digits // 2
    else:
        # Zeros in front would turn a narrower register's negative values into large ones.
        is_narrower = is_padded or (min(widths) == longest > 1 and any(x[0] >= "8" for x in words))
    if is_narrower:
        raise InputError(
            f"its words have {longest} digits, but {dtype.name} has {digits}; give the right dtype"
        )


def _why_no_word(word: str) -> str:
    if word.startswith(":"):
        return "is a record of Intel HEX; convert the file to raw bytes, as with objcopy -I ihex -O binary"
    if re.fullmatch(r"[\da-fxz]+", word):
        return "has unknown bits (x or z), so the simulation did not write it"
    return "is not a word of hex digits"
