"""Terminal output for the commands: errors, JSON, plain tables, progress bars and the exit status."""

import json
import os
import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

import typer

from ulpwatch.errors import InputError

if TYPE_CHECKING:
    from rich.progress import Progress

EXIT_NO_VERDICT = 2
_EXIT_CODES = {"passed": 0, "failed": 1}
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")

# A smaller scan is over before a bar could be read.
_SHOWN_FROM_ELEMENTS = 2**24


def plain_text(text: str) -> str:
    """Removes control characters, so that a compiler's or a kernel's output cannot drive the terminal."""
    return _CONTROL_CHARACTERS.sub("", text)


def print_error(message: str) -> None:
    print(f"error: {plain_text(message)}", file=sys.stderr)


def print_json(document: object) -> None:
    print(json.dumps(document, indent=2, allow_nan=False))


def exit_with(status: str) -> NoReturn:
    raise typer.Exit(_EXIT_CODES.get(status, EXIT_NO_VERDICT))


def check_writable(page: Path, inputs: list[Path]) -> None:
    """Fails early if the page cannot be written. An existing page is left as it is."""
    existed = os.path.lexists(page)
    try:
        if page.exists() and any(path.exists() and page.samefile(path) for path in inputs):
            raise InputError(f"{page} is one of the files to compare, and would be overwritten", "--html")
        page.open("a").close()
    except OSError as error:
        raise InputError(f"cannot write {page}: {error.strerror}", "--html") from None
    if not existed:
        page.unlink()


def one_line(value: object) -> str:
    return " ".join(plain_text(str(value)).split())


def format_table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    """A plain table, the same in a terminal and a log. Nothing is cut or wrapped, so names can be copied."""
    cells = [[one_line("-" if cell is None else cell) for cell in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def progress_bar() -> "Progress":
    """A bar on stderr, which shows only on a terminal."""
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn

    console = Console(stderr=True)
    columns = BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()
    return Progress(*columns, console=console, transient=True, disable=not console.is_terminal)


@contextmanager
def scan_progress_bars() -> Iterator[None]:
    """One bar for each large scan, for as long as it lasts."""
    from ulpwatch.scan import scanner

    bars: list[Progress] = []

    def show(done: int, total: int) -> None:
        if total < _SHOWN_FROM_ELEMENTS:
            return
        if not bars:
            bars.append(open_bars.enter_context(progress_bar()))
            bars[0].add_task("", total=total)
        bars[0].update(bars[0].task_ids[0], completed=done)
        if done == total:
            bars.clear()
            open_bars.close()

    with ExitStack() as open_bars:
        token = scanner.progress.set(show if sys.stderr.isatty() else None)
        try:
            yield
        finally:
            scanner.progress.reset(token)
