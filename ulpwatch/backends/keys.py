"""Checks of a kernel's keys. They import no backend's packages, which the API's host may lack."""

import re
from collections.abc import Collection
from typing import Any

from ulpwatch.errors import InputError, unknown
from ulpwatch.jsonable import Json


def check_choice(kernel: Json, key: str, choices: Collection[str]) -> None:
    if key in kernel and not (isinstance(kernel[key], str) and kernel[key].lower() in choices):
        raise InputError(unknown(key, kernel[key], choices), key)


def check_text(kernel: Json, key: str, pattern: str, description: str) -> None:
    if key in kernel and not (isinstance(kernel[key], str) and re.fullmatch(pattern, kernel[key])):
        raise InputError(f"expected {description}, got {kernel[key]!r:.80}", key)


def check_entry(kernel: Json) -> None:
    check_text(kernel, "entry", r"[A-Za-z_][A-Za-z0-9_]{0,99}", "a name of letters, digits and underscores")


def check_axes(kernel: Json, key: str, most: int) -> None:
    if key in kernel and not 1 <= len(as_list(kernel[key])) <= most:
        expected = "one size" if most == 1 else f"1 to {most} sizes"
        raise InputError(f"expected {expected}, got {len(kernel[key])}", key)


def as_list(value: object) -> list[Any]:
    """A single size needs no brackets."""
    return value if isinstance(value, list) else [value]
