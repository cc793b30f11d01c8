"""What the commands print, and how they exit."""

import json
import re
import sys
from typing import NoReturn

import typer

NO_VERDICT = 2
_EXIT_CODES = {"passed": 0, "failed": 1}
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def plain_text(text: str) -> str:
    """A compiler's or a kernel's words must not drive the terminal."""
    return _CONTROL_CHARACTERS.sub("", text)


def complain(message: str) -> None:
    print(f"error: {plain_text(message)}", file=sys.stderr)


def print_json(document: object) -> None:
    print(json.dumps(document, indent=2, allow_nan=False))


def exit_with(status: str) -> NoReturn:
    raise typer.Exit(_EXIT_CODES.get(status, NO_VERDICT))
