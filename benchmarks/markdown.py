"""Tables, as the docs show them."""

from collections.abc import Callable, Iterable, Sequence


def _line(cells: Sequence[object]) -> str:
    return "| " + " | ".join(map(str, cells)) + " |"


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    return "\n".join(map(_line, [header, ["---"] * len(header), *rows]))


def print_table(header: Sequence[str]) -> Callable[[Sequence[object]], None]:
    """Prints the header now, and returns a function that prints a row."""
    print(table(header, []), flush=True)
    return lambda cells: print(_line(cells), flush=True)
