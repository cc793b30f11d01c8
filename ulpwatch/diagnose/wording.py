"""The phrases that findings share."""

import re

from ulpwatch.report.model import Finding


def format_number(value: float, digits: int = 3) -> str:
    """With no padding in the exponent: 1e-5."""
    return re.sub(r"e\+?(-?)0*(?=\d)", r"e\1", f"{value:.{digits}g}")


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def finding(cause: str, clause: str, sample_size: int | None = None) -> Finding:
    """`sample_size` is the number of elements that the clause rests on, if they are only a sample."""
    if sample_size is not None:
        clause = f"in a sample of {counted(sample_size, 'element')}, {clause}"
    return Finding(cause, f"{clause[0].upper()}{clause[1:]}.")
